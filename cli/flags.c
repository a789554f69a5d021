#include "cli/flags.h"

#include <stdio.h>
#include <string.h>

#include "cli/output.h"

#define VALUE(name, flag, help, shown)                                                             \
    { name, 0, POPT_ARG_STRING, NULL, flag, help, shown }
#define SWITCH(name, flag, help)                                                                   \
    { name, 0, POPT_ARG_NONE, NULL, flag, help, NULL }

static const struct {
    unsigned group;
    struct poptOption option;
} OWN_FLAGS[] = {
    {TAKES_TRIAL, VALUE("scale", SCALE, "of the scores (default: 1/sqrt(d))", "X")},
    {TAKES_TRIAL, VALUE("seed", SEED, "of the inputs", "N")},
    {TAKES_TRIAL, VALUE("window", WINDOW, "that feature (default RIGHT: 0)", "LEFT[,RIGHT]")},
    {TAKES_TRIAL, VALUE("set", SET, "a variant's parameters", "NAME=X[,...]")},
    {TAKES_DEVICE, VALUE("device", DEVICE, "CUDA device ordinal", "N")},
    {TAKES_FORMAT, SWITCH("ptx", PTX, "print the PTX, not the CUDA source")},
    {TAKES_FORMAT, SWITCH("launches", LAUNCHES, "print the launch program instead")},
    {TAKES_TUNING, VALUE("budget", BUDGET, "start no more work after this long", "TIME")},
    {TAKES_TUNING, VALUE("timeout", TIMEOUT, "when a candidate counts as hung", "TIME")},
    {TAKES_TUNING, SWITCH("again", AGAIN, "ignore earlier runs' results")},
    {TAKES_TUNING, SWITCH("exhaustive", EXHAUSTIVE, "try the whole tiling space")},
    {TAKES_TUNING, SWITCH("dry-run", DRY_RUN, "only list what would be tuned")},
    {TAKES_TUNING, VALUE("report", REPORT, "write an HTML page with plots", "FILE")},
    {TAKES_OUTPUT, {"output", 'o', POPT_ARG_STRING, NULL, OUTPUT, "where to write", "FILE"}},
    {TAKES_PACKING, VALUE("c-symbol", C_SYMBOL, "write C source that defines this array", "NAME")},
    {TAKES_PACKING, VALUE("gpu", GPU, "whose tuning records apply (default: any)", "NAME")},
    {TAKES_CLEARING, SWITCH("records", WITH_RECORDS, "clear the tuning records and trials too")},
    {TAKES_HEALTH, SWITCH("require-gpu", REQUIRE_GPU, "fail unless kernels run on a GPU")},
    {TAKES_JSON, SWITCH("json", JSON, "print JSON")},
};

static json_t *schema; // which the flags point into
static flag flags[FLAG_END];
static int count;

// A NULL `shown` makes a switch. A row without help has no flag.
static void add_row(unsigned group, json_t *row, const char *shown) {
    const char *name = text_of(row, "name"), *help = text_of(row, "help");
    if (!*help || FIRST_UNNAMED + count >= FLAG_END) return;
    const int number = strcmp(name, "arch") == 0      ? ARCH
                       : strcmp(name, "variant") == 0 ? VARIANT
                       : strcmp(name, "tile") == 0    ? TILE
                                                      : FIRST_UNNAMED + count;
    flag *f = &flags[count++];
    *f = (flag){group,
                {f->name, 0, shown ? POPT_ARG_STRING : POPT_ARG_NONE, NULL, number, help, shown},
                row,
                ""};
    snprintf(f->name, sizeof f->name, "%s", name);
    for (char *c; (c = strchr(f->name, '_'));) *c = '-';
}

bool flags_load(void) {
    char *text;
    if (outcome_of(fg_schema(&text)) != EXIT_OK) return false;
    schema = json_loads(text, 0, NULL);
    fg_free(text);
    if (!schema) complain(EXIT_FAILED, "out of memory");

    size_t i;
    json_t *row;
    json_array_foreach(json_object_get(schema, "fields"), i, row) {
        const bool is_switch = json_is_true(json_object_get(row, "switch"));
        add_row(TAKES_PROBLEM, row, is_switch ? NULL : text_of(row, "shown"));
    }
    json_array_foreach(json_object_get(schema, "arguments"), i, row) {
        add_row(TAKES_TRIAL, row, strcmp(text_of(row, "kind"), "real") == 0 ? "X" : "N");
    }
    for (i = 0; i < sizeof OWN_FLAGS / sizeof OWN_FLAGS[0]; i++)
        flags[count++] = (flag){.group = OWN_FLAGS[i].group, .option = OWN_FLAGS[i].option};
    return schema;
}

const flag *flag_of(unsigned takes, int index) {
    for (const flag *f = flags; f < flags + count; f++) {
        if ((takes & f->group) && index-- == 0) return f;
    }
    return NULL;
}

const flag *flag_numbered(int number) {
    const flag *f = flags;
    while (f->option.val != number) f++;
    return f;
}

bool is_list(const flag *f) {
    return f->group == TAKES_PROBLEM && f->option.argDescrip &&
           !json_is_true(json_object_get(f->row, "single"));
}
