// What the flags' values mean.
#ifndef CLI_VALUES_H
#define CLI_VALUES_H

#include "cli/options.h"

#define FEATURE_HELP                                                                               \
    "softcap, alibi, bias, window, chunk, mask, tree, sinks, dropout, bias_gradient"

// Sets a flag's part of the options. Returns what would have been allowed, or NULL if the text is.
// It is empty if the mistake has been reported.
const char *read_value(enum flag flag, const char *text, options *o);

#endif
