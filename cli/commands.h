// The commands. Each returns the process's exit status.
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "cli/options.h"

int run_emit(options *o);
int run_compile(options *o);
int run_check(options *o);
int run_bench(options *o);
int run_tune(options *o);
int run_records(options *o);
int run_pack(options *o);
int run_inspect(options *o);
int run_cache(options *o);
int run_doctor(options *o);

#endif
