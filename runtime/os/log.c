#include "runtime/os/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#include "runtime/os/library.h"
#include "runtime/os/process.h"

static const char *const LEVEL_NAMES[] = {"none", "warning", "info", "debug"};

static void print(void *user, int32_t level, const char *message) {
    (void)user;
    fprintf(stderr, "flashgen: %s: %s\n", LEVEL_NAMES[level], message);
}

fg_status fg_log_default(fg_log_sink *sink) {
    const char *name = fg_setting("FLASHGEN_LOG");
    *sink = (fg_log_sink){.logger = print};
    for (; sink->level <= FG_LOG_DEBUG; sink->level++) {
        if (!name || strcasecmp(name, LEVEL_NAMES[sink->level]) == 0) return FG_OK;
    }
    return FG_FAIL(FG_ERROR_INVALID, "FLASHGEN_LOG is '%.40s'; allowed: none, warning, info, debug",
                   name);
}

fg_status fg_log_redirect(fg_log_sink *sink, int32_t level, fg_logger *logger, void *user) {
    if (level < FG_LOG_NONE || level > FG_LOG_DEBUG) {
        return FG_FAIL(FG_ERROR_INVALID, "level is %d; allowed: FG_LOG_NONE to FG_LOG_DEBUG",
                       level);
    }
    fg_lock();
    *sink = (fg_log_sink){level, logger ? logger : print, user};
    fg_unlock();
    return FG_OK;
}

void fg_log(const fg_log_sink *log, int32_t level, const char *format, ...) {
    fg_lock();
    const fg_log_sink sink = *log;
    fg_unlock();
    if (level > sink.level) return;
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    for (char *c = message; *c; c++) {
        if ((unsigned char)*c < ' ') *c = ' '; // paths and compilers' words may hold anything
    }
    sink.logger(sink.user, level, message);
}

enum { MOST_WARNINGS = 20 };

int32_t fg_log_repeated(size_t *count) {
    return ++*count <= MOST_WARNINGS ? FG_LOG_WARNING : FG_LOG_DEBUG;
}

void fg_log_rest(const fg_log_sink *log, size_t count) {
    if (count <= MOST_WARNINGS) return;
    fg_log(log, FG_LOG_WARNING, "and %zu more like these, which FLASHGEN_LOG=debug shows",
           count - MOST_WARNINGS);
}
