// The templates and Lua modules, which the build embeds in the library.
#ifndef FG_SOURCES_H
#define FG_SOURCES_H

#include <stddef.h>

typedef struct fg_source {
    const char *name;
    const unsigned char *text;
    size_t size;
} fg_source;

// Ends with a NULL name.
extern const fg_source FG_SOURCES[];

#endif
