#include "gen/pack/manifest_text.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/os/text.h"

enum { LARGEST_TEXT = 32 << 20, DEEPEST = 8, MOST_KEYS = 32 };

static const char NAME_LETTERS[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";

typedef struct token {
    const char *text;
    size_t length;
} token;

// A table constructor that is open.
typedef struct table {
    token keys[MOST_KEYS];
    int count;
    bool has_function; // whose statements would look like keys
} table;

// The end of the long bracket, such as [==[ ]==], that begins here; or NULL if none does.
static const char *after_long_bracket(const char *at) {
    const size_t level = *at == '[' ? strspn(at + 1, "=") : 0;
    if (*at != '[' || at[1 + level] != '[') return NULL;
    for (const char *end = at; (end = strchr(end + 1, ']'));) {
        if (strspn(end + 1, "=") == level && end[1 + level] == ']') return end + level + 2;
    }
    return strchr(at, '\0');
}

// The next token after `t`, which is empty at the end. A comment is none.
static token next(token t) {
    const char *at = t.text + t.length, *end;
    while (strncmp(at += strspn(at, " \t\n\f\v"), "--", 2) == 0)
        at = (end = after_long_bracket(at + 2)) ? end : at + strcspn(at, "\n");
    if (*at == '"' || *at == '\'') {
        for (end = at + 1; *end && *end != *at; end++) end += *end == '\\' && end[1];
        end += *end != '\0';
    } else if (!(end = after_long_bracket(at))) {
        end = at + strspn(at, NAME_LETTERS);
        if (end == at && *at) end += strncmp(at, "==", 2) == 0 ? 2 : 1;
    }
    return (token){at, (size_t)(end - at)};
}

static bool is(token t, const char *text) {
    return t.length == strlen(text) && memcmp(t.text, text, t.length) == 0;
}

// The key of the field that begins with `t`, as in d = or ["d"] =; or an empty token.
static token key_of(token t) {
    token key = t;
    if (is(t, "[")) {
        key = next(t), t = next(key);
        if (key.length < 2 || (*key.text != '"' && *key.text != '\'')) return (token){0};
        key = (token){key.text + 1, key.length - 2};
    }
    return is(next(t), "=") ? key : (token){0};
}

static bool is_repeated(table *in, token key) {
    for (const token *k = in->keys; k < in->keys + in->count; k++) {
        if (k->length == key.length && memcmp(k->text, key.text, key.length) == 0) return true;
    }
    if (in->count < MOST_KEYS) in->keys[in->count++] = key;
    return false;
}

static int line_of(const char *text, token t) {
    int line = 1;
    for (; text < t.text; text++) line += *text == '\n';
    return line;
}

static fg_status scan(const char *text, const char *name) {
    table open[DEEPEST];
    int depth = 0;
    for (token t = next((token){text, 0}); t.length; t = next(t)) {
        if (*t.text < ' ' || *t.text > '~') {
            return FG_FAIL(FG_ERROR_INVALID, "%s:%d: there is %s outside a string; retype it", name,
                           line_of(text, t), fg_name_character(t.text, strnlen(t.text, 4)).text);
        }
        if (*t.text == '{' && ++depth <= DEEPEST) open[depth - 1] = (table){0};
        if (*t.text == '}' && depth > 0) depth--;
        table *in = depth > 0 && depth <= DEEPEST ? &open[depth - 1] : NULL;
        if (in) in->has_function |= is(t, "function");
        if (!in || in->has_function || !strchr("{,;", *t.text)) continue;
        const token key = key_of(next(t));
        if (!key.length || !is_repeated(in, key)) continue;
        return FG_FAIL(FG_ERROR_INVALID, "%s:%d: %.*s is given twice", name, line_of(text, key),
                       (int)key.length, key.text);
    }
    return FG_OK;
}

fg_status fg_manifest_clean(const char *text, size_t size, const char *name, char **clean) {
    if (size > LARGEST_TEXT) {
        return FG_FAIL(
            FG_ERROR_INVALID,
            "%s is too large: a manifest may take 64 MB to read, so at most %d MiB of text", name,
            LARGEST_TEXT >> 20);
    }
    if (size >= 6 && memcmp(text, "FGPACK", 6) == 0)
        return FG_FAIL(FG_ERROR_INVALID, "%s: it is a pack, not a manifest", name);
    if (memchr(text, 0, size)) {
        return FG_FAIL(FG_ERROR_INVALID,
                       "%s: it is not UTF-8 text; if it is UTF-16, save it as UTF-8", name);
    }
    char *to = *clean = calloc(size + 1, 1);
    if (!to) return FG_OUT_OF_MEMORY();
    for (const char *at = text, *end = text + size; at < end; at++) {
        // Files that were joined have a byte order mark each.
        if ((to == *clean || to[-1] == '\n') && end - at >= 3 && memcmp(at, "\xef\xbb\xbf", 3) == 0)
            at += 2;
        else if (*at != '\r' || at + 1 == end || at[1] != '\n')
            *to++ = (char)(*at == '\r' ? '\n' : *at);
    }
    const fg_status status = scan(*clean, name);
    if (status != FG_OK) free(*clean);
    return status;
}
