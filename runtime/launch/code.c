#include "runtime/launch/code.h"

#include <stdbool.h>
#include <string.h>

// Some processors take several times as long to divide in 64 bits.
static uint64_t quotient(uint64_t x, uint64_t y) {
    return (x | y) >> 32 ? x / y : (uint32_t)x / (uint32_t)y;
}

static int64_t divide(fg_operation operation, int64_t x, int64_t y) {
    if (x < 0 || y <= 0) return FG_NO_VALUE;
    const int64_t whole = (int64_t)quotient((uint64_t)x, (uint64_t)y), rest = x - whole * y;
    return operation == FG_OP_REMAINDER ? rest : whole + (operation == FG_OP_DIVIDE_UP && rest);
}

static int64_t gcd(int64_t x, int64_t y) {
    if (x < 0 || y < 0) return FG_NO_VALUE;
    while (y) {
        const int64_t rest = divide(FG_OP_REMAINDER, x, y);
        x = y, y = rest;
    }
    return x;
}

#define WHOLE(x) ((fg_number){.whole = (x)})
#define REAL(x) ((fg_number){.real = (x)})
#define CHECKED(builtin) WHOLE(builtin(x.whole, y.whole, &x.whole) ? FG_NO_VALUE : x.whole)

static inline __attribute__((always_inline)) fg_number compute(const fg_instruction *i,
                                                               const fg_number *values) {
    fg_number x = values[i->operands[0]];
    const fg_number y = values[i->operands[1]];
    if (x.whole == FG_NO_VALUE) return x;
    if (i->operation == FG_OP_SELECT) return x.whole ? y : values[i->operands[2]];
    if (y.whole == FG_NO_VALUE) return y;
    switch (i->operation) {
    case FG_OP_TO_REAL: return REAL((double)x.whole);
    case FG_OP_REMAINDER:
    case FG_OP_DIVIDE_UP:
    case FG_OP_DIVIDE: return WHOLE(divide(i->operation, x.whole, y.whole));
    case FG_OP_GCD: return WHOLE(gcd(x.whole, y.whole));
    case FG_OP_EQUAL: return WHOLE(x.whole == y.whole);
    case FG_OP_ADD: return CHECKED(__builtin_add_overflow);
    case FG_OP_SUBTRACT: return CHECKED(__builtin_sub_overflow);
    case FG_OP_MULTIPLY: return CHECKED(__builtin_mul_overflow);
    case FG_OP_MIN: return x.whole < y.whole ? x : y;
    case FG_OP_MAX: return x.whole > y.whole ? x : y;
    case FG_OP_LESS: return WHOLE(x.whole < y.whole);
    case FG_OP_ADD_REALS: return REAL(x.real + y.real);
    case FG_OP_SUBTRACT_REALS: return REAL(x.real - y.real);
    case FG_OP_MULTIPLY_REALS: return REAL(x.real * y.real);
    case FG_OP_DIVIDE_REALS: return y.real != 0 ? REAL(x.real / y.real) : WHOLE(FG_NO_VALUE);
    case FG_OP_MIN_REALS: return x.real < y.real ? x : y;
    case FG_OP_MAX_REALS: return x.real > y.real ? x : y;
    case FG_OP_LESS_REALS: return WHOLE(x.real < y.real);
    default: return WHOLE(FG_NO_VALUE);
    }
}

static int64_t argmin(const fg_instruction *loop, fg_number *values) {
    const int64_t first = values[loop->operands[1]].whole, last = values[loop->operands[2]].whole;
    const fg_number margin = values[loop->operands[3]], *cost = &values[loop->operands[4]];
    if (last == FG_NO_VALUE || margin.whole == FG_NO_VALUE) return FG_NO_VALUE;
    if (last <= first) return first;
    if ((uint64_t)last - (uint64_t)first >= FG_MOST_ITERATIONS) return FG_NO_VALUE;
    int64_t best = first;
    double least = 0;
    for (int64_t x = first; x <= last; x++) {
        values[loop->operands[0]].whole = x;
        for (const fg_instruction *i = loop + 1; i <= loop + loop->body; i++)
            values[i->result] = compute(i, values);
        if (cost->whole == FG_NO_VALUE) return FG_NO_VALUE;
        if (x == first || cost->real < margin.real * least) best = x, least = cost->real;
    }
    return best;
}

void fg_instructions_run(const fg_instruction *first, const fg_instruction *end, uint32_t changed,
                         fg_number *values) {
    for (const fg_instruction *i = first; i < end; i++) {
        if (i->operation != FG_OP_ARGMIN) {
            if (i->inputs & changed) values[i->result] = compute(i, values);
            continue;
        }
        if (i->inputs & changed) values[i->result].whole = argmin(i, values);
        i += i->body;
    }
}

void fg_code_run(const fg_code *code, fg_stage stage, const void *variables, fg_number *values) {
    const fg_instruction *i = code->instructions + code->stages[stage].first,
                         *after_reads = code->instructions + code->stages[stage].after_reads;
    uint32_t changed = stage == FG_BY_SHAPE ? 0 : FG_ANY_INPUT;
    for (int64_t read; i < after_reads; i++) {
        memcpy(&read, (const char *)variables + i->operands[0], sizeof read);
        changed |= read != values[i->result].whole ? i->inputs : 0;
        values[i->result].whole = read;
    }
    if (changed)
        fg_instructions_run(i, code->instructions + code->stages[stage].end, changed, values);
}
