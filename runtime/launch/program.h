// A launch program: what a call needs of a workspace, which kernels it launches, and what their
// argument holds. docs/launch-programs.md describes the text.
#ifndef FG_PROGRAM_H
#define FG_PROGRAM_H

#include <stdbool.h>

#include "runtime/launch/code.h"
#include "runtime/os/status.h"

enum { FG_MOST_LAUNCHES = 16, FG_MOST_MAPS = 24, FG_MOST_WRITES = 256, FG_MOST_AXES = 5 };
enum { FG_LARGEST_ARGUMENT = 4096, FG_LARGEST_PROGRAM = 64 << 10, FG_MAP_BYTES = 128 };

// Sizes are less than this. A call whose values are out of range is refused with fg_too_large.
#define FG_AMPLE_BYTES (INT64_C(1) << 62)
static inline fg_status fg_too_large(void) {
    return FG_FAIL(FG_ERROR_UNSUPPORTED,
                   "batch, heads and the lengths are too large for the plan's kernels");
}

// A tensor map. Its axes go from the innermost out, and that one has no stride.
typedef struct fg_map {
    fg_register address, extents[FG_MOST_AXES], strides[FG_MOST_AXES - 1], box[FG_MOST_AXES];
    uint16_t rank, element_bytes, swizzle_bytes;
} fg_map;

// Puts something into the argument, where it stays for later launches.
typedef struct fg_write {
    enum { FG_WRITE_VALUE, FG_WRITE_COPY, FG_WRITE_MAP } kind;
    uint16_t at, bytes;
    uint16_t source; // a register, an offset in fg_variables, or an index into the maps
} fg_write;

typedef struct fg_launch {
    char name[64];
    unsigned threads, shared_bytes, cluster, programmatic;
    fg_register blocks, when;
    fg_register repeat; // neighbours that have the same one repeat together
    int first_write, end_write;
} fg_launch;

typedef struct fg_program {
    fg_code code;
    size_t argument_bytes;
    fg_register workspace_bytes, spare_bytes, workspace_optional, tile_map_bytes, schedule_bytes;
    int launch_count, map_count;
    int common_writes; // the first so many belong to no launch, and every call makes them
    fg_launch launches[FG_MOST_LAUNCHES];
    fg_map maps[FG_MOST_MAPS]; // no two are alike
    fg_write writes[FG_MOST_WRITES];
    char text[];
} fg_program;

// Fails with `malformed` and the line at fault, if the text is no program.
fg_status fg_program_parse(const char *text, fg_status malformed, fg_program **program);
void fg_program_destroy(fg_program *program);

// Whether its expressions read the variable of this name, an address or a stride.
bool fg_program_reads(const fg_program *program, const char *name);

#endif
