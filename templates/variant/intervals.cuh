// The operations of values.cuh on ranges of values. A result holds every value that they can give.
// Integers do not overflow here; see ranges.lua. Floats are finite, or else both ends are NaN.
namespace traced {

template <class T> struct Interval {
    T low, high;

    DEVICE Interval(T from, T to) : low(from), high(to) {}
    // NVRTC 13 can loop for ever on a pair that is returned in registers, and this prevents that.
    DEVICE Interval(const Interval &other) : low(other.low), high(other.high) {}
};
using Reals = Interval<float>;

template <class T, class From> DEVICE Interval<T> as(Interval<From> x) {
    return {(T)x.low, (T)x.high};
}

DEVICE Verdict negation(Verdict a) { return {!a.all, !a.some}; }
DEVICE Verdict both(Verdict a, Verdict b) { return {a.some && b.some, a.all && b.all}; }
DEVICE Verdict either(Verdict a, Verdict b) { return {a.some || b.some, a.all || b.all}; }
DEVICE Verdict choice(Verdict c, Verdict a, Verdict b) {
    return {(c.some && a.some) || (!c.all && b.some), (!c.some || a.all) && (c.all || b.all)};
}

DEVICE Verdict unless_stray(Verdict mask, Verdict strays) {
    return {mask.some || strays.some, mask.all && !strays.some};
}

template <class T> DEVICE Verdict below(Interval<T> a, Interval<T> b) {
    return {!(a.low >= b.high), a.high < b.low};
}
template <class T> DEVICE Verdict at_most(Interval<T> a, Interval<T> b) {
    return {!(a.low > b.high), a.high <= b.low};
}
template <class T> DEVICE Verdict equal(Interval<T> a, Interval<T> b) {
    return both(at_most(a, b), at_most(b, a));
}

// ---- Integers ----

template <class T> DEVICE Interval<T> between(T a, T b) { return {min(a, b), max(a, b)}; }
template <class T> DEVICE Interval<T> hull(Interval<T> a, Interval<T> b) {
    return {min(a.low, b.low), max(a.high, b.high)};
}

template <class T> DEVICE Interval<T> sum(Interval<T> a, Interval<T> b) {
    return {plus(a.low, b.low), plus(a.high, b.high)};
}
template <class T> DEVICE Interval<T> difference(Interval<T> a, Interval<T> b) {
    return {minus(a.low, b.high), minus(a.high, b.low)};
}
template <class T> DEVICE Interval<T> product(Interval<T> a, Interval<T> b) {
    return hull(between(times(a.low, b.low), times(a.high, b.low)),
                between(times(a.low, b.high), times(a.high, b.high)));
}
template <class T> DEVICE Interval<T> least(Interval<T> a, Interval<T> b) {
    return {min(a.low, b.low), min(a.high, b.high)};
}
template <class T> DEVICE Interval<T> greatest(Interval<T> a, Interval<T> b) {
    return {max(a.low, b.low), max(a.high, b.high)};
}
template <class T> DEVICE Interval<T> size(Interval<T> a) {
    return {max(max(a.low, minus<T>(0, a.high)), (T)0), max(minus<T>(0, a.low), a.high)};
}

// The divisor has one value.
template <class T> DEVICE Interval<T> quotients(Interval<T> a, Interval<T> b) {
    return between(quotient(a.low, b.low), quotient(a.high, b.low));
}
template <class T> DEVICE Interval<T> remainders(Interval<T> a, Interval<T> b) {
    const T by = b.low;
    if (quotient(a.low, by) == quotient(a.high, by)) return {modulo(a.low, by), modulo(a.high, by)};
    return by > 0 ? Interval<T>{0, by - 1} : Interval<T>{by + 1, 0};
}

// ---- Floats. Rounding keeps order, so ends that are rounded as values are, stay ends. ----

DEVICE Reals unknown() { return {QUIET_NAN, QUIET_NAN}; }
DEVICE bool is_known(Reals a) { return fabsf(a.low) < INF && fabsf(a.high) < INF; }
DEVICE Reals checked(Reals a) { return is_known(a) ? a : unknown(); }
DEVICE Reals given(Reals a, Reals b, Reals result) {
    return is_known(a) && is_known(b) ? result : unknown();
}

DEVICE Reals between(float a, float b) { return checked(a < b ? Reals{a, b} : Reals{b, a}); }
DEVICE Reals hull(Reals a, Reals b) {
    return given(a, b, {fminf(a.low, b.low), fmaxf(a.high, b.high)});
}

DEVICE Reals sum(Reals a, Reals b) { return checked({a.low + b.low, a.high + b.high}); }
DEVICE Reals opposite(Reals a) { return {-a.high, -a.low}; }
DEVICE Reals difference(Reals a, Reals b) { return sum(a, opposite(b)); }
DEVICE Reals product(Reals a, Reals b) {
    return hull(between(rounded_product(a.low, b.low), rounded_product(a.high, b.low)),
                between(rounded_product(a.low, b.high), rounded_product(a.high, b.high)));
}
DEVICE Reals ratio(Reals a, Reals b) {
    if (!(b.low > 0 || b.high < 0)) return unknown();
    return hull(between(a.low / b.low, a.high / b.low), between(a.low / b.high, a.high / b.high));
}
DEVICE Reals least(Reals a, Reals b) {
    return given(a, b, {fminf(a.low, b.low), fminf(a.high, b.high)});
}
DEVICE Reals greatest(Reals a, Reals b) { return opposite(least(opposite(a), opposite(b))); }
DEVICE Reals size(Reals a) {
    return given(a, a, {fmaxf(fmaxf(a.low, -a.high), 0), fmaxf(-a.low, a.high)});
}
DEVICE Reals floors(Reals a) { return checked({floorf(a.low), floorf(a.high)}); }
DEVICE Reals nearest(Reals a) { return checked({rintf(a.low), rintf(a.high)}); }
DEVICE Reals roots(Reals a) { return checked({sqrtf(a.low), sqrtf(a.high)}); }

// The fast functions need not keep order, but they err by less than this.
DEVICE Reals loosened(float low, float high) {
    return checked({low - (fabsf(low) * 0x1p-9f + 0x1p-20f), //
                    high + (fabsf(high) * 0x1p-9f + 0x1p-20f)});
}
template <float (&FUNCTION)(float)> DEVICE Reals rising(Reals a) {
    return loosened(FUNCTION(a.low), FUNCTION(a.high));
}

template <class T> DEVICE Reals to_floats(Interval<T> a) { return as<float>(a); }
DEVICE Interval<int> to_ints(Reals a) {
    return {to_int(a.low), to_int(a.high == a.high ? a.high : INF)};
}

template <class T> DEVICE Interval<T> choice(Verdict c, Interval<T> a, Interval<T> b) {
    return c.all ? a : !c.some ? b : hull(a, b);
}

} // namespace traced
