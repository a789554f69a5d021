// Seeded random variants.
#ifndef TESTS_EXPRESSIONS_H
#define TESTS_EXPRESSIONS_H

#include <stdint.h>

// They declare the parameters n, m, gain and which, and the tensors ids and table. `which` picks
// one of `count` expressions, so that one kernel can try them all. The caller frees the text.
//
// A score is smooth and moderate. An exact mask has integers only, so float64 must agree with it.
// A wild one has floats too, which may be infinite or NaN.
char *random_scores(uint64_t seed, int count);
char *random_exact_masks(uint64_t seed, int count);
char *random_wild_masks(uint64_t seed, int count);

#endif
