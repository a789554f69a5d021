#include "cli/commands.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "cli/output.h"

// JSON has no infinity.
static json_t *json_figure(double x) { return isfinite(x) ? json_real(x) : json_null(); }

int run_emit(options *o) {
    char *text;
    const fg_status status = fg_emit(NULL, &o->problem, o->ptx ? FG_EMIT_PTX : FG_EMIT_CUDA, &text);
    if (status != FG_OK) return outcome_of(status);
    fputs(text, stdout);
    fg_free(text);
    return EXIT_OK;
}

int run_compile(options *o) {
    fg_kernel_report k = {.size = sizeof k};
    const fg_status status = fg_compile(NULL, &o->problem, &k);
    if (status != FG_OK) return outcome_of(status);
    if (o->json) {
        json_t *object = kernel_json(&k);
        json_object_set_new(object, "cached", json_boolean(k.cached));
        json_object_set_new(object, "seconds", json_real(k.seconds));
        print_json(object);
        return EXIT_OK;
    }
    printf("%s for %s: %s in %.3f s\n  tiling %s\n  %d registers at launch, %d bytes spilled, %d "
           "bytes of shared memory%s\n",
           k.spec, k.arch, k.cached ? "found in the cache" : "compiled", k.seconds, k.tiling,
           k.registers, k.spill_bytes, k.shared_bytes,
           k.serialized ? "\n  warning: the compiler serialised its tensor-core instructions" : "");
    return EXIT_OK;
}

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

int run_check(options *o) {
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

int run_bench(options *o) {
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

typedef struct totals {
    bool json;
    uint64_t entries, bytes;
} totals;

static void list_entry(void *user, const char *path, uint64_t bytes, const fg_kernel_report *k) {
    totals *t = user;
    t->entries++;
    t->bytes += bytes;
    const char *name = strrchr(path, '/') + 1;
    if (t->json) {
        json_t *object = k ? kernel_json(k) : json_object();
        json_object_set_new(object, "file", json_string(name));
        json_object_set_new(object, "bytes", json_integer((json_int_t)bytes));
        json_object_set_new(object, "damaged", json_boolean(!k));
        print_json(object);
    } else if (k) {
        printf("%.8s %6" PRIu64 "  %s  %s  %s\n", name, bytes, k->arch, k->spec, k->tiling);
    } else {
        printf("%.8s %6" PRIu64 "  damaged, or not private; it will be compiled again\n", name,
               bytes);
    }
}

int run_cache(options *o) {
    const char *action = o->word_count ? o->words[0] : "list", *dir = fg_cache_dir(NULL);
    const bool clear = strcmp(action, "clear") == 0, list = strcmp(action, "list") == 0;
    if (o->word_count > 1 || (!clear && !list && strcmp(action, "dir") != 0)) {
        fprintf(stderr, "flashgen: cache takes one action, not '%s'; allowed: list, clear, dir\n",
                o->words[o->word_count - 1]);
        return EXIT_USAGE;
    }
    uint64_t limit;
    const fg_status configured = fg_cache_limit(NULL, &limit);
    if (configured != FG_OK) return outcome_of(configured);
    if (!dir) {
        fputs("flashgen: there is no cache folder; set FLASHGEN_CACHE_DIR or HOME\n", stderr);
        return EXIT_FAILED;
    }
    totals t = {.json = o->json};
    const fg_status status = clear  ? fg_cache_clear(NULL, &t.entries)
                             : list ? fg_cache_list(NULL, list_entry, &t)
                                    : FG_OK;
    if (status != FG_OK) return outcome_of(status);
    if (o->json) {
        if (clear) print_json(json_pack("{s:I}", "removed", (json_int_t)t.entries));
        if (!clear && !list) print_json(json_pack("{s:o?}", "dir", json_string(dir)));
    } else if (clear) {
        printf("removed %" PRIu64 " files from %s\n", t.entries, dir);
    } else if (list) {
        printf("%" PRIu64 " entries, %" PRIu64 " bytes of at most %" PRIu64 ", in %s\n", t.entries,
               t.bytes, limit, dir);
    } else {
        puts(dir);
    }
    return EXIT_OK;
}

// Succeeds if kernels can be compiled. A machine without a GPU is still good for that.
int run_doctor(options *o) {
    static const char *const names[] = {[FG_PART_LUA] = "lua",
                                        [FG_PART_NVRTC] = "nvrtc",
                                        [FG_PART_DRIVER] = "driver",
                                        [FG_PART_GPU] = "gpu"};
    uint64_t limit;
    const fg_status configured = fg_cache_limit(NULL, &limit);
    if (configured != FG_OK) return outcome_of(configured);
    const char *dir = fg_cache_dir(NULL);
    json_t *object = json_pack("{s:s s:o?}", "version", fg_version(), "cache", json_string(dir));
    if (!o->json) printf("flashgen %s\ncache    %s\n", fg_version(), dir ? dir : "in memory only");
    bool found[FG_PART_GPU + 1];
    for (int32_t part = 0; part <= FG_PART_GPU; part++) {
        char text[1024];
        found[part] = fg_describe(part, o->device, text, sizeof text) == FG_OK;
        const char *detail = found[part] ? text : fg_last_error();
        if (part == FG_PART_GPU && !found[FG_PART_DRIVER])
            detail = "none is visible without a driver";
        json_object_set_new(
            object, names[part],
            json_pack("{s:b s:o?}", "found", found[part], "detail", json_string(detail)));
        if (!o->json) printf("%-8s %s%s\n", names[part], found[part] ? "" : "MISSING: ", detail);
    }
    const bool compiles = found[FG_PART_LUA] && found[FG_PART_NVRTC];
    const bool runs = compiles && found[FG_PART_GPU];
    if (o->json) {
        json_object_set_new(object, "can_compile", json_boolean(compiles));
        json_object_set_new(object, "can_run", json_boolean(runs));
        print_json(object);
    } else {
        printf("Kernels %s here.\n", runs       ? "can be compiled and run"
                                     : compiles ? "can be compiled, but not run,"
                                                : "cannot be compiled");
        json_decref(object);
    }
    return compiles ? EXIT_OK : EXIT_FAILED;
}
