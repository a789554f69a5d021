// FP8 products on random problems. On the emulator, the slow path fails.
#include <stdio.h>

#include "autotune/reference/numbers.h"
#include "tests/support/harness.h"

enum { MOST_SEQUENCES = 3 };
enum kind { SCALED, QUANTIZED, CACHED, KINDS };

typedef struct drawn {
    fg_case c;
    int32_t offsets_q[MOST_SEQUENCES + 1], offsets_k[MOST_SEQUENCES + 1], used[MOST_SEQUENCES];
} drawn;

#define PICK(state, ...)                                                                           \
    (((const int32_t[]){__VA_ARGS__})[fg_random_below(                                             \
        state, (int64_t)(sizeof((const int32_t[]){__VA_ARGS__}) / sizeof(int32_t)))])

static void draw_lengths(drawn *d, bool packed, uint64_t *random) {
    fg_problem *p = &d->c.problem;
    const int64_t scale = on_emulator() ? 1 : 4;
    p->batch = PICK(random, 1, 2, MOST_SEQUENCES);
    p->len_q = scale * PICK(random, 1, 17, 64, 70, 200);
    p->len_k = scale * PICK(random, 5, 128, 150, 300, 530);
    for (int i = 0; i < p->batch; i++) {
        const int32_t queries = (int32_t)fg_random_below(random, p->len_q + 1);
        d->used[i] = (int32_t)fg_random_below(random, p->len_k + 1);
        d->offsets_q[i + 1] = d->offsets_q[i] + queries + (i == 0);
        d->offsets_k[i + 1] = d->offsets_k[i] + d->used[i];
    }
    const int64_t capacity = p->len_k;
    if (packed) {
        pack_case(&d->c, p->batch, d->offsets_q, d->offsets_k);
        p->len_q = d->offsets_q[p->batch] + 3, p->len_k = d->offsets_k[p->batch] + 3; // padded
    }
    if (!p->kv_cache) return;
    d->c.page_size = PICK(random, 0, 1, 16, 24, 64, 256);
    const int64_t page = d->c.page_size ? d->c.page_size : 1;
    p->len_k = (capacity + page - 1) / page * page;
    d->c.offsets_k = NULL, d->c.used_k = d->used;
}

// Problem i depends only on i.
static void draw(long i, drawn *d) {
    uint64_t random = (uint64_t)i + 1;
    const enum kind kind = (enum kind)(i % KINDS);
    *d = (drawn){.c = simple_case(FG_PASS_FORWARD, 1, 1)};
    fg_problem *p = &d->c.problem;
    d->c.seed = (uint64_t)i;
    p->dtype = PICK(&random, FG_DTYPE_BF16, FG_DTYPE_F16);
    p->quantize = kind == QUANTIZED, p->q_dtype = p->quantize ? 0 : FG_DTYPE_E4M3;
    p->kv_cache = kind == CACHED;
    if (p->kv_cache && PICK(&random, 0, 0, 1)) p->pass = FG_PASS_DECODE;
    if (kind == SCALED) p->scale_block = PICK(&random, 0, 0, 64, 128, 256);
    p->head_dim =
        PICK(&random, 16, 64, 80, 96, 128, 128, 192, 256) - 8 * (p->quantize && i % 4 == 0);
    p->head_dim_v = PICK(&random, 0, 0, 0, 48, 128, 144);
    p->heads_kv = PICK(&random, 1, 2), p->heads = p->heads_kv * PICK(&random, 1, 2, 3);
    p->causal =
        PICK(&random, 0, FG_CAUSAL_BOTTOM_RIGHT, FG_CAUSAL_BOTTOM_RIGHT, FG_CAUSAL_TOP_LEFT);
    p->features = (uint32_t)PICK(&random, 0, 0, 0, FG_WINDOW | FG_SINKS, FG_SOFTCAP | FG_CHUNK,
                                 FG_MASK | FG_ALIBI, FG_BIAS | FG_SINKS, FG_BIAS | FG_BIAS_MASK);
    d->c.has_scale = PICK(&random, 0, 0, 1), d->c.scale = PICK(&random, -5, 0, 3, 20) / 100.0;
    for (int id = FG_Q; id <= FG_O; id++)
        d->c.arrangements[id] = (fg_arrangement)fg_random_below(&random, FG_ARRANGEMENTS);
    draw_lengths(d, PICK(&random, 0, 1), &random);

    const char *tilings[] = {NULL,
                             NULL,
                             "pack=1",
                             "m=64,staged=0,linear=0",
                             "piece=64,pingpong=2,linear=4",
                             "m=192,n=128,piece=64",
                             "128x256,stages=2",
                             "128x192,stages=2"};
    const bool roomy =
        kind != CACHED && p->scale_block % 192 == 0 && p->head_dim <= 128 && p->head_dim_v <= 128;
    p->tiling = tilings[fg_random_below(&random, (int64_t)FG_COUNT(tilings) - (roomy ? 0 : 3))];
}

static void random_problems_are_right(void **state) {
    const long first = setting_or("SWEEP_FIRST", 0);
    const long count = setting_or("SWEEP_COUNT", on_emulator() ? small_or(6, 60) : 90);
    int failures = 0;
    for (long i = first; i < first + count; i++) {
        drawn d;
        draw(i, &d);
        if (case_passes(NULL, &d.c)) continue;
        print_error("that was problem %ld\n", i);
        failures++;
    }
    assert_int_equal(failures, 0);
}

static void assert_named(fg_problem problem, const char *words) {
    char *source = NULL;
    assert_refused(fg_emit(NULL, &problem, FG_EMIT_CUDA, &source), FG_ERROR_UNSUPPORTED, words);
}

static void what_is_not_served_is_named(void **state) {
    fg_problem plain = simple_case(FG_PASS_FORWARD, 1, 1).problem, p;
    plain.q_dtype = FG_DTYPE_E4M3;
    p = plain, p.pass = FG_PASS_BACKWARD, assert_named(p, "FP8 products have no backward");
    p = plain, p.family = "sm80", assert_named(p, "FP8 products need Hopper");
    p = plain, p.head_dim = 512, assert_named(p, "head dims over 256");
    p.tiling = "no_such_knob=1", assert_named(p, "head dims over 256");
    p = plain, p.features = FG_DROPOUT, assert_named(p, "do not work with dropout");
    p = plain, p.batch_invariant = 1, assert_named(p, "do not work with batch_invariant");
}

int main(void) {
    require_device();
    if (!is_hopper()) return 77; // skipped
    const struct CMUnitTest tests[] = {cmocka_unit_test(random_problems_are_right),
                                       cmocka_unit_test(what_is_not_served_is_named)};
    return run_without_slow_paths(tests, FG_COUNT(tests));
}
