#include "runtime/problem/features.h"

#include "runtime/problem/bindings.h"

fg_status fg_features_bind(const fg_request *request, const fg_inputs *inputs, const fg_call *call,
                           fg_bound *bound) {
    const fg_args *a = &call->args;
    if (request->pass > FG_PASS_DECODE) return FG_OK;
    FG_TRY(fg_arguments_check(request->features, a));
    if ((request->features & FG_SINKS) && !a->sinks)
        return FG_FAIL(FG_ERROR_INVALID, "sinks is NULL");
    if ((uintptr_t)a->sinks % 4 || (uintptr_t)a->d_sinks % 4 || (uintptr_t)a->dropout_offset % 8)
        return FG_FAIL(FG_ERROR_INVALID, "sinks, d_sinks or dropout_offset is misaligned");
    bound->sinks = (uintptr_t)a->sinks, bound->d_sinks = (uintptr_t)a->d_sinks;
    bound->dropout = (fg_dropout){a->dropout_seed, (uintptr_t)a->dropout_offset,
                                  (unsigned)(a->dropout * 0x1p32), (float)(1 / (1 - a->dropout))};
    if (!inputs->count && !a->binding_count) return FG_OK;
    // Without scores, no kernel reads an input, and the tensors may well be empty.
    if (!a->batch || !a->heads || !a->len_q || !a->len_k) return FG_OK;
    return fg_inputs_bind(request, inputs, a, &bound->inputs);
}
