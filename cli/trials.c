// flashgen check and flashgen bench.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/problems.h"

// JSON has no infinity.
static json_t *json_figure(double x) { return isfinite(x) ? json_real(x) : json_null(); }

static void default_shape(fg_problem *p, int64_t batch, int64_t heads, int64_t length) {
    if (p->pass == FG_PASS_DECODE || p->pass == FG_PASS_APPEND) {
        if (!p->len_q) p->len_q = 1;
        if (!p->len_k) p->len_k = length;
    }
    if (!p->batch) p->batch = batch;
    if (!p->heads) p->heads = p->heads_kv ? p->heads_kv : heads;
    if (!p->heads_kv) p->heads_kv = p->heads;
    if (!p->len_q) p->len_q = length;
    if (!p->len_k) p->len_k = p->len_q;
}

// Prints what was run, or if JSON was asked for makes the object to add the outcome to.
static fg_status introduce_trial(const options *o, json_t **object) {
    const fg_problem *p = &o->problem;
    fg_kernel_report k = {.size = sizeof k};
    char gpu[256];
    fg_plan *plan;
    fg_status status = fg_plan_create(NULL, p, o->device, &plan);
    if (status == FG_OK) status = fg_plan_kernel(plan, &k);
    if (status == FG_OK) status = fg_describe(FG_PART_GPU, o->device, gpu, sizeof gpu);
    fg_plan_destroy(plan);
    if (status != FG_OK) return status;
    if (o->json) {
        *object = json_pack("{s:s s:s s:s s:s s:I s:I s:I s:I s:I}", "spec", k.spec, "arch", k.arch,
                            "tiling", k.tiling, "gpu", gpu, "batch", (json_int_t)p->batch, "heads",
                            (json_int_t)p->heads, "kv_heads", (json_int_t)p->heads_kv, "n",
                            (json_int_t)p->len_q, "nk", (json_int_t)p->len_k);
        return FG_OK;
    }
    printf("%s on %s\n  batch %" PRId64 ", heads %" PRId64 "/%" PRId64 ", %" PRId64
           " queries, %" PRId64 " keys\n  tiling %s\n",
           k.spec, gpu, p->batch, p->heads, p->heads_kv, p->len_q, p->len_k, k.tiling);
    return FG_OK;
}

static int check(options *o) {
    default_shape(&o->problem, 2, 4, 1000);
    fg_check_report r = {.size = sizeof r};
    json_t *object = NULL;
    fg_status status = fg_check(NULL, &o->problem, o->device, &o->trial, &r);
    if (status == FG_OK) status = introduce_trial(o, &object);
    if (status != FG_OK) return outcome_of(status);
    if (object) {
        json_object_set_new(object, "passed", json_boolean(r.passed));
        json_object_set_new(object, "relative_l2", json_figure(r.relative_l2));
        json_object_set_new(object, "error_ratio", json_figure(r.error_ratio));
        print_json(object);
    } else {
        printf("  relative L2 error against float64 (largest error over the allowed): %s\n  %s\n",
               r.detail, r.passed ? "passed" : "FAILED");
    }
    return r.passed ? EXIT_OK : EXIT_FAILED;
}

static int bench(options *o) {
    default_shape(&o->problem, 4, 16, 4096);
    fg_bench_report r = {.size = sizeof r};
    json_t *object = NULL;
    fg_status status = fg_bench(NULL, &o->problem, o->device, &o->trial, &r);
    if (status == FG_OK) status = introduce_trial(o, &object);
    if (status != FG_OK) return outcome_of(status);
    if (object) {
        json_object_set_new(object, "microseconds", json_figure(r.microseconds));
        json_object_set_new(object, "spread", json_figure(r.spread));
        json_object_set_new(object, "tflops", json_figure(r.tflops));
        json_object_set_new(object, "terabytes_per_second", json_figure(r.terabytes_per_second));
        print_json(object);
    } else {
        printf("  %.1f us, %.0f TFLOP/s, %.2f TB/s (median of %d rounds, spread %.1f%%)\n",
               r.microseconds, r.tflops, r.terabytes_per_second, r.rounds, 100 * r.spread);
    }
    return EXIT_OK;
}

int run_check(options *o) { return for_each_problem(o, check); }
int run_bench(options *o) { return for_each_problem(o, bench); }
