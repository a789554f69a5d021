// Packs of format 1, whose kernels have no launch program.
#ifndef FG_VERSION1_H
#define FG_VERSION1_H

#include "runtime/launch/kernel.h"

// Gives the kernel the program that does what its entry in the index stood for.
fg_status fg_translate_version1(json_t *entry, fg_kernel *kernel);

#endif
