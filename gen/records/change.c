// Changing the user's records. Lines that a change does not concern stay as they are, readable or
// not.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gen/records/check.h"
#include "gen/records/records.h"
#include "runtime/os/file.h"

static const double LOCK_SECONDS = 10;

typedef struct arrival {
    fg_record record;
    bool usable, dropped;
} arrival;

typedef struct change {
    fg_engine *engine;
    const char *name; // of the text that the records come from, or NULL
    arrival *arrivals;
    size_t count;
    bool remove; // the records with these keys, instead of replacing them
    fg_record_judge judge;
    size_t warnings;
} change;

// Of two records with one key, the later stays unless it ranks lower.
static int rank(const fg_record *record, bool usable) { return 2 * usable + record->pinned; }

static void drop(change *c, arrival *loser, const fg_record *winner, const char *winners_file) {
    loser->dropped = true;
    if (loser->usable && strcmp(loser->record.tiling, winner->tiling) == 0) return;
    char place[PATH_MAX + 16] = "the new record";
    if (c->name) snprintf(place, sizeof place, "%s:%d", c->name, loser->record.line);
    fg_log(&c->engine->log, fg_log_repeated(&c->warnings),
           "leaving out %s: %s:%d has the same GPU, kernel and shapes, and %s", place, winners_file,
           winner->line,
           winner->pinned  ? "is pinned"
           : loser->usable ? "comes later"
                           : "is kept");
}

static int by_key(const void *a, const void *b) {
    return fg_record_compare(&(*(arrival *const *)a)->record, &(*(arrival *const *)b)->record);
}

static int by_key_and_place(const void *a, const void *b) {
    const int order = by_key(a, b);
    return order ? order : *(arrival *const *)a < *(arrival *const *)b ? -1 : 1;
}

// Leaves one of the change's records for each key, sorted, and returns how many.
static size_t choose_winners(change *c, arrival **winners) {
    for (size_t i = 0; i < c->count; i++) winners[i] = &c->arrivals[i];
    qsort(winners, c->count, sizeof(arrival *), by_key_and_place);
    size_t count = 0;
    for (size_t i = 0; i < c->count; i++) {
        if (!count || by_key(&winners[count - 1], &winners[i]) != 0) {
            winners[count++] = winners[i];
            continue;
        }
        arrival *early = winners[count - 1], *late = winners[i];
        const bool replaces =
            rank(&late->record, late->usable) >= rank(&early->record, early->usable);
        winners[count - 1] = replaces ? late : early;
        drop(c, replaces ? early : late, &winners[count - 1]->record, c->name);
    }
    return count;
}

// Whether a stored record stays, though `rival` has its key.
static fg_status contest(change *c, const char *path, const fg_record *old, arrival *rival,
                         bool *stays) {
    const int challenge = rank(&rival->record, rival->usable);
    *stays = false;
    if (c->remove || challenge >= rank(old, true)) return FG_OK;
    const fg_status status = fg_record_judge_check(&c->judge, old);
    if (status != FG_OK && status != FG_ERROR_INVALID) return status;
    *stays = challenge < rank(old, status == FG_OK);
    if (*stays && !rival->dropped) drop(c, rival, old, path);
    if (*stays || !old->pinned) return FG_OK;
    fg_log(&c->engine->log, fg_log_repeated(&c->warnings), "replacing the pin at %s:%d: %s", path,
           old->line, fg_last_error());
    return FG_OK;
}

static fg_status write_changed(change *c, const fg_store *store, arrival **winners, FILE *to) {
    const size_t count = choose_winners(c, winners);
    for (fg_lines lines = fg_lines_of(store->text, store->size); fg_lines_next(&lines);) {
        arrival old;
        const fg_status parsed = fg_record_parse(&lines, &old.record);
        if (parsed == FG_ERROR_MEMORY) return parsed;
        arrival **rival =
            parsed == FG_OK ? bsearch(&(arrival *){&old}, winners, count, sizeof(arrival *), by_key)
                            : NULL;
        bool stays = true;
        if (rival) FG_TRY(contest(c, store->path, &old.record, *rival, &stays));
        if (stays && (fwrite(lines.line, lines.length, 1, to) != 1 || fputc('\n', to) == EOF))
            return FG_OUT_OF_MEMORY();
    }
    for (size_t i = 0; i < c->count && !c->remove; i++) {
        if (c->arrivals[i].dropped) continue;
        char *line = fg_record_format(&c->arrivals[i].record);
        const bool written = line && fprintf(to, "%s\n", line) > 0;
        free(line);
        if (!written) return FG_OUT_OF_MEMORY();
    }
    return FG_OK;
}

static fg_status apply_locked(change *c) {
    fg_store store;
    char *after = NULL;
    size_t size;
    FG_TRY(fg_store_read(c->engine, &store));
    arrival **winners = calloc(c->count + 1, sizeof(arrival *));
    FILE *to = winners ? open_memstream(&after, &size) : NULL;
    fg_status status = to ? write_changed(c, &store, winners, to) : FG_OUT_OF_MEMORY();
    if (to && (fclose(to) != 0 || !after)) status = FG_OUT_OF_MEMORY();
    if (status == FG_OK) status = fg_store_check_size(store.path, size);
    if (status == FG_OK && !fg_file_replace(store.path, after, size))
        status = fg_file_failure("write", store.path);
    free(winners);
    free(store.text);
    free(after);
    return status;
}

static fg_status apply(change *c) {
    char path[PATH_MAX];
    FG_TRY(fg_records_path(c->engine, "records.lock", path));
    const int lock = fg_file_lock_within(path, LOCK_SECONDS);
    if (lock == FG_LOCK_BUSY) {
        return FG_FAIL(FG_ERROR_IO, "another process has held %s for %d s; is it stopped?", path,
                       (int)LOCK_SECONDS);
    }
    const fg_status status = apply_locked(c);
    fg_file_unlock(lock);
    fg_engine_forget_routes(c->engine);
    return status;
}

static fg_status apply_one(fg_engine *engine, const fg_request *request, const fg_record *record,
                           bool remove) {
    arrival one = {*record, .usable = true};
    change c = {engine, NULL, &one, 1, remove, fg_record_judge_open(request), 0};
    const fg_status status = apply(&c);
    fg_record_judge_close(&c.judge);
    return status;
}

fg_status fg_records_store(fg_engine *engine, const fg_request *request, const fg_record *record) {
    return apply_one(engine, request, record, false);
}

// A record that is merely stale may serve another machine, or another version of flashgen.
static fg_status admit(change *c, const fg_lines *lines, arrival *a) {
    FG_TRY(fg_record_parse(lines, &a->record));
    FG_TRY(fg_record_check_key(&a->record));
    const fg_status status = fg_record_judge_check(&c->judge, &a->record);
    a->usable = status == FG_OK, a->dropped = false;
    if (status != FG_ERROR_INVALID || a->record.pinned) return status;
    fg_log(&c->engine->log, fg_log_repeated(&c->warnings), "no plan here will use %s:%d: %s",
           c->name, lines->number, fg_last_error());
    return FG_OK;
}

// Every record of a text, or the first mistake.
static fg_status admit_all(change *c, const char *text, size_t size) {
    FG_TRY(fg_store_check_size(c->name, size));
    size_t room = 0;
    for (fg_lines lines = fg_lines_of(text, size); fg_lines_next(&lines); c->count++) {
        if (c->count == room) {
            room = 2 * room + 16;
            arrival *arrivals = reallocarray(c->arrivals, room, sizeof *arrivals);
            if (!arrivals) return FG_OUT_OF_MEMORY();
            c->arrivals = arrivals;
        }
        const fg_status status = admit(c, &lines, &c->arrivals[c->count]);
        if (status != FG_OK)
            return FG_FAIL(status, "%s:%d: %s", c->name, lines.number, fg_last_error());
    }
    return FG_OK;
}

fg_status fg_records_import(fg_engine *engine, const char *text, uint64_t size, const char *name) {
    FG_REQUIRE(text);
    FG_TRY(fg_engine_resolve(&engine));
    change c = {engine, name ? name : "records", .judge = fg_record_judge_open(NULL)};
    fg_status status = admit_all(&c, text, size);
    if (status == FG_OK) status = apply(&c);
    fg_log_rest(&engine->log, c.warnings);
    size_t kept = 0;
    for (size_t i = 0; i < c.count; i++) kept += !c.arrivals[i].dropped;
    if (status == FG_OK)
        fg_log(&engine->log, FG_LOG_INFO, "imported %zu of %zu records from %s", kept, c.count,
               c.name);
    fg_record_judge_close(&c.judge);
    free(c.arrivals);
    return status;
}

// The record of today's choice, or else a new one with the request's tiling in full.
static fg_status record_choice(const fg_engine *engine, const fg_request *request,
                               fg_record *record) {
    fg_store store;
    fg_record chosen;
    FG_TRY(fg_store_read(engine, &store));
    const bool found = fg_store_choose(&store, engine, request, &chosen);
    free(store.text);
    if (!found) return fg_complete_tiling(request, record->tiling);
    if (!fg_bucket_same(chosen.bucket, record->bucket)) {
        fg_request tiled = *request;
        fg_request_narrow(&tiled, chosen.bucket);
        memcpy(tiled.tiling, chosen.tiling, sizeof tiled.tiling);
        return fg_complete_tiling(&tiled, record->tiling);
    }
    memcpy(chosen.gpu, record->gpu, sizeof chosen.gpu);
    *record = chosen;
    return FG_OK;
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
    fg_record record = fg_record_for(&request);
    if (pinned) FG_TRY(record_choice(engine, &request, &record));
    record.pinned = true;
    FG_TRY(apply_one(engine, &request, &record, !pinned));
    if (pinned) fg_log(&engine->log, FG_LOG_INFO, "pinned %s to %s", record.spec, record.tiling);
    return FG_OK;
}
