#include "runtime/os/json.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/os/text.h"

// jansson recurses, and a host's thread may have a small stack.
enum { DEEPEST = 32 };

// malloc can leave ENOMEM behind when it succeeds, so that is believed only if it persists.
enum { ATTEMPTS = 3 };

// Refuses what jansson would overflow on, or would blame on the brackets that it is fed besides.
// No token is longer than `longest`.
static fg_status measure(const char *text, size_t size, fg_status malformed, const char *what,
                         size_t *longest) {
    int depth = 0;
    bool quoted = false, begun = false;
    *longest = 0;
    for (size_t i = 0, start = 0; i < size; i++) {
        const unsigned char c = (unsigned char)text[i];
        const bool space = c == ' ' || c == '\t' || c == '\n' || c == '\r';
        if (!quoted && !space && (c < ' ' || c > '~')) {
            return FG_FAIL(malformed, "%s has %s outside its strings", what,
                           fg_name_character(text + i, size - i).text);
        }
        if (!space && depth == 0 && (begun || c != '{')) {
            return FG_FAIL(malformed, "%s must be one JSON object, but %s '%c'", what,
                           begun ? "that is followed by" : "it begins with", c);
        }
        begun |= !space;
        if (quoted && c == '\\') i++;
        if (c == '"') quoted = !quoted;
        if (!quoted) depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        if (depth > DEEPEST) return FG_FAIL(malformed, "%s nests more than %d deep", what, DEEPEST);
        if (i - start + 1 > *longest) *longest = i - start + 1;
        if (!quoted && (c == ',' || c == ':')) start = i;
    }
    if (begun && depth == 0) return FG_OK;
    return FG_FAIL(malformed, "%s ends early; it must hold one whole JSON object", what);
}

// When jansson cannot grow its buffer for a token, it drops bytes without a word, and may then run
// past the buffer's end. So it is given ["padding", text]: the buffer grows for the padding alone,
// and the feed stops there if that failed.
enum { OPENING, PADDING, COMMA, TEXT, CLOSING, PARTS };

typedef struct feed {
    struct {
        const char *bytes; // NULL: spaces
        size_t size;
    } parts[PARTS];
    int at;
} feed;

static size_t feed_on(void *to, size_t room, void *user) {
    feed *f = user;
    while (f->at < PARTS && !f->parts[f->at].size) f->at++;
    if (f->at == PARTS || (f->at == COMMA && errno == ENOMEM)) return 0;
    const size_t size = f->parts[f->at].size < room ? f->parts[f->at].size : room;
    f->parts[f->at].size -= size;
    if (!f->parts[f->at].bytes) {
        memset(to, ' ', size);
    } else {
        memcpy(to, f->parts[f->at].bytes, size);
        f->parts[f->at].bytes += size;
    }
    return size;
}

fg_status fg_json_parse(const char *text, size_t size, fg_status malformed, const char *what,
                        json_t **json) {
    *json = NULL;
    size_t longest;
    FG_TRY(measure(text, size, malformed, what, &longest));
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        feed f = {{{"[\"", 2}, {NULL, longest + 8}, {"\",", 2}, {text, size}, {"]", 1}}, OPENING};
        json_error_t error = {0};
        errno = 0;
        json_t *pair = json_load_callback(feed_on, &f, JSON_REJECT_DUPLICATES, &error);
        if (!pair && errno == ENOMEM) continue;
        if (json_array_size(pair) == 2 && json_is_object(json_array_get(pair, 1)))
            *json = json_incref(json_array_get(pair, 1));
        json_decref(pair);
        if (*json) return FG_OK;
        return FG_FAIL(malformed, "%s must be one JSON object%s%s", what, *error.text ? ": " : "",
                       fg_escape(error.text).text);
    }
    return FG_OUT_OF_MEMORY();
}

char *fg_json_format(const json_t *json, size_t flags) {
    const size_t size = json_dumpb(json, NULL, 0, flags);
    char *text = size ? calloc(size + 1, 1) : NULL;
    if (text && json_dumpb(json, text, size, flags) == size) return text;
    free(text);
    return NULL;
}
