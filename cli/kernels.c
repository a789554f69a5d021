// flashgen emit and flashgen compile.
#include <stdio.h>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/problems.h"

int run_emit(options *o) {
    char *text;
    const fg_status status = fg_emit(NULL, &o->problem, o->format, &text);
    if (status != FG_OK) return outcome_of(status);
    fputs(text, stdout);
    fg_free(text);
    return EXIT_OK;
}

static int compile(options *o) {
    fg_kernel_report k = {.size = sizeof k};
    const fg_status status = fg_compile(NULL, &o->problem, &k);
    if (status != FG_OK) return outcome_of(status);
    if (o->json) {
        json_t *object = kernel_json(&k);
        json_object_set_new(object, "cached", json_boolean(k.cached));
        json_object_set_new(object, "seconds", json_real(k.seconds));
        print_json(object);
        return EXIT_OK;
    }
    printf("%s for %s: %s in %.3f s\n  tiling %s\n  %d registers at launch, %d bytes spilled, %d "
           "bytes of shared memory%s\n",
           k.spec, k.arch, k.cached ? "found in the cache" : "compiled", k.seconds, k.tiling,
           k.registers, k.spill_bytes, k.shared_bytes,
           k.serialized ? "\n  warning: the compiler serialised its tensor-core instructions" : "");
    return EXIT_OK;
}

int run_compile(options *o) { return for_each_problem(o, compile); }
