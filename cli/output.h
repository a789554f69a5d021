// What the commands print alike.
#ifndef CLI_OUTPUT_H
#define CLI_OUTPUT_H

#include <jansson.h>

#include "flashgen/tools.h"

enum { EXIT_OK = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 };

// printf for text that comes from files. Control characters other than newlines are escaped, so
// that none can steer the terminal.
void print(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Prints a line to standard error in the same way. `complain` begins it with the program's name,
// and returns `status`.
void remark(const char *format, ...) __attribute__((format(printf, 1, 2)));
int complain(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

// Prints the library's message unless the status is FG_OK, and returns the exit status for it.
int outcome_of(fg_status status);

// Shows the library's log up to this level, unless FLASHGEN_LOG chooses another.
void show_log(int32_t level);

// Prints one object on one line, and releases it.
void print_json(json_t *object);

json_t *kernel_json(const fg_kernel_report *kernel);

// "" and 0 for what is absent.
const char *text_of(json_t *object, const char *key);
double number_of(json_t *object, const char *key);

#endif
