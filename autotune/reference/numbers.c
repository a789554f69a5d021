#include "autotune/reference/numbers.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

#include "flashgen/flashgen.h"

typedef struct format {
    int fraction_bits, bias;
} format;

static format format_of(int32_t dtype) {
    return dtype == FG_DTYPE_F16 ? (format){10, 15} : (format){7, 127};
}

static double two_to(int exponent) {
    const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// The exponent that x has in this format, where all subnormals share the least.
static int exponent_in(format f, double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    const int exponent = (int)(bits >> 52 & 0x7ff) - 1023;
    return exponent < 1 - f.bias ? 1 - f.bias : exponent;
}

double fg_ulp(int32_t dtype, double x) {
    const format f = format_of(dtype);
    return two_to(exponent_in(f, x) - f.fraction_bits);
}

double fg_round(int32_t dtype, double x) {
    if (!isfinite(x)) return x;
    const double ulp = fg_ulp(dtype, x), rounded = rint(x / ulp) * ulp;
    return fabs(rounded) < two_to(format_of(dtype).bias + 1) ? rounded : copysign(INFINITY, x);
}

uint16_t fg_encode(int32_t dtype, float x) {
    const format f = format_of(dtype);
    const double size = fabs(fg_round(dtype, x));
    const int sign = signbit(x) ? 0x8000 : 0;
    if (isnan(size)) return 0x7fff;
    if (isinf(size)) return (uint16_t)(sign | (2 * f.bias + 1) << f.fraction_bits);
    // A normal number's leading one carries into the exponent field.
    const int field = exponent_in(f, size) + f.bias - 1;
    return (uint16_t)(sign | ((field << f.fraction_bits) + (int)(size / fg_ulp(dtype, size))));
}

float fg_decode(int32_t dtype, uint16_t bits) {
    const format f = format_of(dtype);
    const int one = 1 << f.fraction_bits, field = (bits & 0x7fff) / one, fraction = bits % one;
    double size = fraction ? NAN : INFINITY;
    if (field <= 2 * f.bias) {
        size = (field ? one + fraction : fraction) *
               two_to((field ? field : 1) - f.bias - f.fraction_bits);
    }
    return (float)(bits & 0x8000 ? -size : size);
}

static const format E4M3 = {3, 7};

uint8_t fg_encode_e4m3(float x) {
    if (isnan(x)) return 0x7f;
    const double size = fmin(fabs((double)x), 448);
    const int exponent = exponent_in(E4M3, size), field = exponent + E4M3.bias - 1;
    const int steps = (int)rint(size / two_to(exponent - E4M3.fraction_bits));
    return (uint8_t)((signbit(x) ? 0x80 : 0) | ((field << E4M3.fraction_bits) + steps));
}

float fg_decode_e4m3(uint8_t bits) {
    const int field = bits >> 3 & 15, fraction = bits & 7;
    if (field == 15 && fraction == 7) return NAN;
    const double size = (field ? 8 + fraction : fraction) *
                        two_to((field ? field : 1) - E4M3.bias - E4M3.fraction_bits);
    return (float)(bits & 0x80 ? -size : size);
}

static float decoded[2][UINT16_MAX + 1];

static void decode_all(void) {
    for (int i = 0; i <= UINT16_MAX; i++) {
        decoded[0][i] = fg_decode(FG_DTYPE_F16, (uint16_t)i);
        decoded[1][i] = fg_decode(FG_DTYPE_BF16, (uint16_t)i);
    }
}

const float *fg_decoding_table(int32_t dtype) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, decode_all);
    return decoded[dtype == FG_DTYPE_BF16];
}

// SplitMix64.
uint64_t fg_random(uint64_t *state) {
    uint64_t x = *state += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

int64_t fg_random_below(uint64_t *state, int64_t bound) {
    return (int64_t)(fg_random(state) % (uint64_t)bound);
}

// Box and Muller's transform.
float fg_random_normal(uint64_t *state) {
    const uint64_t bits = fg_random(state);
    const float radius = (float)((bits >> 40) + 1) * 0x1p-24F;
    const float turn = (float)(bits & 0xffffff) * 0x1p-24F;
    return sqrtf(-2 * logf(radius)) * cosf(2 * (float)M_PI * turn);
}
