// The parameters and tensors that a kernel's variant reads, built-in features included.
#ifndef FG_INPUTS_H
#define FG_INPUTS_H

#include <jansson.h>

#include "runtime/kernel_params.h"
#include "runtime/problem/arguments.h"
#include "runtime/problem/request.h"

// What indexes an axis in every call, as in templates/variant/graph.lua.
enum { FG_COVERS_BATCH = 2, FG_COVERS_HEADS = 4, FG_COVERS_QUERIES = 8, FG_COVERS_KEYS = 16 };

typedef struct fg_input {
    char name[40];               // a feature's is that of its field in fg_args, after a dot
    const fg_argument *argument; // that field, or NULL
    int32_t type;                // a dtype; a scalar's is FG_DTYPE_I32 or FG_DTYPE_F32
    int rank;                    // 0: a scalar
    int slot;                    // among the scalars or the tensors of fg_input_values
    bool gradient;
    bool has_default;
    double default_value;
    double min, max; // of a scalar; infinite if it declares none
    int covers[4];   // of a tensor: FG_COVERS bits for each axis
} fg_input;

typedef struct fg_inputs {
    int count;
    fg_input of[FG_MOST_SCALARS + FG_MOST_INPUT_TENSORS];
} fg_inputs;

// Of one element.
static inline size_t fg_input_bytes(const fg_input *input) {
    return (size_t)FG_DTYPES[input->type].bits / 8;
}

// NULL is an empty list. False if the list is malformed.
bool fg_inputs_from_json(json_t *json, fg_inputs *inputs);

// NULL if memory runs out.
json_t *fg_inputs_to_json(const fg_inputs *inputs);

#endif
