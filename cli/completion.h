// Completion for shells.
#ifndef CLI_COMPLETION_H
#define CLI_COMPLETION_H

#include "cli/options.h"

// Prints a script for bash, which zsh can take too.
void print_completion(const command *commands, int count);

#endif
