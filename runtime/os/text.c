#include "runtime/os/text.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

typedef enum role { SPACE, NOTHING, OTHER } role;

static const struct kind {
    int first, last;
    role role;
    const char *name;
} KINDS[] = {
    {'\t', '\r', SPACE, "a control character"},
    {0x1B, 0x1B, OTHER, "a terminal's escape code"},
    {0x00, 0x1F, OTHER, "a control character"},
    {' ', ' ', SPACE, "a space"},
    {0x7F, 0x9F, OTHER, "a control character"},
    {0xA0, 0xA0, SPACE, "a no-break space"},
    {0xAD, 0xAD, NOTHING, "a soft hyphen"},
    {0xD7, 0xD7, OTHER, "a multiplication sign"},
    {0x2000, 0x200A, SPACE, "a typographic space"},
    {0x200B, 0x200F, NOTHING, "an invisible character"},
    {0x2010, 0x2015, OTHER, "a typographic dash"},
    {0x2018, 0x201F, OTHER, "a curly quote"},
    {0x202F, 0x202F, SPACE, "a no-break space"},
    {0x2060, 0x2060, NOTHING, "an invisible character"},
    {0x2212, 0x2212, OTHER, "a typographic minus"},
    {0x3000, 0x3000, SPACE, "a wide space"},
    {0xFEFF, 0xFEFF, NOTHING, "a byte order mark"},
    {-1, 0x1FFFFF, OTHER, "a character that is not ASCII"},
};

typedef struct character {
    int code; // -1 for a byte that is not UTF-8
    size_t bytes;
    const struct kind *kind;
} character;

// mbrtowc would follow the host's locale.
static character decode(const char *text, size_t size) {
    const unsigned char *at = (const unsigned char *)text;
    character c = {*at, *at < 0xC2 || *at > 0xF4 ? 1 : *at < 0xE0 ? 2 : *at < 0xF0 ? 3 : 4, KINDS};
    if (*at >= 0x80) c.code = c.bytes == 1 ? -1 : *at & 0x7F >> c.bytes;
    for (size_t i = 1; i < c.bytes; i++) {
        if (i < size && at[i] >> 6 == 2)
            c.code = c.code << 6 | (at[i] & 0x3F);
        else
            c.code = -1, c.bytes = 1;
    }
    while (c.code < c.kind->first || c.code > c.kind->last) c.kind++;
    return c;
}

fg_phrase fg_name_character(const char *text, size_t size) {
    const character c = decode(text, size);
    fg_phrase name;
    if (c.code < 0)
        snprintf(name.text, sizeof name.text, "a byte that is not UTF-8 (0x%02X)", *text & 0xFF);
    else
        snprintf(name.text, sizeof name.text, "%s (U+%04X)", c.kind->name, c.code);
    return name;
}

static bool is_printable(char c) { return c >= ' ' && c <= '~'; }

fg_phrase fg_escape(const char *text) {
    fg_phrase shown = {""};
    for (size_t used = 0; *text && used + sizeof "\\u{1FFFFF}" < sizeof shown.text;) {
        const character c = decode(text, strnlen(text, 4));
        used += (size_t)snprintf(shown.text + used, sizeof shown.text - used,
                                 is_printable(*text) ? "%c"
                                 : c.code < 0        ? "\\x%02X"
                                                     : "\\u{%X}",
                                 c.code < 0 ? *text & 0xFF : c.code);
        text += c.bytes;
    }
    return shown;
}

const char *fg_find_unprintable(const char *text) {
    while (is_printable(*text)) text++;
    return *text ? text : NULL;
}

void fg_tidy_spaces(char *text) {
    char *to = text;
    bool spaced = false;
    for (const char *from = text; *from;) {
        const character c = *from > ' ' && *from <= '~' ? (character){*from, 1, NULL}
                                                        : decode(from, strnlen(from, 4));
        if (!c.kind || c.kind->role == OTHER) {
            if (spaced && to > text) *to++ = ' ';
            to = (char *)memmove(to, from, c.bytes) + c.bytes;
            spaced = false;
        } else {
            spaced |= c.kind->role == SPACE;
        }
        from += c.bytes;
    }
    *to = '\0';
}
