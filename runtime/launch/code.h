// A launch program's expressions as straight-line code, and how it runs.
#ifndef FG_CODE_H
#define FG_CODE_H

#include <stdint.h>

enum { FG_MOST_VALUES = 1024, FG_MOST_ITERATIONS = 4096 };

typedef union fg_number {
    int64_t whole;
    double real;
} fg_number;

// What overflow and bad division give, as either kind of value: its bits are also a NaN. It spreads
// to all that is computed from it, but not through the side of a choice that is not taken.
#define FG_NO_VALUE INT64_MAX

typedef uint16_t fg_register; // an index into the values

// The most that a value depends on. Each stage includes those before it.
typedef enum fg_stage {
    FG_CONSTANT,
    FG_BY_SHAPE,     // sizes, which are all that fg_workspace_size knows
    FG_BY_CALL,      // addresses and strides
    FG_BY_ITERATION, // the count of a repeated launch
    FG_STAGES
} fg_stage;

typedef enum fg_operation {
    FG_OP_NONE, // a constant, or the variable of an argmin
    FG_OP_READ, // the 8 bytes at offset operands[0] of the variables
    FG_OP_SELECT,
    FG_OP_ARGMIN, // variable, first, last, margin, cost
    FG_OP_TO_REAL,
    FG_OP_REMAINDER,
    FG_OP_DIVIDE_UP,
    FG_OP_GCD,
    FG_OP_EQUAL,
    // Each of these is followed by its form for reals.
    FG_OP_ADD,
    FG_OP_ADD_REALS,
    FG_OP_SUBTRACT,
    FG_OP_SUBTRACT_REALS,
    FG_OP_MULTIPLY,
    FG_OP_MULTIPLY_REALS,
    FG_OP_DIVIDE,
    FG_OP_DIVIDE_REALS,
    FG_OP_MIN,
    FG_OP_MIN_REALS,
    FG_OP_MAX,
    FG_OP_MAX_REALS,
    FG_OP_LESS,
    FG_OP_LESS_REALS
} fg_operation;

typedef struct fg_instruction {
    uint16_t operation;
    fg_register result, operands[5];
    uint16_t body;   // argmin: so many instructions after it compute the cost, and hold no argmin
    uint32_t inputs; // FG_ANY_INPUT, and a bit for each size that the result depends on
} fg_instruction;

enum { FG_ANY_INPUT = 1 };

typedef struct fg_code {
    fg_instruction *instructions; // owned
    struct {
        int first, after_reads, end;
    } stages[FG_STAGES];
    fg_number *initial; // owned: the values for a shape of zeros
    int value_count;
} fg_code;

// Of instructions that read no variables, runs those that have one of the `changed` inputs.
void fg_instructions_run(const fg_instruction *first, const fg_instruction *end, uint32_t changed,
                         fg_number *values);

// Brings the values of one stage up to date; those of earlier stages must be. `values` began as a
// copy of code->initial. What depends on sizes alone is computed only if one of those has changed.
void fg_code_run(const fg_code *code, fg_stage stage, const void *variables, fg_number *values);

#endif
