// The command line. Commands share their flags, in groups.
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include "cli/flags.h"
#include "cli/output.h"

typedef struct options {
    fg_problem problem;
    fg_trial_options trial;
    fg_args values; // of the trial's features
    fg_tune_options tune;
    char *variant; // the text of the file
    fg_binding bindings[32];
    int device;
    int32_t format; // for fg_emit
    bool json, with_records, require_gpu;
    bool narrowed;         // a problem flag other than --arch was given
    bool described;        // and one other than --tile, so that manifests cannot be given too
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

#endif
