#include "runtime/call.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

// TMA takes 32-bit coordinates, and kernels look up to a few tiles past the end. It also needs
// 16-byte alignment, and strides below 2^40.
#define LARGEST_EXTENT ((INT64_C(1) << 31) - 1024)
#define STRIDE_LIMIT (INT64_C(1) << 40)
enum { ALIGNMENT = 16, AXES = 3 };

#define FIELDS(name) #name, offsetof(fg_args, name), offsetof(fg_args, name##_strides)
const fg_tensor_kind FG_TENSOR_KINDS[FG_TENSORS] = {
    [FG_Q] = {FIELDS(q), .of_keys = false},
    [FG_K] = {FIELDS(k), .of_keys = true},
    [FG_V] = {FIELDS(v), .of_keys = true, .of_values = true},
    [FG_O] = {FIELDS(o), .of_values = true, .written = {true, false}},
    [FG_LSE] = {FIELDS(lse), .statistic = true, .written = {true, false},
                .optional = {true, false}},
    [FG_D_O] = {FIELDS(d_o), .of_values = true, .gradient = true},
    [FG_D_LSE] = {FIELDS(d_lse), .statistic = true, .gradient = true, .optional = {false, true}},
    [FG_DQ] = {FIELDS(dq), .gradient = true, .written = {false, true}},
    [FG_DK] = {FIELDS(dk), .of_keys = true, .gradient = true, .written = {false, true}},
    [FG_DV] = {FIELDS(dv), .of_keys = true, .of_values = true, .gradient = true,
               .written = {false, true}},
};

static const char *const AXIS_NAMES[AXES] = {"batch", "row", "head"};

int fg_tensor_width(const fg_request *request, fg_tensor_id id) {
    const fg_tensor_kind *kind = &FG_TENSOR_KINDS[id];
    return kind->statistic ? 1 : kind->of_values ? request->d_v : request->d_qk;
}

static fg_status check_extent(const char *field, int64_t value) {
    if (value >= 0 && value <= LARGEST_EXTENT) return FG_OK;
    return FG_FAIL(value < 0 ? FG_ERROR_INVALID : FG_ERROR_UNSUPPORTED,
                   "%s is %" PRId64 "; allowed: 0 to %" PRId64, field, value, LARGEST_EXTENT);
}

fg_status fg_call_read_shape(const fg_request *request, const fg_args *args, fg_call *call) {
    fg_args *a = &call->args;
    FG_TRY(fg_read_struct(a, sizeof *a, args, FG_THROUGH(fg_args, dv_strides), "fg_args"));
    if (a->heads_kv == 0) a->heads_kv = a->heads;
    FG_TRY(check_extent("batch", a->batch));
    FG_TRY(check_extent("heads", a->heads));
    FG_TRY(check_extent("heads_kv", a->heads_kv));
    FG_TRY(check_extent("len_q", a->len_q));
    FG_TRY(check_extent("len_k", a->len_k));
    if (a->heads_kv > a->heads || (a->heads && a->heads % a->heads_kv)) {
        return FG_FAIL(FG_ERROR_INVALID, "heads_kv is %" PRId64 "; it must divide heads, %" PRId64,
                       a->heads_kv, a->heads);
    }
    const double rows = (double)(a->len_q > a->len_k ? a->len_q : a->len_k) + 256;
    const double all_rows =
        (double)a->batch * 256 + rows * (request->packed ? 1 : (double)a->batch);
    // No memory holds that much. Below it, one sequence has under 2^32 tiles, and sizes fit 64
    // bits.
    if (rows * (double)a->heads > 0x1p37 || all_rows * (double)a->heads > 0x1p48) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "heads times len_q or len_k is above 2^37, or batch "
                                             "times that is above 2^48");
    }
    call->queries = (fg_side){(uintptr_t)a->cu_seqlens_q, (int)a->len_q, (int)a->heads};
    call->keys = (fg_side){(uintptr_t)a->cu_seqlens_k, (int)a->len_k, (int)a->heads_kv};
    return FG_OK;
}

static fg_status check_offsets(const fg_request *request, const fg_call *call, const char *field,
                               unsigned long long address) {
    if (!request->packed && address) {
        return FG_FAIL(FG_ERROR_INVALID, "%s is set, but the plan's layout is not FG_LAYOUT_PACKED",
                       field);
    }
    if (request->packed && !address && (call->args.len_q || call->args.len_k)) {
        return FG_FAIL(FG_ERROR_INVALID, "%s is NULL, but the plan's layout is packed", field);
    }
    if (address % sizeof(int32_t)) {
        return FG_FAIL(FG_ERROR_INVALID, "%s is %#llx; it must be aligned to 4 bytes", field,
                       address);
    }
    return FG_OK;
}

// Whether each axis, taken in order of stride, steps over all that the ones before it cover.
static bool is_disjoint(const int64_t strides[AXES], const int64_t extents[AXES], int width) {
    double covered = width;
    bool taken[AXES] = {false};
    for (int round = 0; round < AXES; round++) {
        int axis = -1;
        for (int i = 0; i < AXES; i++) {
            if (!taken[i] && (axis < 0 || strides[i] < strides[axis])) axis = i;
        }
        taken[axis] = true;
        if (extents[axis] == 1) continue;
        if ((double)strides[axis] < covered) return false;
        covered += (double)strides[axis] * (double)(extents[axis] - 1);
    }
    return true;
}

static fg_status check_stride(const fg_tensor_kind *kind, int axis, int64_t stride) {
    const int64_t multiple = kind->statistic ? 1 : ALIGNMENT / 2, limit = STRIDE_LIMIT / 2;
    if (stride >= 0 && stride < limit && stride % multiple == 0) return FG_OK;
    return FG_FAIL(FG_ERROR_UNSUPPORTED,
                   "%s_strides[%d], the %s stride, is %" PRId64 "; allowed: a multiple of %" PRId64
                   " from 0 to below 2^39",
                   kind->name, axis, AXIS_NAMES[axis], stride, multiple);
}

static fg_status read_tensor(const fg_request *request, fg_call *call, fg_tensor_id id) {
    const fg_tensor_kind *kind = &FG_TENSOR_KINDS[id];
    const fg_side *side = kind->of_keys ? &call->keys : &call->queries;
    const int64_t extents[AXES] = {request->packed ? 1 : call->args.batch, side->rows, side->heads};
    const void *pointer;
    const int64_t *given;
    memcpy(&pointer, (const char *)&call->args + kind->pointer_offset, sizeof pointer);
    memcpy(&given, (const char *)&call->args + kind->strides_offset, sizeof given);

    call->tensors[id] = (fg_view){0};
    if (!extents[0] || !extents[1] || !extents[2]) return FG_OK;
    if (kind->gradient && !request->backward) return FG_OK;
    if (!pointer && kind->optional[request->backward]) return FG_OK;
    if (!pointer) return FG_FAIL(FG_ERROR_INVALID, "%s is NULL", kind->name);
    const int item = kind->statistic ? 4 : 2, alignment = kind->statistic ? 4 : ALIGNMENT;
    if ((uintptr_t)pointer % (unsigned)alignment) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "%s is %p; it must be aligned to %d bytes", kind->name,
                       pointer, alignment);
    }

    const int width = fg_tensor_width(request, id);
    int64_t strides[AXES] = {extents[1] * extents[2] * width,
                             kind->statistic ? 1 : extents[2] * width,
                             kind->statistic ? extents[1] : width};
    for (int axis = 0; axis < AXES; axis++) {
        if (given) strides[axis] = given[axis];
        if (extents[axis] == 1) strides[axis] = 0;
        FG_TRY(check_stride(kind, axis, strides[axis]));
    }
    if (kind->written[request->backward] && !is_disjoint(strides, extents, width)) {
        return FG_FAIL(FG_ERROR_INVALID,
                       "%s_strides is {%" PRId64 ", %" PRId64 ", %" PRId64
                       "}, which makes rows of this output overlap",
                       kind->name, strides[0], strides[1], strides[2]);
    }
    call->tensors[id] =
        (fg_view){(uintptr_t)pointer, strides[0] * item, strides[1] * item, strides[2] * item};
    return FG_OK;
}

fg_status fg_call_read_tensors(const fg_request *request, fg_call *call) {
    const fg_args *a = &call->args;
    if (!(fabs(a->scale) <= FLT_MAX)) {
        return FG_FAIL(FG_ERROR_INVALID, "scale is %g; it must be finite as a float", a->scale);
    }
    call->scale = (float)(a->scale != 0 || a->has_scale ? a->scale : 1 / sqrt(request->d_qk));
    FG_TRY(check_offsets(request, call, "cu_seqlens_q", call->queries.offsets));
    FG_TRY(check_offsets(request, call, "cu_seqlens_k", call->keys.offsets));
    for (int id = 0; id < FG_TENSORS; id++) FG_TRY(read_tensor(request, call, (fg_tensor_id)id));
    return FG_OK;
}
