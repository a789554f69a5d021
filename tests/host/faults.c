#include "tests/host/faults.h"

#include <dirent.h>
#include <errno.h>
#include <jansson.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "tests/emulator/control.h"

long json_fault_stride = 1;

static _Atomic fault_kind armed = FAULT_KINDS;
static atomic_long countdown, json_allocations;
static long lasting;
static int file_error;
static const char *function;

void arm_fault(fault_kind kind, long n, long more, int error) {
    countdown = n;
    json_allocations = 0;
    lasting = more, file_error = error, function = "the driver or NVRTC";
    if (kind == DRIVER) emulator_fail_call(n);
    armed = kind;
}

bool disarm_fault(void) {
    return atomic_exchange(&armed, FAULT_KINDS) == DRIVER ? emulator_fail_call(0) <= 0
                                                          : countdown <= 0;
}

const char *faulty_function(void) { return function; }

static bool fails(fault_kind kind, const char *name) {
    if (armed != kind) return false;
    const long left = --countdown;
    if (left > 0 || left < -lasting) return false;
    if (left == 0) function = name;
    errno = kind == FILES ? file_error : ENOMEM;
    return true;
}

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names

// suite.cmake reads the names from the lines that begin with these macros.
#define BY_HAND(name, type, parameters)                                                            \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters
#define WRAP(name, kind, type, failure, parameters, arguments)                                     \
    BY_HAND(name, type, parameters) {                                                              \
        return fails(kind, #name) ? failure : __real_##name arguments;                             \
    }

typedef int filter(const struct dirent *), order(const struct dirent **, const struct dirent **);
typedef void *routine(void *);

// clang-format off
WRAP(malloc, HOST_MEMORY, void *, NULL, (size_t a), (a))
WRAP(calloc, HOST_MEMORY, void *, NULL, (size_t a, size_t b), (a, b))
WRAP(aligned_alloc, HOST_MEMORY, void *, NULL, (size_t a, size_t b), (a, b))
WRAP(reallocarray, HOST_MEMORY, void *, NULL, (void *a, size_t b, size_t c), (a, b, c))
WRAP(strdup, HOST_MEMORY, char *, NULL, (const char *a), (a))
WRAP(getcwd, HOST_MEMORY, char *, NULL, (char *a, size_t b), (a, b))
WRAP(open_memstream, HOST_MEMORY, FILE *, NULL, (char **a, size_t *b), (a, b))
WRAP(pthread_create, HOST_MEMORY, int, EAGAIN,
     (pthread_t *a, const pthread_attr_t *b, routine *c, void *d), (a, b, c, d))
WRAP(realloc, LUA_MEMORY, void *, NULL, (void *a, size_t b), (a, b))
WRAP(dlopen, FILES, void *, NULL, (const char *a, int b), (a, b))
WRAP(fopen, FILES, FILE *, NULL, (const char *a, const char *b), (a, b))
WRAP(open, FILES, int, -1, (const char *a, int b, mode_t c), (a, b, c))
WRAP(mkostemp, FILES, int, -1, (char *a, int b), (a, b))
WRAP(read, FILES, ssize_t, -1, (int a, void *b, size_t c), (a, b, c))
WRAP(pread, FILES, ssize_t, -1, (int a, void *b, size_t c, off_t d), (a, b, c, d))
WRAP(write, FILES, ssize_t, -1, (int a, const void *b, size_t c), (a, b, c))
WRAP(lseek, FILES, off_t, -1, (int a, off_t b, int c), (a, b, c))
WRAP(flock, FILES, int, -1, (int a, int b), (a, b))
WRAP(fstat, FILES, int, -1, (int a, struct stat *b), (a, b))
WRAP(stat, FILES, int, -1, (const char *a, struct stat *b), (a, b))
WRAP(lstat, FILES, int, -1, (const char *a, struct stat *b), (a, b))
WRAP(mkdir, FILES, int, -1, (const char *a, mode_t b), (a, b))
WRAP(rename, FILES, int, -1, (const char *a, const char *b), (a, b))
WRAP(unlink, FILES, int, -1, (const char *a), (a))
WRAP(utimensat, FILES, int, -1, (int a, const char *b, const struct timespec *c, int d), (a, b, c, d))
WRAP(scandir, FILES, int, -1, (const char *a, struct dirent ***b, filter *c, order *d), (a, b, c, d))
// clang-format on

// As on Linux, the descriptor is gone even so.
BY_HAND(close, int, (int file)) {
    const int result = __real_close(file);
    return fails(FILES, "close") ? -1 : result;
}

BY_HAND(asprintf, int, (char **text, const char *format, ...)) {
    va_list arguments;
    va_start(arguments, format);
    const int length = fails(HOST_MEMORY, "asprintf") ? -1 : vasprintf(text, format, arguments);
    va_end(arguments);
    return length;
}

static void *allocate_for_jansson(size_t bytes) {
    const bool counts = json_allocations++ % json_fault_stride == 0;
    return counts && fails(HOST_MEMORY, "jansson's malloc") ? NULL : __real_malloc(bytes);
}

// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)

__attribute__((constructor)) static void watch_jansson(void) {
    json_set_alloc_funcs(allocate_for_jansson, free);
}
