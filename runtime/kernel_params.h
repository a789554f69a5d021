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
    unsigned long long offsets; // packed: address of cu_seqlens; a cache: of seqused_k, or 0
    int rows; // dense: length of every sequence; packed: rows of the tensor; a cache: its capacity
    int heads;
} fg_side;

// A KV cache. A contiguous one has no table, and a page for each request.
typedef struct fg_cache {
    fg_view k, v, k_scale, v_scale;
    unsigned long long table;
    long long table_stride; // in bytes
    int pages, page_size;
    unsigned int divider, shift; // key / page_size = 2 * key * divider >> 32 + shift
    int box_rows;                // of map_k and map_v; 0: the pages are too small for TMA
} fg_cache;

typedef struct fg_rotary {
    unsigned long long cos, sin, positions;
    int pairs; // 0: none
    int rows, interleaved, wide;
} fg_rotary;

// A tensor of a variant. Every extent is at least 1, and those beyond its rank are 1.
typedef struct fg_input_tensor {
    unsigned long long address;
    unsigned long long gradient; // contiguous floats, or 0
    long long stride[4];         // in bytes
    int extent[4];
} fg_input_tensor;

#define FG_MOST_SCALARS 24
#define FG_MOST_INPUT_TENSORS 10

// What a variant and the built-in features that are made of one read.
typedef struct fg_input_values {
    unsigned int scalar[FG_MOST_SCALARS]; // the bits of an int or a float
    fg_input_tensor tensor[FG_MOST_INPUT_TENSORS];
} fg_input_values;

typedef struct fg_dropout {
    unsigned long long seed, offset; // the second is an address, or 0
    unsigned int threshold;          // a weight is dropped if its hash lies below
    float factor;                    // for those that are kept
} fg_dropout;

// Backward can save dS for dQ. It then takes the key heads, counted through all sequences, in
// rounds. Each query head has a line of blocks for every FG_SAVED_BLOCK queries.
typedef struct fg_head_round {
    unsigned long long address;
    int first_head, heads;    // no heads: nothing is saved, and one round takes all
    unsigned int head_blocks; // of one query head
    unsigned int first_line;  // blocks in its first line
    unsigned int growth;      // and how many more each line has than the one before
} fg_head_round;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): packs fix the order of the fields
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
    // positive and of moderate size. Backward and score functions take the caller's as it is.
    float scale, scale_log2, q_factor;
    int counter_index; // which word at `counters` deals this launch's tiles; negative: fixed order

    unsigned long long counters;
    unsigned long long row_stats; // backward: one block per slot
    unsigned long long dq_sums;   // backward: one fp32 tile per slot
    long long slots;              // query tiles per head in those two arrays

    // Backward: among how many blocks a group's query heads are shared out. If several, each writes
    // dK and dV side by side in fp32 to its own head of key_sums.
    int gqa_splits;
    fg_view key_sums;
    fg_head_round round;

    fg_view q, k, v;
    fg_view q_rotated, o_part[2], lse_part[2];
    fg_cache cache;
    fg_rotary rotary;

    unsigned long long partials; // decode: the partial results of strands that are cut
    int partial_rows;            // that each has room for
    int decode_blocks;
    int team;       // blocks that walk the same keys, each for its own key head
    int team_turns; // key heads / team

    int map_pitch; // cells in a row of the tile map
    unsigned long long tile_map;
    unsigned long long sinks, d_sinks;
    fg_dropout dropout;
    fg_input_values inputs;
} fg_params;

#define FG_COUNTERS 8
#define FG_PACKED_ROWS (1 << 30) // see Coordinates, in sm90/tile.cuh
#define FG_MAP_CELL 64           // queries and keys in a cell of the tile map
#define FG_SAVED_BLOCK 64        // queries and keys in a block of saved dS
#define FG_SAVED_BLOCK_BYTES 8192
#define FG_INVARIANT_SPLITS 16 // batch-invariant decode: for each key head of a request

#endif
