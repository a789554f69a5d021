// Encodes a launch program's tensor maps. The driver takes five times as long to encode one as to
// give it another address, so a map is taken from an earlier one of the same geometry if it can be.
#ifndef FG_TENSOR_MAP_H
#define FG_TENSOR_MAP_H

#include "runtime/launch/program.h"
#include "runtime/os/driver.h"

// All of a map but its address. It has no padding.
typedef struct fg_geometry {
    cuuint64_t extents[FG_MOST_AXES], strides[FG_MOST_AXES - 1];
    cuuint32_t box[FG_MOST_AXES];
    uint8_t rank, element_bytes; // a rank of 0 matches nothing
    uint16_t swizzle_bytes;
} fg_geometry;

typedef struct fg_encoded_map {
    CUtensorMap map;
    fg_geometry geometry;
    int64_t address;
} fg_encoded_map;

// `maps` has one for each of the program's, here and below.
void fg_maps_forget(const fg_program *program, fg_encoded_map *maps);

// Brings maps[index] up to date with `values`.
fg_status fg_map_encode(const fg_driver *driver, const fg_program *program, const fg_number *values,
                        fg_encoded_map *maps, int index);

#endif
