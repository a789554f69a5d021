// flashgen records.
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/files.h"
#include "cli/output.h"

static int count_lines(const char *text) {
    int count = 0;
    for (; (text = strchr(text, '\n')); text++) count++;
    return count;
}

static int export_records(const options *o) {
    const char *path = o->texts[OUTPUT] ? o->texts[OUTPUT] : "-";
    const bool to_file = strcmp(path, "-") != 0;
    char *text = NULL;
    int status = check_output(o, path, &RECORDS);
    if (status == EXIT_OK) status = outcome_of(fg_records_export(NULL, &text));
    if (status == EXIT_OK && !*text && to_file && is_marked(path, &RECORDS)) {
        status = complain(EXIT_FAILED, "there are no records in %s, so those in %s are kept",
                          fg_cache_dir(NULL), path);
    }
    if (status == EXIT_OK) status = write_whole(path, text, strlen(text));
    if (status == EXIT_OK && to_file) remark("exported %d records to %s", count_lines(text), path);
    fg_free(text);
    return status;
}

static int import_records(const options *o) {
    int status = EXIT_OK;
    for (int i = 1; status == EXIT_OK && i < o->word_count; i++) {
        char *text;
        size_t size;
        status = read_whole(o->words[i], &RECORDS, &text, &size);
        if (status == EXIT_OK)
            status = outcome_of(fg_records_import(NULL, text, size, o->words[i]));
        free(text);
    }
    return status;
}

typedef struct table {
    const options *o;
    int shown, unusable;
} table;

static void list_record(void *user, int32_t line, const char *text, const char *objection) {
    table *t = user;
    for (int i = 1; i < t->o->word_count; i++) {
        if (!text || !strcasestr(text, t->o->words[i])) return;
    }
    json_t *r = text ? json_loads(text, 0, NULL) : json_object();
    t->shown++, t->unusable += objection != NULL;
    if (t->o->json) {
        json_object_update_new(r, json_pack("{s:i s:b s:o?}", "line", line, "usable", !objection,
                                            "objection", json_string(objection)));
        print_json(r);
        return;
    }
    const char *const format = "%5s  %-16s %-7s %-32s %-26s %-8s %s\n";
    char number[16];
    snprintf(number, sizeof number, "%d", line);
    if (t->shown == 1) print(format, "line", "gpu", "arch", "kernel", "shape", "state", "tiling");
    print(format, number, text_of(r, "gpu"), text_of(r, "arch"), text_of(r, "spec"),
          text_of(r, "shape"),
          !text                                        ? "damaged"
          : objection                                  ? "stale"
          : json_is_true(json_object_get(r, "pinned")) ? "pinned"
                                                       : text_of(r, "outcome"),
          text_of(r, "tiling"));
    if (objection) print("       not used: %s\n", objection);
    json_decref(r);
}

static int list_records(const options *o) {
    table t = {.o = o};
    const int status = outcome_of(fg_records_list(NULL, list_record, &t));
    if (status == EXIT_OK && !o->json) {
        print("%d records, %d of them not used, in %s/records.jsonl\n", t.shown, t.unusable,
              fg_cache_dir(NULL));
    }
    return status;
}

static int pin_record(const options *o) {
    return outcome_of(fg_records_pin(NULL, &o->problem, o->device, 1));
}

static fg_status count_records(int *count) {
    char *text;
    const fg_status status = fg_records_export(NULL, &text);
    if (status == FG_OK) *count = count_lines(text);
    fg_free(text);
    return status;
}

static int remove_record(const options *o) {
    int before = 0, after = 0;
    show_log(FG_LOG_NONE); // counting leaves no line out of the file
    fg_status status = count_records(&before);
    if (status == FG_OK) status = fg_records_pin(NULL, &o->problem, o->device, 0);
    if (status == FG_OK) status = count_records(&after);
    if (status != FG_OK) return outcome_of(status);
    if (after == before) {
        return complain(EXIT_FAILED,
                        "there is no record for that kernel and shape on this GPU; see "
                        "`flashgen records list`");
    }
    remark("removed the record");
    return EXIT_OK;
}

int run_records(options *o) {
    static const struct {
        const char *name;
        int least_words, most_words;
        bool of_problem;
        int (*run)(const options *o);
    } ACTIONS[] = {{"export", 0, 1, false, export_records},
                   {"import", 2, INT32_MAX, false, import_records},
                   {"list", 0, INT32_MAX, false, list_records},
                   {"pin", 1, 1, true, pin_record},
                   {"remove", 1, 1, true, remove_record}};
    const char *action = o->word_count ? o->words[0] : o->json ? "list" : "export";
    for (size_t i = 0; i < sizeof ACTIONS / sizeof ACTIONS[0]; i++) {
        if (strcmp(action, ACTIONS[i].name) != 0 || o->word_count < ACTIONS[i].least_words ||
            o->word_count > ACTIONS[i].most_words ||
            ((o->narrowed || o->texts[ARCH]) && !ACTIONS[i].of_problem) ||
            (o->texts[OUTPUT] && ACTIONS[i].run != export_records))
            continue;
        show_log(FG_LOG_INFO);
        return ACTIONS[i].run(o);
    }
    return complain(EXIT_USAGE, "use records list [WORD...], records export [-o FILE], records "
                                "import FILE..., or records pin or remove with a problem's flags");
}
