/* flashgen: exact attention kernels, generated and compiled at run time.
 *
 * Describe a problem, plan it once, and execute the plan at any shape:
 *
 *     fg_problem problem = {.size = sizeof problem, .dtype = FG_DTYPE_BF16, .head_dim = 128};
 *     fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &plan);
 *     fg_args args = {.size = sizeof args, .batch = 4, .heads = 16, .len_q = n, .len_k = n,
 *                     .q = q, .k = k, .v = v, .o = o};
 *     fg_execute(plan, &args, stream);
 *
 * Every struct begins with its size and only ever grows. Zero the fields that you do not set.
 * All functions are thread-safe. None prints, exits or aborts.
 */
#ifndef FLASHGEN_FLASHGEN_H
#define FLASHGEN_FLASHGEN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FG_API __attribute__((visibility("default")))

/* The library's version, as "major.minor.patch". */
FG_API const char *fg_version(void);

/* ---- Errors ---- */

typedef int32_t fg_status;
enum {
    FG_OK = 0,
    FG_ERROR_INVALID = 1,     /* an argument is wrong */
    FG_ERROR_UNSUPPORTED = 2, /* the request makes sense, but flashgen cannot serve it */
    FG_ERROR_NO_KERNEL = 3,   /* no stored kernel fits, and none can be compiled here */
    FG_ERROR_COMPILE = 4,     /* a template or NVRTC failed */
    FG_ERROR_CORRUPT = 5,     /* a stored file is damaged */
    FG_ERROR_DRIVER = 6,      /* there is no CUDA driver or GPU, or a driver call failed */
    FG_ERROR_MEMORY = 7,
    FG_ERROR_IO = 8
};

FG_API const char *fg_status_name(fg_status status);

/* Why the last call that failed on this thread did. Valid until the thread's next call. */
FG_API const char *fg_last_error(void);

/* ---- Engines ---- */

/* Holds loaded kernels and the cache settings. Wherever an engine is asked for, NULL means the
 * process's default one, which lasts as long as the process. */
typedef struct fg_engine fg_engine;

typedef struct fg_engine_options {
    uint32_t size;
    int32_t no_disk_cache;
    int32_t packs_only; /* never compile; $FLASHGEN_PACKS_ONLY=1 does the same */
    int32_t reserved;

    /* For compiled kernels and tuning records.
     * NULL: $FLASHGEN_CACHE_DIR, else flashgen in the XDG cache folder. */
    const char *cache_dir;

    /* A manifest to which each kind of plan is added, for `flashgen pack` and `flashgen tune`.
     * NULL: $FLASHGEN_USAGE_LOG, else none. */
    const char *usage_log;
} fg_engine_options;

/* `options` may be NULL. The packs in $FLASHGEN_PACKS, paths split by colons, are added at once. */
FG_API fg_status fg_engine_create(const fg_engine_options *options, fg_engine **engine);

/* Kernels are unloaded once the engine and all its plans are destroyed. No launch or CUDA graph
 * may use them after that. */
FG_API void fg_engine_destroy(fg_engine *engine);

/* Verifies a pack and keeps a copy of it. Plans try an engine's packs in the order of their adding,
 * before they compile. A pack is executable code: add only those that you trust. */
FG_API fg_status fg_engine_add_pack(fg_engine *engine, const void *bytes, uint64_t size);
FG_API fg_status fg_engine_add_pack_file(fg_engine *engine, const char *path);

/* ---- Plans ---- */

enum { FG_PASS_FORWARD = 0, FG_PASS_BACKWARD = 1 };

/* The last two are refused as unsupported. */
enum { FG_DTYPE_F16 = 1, FG_DTYPE_BF16 = 2, FG_DTYPE_F32 = 3, FG_DTYPE_E4M3 = 4 };

enum {
    FG_CAUSAL_NONE = 0,
    FG_CAUSAL_BOTTOM_RIGHT = 1, /* query i sees the keys up to i + len_k - len_q */
    FG_CAUSAL_TOP_LEFT = 2      /* query i sees the keys up to i */
};

enum {
    FG_LAYOUT_DENSE = 0, /* all sequences have the same lengths */
    FG_LAYOUT_PACKED = 1 /* sequences lie end to end, and cu_seqlens says where */
};

typedef struct fg_problem {
    uint32_t size;
    int32_t pass;
    int32_t dtype;
    int32_t layout;
    int32_t causal;
    int32_t deterministic; /* backward gives the same bits on every run; forward always does */
    int32_t head_dim;      /* of Q and K: a multiple of 8, up to 256 */
    int32_t head_dim_v;    /* of V and O; 0: the same */

    /* A typical shape, where known. It only steers the choice of tiling. The lengths are those of
     * one sequence, in packed batches too. */
    int64_t batch, heads, heads_kv, len_q, len_k;

    const char *tiling; /* such as "128x64" or "128x128,chain=0"; NULL: choose */
    const char *arch;   /* such as "sm_90a"; NULL: the device's */
} fg_problem;

/* Kernels for one problem on one device. Immutable, so threads and streams may share it. */
typedef struct fg_plan fg_plan;

/* The device of the calling thread's CUDA context, or device 0 if it has none. */
#define FG_CURRENT_DEVICE (-1)

/* Finds or compiles the kernels, and loads them. `device` is a CUDA device ordinal. */
FG_API fg_status fg_plan_create(fg_engine *engine, const fg_problem *problem, int32_t device,
                                fg_plan **plan);
FG_API void fg_plan_destroy(fg_plan *plan);

/* The plan's tiling in full, as fg_problem.tiling takes it. Valid as long as the plan. */
FG_API const char *fg_plan_tiling(const fg_plan *plan);

/* ---- Execution ---- */

/* The shape and the tensors of one call. Tensors are device pointers.
 *
 * Each tensor has three strides, {batch, row, head}, in elements and in host memory; its last axis
 * is contiguous. NULL strides mean a contiguous [batch, row, head, dim] tensor, or [batch, head,
 * row] for lse and d_lse. Packed tensors have no batch axis, and ignore that stride. Addresses and
 * strides of 16-bit tensors are multiples of 16 bytes. Inputs may have strides of zero.
 *
 * A row that sees no key, or that lies in no packed sequence, gets O = 0, LSE = -inf and zero
 * gradients. */
typedef struct fg_args {
    uint32_t size;
    int32_t has_scale; /* take `scale` as it is, even if it is zero */
    double scale;      /* of the scores; 0 without has_scale: 1 / sqrt(head_dim) */

    int64_t batch;
    int64_t heads;
    int64_t heads_kv;     /* divides heads; 0: the same */
    int64_t len_q, len_k; /* dense: of each sequence; packed: rows of the whole tensor */

    /* Packed only: batch + 1 ascending row offsets each, in device memory. */
    const int32_t *cu_seqlens_q, *cu_seqlens_k;

    /* Device memory for the call's own use, aligned to 16 bytes. It may hold anything, and must
     * not be shared by calls that can run at the same time. Backward needs it. Forward gives the
     * same result without, but may balance its work worse. */
    void *workspace;
    uint64_t workspace_bytes;

    const void *q, *k, *v;
    const int64_t *q_strides, *k_strides, *v_strides;

    /* Forward writes these, and backward reads them. LSE, the natural logarithm of each row's
     * sum of exponentials, may be NULL in forward. */
    void *o;
    float *lse;
    const int64_t *o_strides, *lse_strides;

    /* Backward only. d_lse may be NULL. dq, dk and dv are overwritten. */
    const void *d_o;
    const float *d_lse;
    void *dq, *dk, *dv;
    const int64_t *d_o_strides, *d_lse_strides, *dq_strides, *dk_strides, *dv_strides;
} fg_args;

/* The workspace for this shape, or any that is no larger. Only the shape in `args` is read. */
FG_API fg_status fg_workspace_size(const fg_plan *plan, const fg_args *args, uint64_t *bytes);

/* Validates `args` and enqueues the kernels on `stream`, a CUstream or cudaStream_t. It runs in the
 * stream's context; a default stream means the thread's context, or else the primary one of the
 * plan's device. It never allocates, compiles or synchronises, so a CUDA graph can capture it. */
FG_API fg_status fg_execute(const fg_plan *plan, const fg_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif
