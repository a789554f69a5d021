#include "runtime/launch/tensor_map.h"

#include <string.h>

_Static_assert(sizeof(CUtensorMap) == FG_MAP_BYTES, "programs leave that much room for a map");
_Static_assert(sizeof(fg_geometry) == offsetof(fg_geometry, swizzle_bytes) + sizeof(uint16_t),
               "geometries are compared as bytes");

void fg_maps_forget(const fg_program *program, fg_encoded_map *maps) {
    for (int i = 0; i < program->map_count; i++) maps[i].geometry = (fg_geometry){0};
}

// False if a value does not fit.
static bool read_geometry(const fg_map *map, const fg_number *values, fg_geometry *g) {
    uint64_t sizes = 0, boxes = 0;
#pragma GCC unroll 5
    for (int axis = 0; axis < FG_MOST_AXES; axis++) {
        sizes |= g->extents[axis] = (uint64_t)values[map->extents[axis]].whole;
        if (axis) sizes |= g->strides[axis - 1] = (uint64_t)values[map->strides[axis - 1]].whole;
        boxes |= (uint64_t)values[map->box[axis]].whole;
        g->box[axis] = (cuuint32_t)values[map->box[axis]].whole;
    }
    g->rank = (uint8_t)map->rank, g->element_bytes = (uint8_t)map->element_bytes;
    g->swizzle_bytes = map->swizzle_bytes;
    return sizes < FG_AMPLE_BYTES && boxes <= UINT32_MAX;
}

static fg_status encode(const fg_driver *driver, const fg_geometry *g, void *address,
                        CUtensorMap *map) {
    static const CUtensorMapDataType TYPES[] = {[1] = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                                [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                                [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32};
    static const CUtensorMapSwizzle SWIZZLES[] = {
        CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B,
        CU_TENSOR_MAP_SWIZZLE_64B, [4] = CU_TENSOR_MAP_SWIZZLE_128B};
    static const cuuint32_t STEPS[FG_MOST_AXES] = {1, 1, 1, 1, 1};
    // Rows without a swizzle are no whole lines of L2, and other processors want the rest of those.
    const CUtensorMapL2promotion promotion =
        g->swizzle_bytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
    return FG_CU(driver, cuTensorMapEncodeTiled, map, TYPES[g->element_bytes], g->rank, address,
                 g->extents, g->strides, g->box, STEPS, CU_TENSOR_MAP_INTERLEAVE_NONE,
                 SWIZZLES[g->swizzle_bytes / 32], promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// The last call's map in the same place comes first. K's often serves V too.
static const fg_encoded_map *find_alike(const fg_encoded_map *maps, int index,
                                        const fg_geometry *geometry) {
    for (int i = index; i >= 0; i--) {
        if (memcmp(&maps[i].geometry, geometry, sizeof *geometry) == 0) return &maps[i];
    }
    return NULL;
}

fg_status fg_map_encode(const fg_driver *driver, const fg_program *program, const fg_number *values,
                        fg_encoded_map *maps, int index) {
    fg_encoded_map *own = &maps[index];
    const int64_t address = values[program->maps[index].address].whole;
    if (!address) { // an empty tensor, of which no tile is ever copied
        own->map = (CUtensorMap){0}, own->geometry.rank = 0;
        return FG_OK;
    }
    fg_geometry geometry;
    if (address == FG_NO_VALUE || !read_geometry(&program->maps[index], values, &geometry))
        return fg_too_large();
    const fg_encoded_map *alike = find_alike(maps, index, &geometry);
    if (alike == own && own->address == address) return FG_OK;

    void *pointer = (void *)(uintptr_t)address;
    own->geometry.rank = 0; // in case the driver fails
    if (alike && alike != own) own->map = alike->map;
    FG_TRY(alike ? FG_CU(driver, cuTensorMapReplaceAddress, &own->map, pointer)
                 : encode(driver, &geometry, pointer, &own->map));
    own->geometry = geometry, own->address = address;
    return FG_OK;
}
