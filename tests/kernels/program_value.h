// Asks a plan's launch program for one of its values.
#ifndef TESTS_PROGRAM_VALUE_H
#define TESTS_PROGRAM_VALUE_H

#include <stdio.h>
#include <stdlib.h>

#include "runtime/engine/plan.h"
#include "tests/support/harness.h"

// The value of `expression` for a shape and a workspace of that size. The plan's program gets it
// for the size of its tile map, which any shape can be asked for.
static inline int64_t program_value(const fg_plan *plan, const fg_args *args, uint64_t workspace,
                                    const char *expression) {
    char *text;
    fg_program *program;
    assert_true(asprintf(&text, "%s tile_map bytes=%s;", plan->module->kernel.program->text,
                         expression) > 0);
    assert_ok(fg_program_parse(text, FG_ERROR_INVALID, &program));
    fg_variables v = {.top_left = plan->request.top_left,
                      .processors = plan->device.processors,
                      .workspace_bytes = (int64_t)workspace - 256}; // less the room to align
    assert_ok(fg_call_read_shape(&plan->request, args, &v.call));
    v.group = v.call.group;
    fg_code_run(&program->code, FG_BY_SHAPE, &v, program->code.initial);
    const int64_t value = program->code.initial[program->tile_map_bytes].whole;
    fg_program_destroy(program);
    free(text);
    return value;
}

#endif
