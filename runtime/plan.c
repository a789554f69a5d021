#include "runtime/plan.h"

#include <stdlib.h>

fg_status fg_plan_create(fg_engine *engine, const fg_problem *problem, int32_t device,
                         fg_plan **plan) {
    FG_REQUIRE(plan);
    *plan = NULL;
    fg_plan made;
    FG_TRY(fg_request_on(problem, device, &made.request, &made.driver, &made.device));

    fg_module *module;
    bool compiled;
    FG_TRY(fg_engine_resolve(&engine));
    FG_TRY(fg_engine_module(engine, &made.request, &module, &compiled));
    FG_TRY(fg_engine_load(engine, module, made.driver, &made.device));
    made.request.variant = made.request.variant_name = NULL;
    made.engine = engine;
    made.module = module;

    *plan = malloc(sizeof **plan);
    if (!*plan) return FG_OUT_OF_MEMORY();
    **plan = made;
    fg_engine_retain(engine);
    return FG_OK;
}

void fg_plan_destroy(fg_plan *plan) {
    if (!plan) return;
    fg_engine_release(plan->engine);
    free(plan);
}

const char *fg_plan_tiling(const fg_plan *plan) { return plan ? plan->module->kernel.tiling : ""; }
