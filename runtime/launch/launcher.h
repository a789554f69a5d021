// Runs a launch program for calls on one device.
#ifndef FG_LAUNCHER_H
#define FG_LAUNCHER_H

#include <stdatomic.h>

#include "runtime/launch/tensor_map.h"
#include "runtime/launch/variables.h"

// The values and tensor maps of the latest call, which spare the next one of that shape most of its
// work. A thread that finds them busy starts afresh.
typedef struct fg_memo {
    atomic_bool busy;
    fg_number *values; // they follow the maps
    fg_encoded_map maps[];
} fg_memo;

// For free(). NULL if memory runs out.
fg_memo *fg_memo_create(const fg_program *program);

typedef struct fg_launcher {
    const fg_program *program;
    const CUkernel *functions; // of its launches
    const fg_driver *driver;
    const fg_device *device;
    fg_memo *memo;
} fg_launcher;

// These need the call's shape and top_left in `variables`, and fill in what describes the device.
fg_status fg_size_workspace(const fg_launcher *launcher, fg_variables *variables, uint64_t *bytes);
fg_status fg_size_tile_map(const fg_launcher *launcher, fg_variables *variables, uint64_t *bytes);
fg_status fg_size_schedule(const fg_launcher *launcher, fg_variables *variables, uint64_t *bytes);

// This also needs the rest of the call, its scales, `building`, `scheduling`, and the stream's
// context to be current. It checks the caller's workspace and schedule. All that can be refused is
// settled before the first launch.
fg_status fg_launch_all(const fg_launcher *launcher, fg_variables *variables, CUstream stream);

#endif
