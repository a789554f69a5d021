// Makes flashgen's calls of the C library fail. The linker sends them here; see suite.cmake.
#ifndef TESTS_FAULTS_H
#define TESTS_FAULTS_H

#include <stdbool.h>

typedef enum fault_kind {
    HOST_MEMORY, // allocations, jansson's too, and threads
    LUA_MEMORY,
    FILES,  // and the loading of libraries
    DRIVER, // and NVRTC; this is the emulator's doing
    FAULT_KINDS
} fault_kind;

// Of the calls of that kind from now, the n-th fails, and so do `more` after it. File operations
// leave `error` in errno.
void arm_fault(fault_kind kind, long n, long more, int error);

// Whether any call has failed.
bool disarm_fault(void);

// Which function failed first.
const char *faulty_function(void);

// Only every so-many-th of jansson's allocations counts as a call.
extern long json_fault_stride;

#endif
