// The one argument of every kernel. The launch code fills it in and the templates embed this file,
// so both sides see one definition. Stored kernels read a prefix of it: append, never reorder.
#ifndef FG_KERNEL_PARAMS_H
#define FG_KERNEL_PARAMS_H

// A CUtensorMap.
typedef struct __attribute__((aligned(128))) fg_tensor_map {
    unsigned long long opaque[16];
} fg_tensor_map;

// A tensor in device memory, with strides in bytes. An absent tensor has address 0.
typedef struct fg_view {
    unsigned long long address;
    long long batch, row, head;
} fg_view;

// The query or the key side of a problem.
typedef struct fg_side {
    unsigned long long offsets; // packed: address of cu_seqlens
    int rows;                   // dense: length of every sequence; packed: rows of the tensor
    int heads;
} fg_side;

typedef struct fg_params {
    fg_tensor_map map_q, map_k, map_v, map_d_o;
    fg_tensor_map map_out[2]; // in boxes of 16 rows: O; or dK and dV; or dQ
    fg_view o, lse, d_o, d_lse, dq, dk, dv;
    fg_side queries, keys;
    int batch;
    int group;    // query heads per key head
    int top_left; // alignment of the causal mask
    int l2_rows;  // streamed rows of one head that fit the share of L2 that scheduling counts on

    // Forward multiplies Q by q_factor (zero or a signed power of two), so that its `scale` is
    // positive and of moderate size. Backward takes the caller's scale as it is.
    float scale, scale_log2, q_factor;
    int counter_index; // which word at `counters` deals this launch's tiles; negative: fixed order

    unsigned long long counters;
    unsigned long long row_stats; // backward: one block per slot
    unsigned long long dq_sums;   // backward: one fp32 tile per slot
    long long slots;              // query tiles per head in those two arrays
} fg_params;

#define FG_COUNTERS 4
#define FG_PACKED_ROWS (1 << 30) // see Coordinates, in sm90/tile.cuh

#endif
