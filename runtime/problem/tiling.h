// Tilings as text, such as "128x64,stages=2", for code that runs without the templates.
#ifndef FG_TILING_H
#define FG_TILING_H

#include <stdbool.h>

enum { FG_MOST_KNOBS = 32 };

typedef struct fg_knobs {
    int count;
    struct {
        char name[24];
        long value;
    } of[FG_MOST_KNOBS];
} fg_knobs;

// The tile becomes the knobs m and n. Letter case and spaces do not matter.
bool fg_tiling_parse(const char *text, fg_knobs *knobs);

// Whether the full tiling has every setting of the partial one.
bool fg_tiling_agrees(const char *full, const char *partial);

#endif
