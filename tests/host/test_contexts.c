// Threads, streams, contexts, capture and fork, on the emulator and on a real driver.
#include <dlfcn.h>
#include <stdlib.h>

#include "flashgen/warmup.h"
#include "tests/host/apart.h"
#include "tests/host/ramp.h"

enum { SKIPPED = 77 };

// What hosts do, and flashgen never does.
static struct host_functions {
    CUresult (*create)(CUcontext *, unsigned, CUdevice);
    CUresult (*destroy)(CUcontext);
    CUresult (*reset)(CUdevice);
} host;

static const fg_driver *driver;
static void *library;
static fg_engine *engine;
static fg_plan *plan;
static ramp first;

static int begin(void **state) {
    const fg_symbol symbols[] = {
        {"cuCtxCreate_v2", offsetof(struct host_functions, create)},
        {"cuCtxDestroy_v2", offsetof(struct host_functions, destroy)},
        {"cuDevicePrimaryCtxReset_v2", offsetof(struct host_functions, reset)}};
    assert_ok(fg_driver_get(&driver));
    library = dlopen(fg_file_of((void (*)(void))driver->cuInit), RTLD_NOW | RTLD_NOLOAD);
    assert_null(fg_bind(library, &host, symbols, FG_COUNT(symbols)));
    assert_ok(enter_primary());
    assert_ok(fg_engine_create(NULL, &engine));
    assert_ok(fg_plan_create(engine, &RAMP_PROBLEM, 0, &plan));
    assert_ok(ramp_create(0, &first));
    return 0;
}

static int end(void **state) {
    ramp_destroy(&first);
    fg_plan_destroy(plan);
    fg_engine_destroy(engine);
    leave_context();
    return 0;
}

static CUcontext current(void) {
    CUcontext context = (CUcontext)&host;
    driver->cuCtxGetCurrent(&context);
    return context;
}

static fg_status start_cuda_and_run(void *user, int index) {
    ramp r;
    FG_TRY(enter_primary());
    FG_TRY(ramp_create(1, &r));
    return ramp_plan_and_run(&r, NULL);
}

// It comes first, while this process has not touched CUDA.
static void a_parent_can_compile_for_its_children(void **state) {
    fg_problem problem = RAMP_PROBLEM;
    problem.arch = "sm_90a";
    assert_ok(fg_supported(NULL, &problem, FG_NO_DEVICE));
    assert_ok(fg_warm(NULL, &(const fg_problem *){&problem}, 1, FG_NO_DEVICE));
    assert_ok(in_child(false, start_cuda_and_run, NULL));
}

static fg_status run_on_own_stream(void *user, int index) {
    ramp r = {0};
    FG_TRY(enter_primary());
    fg_status status = ramp_create(index, &r);
    for (int i = 0; status == FG_OK && i < (on_emulator() ? 4 : 300); i++)
        status = i % 4 ? ramp_run(&r, plan) : ramp_plan_and_run(&r, user);
    ramp_destroy(&r);
    leave_context();
    return status;
}

static void threads_and_streams_share_a_plan(void **state) {
    fg_engine *cold;
    assert_ok(fg_engine_create(NULL, &cold));
    assert_ok(on_threads(on_emulator() ? 6 : 16, 0, run_on_own_stream, cold));
    fg_engine_destroy(cold);
}

static fg_status execute_without_a_context(void *stream, int index) {
    fg_engine *cold;
    fg_plan *ours;
    FG_TRY(fg_engine_create(NULL, &cold));
    FG_TRY(fg_plan_create(cold, &RAMP_PROBLEM, FG_CURRENT_DEVICE, &ours));
    FG_TRY(fg_execute(ours, &first.args, stream));
    EXPECT(!current());
    FG_TRY(enter_primary());
    FG_TRY(FG_CU(driver, cuStreamSynchronize, stream));
    leave_context();
    fg_plan_destroy(ours);
    fg_engine_destroy(cold);
    return FG_OK;
}

static void a_thread_that_never_touched_cuda_can_call(void **state) {
    const CUstream streams[] = {first.stream, NULL, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};
    for (size_t i = 0; i < FG_COUNT(streams); i++) {
        assert_ok(on_threads(1, 0, execute_without_a_context, streams[i]));
        assert_ok(ramp_check(&first));
    }
}

static void one_plan_serves_several_contexts(void **state) {
    CUcontext primary = current(), contexts[2];
    ramp ramps[2];
    for (int i = 0; i < 2; i++) {
        assert_int_equal(host.create(&contexts[i], 0, 0), CUDA_SUCCESS);
        assert_ok(ramp_create(10 + i, &ramps[i]));
        assert_ok(fg_execute(plan, &ramps[i].args, NULL));
        assert_ok(ramp_check(&ramps[i]));
        leave_context();
    }
    for (int i = 0; i < 2; i++) assert_ok(fg_execute(plan, &ramps[i].args, ramps[i].stream));
    assert_ptr_equal(current(), primary);
    assert_ok(ramp_run(&first, plan));
    for (int i = 0; i < 2; i++) {
        assert_ok(FG_CU(driver, cuCtxPushCurrent, contexts[i]));
        assert_ok(ramp_check(&ramps[i]));
        ramp_destroy(&ramps[i]);
        assert_int_equal(host.destroy(contexts[i]), CUDA_SUCCESS);
    }
}

static void a_green_contexts_stream_works_with_every_driver(void **state) {
    if (!on_emulator()) skip(); // only they can change their version
    struct green_functions {
        CUresult (*create)(struct CUgreenCtx_st **, void *, CUdevice, unsigned);
        CUresult (*create_stream)(CUstream *, struct CUgreenCtx_st *, unsigned, int);
        CUresult (*destroy)(struct CUgreenCtx_st *);
    } green;
    const fg_symbol symbols[] = {
        {"cuGreenCtxCreate", offsetof(struct green_functions, create)},
        {"cuGreenCtxStreamCreate", offsetof(struct green_functions, create_stream)},
        {"cuGreenCtxDestroy", offsetof(struct green_functions, destroy)}};
    assert_null(fg_bind(library, &green, symbols, FG_COUNT(symbols)));
    const char *const versions[] = {"12060", "12090", "13000"};
    CUcontext primary = current();
    for (size_t i = 0; i < FG_COUNT(versions); i++) {
        setenv("EMULATOR_DRIVER_VERSION", versions[i], 1);
        for (CUdevice device = 0; device < 2; device++) {
            struct CUgreenCtx_st *context;
            CUstream stream;
            assert_int_equal(green.create(&context, NULL, device, 0), CUDA_SUCCESS);
            assert_int_equal(green.create_stream(&stream, context, CU_STREAM_NON_BLOCKING, 0),
                             CUDA_SUCCESS);
            if (device == 0) {
                assert_ok(fg_execute(plan, &first.args, stream));
                assert_ok(ramp_check(&first));
            } else {
                assert_refused(fg_execute(plan, &first.args, stream), FG_ERROR_INVALID,
                               "stream is on device 1");
            }
            assert_ptr_equal(current(), primary);
            driver->cuStreamDestroy(stream);
            green.destroy(context);
        }
    }
    unsetenv("EMULATOR_DRIVER_VERSION");
}

static void a_plan_outlives_the_context_it_was_made_in(void **state) {
    fg_engine *cold;
    fg_plan *ours = NULL;
    assert_ok(fg_engine_create(NULL, &cold));
    for (int round = 0; round < 3; round++) {
        CUcontext context;
        ramp r;
        assert_int_equal(host.create(&context, 0, 0), CUDA_SUCCESS);
        if (!ours) assert_ok(fg_plan_create(cold, &RAMP_PROBLEM, FG_CURRENT_DEVICE, &ours));
        assert_ok(ramp_create(round, &r));
        assert_ok(ramp_run(&r, ours));
        assert_ok(ramp_plan_and_run(&r, cold));
        ramp_destroy(&r);
        assert_int_equal(host.destroy(context), CUDA_SUCCESS);
    }
    assert_ok(ramp_run(&first, ours));
    fg_plan_destroy(ours);
    fg_engine_destroy(cold);
}

static fg_status plan_only(void *user, int index) {
    fg_plan *ours;
    FG_TRY(fg_plan_create(user, &RAMP_PROBLEM, FG_CURRENT_DEVICE, &ours));
    fg_plan_destroy(ours);
    return FG_OK;
}

// As cudaDeviceReset does.
static void a_plan_outlives_a_reset_of_the_device(void **state) {
    assert_ok(on_threads(1, 0, plan_only, engine)); // flashgen now holds the primary context
    const fg_args stale = first.args;
    ramp_destroy(&first);
    assert_int_equal(host.reset(0), CUDA_SUCCESS);
    assert_refused(fg_execute(plan, &stale, NULL), FG_ERROR_DRIVER, "failed with");
    leave_context();
    assert_ok(plan_only(engine, 0));
    assert_ok(enter_primary());
    assert_ok(ramp_create(5, &first));
    assert_ok(ramp_run(&first, plan));
    assert_ok(on_threads(1, 0, execute_without_a_context, NULL));
    assert_ok(ramp_check(&first));
}

static void replay_capture(const ramp *r) {
    CUgraph graph;
    CUgraphExec replay;
    assert_ok(FG_CU(driver, cuStreamEndCapture, r->stream, &graph));
    assert_ok(FG_CU(driver, cuGraphInstantiateWithFlags, &replay, graph, 0));
    for (int i = 0; i < 2; i++) {
        assert_ok(FG_CU(driver, cuGraphLaunch, replay, r->stream));
        assert_ok(ramp_check(r));
    }
    driver->cuGraphExecDestroy(replay);
    driver->cuGraphDestroy(graph);
}

// This thread compiles and loads inside its own capture, and another loads beside it.
static void a_first_call_keeps_a_capture_valid(void **state) {
    fg_engine *uncached, *other;
    fg_plan *ours;
    assert_ok(fg_engine_create(
        &(fg_engine_options){.size = sizeof(fg_engine_options), .no_disk_cache = 1}, &uncached));
    assert_ok(fg_engine_create(NULL, &other));
    assert_ok(FG_CU(driver, cuStreamBeginCapture, first.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    assert_ok(fg_plan_create(uncached, &RAMP_PROBLEM, FG_CURRENT_DEVICE, &ours));
    assert_ok(on_threads(1, 0, plan_only, other));
    assert_ok(fg_execute(ours, &first.args, first.stream));
    fg_plan_destroy(ours);
    replay_capture(&first);
    fg_engine_destroy(uncached);
    fg_engine_destroy(other);
}

static void a_context_can_first_see_a_plan_during_capture(void **state) {
    CUcontext context;
    ramp r;
    assert_int_equal(host.create(&context, 0, 0), CUDA_SUCCESS);
    assert_ok(ramp_create(3, &r));
    assert_ok(FG_CU(driver, cuStreamBeginCapture, r.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    assert_ok(fg_execute(plan, &r.args, r.stream));
    replay_capture(&r);
    ramp_destroy(&r);
    assert_int_equal(host.destroy(context), CUDA_SUCCESS);
}

static fg_status try_the_parents_gpu(void *user, int index) {
    fg_plan *ours;
    EXPECT_REFUSAL(fg_execute(plan, &first.args, first.stream), FG_ERROR_DRIVER, "was forked");
    EXPECT_REFUSAL(fg_plan_create(engine, &RAMP_PROBLEM, 0, &ours), FG_ERROR_DRIVER, "was forked");
    FG_TRY(fg_compile(engine, &RAMP_PROBLEM, NULL));
    fg_plan_destroy(plan);
    fg_engine_destroy(engine);
    return FG_OK;
}

static void a_forked_child_is_told_and_the_parent_goes_on(void **state) {
    assert_ok(in_child(false, try_the_parents_gpu, NULL));
    assert_ok(ramp_run(&first, plan));
}

static fg_status find_device(void *user, int index) {
    require_device();
    return FG_OK;
}

int main(void) {
    const fg_status found = in_child(false, find_device, NULL);
    if (found != FG_OK) return found == SKIPPED ? SKIPPED : EXIT_FAILURE;
#define TEST(function) cmocka_unit_test_setup_teardown(function, begin, end)
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_parent_can_compile_for_its_children),
        TEST(threads_and_streams_share_a_plan),
        TEST(a_thread_that_never_touched_cuda_can_call),
        TEST(one_plan_serves_several_contexts),
        TEST(a_green_contexts_stream_works_with_every_driver),
        TEST(a_plan_outlives_the_context_it_was_made_in),
        TEST(a_first_call_keeps_a_capture_valid),
        TEST(a_context_can_first_see_a_plan_during_capture),
        TEST(a_forked_child_is_told_and_the_parent_goes_on),
        TEST(a_plan_outlives_a_reset_of_the_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
