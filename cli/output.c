#include "cli/output.h"

int outcome_of(fg_status status) {
    if (status == FG_OK) return EXIT_OK;
    fprintf(stderr, "flashgen: %s\n", fg_last_error());
    return status == FG_ERROR_INVALID ? EXIT_USAGE : EXIT_FAILED;
}

void print_json(json_t *object) {
    json_dumpf(object, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(object);
}

json_t *kernel_json(const fg_kernel_report *k) {
    return json_pack("{s:s s:s s:s s:i s:i s:b s:i s:I}", "spec", k->spec, "arch", k->arch,
                     "tiling", k->tiling, "registers", k->registers, "spill_bytes", k->spill_bytes,
                     "serialized", k->serialized, "shared_bytes", k->shared_bytes, "cubin_bytes",
                     (json_int_t)k->cubin_bytes);
}
