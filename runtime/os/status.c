#include "runtime/os/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "flashgen/tools.h"

enum { MESSAGE_BYTES = 4096, LARGEST_STRUCT = 4096 };

static _Thread_local char message[MESSAGE_BYTES];

void fg_free(void *text) { free(text); }

const char *fg_version(void) { return FG_VERSION; }

const char *fg_status_name(fg_status status) {
    static const char *const names[] = {
        "ok",      "invalid argument", "unsupported",   "no kernel", "compilation failed",
        "corrupt", "driver error",     "out of memory", "I/O error", "not ready"};
    return status >= 0 && (size_t)status < FG_COUNT(names) ? names[status] : "unknown status";
}

const char *fg_last_error(void) { return message; }

void fg_set_error(const char *format, ...) {
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
}

static size_t size_of(const void *theirs) { return *(const uint32_t *)theirs; }

fg_status fg_check_struct(const void *theirs, size_t least, const char *name) {
    if (!theirs) return FG_FAIL(FG_ERROR_INVALID, "the %s is NULL", name);
    if (size_of(theirs) < least || size_of(theirs) > LARGEST_STRUCT) {
        return FG_FAIL(FG_ERROR_INVALID, "%s.size is %zu; set it to sizeof(%s)", name,
                       size_of(theirs), name);
    }
    return FG_OK;
}

fg_status fg_read_struct(void *ours, size_t size, const void *theirs, size_t least,
                         const char *name) {
    FG_TRY(fg_check_struct(theirs, least, name));
    const size_t given = size_of(theirs);
    for (size_t i = size; i < given; i++) {
        if (((const char *)theirs)[i] != 0) {
            return FG_FAIL(FG_ERROR_UNSUPPORTED,
                           "%s sets a field at byte %zu, which flashgen " FG_VERSION
                           " does not have; use a newer library",
                           name, i);
        }
    }
    memcpy(ours, theirs, given < size ? given : size);
    if (given < size) memset((char *)ours + given, 0, size - given);
    *(uint32_t *)ours = (uint32_t)size;
    return FG_OK;
}

void fg_write_struct(void *theirs, const void *ours, size_t size) {
    const size_t room = size_of(theirs), skip = sizeof(uint32_t);
    memset((char *)theirs + skip, 0, room - skip);
    memcpy((char *)theirs + skip, (const char *)ours + skip, (room < size ? room : size) - skip);
}

double fg_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
