// From a validated call to launches: workspace, kernel parameters, tensor maps and grids.
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "runtime/call.h"
#include "runtime/plan.h"

enum { WORKSPACE_ALIGNMENT = 16, REGION_ALIGNMENT = 256, BOX_COLUMNS = 64, STRIP_ROWS = 16 };

_Static_assert((int)FG_COUNTERS >= (int)FG_MOST_LAUNCHES, "each launch needs its own counter");
_Static_assert(sizeof(fg_tensor_map) == sizeof(CUtensorMap), "a tensor map is 128 bytes");

static uint64_t divide_up(uint64_t x, uint64_t y) { return (x + y - 1) / y; }
static uint64_t align(uint64_t x) { return divide_up(x, REGION_ALIGNMENT) * REGION_ALIGNMENT; }

// Tiles of `rows` rows in one head of all sequences; for packed ones, an upper bound.
static uint64_t count_tiles(const fg_plan *plan, const fg_call *call, const fg_side *side,
                            int rows) {
    const uint64_t batch = (uint64_t)call->args.batch, length = (uint64_t)side->rows;
    return plan->request.packed ? length / (uint64_t)rows + batch
                                : batch * divide_up(length, (uint64_t)rows);
}

// Offsets from the first aligned address in the workspace, where the counters are.
typedef struct workspace_layout {
    uint64_t slots, row_stats, dq_sums;
    uint64_t bytes; // with room to align
} workspace_layout;

static workspace_layout lay_out_workspace(const fg_plan *plan, const fg_call *call) {
    const fg_kernel *kernel = &plan->module->kernel;
    workspace_layout w = {0};
    if (!kernel->slot_rows && !kernel->launches[0].dynamic) return w;
    if (kernel->slot_rows) w.slots = count_tiles(plan, call, &call->queries, kernel->slot_rows);
    const uint64_t slots = w.slots * (uint64_t)call->queries.heads;
    w.row_stats = align(FG_COUNTERS * sizeof(uint64_t));
    w.dq_sums = w.row_stats + align(slots * (uint64_t)kernel->slot_stats_bytes);
    w.bytes = w.dq_sums + slots * (uint64_t)kernel->slot_sum_bytes + REGION_ALIGNMENT;
    return w;
}

fg_status fg_workspace_size(const fg_plan *plan, const fg_args *args, uint64_t *bytes) {
    FG_REQUIRE(plan);
    FG_REQUIRE(bytes);
    fg_call call;
    FG_TRY(fg_call_read_shape(&plan->request, args, &call));
    *bytes = lay_out_workspace(plan, &call).bytes;
    return FG_OK;
}

static fg_status bind_workspace(const fg_plan *plan, const fg_call *call, fg_params *params) {
    const workspace_layout w = lay_out_workspace(plan, call);
    const uintptr_t address = (uintptr_t)call->args.workspace;
    if (!w.bytes || (!address && !plan->request.backward)) return FG_OK;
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
    params->slots = (long long)w.slots;
    return FG_OK;
}

// Forward's softmax needs a positive scale that is neither huge nor tiny. Its sign, and for bf16
// half of an extreme exponent, move into Q, exactly. fp16 scores span so small a range that the
// exponentials are saturated, or all 1, long before the bounds.
static void bind_scale(const fg_plan *plan, float scale, fg_params *params) {
    const double log2_e = 1.4426950408889634;
    params->q_factor = 1;
    params->scale = scale;
    params->scale_log2 = (float)(scale * log2_e);
    if (plan->request.backward) return;

    const bool wide = strcmp(plan->request.dtype, "bf16") == 0;
    const int exponent = scale == 0 ? 0 : ilogbf(scale);
    const int moved = wide && abs(exponent) > 32 ? exponent / 2 : 0;
    params->q_factor = scale == 0 ? 0 : copysignf(ldexpf(1, moved), scale);
    params->scale = scale == 0 ? 1 : ldexpf(fabsf(scale), -moved);
    params->scale_log2 = (float)fmin(fmax(params->scale * log2_e, 0x1p-100), 0x1p100);
}

// Rows of one head's streamed tensors that fit half of L2: the halves each keep their own copy.
static int rows_in_l2(const fg_plan *plan, const fg_launch *launch) {
    const fg_kernel *kernel = &plan->module->kernel;
    int row_bytes = 2 * (plan->request.d_qk + plan->request.d_v);
    if (launch->grid == FG_GRID_KEYS && kernel->slot_rows) {
        row_bytes += kernel->slot_sum_bytes / kernel->slot_rows;
    }
    return plan->device.l2_bytes / 2 / row_bytes;
}

// Packed maps are described at Coordinates, in templates/sm90/tile.cuh.
static fg_status encode_map(const fg_plan *plan, const fg_call *call, fg_tensor_id id, int rows,
                            fg_tensor_map *map) {
    const fg_view *view = &call->tensors[id];
    if (!view->address) return FG_OK; // empty, so no tile of it is ever copied
    const fg_side *side = FG_TENSOR_KINDS[id].of_keys ? &call->keys : &call->queries;

    cuuint64_t extents[5] = {(cuuint64_t)fg_tensor_width(&plan->request, id),
                             (cuuint64_t)side->rows, (cuuint64_t)side->heads,
                             (cuuint64_t)call->args.batch, 1};
    cuuint64_t strides[4] = {(cuuint64_t)view->row, (cuuint64_t)view->head, (cuuint64_t)view->batch,
                             0};
    if (plan->request.packed) {
        extents[1] = FG_PACKED_ROWS;
        extents[3] = (cuuint64_t)side->rows + 1;
        extents[4] = FG_PACKED_ROWS + 1;
        strides[2] = strides[0];
        strides[3] = -strides[0] * FG_PACKED_ROWS / FG_PACKED_ROWS; // modulo 2^64
    }
    const cuuint32_t box[5] = {BOX_COLUMNS, (cuuint32_t)rows, 1, 1, 1}, steps[5] = {1, 1, 1, 1, 1};
    return FG_CU(plan->driver, cuTensorMapEncodeTiled, (CUtensorMap *)map,
                 CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, (void *)(uintptr_t)view->address, extents,
                 strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// At least one block runs, since blocks also zero the counters and clear padding.
static unsigned count_blocks(const fg_plan *plan, const fg_call *call, const fg_launch *launch,
                             const fg_params *params) {
    uint64_t blocks, most = (uint64_t)plan->device.processors;
    if (launch->grid == FG_GRID_STRIPS) {
        const uint64_t strips = (uint64_t)params->slots * (uint64_t)call->queries.heads *
                                (uint64_t)(plan->module->kernel.slot_rows / STRIP_ROWS);
        blocks = divide_up(strips, (uint64_t)launch->threads / 32);
        most = INT32_MAX;
    } else {
        const fg_side *side = launch->grid == FG_GRID_KEYS ? &call->keys : &call->queries;
        blocks = count_tiles(plan, call, side, launch->tile_rows) * (uint64_t)side->heads;
    }
    return (unsigned)(blocks < 1 ? 1 : blocks < most ? blocks : most);
}

static fg_status bind_launch(const fg_plan *plan, const fg_call *call, int i, fg_params *params) {
    const fg_launch *launch = &plan->module->kernel.launches[i];
    if (launch->grid == FG_GRID_STRIPS) return FG_OK;
    params->counter_index = launch->dynamic && params->counters ? i : -1;
    params->l2_rows = rows_in_l2(plan, launch);
    FG_TRY(encode_map(plan, call, FG_Q, launch->q_box, &params->map_q));
    FG_TRY(encode_map(plan, call, FG_K, launch->k_box, &params->map_k));
    FG_TRY(encode_map(plan, call, FG_V, launch->k_box, &params->map_v));
    FG_TRY(encode_map(plan, call, FG_D_O, launch->q_box, &params->map_d_o));
    if (launch->grid == FG_GRID_QUERIES) {
        return encode_map(plan, call, plan->request.backward ? FG_DQ : FG_O, STRIP_ROWS,
                          params->map_out);
    }
    FG_TRY(encode_map(plan, call, FG_DK, STRIP_ROWS, &params->map_out[0]));
    return encode_map(plan, call, FG_DV, STRIP_ROWS, &params->map_out[1]);
}

// All that can be refused is settled before the first launch.
static fg_status launch_all(const fg_plan *plan, const fg_call *call, const fg_params *common,
                            CUstream stream) {
    const fg_kernel *kernel = &plan->module->kernel;
    fg_params params[FG_MOST_LAUNCHES];
    for (int i = 0; i < kernel->launch_count; i++) {
        params[i] = *common;
        FG_TRY(bind_launch(plan, call, i, &params[i]));
    }
    if (common->counters && !plan->request.backward) {
        FG_TRY(FG_CU(plan->driver, cuMemsetD32Async, common->counters, 0, 2, stream));
    }
    for (int i = 0; i < kernel->launch_count; i++) {
        const fg_launch *launch = &kernel->launches[i];
        void *arguments[] = {&params[i]};
        FG_TRY(FG_CU(plan->driver, cuLaunchKernel, (CUfunction)plan->module->functions[i],
                     count_blocks(plan, call, launch, common), 1, 1, (unsigned)launch->threads, 1,
                     1, (unsigned)launch->shared_bytes, stream, arguments, NULL));
    }
    return FG_OK;
}

fg_status fg_execute(const fg_plan *plan, const fg_args *args, void *stream) {
    FG_REQUIRE(plan);
    fg_call call;
    FG_TRY(fg_call_read_shape(&plan->request, args, &call));
    FG_TRY(fg_call_read_tensors(&plan->request, &call));
    const fg_view *t = call.tensors;
    if (!t[FG_O].address && !t[FG_DK].address) return FG_OK; // there is nothing to write

    fg_params params = {
        .o = t[FG_O],
        .lse = t[FG_LSE],
        .d_o = t[FG_D_O],
        .d_lse = t[FG_D_LSE],
        .dq = t[FG_DQ],
        .dk = t[FG_DK],
        .dv = t[FG_DV],
        .queries = call.queries,
        .keys = call.keys,
        .batch = (int)call.args.batch,
        .group = call.queries.heads / call.keys.heads,
        .top_left = plan->request.top_left,
    };
    bind_scale(plan, call.scale, &params);
    FG_TRY(bind_workspace(plan, &call, &params));

    bool pushed;
    FG_TRY(fg_context_enter(plan->driver, &plan->device, stream, false, &pushed));
    const fg_status status = launch_all(plan, &call, &params, stream);
    fg_context_leave(plan->driver, pushed);
    return status;
}
