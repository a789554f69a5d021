#include "runtime/problem/tiling.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool read_value(const char **text, const char *name, size_t length, fg_knobs *knobs) {
    if (knobs->count == FG_MOST_KNOBS || length == 0 || length >= sizeof knobs->of[0].name)
        return false;
    char *end;
    snprintf(knobs->of[knobs->count].name, length + 1, "%s", name);
    knobs->of[knobs->count++].value = strtol(*text, &end, 10);
    const bool found = end != *text;
    *text = end + strspn(end, " ");
    return found;
}

static bool skip_one_of(const char **text, const char *characters) {
    *text += strspn(*text, " ");
    return **text && strchr(characters, *(*text)++);
}

bool fg_tiling_parse(const char *text, fg_knobs *knobs) {
    knobs->count = 0;
    for (text += strspn(text, ", "); *text; text += strspn(text, ", ")) {
        const char *name = text;
        if (*text >= '0' && *text <= '9') {
            if (!read_value(&text, "m", 1, knobs) || !skip_one_of(&text, "xX") ||
                !read_value(&text, "n", 1, knobs))
                return false;
        } else {
            const size_t length = strcspn(name, "=, ");
            text += length;
            if (!skip_one_of(&text, "=") || !read_value(&text, name, length, knobs)) return false;
        }
        if (*text && *text != ',') return false;
    }
    return true;
}

bool fg_tiling_agrees(const char *full, const char *partial) {
    fg_knobs all, some;
    if (!fg_tiling_parse(full, &all) || !fg_tiling_parse(partial, &some)) return false;
    for (int i = 0; i < some.count; i++) {
        int j = 0;
        while (j < all.count && strcasecmp(all.of[j].name, some.of[i].name) != 0) j++;
        if (j == all.count || all.of[j].value != some.of[i].value) return false;
    }
    return true;
}
