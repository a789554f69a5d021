// What libflashgen-rt has in place of gen/ and autotune/, so that both libraries have one API.
#include "runtime/engine/engine.h"

// The packs' message, which names the kernel, stands.
fg_status fg_provide(fg_engine *engine, const fg_request *request, fg_module **module,
                     bool *compiled) {
    return FG_ERROR_NO_KERNEL;
}

fg_status fg_can_provide(const fg_request *request, int *version) { return FG_ERROR_NO_KERNEL; }
void fg_prepare_provider(void) {}

#define ABSENT(function, ...)                                                                      \
    fg_status function(__VA_ARGS__) {                                                              \
        return FG_FAIL(FG_ERROR_UNSUPPORTED, #function " needs libflashgen, not libflashgen-rt");  \
    }

ABSENT(fg_emit, fg_engine *engine, const fg_problem *problem, int32_t format, char **text)
ABSENT(fg_compile, fg_engine *engine, const fg_problem *problem, fg_kernel_report *report)
ABSENT(fg_cache_list, fg_engine *engine, fg_cache_visitor *visit, void *user)
ABSENT(fg_cache_clear, fg_engine *engine, uint64_t *removed)
ABSENT(fg_describe, int32_t part, int32_t device, char *text, uint64_t capacity)
ABSENT(fg_check, fg_engine *engine, const fg_problem *problem, int32_t device,
       const fg_trial_options *options, fg_check_report *report)
ABSENT(fg_bench, fg_engine *engine, const fg_problem *problem, int32_t device,
       const fg_trial_options *options, fg_bench_report *report)
ABSENT(fg_manifest_create, fg_manifest **manifest)
ABSENT(fg_manifest_add, fg_manifest *manifest, const fg_problem *problem)
ABSENT(fg_manifest_read, fg_manifest *manifest, const char *text, uint64_t size, const char *name)
ABSENT(fg_pack_build, fg_engine *engine, const fg_manifest *manifest, const char *gpu, void **bytes,
       uint64_t *size)
ABSENT(fg_tune, fg_engine *engine, const fg_manifest *manifest, int32_t device,
       const fg_tune_options *options)
ABSENT(fg_records_export, fg_engine *engine, char **text)
ABSENT(fg_records_list, fg_engine *engine, fg_record_visitor *visit, void *user)
ABSENT(fg_records_import, fg_engine *engine, const char *text, uint64_t size, const char *name)
ABSENT(fg_records_pin, fg_engine *engine, const fg_problem *problem, int32_t device, int32_t pinned)

void fg_manifest_destroy(fg_manifest *manifest) {} // there can be none
const fg_problem *fg_manifest_problem(const fg_manifest *manifest, uint64_t index) { return NULL; }
