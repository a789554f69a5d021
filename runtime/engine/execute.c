// From a validated call to launches.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "runtime/launch/division.h"
#include "runtime/launch/tensor_maps.h"
#include "runtime/launch/workspace.h"
#include "runtime/problem/features.h"
#include "runtime/problem/serving.h"

_Static_assert((int)FG_COUNTERS >= (int)FG_MOST_LAUNCHES, "each launch needs its own counter");

// Forward's softmax needs a positive scale that is neither huge nor tiny. Its sign, and for bf16
// half of an extreme exponent, move into Q, exactly. fp16 scores span so small a range that the
// exponentials are saturated, or all 1, long before the bounds.
static void bind_scale(const fg_plan *plan, float scale, fg_params *params) {
    const double log2_e = 1.4426950408889634;
    params->q_factor = 1;
    params->scale = scale;
    params->scale_log2 = (float)(scale * log2_e);
    if (plan->request.pass == FG_PASS_BACKWARD || plan->module->kernel.scored) return;

    const bool wide = plan->request.dtype == FG_DTYPE_BF16;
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

static fg_params describe(const fg_plan *plan, const fg_call *call) {
    const fg_view *t = call->tensors;
    return (fg_params){
        .q = t[FG_Q],
        .k = t[FG_K],
        .v = t[FG_V],
        .o = t[FG_O],
        .lse = t[FG_LSE],
        .d_o = t[FG_D_O],
        .d_lse = t[FG_D_LSE],
        .dq = t[FG_DQ],
        .dk = t[FG_DK],
        .dv = t[FG_DV],
        .q_rotated = t[FG_Q_ROTATED],
        .o_part = {t[FG_O_A], t[FG_O_B]},
        .lse_part = {t[FG_LSE_A], t[FG_LSE_B]},
        .queries = call->queries,
        .keys = call->keys,
        .batch = (int)call->args.batch,
        .group = call->group,
        .gqa_splits = call->gqa_splits,
        .top_left = plan->request.top_left,
        .map_pitch = fg_map_pitch(call),
        .tile_map = (uintptr_t)call->args.tile_map,
    };
}

static bool is_needed(const fg_plan *plan, const fg_call *call, const fg_launch *launch,
                      bool counted) {
    const bool any_long = call->queries.rows > plan->module->kernel.short_queries;
    switch (launch->role) {
    case FG_ROLE_MAP: return !call->args.tile_map && any_long;
    case FG_ROLE_SHORT: return plan->request.packed || !any_long;
    case FG_ROLE_LONG: return any_long;
    case FG_ROLE_GATHER: return call->gqa_splits > 1;
    case FG_ROLE_SAVED: return call->round.heads > 0;
    case FG_ROLE_UNSAVED: return call->round.heads == 0;
    case FG_ROLE_RESET: return counted;
    default: return true;
    }
}

// `maps` matters only if the launch has boxes.
static fg_status enqueue(const fg_plan *plan, const fg_call *call, const fg_launch *launch,
                         const fg_tensor_maps *maps, fg_params *params, CUstream stream) {
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    const CUlaunchConfig config = {.gridDimX = fg_count_blocks(plan, call, launch),
                                   .gridDimY = 1,
                                   .gridDimZ = 1,
                                   .blockDimX = (unsigned)launch->threads,
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .sharedMemBytes = (unsigned)launch->shared_bytes,
                                   .hStream = stream,
                                   .attrs = &early,
                                   .numAttrs = launch->early};
    const int index = (int)(launch - plan->module->kernel.launches);
    params->counter_index = launch->dynamic && params->counters ? index : -1;
    params->l2_rows = rows_in_l2(plan, launch);
    params->round = call->round;
    if (maps && launch->q_box) fg_tensor_maps_bind(maps, params);
    void *arguments[] = {params};
    return FG_CU(plan->driver, cuLaunchKernelEx, &config,
                 (CUfunction)plan->module->functions[index], arguments, NULL);
}

// All that can be refused is settled before the first launch.
static fg_status launch_all(const fg_plan *plan, fg_call *call, fg_params *params,
                            CUstream stream) {
    const fg_kernel *kernel = &plan->module->kernel;
    const fg_launch *launches = kernel->launches;
    fg_tensor_maps maps[FG_MOST_LAUNCHES];
    const fg_tensor_maps *latest = NULL;
    bool needed[FG_MOST_LAUNCHES], counted = false;
    int keys = 0;
    for (int i = kernel->launch_count; i-- > 0;) { // a reset learns of the launches after it
        needed[i] = is_needed(plan, call, &launches[i], counted);
        if (!needed[i]) continue;
        FG_TRY(fg_check_blocks(plan, call, &launches[i]));
        counted |= launches[i].dynamic && params->counters;
        if (launches[i].grid == FG_GRID_KEYS) keys = i;
        if (!launches[i].q_box) continue;
        FG_TRY(fg_tensor_maps_encode(plan, call, &launches[i], latest, &params->cache, &maps[i]));
        latest = &maps[i];
    }
    for (int i = 0; i < kernel->launch_count; i++) {
        if (!needed[i]) continue;
        FG_TRY(enqueue(plan, call, &launches[i], &maps[i], params, stream));
        while (launches[i].role == FG_ROLE_SAVED && fg_round_next(call, &call->round)) {
            FG_TRY(enqueue(plan, call, &launches[keys], &maps[keys], params, stream));
            FG_TRY(enqueue(plan, call, &launches[i], &maps[i], params, stream));
        }
    }
    return FG_OK;
}

static bool writes_anything(const fg_plan *plan, const fg_call *call) {
    const fg_view *t = call->tensors;
    if (plan->request.pass == FG_PASS_APPEND)
        return t[FG_K].address || t[FG_V].address || t[FG_Q_ROTATED].address;
    return t[FG_O].address || t[FG_DK].address ||
           (plan->request.pass == FG_PASS_BACKWARD && call->args.d_sinks && call->args.heads);
}

fg_status fg_execute(const fg_plan *plan, const fg_args *args, void *stream) {
    FG_REQUIRE(plan);
    fg_call call;
    FG_TRY(fg_call_read_shape(&plan->request, args, &call));
    FG_TRY(fg_call_read_lengths(&plan->request, &call));
    FG_TRY(fg_call_read_tensors(&plan->request, &call));
    if (!writes_anything(plan, &call)) return FG_OK;

    fg_params params = describe(plan, &call);
    bind_scale(plan, call.scale, &params);
    FG_TRY(fg_features_bind(&plan->request, &plan->module->kernel.inputs, &call, &params));
    FG_TRY(fg_serving_bind(&plan->request, &call, &params));
    FG_TRY(fg_workspace_bind(plan, &call, &params));

    bool pushed;
    FG_TRY(fg_context_enter(plan->driver, &plan->device, stream, false, &pushed));
    const fg_status status = launch_all(plan, &call, &params, stream);
    fg_context_leave(plan->driver, pushed);
    return status;
}

fg_status fg_tile_map_build(const fg_plan *plan, const fg_args *args, void *tile_map,
                            uint64_t bytes, void *stream) {
    FG_REQUIRE(plan);
    fg_call call = {0};
    FG_TRY(fg_call_read_shape(&plan->request, args, &call));
    FG_TRY(fg_call_read_lengths(&plan->request, &call));
    const uint64_t needed = fg_tile_map_bytes(plan, &call);
    if (!needed) return FG_OK;
    FG_REQUIRE(tile_map);
    if (bytes < needed) {
        return FG_FAIL(FG_ERROR_INVALID,
                       "bytes is too small, and this tile map needs %" PRIu64
                       "; ask fg_tile_map_size",
                       needed);
    }
    fg_params params = describe(plan, &call);
    params.tile_map = (uintptr_t)tile_map;
    FG_TRY(fg_features_bind(&plan->request, &plan->module->kernel.inputs, &call, &params));

    bool pushed;
    FG_TRY(fg_context_enter(plan->driver, &plan->device, stream, false, &pushed));
    const fg_status status = enqueue(plan, &call, fg_launch_as(&plan->module->kernel, FG_ROLE_MAP),
                                     NULL, &params, stream);
    fg_context_leave(plan->driver, pushed);
    return status;
}
