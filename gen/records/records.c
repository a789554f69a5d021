// Reading the records. change.c changes them.
#include "gen/records/records.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "gen/lua/sources.h"
#include "gen/records/check.h"
#include "runtime/os/file.h"

enum { LARGEST_FILE = 32 << 20 };

// A key has one record, or one for each GPU. Checking one runs the templates.
enum { MOST_CANDIDATES = 32 };

fg_status fg_records_path(const fg_engine *engine, const char *name, char *path) {
    if (fg_file_path(engine->cache_dir, name, "", path)) return FG_OK;
    return FG_FAIL(FG_ERROR_IO, "tuning records need a cache folder; set FLASHGEN_CACHE_DIR");
}

fg_status fg_store_check_size(const char *name, uint64_t size) {
    if (size <= LARGEST_FILE) return FG_OK;
    return FG_FAIL(FG_ERROR_UNSUPPORTED, "%s: tuning records may take at most %d MiB", name,
                   LARGEST_FILE >> 20);
}

fg_status fg_store_read(const fg_engine *engine, fg_store *store) {
    store->text = NULL;
    FG_TRY(fg_records_path(engine, "records.jsonl", store->path));
    store->text = fg_file_read(store->path, LARGEST_FILE, &store->size);
    if (store->text) return FG_OK;
    if (errno == EFBIG) return fg_store_check_size(store->path, UINT64_MAX);
    if (errno != ENOENT && errno != ENOTDIR) return fg_file_failure("read", store->path);
    store->text = strdup(""), store->size = 0;
    return store->text ? FG_OK : FG_OUT_OF_MEMORY();
}

fg_status fg_store_consult(const fg_engine *engine, fg_store *store) {
    const fg_status status = fg_store_read(engine, store);
    if (status == FG_OK || status == FG_ERROR_MEMORY) return status;
    if (engine->cache_dir)
        fg_log(&engine->log, FG_LOG_WARNING, "passing over all your tuning records: %s",
               fg_last_error());
    store->text = strdup(""), store->size = 0;
    return store->text ? FG_OK : FG_OUT_OF_MEMORY();
}

// Far quicker than parsing the line. A writer of JSON may have escaped any character.
static bool may_name(const fg_lines *lines, const char *spec) {
    const size_t length = strlen(spec);
    for (size_t i = 0; i + length < lines->length; i++) {
        const char *at = lines->line + i;
        if ((*at | ' ') == *spec && strncasecmp(at, spec, length) == 0 && at[length] != '-' &&
            !isalnum((unsigned char)at[length]))
            return true;
    }
    return memchr(lines->line, '\\', lines->length);
}

typedef struct search {
    const char *path, *text; // no path: the shipped records
    size_t size;
    const fg_engine *engine; // whose log hears of lines that are passed over, or NULL
    bool any_gpu;
    bool again; // damaged lines have been reported
} search;

// The first GPU's record that holds. Of several with one key, it is the one that an import would
// keep. Shipped records come with the templates, as the heuristic does, so like pinned ones they
// hold for any digest and NVRTC.
static bool find(search s, const fg_request *request, fg_record *best) {
    const fg_record wanted = fg_record_for(request);
    bool found = false;
    int candidates = 0;
    size_t warnings = 0;
    for (fg_lines lines = fg_lines_of(s.text, s.size); fg_lines_next(&lines);) {
        if (!may_name(&lines, request->spec)) continue;
        fg_record r;
        fg_status status = fg_record_parse(&lines, &r);
        if (status != FG_OK && s.again) continue;
        if (status == FG_OK) {
            if (!fg_record_same_problem(&r, &wanted)) continue;
            if (!s.path) r.pinned = true, r.line = 0;
            if (found && (!fg_record_same_key(&r, best) || r.pinned < best->pinned)) continue;
            if (!s.any_gpu && !fg_record_same_key(&r, &wanted)) {
                if (!s.engine) continue;
                fg_log(&s.engine->log, FG_LOG_DEBUG,
                       "passing over %s:%d: it is for the GPU '%s', not '%s'", s.path, lines.number,
                       r.gpu, wanted.gpu);
                continue;
            }
            status = candidates++ < MOST_CANDIDATES
                         ? fg_record_check(&r, request)
                         : FG_FAIL(FG_ERROR_INVALID, "a plan tries at most %d records for its key",
                                   MOST_CANDIDATES);
        }
        if (status == FG_OK) *best = r, found = true;
        if (status == FG_OK || !s.engine) continue;
        fg_log(&s.engine->log, fg_log_repeated(&warnings), "passing over %s:%d: %s", s.path,
               lines.number, fg_last_error());
    }
    if (s.engine) fg_log_rest(&s.engine->log, warnings);
    return found;
}

static search among_users(const fg_store *store, const fg_engine *log, const fg_request *request) {
    return (search){store->path, store->text, store->size, log, .any_gpu = !*request->gpu};
}

bool fg_records_find(const fg_engine *engine, const fg_request *request, fg_record *record) {
    fg_store store;
    const bool found = fg_store_consult(engine, &store) == FG_OK &&
                       find(among_users(&store, engine, request), request, record);
    free(store.text);
    return found;
}

// The record that holds for the nearest other bucket in the request's range.
static bool find_in_range(search s, const fg_request *request, fg_record *record) {
    if (fg_bucket_same(request->range.least, request->range.most)) return false;
    bool recorded[FG_BUCKETS] = {false};
    for (fg_lines lines = fg_lines_of(s.text, s.size); fg_lines_next(&lines);) {
        fg_record r;
        if (may_name(&lines, request->spec) && fg_record_parse(&lines, &r) == FG_OK &&
            strcasecmp(r.arch, request->arch) == 0 && !fg_bucket_same(r.bucket, request->bucket))
            recorded[fg_bucket_index(r.bucket)] = true;
    }
    s.again = true;
    fg_request narrow = *request;
    for (int i; (i = fg_bucket_nearest(recorded, request->range, request->bucket)) >= 0;) {
        fg_request_narrow(&narrow, fg_bucket_number(i));
        if (find(s, &narrow, record)) return true;
        recorded[i] = false;
    }
    return false;
}

// For the same GPU, or else for another of its architecture.
static bool find_shipped(const fg_request *request, fg_record *record) {
    const fg_source *shipped = fg_source_named("shipped.jsonl");
    const char *text = (const char *)shipped->text;
    return find((search){.text = text, .size = shipped->size}, request, record) ||
           find((search){.text = text, .size = shipped->size, .any_gpu = true}, request, record);
}

static bool takes_records(const fg_request *request) {
    return !*request->tiling && !request->invariant;
}

bool fg_store_choose(const fg_store *store, const fg_engine *engine, const fg_request *request,
                     fg_record *record) {
    const search users = among_users(store, engine, request);
    return takes_records(request) &&
           (find(users, request, record) || find_in_range(users, request, record) ||
            find_shipped(request, record));
}

void fg_records_apply(const fg_engine *engine, fg_request *request) {
    if (!takes_records(request)) return;
    fg_store store;
    fg_record record;
    const bool readable = fg_store_consult(engine, &store) == FG_OK;
    if (readable ? fg_store_choose(&store, engine, request, &record)
                 : find_shipped(request, &record)) {
        fg_request_narrow(request, record.bucket);
        memcpy(request->tiling, record.tiling, sizeof request->tiling);
    }
    free(store.text);
}

// `to` has room for the store and two bytes more.
static fg_status copy_readable(const fg_engine *engine, const fg_store *store, char *to) {
    size_t warnings = 0;
    for (fg_lines lines = fg_lines_of(store->text, store->size); fg_lines_next(&lines);) {
        fg_record record;
        const fg_status status = fg_record_parse(&lines, &record);
        if (status == FG_ERROR_MEMORY) return status;
        if (status == FG_OK) {
            to = mempcpy(to, lines.line, lines.length);
            *to++ = '\n';
        } else {
            fg_log(&engine->log, fg_log_repeated(&warnings),
                   "leaving out %s:%d: %s; mend or delete it", store->path, lines.number,
                   fg_last_error());
        }
    }
    *to = '\0';
    fg_log_rest(&engine->log, warnings);
    return FG_OK;
}

fg_status fg_records_export(fg_engine *engine, char **text) {
    FG_REQUIRE(text);
    *text = NULL;
    fg_store store;
    FG_TRY(fg_engine_resolve(&engine));
    FG_TRY(fg_store_read(engine, &store));
    char *copy = malloc(store.size + 2);
    const fg_status status = copy ? copy_readable(engine, &store, copy) : FG_OUT_OF_MEMORY();
    if (status == FG_OK)
        *text = copy;
    else
        free(copy);
    free(store.text);
    return status;
}

static fg_status list_line(fg_record_judge *judge, const fg_lines *lines, fg_record_visitor *visit,
                           void *user) {
    fg_record record;
    char *json = NULL, objection[1024];
    fg_status status = fg_record_parse(lines, &record);
    if (status == FG_ERROR_MEMORY) return status;
    if (status == FG_OK) {
        status = fg_record_judge_check(judge, &record);
        if (status != FG_OK && status != FG_ERROR_INVALID) return status;
        if (!(json = fg_record_format(&record))) return FG_OUT_OF_MEMORY();
    }
    snprintf(objection, sizeof objection, "%s", fg_last_error());
    visit(user, lines->number, json, status == FG_OK ? NULL : objection);
    free(json);
    return FG_OK;
}

fg_status fg_records_list(fg_engine *engine, fg_record_visitor *visit, void *user) {
    FG_REQUIRE(visit);
    fg_store store;
    FG_TRY(fg_engine_resolve(&engine));
    FG_TRY(fg_store_read(engine, &store));
    fg_record_judge judge = fg_record_judge_open(NULL);
    fg_status status = FG_OK;
    for (fg_lines lines = fg_lines_of(store.text, store.size);
         status == FG_OK && fg_lines_next(&lines);)
        status = list_line(&judge, &lines, visit, user);
    fg_record_judge_close(&judge);
    free(store.text);
    return status;
}
