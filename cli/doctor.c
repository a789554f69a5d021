// flashgen doctor.
#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/output.h"

typedef struct findings {
    const options *o;
    json_t *json;
} findings;

// `failure` is what a failed finding is called.
static bool note(const findings *f, const char *name, bool good, const char *failure,
                 const char *detail) {
    json_object_set_new(f->json, name,
                        json_pack("{s:b s:o?}", "found", good, "detail", json_string(detail)));
    if (!f->o->json) print("%-8s %s%s%s\n", name, good ? "" : failure, good ? "" : ": ", detail);
    fflush(stdout);
    return good;
}

static bool look_for(const findings *f, const char *name, int32_t part, const char *failure) {
    char text[1024];
    const bool found = fg_describe(part, f->o->device, text, sizeof text) == FG_OK;
    return note(f, name, found, failure, found ? text : fg_last_error());
}

static const fg_problem SAMPLE = {.size = sizeof SAMPLE,
                                  .dtype = FG_DTYPE_BF16,
                                  .head_dim = 16,
                                  .batch = 1,
                                  .heads = 1,
                                  .heads_kv = 1,
                                  .len_q = 40,
                                  .len_k = 40};

// The engine has no packs and no cache, so it has to compile, and it leaves no trace.
static bool try_compiling(const findings *f, bool for_gpu, fg_engine **engine) {
    unsetenv("FLASHGEN_PACKS"), unsetenv("FLASHGEN_PACKS_ONLY"), unsetenv("FLASHGEN_USAGE_LOG");
    const fg_engine_options bare = {.size = sizeof bare, .no_disk_cache = 1};
    fg_problem problem = SAMPLE;
    if (!for_gpu) problem.arch = "sm_90a";
    fg_kernel_report k = {.size = sizeof k};
    const bool compiled =
        fg_engine_create(&bare, engine) == FG_OK && fg_compile(*engine, &problem, &k) == FG_OK;
    char text[256];
    snprintf(text, sizeof text, "a kernel for %s in %.1f s", k.arch, k.seconds);
    return note(f, "compile", compiled, "FAILED", compiled ? text : fg_last_error());
}

static bool try_launching(const findings *f, fg_engine *engine) {
    fg_check_report r = {.size = sizeof r};
    const bool ran = fg_check(engine, &SAMPLE, f->o->device, NULL, &r) == FG_OK;
    return note(f, "launch", ran && r.passed, "FAILED",
                !ran       ? fg_last_error()
                : r.passed ? "its result agrees with float64"
                           : "its result is wrong");
}

// A machine without a GPU is still good for compiling, so it passes unless one is asked for.
int run_doctor(options *o) {
    uint64_t limit;
    const fg_status configured = fg_cache_limit(NULL, &limit);
    if (configured != FG_OK) return outcome_of(configured);
    const findings f = {o, json_pack("{s:s s:o?}", "version", fg_version(), "cache",
                                     json_string(fg_cache_dir(NULL)))};
    if (!o->json) printf("flashgen %s\n", fg_version());
    const bool lua = look_for(&f, "lua", FG_PART_LUA, "MISSING"),
               nvrtc = look_for(&f, "nvrtc", FG_PART_NVRTC, "MISSING"),
               driver = look_for(&f, "driver", FG_PART_DRIVER, "MISSING"),
               gpu = driver ? look_for(&f, "gpu", FG_PART_GPU, "MISSING")
                            : note(&f, "gpu", false, "MISSING", "none is visible without a driver"),
               worker = look_for(&f, "worker", FG_PART_WORKER, "FAILED"),
               cache = look_for(&f, o->json ? "cache_folder" : "cache", FG_PART_CACHE, "FAILED");
    fg_engine *engine = NULL;
    const bool compiles = lua && nvrtc && try_compiling(&f, gpu, &engine),
               runs = compiles && gpu && try_launching(&f, engine),
               needs_gpu = gpu || o->require_gpu || o->texts[DEVICE],
               healthy = compiles && worker && cache && (runs || !needs_gpu);
    fg_engine_destroy(engine);
    if (o->json) {
        json_object_update_new(f.json, json_pack("{s:b s:b s:b s:b}", "can_compile", compiles,
                                                 "can_run", runs, "can_tune",
                                                 runs && worker && cache, "healthy", healthy));
        print_json(f.json);
    } else {
        printf("Kernels %s here%s.\n",
               runs       ? "can be compiled and run"
               : compiles ? "can be compiled, but not run,"
                          : "cannot be compiled",
               !compiles ? ""
               : !cache  ? ", and cannot be kept or tuned"
               : !worker ? ", and cannot be tuned"
                         : "");
        json_decref(f.json);
    }
    return healthy ? EXIT_OK : EXIT_FAILED;
}
