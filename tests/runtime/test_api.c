// The public API's contract, on the emulator driver: what is refused, contexts, capture and
// threads.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/emulator/control.h"
#include "tests/support/harness.h"

static fg_trial trial;

static int begin(void **state) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 150, 150);
    c.problem.batch = 2, c.problem.heads = 2, c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    c.problem.deterministic = 1;
    return fg_trial_create(NULL, 0, &c, &trial) != FG_OK || fg_trial_upload(&trial) != FG_OK;
}

static int end(void **state) {
    fg_trial_destroy(&trial);
    return 0;
}

static fg_status plan_and_drop(const fg_problem *problem, int32_t device) {
    fg_plan *plan = (fg_plan *)&trial;
    const fg_status status = fg_plan_create(NULL, problem, device, &plan);
    assert_true((plan != NULL) == (status == FG_OK));
    fg_plan_destroy(plan);
    return status;
}

#define REFUSE_PROBLEM(change, status, words)                                                      \
    do {                                                                                           \
        fg_problem p = trial.setup.problem;                                                        \
        change;                                                                                    \
        assert_refused(plan_and_drop(&p, 0), status, words);                                       \
    } while (0)

static void bad_problems_are_refused_by_name(void **state) {
    REFUSE_PROBLEM(p.size = 0, FG_ERROR_INVALID, "fg_problem.size is 0");
    REFUSE_PROBLEM(p.pass = 9, FG_ERROR_INVALID, "pass is 9");
    REFUSE_PROBLEM(p.dtype = 0, FG_ERROR_INVALID, "dtype is 0");
    REFUSE_PROBLEM(p.dtype = FG_DTYPE_F32, FG_ERROR_UNSUPPORTED, "dtype is fp32");
    REFUSE_PROBLEM(p.dtype = FG_DTYPE_E4M3, FG_ERROR_UNSUPPORTED, "dtype is fp8");
    REFUSE_PROBLEM(p.layout = -1, FG_ERROR_INVALID, "layout is -1");
    REFUSE_PROBLEM(p.causal = 3, FG_ERROR_INVALID, "causal is 3");
    REFUSE_PROBLEM(p.head_dim = 0, FG_ERROR_INVALID, "head_dim is 0");
    REFUSE_PROBLEM(p.head_dim = 100, FG_ERROR_UNSUPPORTED, "head_dim is 100");
    REFUSE_PROBLEM(p.head_dim = 584, FG_ERROR_UNSUPPORTED, "head_dim is 584");
    REFUSE_PROBLEM(p.head_dim_v = 520, FG_ERROR_UNSUPPORTED, "head_dim_v is 520");
    REFUSE_PROBLEM(p.len_k = -1, FG_ERROR_INVALID, "len_k is -1");
    REFUSE_PROBLEM(p.heads = 7, FG_ERROR_INVALID, "heads_kv is 2");
    REFUSE_PROBLEM(p.arch = "sm_70", FG_ERROR_UNSUPPORTED, "arch is 'sm_70'");
    REFUSE_PROBLEM(p.tiling = "fused=1,dynamic=0", FG_ERROR_INVALID, "no fixed order");
    assert_refused(plan_and_drop(NULL, 0), FG_ERROR_INVALID, "fg_problem is NULL");
    assert_refused(plan_and_drop(&trial.setup.problem, 7), FG_ERROR_INVALID, "device is 7");
    assert_refused(plan_and_drop(&trial.setup.problem, EMULATOR_OLD_DEVICE), FG_ERROR_UNSUPPORTED,
                   "is sm_75");
}

#define REFUSE_ARGS(change, status, words)                                                         \
    do {                                                                                           \
        fg_args a = trial.args;                                                                    \
        change;                                                                                    \
        assert_refused(fg_execute(trial.plans[1], &a, trial.stream), status, words);               \
    } while (0)

static void bad_arguments_are_refused_before_any_launch(void **state) {
    const long launches = emulator_launches();
    const int64_t odd[] = {19200, 132, 64}, negative[] = {-8, 128, 64},
                  overlapping[] = {19200, 64, 64};
    REFUSE_ARGS(a.size = 8, FG_ERROR_INVALID, "fg_args.size is 8");
    REFUSE_ARGS(a.batch = -1, FG_ERROR_INVALID, "batch is -1");
    REFUSE_ARGS(a.len_k = INT64_C(1) << 31, FG_ERROR_UNSUPPORTED, "len_k is 2147483648");
    REFUSE_ARGS(a.heads = a.len_q = 1 << 30, FG_ERROR_UNSUPPORTED, "heads times len_q");
    REFUSE_ARGS(a.heads = 7, FG_ERROR_INVALID, "heads_kv is 2; it must divide heads, 7");
    REFUSE_ARGS(a.heads = 0, FG_ERROR_INVALID, "heads_kv is 2");
    REFUSE_ARGS(a.scale = NAN, FG_ERROR_INVALID, "scale is");
    REFUSE_ARGS(a.scale = 1e39, FG_ERROR_INVALID, "scale is 1e+39");
    REFUSE_ARGS(a.k = NULL, FG_ERROR_INVALID, "k is NULL");
    REFUSE_ARGS(a.lse = NULL, FG_ERROR_INVALID, "lse is NULL");
    REFUSE_ARGS(a.q = (const char *)a.q + 2, FG_ERROR_UNSUPPORTED, "aligned to 16 bytes");
    REFUSE_ARGS(a.dv = (char *)a.dv + 8, FG_ERROR_UNSUPPORTED, "dv is 0x");
    REFUSE_ARGS(a.v_strides = odd, FG_ERROR_UNSUPPORTED, "v_strides[1], the row stride, is 132");
    REFUSE_ARGS(a.d_o_strides = negative, FG_ERROR_UNSUPPORTED, "d_o_strides[0]");
    REFUSE_ARGS(a.dq_strides = overlapping, FG_ERROR_INVALID, "overlap");
    REFUSE_ARGS(a.cu_seqlens_k = a.k, FG_ERROR_INVALID, "cu_seqlens_k is set");
    REFUSE_ARGS(a.workspace = NULL, FG_ERROR_INVALID, "workspace is NULL");
    REFUSE_ARGS(a.workspace_bytes--, FG_ERROR_INVALID, "workspace_bytes is too small");
    REFUSE_ARGS(a.workspace = (char *)a.workspace + 4, FG_ERROR_INVALID, "workspace is 0x");
    assert_refused(fg_execute(NULL, &trial.args, NULL), FG_ERROR_INVALID, "plan is NULL");
    assert_int_equal(emulator_launches(), launches);
    assert_true(trial_passes(&trial));
}

static void a_trial_refuses_values_that_it_would_not_use(void **state) {
    fg_check_report report = {.size = sizeof report};
    fg_trial_options options = {.size = sizeof options, .window_left = 8};
    assert_refused(fg_check(NULL, &trial.setup.problem, 0, &options, &report), FG_ERROR_INVALID,
                   "window has a value");
    options = (fg_trial_options){.size = sizeof options, .reserved = 1};
    assert_refused(fg_check(NULL, &trial.setup.problem, 0, &options, &report), FG_ERROR_INVALID,
                   "reserved must be 0");
}

static void structs_may_be_larger_than_ours(void **state) {
    struct {
        fg_args args;
        int64_t later;
    } grown = {trial.args, 0};
    grown.args.size = sizeof grown;
    grown.args.lse = NULL;
    assert_ok(fg_execute(trial.plans[0], &grown.args, trial.stream));
    grown.later = 1;
    assert_refused(fg_execute(trial.plans[0], &grown.args, trial.stream), FG_ERROR_UNSUPPORTED,
                   "newer library");

    struct {
        fg_kernel_report report;
        int64_t later, beyond;
    } room = {{.size = sizeof room - 8}, 1, 1};
    assert_ok(fg_compile(NULL, &trial.setup.problem, &room.report));
    assert_true(room.report.cached && room.later == 0 && room.beyond == 1);
}

static void a_plan_serves_any_shape_without_compiling(void **state) {
    const long compilations = emulator_compilations();
    fg_case c = trial.setup;
    for (int64_t n = 1; n < 300; n += 73) {
        fg_trial other;
        assert_ok(fg_trial_create(NULL, 0, &c, &other));
        other.args.len_q = other.setup.problem.len_q = n / 2;
        other.args.len_k = other.setup.problem.len_k = 150 - n / 2;
        other.args.scale = other.setup.scale = 1 / (double)n;
        for (int id = 0; id < FG_TENSORS; id++) {
            other.tensors[id].rows =
                FG_TENSOR_KINDS[id].of_keys ? other.args.len_k : other.args.len_q;
            if (!other.tensors[id].values) continue;
            const int64_t *strides = other.tensors[id].strides;
            memcpy((char *)&other.args + FG_TENSOR_KINDS[id].strides_offset, &strides,
                   sizeof strides);
        }
        assert_true(trial_passes(&other));
        fg_trial_destroy(&other);
    }
    assert_int_equal(emulator_compilations(), compilations);
}

static void planning_at_every_length_compiles_a_handful(void **state) {
    const long compilations = emulator_compilations();
    fg_problem p = simple_case(FG_PASS_FORWARD, 0, 0).problem;
    for (p.len_k = 1; p.len_k <= 4096; p.len_q = p.len_k++) assert_ok(plan_and_drop(&p, 0));
    assert_in_range(emulator_compilations() - compilations, 0, 4);
    p.layout = FG_LAYOUT_PACKED;
    for (p.len_k = 40; p.len_k <= 4000; p.len_q = p.len_k += 40) assert_ok(plan_and_drop(&p, 0));
    assert_in_range(emulator_compilations() - compilations, 0, 8);
}

static void workspace_grows_with_the_sequence_only(void **state) {
    fg_args a = {.size = sizeof a, .batch = 4, .heads = 16, .len_q = 1 << 20, .len_k = 1 << 20};
    fg_problem p = trial.setup.problem;
    p.deterministic = 0;
    fg_plan *fused;
    uint64_t forward, once, twice;
    assert_ok(fg_plan_create(NULL, &p, 0, &fused));
    assert_ok(fg_workspace_size(trial.plans[0], &a, &forward));
    assert_ok(fg_workspace_size(fused, &a, &once));
    a.len_q *= 2, a.len_k *= 2;
    assert_ok(fg_workspace_size(fused, &a, &twice));
    assert_in_range(forward, 0, 1024);
    assert_true(once > UINT32_MAX && twice > once && twice <= 2 * once);
    fg_plan_destroy(fused);
}

static void a_first_call_can_be_captured(void **state) {
    assert_true(trial_passes(&trial));
    const uint64_t direct = hash_outputs(&trial);
    const fg_driver *driver = trial.driver;
    fg_engine *engine;
    CUgraph graph;
    CUgraphExec replay;
    assert_ok(fg_engine_create(NULL, &engine));
    assert_ok(FG_CU(driver, cuStreamBeginCapture, trial.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    fg_problem p = trial.setup.problem;
    for (p.pass = FG_PASS_FORWARD; p.pass <= FG_PASS_BACKWARD; p.pass++) {
        fg_plan *plan;
        assert_ok(fg_plan_create(engine, &p, FG_CURRENT_DEVICE, &plan));
        assert_ok(fg_execute(plan, &trial.args, trial.stream));
        fg_plan_destroy(plan); // the engine keeps the kernels
    }
    assert_ok(FG_CU(driver, cuStreamEndCapture, trial.stream, &graph));
    assert_ok(FG_CU(driver, cuGraphInstantiateWithFlags, &replay, graph, 0));
    for (int i = 0; i < 2; i++) {
        assert_ok(fg_trial_upload(&trial));
        assert_ok(FG_CU(driver, cuGraphLaunch, replay, trial.stream));
        assert_ok(fg_trial_download(&trial));
        assert_int_equal(hash_outputs(&trial), direct);
    }
    driver->cuGraphExecDestroy(replay);
    driver->cuGraphDestroy(graph);
    fg_engine_destroy(engine);
}

static void another_current_device_is_left_as_it_was(void **state) {
    const fg_driver *driver = trial.driver;
    CUcontext other, current;
    assert_ok(FG_CU(driver, cuDevicePrimaryCtxRetain, &other, 1));
    assert_ok(FG_CU(driver, cuCtxPushCurrent, other));
    assert_ok(plan_and_drop(&trial.setup.problem, 0));
    assert_ok(fg_trial_launch(&trial, FG_PASS_FORWARD)); // its stream is on device 0
    assert_refused(fg_execute(trial.plans[0], &trial.args, NULL), FG_ERROR_INVALID,
                   "plan is for device 0");
    assert_ok(FG_CU(driver, cuCtxPopCurrent, &current));
    assert_ptr_equal(current, other);
}

static void keep_report(void *user, const fg_kernel_report *kernel) {
    *(fg_kernel_report *)user = *kernel;
}

static void a_pack_is_for_the_current_device_by_default(void **state) {
    const fg_problem problem = simple_case(FG_PASS_FORWARD, 64, 64).problem;
    CUcontext ampere;
    fg_manifest *manifest;
    void *bytes;
    uint64_t size;
    fg_kernel_report kernel = {0};
    assert_ok(FG_CU(trial.driver, cuDevicePrimaryCtxRetain, &ampere, EMULATOR_AMPERE_DEVICE));
    assert_ok(FG_CU(trial.driver, cuCtxPushCurrent, ampere));
    assert_ok(fg_manifest_create(&manifest));
    assert_ok(fg_manifest_add(manifest, &problem));
    assert_ok(fg_pack_build(NULL, manifest, NULL, &bytes, &size));
    assert_ok(fg_pack_inspect(bytes, size, keep_report, &kernel));
    assert_string_equal(kernel.arch, "sm_86");
    assert_ok(FG_CU(trial.driver, cuCtxPopCurrent, &ampere));
    fg_free(bytes);
    fg_manifest_destroy(manifest);
}

// Returns NULL if all went well.
static void *use_from_a_new_thread(void *argument) {
    CUcontext current;
    fg_plan *plan = NULL;
    fg_args args = trial.args;
    args.workspace = NULL;
    const bool ok =
        fg_plan_create(
            argument,
            &(fg_problem){.size = sizeof(fg_problem), .dtype = FG_DTYPE_F16, .head_dim = 64},
            FG_CURRENT_DEVICE, &plan) == FG_OK &&
        fg_execute(plan, &args, NULL) == FG_OK &&
        trial.driver->cuCtxGetCurrent(&current) == CUDA_SUCCESS && !current;
    fg_plan_destroy(plan);
    return ok ? NULL : &trial;
}

static void threads_without_a_context_share_an_engine(void **state) {
    fg_engine *engine;
    assert_ok(fg_engine_create(NULL, &engine));
    pthread_t threads[4];
    for (size_t i = 0; i < FG_COUNT(threads); i++)
        pthread_create(&threads[i], NULL, use_from_a_new_thread, engine);
    for (size_t i = 0; i < FG_COUNT(threads); i++) {
        void *outcome;
        pthread_join(threads[i], &outcome);
        assert_null(outcome);
    }
    fg_engine_destroy(engine);
}

int main(void) {
#define TEST(function) cmocka_unit_test_setup_teardown(function, begin, end)
    const struct CMUnitTest tests[] = {
        TEST(bad_problems_are_refused_by_name),
        TEST(bad_arguments_are_refused_before_any_launch),
        TEST(a_trial_refuses_values_that_it_would_not_use),
        TEST(structs_may_be_larger_than_ours),
        TEST(a_plan_serves_any_shape_without_compiling),
        TEST(planning_at_every_length_compiles_a_handful),
        TEST(workspace_grows_with_the_sequence_only),
        TEST(a_first_call_can_be_captured),
        TEST(another_current_device_is_left_as_it_was),
        TEST(a_pack_is_for_the_current_device_by_default),
        TEST(threads_without_a_context_share_an_engine),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
