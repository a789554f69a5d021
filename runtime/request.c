#include "runtime/request.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { LARGEST_HEAD_DIM = 256, HOPPER = 90 };

static fg_status check_choice(const char *field, int32_t value, int32_t last, const char *allowed) {
    if (value >= 0 && value <= last) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID, "%s is %d; allowed: %s", field, value, allowed);
}

static fg_status check_head_dim(const char *field, int32_t value) {
    if (value > 0 && value <= LARGEST_HEAD_DIM && value % 8 == 0) return FG_OK;
    return FG_FAIL(value > 0 ? FG_ERROR_UNSUPPORTED : FG_ERROR_INVALID,
                   "%s is %d; allowed: a multiple of 8 from 8 to %d", field, value,
                   LARGEST_HEAD_DIM);
}

static fg_status read_dtype(int32_t dtype, const char **name) {
    if (dtype == FG_DTYPE_F32 || dtype == FG_DTYPE_E4M3) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "dtype is %s; allowed: fp16, bf16",
                       dtype == FG_DTYPE_F32 ? "fp32" : "fp8 (e4m3)");
    }
    if (dtype != FG_DTYPE_F16 && dtype != FG_DTYPE_BF16) {
        return FG_FAIL(FG_ERROR_INVALID, "dtype is %d; allowed: FG_DTYPE_F16, FG_DTYPE_BF16",
                       dtype);
    }
    *name = dtype == FG_DTYPE_F16 ? "fp16" : "bf16";
    return FG_OK;
}

static fg_status read_arch(const char *arch, fg_request *request) {
    if (!arch || !*arch) return FG_OK;
    if (strcasecmp(arch, "sm_90a") != 0 && strcasecmp(arch, "sm_90") != 0) {
        return FG_FAIL(strncasecmp(arch, "sm_", 3) == 0 ? FG_ERROR_UNSUPPORTED : FG_ERROR_INVALID,
                       "arch is '%.40s'; allowed: sm_90a", arch);
    }
    snprintf(request->arch, sizeof request->arch, "sm_90a");
    return FG_OK;
}

static const int LENGTHS[] = {64, 128, 512, 2048, 8192, 32768}, ROWS[] = {32768, 1048576},
                 GROUPS[] = {1, 8};
_Static_assert(FG_BUCKETS ==
                   FG_COUNT(LENGTHS) * FG_COUNT(LENGTHS) * FG_COUNT(ROWS) * FG_COUNT(GROUPS),
               "");

// The last class takes whatever is larger, too.
static int class_of(double size, const int *bounds, size_t count) {
    size_t i = 0;
    while (i + 1 < count && size > bounds[i]) i++;
    return bounds[i];
}

fg_bucket fg_bucket_number(int i) {
    return (fg_bucket){LENGTHS[i / 24], LENGTHS[i / 4 % 6], ROWS[i / 2 % 2], GROUPS[i % 2]};
}

bool fg_bucket_same(fg_bucket a, fg_bucket b) { return memcmp(&a, &b, sizeof a) == 0; }

static fg_status read_shape(const fg_problem *p, fg_request *request) {
    const struct {
        const char *field;
        int64_t value;
    } sizes[] = {{"batch", p->batch},
                 {"heads", p->heads},
                 {"heads_kv", p->heads_kv},
                 {"len_q", p->len_q},
                 {"len_k", p->len_k}};
    for (size_t i = 0; i < FG_COUNT(sizes); i++) {
        if (sizes[i].value >= 0) continue;
        return FG_FAIL(FG_ERROR_INVALID, "%s is %" PRId64 "; it must not be negative",
                       sizes[i].field, sizes[i].value);
    }
    if (p->heads_kv && p->heads % p->heads_kv) {
        return FG_FAIL(FG_ERROR_INVALID, "heads_kv is %" PRId64 "; it must divide heads, %" PRId64,
                       p->heads_kv, p->heads);
    }
    // What is not known is taken to be large enough to fill a GPU: 2^18 queries in all.
    fg_shape *s = &request->shape;
    s->len_q = p->len_q ? p->len_q : p->len_k ? p->len_k : 4096;
    s->len_k = p->len_k ? p->len_k : s->len_q;
    s->heads = p->heads ? p->heads : p->heads_kv ? p->heads_kv : 16;
    s->heads_kv = p->heads_kv ? p->heads_kv : s->heads;
    s->batch = p->batch ? p->batch : ((1 << 18) - 1) / s->heads / s->len_q + 1;
    request->bucket = (fg_bucket){
        class_of((double)s->len_q, LENGTHS, FG_COUNT(LENGTHS)),
        class_of((double)s->len_k, LENGTHS, FG_COUNT(LENGTHS)),
        class_of((double)s->batch * (double)s->heads * (double)s->len_q, ROWS, FG_COUNT(ROWS)),
        class_of((double)s->heads / (double)s->heads_kv, GROUPS, FG_COUNT(GROUPS))};
    return FG_OK;
}

fg_status fg_problem_read(const fg_problem *theirs, fg_problem *problem) {
    return fg_read_struct(problem, sizeof *problem, theirs, FG_THROUGH(fg_problem, arch),
                          "fg_problem");
}

fg_status fg_request_from(const fg_problem *problem, fg_request *request) {
    fg_problem p;
    FG_TRY(fg_problem_read(problem, &p));
    *request = (fg_request){
        .backward = p.pass == FG_PASS_BACKWARD,
        .d_qk = p.head_dim,
        .d_v = p.head_dim_v ? p.head_dim_v : p.head_dim,
        .causal = p.causal != FG_CAUSAL_NONE,
        .packed = p.layout == FG_LAYOUT_PACKED,
        .deterministic = p.deterministic && p.pass == FG_PASS_BACKWARD,
        .top_left = p.causal == FG_CAUSAL_TOP_LEFT,
    };
    FG_TRY(check_choice("pass", p.pass, FG_PASS_BACKWARD, "FG_PASS_FORWARD, FG_PASS_BACKWARD"));
    FG_TRY(read_dtype(p.dtype, &request->dtype));
    FG_TRY(check_choice("layout", p.layout, FG_LAYOUT_PACKED, "FG_LAYOUT_DENSE, FG_LAYOUT_PACKED"));
    FG_TRY(check_choice("causal", p.causal, FG_CAUSAL_TOP_LEFT,
                        "FG_CAUSAL_NONE, FG_CAUSAL_BOTTOM_RIGHT, FG_CAUSAL_TOP_LEFT"));
    FG_TRY(check_choice("deterministic", p.deterministic, 1, "0, 1"));
    FG_TRY(check_head_dim("head_dim", request->d_qk));
    FG_TRY(check_head_dim("head_dim_v", request->d_v));
    FG_TRY(read_arch(p.arch, request));
    FG_TRY(read_shape(&p, request));
    if (snprintf(request->tiling, FG_TILING_BYTES, "%s", p.tiling ? p.tiling : "") >=
        FG_TILING_BYTES) {
        return FG_FAIL(FG_ERROR_INVALID, "tiling is longer than %d bytes", FG_TILING_BYTES - 1);
    }
    if (request->tiling[strspn(
            request->tiling,
            "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_=, ")]) {
        return FG_FAIL(FG_ERROR_INVALID, "tiling is '%s'; it should read like 128x64,stages=2",
                       request->tiling);
    }

    char v_dim[16] = "";
    if (request->d_v != request->d_qk) snprintf(v_dim, sizeof v_dim, "v%d", request->d_v);
    snprintf(request->spec, sizeof request->spec, "%s-%s-d%d%s%s%s%s",
             request->backward ? "backward" : "forward", request->dtype, request->d_qk, v_dim,
             request->causal ? "-causal" : "", request->packed ? "-packed" : "",
             request->deterministic ? "-deterministic" : "");
    return FG_OK;
}

fg_status fg_request_target(fg_request *request, const fg_device *device) {
    if (device->capability != HOPPER) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED,
                       "device %d is sm_%d, and flashgen's kernels need sm_90a (H100, H200)",
                       device->handle, device->capability);
    }
    snprintf(request->gpu, sizeof request->gpu, "%s", device->name);
    return read_arch("sm_90a", request);
}

fg_status fg_request_on(const fg_problem *problem, int32_t ordinal, fg_request *request,
                        const fg_driver **driver, fg_device *device) {
    FG_TRY(fg_request_from(problem, request));
    FG_TRY(fg_driver_get(driver));
    FG_TRY(fg_device_query(*driver, ordinal, device));
    return fg_request_target(request, device);
}

void fg_request_spell(const fg_request *r, bool lua, char *text, size_t room) {
    const char *pass = r->backward ? "backward" : "forward";
    const fg_shape *s = &r->shape;
    if (lua) {
        snprintf(text, room,
                 "arch = '%s', pass = '%s', dtype = '%s', d = %d, dv = %d,%s%s%s tile = [[%s]], "
                 "batch = %" PRId64 ", heads = %" PRId64 ", kv_heads = %" PRId64 ", n = %" PRId64
                 ", nk = %" PRId64,
                 r->arch, pass, r->dtype, r->d_qk, r->d_v, r->causal ? " causal = true," : "",
                 r->packed ? " packed = true," : "",
                 r->deterministic ? " deterministic = true," : "", r->tiling, s->batch, s->heads,
                 s->heads_kv, s->len_q, s->len_k);
        return;
    }
    snprintf(text, room, "--arch %s --pass %s --dtype %s --d %d --dv %d%s%s%s%s%s", r->arch, pass,
             r->dtype, r->d_qk, r->d_v, r->causal ? " --causal" : "", r->packed ? " --packed" : "",
             r->deterministic ? " --deterministic" : "", *r->tiling ? " --tile " : "", r->tiling);
}

bool fg_request_same(const fg_request *a, const fg_request *b) {
    return strcmp(a->spec, b->spec) == 0 && strcmp(a->arch, b->arch) == 0 &&
           strcmp(a->gpu, b->gpu) == 0 && strcmp(a->tiling, b->tiling) == 0 &&
           fg_bucket_same(a->bucket, b->bucket);
}
