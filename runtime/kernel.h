// The compiled kernels of one pass, with the plain data that says how to launch them.
#ifndef FG_KERNEL_H
#define FG_KERNEL_H

#include <jansson.h>

#include "flashgen/tools.h"
#include "runtime/request.h"

enum { FG_MOST_LAUNCHES = 4, FG_KEY_BYTES = 33 };

typedef enum fg_grid {
    FG_GRID_QUERIES, // persistent, over tiles of queries
    FG_GRID_KEYS,    // persistent, over tiles of keys
    FG_GRID_STRIPS   // a warp for every 16 rows of the workspace
} fg_grid;

typedef struct fg_launch {
    char name[64];
    fg_grid grid;
    int threads, shared_bytes;
    int tile_rows;    // of the resident side
    int q_box, k_box; // rows in a box of the tensor maps of Q and dO, and of K and V
    bool dynamic;     // it can take its tiles from a counter
} fg_launch;

typedef struct fg_kernel {
    char spec[FG_SPEC_BYTES], arch[FG_ARCH_BYTES], tiling[FG_TILING_BYTES];
    int launch_count;
    fg_launch launches[FG_MOST_LAUNCHES];
    int slot_rows, slot_stats_bytes, slot_sum_bytes; // backward's workspace

    char key[FG_KEY_BYTES]; // hash of all that the cubin was made from
    int compiler_version;   // as the driver counts: 1000 * major + 10 * minor
    int registers, spill_bytes;
    bool serialized;
    void *cubin; // owned
    size_t cubin_bytes;
} fg_kernel;

// Reads everything but the cubin. What only the compiler knows may be absent.
fg_status fg_kernel_from_json(json_t *json, fg_kernel *kernel);

// NULL if memory runs out.
json_t *fg_kernel_to_json(const fg_kernel *kernel);

fg_kernel_report fg_kernel_describe(const fg_kernel *kernel);
void fg_kernel_release(fg_kernel *kernel);

#endif
