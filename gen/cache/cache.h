// The disk cache: one small pack for each kernel, named by its key. It only saves time, so any
// trouble with it is a miss, or a store that did not happen.
#ifndef FG_CACHE_H
#define FG_CACHE_H

#include "runtime/engine/engine.h"

bool fg_cache_load(const fg_engine *engine, const char *key, fg_kernel *kernel);

// Makes room for the kernel too, within the engine's limit.
void fg_cache_store(const fg_engine *engine, const fg_kernel *kernel);

#endif
