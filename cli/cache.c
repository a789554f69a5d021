// flashgen cache.
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/output.h"

static void collect_entry(void *entries, const char *path, uint64_t bytes,
                          const fg_kernel_report *k) {
    struct stat status = {0};
    stat(path, &status);
    json_t *entry = k ? kernel_json(k) : json_object();
    json_object_update_new(entry, json_pack("{s:s s:I s:b s:I}", "file", strrchr(path, '/') + 1,
                                            "bytes", (json_int_t)bytes, "damaged", !k, "last_used",
                                            (json_int_t)status.st_mtime));
    json_array_append_new(entries, entry);
}

static int latest_first(const void *first, const void *second) {
    json_t *a = *(json_t *const *)first, *b = *(json_t *const *)second;
    const double x = number_of(a, "last_used"), y = number_of(b, "last_used");
    return x != y ? (x < y) - (x > y) : strcmp(text_of(a, "spec"), text_of(b, "spec"));
}

static void print_entry(json_t *entry) {
    const time_t used = (time_t)number_of(entry, "last_used");
    char when[32];
    strftime(when, sizeof when, "%F %R", localtime(&used));
    print("%.8s %7.0f  %s  ", text_of(entry, "file"), number_of(entry, "bytes"), when);
    if (json_is_true(json_object_get(entry, "damaged")))
        print("damaged, or not private; it will be compiled again\n");
    else
        print("%-6s  %s  %s\n", text_of(entry, "arch"), text_of(entry, "spec"),
              text_of(entry, "tiling"));
}

static int list_cache(const options *o, const char *dir, uint64_t limit) {
    json_t *entries = json_array();
    int status = outcome_of(fg_cache_list(NULL, collect_entry, entries));
    const size_t count = json_array_size(entries);
    json_t **sorted = status == EXIT_OK ? calloc(count + 1, sizeof(json_t *)) : NULL;
    if (sorted) {
        for (size_t i = 0; i < count; i++) sorted[i] = json_array_get(entries, i);
        qsort(sorted, count, sizeof(json_t *), latest_first);
        if (count && !o->json)
            print("key        bytes  last used         arch    kernel and tiling\n");
        double bytes = 0;
        for (size_t i = 0; i < count; i++) {
            bytes += number_of(sorted[i], "bytes");
            if (o->json)
                print_json(json_incref(sorted[i]));
            else
                print_entry(sorted[i]);
        }
        if (!o->json)
            print("%zu entries, %.0f bytes of at most %" PRIu64 ", in %s\n", count, bytes, limit,
                  dir);
    } else if (status == EXIT_OK) {
        status = complain(EXIT_FAILED, "out of host memory");
    }
    free(sorted);
    json_decref(entries);
    return status;
}

static int clear_cache(const options *o, const char *dir) {
    static const char *const TUNING[] = {"records.jsonl", "trials.jsonl"};
    uint64_t removed;
    bool kept = false;
    const fg_status status = fg_cache_clear(NULL, &removed);
    if (status != FG_OK) return outcome_of(status);
    for (size_t i = 0; i < sizeof TUNING / sizeof TUNING[0]; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", dir, TUNING[i]);
        if (!o->with_records)
            kept |= access(path, F_OK) == 0;
        else if (unlink(path) == 0)
            removed++;
        else if (errno != ENOENT)
            return complain(EXIT_FAILED, "cannot remove %s: %s", path, strerror(errno));
    }
    if (o->json) {
        print_json(json_pack("{s:I s:b}", "removed", (json_int_t)removed, "kept_records", kept));
    } else {
        print("removed %" PRIu64 " files from %s\n%s", removed, dir,
              kept ? "kept the tuning records and trials, which --records removes too\n" : "");
    }
    return EXIT_OK;
}

int run_cache(options *o) {
    const char *action = o->word_count ? o->words[0] : "list", *dir = fg_cache_dir(NULL);
    const bool clear = strcmp(action, "clear") == 0, list = strcmp(action, "list") == 0;
    if (o->word_count > 1 || (!clear && !list && strcmp(action, "dir") != 0)) {
        return complain(EXIT_USAGE, "cache takes one action, not '%s'; allowed: list, clear, dir",
                        o->words[o->word_count - 1]);
    }
    if (o->with_records && !clear) return complain(EXIT_USAGE, "--records goes with cache clear");
    uint64_t limit;
    const fg_status configured = fg_cache_limit(NULL, &limit);
    if (configured != FG_OK) return outcome_of(configured);
    if (!dir)
        return complain(EXIT_FAILED, "there is no cache folder; set FLASHGEN_CACHE_DIR or HOME");
    if (clear) return clear_cache(o, dir);
    if (list) return list_cache(o, dir, limit);
    if (o->json)
        print_json(json_pack("{s:o?}", "dir", json_string(dir)));
    else
        puts(dir);
    return EXIT_OK;
}
