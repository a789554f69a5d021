// The outcome of tuning, for people. `results` holds the objects that `tune --json` prints.
#ifndef CLI_REPORT_H
#define CLI_REPORT_H

#include <jansson.h>

void print_table(json_t *results);

// A self-contained HTML page that plots speed across tilings. Returns an exit status.
int write_report(const char *path, json_t *results);

#endif
