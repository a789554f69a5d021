#include "runtime/launch/kernel.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static bool copy_text(char *to, size_t room, const char *text) {
    return (size_t)snprintf(to, room, "%s", text) < room;
}

fg_status fg_kernel_from_json(json_t *json, fg_kernel *kernel) {
    *kernel = (fg_kernel){0};
    const char *spec, *arch, *tiling, *key = "";
    json_t *inputs = NULL;
    int serialized = 0, scored = 0;
    json_error_t error = {0};
    errno = 0; // jansson does not tell a lack of memory from damage
    const bool whole =
        json_unpack_ex(json, &error, 0, "{s:s s:s s:s s?b s?o s?s s?i s?i s?i s?b}", "spec", &spec,
                       "arch", &arch, "tiling", &tiling, "scored", &scored, "inputs", &inputs,
                       "key", &key, "compiler_version", &kernel->compiler_version, "registers",
                       &kernel->registers, "spill_bytes", &kernel->spill_bytes, "serialized",
                       &serialized) == 0;
    kernel->serialized = serialized, kernel->scored = scored;
    if (whole && copy_text(kernel->spec, sizeof kernel->spec, spec) &&
        copy_text(kernel->arch, sizeof kernel->arch, arch) &&
        copy_text(kernel->tiling, sizeof kernel->tiling, tiling) &&
        copy_text(kernel->key, sizeof kernel->key, key) &&
        fg_inputs_from_json(inputs, &kernel->inputs)) {
        return FG_OK;
    }
    if (errno == ENOMEM) return FG_OUT_OF_MEMORY();
    return whole ? FG_FAIL(FG_ERROR_CORRUPT, "the descriptor of %.100s is out of range", spec)
                 : FG_FAIL(FG_ERROR_CORRUPT, "a kernel's descriptor is malformed: %s", error.text);
}

json_t *fg_kernel_to_json(const fg_kernel *kernel) {
    return json_pack("{s:o s:s s:s s:s s:b s:s s:i s:i s:i s:b}", "inputs",
                     fg_inputs_to_json(&kernel->inputs), "spec", kernel->spec, "arch", kernel->arch,
                     "tiling", kernel->tiling, "scored", kernel->scored, "key", kernel->key,
                     "compiler_version", kernel->compiler_version, "registers", kernel->registers,
                     "spill_bytes", kernel->spill_bytes, "serialized", kernel->serialized);
}

fg_status fg_kernel_program(fg_kernel *kernel, const char *text, fg_status malformed) {
    const fg_status status = fg_program_parse(text, malformed, &kernel->program);
    if (status != malformed) return status;
    return FG_FAIL(status, "cannot read the launch program of %s: %s", kernel->spec,
                   fg_last_error());
}

fg_kernel_report fg_kernel_describe(const fg_kernel *kernel) {
    fg_kernel_report report = {.size = sizeof report,
                               .registers = kernel->registers,
                               .spill_bytes = kernel->spill_bytes,
                               .serialized = kernel->serialized,
                               .cubin_bytes = kernel->cubin_bytes};
    for (int i = 0; i < kernel->program->launch_count; i++) {
        const int bytes = (int)kernel->program->launches[i].shared_bytes;
        if (bytes > report.shared_bytes) report.shared_bytes = bytes;
    }
    copy_text(report.spec, sizeof report.spec, kernel->spec);
    copy_text(report.arch, sizeof report.arch, kernel->arch);
    copy_text(report.tiling, sizeof report.tiling, kernel->tiling);
    return report;
}

void fg_kernel_release(fg_kernel *kernel) {
    free(kernel->cubin);
    fg_program_destroy(kernel->program);
    kernel->cubin = NULL, kernel->program = NULL;
}
