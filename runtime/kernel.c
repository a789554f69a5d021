#include "runtime/kernel.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const GRID_NAMES[] = {"queries", "keys", "strips"};

static bool copy_text(char *to, size_t room, const char *text) {
    return (size_t)snprintf(to, room, "%s", text) < room;
}

static bool within(int value, int least, int most) { return value >= least && value <= most; }

static bool read_launch(json_t *json, fg_launch *launch) {
    const char *name, *grid;
    int dynamic = 0;
    if (json_unpack(json, "{s:s s:s s:i s?i s?i s?i s?i s?b}", "name", &name, "grid", &grid,
                    "threads", &launch->threads, "shared_bytes", &launch->shared_bytes, "tile_rows",
                    &launch->tile_rows, "q_box", &launch->q_box, "k_box", &launch->k_box, "dynamic",
                    &dynamic) != 0) {
        return false;
    }
    size_t kind = 0;
    while (kind < FG_COUNT(GRID_NAMES) && strcmp(grid, GRID_NAMES[kind]) != 0) kind++;
    launch->grid = (fg_grid)kind;
    launch->dynamic = dynamic;
    const bool tiled = within(launch->tile_rows, 1, 256) && within(launch->q_box, 1, 256) &&
                       within(launch->k_box, 1, 256);
    return kind < FG_COUNT(GRID_NAMES) && copy_text(launch->name, sizeof launch->name, name) &&
           within(launch->threads, 32, 1024) && within(launch->shared_bytes, 0, 1 << 20) &&
           (tiled || launch->grid == FG_GRID_STRIPS);
}

fg_status fg_kernel_from_json(json_t *json, fg_kernel *kernel) {
    *kernel = (fg_kernel){0};
    const char *spec, *arch, *tiling, *key = "";
    json_t *launches;
    int serialized = 0;
    json_error_t error;
    if (json_unpack_ex(json, &error, 0, "{s:s s:s s:s s:o s?{s:i s:i s:i} s?s s?i s?i s?i s?b}",
                       "spec", &spec, "arch", &arch, "tiling", &tiling, "launches", &launches,
                       "slots", "rows", &kernel->slot_rows, "stats_bytes",
                       &kernel->slot_stats_bytes, "sum_bytes", &kernel->slot_sum_bytes, "key", &key,
                       "compiler_version", &kernel->compiler_version, "registers",
                       &kernel->registers, "spill_bytes", &kernel->spill_bytes, "serialized",
                       &serialized) != 0) {
        return FG_FAIL(FG_ERROR_CORRUPT, "a kernel's descriptor is malformed: %s", error.text);
    }
    kernel->serialized = serialized;
    const size_t count = json_array_size(launches);
    bool valid =
        count >= 1 && count <= FG_MOST_LAUNCHES &&
        copy_text(kernel->spec, sizeof kernel->spec, spec) &&
        copy_text(kernel->arch, sizeof kernel->arch, arch) &&
        copy_text(kernel->tiling, sizeof kernel->tiling, tiling) &&
        copy_text(kernel->key, sizeof kernel->key, key) && within(kernel->slot_rows, 0, 256) &&
        within(kernel->slot_stats_bytes, 0, 1 << 20) && within(kernel->slot_sum_bytes, 0, 1 << 20);
    for (size_t i = 0; valid && i < count; i++) {
        valid = read_launch(json_array_get(launches, i), &kernel->launches[i]);
    }
    if (!valid) return FG_FAIL(FG_ERROR_CORRUPT, "the descriptor of %.100s is out of range", spec);
    kernel->launch_count = (int)count;
    return FG_OK;
}

json_t *fg_kernel_to_json(const fg_kernel *kernel) {
    json_t *launches = json_array();
    for (int i = 0; i < kernel->launch_count; i++) {
        const fg_launch *l = &kernel->launches[i];
        json_t *launch = json_pack("{s:s s:s s:i s:i s:i s:i s:i s:b}", "name", l->name, "grid",
                                   GRID_NAMES[l->grid], "threads", l->threads, "shared_bytes",
                                   l->shared_bytes, "tile_rows", l->tile_rows, "q_box", l->q_box,
                                   "k_box", l->k_box, "dynamic", l->dynamic);
        if (json_array_append_new(launches, launch) != 0) {
            json_decref(launches);
            return NULL;
        }
    }
    return json_pack("{s:o s:s s:s s:s s:{s:i s:i s:i} s:s s:i s:i s:i s:b}", "launches", launches,
                     "spec", kernel->spec, "arch", kernel->arch, "tiling", kernel->tiling, "slots",
                     "rows", kernel->slot_rows, "stats_bytes", kernel->slot_stats_bytes,
                     "sum_bytes", kernel->slot_sum_bytes, "key", kernel->key, "compiler_version",
                     kernel->compiler_version, "registers", kernel->registers, "spill_bytes",
                     kernel->spill_bytes, "serialized", kernel->serialized);
}

fg_kernel_report fg_kernel_describe(const fg_kernel *kernel) {
    fg_kernel_report report = {.size = sizeof report,
                               .registers = kernel->registers,
                               .spill_bytes = kernel->spill_bytes,
                               .serialized = kernel->serialized,
                               .cubin_bytes = kernel->cubin_bytes};
    for (int i = 0; i < kernel->launch_count; i++) {
        const int bytes = kernel->launches[i].shared_bytes;
        if (bytes > report.shared_bytes) report.shared_bytes = bytes;
    }
    copy_text(report.spec, sizeof report.spec, kernel->spec);
    copy_text(report.arch, sizeof report.arch, kernel->arch);
    copy_text(report.tiling, sizeof report.tiling, kernel->tiling);
    return report;
}

void fg_kernel_release(fg_kernel *kernel) {
    free(kernel->cubin);
    kernel->cubin = NULL;
}
