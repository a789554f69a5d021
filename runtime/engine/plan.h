#ifndef FG_PLAN_H
#define FG_PLAN_H

#include "runtime/engine/engine.h"
#include "runtime/launch/launcher.h"

struct fg_plan {
    fg_engine *engine;
    const fg_module *module;
    const fg_driver *driver;
    fg_device device;
    fg_request request;
    fg_memo *memo;
    fg_usage *usage; // NULL without a usage log
};

#endif
