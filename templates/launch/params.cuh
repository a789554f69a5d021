// The one argument of every kernel, which the launch program fills in. launch/params.lua reads the
// structs and the numbers here, so they must stay plain declarations.
//% include "kernel_params.h"

#define FG_COUNTERS 8
#define FG_PACKED_ROWS 1073741824 // 2^30; see Coordinates, in sm90/tile.cuh
#define FG_MAP_CELL 64            // queries and keys in a cell of the tile map
#define FG_SAVED_BLOCK 64         // queries and keys in a block of saved dS
#define FG_SAVED_BLOCK_BYTES 8192

// A CUtensorMap.
struct alignas(128) fg_tensor_map {
    u64 opaque[16];
};

// Backward can save dS for dQ. It then takes the key heads, counted through all sequences, in
// rounds. Each query head has a line of blocks for every FG_SAVED_BLOCK queries.
struct fg_head_round {
    u64 address;
    int first_head, heads; // no heads: nothing is saved, and one round takes all
    u32 head_blocks;       // of one query head
    u32 first_line;        // blocks in its first line
    u32 growth;            // and how many more each line has than the one before
};

// The strides of a cache's K or V, in units of so many bytes.
struct fg_units {
    u32 bytes, page, row;
};

struct fg_params {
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

    u64 counters;
    u64 row_stats; // backward: one block per slot
    u64 dq_sums;   // backward: one fp32 tile per slot
    i64 slots;     // query tiles per head in those two arrays

    // Backward: among how many blocks a group's query heads are split. If several, they leave dK
    // and dV side by side in fp32, in key_sums; see ADDS_SPLITS.
    int gqa_splits;
    fg_view key_sums;
    fg_head_round round;

    fg_view q, k, v;
    fg_view q_rotated, o_part[2], lse_part[2];
    fg_cache cache; // its box_rows are those of map_k and map_v; 0: the pages are too small for TMA
    fg_rotary rotary;

    u64 partials;     // decode: the partial results of work tiles that are split
    int partial_rows; // that each has room for
    int decode_blocks;
    int heads_per_range; // blocks that walk the same keys, each for its own key head
    int head_runs;       // key heads / heads_per_range

    u64 group_divider; // row / group = row * group_divider >> 62
    int short_queries; // with a KV cache, requests of up to so many queries are left to decode

    int q_box_queries, o_box_queries; // in a box of packed rows; 0: they form none
    fg_units cache_units[2];

    // The planner's; see schedule/work_tile.cuh.
    int has_schedule; // the caller has made it
    u64 schedule, partial_results;
    int workers, most_work_tiles, most_partial_rows;

    int map_pitch; // cells in a row of the tile map
    u64 tile_map;
    u64 sinks, d_sinks;
    fg_dropout dropout;
    fg_input_values inputs;
    //% if params.own then
    $(params.own)
    //% end
};
static_assert(sizeof(fg_params) == $(params.bytes), "launch/params.lua has misread the struct");
