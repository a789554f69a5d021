// Running part of a test on other threads or in another process, where cmocka cannot assert.
#ifndef TESTS_APART_H
#define TESTS_APART_H

#include <string.h>

#include "tests/support/harness.h"

typedef fg_status test_part(void *user, int index);

// For such parts: fails unless the condition holds, or unless the call is refused so.
#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return FG_FAIL(FG_ERROR_CORRUPT, "line %d: not %s (%s)", __LINE__, #condition,         \
                           fg_last_error());                                                       \
    } while (0)
#define EXPECT_REFUSAL(call, status, words)                                                        \
    EXPECT((call) == (status) && strstr(fg_last_error(), words))

// Runs the part on `count` new threads, released together, and gives the first failure.
// A `stack_bytes` of 0 means the usual.
fg_status on_threads(int count, size_t stack_bytes, test_part *part, void *user);

// Runs it in a forked child, which is killed if it hangs. With `through_exit`, the child ends by
// exit() and so runs its handlers.
fg_status in_child(bool through_exit, test_part *part, void *user);

#endif
