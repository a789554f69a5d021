// The problems that a command line lists. Each function returns an exit status.
#ifndef CLI_PROBLEMS_H
#define CLI_PROBLEMS_H

#include "cli/options.h"

// The manifests that the words name, for each --arch and with the --tile if those are given, or
// else every combination of the problem flags' values. If there are neither, that is the default
// problem with `required`, and NULL without.
int options_manifest(options *o, bool required, fg_manifest **manifest);

// Runs a command for each of those as o->problem. A failure does not stop the rest.
int for_each_problem(options *o, int (*run)(options *o));

#endif
