// What a plan says of its variant's inputs.
#include <string.h>

#include "runtime/plan.h"

fg_status fg_plan_input(const fg_plan *plan, const char *name, fg_input_report *report) {
    static const int32_t DTYPES[] = {
        [FG_INPUT_INT] = FG_DTYPE_I32,   [FG_INPUT_FLOAT] = FG_DTYPE_F32,
        [FG_INPUT_BYTE] = FG_DTYPE_U8,   [FG_INPUT_F16] = FG_DTYPE_F16,
        [FG_INPUT_BF16] = FG_DTYPE_BF16, [FG_INPUT_LONG] = FG_DTYPE_I64};
    FG_REQUIRE(plan);
    FG_REQUIRE(name);
    FG_TRY(fg_check_struct(report, FG_THROUGH(fg_input_report, gradient), "fg_input_report"));
    const fg_inputs *inputs = &plan->module->kernel.inputs;
    for (const fg_input *in = inputs->of; in < inputs->of + inputs->count; in++) {
        if (*name == '.' || strcmp(in->name, name) != 0) continue;
        const fg_input_report ours = {sizeof ours, DTYPES[in->type], in->rank, in->gradient};
        fg_write_struct(report, &ours, sizeof ours);
        return FG_OK;
    }
    return FG_FAIL(FG_ERROR_INVALID, "the plan's variant declares no '%.60s'", name);
}
