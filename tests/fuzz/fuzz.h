// What the fuzz targets share.
#ifndef TESTS_FUZZ_H
#define TESTS_FUZZ_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/engine/engine.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (condition) break;                                                                      \
        fprintf(stderr, "%s:%d: not %s; last error: %s\n", __FILE__, __LINE__, #condition,         \
                fg_last_error());                                                                  \
        abort();                                                                                   \
    } while (0)

// The input up to its first zero byte. Valid until the next call.
const char *fuzz_text(const uint8_t *data, size_t size);

// An empty folder that lasts as long as the process, and an engine whose cache it is.
const char *fuzz_folder(void);
fg_engine *fuzz_engine(void);

// Lets libFuzzer see which lines of flashgen's own Lua are run, and shortens endless loops.
void fuzz_watch_lua(void);

// Forward, or backward, in fp16 with d = 64 on sm_90a.
fg_problem fuzz_problem(int32_t pass);

#endif
