// A log, which threads may share.
#ifndef FG_LOG_H
#define FG_LOG_H

#include "flashgen/engine.h"
#include "runtime/os/status.h"

typedef struct fg_log_sink {
    int32_t level; // the last that is passed on
    fg_logger *logger;
    void *user;
} fg_log_sink;

// The standard error stream if $FLASHGEN_LOG names a level, and else nothing.
fg_status fg_log_default(fg_log_sink *sink);

// A NULL `logger` is the standard error stream.
fg_status fg_log_redirect(fg_log_sink *sink, int32_t level, fg_logger *logger, void *user);

void fg_log(const fg_log_sink *log, int32_t level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

// For a warning that may come once for each line of a file: counts it and gives its level, which is
// debug after the first few. At the end, fg_log_rest says how many of those there were.
int32_t fg_log_repeated(size_t *count);
void fg_log_rest(const fg_log_sink *log, size_t count);

#endif
