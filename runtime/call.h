// A validated call: the caller's arguments with every default filled in.
#ifndef FG_CALL_H
#define FG_CALL_H

#include "runtime/kernel_params.h"
#include "runtime/request.h"

typedef enum fg_tensor_id {
    FG_Q,
    FG_K,
    FG_V,
    FG_O,
    FG_LSE,
    FG_D_O,
    FG_D_LSE,
    FG_DQ,
    FG_DK,
    FG_DV,
    FG_TENSORS
} fg_tensor_id;

// What each tensor is, and where fg_args keeps it.
typedef struct fg_tensor_kind {
    const char *name;
    size_t pointer_offset, strides_offset;
    bool of_keys;     // it has a row for each key, not each query
    bool of_values;   // its last axis is head_dim_v, not head_dim
    bool statistic;   // it has one float for each row and no last axis
    bool gradient;    // only backward has it
    bool written[2];  // by forward, and by backward
    bool optional[2]; // likewise
} fg_tensor_kind;

extern const fg_tensor_kind FG_TENSOR_KINDS[FG_TENSORS];

// Elements in a row of one head.
int fg_tensor_width(const fg_request *request, fg_tensor_id id);

typedef struct fg_call {
    fg_args args;
    fg_side queries, keys;
    float scale;
    fg_view tensors[FG_TENSORS]; // an axis of length 1 has stride 0; an empty tensor, address 0
} fg_call;

// Reads and validates the sizes, and then the rest.
fg_status fg_call_read_shape(const fg_request *request, const fg_args *args, fg_call *call);
fg_status fg_call_read_tensors(const fg_request *request, fg_call *call);

#endif
