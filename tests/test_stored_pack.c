// Kernels that the first release packed must still run and be right. Between them they have every
// kind of launch. The argument is the pack.
#include <stdlib.h>
#include <string.h>

#include "tests/support/harness.h"

static const char *path;

static fg_case stored(int32_t pass, int32_t head_dim, int64_t len_q) {
    fg_case c = simple_case(pass, len_q, 700);
    c.problem.head_dim = head_dim, c.problem.heads = 4, c.problem.heads_kv = 1;
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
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

    fg_case cases[] = {stored(FG_PASS_BACKWARD, 16, 600), stored(FG_PASS_BACKWARD, 136, 600),
                       stored(FG_PASS_BACKWARD, 16, 600), stored(FG_PASS_FORWARD, 16, 600),
                       stored(FG_PASS_FORWARD, 16, 600),  stored(FG_PASS_DECODE, 16, 1),
                       stored(FG_PASS_APPEND, 16, 5)};
    cases[2].problem.family = "sm80";
    cases[3].problem.features = FG_MASK;
    cases[4].problem.kv_cache = 1;
    cases[4].page_size = cases[5].page_size = cases[6].page_size = 16;
    cases[6].problem.causal = 0;
    for (size_t i = 0; i < FG_COUNT(cases); i++) assert_true(case_passes(engine, &cases[i]));
    fg_engine_destroy(engine);
}

int main(int argc, char **argv) {
    require_device();
    if (argc != 2) return EXIT_FAILURE;
    path = argv[1];
    const struct CMUnitTest tests[] = {cmocka_unit_test(stored_kernels_are_right)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
