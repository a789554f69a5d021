// Failing with a message, and reading and writing the caller's size-prefixed structs.
#ifndef FG_STATUS_H
#define FG_STATUS_H

#include <stddef.h>

#include "flashgen/flashgen.h"

// Sets the thread's error message. The arguments may include fg_last_error().
void fg_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define FG_FAIL(status, ...) (fg_set_error(__VA_ARGS__), (fg_status)(status))
#define FG_OUT_OF_MEMORY() FG_FAIL(FG_ERROR_MEMORY, "out of host memory")

#define FG_TRY(call)                                                                               \
    do {                                                                                           \
        const fg_status tried = (call);                                                            \
        if (tried != FG_OK) return tried;                                                          \
    } while (0)

#define FG_REQUIRE(pointer)                                                                        \
    do {                                                                                           \
        if (!(pointer)) return FG_FAIL(FG_ERROR_INVALID, #pointer " is NULL");                     \
    } while (0)

#define FG_COUNT(array) (sizeof(array) / sizeof((array)[0]))

// The size of a struct up to and including `field`. Callers name a field that the struct's first
// release had, so that programs built against it stay valid as it grows.
#define FG_THROUGH(type, field) (offsetof(type, field) + sizeof(__typeof__(((type *)0)->field)))

// Copies the caller's struct into ours. Fields that it lacks become zero, and fields that we lack
// must be zero.
fg_status fg_read_struct(void *ours, size_t size, const void *theirs, size_t least,
                         const char *name);

// Checks that the caller's struct can take a report, and later copies as much as it has room for.
fg_status fg_check_struct(const void *theirs, size_t least, const char *name);
void fg_write_struct(void *theirs, const void *ours, size_t size);

// A monotonic clock.
double fg_seconds(void);

#endif
