// Text that people typed or pasted.
#ifndef FG_TEXT_H
#define FG_TEXT_H

#include <stddef.h>

// Words for a message.
typedef struct fg_phrase {
    char text[320];
} fg_phrase;

// The first character of `size` bytes, as in "a no-break space (U+00A0)".
fg_phrase fg_name_character(const char *text, size_t size);

// The start of a value, with all that is not printable ASCII written as \u{1B}.
fg_phrase fg_escape(const char *text);

// The first character that is not printable ASCII, or NULL.
const char *fg_find_unprintable(const char *text);

// Makes each run of spaces of any kind one plain space. Those at the ends go, and so do characters
// that have no width.
void fg_tidy_spaces(char *text);

#endif
