#include "gen/nvrtc/options.h"

#include <stdio.h>

void fg_compiler_choose_options(const fg_compiler *compiler, const char *arch,
                                fg_compiler_options *o) {
    snprintf(o->arch, sizeof o->arch, "-arch=%s", arch);
    o->count = 0;
    o->list[o->count++] = o->arch;
    o->list[o->count++] = "-std=c++17";
    o->list[o->count++] = "-default-device";
    o->list[o->count++] = "--ptxas-options=-v";
    if (compiler->version >= 12090) {
        // NVRTC's own cache would initialise the driver, and drop ptxas's statistics.
        o->list[o->count++] = "--no-cache";
        o->list[o->count++] = "--minimal";
    }
    o->shaping = o->count;
    if (compiler->version >= 12090) o->list[o->count++] = "--modify-stack-limit=false";
}
