#include "runtime/workspace.h"

#include <inttypes.h>
#include <math.h>

enum { WORKSPACE_ALIGNMENT = 16, REGION_ALIGNMENT = 256, STRIP_ROWS = 16, WIDEST_TEAM = 8 };
enum { PIECE_HEADER_BYTES = 32, PIECE_ROW_EXTRA = 16 }; // as in templates/serving/pieces.cuh

static uint64_t divide_up(uint64_t x, uint64_t y) { return (x + y - 1) / y; }
static uint64_t align(uint64_t x) { return divide_up(x, REGION_ALIGNMENT) * REGION_ALIGNMENT; }
static uint64_t least(uint64_t x, uint64_t y) { return x < y ? x : y; }

// Tiles of `rows` rows in one head of all sequences; for packed ones, an upper bound.
static uint64_t count_tiles(const fg_plan *plan, const fg_call *call, const fg_side *side,
                            int rows) {
    const uint64_t batch = (uint64_t)call->args.batch, length = (uint64_t)side->rows;
    return plan->request.packed ? length / (uint64_t)rows + batch
                                : batch * divide_up(length, (uint64_t)rows);
}

static uint64_t count_slots(const fg_plan *plan, const fg_call *call) {
    const int rows = plan->module->kernel.slot_rows;
    return rows ? count_tiles(plan, call, &call->queries, rows) : 0;
}

static uint64_t resident_blocks(const fg_plan *plan, const fg_launch *launch) {
    return (uint64_t)plan->device.processors * (uint64_t)launch->per_processor;
}

// The key sweep, if it can share heads out, and the most tiles that it will then make.
static const fg_launch *sharing_launch(const fg_plan *plan, uint64_t *most_tiles) {
    const fg_kernel *kernel = &plan->module->kernel;
    *most_tiles = 5 * (uint64_t)plan->device.processors;
    return fg_launch_as(kernel, FG_ROLE_GATHER) && kernel->slot_rows
               ? fg_launch_on(kernel, FG_GRID_KEYS)
               : NULL;
}

// Few key tiles leave processors idle, and more of them cost a trip through memory each. Time is
// counted in steps, of one query tile and head; causal tiles take half of the most on average.
int fg_count_shares(const fg_plan *plan, const fg_call *call) {
    const double setting_up = 2, through_memory = 3, processors = plan->device.processors;
    uint64_t most;
    const fg_launch *keys = sharing_launch(plan, &most);
    const uint64_t tiles =
        keys ? count_tiles(plan, call, &call->keys, keys->tile_rows) * (uint64_t)call->keys.heads
             : 0;
    if (!tiles || !call->args.batch || 2 * tiles > most) return 1;
    const int group = call->queries.heads / call->keys.heads;
    const double steps = ceil((double)count_slots(plan, call) / (double)call->args.batch);
    int best = 1;
    double best_time = INFINITY;
    for (int shares = 1; shares <= group && (uint64_t)shares * tiles <= most; shares++) {
        const double items = (double)tiles * shares, extra = shares > 1 ? through_memory : 0;
        const double longest = ceil((double)group / shares) * steps + setting_up + extra;
        const double mean = (double)group / shares * steps / 2 + setting_up + extra;
        const double time =
            extra + (plan->request.causal ? fmax(longest, mean * (items / processors + 0.25))
                                          : longest * ceil(items / processors));
        if (time < 0.97 * best_time) best = shares, best_time = time;
    }
    return best;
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
    const uint64_t group =
        call->keys.heads ? (uint64_t)(call->queries.heads / call->keys.heads) : 0;
    return least((uint64_t)decode->tile_rows, (uint64_t)call->queries.rows * group);
}

static uint64_t count_pieces(const fg_plan *plan, const fg_call *call, const fg_launch *decode) {
    if (!plan->request.invariant) return 2 * resident_blocks(plan, decode);
    return (uint64_t)call->args.batch * (uint64_t)call->keys.heads * FG_INVARIANT_PIECES;
}

static uint64_t map_pitch(const fg_call *call) {
    return divide_up((uint64_t)call->keys.rows, FG_MAP_CELL);
}

// A size that no memory has stands for all larger ones.
uint64_t fg_tile_map_bytes(const fg_plan *plan, const fg_call *call) {
    const fg_kernel *kernel = &plan->module->kernel;
    if (!fg_launch_as(kernel, FG_ROLE_MAP)) return 0;
    const uint64_t rows = kernel->map_by_batch
                              ? count_tiles(plan, call, &call->queries, FG_MAP_CELL)
                              : divide_up((uint64_t)call->queries.rows, FG_MAP_CELL);
    const uint64_t lines = rows * (kernel->map_by_head ? (uint64_t)call->queries.heads : 1);
    return (double)lines * (double)map_pitch(call) > 0x1p60 ? 1ULL << 60 : lines * map_pitch(call);
}

// Offsets from the first aligned address in the workspace, where the counters are.
typedef struct layout {
    uint64_t row_stats, dq_sums, key_sums, pieces, tile_map;
    uint64_t bytes; // with room to align
    bool optional;  // it holds nothing but the counters
} layout;

static layout lay_out(const fg_plan *plan, const fg_call *call) {
    const fg_kernel *kernel = &plan->module->kernel;
    const fg_launch *decode = fg_launch_on(kernel, FG_GRID_DECODE);
    const uint64_t slots = count_slots(plan, call) * (uint64_t)call->queries.heads;
    layout w = {.row_stats = align(FG_COUNTERS * sizeof(uint64_t))};
    w.dq_sums = w.row_stats + align(slots * (uint64_t)kernel->slot_stats_bytes);
    w.pieces = w.key_sums = w.dq_sums + align(slots * (uint64_t)kernel->slot_sum_bytes);
    uint64_t most;
    const fg_launch *keys = sharing_launch(plan, &most);
    if (keys) { // enough for any smaller shape too
        const uint64_t tiles =
            count_tiles(plan, call, &call->keys, keys->tile_rows) * (uint64_t)call->queries.heads;
        w.pieces += align(least(tiles, most) * (uint64_t)keys->tile_rows * key_sum_bytes(plan));
    }
    w.tile_map = w.pieces;
    if (decode) {
        const uint64_t row_bytes = 4 * (uint64_t)plan->request.d_v + PIECE_ROW_EXTRA;
        w.tile_map += align(count_pieces(plan, call, decode) *
                            (PIECE_HEADER_BYTES + piece_rows(call, decode) * row_bytes));
    }
    const uint64_t end = w.tile_map + (call->args.tile_map ? 0 : fg_tile_map_bytes(plan, call));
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
    *bytes = lay_out(plan, &call).bytes;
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

fg_status fg_workspace_bind(const fg_plan *plan, const fg_call *call, fg_params *params) {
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
    params->slots = (long long)count_slots(plan, call);
    params->shares = fg_count_shares(plan, call);
    const long long head = (long long)key_sum_bytes(plan),
                    row = head * call->keys.heads * params->shares;
    params->key_sums = (fg_view){params->counters + w.key_sums, row * call->keys.rows, row, head};
    params->pieces = params->counters + w.pieces;
    if (!call->args.tile_map) params->tile_map = params->counters + w.tile_map;
    const fg_launch *decode = fg_launch_on(&plan->module->kernel, FG_GRID_DECODE);
    if (decode) {
        params->piece_rows = (int)piece_rows(call, decode);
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
    case FG_GRID_QUERIES: return count_tiles(plan, call, side, launch->tile_rows) * heads;
    case FG_GRID_KEYS:
        return count_tiles(plan, call, side, launch->tile_rows) * (uint64_t)side->heads *
               (uint64_t)fg_count_shares(plan, call);
    case FG_GRID_STRIPS:
        return divide_up(
            count_slots(plan, call) * heads * (uint64_t)(kernel->slot_rows / STRIP_ROWS), warps);
    case FG_GRID_ALL: return resident_blocks(plan, launch);
    case FG_GRID_DECODE:
        return resident_blocks(plan, launch) -
               resident_blocks(plan, launch) % (uint64_t)team_width(plan, call, launch);
    case FG_GRID_PIECES:
        return decode ? divide_up(count_pieces(plan, call, decode) / 2 * piece_rows(call, decode),
                                  warps)
                      : 0;
    case FG_GRID_ROWS: return divide_up(count_tiles(plan, call, side, 1) * heads, warps);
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
        least(wanted_blocks(plan, call, launch),
              launch->per_processor ? resident_blocks(plan, launch) : INT32_MAX);
    return blocks ? (unsigned)blocks : 1;
}
