// Small floats on the host, and seeded random numbers.
#ifndef FG_NUMBERS_H
#define FG_NUMBERS_H

#include <stdint.h>

// `dtype` is FG_DTYPE_F16 or FG_DTYPE_BF16. Rounding is to nearest, ties to even.
double fg_round(int32_t dtype, double x);
double fg_ulp(int32_t dtype, double x);
uint16_t fg_encode(int32_t dtype, float x);
float fg_decode(int32_t dtype, uint16_t bits);

// e4m3 has no infinity, so what is too large for it saturates.
uint8_t fg_encode_e4m3(float x);
float fg_decode_e4m3(uint8_t bits);

// fg_decode of every bit pattern.
const float *fg_decoding_table(int32_t dtype);

uint64_t fg_random(uint64_t *state);

// From 0 to below `bound`.
int64_t fg_random_below(uint64_t *state, int64_t bound);

// From N(0, 1).
float fg_random_normal(uint64_t *state);

#endif
