// Launch programs. One is refused, or else any call ends, and either launches nothing or hands the
// driver only what it checked. A memo must give what fresh values do.
#include <xxhash.h>

#include "runtime/launch/launcher.h"
#include "tests/fuzz/fuzz.h"

static const fg_program *program;
static uint64_t trace; // a hash of the launches

static CUresult note_launch(const CUlaunchConfig *config, CUfunction function, void **arguments,
                            void **extra) {
    REQUIRE(config->gridDimX >= 1 && config->gridDimX <= INT32_MAX && config->blockDimX <= 1024);
    trace = XXH3_64bits_withSeed(arguments[0], program->argument_bytes, trace + config->gridDimX);
    return CUDA_SUCCESS;
}

static CUresult note_map(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                         const cuuint64_t *extents, const cuuint64_t *strides,
                         const cuuint32_t *box, const cuuint32_t *steps,
                         CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                         CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    REQUIRE(address && rank >= 1 && rank <= FG_MOST_AXES && !trace);
    *map = (CUtensorMap){{(uintptr_t)address, type, swizzle, XXH3_64bits(box, rank * sizeof *box),
                          XXH3_64bits(extents, rank * sizeof *extents),
                          XXH3_64bits(strides, (rank - 1) * sizeof *strides)}};
    return CUDA_SUCCESS;
}

static CUresult note_address(CUtensorMap *map, void *address) {
    REQUIRE(address && map->opaque[0] && !trace);
    map->opaque[0] = (uintptr_t)address;
    return CUDA_SUCCESS;
}

static uint64_t call(const fg_launcher *launcher, uint64_t seed) {
    static const int64_t SIZES[] = {0, 1, 2, 7, 64, 1000, 1 << 20, INT32_MAX - 1024};
    fg_variables v = {.call.group = 1 + (int)(seed % 9), .top_left = (int)(seed >> 20 & 1)};
    fg_args *a = &v.call.args;
    int64_t *sizes[] = {&a->batch, &a->heads, &a->heads_kv, &a->len_q, &a->len_k, &a->page_size};
    for (size_t i = 0; i < FG_COUNT(sizes); i++) *sizes[i] = SIZES[seed >> 3 * i & 7];
    for (size_t id = 0; id < FG_TENSORS; id++)
        v.call.tensors[id] = (fg_view){(seed >> (24 + id) & 3) << 40, 1 << 20, 4096, 256};
    uint64_t map_bytes = 0;
    fg_size_tile_map(launcher, &v, &map_bytes);
    fg_size_workspace(launcher, &v, &a->workspace_bytes);
    a->workspace = seed >> 21 & 3 ? (void *)0x7f0010 : NULL;
    trace = 0;
    const fg_status status = fg_launch_all(launcher, &v, NULL);
    REQUIRE(status == FG_OK || !trace);
    return trace + map_bytes + a->workspace_bytes + (uint64_t)status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fg_program *parsed;
    const fg_status status = fg_program_parse(fuzz_text(data, size), FG_ERROR_INVALID, &parsed);
    REQUIRE(status == FG_OK || status == FG_ERROR_INVALID);
    if (status != FG_OK) return 0;

    static const CUkernel functions[FG_MOST_LAUNCHES];
    const fg_driver driver = {.cuLaunchKernelEx = note_launch,
                              .cuTensorMapEncodeTiled = note_map,
                              .cuTensorMapReplaceAddress = note_address};
    const fg_device device = {.processors = 132, .l2_bytes = 50 << 20};
    const fg_launcher launcher = {program = parsed, functions, &driver, &device,
                                  fg_memo_create(parsed)};
    for (uint64_t i = 0; i < 4; i++) {
        // Every other call differs from the last in one address and at most one size.
        const uint64_t hash = XXH3_64bits_withSeed(data, size, i / 2);
        const uint64_t seed = hash ^ i << 30 ^ i % 2 << (hash >> 56) % 24,
                       remembered = call(&launcher, seed);
        launcher.memo->busy = true;
        REQUIRE(call(&launcher, seed) == remembered);
        launcher.memo->busy = false;
    }
    free(launcher.memo);
    fg_program_destroy(parsed);
    return 0;
}
