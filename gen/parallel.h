#ifndef FG_PARALLEL_H
#define FG_PARALLEL_H

#include <stddef.h>

// Calls work(user, i) for every i below count, on all the cores that the process may use.
void fg_parallel(size_t count, void (*work)(void *user, size_t i), void *user);

#endif
