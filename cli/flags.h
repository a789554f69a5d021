// The list of flags. Those of a problem, and of its features' values, come from fg_schema.
#ifndef CLI_FLAGS_H
#define CLI_FLAGS_H

#include <jansson.h>
#include <popt.h>
#include <stdbool.h>

// Which groups of flags a command takes.
enum {
    TAKES_PROBLEM = 1 << 0,
    TAKES_TRIAL = 1 << 1,
    TAKES_DEVICE = 1 << 2,
    TAKES_FORMAT = 1 << 3,
    TAKES_JSON = 1 << 4,
    TAKES_LISTS = 1 << 5, // problem flags may list values, split by commas
    TAKES_TUNING = 1 << 6,
    TAKES_PACKING = 1 << 7,
    TAKES_OUTPUT = 1 << 8,
    TAKES_CLEARING = 1 << 9,
    TAKES_HEALTH = 1 << 10
};

// The flags that the commands know by name.
enum {
    SCALE = 1,
    SEED,
    WINDOW,
    SET,
    DEVICE,
    PTX,
    LAUNCHES,
    JSON,
    BUDGET,
    TIMEOUT,
    AGAIN,
    EXHAUSTIVE,
    DRY_RUN,
    REPORT,
    OUTPUT,
    C_SYMBOL,
    GPU,
    WITH_RECORDS,
    REQUIRE_GPU,
    ARCH, // these three are among the problem's
    TILE,
    VARIANT,
    FIRST_UNNAMED,
    FLAG_END = 256
};

typedef struct flag {
    unsigned group;
    struct poptOption option; // whose `val` is the flag's number, from 1 to below FLAG_END
    json_t *row;              // its field or argument in the schema, or NULL
    char name[40];
} flag;

// Call it first. Says what is wrong and returns false if anything is.
bool flags_load(void);

// The flags of these groups, one at a time, and then NULL.
const flag *flag_of(unsigned takes, int index);

const flag *flag_numbered(int number);

// Whether its value may be a list, in a command that takes lists. Parsing leaves those unread.
bool is_list(const flag *f);

#endif
