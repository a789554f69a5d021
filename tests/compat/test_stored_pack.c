// Kernels that the first release packed must still run and be right. Between them they have every
// kind of launch. The argument is the pack.
#include <stdlib.h>
#include <string.h>

#include "tests/support/harness.h"

static const char *path;

// Backward fused, saved and by mma.sync; forward with a mask and from pages; decode; append.
static fg_case stored(int i) {
    const int32_t pass = i < 3    ? FG_PASS_BACKWARD
                         : i < 5  ? FG_PASS_FORWARD
                         : i == 5 ? FG_PASS_DECODE
                                  : FG_PASS_APPEND;
    fg_case c = simple_case(pass, i < 5 ? 600 : i == 5 ? 1 : 5, 700);
    c.problem.head_dim = i == 1 ? 136 : 16, c.problem.heads = 4, c.problem.heads_kv = 1;
    c.problem.causal = i < 6 ? FG_CAUSAL_BOTTOM_RIGHT : 0;
    c.problem.family = i == 2 ? "sm80" : NULL;
    c.problem.features = i == 3 ? FG_MASK : 0;
    c.problem.kv_cache = i == 4, c.page_size = i >= 4 ? 16 : 0;
    return c;
}

static void stored_kernels_are_right(void **state) {
    char gpu[256];
    assert_ok(fg_describe(FG_PART_GPU, FG_CURRENT_DEVICE, gpu, sizeof gpu));
    if (!strstr(gpu, "(sm_90,") || on_sm80_family()) skip();
    fg_engine *engine;
    assert_ok(fg_engine_create(&(fg_engine_options){.size = sizeof(fg_engine_options),
                                                    .no_disk_cache = 1,
                                                    .packs_only = 1},
                               &engine));
    assert_ok(fg_engine_add_pack_file(engine, path));

    for (int i = 0; i < 7; i++) {
        const fg_case c = stored(i);
        assert_true(case_passes(engine, &c));
    }
    fg_engine_destroy(engine);
}

int main(int argc, char **argv) {
    require_device();
    if (argc != 2) return EXIT_FAILURE;
    path = argv[1];
    const struct CMUnitTest tests[] = {cmocka_unit_test(stored_kernels_are_right)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
