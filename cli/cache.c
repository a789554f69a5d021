// flashgen cache.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/output.h"

typedef struct totals {
    bool json;
    uint64_t entries, bytes;
} totals;

static void list_entry(void *user, const char *path, uint64_t bytes, const fg_kernel_report *k) {
    totals *t = user;
    t->entries++;
    t->bytes += bytes;
    const char *name = strrchr(path, '/') + 1;
    if (t->json) {
        json_t *object = k ? kernel_json(k) : json_object();
        json_object_set_new(object, "file", json_string(name));
        json_object_set_new(object, "bytes", json_integer((json_int_t)bytes));
        json_object_set_new(object, "damaged", json_boolean(!k));
        print_json(object);
    } else if (k) {
        printf("%.8s %6" PRIu64 "  %s  %s  %s\n", name, bytes, k->arch, k->spec, k->tiling);
    } else {
        printf("%.8s %6" PRIu64 "  damaged, or not private; it will be compiled again\n", name,
               bytes);
    }
}

int run_cache(options *o) {
    const char *action = o->word_count ? o->words[0] : "list", *dir = fg_cache_dir(NULL);
    const bool clear = strcmp(action, "clear") == 0, list = strcmp(action, "list") == 0;
    if (o->word_count > 1 || (!clear && !list && strcmp(action, "dir") != 0)) {
        fprintf(stderr, "flashgen: cache takes one action, not '%s'; allowed: list, clear, dir\n",
                o->words[o->word_count - 1]);
        return EXIT_USAGE;
    }
    uint64_t limit;
    const fg_status configured = fg_cache_limit(NULL, &limit);
    if (configured != FG_OK) return outcome_of(configured);
    if (!dir) {
        fputs("flashgen: there is no cache folder; set FLASHGEN_CACHE_DIR or HOME\n", stderr);
        return EXIT_FAILED;
    }
    totals t = {.json = o->json};
    const fg_status status = clear  ? fg_cache_clear(NULL, &t.entries)
                             : list ? fg_cache_list(NULL, list_entry, &t)
                                    : FG_OK;
    if (status != FG_OK) return outcome_of(status);
    if (o->json) {
        if (clear) print_json(json_pack("{s:I}", "removed", (json_int_t)t.entries));
        if (!clear && !list) print_json(json_pack("{s:o?}", "dir", json_string(dir)));
    } else if (clear) {
        printf("removed %" PRIu64 " files from %s\n", t.entries, dir);
    } else if (list) {
        printf("%" PRIu64 " entries, %" PRIu64 " bytes of at most %" PRIu64 ", in %s\n", t.entries,
               t.bytes, limit, dir);
    } else {
        puts(dir);
    }
    return EXIT_OK;
}
