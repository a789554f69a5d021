// The outcome of tuning, for people. `results` holds the objects that `tune --json` prints.
#ifndef CLI_REPORT_H
#define CLI_REPORT_H

#include <jansson.h>
#include <stdbool.h>

void print_table(json_t *results);

// A self-contained HTML page that plots speed across tilings.
bool write_report(const char *path, json_t *results);

#endif
