#include "runtime/launch/kernel.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/kernel_params.h"

static const char *const GRID_NAMES[] = {"queries", "keys", "strips", "all", "decode",
                                         "pieces",  "rows", "one",    NULL};
static const char *const ROLE_NAMES[] = {"always", "map",     "short", "long", "gather",
                                         "saved",  "unsaved", "reset", NULL};
_Static_assert(FG_COUNT(GRID_NAMES) == FG_GRIDS + 1 && FG_COUNT(ROLE_NAMES) == FG_ROLES + 1,
               "each grid and role has a name");

static bool copy_text(char *to, size_t room, const char *text) {
    return (size_t)snprintf(to, room, "%s", text) < room;
}

static bool within(int value, int least, int most) { return value >= least && value <= most; }

static int number_of(const char *name, const char *const *names) {
    for (int i = 0; names[i]; i++) {
        if (strcmp(name, names[i]) == 0) return i;
    }
    return -1;
}

static bool read_launch(json_t *json, fg_launch *l) {
    const char *name, *grid, *role = "always";
    int dynamic = 0, early = 0, per_processor = -1;
    if (json_unpack(json, "{s:s s:s s?s s:i s?i s?i s?i s?i s?i s?b s?b}", "name", &name, "grid",
                    &grid, "role", &role, "threads", &l->threads, "shared_bytes", &l->shared_bytes,
                    "per_processor", &per_processor, "tile_rows", &l->tile_rows, "q_box", &l->q_box,
                    "k_box", &l->k_box, "dynamic", &dynamic, "early", &early) != 0 ||
        number_of(grid, GRID_NAMES) < 0 || number_of(role, ROLE_NAMES) < 0) {
        return false;
    }
    l->grid = (fg_grid)number_of(grid, GRID_NAMES);
    l->role = (fg_role)number_of(role, ROLE_NAMES);
    l->dynamic = dynamic, l->early = early;
    l->per_processor = per_processor >= 0 ? per_processor : l->grid != FG_GRID_STRIPS;
    const bool fills = l->grid == FG_GRID_ALL || l->grid == FG_GRID_DECODE;
    const bool tiled = l->grid <= FG_GRID_KEYS || l->grid == FG_GRID_DECODE;
    return copy_text(l->name, sizeof l->name, name) && within(l->threads, 32, 1024) &&
           within(l->shared_bytes, 0, 1 << 20) && within(l->per_processor, fills, 64) &&
           within(l->tile_rows, tiled, 256) && within(l->q_box, 0, 256) &&
           within(l->k_box, l->q_box > 0, 256);
}

// A kernel that saves dS has a key sweep of whole blocks, and both query sweeps.
static bool has_whole_rounds(const fg_kernel *kernel) {
    const fg_launch *saved = fg_launch_as(kernel, FG_ROLE_SAVED),
                    *unsaved = fg_launch_as(kernel, FG_ROLE_UNSAVED),
                    *keys = fg_launch_on(kernel, FG_GRID_KEYS);
    return !saved ||
           (keys && keys->tile_rows % FG_SAVED_BLOCK == 0 && keys->role == FG_ROLE_ALWAYS &&
            keys < saved && saved->grid == FG_GRID_QUERIES && unsaved &&
            unsaved->grid == FG_GRID_QUERIES);
}

fg_status fg_kernel_from_json(json_t *json, fg_kernel *kernel) {
    *kernel = (fg_kernel){0};
    const char *spec, *arch, *tiling, *key = "";
    json_t *launches, *inputs = NULL;
    int serialized = 0, scored = 0, by_batch = 0, by_head = 0;
    json_error_t error;
    if (json_unpack_ex(
            json, &error, 0,
            "{s:s s:s s:s s:o s?{s:i s:i s:i} s?i s?b s?b s?b s?o s?s s?i s?i s?i s?b}", "spec",
            &spec, "arch", &arch, "tiling", &tiling, "launches", &launches, "slots", "rows",
            &kernel->slot_rows, "stats_bytes", &kernel->slot_stats_bytes, "sum_bytes",
            &kernel->slot_sum_bytes, "short_queries", &kernel->short_queries, "scored", &scored,
            "map_by_batch", &by_batch, "map_by_head", &by_head, "inputs", &inputs, "key", &key,
            "compiler_version", &kernel->compiler_version, "registers", &kernel->registers,
            "spill_bytes", &kernel->spill_bytes, "serialized", &serialized) != 0) {
        return FG_FAIL(FG_ERROR_CORRUPT, "a kernel's descriptor is malformed: %s", error.text);
    }
    kernel->serialized = serialized, kernel->scored = scored;
    kernel->map_by_batch = by_batch, kernel->map_by_head = by_head;
    const size_t count = json_array_size(launches);
    bool valid =
        count >= 1 && count <= FG_MOST_LAUNCHES &&
        copy_text(kernel->spec, sizeof kernel->spec, spec) &&
        copy_text(kernel->arch, sizeof kernel->arch, arch) &&
        copy_text(kernel->tiling, sizeof kernel->tiling, tiling) &&
        copy_text(kernel->key, sizeof kernel->key, key) && within(kernel->slot_rows, 0, 256) &&
        within(kernel->slot_stats_bytes, 0, 1 << 20) &&
        within(kernel->slot_sum_bytes, 0, 1 << 20) && fg_inputs_from_json(inputs, &kernel->inputs);
    for (size_t i = 0; valid && i < count; i++) {
        valid = read_launch(json_array_get(launches, i), &kernel->launches[i]);
    }
    kernel->launch_count = valid ? (int)count : 0;
    for (int i = kernel->launch_count; i > 0; i--) {
        const fg_launch *l = &kernel->launches[i - 1];
        kernel->first_on[l->grid] = kernel->first_as[l->role] = (unsigned char)i;
    }
    if (valid && has_whole_rounds(kernel)) return FG_OK;
    return FG_FAIL(FG_ERROR_CORRUPT, "the descriptor of %.100s is out of range", spec);
}

json_t *fg_kernel_to_json(const fg_kernel *kernel) {
    json_t *launches = json_array();
    for (int i = 0; i < kernel->launch_count; i++) {
        const fg_launch *l = &kernel->launches[i];
        json_t *launch = json_pack(
            "{s:s s:s s:s s:i s:i s:i s:i s:i s:i s:b s:b}", "name", l->name, "grid",
            GRID_NAMES[l->grid], "role", ROLE_NAMES[l->role], "threads", l->threads, "shared_bytes",
            l->shared_bytes, "per_processor", l->per_processor, "tile_rows", l->tile_rows, "q_box",
            l->q_box, "k_box", l->k_box, "dynamic", l->dynamic, "early", l->early);
        if (json_array_append_new(launches, launch) != 0) {
            json_decref(launches);
            return NULL;
        }
    }
    return json_pack("{s:o s:o s:s s:s s:s s:{s:i s:i s:i} s:i s:b s:b s:b s:s s:i s:i s:i s:b}",
                     "launches", launches, "inputs", fg_inputs_to_json(&kernel->inputs), "spec",
                     kernel->spec, "arch", kernel->arch, "tiling", kernel->tiling, "slots", "rows",
                     kernel->slot_rows, "stats_bytes", kernel->slot_stats_bytes, "sum_bytes",
                     kernel->slot_sum_bytes, "short_queries", kernel->short_queries, "scored",
                     kernel->scored, "map_by_batch", kernel->map_by_batch, "map_by_head",
                     kernel->map_by_head, "key", kernel->key, "compiler_version",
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
