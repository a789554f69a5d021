// What the commands print alike.
#ifndef CLI_OUTPUT_H
#define CLI_OUTPUT_H

#include <jansson.h>

#include "cli/options.h"

// Prints the library's message unless the status is FG_OK, and returns the exit status for it.
int outcome_of(fg_status status);

// Prints one object on one line, and releases it.
void print_json(json_t *object);

json_t *kernel_json(const fg_kernel_report *kernel);

#endif
