// The compiled kernels of one pass, with the plain data that says how to launch them.
#ifndef FG_KERNEL_H
#define FG_KERNEL_H

#include <jansson.h>

#include "flashgen/tools.h"
#include "runtime/problem/inputs.h"
#include "runtime/problem/request.h"

enum { FG_MOST_LAUNCHES = 8, FG_KEY_BYTES = 33 };

typedef enum fg_grid {
    FG_GRID_QUERIES, // over tiles of queries
    FG_GRID_KEYS,    // over tiles of keys
    FG_GRID_STRIPS,  // a warp for every 16 rows of the workspace
    FG_GRID_ALL,     // as many blocks as the GPU holds
    FG_GRID_DECODE,  // likewise, in whole teams
    FG_GRID_PIECES,  // a warp for every row of each strand that decode may have cut
    FG_GRID_ROWS,    // a warp for every head of every query
    FG_GRID_ONE      // a single block
} fg_grid;
enum { FG_GRIDS = FG_GRID_ONE + 1 };

typedef enum fg_role {
    FG_ROLE_ALWAYS,
    FG_ROLE_MAP,     // it builds the tile map, unless the caller has one
    FG_ROLE_SHORT,   // it serves requests of up to short_queries queries
    FG_ROLE_LONG,    // it serves the others
    FG_ROLE_GATHER,  // it adds up the shares of dK and dV, if there are several
    FG_ROLE_SAVED,   // it makes dQ of the dS that the key sweep has saved, and ends a round
    FG_ROLE_UNSAVED, // it makes dQ where none is saved
    FG_ROLE_RESET    // it zeroes the counters, if the call has them
} fg_role;
enum { FG_ROLES = FG_ROLE_RESET + 1 };

typedef struct fg_launch {
    char name[64];
    fg_grid grid;
    fg_role role;
    int threads, shared_bytes;
    int per_processor; // the most blocks for each; 0: no limit
    int tile_rows;     // of the resident side
    int q_box, k_box;  // rows in a box of the tensor maps of Q and dO, and of K and V; 0: no maps
    bool dynamic;      // it can take its tiles from a counter
    bool early;        // it may start before the kernel ahead of it ends, and waits for that itself
} fg_launch;

typedef struct fg_kernel {
    char spec[FG_SPEC_BYTES], arch[FG_ARCH_BYTES], tiling[FG_TILING_BYTES];
    int launch_count;
    fg_launch launches[FG_MOST_LAUNCHES];
    // For fg_launch_on and fg_launch_as: 1 + the index in `launches`, or 0.
    unsigned char first_on[FG_GRIDS], first_as[FG_ROLES];
    int slot_rows, slot_stats_bytes, slot_sum_bytes; // backward's workspace
    int short_queries;
    bool scored;                    // it has a score function
    bool map_by_batch, map_by_head; // what the tile map depends on
    fg_inputs inputs;

    char key[FG_KEY_BYTES]; // hash of all that the cubin was made from
    int compiler_version;   // as the driver counts: 1000 * major + 10 * minor
    int registers, spill_bytes;
    bool serialized;
    void *cubin; // owned
    size_t cubin_bytes;
} fg_kernel;

// Reads everything but the cubin. What only the compiler knows may be absent.
fg_status fg_kernel_from_json(json_t *json, fg_kernel *kernel);

// The first launch with this grid or role, or NULL.
static inline const fg_launch *fg_launch_on(const fg_kernel *kernel, fg_grid grid) {
    return kernel->first_on[grid] ? &kernel->launches[kernel->first_on[grid] - 1] : NULL;
}
static inline const fg_launch *fg_launch_as(const fg_kernel *kernel, fg_role role) {
    return kernel->first_as[role] ? &kernel->launches[kernel->first_as[role] - 1] : NULL;
}

// NULL if memory runs out.
json_t *fg_kernel_to_json(const fg_kernel *kernel);

fg_kernel_report fg_kernel_describe(const fg_kernel *kernel);
void fg_kernel_release(fg_kernel *kernel);

#endif
