#include "runtime/launch/tensor_maps.h"

enum { BOX_COLUMNS = 64, OUTPUT_ROWS = 16, SWIZZLE_ROWS = 8 };
enum { LEAST_PAGED_BOX = 16 }; // TMA takes about 30 ns for a box, however small

_Static_assert(sizeof(fg_tensor_map) == sizeof(CUtensorMap), "a tensor map is 128 bytes");

// Packed maps are described at Coordinates, in templates/sm90/tile.cuh.
static fg_status encode(const fg_plan *plan, const fg_call *call, fg_tensor_id id, int rows,
                        fg_tensor_map *map) {
    const fg_view *view = &call->tensors[id];
    if (!view->address) { // empty, so no tile of it is ever copied
        *map = (fg_tensor_map){0};
        return FG_OK;
    }
    int64_t axes[3];
    fg_tensor_extents(&plan->request, &call->args, id, axes);
    cuuint64_t extents[5] = {(cuuint64_t)fg_tensor_width(&plan->request, id), (cuuint64_t)axes[1],
                             (cuuint64_t)axes[2], (cuuint64_t)axes[0], 1};
    cuuint64_t strides[4] = {(cuuint64_t)view->row, (cuuint64_t)view->head, (cuuint64_t)view->batch,
                             0};
    if (plan->request.packed && id != FG_K_CACHE && id != FG_V_CACHE) {
        extents[1] = FG_PACKED_ROWS;
        extents[3] = (cuuint64_t)axes[1] + 1;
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

// A box may cross neither a page nor a tile.
static fg_status encode_cache(const fg_plan *plan, const fg_call *call, int tile_rows,
                              fg_cache *cache, fg_tensor_maps *maps) {
    int rows = tile_rows / SWIZZLE_ROWS * SWIZZLE_ROWS;
    while (rows && (tile_rows % rows || (cache->table && cache->page_size % rows)))
        rows -= SWIZZLE_ROWS;
    cache->box_rows = rows = rows < LEAST_PAGED_BOX ? 0 : rows;
    if (!rows) return FG_OK;
    FG_TRY(encode(plan, call, FG_K_CACHE, rows, &maps->k));
    return encode(plan, call, FG_V_CACHE, rows, &maps->v);
}

fg_status fg_tensor_maps_encode(const fg_plan *plan, const fg_call *call, const fg_launch *launch,
                                const fg_tensor_maps *other, fg_cache *cache,
                                fg_tensor_maps *maps) {
    maps->launch = launch;
    maps->queries = other && other->launch->q_box == launch->q_box ? other->queries : maps;
    maps->keys = other && other->launch->k_box == launch->k_box ? other->keys : maps;
    if (maps->queries == maps) {
        FG_TRY(encode(plan, call, FG_Q, launch->q_box, &maps->q));
        FG_TRY(encode(plan, call, FG_D_O, launch->q_box, &maps->d_o));
    }
    if (maps->keys == maps) {
        FG_TRY(encode(plan, call, FG_K, launch->k_box, &maps->k));
        FG_TRY(encode(plan, call, FG_V, launch->k_box, &maps->v));
        if (plan->request.cached) FG_TRY(encode_cache(plan, call, launch->k_box, cache, maps));
    }
    maps->out[0] = maps->out[1] = (fg_tensor_map){0};
    if (launch->grid == FG_GRID_QUERIES) {
        return encode(plan, call, plan->request.pass == FG_PASS_BACKWARD ? FG_DQ : FG_O,
                      OUTPUT_ROWS, maps->out);
    }
    if (call->gqa_splits > 1) return FG_OK; // dK and dV go to the workspace
    FG_TRY(encode(plan, call, FG_DK, OUTPUT_ROWS, &maps->out[0]));
    return encode(plan, call, FG_DV, OUTPUT_ROWS, &maps->out[1]);
}

void fg_tensor_maps_bind(const fg_tensor_maps *maps, fg_params *params) {
    params->map_q = maps->queries->q, params->map_d_o = maps->queries->d_o;
    params->map_k = maps->keys->k, params->map_v = maps->keys->v;
    params->map_out[0] = maps->out[0], params->map_out[1] = maps->out[1];
}
