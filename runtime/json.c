#include "runtime/json.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>

// jansson recurses, and a host's thread may have a small stack.
enum { DEEPEST = 32 };

static bool is_shallow(const char *text, size_t size) {
    int depth = 0;
    bool quoted = false;
    for (size_t i = 0; i < size && depth >= 0 && depth <= DEEPEST; i++) {
        const char c = text[i];
        if (quoted && c == '\\') i++;
        if (c == '"') quoted = !quoted;
        if (!quoted) depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    }
    return depth <= DEEPEST;
}

fg_status fg_json_parse(const char *text, size_t size, fg_status malformed, const char *what,
                        json_t **json) {
    *json = NULL;
    if (!is_shallow(text, size))
        return FG_FAIL(malformed, "%s nests more than %d levels deep", what, DEEPEST);
    json_error_t error;
    errno = 0;
    *json = json_loadb(text, size, JSON_REJECT_DUPLICATES, &error);
    if (*json) return FG_OK;
    if (errno == ENOMEM) return FG_OUT_OF_MEMORY();
    return FG_FAIL(malformed, "%s must be one JSON object: %s", what, error.text);
}

char *fg_json_format(const json_t *json, size_t flags) {
    const size_t size = json_dumpb(json, NULL, 0, flags);
    char *text = size ? calloc(size + 1, 1) : NULL;
    if (text && json_dumpb(json, text, size, flags) == size) return text;
    free(text);
    return NULL;
}
