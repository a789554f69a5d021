// The command line. Commands share their flags, in groups.
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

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
    TAKES_ACTION = 1 << 5 // one optional word
};

typedef struct options {
    fg_problem problem;
    fg_trial_options trial;
    int device;
    bool ptx, json;
    char *action, *tiling, *arch; // owned
} options;

typedef struct command {
    const char *name, *summary;
    unsigned takes;
    int (*run)(options *o);
} command;

// Parses what follows the command's name in argv[0]. Says what is wrong and returns false if
// anything is. Release the options either way.
bool options_parse(const command *c, int argc, const char **argv, options *o);
void options_release(options *o);

#endif
