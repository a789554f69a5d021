// The templates, Lua modules and tuning records, which the build embeds in the library.
#ifndef FG_SOURCES_H
#define FG_SOURCES_H

#include <string.h>

typedef struct fg_source {
    const char *name;
    const unsigned char *text;
    size_t size;
} fg_source;

// Ends with a NULL name.
extern const fg_source FG_SOURCES[];

// NULL if there is none.
static inline const fg_source *fg_source_named(const char *name) {
    const fg_source *source = FG_SOURCES;
    while (source->name && strcmp(source->name, name) != 0) source++;
    return source->name ? source : NULL;
}

#endif
