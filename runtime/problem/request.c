#include "runtime/problem/request.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "runtime/problem/spelling.h"

enum { LARGEST_HEAD_DIM = 256, AMPERE = 80, HOPPER = 90, LEAST_SHARED = 48 << 10 };

const char *const FG_PASS_NAMES[FG_PASSES] = {"forward", "backward", "decode", "append", "merge"};
const char *const FG_FEATURE_NAMES[FG_FEATURES] = {"softcap", "alibi",        "bias", "window",
                                                   "chunk",   "mask",         "tree", "sinks",
                                                   "dropout", "bias_gradient"};

static fg_status check_choice(const char *field, int32_t value, int32_t last, const char *allowed) {
    if (value >= 0 && value <= last) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID, "%s is %d; allowed: %s", field, value, allowed);
}

static fg_status check_head_dim(const char *field, int32_t value, int step) {
    if (value > 0 && value <= LARGEST_HEAD_DIM && value % step == 0) return FG_OK;
    return FG_FAIL(value > 0 ? FG_ERROR_UNSUPPORTED : FG_ERROR_INVALID,
                   "%s is %d; allowed: a multiple of %d from %d to %d", field, value, step, step,
                   LARGEST_HEAD_DIM);
}

static fg_status check_dtypes(const fg_problem *p) {
    if (p->dtype == FG_DTYPE_F32 || p->dtype == FG_DTYPE_E4M3) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "dtype is %s; allowed: fp16, bf16",
                       p->dtype == FG_DTYPE_F32 ? "fp32" : "fp8 (e4m3)");
    }
    if (p->dtype != FG_DTYPE_F16 && p->dtype != FG_DTYPE_BF16) {
        return FG_FAIL(FG_ERROR_INVALID, "dtype is %d; allowed: FG_DTYPE_F16, FG_DTYPE_BF16",
                       p->dtype);
    }
    if (p->kv_dtype && p->kv_dtype != p->dtype && p->kv_dtype != FG_DTYPE_E4M3) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "kv_dtype is %d; allowed: dtype, FG_DTYPE_E4M3",
                       p->kv_dtype);
    }
    if (p->bias_dtype && p->bias_dtype != p->dtype && p->bias_dtype != FG_DTYPE_F32) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "bias_dtype is %d; allowed: dtype, FG_DTYPE_F32",
                       p->bias_dtype);
    }
    return FG_OK;
}

static fg_status check_fields(const fg_problem *p) {
    FG_TRY(check_choice("pass", p->pass, FG_PASSES - 1, "FG_PASS_FORWARD to FG_PASS_MERGE"));
    FG_TRY(check_dtypes(p));
    FG_TRY(
        check_choice("layout", p->layout, FG_LAYOUT_PACKED, "FG_LAYOUT_DENSE, FG_LAYOUT_PACKED"));
    FG_TRY(check_choice("causal", p->causal, FG_CAUSAL_TOP_LEFT,
                        "FG_CAUSAL_NONE, FG_CAUSAL_BOTTOM_RIGHT, FG_CAUSAL_TOP_LEFT"));
    FG_TRY(check_choice("deterministic", p->deterministic, 1, "0, 1"));
    FG_TRY(check_choice("kv_cache", p->kv_cache, 1, "0, 1"));
    FG_TRY(check_choice("batch_invariant", p->batch_invariant, 1, "0, 1"));
    if (p->features >> FG_FEATURES) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "features is %#x; flashgen " FG_VERSION " knows %#x",
                       p->features, (1U << FG_FEATURES) - 1);
    }
    if (p->shared_limit && p->shared_limit < LEAST_SHARED) {
        return FG_FAIL(FG_ERROR_INVALID, "shared_limit is %d; allowed: 0, or %d and more",
                       p->shared_limit, LEAST_SHARED);
    }
    if (p->variant && strnlen(p->variant, FG_LARGEST_VARIANT + 1) > FG_LARGEST_VARIANT)
        return FG_FAIL(FG_ERROR_INVALID, "variant is longer than %d bytes", FG_LARGEST_VARIANT);
    return FG_OK;
}

static fg_status check_combination(const fg_request *r) {
    const char *why = NULL;
    if (r->cached && r->pass == FG_PASS_BACKWARD) why = "backward cannot read a KV cache";
    if (r->fp8 && !r->cached) why = "kv_dtype is e4m3, which needs kv_cache";
    if (r->cached && (r->features & FG_DROPOUT)) why = "dropout does not work with a KV cache";
    if ((r->features & FG_BIAS_GRADIENT) && !(r->features & FG_BIAS))
        why = "FG_BIAS_GRADIENT needs FG_BIAS";
    if ((r->features & FG_TREE) && (r->features & (FG_WINDOW | FG_CHUNK | FG_ALIBI)))
        why =
            "a tree does not combine with a window, chunks or ALiBi, which count by row, not depth";
    return why ? FG_FAIL(FG_ERROR_UNSUPPORTED, "%s", why) : FG_OK;
}

// Every target but Hopper gets plain code, which later GPUs of its major version run too.
static fg_status aim(fg_request *request, long capability) {
    if (request->needs_sm90 && capability != HOPPER) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "family is sm90, which does not run on sm_%ld",
                       capability);
    }
    snprintf(request->arch, sizeof request->arch, "sm_%d%s", (int)capability,
             capability == HOPPER ? "a" : "");
    return FG_OK;
}

static fg_status read_target(const fg_problem *p, fg_request *request) {
    if (p->family && *p->family) {
        request->force_sm80 = strcasecmp(p->family, "sm80") == 0;
        request->needs_sm90 = strcasecmp(p->family, "sm90") == 0;
        if (!request->force_sm80 && !request->needs_sm90)
            return FG_FAIL(FG_ERROR_INVALID, "family is '%.40s'; allowed: sm80, sm90", p->family);
    }
    if (!p->arch || !*p->arch) return FG_OK;
    char *end = NULL;
    const bool named = strncasecmp(p->arch, "sm_", 3) == 0;
    const long capability = named ? strtol(p->arch + 3, &end, 10) : 0;
    if (capability < AMPERE || capability > 999 ||
        (*end && (capability != HOPPER || strcasecmp(end, "a") != 0))) {
        return FG_FAIL(named ? FG_ERROR_UNSUPPORTED : FG_ERROR_INVALID,
                       "arch is '%.40s'; allowed: sm_80 or later, such as sm_86, sm_90a or sm_120",
                       p->arch);
    }
    return aim(request, capability);
}

static fg_status read_tiling(const char *tiling, fg_request *request) {
    if (snprintf(request->tiling, FG_TILING_BYTES, "%s", tiling ? tiling : "") >= FG_TILING_BYTES)
        return FG_FAIL(FG_ERROR_INVALID, "tiling is longer than %d bytes", FG_TILING_BYTES - 1);
    if (request->tiling[strspn(
            request->tiling,
            "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_=, ")]) {
        return FG_FAIL(FG_ERROR_INVALID, "tiling is '%s'; it should read like 128x64,stages=2",
                       request->tiling);
    }
    return FG_OK;
}

fg_status fg_problem_read(const fg_problem *theirs, fg_problem *problem) {
    return fg_read_struct(problem, sizeof *problem, theirs, FG_THROUGH(fg_problem, arch),
                          "fg_problem");
}

fg_status fg_problem_copy(const fg_problem *theirs, fg_problem **copy) {
    fg_problem p;
    FG_TRY(fg_problem_read(theirs, &p));
    p.size = sizeof p;
    const char **strings[] = {&p.tiling, &p.arch, &p.family, &p.variant, &p.variant_name};
    size_t bytes = sizeof p;
    for (size_t i = 0; i < FG_COUNT(strings); i++)
        bytes += *strings[i] ? strlen(*strings[i]) + 1 : 0;
    *copy = malloc(bytes);
    if (!*copy) return FG_OUT_OF_MEMORY();
    char *end = (char *)(*copy + 1);
    for (size_t i = 0; i < FG_COUNT(strings); i++) {
        const char *text = *strings[i];
        if (!text) continue;
        *strings[i] = end;
        end = stpcpy(end, text) + 1;
    }
    **copy = p;
    return FG_OK;
}

// What cannot change a pass's kernels is left out, so that one problem serves several passes.
fg_status fg_request_from(const fg_problem *problem, fg_request *request) {
    fg_problem p;
    FG_TRY(fg_problem_read(problem, &p));
    FG_TRY(check_fields(&p));
    const bool backward = p.pass == FG_PASS_BACKWARD, merge = p.pass == FG_PASS_MERGE,
               attends = p.pass <= FG_PASS_DECODE;
    *request = (fg_request){
        .pass = p.pass,
        .dtype = p.dtype,
        .d_qk = merge && p.head_dim_v ? p.head_dim_v : p.head_dim,
        .d_v = p.head_dim_v ? p.head_dim_v : p.head_dim,
        .causal = attends && p.causal != FG_CAUSAL_NONE,
        .packed = p.layout == FG_LAYOUT_PACKED,
        .deterministic = backward && (p.deterministic || p.batch_invariant),
        .cached = !merge && (p.kv_cache || p.pass >= FG_PASS_DECODE),
        .fp8 = !merge && p.kv_dtype == FG_DTYPE_E4M3,
        .invariant = attends && p.batch_invariant,
        .features = attends ? p.features : 0,
        .wide_bias = attends && (p.features & FG_BIAS) && p.bias_dtype == FG_DTYPE_F32,
        .variant = attends ? p.variant : NULL,
        .variant_name = p.variant_name ? p.variant_name : "variant",
        .shared_limit = p.shared_limit,
        .top_left = p.causal == FG_CAUSAL_TOP_LEFT,
    };
    FG_TRY(check_head_dim("head_dim", request->d_qk, request->fp8 ? 16 : 8));
    FG_TRY(check_head_dim("head_dim_v", request->d_v, request->fp8 ? 16 : 8));
    FG_TRY(check_combination(request));
    if (!backward) request->features &= ~(uint32_t)FG_BIAS_GRADIENT;
    FG_TRY(read_target(&p, request));
    FG_TRY(fg_shape_from(&p, &request->shape));
    FG_TRY(read_tiling(p.tiling, request));
    request->bucket = fg_bucket_of(&request->shape, request->cached);
    return fg_request_name(request);
}

fg_status fg_request_target(fg_request *request, const fg_device *device) {
    if (device->capability < AMPERE) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED,
                       "device %d is sm_%d, and flashgen's kernels need sm_80 (Ampere) or later",
                       device->handle, device->capability);
    }
    if (*request->arch && fg_request_capability(request) != device->capability) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "arch is %s, but device %d is sm_%d", request->arch,
                       device->handle, device->capability);
    }
    snprintf(request->gpu, sizeof request->gpu, "%s", device->name);
    return aim(request, device->capability);
}

fg_status fg_request_on(const fg_problem *problem, int32_t ordinal, fg_request *request,
                        const fg_driver **driver, fg_device *device) {
    FG_TRY(fg_request_from(problem, request));
    FG_TRY(fg_driver_get(driver));
    FG_TRY(fg_device_query(*driver, ordinal, device));
    return fg_request_target(request, device);
}

const char *fg_request_arch(const fg_request *request) {
    return *request->arch ? request->arch : "sm_90a";
}

fg_status fg_request_settle(fg_request *request) {
    if (*request->arch) return FG_OK;
    const fg_driver *driver;
    fg_device device;
    if (fg_driver_get(&driver) == FG_OK &&
        fg_device_query(driver, FG_CURRENT_DEVICE, &device) == FG_OK) {
        return fg_request_target(request, &device);
    }
    return aim(request, HOPPER);
}

int fg_request_capability(const fg_request *request) {
    return (int)strtol(fg_request_arch(request) + 3, NULL, 10);
}

bool fg_request_same(const fg_request *a, const fg_request *b) {
    return strcmp(a->spec, b->spec) == 0 && strcmp(a->arch, b->arch) == 0 &&
           strcmp(a->gpu, b->gpu) == 0 && strcmp(a->tiling, b->tiling) == 0 &&
           fg_bucket_same(a->bucket, b->bucket);
}
