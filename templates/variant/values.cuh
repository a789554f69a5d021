// A variant's operations on single values. None faults or traps, whatever its operands.
namespace traced {

template <class T> struct Bits { using Type = u32; };
template <> struct Bits<i64> { using Type = u64; };
template <class T> using Unsigned = typename Bits<T>::Type;

template <class T> DEVICE T plus(T a, T b) { return (Unsigned<T>)a + b; }
template <class T> DEVICE T minus(T a, T b) { return (Unsigned<T>)a - b; }
template <class T> DEVICE T times(T a, T b) { return (Unsigned<T>)a * b; }
template <class T> DEVICE T magnitude(T a) { return a < 0 ? minus<T>(0, a) : a; }

// Rounded down, and 0 if b is. NATURAL promises that a is not negative.
template <class T, bool NATURAL = false> DEVICE T quotient(T a, T b) {
    const bool below = !NATURAL && a < 0, negative = below != (b < 0);
    const Unsigned<T> size = below ? minus<T>(0, a) : a, by = b ? magnitude(b) : 1;
    const T whole = (size + (negative ? by - 1 : 0)) / by;
    return times<T>(whole, !b ? 0 : negative ? -1 : 1);
}

template <class T, bool NATURAL = false> DEVICE T modulo(T a, T b) {
    return minus(a, times(quotient<T, NATURAL>(a, b), b));
}

// To the left, or to the right if `by` is negative. Zeros come in.
DEVICE i64 shifted(u64 a, i64 by) {
    return by <= -64 || by >= 64 ? 0 : by < 0 ? a >> -by : a << by;
}

// Saturates, and takes NaN for the least value.
DEVICE int to_int(float x) { return fminf(fmaxf(x, -2147483520.0f), 2147483520.0f); }

DEVICE float exponential(float x) { return fast_exp2(rounded_product(x, LOG2_E)); }
DEVICE float logarithm(float x) { return rounded_product(fast_log2(x), LN_2); }
DEVICE float root(float x) { return fast_exp2(0.5f * fast_log2(x)); }

// Near 0 the fast logarithm's error would be all of the result, so this is 2 atanh(z) there.
DEVICE float log_1_plus(float x) {
    const float z = rounded_product(x, fast_reciprocal(2 + x)), z2 = rounded_product(z, z);
    const float series = fmaf(fmaf(fmaf(z2, 2 / 7.0f, 0.4f), z2, 2 / 3.0f), z2, 2);
    return fabsf(x) < 0.25f ? rounded_product(z, series) : logarithm(1 + x);
}

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + exponential(-x)); }
DEVICE float softplus(float x) { return fmaxf(x, 0) + log_1_plus(exponential(-fabsf(x))); }

// Formula 7.1.26 of Abramowitz and Stegun, which errs by 1.5e-7.
DEVICE float error_function(float x) {
    const float t = fast_reciprocal(fmaf(fabsf(x), 0.3275911f, 1));
    float sum = fmaf(fmaf(t, 1.061405429f, -1.453152027f), t, 1.421413741f);
    sum = rounded_product(fmaf(fmaf(sum, t, -0.284496736f), t, 0.254829592f), t);
    const float size = fmaf(-sum, exponential(rounded_product(x, -x)), 1);
    return x == 0 ? x : x < 0 ? -size : size;
}

// Formula 4.4.49 of Abramowitz and Stegun, which errs by 2e-8 up to 1.
DEVICE float arctangent(float x) {
    const bool steep = fabsf(x) > 1;
    const float t = steep ? fast_reciprocal(x) : x, t2 = rounded_product(t, t);
    float sum =
        fmaf(fmaf(fmaf(t2, 0.0028662257f, -0.0161657367f), t2, 0.0429096138f), t2, -0.07528964f);
    sum = fmaf(fmaf(fmaf(sum, t2, 0.1065626393f), t2, -0.1420889944f), t2, 0.1999355085f);
    const float small = rounded_product(t, fmaf(fmaf(sum, t2, -0.3333314528f), t2, 1));
    return steep ? (x < 0 ? -1.57079633f : 1.57079633f) - small : small;
}

// Less whole turns, since the fast sine is accurate only from -pi to pi. 2 pi comes in two parts.
DEVICE float angle(float x) {
    const float turns = floorf(fmaf(x, 0.159154943f, 0.5f));
    return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}

DEVICE float power(float x, float y) {
    const float size = fast_exp2(rounded_product(y, fast_log2(fabsf(x))));
    const float odd = y - 2 * floorf(y * 0.5f);
    const float negative = odd == 1 ? -size : QUIET_NAN;
    const float result = !(x < 0) | (odd == 0) ? size : negative;
    return (y == 0) | (x == 1) ? 1 : result;
}

// An index within an axis; the second, for one that is negative only where nothing counts.
template <class T> DEVICE u32 clamped(T index, int extent) {
    return min(max(index, (T)0), (T)(extent - 1));
}
DEVICE u32 capped(u32 index, u32 extent) { return min(index, extent - 1); }

// What a thread owes to one element of a gradient. It pays when it moves on to another.
struct Owed {
    u64 address = 0;
    float sum = 0;

    DEVICE void pay() const {
        if (address && sum != 0) add_global(address, sum);
    }

    DEVICE void add(const fg_input_tensor &tensor, u64 element, float amount) {
        if (!tensor.gradient) return;
        const u64 next = tensor.gradient + 4 * element;
        if (next != address) pay(), address = next, sum = 0;
        sum += amount;
    }
};

} // namespace traced
