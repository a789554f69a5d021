// What the flags' values mean.
#ifndef CLI_VALUES_H
#define CLI_VALUES_H

#include "cli/options.h"

// Sets a flag's part of the options. A switch has no text. Says what is wrong and returns false if
// anything is.
bool apply_or_complain(const flag *f, const char *text, options *o);

#endif
