#include "runtime/launch/workspace.h"

#include <inttypes.h>

#include "runtime/launch/division.h"

enum { WORKSPACE_ALIGNMENT = 16, REGION_ALIGNMENT = 256, STRIP_ROWS = 16, WIDEST_TEAM = 8 };
enum { PIECE_HEADER_BYTES = 32, PIECE_ROW_EXTRA = 16 }; // as in templates/decode/combine.cuh

static uint64_t align(uint64_t x) { return fg_divide_up(x, REGION_ALIGNMENT) * REGION_ALIGNMENT; }

static uint64_t resident_blocks(const fg_plan *plan, const fg_launch *launch) {
    return (uint64_t)plan->device.processors * (uint64_t)launch->per_processor;
}

static uint64_t key_sum_bytes(const fg_plan *plan) {
    return 4 * (uint64_t)(plan->request.d_qk + plan->request.d_v);
}

// The most key heads that can go side by side while leaving hardly a processor idle.
static int team_width(const fg_plan *plan, const fg_call *call, const fg_launch *decode) {
    const uint64_t blocks = resident_blocks(plan, decode);
    int width = WIDEST_TEAM;
    while (call->keys.heads % width || blocks % (uint64_t)width > blocks / 24) width--;
    return width;
}

static uint64_t piece_rows(const fg_call *call, const fg_launch *decode) {
    return fg_least((uint64_t)decode->tile_rows,
                    (uint64_t)call->queries.rows * (uint64_t)call->group);
}

static uint64_t count_pieces(const fg_plan *plan, const fg_call *call, const fg_launch *decode) {
    if (!plan->request.invariant) return 2 * resident_blocks(plan, decode);
    return (uint64_t)call->args.batch * (uint64_t)call->keys.heads * FG_INVARIANT_SPLITS;
}

int fg_map_pitch(const fg_call *call) { return (call->keys.rows + FG_MAP_CELL - 1) / FG_MAP_CELL; }

// A size that no memory has stands for all larger ones.
uint64_t fg_tile_map_bytes(const fg_plan *plan, const fg_call *call) {
    const fg_kernel *kernel = &plan->module->kernel;
    if (!fg_launch_as(kernel, FG_ROLE_MAP)) return 0;
    const uint64_t rows = kernel->map_by_batch
                              ? fg_count_tiles(plan, call, &call->queries, FG_MAP_CELL)
                              : fg_divide_up((uint64_t)call->queries.rows, FG_MAP_CELL);
    const uint64_t lines = rows * (kernel->map_by_head ? (uint64_t)call->queries.heads : 1);
    const uint64_t pitch = (uint64_t)fg_map_pitch(call);
    return (double)lines * (double)pitch > 0x1p60 ? 1ULL << 60 : lines * pitch;
}

// Offsets from the first aligned address in the workspace, where the counters are.
typedef struct layout {
    uint64_t row_stats, dq_sums, key_sums, pieces, tile_map, saved;
    uint64_t bytes; // with room to align, but none for dS, which takes what is left
    bool optional;  // it holds nothing but the counters
} layout;

static layout lay_out(const fg_plan *plan, const fg_call *call) {
    const fg_kernel *kernel = &plan->module->kernel;
    const fg_launch *decode = fg_launch_on(kernel, FG_GRID_DECODE);
    const uint64_t slots = fg_count_slots(plan, call) * (uint64_t)call->queries.heads;
    layout w = {.row_stats = align(FG_COUNTERS * sizeof(uint64_t))};
    w.dq_sums = w.row_stats + align(slots * (uint64_t)kernel->slot_stats_bytes);
    w.key_sums = w.dq_sums + align(slots * (uint64_t)kernel->slot_sum_bytes);
    w.pieces = w.key_sums + align(fg_most_shared_keys(plan, call) * key_sum_bytes(plan));
    w.tile_map = w.pieces;
    if (decode) {
        const uint64_t row_bytes = 4 * (uint64_t)plan->request.d_v + PIECE_ROW_EXTRA;
        w.tile_map += align(count_pieces(plan, call, decode) *
                            (PIECE_HEADER_BYTES + piece_rows(call, decode) * row_bytes));
    }
    const uint64_t end = w.tile_map + (call->args.tile_map ? 0 : fg_tile_map_bytes(plan, call));
    w.saved = align(end);
    w.optional = end == w.row_stats && !kernel->slot_rows;
    bool counted = false; // counters deal nothing unless there are more tiles than blocks
    for (const fg_launch *l = kernel->launches; l < kernel->launches + kernel->launch_count; l++)
        counted |= l->dynamic && fg_count_blocks(plan, call, l) >= resident_blocks(plan, l);
    w.bytes = counted || !w.optional ? end + REGION_ALIGNMENT : 0;
    return w;
}

fg_status fg_workspace_size(const fg_plan *plan, const fg_args *args, uint64_t *bytes) {
    FG_REQUIRE(plan);
    FG_REQUIRE(bytes);
    fg_call call;
    FG_TRY(fg_call_read_shape(&plan->request, args, &call));
    call.gqa_splits = fg_choose_shares(plan, &call);
    const fg_head_round round = fg_choose_round(plan, &call, UINT64_MAX);
    *bytes = lay_out(plan, &call).bytes + fg_round_bytes(&call, &round);
    return FG_OK;
}

fg_status fg_tile_map_size(const fg_plan *plan, const fg_args *args, uint64_t *bytes) {
    FG_REQUIRE(plan);
    FG_REQUIRE(bytes);
    fg_call call;
    FG_TRY(fg_call_read_shape(&plan->request, args, &call));
    *bytes = fg_tile_map_bytes(plan, &call);
    return FG_OK;
}

fg_status fg_workspace_bind(const fg_plan *plan, fg_call *call, fg_params *params) {
    params->gqa_splits = call->gqa_splits = fg_choose_shares(plan, call);
    const layout w = lay_out(plan, call);
    const uintptr_t address = (uintptr_t)call->args.workspace;
    if (!w.bytes || (!address && w.optional)) return FG_OK;
    if (!address || call->args.workspace_bytes < w.bytes) {
        return FG_FAIL(FG_ERROR_INVALID,
                       "%s, and this call needs %" PRIu64 " bytes; ask fg_workspace_size",
                       address ? "workspace_bytes is too small" : "workspace is NULL", w.bytes);
    }
    if (address % WORKSPACE_ALIGNMENT) {
        return FG_FAIL(FG_ERROR_INVALID, "workspace is %p; it must be aligned to %d bytes",
                       call->args.workspace, WORKSPACE_ALIGNMENT);
    }
    params->counters = align(address);
    params->row_stats = params->counters + w.row_stats;
    params->dq_sums = params->counters + w.dq_sums;
    params->slots = (long long)fg_count_slots(plan, call);
    call->round = fg_choose_round(plan, call, call->args.workspace_bytes - w.bytes);
    call->round.address = params->counters + w.saved;
    const long long head = (long long)key_sum_bytes(plan),
                    row = head * call->keys.heads * params->gqa_splits;
    params->key_sums = (fg_view){params->counters + w.key_sums, row * call->keys.rows, row, head};
    params->partials = params->counters + w.pieces;
    if (!call->args.tile_map) params->tile_map = params->counters + w.tile_map;
    const fg_launch *decode = fg_launch_on(&plan->module->kernel, FG_GRID_DECODE);
    if (decode) {
        params->partial_rows = (int)piece_rows(call, decode);
        params->team = team_width(plan, call, decode);
        params->team_turns = call->keys.heads / params->team;
        params->decode_blocks = (int)fg_count_blocks(plan, call, decode);
    }
    return FG_OK;
}

static uint64_t wanted_blocks(const fg_plan *plan, const fg_call *call, const fg_launch *launch) {
    const fg_kernel *kernel = &plan->module->kernel;
    const fg_launch *decode = fg_launch_on(kernel, FG_GRID_DECODE);
    const uint64_t heads = (uint64_t)call->queries.heads, warps = (uint64_t)launch->threads / 32;
    const fg_side *side = launch->grid == FG_GRID_KEYS ? &call->keys : &call->queries;
    switch (launch->grid) {
    case FG_GRID_QUERIES:
    case FG_GRID_KEYS: {
        const int each = launch->grid == FG_GRID_KEYS ? call->gqa_splits : call->group;
        const uint64_t tiles =
            call->round.heads
                ? fg_divide_up((uint64_t)side->rows, (uint64_t)launch->tile_rows) *
                      (uint64_t)call->round.heads
                : fg_count_tiles(plan, call, side, launch->tile_rows) * (uint64_t)call->keys.heads;
        return tiles * (uint64_t)each;
    }
    case FG_GRID_STRIPS:
        return fg_divide_up(
            fg_count_slots(plan, call) * heads * (uint64_t)(kernel->slot_rows / STRIP_ROWS), warps);
    case FG_GRID_ONE: return 1;
    case FG_GRID_ALL: return resident_blocks(plan, launch);
    case FG_GRID_DECODE:
        return resident_blocks(plan, launch) -
               resident_blocks(plan, launch) % (uint64_t)team_width(plan, call, launch);
    case FG_GRID_PIECES:
        return decode ? fg_divide_up(
                            count_pieces(plan, call, decode) / 2 * piece_rows(call, decode), warps)
                      : 0;
    case FG_GRID_ROWS: return fg_divide_up(fg_count_tiles(plan, call, side, 1) * heads, warps);
    }
    return 0;
}

fg_status fg_check_blocks(const fg_plan *plan, const fg_call *call, const fg_launch *launch) {
    if (launch->per_processor || launch->grid > FG_GRID_KEYS ||
        wanted_blocks(plan, call, launch) <= INT32_MAX)
        return FG_OK;
    return FG_FAIL(FG_ERROR_UNSUPPORTED,
                   "batch, heads and the lengths make more than 2^31 - 1 tiles");
}

unsigned fg_count_blocks(const fg_plan *plan, const fg_call *call, const fg_launch *launch) {
    const uint64_t blocks =
        fg_least(wanted_blocks(plan, call, launch),
                 launch->per_processor ? resident_blocks(plan, launch) : INT32_MAX);
    return blocks ? (unsigned)blocks : 1;
}
