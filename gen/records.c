#include "gen/records.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "gen/sources.h"
#include "runtime/file.h"

#define RECORDS "records.jsonl"
enum { LARGEST_FILE = 32 << 20 };

// A key has one record, or one for each GPU. Checking one runs the templates.
enum { MOST_CANDIDATES = 32 };

static const double LOCK_SECONDS = 10;

fg_status fg_records_path(const fg_engine *engine, const char *name, char *path) {
    if (fg_file_path(engine->cache_dir, name, "", path)) return FG_OK;
    return FG_FAIL(FG_ERROR_IO, "tuning records need a cache folder; set FLASHGEN_CACHE_DIR");
}

// The user's file. A missing one is empty.
static fg_status read_records(const fg_engine *engine, char *path, char **text, size_t *size) {
    FG_TRY(fg_records_path(engine, RECORDS, path));
    *text = fg_file_read(path, LARGEST_FILE, size);
    if (!*text && errno != ENOENT) return fg_file_failure("read", path);
    if (!*text) *text = strdup(""), *size = 0;
    return *text ? FG_OK : FG_OUT_OF_MEMORY();
}

// Far quicker than parsing the line.
static bool mentions(const fg_lines *lines, const char *spec) {
    const size_t length = strlen(spec);
    for (size_t i = 0; i + length + 2 <= lines->length; i++) {
        const char *at = lines->line + i;
        if (*at == '"' && at[length + 1] == '"' && strncasecmp(at + 1, spec, length) == 0)
            return true;
    }
    return false;
}

// The first record that holds. A line that cannot be read is a miss. Shipped records come with the
// templates, as the heuristic does, so like pinned ones they hold for any digest and NVRTC.
static bool search(const fg_engine *engine, const char *text, size_t size,
                   const fg_request *request, bool any_gpu, bool shipped, fg_record *record) {
    const fg_record wanted = fg_record_for(request);
    int candidates = 0;
    for (fg_lines lines = fg_lines_of(text, size);
         candidates < MOST_CANDIDATES && fg_lines_next(&lines);) {
        if (!mentions(&lines, request->spec)) continue;
        if (fg_record_parse(&lines, record) == FG_OK) {
            if (!(any_gpu ? fg_record_same_problem : fg_record_same_key)(record, &wanted)) continue;
            record->pinned |= shipped;
            if (fg_record_check(record, request) == FG_OK) return true;
            candidates++;
        }
        if (shipped) continue;
        fg_log(engine, FG_LOG_WARNING, "passing over %s/" RECORDS ":%d: %s", engine->cache_dir,
               lines.number, fg_last_error());
    }
    return false;
}

bool fg_records_find(const fg_engine *engine, const fg_request *request, fg_record *record) {
    char path[PATH_MAX], *text;
    size_t size;
    if (read_records(engine, path, &text, &size) != FG_OK) return false;
    const bool found = search(engine, text, size, request, !*request->gpu, false, record);
    free(text);
    return found;
}

// The user's record, or else a shipped one: for the same GPU, or else for another of its
// architecture.
static bool choose(const fg_engine *engine, const fg_request *request, fg_record *record) {
    if (fg_records_find(engine, request, record)) return true;
    const fg_source *shipped = fg_source_named("shipped.jsonl");
    const char *text = (const char *)shipped->text;
    return search(engine, text, shipped->size, request, false, true, record) ||
           search(engine, text, shipped->size, request, true, true, record);
}

void fg_records_apply(const fg_engine *engine, fg_request *request) {
    fg_record record;
    if (!*request->tiling && !request->invariant && choose(engine, request, &record))
        memcpy(request->tiling, record.tiling, sizeof request->tiling);
}

// A change to the user's file. Lines that it does not concern stay as they are, readable or not.
typedef struct change {
    fg_record *records;
    size_t count;
    bool remove; // the records with these keys, instead of replacing them
} change;

// A record, and where it stands in the change.
typedef struct ranked {
    const fg_record *record;
    size_t place;
} ranked;

static int by_key(const void *a, const void *b) {
    return fg_record_compare(((const ranked *)a)->record, ((const ranked *)b)->record);
}

static int by_key_and_place(const void *a, const void *b) {
    const int order = by_key(a, b);
    return order ? order : ((const ranked *)a)->place < ((const ranked *)b)->place ? -1 : 1;
}

// Leaves one of the change's records for each key, sorted, and returns how many. A later one wins
// unless only the earlier is pinned.
static size_t choose_winners(const change *c, ranked *winners) {
    for (size_t i = 0; i < c->count; i++) winners[i] = (ranked){&c->records[i], i};
    qsort(winners, c->count, sizeof *winners, by_key_and_place);
    size_t count = 0;
    for (size_t i = 0; i < c->count; i++) {
        if (!count || by_key(&winners[count - 1], &winners[i]) != 0) {
            winners[count++] = winners[i];
        } else if (winners[i].record->pinned || !winners[count - 1].record->pinned) {
            winners[count - 1] = winners[i];
        }
    }
    return count;
}

static bool write_changed(const change *c, const char *text, size_t size, FILE *to) {
    ranked *winners = calloc(c->count + 1, sizeof *winners);
    bool *wanted = calloc(c->count + 1, sizeof *wanted);
    bool ok = winners && wanted;
    const size_t count = ok ? choose_winners(c, winners) : 0;
    for (size_t i = 0; i < count; i++) wanted[winners[i].place] = !c->remove;
    for (fg_lines lines = fg_lines_of(text, size); ok && fg_lines_next(&lines);) {
        fg_record old;
        const fg_status parsed = fg_record_parse(&lines, &old);
        const ranked *rival =
            parsed == FG_OK ? bsearch(&(ranked){&old, 0}, winners, count, sizeof *winners, by_key)
                            : NULL;
        if (rival && (c->remove || !old.pinned || rival->record->pinned)) continue;
        if (rival) wanted[rival->place] = false;
        ok = parsed != FG_ERROR_MEMORY && fwrite(lines.line, lines.length, 1, to) == 1 &&
             fputc('\n', to) != EOF;
    }
    for (size_t i = 0; ok && i < c->count; i++) {
        if (!wanted[i]) continue;
        char *line = fg_record_format(&c->records[i]);
        ok = line && fprintf(to, "%s\n", line) > 0;
        free(line);
    }
    free(winners);
    free(wanted);
    return ok;
}

static fg_status check_size(const char *name, uint64_t size) {
    if (size <= LARGEST_FILE) return FG_OK;
    return FG_FAIL(FG_ERROR_UNSUPPORTED, "%s: tuning records may take at most %d MiB", name,
                   LARGEST_FILE >> 20);
}

static fg_status apply_locked(const fg_engine *engine, const change *c) {
    char path[PATH_MAX], *before, *after = NULL;
    size_t size_before, size_after;
    FG_TRY(read_records(engine, path, &before, &size_before));
    FILE *stream = open_memstream(&after, &size_after);
    bool ok = stream && write_changed(c, before, size_before, stream);
    ok = stream && fclose(stream) == 0 && after && ok;
    fg_status status = ok ? check_size(path, size_after) : FG_OUT_OF_MEMORY();
    if (status == FG_OK && !fg_file_publish(path, after, size_after))
        status = fg_file_failure("write", path);
    free(before);
    free(after);
    return status;
}

static fg_status apply(fg_engine *engine, const change *c) {
    char path[PATH_MAX];
    FG_TRY(fg_engine_resolve(&engine));
    FG_TRY(fg_records_path(engine, "records.lock", path));
    const int lock = fg_file_lock_within(path, LOCK_SECONDS);
    if (lock == FG_LOCK_BUSY) {
        return FG_FAIL(FG_ERROR_IO, "another process has held %s for %d s; is it stopped?", path,
                       (int)LOCK_SECONDS);
    }
    const fg_status status = apply_locked(engine, c);
    fg_file_unlock(lock);
    fg_engine_forget_routes(engine);
    return status;
}

fg_status fg_records_store(fg_engine *engine, const fg_record *record) {
    fg_record copy = *record;
    return apply(engine, &(change){&copy, 1, false});
}

// Every record of a text, or the first mistake. The caller frees c->records either way.
static fg_status parse_all(const char *text, size_t size, const char *name, change *c) {
    *c = (change){0};
    FG_TRY(check_size(name, size));
    size_t room = 0;
    for (fg_lines lines = fg_lines_of(text, size); fg_lines_next(&lines); c->count++) {
        if (c->count == room) {
            room = 2 * room + 16;
            fg_record *records = reallocarray(c->records, room, sizeof *records);
            if (!records) return FG_OUT_OF_MEMORY();
            c->records = records;
        }
        const fg_status status = fg_record_parse(&lines, &c->records[c->count]);
        if (status != FG_OK)
            return FG_FAIL(status, "%s:%d: %s", name, lines.number, fg_last_error());
    }
    return FG_OK;
}

fg_status fg_records_import(fg_engine *engine, const char *text, uint64_t size, const char *name) {
    FG_REQUIRE(text);
    change c;
    fg_status status = parse_all(text, size, name ? name : "records", &c);
    if (status == FG_OK) status = apply(engine, &c);
    free(c.records);
    return status;
}

fg_status fg_records_export(fg_engine *engine, char **text) {
    FG_REQUIRE(text);
    *text = NULL;
    char path[PATH_MAX], *all;
    size_t size;
    FG_TRY(fg_engine_resolve(&engine));
    FG_TRY(read_records(engine, path, &all, &size));
    change c;
    const fg_status status = parse_all(all, size, path, &c);
    free(c.records);
    if (status == FG_OK)
        *text = all;
    else
        free(all);
    return status;
}

fg_status fg_records_pin(fg_engine *engine, const fg_problem *problem, int32_t device,
                         int32_t pinned) {
    fg_request request;
    const fg_driver *driver;
    fg_device gpu;
    FG_TRY(fg_engine_resolve(&engine));
    FG_TRY(fg_request_on(problem, device, &request, &driver, &gpu));
    if (pinned && request.invariant) {
        return FG_FAIL(FG_ERROR_INVALID,
                       "batch_invariant is set, and such plans take no tiling from a record");
    }
    fg_record record = fg_record_for(&request), chosen;
    if (pinned && !*request.tiling && choose(engine, &request, &chosen)) {
        record = chosen;
        memcpy(record.gpu, request.gpu, sizeof record.gpu);
    } else if (pinned) {
        FG_TRY(fg_complete_tiling(&request, record.tiling));
    }
    record.pinned = true;
    return apply(engine, &(change){&record, 1, !pinned});
}
