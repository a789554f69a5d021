#include "gen/records/record.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "gen/nvrtc/compiler.h"
#include "runtime/os/json.h"
#include "runtime/os/text.h"
#include "runtime/problem/tiling.h"

enum { SCHEMA = 1, LONGEST_LINE = 16 << 10 };

typedef enum field_type { TEXT, NUMBER, REAL, FLAG } field_type;

typedef struct field {
    const char *key;
    field_type type;
    bool required;
    size_t offset, size;
} field;

#define FIELD(key, member, type, required)                                                         \
    { key, type, required, offsetof(fg_record, member), sizeof(((fg_record *)0)->member) }
static const field FIELDS[] = {
    FIELD("gpu", gpu, TEXT, true),
    FIELD("arch", arch, TEXT, true),
    FIELD("spec", spec, TEXT, true),
    FIELD("len_q", bucket.len_q, NUMBER, true),
    FIELD("len_k", bucket.len_k, NUMBER, true),
    FIELD("rows", bucket.rows, NUMBER, true),
    FIELD("group", bucket.group, NUMBER, true),
    FIELD("tiling", tiling, TEXT, true),
    FIELD("outcome", outcome, TEXT, false),
    FIELD("pinned", pinned, FLAG, false),
    FIELD("unfinished", unfinished, FLAG, false),
    FIELD("shape", shape, TEXT, false),
    FIELD("microseconds", microseconds, REAL, false),
    FIELD("default_microseconds", default_microseconds, REAL, false),
    FIELD("spread", spread, REAL, false),
    FIELD("error", error, REAL, false),
    FIELD("driver", driver, NUMBER, false),
    FIELD("nvrtc", nvrtc, NUMBER, false),
    FIELD("digest", digest, TEXT, false),
};

fg_record fg_record_for(const fg_request *request) {
    fg_record record = {.bucket = request->bucket};
    const fg_shape *s = &request->shape;
    const fg_compiler *compiler;
    const fg_driver *driver;
    memcpy(record.gpu, request->gpu, sizeof record.gpu);
    fg_tidy_spaces(record.gpu);
    memcpy(record.arch, request->arch, sizeof record.arch);
    memcpy(record.spec, request->spec, sizeof record.spec);
    char pages[32] = "";
    if (request->page_size) snprintf(pages, sizeof pages, " p=%" PRId64, request->page_size);
    snprintf(record.shape, sizeof record.shape,
             "b=%" PRId64 " h=%" PRId64 "/%" PRId64 " n=%" PRId64 "x%" PRId64 "%s", s->batch,
             s->heads, s->heads_kv, s->len_q, s->len_k, pages);
    if (fg_compiler_get(&compiler) == FG_OK) record.nvrtc = compiler->version;
    if (*request->gpu && fg_driver_find(&driver) == FG_OK) record.driver = driver->version;
    return record;
}

fg_lines fg_lines_of(const char *text, size_t size) {
    return (fg_lines){.next = text, .end = text + size};
}

bool fg_lines_next(fg_lines *lines) {
    while (lines->next < lines->end) {
        // Files that were joined have a byte order mark each.
        if (lines->end - lines->next >= 3 && memcmp(lines->next, "\xef\xbb\xbf", 3) == 0)
            lines->next += 3;
        const char *at = lines->line = lines->next;
        bool blank = true;
        for (; at < lines->end && *at != '\n' && *at != '\r'; at++)
            blank &= *at == ' ' || *at == '\t';
        lines->length = (size_t)(at - lines->line);
        lines->next =
            at + (at + 1 < lines->end && at[0] == '\r' && at[1] == '\n' ? 2 : at < lines->end);
        lines->number++;
        if (!blank) return true;
    }
    return false;
}

static fg_status read_field(const field *f, json_t *value, fg_record *record) {
    static const char *const wanted[] = {"a short string", "a whole number", "a number",
                                         "true or false"};
    void *to = (char *)record + f->offset;
    const double number = json_is_number(value) ? json_number_value(value) : -1;
    if (json_is_null(value) && !f->required) return FG_OK; // as tools for tables write a gap
    if (f->type == TEXT && json_is_string(value) && json_string_length(value) < f->size) {
        snprintf(to, f->size, "%s", json_string_value(value));
        fg_tidy_spaces(to);
    } else if (f->type == NUMBER && number >= 0 && number <= INT32_MAX && number == (int)number) {
        *(int *)to = (int)number;
    } else if (f->type == REAL && json_is_number(value)) {
        *(double *)to = json_number_value(value);
    } else if (f->type == FLAG && json_is_boolean(value)) {
        *(bool *)to = json_is_true(value);
    } else {
        return FG_FAIL(FG_ERROR_INVALID, "%s must be %s", f->key, wanted[f->type]);
    }
    return FG_OK;
}

static fg_status read_object(json_t *object, fg_record *record) {
    const char *key;
    json_t *value;
    double schema = 0;
    json_object_foreach(object, key, value) {
        if (strcasecmp(key, "schema") == 0) schema = json_number_value(value);
    }
    if (schema > SCHEMA) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "the record has schema %g, and this flashgen reads %d",
                       schema, SCHEMA);
    }
    bool seen[FG_COUNT(FIELDS)] = {false};
    json_object_foreach(object, key, value) {
        size_t i = 0;
        while (i < FG_COUNT(FIELDS) && strcasecmp(key, FIELDS[i].key) != 0) i++;
        if (strcasecmp(key, "schema") == 0) continue;
        if (i == FG_COUNT(FIELDS))
            return FG_FAIL(FG_ERROR_INVALID, "there is no key '%.60s'", fg_escape(key).text);
        if (seen[i]) return FG_FAIL(FG_ERROR_INVALID, "%s is given twice", FIELDS[i].key);
        FG_TRY(read_field(&FIELDS[i], value, record));
        seen[i] = true;
    }
    if (schema != SCHEMA)
        return FG_FAIL(FG_ERROR_INVALID, "a record is an object with \"schema\": %d", SCHEMA);
    for (size_t i = 0; i < FG_COUNT(FIELDS); i++) {
        if (FIELDS[i].required && !seen[i])
            return FG_FAIL(FG_ERROR_INVALID, "%s is missing", FIELDS[i].key);
    }
    FG_TRY(fg_bucket_check(record->bucket));
    if (strcasecmp(record->arch, "sm_90") == 0) memcpy(record->arch, "sm_90a", sizeof "sm_90a");
    fg_knobs knobs;
    if (fg_tiling_parse(record->tiling, &knobs)) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID, "tiling is '%s'; it should read like 128x64,stages=2",
                   fg_escape(record->tiling).text);
}

fg_status fg_record_parse(const fg_lines *lines, fg_record *record) {
    *record = (fg_record){.line = lines->number};
    if (memchr(lines->line, 0, lines->length)) {
        return FG_FAIL(FG_ERROR_INVALID, "it is not UTF-8 text; if it is UTF-16, save it as UTF-8");
    }
    if (lines->length > LONGEST_LINE)
        return FG_FAIL(FG_ERROR_INVALID, "the line is longer than %d bytes", LONGEST_LINE);
    json_t *object;
    FG_TRY(fg_json_parse(lines->line, lines->length, FG_ERROR_INVALID, "the line", &object));
    const fg_status status = read_object(object, record);
    json_decref(object);
    return status;
}

char *fg_record_format(const fg_record *record) {
    json_t *object = json_pack("{s:i}", "schema", SCHEMA);
    int failed = 0;
    for (const field *f = FIELDS; f < FIELDS + FG_COUNT(FIELDS); f++) {
        const void *from = (const char *)record + f->offset;
        static const char zeros[FG_TILING_BYTES];
        if (!f->required && memcmp(from, zeros, f->type == TEXT ? 1 : f->size) == 0) continue;
        failed |= json_object_set_new(object, f->key,
                                      f->type == TEXT     ? json_string(from)
                                      : f->type == NUMBER ? json_integer(*(const int *)from)
                                      : f->type == REAL   ? json_real(*(const double *)from)
                                                          : json_true());
    }
    char *line = failed ? NULL : fg_json_format(object, JSON_REAL_PRECISION(5));
    json_decref(object);
    return line;
}

static int compare_problems(const fg_record *a, const fg_record *b) {
    int order = memcmp(&a->bucket, &b->bucket, sizeof a->bucket);
    if (!order) order = strcasecmp(a->spec, b->spec);
    return order ? order : strcasecmp(a->arch, b->arch);
}

int fg_record_compare(const fg_record *a, const fg_record *b) {
    const int order = compare_problems(a, b);
    return order ? order : strcasecmp(a->gpu, b->gpu);
}

bool fg_record_same_problem(const fg_record *a, const fg_record *b) {
    return compare_problems(a, b) == 0;
}

bool fg_record_same_key(const fg_record *a, const fg_record *b) {
    return fg_record_compare(a, b) == 0;
}
