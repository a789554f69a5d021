// The GPU architectures, and the families of kernels that serve them.
#ifndef FG_TARGET_H
#define FG_TARGET_H

#include "runtime/problem/phrase.h"

typedef struct fg_target {
    int capability;     // 10 * major + minor
    int shared_kib;     // for a block
    const char *suffix; // of its name. With one, its family's code runs on no other GPU.
    const char *family; // a folder of templates/
} fg_target;

enum { FG_OLDEST_CAPABILITY = 80 };
#define FG_DEFAULT_ARCH "sm_90a" // where there is no GPU

// Of any GPU from the oldest on.
fg_target fg_target_of(int capability);

// By how many minor versions a GPU is ahead of the architecture, such as "sm_80", that a cubin was
// compiled for; or -1 if it cannot run that cubin.
int fg_arch_gap(const char *arch, int capability);

// The first target of the family with this name, in any letter case; or NULL. The family's kernels
// use that target's instructions.
const fg_target *fg_family_named(const char *name);

fg_phrase fg_family_list(const char *separator);

#endif
