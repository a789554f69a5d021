// flashgen doctor.
#include <stdio.h>

#include "cli/commands.h"
#include "cli/output.h"

// Succeeds if kernels can be compiled. A machine without a GPU is still good for that.
int run_doctor(options *o) {
    static const char *const names[] = {[FG_PART_LUA] = "lua",
                                        [FG_PART_NVRTC] = "nvrtc",
                                        [FG_PART_DRIVER] = "driver",
                                        [FG_PART_GPU] = "gpu"};
    uint64_t limit;
    const fg_status configured = fg_cache_limit(NULL, &limit);
    if (configured != FG_OK) return outcome_of(configured);
    const char *dir = fg_cache_dir(NULL);
    json_t *object = json_pack("{s:s s:o?}", "version", fg_version(), "cache", json_string(dir));
    if (!o->json) printf("flashgen %s\ncache    %s\n", fg_version(), dir ? dir : "in memory only");
    bool found[FG_PART_GPU + 1];
    for (int32_t part = 0; part <= FG_PART_GPU; part++) {
        char text[1024];
        found[part] = fg_describe(part, o->device, text, sizeof text) == FG_OK;
        const char *detail = found[part] ? text : fg_last_error();
        if (part == FG_PART_GPU && !found[FG_PART_DRIVER])
            detail = "none is visible without a driver";
        json_object_set_new(
            object, names[part],
            json_pack("{s:b s:o?}", "found", found[part], "detail", json_string(detail)));
        if (!o->json) printf("%-8s %s%s\n", names[part], found[part] ? "" : "MISSING: ", detail);
    }
    const bool compiles = found[FG_PART_LUA] && found[FG_PART_NVRTC];
    const bool runs = compiles && found[FG_PART_GPU];
    if (o->json) {
        json_object_set_new(object, "can_compile", json_boolean(compiles));
        json_object_set_new(object, "can_run", json_boolean(runs));
        print_json(object);
    } else {
        printf("Kernels %s here.\n", runs       ? "can be compiled and run"
                                     : compiles ? "can be compiled, but not run,"
                                                : "cannot be compiled");
        json_decref(object);
    }
    return compiles ? EXIT_OK : EXIT_FAILED;
}
