// Document masks with seeded random edges, which reach each shortcut for masks with a tile map.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "autotune/reference/numbers.h"
#include "tests/support/harness.h"

static const char SAME_DOCUMENT[] =
    "local id = tensor('id', 'int32', 2)\n"
    "function mask(b, h, q, k) return id[b][q + offset] == id[b][k] end";

static fg_trial start(fg_case c) {
    fg_trial trial;
    c.problem.variant = SAME_DOCUMENT;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
    return trial;
}

// Some documents are tiny, some end where a cell does, and some come back later.
static void draw_documents(fg_trial *trial, uint64_t seed) {
    const fg_host_input *ids = fg_trial_input(trial, "id");
    int64_t id = 0, end = 0;
    for (int64_t i = 0; i < (int64_t)fg_element_count(ids); i++) {
        if (i >= end) {
            const int64_t kind = fg_random_below(&seed, 4);
            end = i + 1 + fg_random_below(&seed, kind ? 400 : 20);
            if (kind == 1) end = (end + 63) / 64 * 64;
            id = (id + 1 + fg_random_below(&seed, 4)) % 5;
        }
        ids->values[i].whole = id;
    }
}

static void random_documents_match_the_reference(void **state) {
    static const struct {
        int32_t d, dtype, causal;
        const char *tiling;
    } kernels[] = {{128, FG_DTYPE_BF16, FG_CAUSAL_NONE, "m=128"},
                   {64, FG_DTYPE_F16, FG_CAUSAL_BOTTOM_RIGHT, "m=64"},
                   {64, FG_DTYPE_F16, FG_CAUSAL_NONE, "128x80"}};
    for (uint64_t seed = 0; seed < (on_emulator() ? 18 : 45); seed++) {
        uint64_t generator = seed;
        const int64_t keys = 500 + fg_random_below(&generator, 600);
        fg_case c = simple_case(FG_PASS_FORWARD, keys - (seed % 4 ? 0 : 200), keys);
        const size_t k = seed % FG_COUNT(kernels);
        c.problem.head_dim = kernels[k].d, c.problem.dtype = kernels[k].dtype;
        c.problem.causal = kernels[k].causal, c.problem.tiling = kernels[k].tiling;
        c.seed = seed, c.scale = seed % 5 ? 0 : 1; // which moves the maxima often
        fg_trial trial = start(c);
        draw_documents(&trial, generator);
        if (!trial_passes(&trial)) fail_msg("with seed %d", (int)seed);
        fg_trial_destroy(&trial);
    }
}

// Queries 256 to 383 share a tile, so those of the second document meet every key of the first.
static void a_hidden_key_may_be_anything(void **state) {
    enum { N = 700, EDGE = 300, D = 64 };
    fg_case c = simple_case(FG_PASS_FORWARD, N, N);
    c.problem.tiling = "m=128";
    fg_trial trial = start(c);
    for (int i = 0; i < N; i++) fg_trial_input(&trial, "id")->values[i].whole = i >= EDGE;
    assert_true(trial_passes(&trial));
    static float sound[(N - EDGE) * D];
    const float *second = trial.tensors[FG_O].values + (size_t)EDGE * D;
    memcpy(sound, second, sizeof sound);
    const float values[] = {NAN, INFINITY, -INFINITY, 60000};
    for (size_t i = 0; i < FG_COUNT(values); i++) {
        for (size_t key = 20; key < EDGE; key += 128)
            trial.tensors[FG_K].values[key * D] = values[i];
        assert_ok(fg_trial_run(&trial));
        assert_memory_equal(second, sound, sizeof sound);
    }
    fg_trial_destroy(&trial);
}

int main(void) {
    require_device();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_documents_match_the_reference),
        cmocka_unit_test(a_hidden_key_may_be_anything),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
