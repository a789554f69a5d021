// The command line. Commands share their flags, in groups.
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include <popt.h>
#include <stdbool.h>

#include "flashgen/tools.h"

enum { EXIT_OK = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 };

// Which groups of flags a command takes.
enum {
    TAKES_PROBLEM = 1 << 0,
    TAKES_TRIAL = 1 << 1,
    TAKES_DEVICE = 1 << 2,
    TAKES_PTX = 1 << 3,
    TAKES_JSON = 1 << 4,
    TAKES_LISTS = 1 << 5, // problem flags may list values, split by commas
    TAKES_TUNING = 1 << 6,
    TAKES_PACKING = 1 << 7,
    TAKES_OUTPUT = 1 << 8,
    TAKES_CLEARING = 1 << 9,
    TAKES_HEALTH = 1 << 10
};

// Those up to NK describe a problem.
enum flag {
    ARCH = 1,
    PASS,
    DTYPE,
    D,
    DV,
    CAUSAL,
    TOP_LEFT,
    PACKED,
    DETERMINISTIC,
    KV_CACHE,
    KV_DTYPE,
    BATCH_INVARIANT,
    FEATURES,
    BIAS_DTYPE,
    VARIANT,
    FAMILY,
    SHARED_LIMIT,
    TILE,
    BATCH,
    HEADS,
    KV_HEADS,
    N,
    NK,
    SCALE,
    SEED,
    PAGE_SIZE,
    SOFTCAP,
    WINDOW,
    CHUNK,
    DROPOUT,
    SET,
    DEVICE,
    PTX,
    JSON,
    BUDGET,
    TIMEOUT,
    AGAIN,
    EXHAUSTIVE,
    REPORT,
    OUTPUT,
    C_SYMBOL,
    GPU,
    WITH_RECORDS,
    REQUIRE_GPU,
    FLAG_END
};

typedef struct options {
    fg_problem problem;
    fg_trial_options trial;
    fg_tune_options tune;
    char *variant; // the text of the file
    fg_binding bindings[32];
    int device;
    bool ptx, json, with_records, require_gpu;
    bool narrowed;         // a problem flag other than --arch was given
    char *texts[FLAG_END]; // each flag as it was given, or NULL
    char **words;          // the arguments that are no flags
    int word_count;
} options;

typedef struct command {
    const char *name, *summary;
    unsigned takes;
    const char *words; // how the help shows them; NULL if it takes none
    int (*run)(options *o);
} command;

// Parses what follows the command's name in argv[0]. Says what is wrong and returns false if
// anything is. Release the options either way.
bool options_parse(const command *c, int argc, const char **argv, options *o);
void options_release(options *o);

// The flags of these groups, one at a time, and then NULL.
const struct poptOption *flag_of(unsigned takes, int index);

// Whether the flag's value may be a list, in a command that takes lists. Parsing leaves those
// unread.
bool is_list(int flag);
bool apply_or_complain(enum flag flag, const char *text, options *o);

#endif
