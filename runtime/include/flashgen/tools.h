/* What the flashgen command does, for programs. Set `size` in a report before the call.
 * libflashgen-rt answers FG_ERROR_UNSUPPORTED to all that needs Lua or NVRTC. */
#ifndef FLASHGEN_TOOLS_H
#define FLASHGEN_TOOLS_H

#include "flashgen/flashgen.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Problems as text, for front ends ---- */

/* The fields of a problem, the element types and the features' arguments as a JSON object, which
 * the caller releases with fg_free. Later versions may add keys and entries. */
FG_API fg_status fg_schema(char **text);

/* Sets the field that a manifest calls `key`, from text as the command's flag takes it. A switch
 * takes NULL, and is turned on. A string is not copied, and a variant is its Lua text. */
FG_API fg_status fg_problem_set(fg_problem *problem, const char *key, const char *text);

/* ---- Generating and compiling. No GPU is needed. ----
 * Without fg_problem.arch, these target the current device, or sm_90a if there is none. */

enum { FG_EMIT_CUDA = 0, FG_EMIT_PTX = 1, FG_EMIT_LAUNCHES = 2 /* the launch program */ };

/* The problem's kernels as text, which the caller releases with fg_free. */
FG_API fg_status fg_emit(fg_engine *engine, const fg_problem *problem, int32_t format, char **text);
FG_API void fg_free(void *text);

/* Whether a tuning record chose a kernel's tiling. Packs of flashgen 0.1.0 do not say. */
enum { FG_TUNING_UNKNOWN = 0, FG_UNTUNED = 1, FG_TUNED = 2 };

typedef struct fg_kernel_report {
    uint32_t size;
    int32_t cached;      /* it came from memory or disk, and nothing was compiled */
    int32_t registers;   /* per thread at launch; the most of any of the pass's kernels */
    int32_t spill_bytes; /* stored and loaded, in all its kernels */
    int32_t serialized;  /* the compiler had to wait after tensor-core instructions */
    int32_t shared_bytes;
    uint64_t cubin_bytes;
    double seconds;
    char spec[192]; /* what is compiled in, such as "forward-bf16-d128-causal" */
    char arch[16];
    char tiling[256];

    /* Only fg_pack_inspect sets these. The pointers are valid during the visit. */
    int32_t compiler_version; /* NVRTC's 1000 * major + 10 * minor */
    int32_t tuned;
    int32_t fallback; /* it serves the shapes that no other kernel of its spec lists */
    int32_t bucket_count;
    const int32_t *buckets;   /* the shapes that it lists: len_q, len_k, rows and group of each */
    const char *variant_name; /* or NULL */
} fg_kernel_report;

/* Brings the problem's kernels into the engine's cache. `report` may be NULL. */
FG_API fg_status fg_compile(fg_engine *engine, const fg_problem *problem, fg_kernel_report *report);

/* Describes the kernels that a plan runs. `cached` and `seconds` are 0. */
FG_API fg_status fg_plan_kernel(const fg_plan *plan, fg_kernel_report *report);

/* ---- The disk cache ---- */

/* The engine's cache folder, or NULL if it has none. Valid as long as the engine. */
FG_API const char *fg_cache_dir(fg_engine *engine);

/* `kernel` is NULL for a damaged entry. */
typedef void fg_cache_visitor(void *user, const char *path, uint64_t bytes,
                              const fg_kernel_report *kernel);
FG_API fg_status fg_cache_list(fg_engine *engine, fg_cache_visitor *visit, void *user);

/* Removes the compiled kernels from the folder, and nothing else. `removed` may be NULL. */
FG_API fg_status fg_cache_clear(fg_engine *engine, uint64_t *removed);

/* ---- The machine ---- */

enum {
    FG_PART_LUA = 0,
    FG_PART_NVRTC = 1,
    FG_PART_DRIVER = 2,
    FG_PART_GPU = 3,
    FG_PART_WORKER = 4, /* the tuner's program, which is started */
    FG_PART_CACHE = 5   /* the default engine's folder, in which a file is written and read */
};

/* Describes one thing that flashgen depends on. If that is missing or unusable, the call fails,
 * and fg_last_error says how to get it. `device` matters for FG_PART_GPU only. */
FG_API fg_status fg_describe(int32_t part, int32_t device, char *text, uint64_t capacity);

/* ---- Checking and timing on a GPU ----
 * These allocate their own tensors, with N(0, 1) values, at the problem's typical shape, which
 * must be given. They synchronise, so they cannot be captured. */

typedef struct fg_trial_options {
    uint32_t size;
    int32_t has_scale; /* as in fg_args */
    double scale;
    uint64_t seed;
    int64_t page_size; /* of a KV cache, with shuffled pages; 0: the problem's, else contiguous */

    /* The features' values. Setting one that the problem lacks is an error. Those that are 0, and
     * all tensors, are synthetic. */
    double softcap, dropout;
    int64_t window_left, window_right, chunk;
    const fg_binding *bindings; /* of a variant's parameters */
    int64_t binding_count;
    uint32_t given_features; /* FG_WINDOW and so on: take their values as they are, even if 0 */
    int32_t reserved;

    /* NULL, or the features' values as a call would give them. Only those that are numbers are
     * read, and any that is not 0 replaces the field of its name above. Later features have no such
     * field. */
    const fg_args *values;
} fg_trial_options;

/* Errors are against float64, of the pass's worst tensor. */
typedef struct fg_check_report {
    uint32_t size;
    int32_t passed;
    double relative_l2;
    double error_ratio; /* largest error over the error allowed; at most 1 passes */
    char detail[512];   /* both figures for each tensor */
} fg_check_report;

/* A wrong result is reported in `passed`, not in the status. `options` may be NULL. */
FG_API fg_status fg_check(fg_engine *engine, const fg_problem *problem, int32_t device,
                          const fg_trial_options *options, fg_check_report *report);

typedef struct fg_bench_report {
    uint32_t size;
    int32_t rounds;
    double microseconds;         /* per call: the median of the rounds */
    double spread;               /* slowest round less fastest, over the median */
    double tflops;               /* as if no mask but the causal one hid anything */
    double terabytes_per_second; /* as if each tensor moved once */
} fg_bench_report;

FG_API fg_status fg_bench(fg_engine *engine, const fg_problem *problem, int32_t device,
                          const fg_trial_options *options, fg_bench_report *report);

/* ---- Manifests: lists of problems, to tune or to pack ---- */

typedef struct fg_manifest fg_manifest;

FG_API fg_status fg_manifest_create(fg_manifest **manifest);
FG_API void fg_manifest_destroy(fg_manifest *manifest);

/* Each adds to the manifest, or leaves it as it was. `name` is what errors call the Lua text. */
FG_API fg_status fg_manifest_add(fg_manifest *manifest, const fg_problem *problem);
FG_API fg_status fg_manifest_read(fg_manifest *manifest, const char *text, uint64_t size,
                                  const char *name);

/* The problem at `index`, from 0, or NULL after the last. Valid as long as the manifest. */
FG_API const fg_problem *fg_manifest_problem(const fg_manifest *manifest, uint64_t index);

/* ---- Packs. No GPU is needed. ----
 * Without fg_problem.arch, they are for the current device, or for sm_90a if there is none. */

/* Compiles, on all cores, what plans for the manifest's problems would: for every shape, unless a
 * problem gives len_q. The tuning records of the GPU named `gpu` apply, or if that is NULL those of
 * any GPU of the architecture. Each record of a packed kernel that is not used is a warning in the
 * log. The caller releases `bytes` with fg_free. */
FG_API fg_status fg_pack_build(fg_engine *engine, const fg_manifest *manifest, const char *gpu,
                               void **bytes, uint64_t *size);

/* One pack with the kernels of two. Where both were built for a shape, the first's kernel serves
 * it. The caller releases `bytes` with fg_free. */
FG_API fg_status fg_pack_merge(const void *first, uint64_t first_size, const void *second,
                               uint64_t second_size, void **bytes, uint64_t *size);

typedef void fg_kernel_visitor(void *user, const fg_kernel_report *kernel);

/* Unpacks and verifies every kernel, and shows it to `visit`, which may be NULL. */
FG_API fg_status fg_pack_inspect(const void *bytes, uint64_t size, fg_kernel_visitor *visit,
                                 void *user);

/* ---- Tuning ---- */

/* Later versions may add kinds and outcomes. A listener passes over those that it does not know. */
enum {
    FG_TUNE_CANDIDATE = 0, /* one tiling has been tried, now or by the run that was recorded */
    FG_TUNE_RESULT = 1,    /* one problem is done */
    FG_TUNE_SEARCH = 2     /* the search of one problem begins; `tiling` is its default */
};

typedef struct fg_tune_event {
    uint32_t size;
    int32_t kind;
    int32_t problem, problems; /* which, from 0, of how many */
    const char *gpu, *spec, *shape, *tiling;

    /* A candidate: "timed", or why not: "rejected" (by the compiler), "wrong", "fault", "hang".
     * A result: "tuned", "default" (nothing beat it), "recorded" (by an earlier run), "skipped"
     * (for lack of time) or "pending" (a dry run would have searched). */
    const char *outcome;
    double microseconds, tflops;                 /* 0 if not timed */
    double default_microseconds, default_tflops; /* of a result */
} fg_tune_event;

/* Returning nonzero ends the run as a spent budget would. */
typedef int32_t fg_tune_listener(void *user, const fg_tune_event *event);

typedef struct fg_tune_options {
    uint32_t size;
    int32_t again;            /* ignore what earlier runs measured, but not what is pinned */
    int32_t exhaustive;       /* try the whole tiling space */
    int32_t dry_run;          /* only report which problems would be searched */
    double budget_seconds;    /* start no more work after this long; 0: no limit */
    double candidate_seconds; /* a candidate that takes longer counts as hung; 0: choose */
    fg_tune_listener *listener;
    void *user;
} fg_tune_options;

/* Finds the fastest tilings and records them in the engine's cache folder, where later plans of any
 * process find them. Kernels run in another process, on tensors of its own. A NULL manifest means
 * the standard suite, and `options` may be NULL. */
FG_API fg_status fg_tune(fg_engine *engine, const fg_manifest *manifest, int32_t device,
                         const fg_tune_options *options);

/* The user's tuning records as JSON Lines, which the caller releases with fg_free. A line that
 * cannot be read is left out, with a warning in the log. */
FG_API fg_status fg_records_export(fg_engine *engine, char **text);

/* `record` is a JSON object, or NULL if that line of the file cannot be read. `objection` says why
 * no plan here would use it, or is NULL. */
typedef void fg_record_visitor(void *user, int32_t line, const char *record, const char *objection);
FG_API fg_status fg_records_list(fg_engine *engine, fg_record_visitor *visit, void *user);

/* Merges such text into the records, all of it or none. A record that names no kernel, or pins an
 * impossible tiling, is an error. A record replaces the one for its GPU, kernel and shape bucket,
 * unless only the old one is pinned, or only the old one is usable here. The log has a warning for
 * each record that is left out, or is not usable here. */
FG_API fg_status fg_records_import(fg_engine *engine, const char *text, uint64_t size,
                                   const char *name);

/* Pins the problem's tiling, or else today's choice, for its shape bucket on this device. Tuning
 * then leaves it alone, and no new template or compiler makes it stale. With `pinned` 0, removes
 * the record instead. */
FG_API fg_status fg_records_pin(fg_engine *engine, const fg_problem *problem, int32_t device,
                                int32_t pinned);

#ifdef __cplusplus
}
#endif

#endif
