// An engine's log.
#ifndef FG_LOG_H
#define FG_LOG_H

#include "runtime/status.h"

typedef struct fg_log_sink {
    int32_t level; // the last that is passed on
    fg_logger *logger;
    void *user;
} fg_log_sink;

// The standard error stream if $FLASHGEN_LOG names a level, and else nothing.
fg_status fg_log_default(fg_log_sink *sink);

void fg_log(const fg_engine *engine, int32_t level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
