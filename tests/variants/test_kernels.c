// Features and variants in whole kernels, against the reference and against known results.
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/os/file.h"
#include "tests/support/harness.h"

static const char *examples;

// Ragged, with an empty sequence, one without keys, and rows that lie in none.
static const int32_t OFFSETS_Q[] = {3, 140, 140, 150, 151, 420},
                     OFFSETS_K[] = {0, 300, 320, 320, 390, 590};

static fg_case grouped_case(uint32_t features, int32_t causal) {
    fg_case c = simple_case(FG_PASS_BACKWARD, small_or(140, 210), small_or(270, 340));
    c.problem.batch = 2, c.problem.heads_kv = small_or(1, 2);
    c.problem.heads = 2 * c.problem.heads_kv;
    c.problem.features = features, c.problem.causal = causal;
    c.with_d_lse = true;
    return c;
}

static fg_case packed_case(uint32_t features, int32_t causal) {
    fg_case c = grouped_case(features, causal);
    pack_case(&c, FG_COUNT(OFFSETS_Q) - 1, OFFSETS_Q, OFFSETS_K);
    c.problem.heads = 4, c.problem.heads_kv = 2;
    c.problem.len_q = 425, c.problem.len_k = 600, c.problem.dtype = FG_DTYPE_BF16;
    return c;
}

static fg_trial start(const fg_case *c) {
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, c, &trial));
    return trial;
}

// One kernel, with more queries than keys too.
static void assert_passes(fg_case c) {
    assert_true(case_passes(NULL, &c));
    if (c.offsets_q) return;
    c.problem.len_q = 260, c.problem.len_k = 150, c.problem.batch = 1, c.seed++;
    assert_true(case_passes(NULL, &c));
}

static void assert_ramp(fg_trial *trial, const float *means) {
    fill_ramp(trial);
    assert_true(trial_passes(trial));
    for (int i = 0; i < trial->setup.problem.len_q; i++)
        assert_rows(trial, FG_O, i, i + 1, means[i]);
}

static void softcap_comes_before_the_mask(void **state) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 4, 4);
    c.problem.features = FG_SOFTCAP, c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT,
    c.inputs.softcap = 1;
    fg_trial trial = start(&c);
    assert_ramp(&trial, (float[]){0, 0.5F, 1, 1.5F});
    fg_trial_destroy(&trial);
    c = grouped_case(FG_SOFTCAP, FG_CAUSAL_BOTTOM_RIGHT);
    assert_passes(c);
    c.inputs.softcap = 50;
    assert_passes(c);
}

static void window_bounds_are_included(void **state) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 5, 5);
    c.problem.features = FG_WINDOW, c.inputs.window_left = 2;
    fg_trial trial = start(&c);
    fg_trial_input(&trial, ".window_right")->scalar = 0;
    assert_ramp(&trial, (float[]){0, 0.5F, 1, 2, 3});
    fg_trial_destroy(&trial);
    c = grouped_case(FG_WINDOW, FG_CAUSAL_NONE);
    assert_passes(c);
    c.inputs.window_left = -1;
    assert_passes(c);
}

static void rows_without_a_key_are_zero(void **state) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 8, 8);
    c.problem.features = FG_MASK;
    fg_trial trial = start(&c);
    for (int i = 0; i < 64; i++)
        fg_trial_input(&trial, ".mask")->values[i].whole = i < 32 && i % 8 < 4;
    assert_true(trial_passes(&trial));
    const fg_tensor_id zeros[] = {FG_O, FG_DQ, FG_DK, FG_DV};
    for (size_t i = 0; i < FG_COUNT(zeros); i++) assert_rows(&trial, zeros[i], 4, 8, 0);
    assert_rows(&trial, FG_LSE, 4, 8, -INFINITY);
    fg_trial_destroy(&trial);
}

static void the_lowest_bias_gives_no_nan(void **state) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 3, 3);
    c.problem.features = FG_BIAS | FG_BIAS_GRADIENT, c.problem.bias_dtype = FG_DTYPE_F32;
    fg_trial trial = start(&c);
    fg_value *bias = fg_trial_input(&trial, ".bias")->values;
    for (int i = 0; i < 9; i++) bias[i].real = i < 3 ? -FLT_MAX : 0;
    fill_ramp(&trial);
    assert_ok(fg_trial_run(&trial));
    assert_rows(&trial, FG_O, 0, 3, 1);
    for (fg_tensor_id id = 0; id < FG_TENSORS; id++) {
        for (size_t i = 0; fg_trial_writes(&trial, id) && i < fg_trial_count(&trial.tensors[id]);
             i++)
            assert_true(isfinite(trial.tensors[id].values[i]));
    }
    for (int i = 0; i < 4; i++) bias[i].real = -INFINITY;
    assert_true(trial_passes(&trial));
    assert_rows(&trial, FG_O, 0, 1, 0);
    assert_rows(&trial, FG_O, 1, 2, 1.5F);
    fg_trial_destroy(&trial);
}

// The seed says which axes are broadcast.
static void biases_and_masks_broadcast(void **state) {
    const uint64_t seeds[] = {0, 1, 2, 6, 8, 15};
    for (size_t i = 0; i < 2 * FG_COUNT(seeds); i++) {
        fg_case c = grouped_case(i % 2 ? FG_MASK : FG_BIAS | FG_BIAS_GRADIENT, FG_CAUSAL_NONE);
        c.seed = seeds[i / 2], c.problem.bias_dtype = FG_DTYPE_F32;
        assert_true(case_passes(NULL, &c));
    }
}

// Adding the same to every score changes nothing, whatever O's rounding has done to delta.
static void a_bias_that_all_keys_share_has_no_gradient(void **state) {
    fg_case c = grouped_case(FG_BIAS | FG_BIAS_GRADIENT, FG_CAUSAL_NONE);
    c.seed = 8, c.problem.bias_dtype = FG_DTYPE_F32, c.with_d_lse = false;
    fg_trial trial = start(&c);
    assert_true(trial_passes(&trial));
    for (size_t i = 0; i < fg_element_count(trial.inputs->host); i++)
        assert_true(fabsf(trial.inputs->gradients[0][i]) < 2e-5F);
    fg_trial_destroy(&trial);
}

static void the_other_features_pass_alone(void **state) {
    assert_passes(grouped_case(FG_ALIBI, FG_CAUSAL_NONE));
    assert_passes(grouped_case(FG_CHUNK, FG_CAUSAL_TOP_LEFT));
    assert_passes(grouped_case(FG_TREE, FG_CAUSAL_BOTTOM_RIGHT));
}

static void features_combine_in_packed_batches(void **state) {
    const uint32_t all = FG_SOFTCAP | FG_ALIBI | FG_BIAS | FG_BIAS_GRADIENT | FG_WINDOW | FG_CHUNK |
                         FG_MASK | FG_SINKS | FG_DROPOUT;
    fg_case c = packed_case(all, FG_CAUSAL_BOTTOM_RIGHT);
    c.inputs.chunk = 170, c.problem.head_dim = 128;
    c.problem.variant =
        "function score(s, b, h, q, k) return s * (1 + (first_q + first_k) % 3 / 8) end";
    assert_passes(c);
    c = packed_case(FG_SOFTCAP | FG_MASK | FG_SINKS | FG_DROPOUT, FG_CAUSAL_NONE);
    c.problem.deterministic = 1, c.problem.head_dim = 72, c.problem.head_dim_v = 40;
    assert_passes(c);
}

// Long requests go to the forward kernel and its tile map, and short ones to decode.
static void features_combine_in_paged_caches(void **state) {
    static const int32_t used[] = {333, 20, 0, 340, 275};
    const uint32_t all =
        FG_SOFTCAP | FG_ALIBI | FG_BIAS | FG_WINDOW | FG_CHUNK | FG_MASK | FG_SINKS;
    fg_case c = packed_case(all, FG_CAUSAL_BOTTOM_RIGHT);
    c.problem.pass = FG_PASS_FORWARD, c.problem.kv_cache = 1, c.problem.len_k = 340;
    c.offsets_k = NULL, c.used_k = used, c.page_size = 16, c.with_d_lse = false,
    c.inputs.chunk = 170;
    c.problem.variant = "local id, t = tensor('id', 'int64', 2), tensor('t', 'float16', 2)\n"
                        "function score(s, b, h, q, k) return s + t[h][abs(q + offset - k)] end\n"
                        "function mask(b, h, q, k) return id[b][q + offset] >= id[b][k] end";
    assert_passes(c);
}

static void wide_heads_take_features_too(void **state) {
    fg_case c = grouped_case(FG_SOFTCAP | FG_WINDOW | FG_BIAS | FG_BIAS_GRADIENT | FG_DROPOUT,
                             FG_CAUSAL_BOTTOM_RIGHT);
    c.problem.head_dim = 256, c.problem.batch = 1, c.problem.heads = 2, c.problem.heads_kv = 1;
    assert_true(case_passes(NULL, &c));
}

static void sinks_take_weight_and_have_a_steady_gradient(void **state) {
    fg_case c = grouped_case(FG_SINKS, FG_CAUSAL_BOTTOM_RIGHT);
    c.problem.heads = 4, c.problem.heads_kv = 2;
    assert_passes(c);
    fg_trial trial = start(&c);
    float first[4];
    assert_ok(fg_trial_run(&trial));
    memcpy(first, trial.inputs->gradients[0], sizeof first);
    assert_ok(fg_trial_rerun(&trial));
    assert_memory_equal(first, trial.inputs->gradients[0], sizeof first);
    fg_trial_destroy(&trial);

    // With Q = 0, a sink of 0 is one more key, whose value is 0.
    c = simple_case(FG_PASS_BACKWARD, 4, 3);
    c.problem.features = FG_SINKS, c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    trial = start(&c);
    fg_trial_input(&trial, ".sinks")->values[0].real = 0;
    fill_ramp(&trial);
    assert_true(trial_passes(&trial));
    assert_rows(&trial, FG_LSE, 0, 1, 0);
    assert_rows(&trial, FG_O, 3, 4, 0.75F);
    fg_trial_destroy(&trial);
}

// With Q = 0 and V = I, O shows each weight.
static void dropout_has_its_rate_whatever_the_tiling(void **state) {
    assert_passes(grouped_case(FG_DROPOUT, FG_CAUSAL_NONE));
    fg_case c = simple_case(FG_PASS_FORWARD, 1000, 64);
    c.problem.features = FG_DROPOUT, c.inputs.dropout = 0.5;
    fg_trial trial = start(&c);
    fill(&trial, FG_Q, 0);
    for (int i = 0; i < 64 * 64; i++) trial.tensors[FG_V].values[i] = i % 65 ? 0 : 1;
    assert_true(trial_passes(&trial));
    const float *o = trial.tensors[FG_O].values;
    int kept = 0, as_left = 0, as_above = 0;
    for (int i = 64; i < 64000; i++)
        kept += o[i] == 1 / 32.0F, as_left += o[i] == o[i - 1], as_above += o[i] == o[i - 64];
    const int half = (64000 - 64) / 2, four_sigma = 506;
    assert_in_range(kept, half - four_sigma, half + four_sigma);
    assert_in_range(as_left, half - four_sigma, half + four_sigma);
    assert_in_range(as_above, half - four_sigma, half + four_sigma);

    const uint64_t hash = hash_outputs(&trial);
    assert_ok(fg_trial_retile(NULL, FG_CURRENT_DEVICE, "64x32", &trial));
    assert_ok(fg_trial_rerun(&trial));
    assert_int_equal(hash_outputs(&trial), hash);
    trial.args.dropout_seed++;
    assert_ok(fg_trial_rerun(&trial));
    assert_int_not_equal(hash_outputs(&trial), hash);
    fg_trial_destroy(&trial);
}

static char *read_example(const char *name) {
    char path[PATH_MAX];
    size_t size;
    snprintf(path, sizeof path, "%s/%s.lua", examples, name);
    char *text = fg_file_read(path, FG_LARGEST_VARIANT, &size);
    assert_non_null(text);
    return text;
}

static void the_examples_pass(void **state) {
    const char *const names[] = {"prefix_lm", "documents", "relative_bias", "neighbourhood"};
    for (size_t i = 0; i < FG_COUNT(names); i++) {
        fg_case c = grouped_case(0, FG_CAUSAL_NONE);
        char *text = read_example(names[i]);
        c.problem.variant = text;
        if (strcmp(names[i], "documents") == 0) // in which every query needs a place among the keys
            assert_true(case_passes(NULL, &c));
        else
            assert_passes(c);
        free(text);
    }
}

// The logarithm is NaN where the mask hides, and for queries and keys that do not exist.
static void hidden_scores_may_be_anything(void **state) {
    fg_case c = grouped_case(0, FG_CAUSAL_NONE);
    c.problem.variant = "local gain = tensor('gain', 'float32', 1, { gradient = true })\n"
                        "function score(s, b, h, q, k) local d = q + offset - k + 1\n"
                        "  return (s + gain[h]) * log(min(d, len_q - q, len_k - k)) / 4 end\n"
                        "function mask(b, h, q, k) return q + offset >= k end";
    assert_passes(c);
    c.problem.deterministic = 1;
    assert_passes(c);
}

// The slopes are infinite or NaN where the first is -inf, and where the second is flat.
static void a_flat_or_hidden_score_has_no_gradient(void **state) {
    fg_case c = grouped_case(0, FG_CAUSAL_BOTTOM_RIGHT);
    c.problem.variant =
        "local gain, which = tensor('gain', 'float32', 1, { gradient = true }), int('which')\n"
        "function score(s, b, h, q, k) local x = max(s + gain[h] / 4, 0)\n"
        "  return where(which == 0, log(x ^ 2), where(which == 1, s + log(k % 2 * exp(s + "
        "gain[h])),\n"
        "    sqrt(x ^ 4))) end";
    fg_trial trial = start(&c);
    for (int which = 0; which < 3; which++) {
        fg_trial_input(&trial, "which")->scalar = which;
        assert_true(trial_passes(&trial));
    }
    fg_trial_destroy(&trial);
}

// With a single key, the gradients of scores are exactly zero.
static void a_learned_slope_is_as_accurate_as_unfused(void **state) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 100, 100);
    c.problem.variant =
        "local slope = tensor('slope', 'float32', 1, { gradient = true })\n"
        "function score(s, b, h, q, k) return s - slope[h] * log(1 + abs(q - k)) end";
    for (; c.seed < 20; c.seed++) {
        c.problem.len_k = c.seed % 10 ? 100 : 1;
        assert_true(case_passes(NULL, &c));
    }
    c.problem.features = FG_SINKS, c.problem.heads = 8, c.with_d_lse = true;
    assert_true(case_passes(NULL, &c));
}

// More words than a column can pass on, of every type, and one that differs between heads.
static void masks_share_their_work_on_columns(void **state) {
    fg_case c = grouped_case(0, FG_CAUSAL_NONE);
    c.problem.variant =
        "local x, id, n = tensor('x', 'bfloat16', 2), tensor('id', 'int64', 1), int('n', 23)\n"
        "function mask(b, h, q, k) return x[b][q] < x[b][k] + 1 and (id[q] ~= id[k] or k // n < "
        "3)\n"
        "  and (q % n ~= k % n or x[h][k] > x[h][q]) end";
    assert_passes(c);
}

// A long mask's tile map is built by a rolled loop. Only a few scores of a cell differ from the
// rest.
static void a_long_mask_is_mapped_too(void **state) {
    fg_case c = simple_case(FG_PASS_FORWARD, 200, 330);
    c.problem.variant =
        "local on = tensor('on', 'int32', 1)\n"
        "function mask(b, h, q, k) local odd = false\n"
        "  for i = 1, 20 do odd = odd or q == i * 37 % 200 and k == i * 91 % 330 end\n"
        "  return on[k] >= 0 and odd ~= (q < 128) end";
    fg_trial trial = start(&c);
    fill_ramp(&trial);
    assert_true(trial_passes(&trial));
    assert_rows(&trial, FG_O, 185, 186, 125);
    fg_trial_destroy(&trial);
}

// These are called, not inlined, from within the main loops, and bounds see a part of the mask.
static void long_functions_pass_in_every_pass(void **state) {
    fg_case c = grouped_case(0, FG_CAUSAL_NONE);
    c.problem.batch = 1, c.problem.head_dim = 128;
    c.problem.variant =
        "local t, id = tensor('t', 'float32', 2, { gradient = true }), tensor('id', 'int32', 1)\n"
        "function score(s, b, h, q, k) local x = s\n"
        "  for i = 1, 12 do x = x + t[h][(q + i * k) % 7] * sin(s + i) / 16 end return x end\n"
        "function mask(b, h, q, k) local x = q * 4000000000 + k\n"
        "  for i = 1, 9 do x = x * 31 % (id[k + i] + 1000) end\n"
        "  return abs(q + offset - k) < 150 and x % 4 > 0 end";
    assert_true(case_passes(NULL, &c));
    c.problem.pass = FG_PASS_DECODE, c.problem.len_q = 2, c.with_d_lse = false;
    assert_true(case_passes(NULL, &c));
}

// Where the exponential of a score overflows, these functions and their slopes stay finite.
static void saturating_functions_take_large_scores(void **state) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 100, 100);
    c.scale = 8;
    c.problem.variant = "function score(s) return logsigmoid(s) + sigmoid(s) + erf(s) end";
    assert_true(case_passes(NULL, &c));
}

// A map that hides everything shows that the caller's is the one that is read.
static void one_tile_map_serves_both_passes(void **state) {
    fg_case c = grouped_case(FG_MASK, FG_CAUSAL_NONE);
    c.problem.len_q = 210, c.problem.len_k = 340;
    fg_trial trial = start(&c);
    uint64_t bytes;
    CUdeviceptr map;
    assert_ok(fg_tile_map_size(trial.plans[0], &trial.args, &bytes));
    assert_int_equal(bytes, 2 * c.problem.heads * 4 * 6);
    assert_ok(FG_CU(trial.driver, cuMemAlloc, &map, bytes));
    void *address = (void *)(uintptr_t)map;
    assert_refused(fg_tile_map_build(trial.plans[0], &trial.args, address, bytes - 1, trial.stream),
                   FG_ERROR_INVALID, "too small");
    assert_ok(fg_trial_upload(&trial));
    assert_ok(fg_tile_map_build(trial.plans[0], &trial.args, address, bytes, trial.stream));
    trial.args.tile_map = address;
    assert_true(trial_passes(&trial));
    assert_ok(FG_CU(trial.driver, cuMemsetD32Async, map, 0x02020202, bytes / 4, trial.stream));
    assert_ok(fg_trial_rerun(&trial));
    assert_rows(&trial, FG_O, 0, 420, 0);
    assert_rows(&trial, FG_DV, 0, 680, 0);
    assert_ok(FG_CU(trial.driver, cuMemFree, map));
    fg_trial_destroy(&trial);
}

// Cells that a document's edge crosses, by queries or by keys, and cells that the causal mask cuts.
static void a_tile_map_is_exact_for_documents(void **state) {
    enum { SHOWS = 1, HIDES = 2, BOTH = 3, CELLS = 5 };
    static const uint8_t expected[CELLS][CELLS] = {{BOTH, HIDES, HIDES, HIDES, HIDES},
                                                   {BOTH, BOTH, HIDES, HIDES, HIDES},
                                                   {HIDES, BOTH, BOTH, HIDES, HIDES},
                                                   {HIDES, BOTH, SHOWS, BOTH, HIDES},
                                                   {HIDES, HIDES, HIDES, HIDES, BOTH}};
    fg_case c = simple_case(FG_PASS_FORWARD, 300, 300);
    char *text = read_example("documents");
    c.problem.variant = text, c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    fg_trial trial = start(&c);
    for (int i = 0; i < 300; i++)
        fg_trial_input(&trial, "document")->values[i].whole = (i >= 127) + (i >= 256);
    assert_true(trial_passes(&trial));
    uint8_t map[CELLS][CELLS];
    assert_ok(
        fg_tile_map_build(trial.plans[0], &trial.args, trial.args.o, sizeof map, trial.stream));
    assert_ok(FG_CU(trial.driver, cuStreamSynchronize, trial.stream));
    assert_ok(FG_CU(trial.driver, cuMemcpyDtoH, map, trial.tensors[FG_O].buffer, sizeof map));
    assert_memory_equal(map, expected, sizeof map);
    fg_trial_destroy(&trial);
    free(text);
}

static void assert_bad(const fg_trial *trial, const fg_args *args, const char *words) {
    assert_refused(fg_execute(trial->plans[0], args, trial->stream), FG_ERROR_INVALID, words);
}

static void bad_bindings_are_named(void **state) {
    fg_case c = grouped_case(0, FG_CAUSAL_NONE);
    char *neighbourhood = read_example("neighbourhood"), *prefix = read_example("prefix_lm");
    c.problem.variant = neighbourhood;
    fg_trial trial = start(&c);
    fg_binding b[2] = {{.size = sizeof *b, .name = "width"}, {.size = sizeof *b, .name = "width"}};
    fg_args args = trial.args;
    args.bindings = b, args.binding_count = 1;
    assert_bad(&trial, &args, "width is 0; allowed: 1 to 65536");
    b->value = 1.5;
    assert_bad(&trial, &args, "a whole number");
    args.binding_count = 2;
    assert_bad(&trial, &args, "bound twice");
    b->name = "height";
    assert_bad(&trial, &args, "declares no 'height'");
    args.binding_count = 0, args.softcap = 3;
    assert_bad(&trial, &args, "lack FG_SOFTCAP");
    fg_trial_destroy(&trial);

    c.problem.variant = prefix;
    trial = start(&c);
    args = trial.args, args.bindings = b, args.binding_count = 0;
    assert_bad(&trial, &args, "'prefix' has no binding");
    args.binding_count = 1, b->name = "prefix";
    assert_bad(&trial, &args, "needs a tensor");
    fg_tensor t = trial.inputs->device[0];
    b->tensor = &t, t.rank = 2;
    assert_bad(&trial, &args, "has rank 2, not 1");
    t.rank = 1, t.shape[0] = 0;
    assert_bad(&trial, &args, "has length 0");
    fg_trial_destroy(&trial);
    free(neighbourhood);
    free(prefix);
}

int main(int argc, char **argv) {
    if (argc < 2) return EXIT_FAILURE;
    examples = argv[1];
    require_device();
    if (argc == 3) cmocka_set_test_filter(argv[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(softcap_comes_before_the_mask),
        cmocka_unit_test(window_bounds_are_included),
        cmocka_unit_test(rows_without_a_key_are_zero),
        cmocka_unit_test(the_lowest_bias_gives_no_nan),
        cmocka_unit_test(biases_and_masks_broadcast),
        cmocka_unit_test(a_bias_that_all_keys_share_has_no_gradient),
        cmocka_unit_test(the_other_features_pass_alone),
        cmocka_unit_test(features_combine_in_packed_batches),
        cmocka_unit_test(features_combine_in_paged_caches),
        cmocka_unit_test(wide_heads_take_features_too),
        cmocka_unit_test(sinks_take_weight_and_have_a_steady_gradient),
        cmocka_unit_test(dropout_has_its_rate_whatever_the_tiling),
        cmocka_unit_test(the_examples_pass),
        cmocka_unit_test(hidden_scores_may_be_anything),
        cmocka_unit_test(a_flat_or_hidden_score_has_no_gradient),
        cmocka_unit_test(a_learned_slope_is_as_accurate_as_unfused),
        cmocka_unit_test(masks_share_their_work_on_columns),
        cmocka_unit_test(a_long_mask_is_mapped_too),
        cmocka_unit_test(long_functions_pass_in_every_pass),
        cmocka_unit_test(saturating_functions_take_large_scores),
        cmocka_unit_test(one_tile_map_serves_both_passes),
        cmocka_unit_test(a_tile_map_is_exact_for_documents),
        cmocka_unit_test(bad_bindings_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
