// The disk cache: one small pack for each kernel, named by its key. It only saves time, so any
// trouble with it is a miss, or a store that did not happen.
#ifndef FG_CACHE_H
#define FG_CACHE_H

#include "runtime/kernel.h"

// `dir` may be NULL.
bool fg_cache_load(const char *dir, const char *key, fg_kernel *kernel);
void fg_cache_store(const char *dir, const fg_kernel *kernel);

#endif
