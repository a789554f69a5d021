// Lists of words for messages.
#ifndef FG_PHRASE_H
#define FG_PHRASE_H

#include <stdio.h>
#include <string.h>

#include "runtime/os/text.h"

// The first word gets no separator.
static inline void fg_phrase_add(fg_phrase *list, const char *separator, const char *word) {
    const size_t used = strlen(list->text);
    if (snprintf(list->text + used, sizeof list->text - used, "%s%s", used ? separator : "", word) <
        0)
        list->text[used] = '\0';
}

#endif
