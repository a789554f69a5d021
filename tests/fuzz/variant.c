// Variants: one is refused as the caller's mistake, or else gives a kernel and a sound descriptor.
#include "gen/lua/generate.h"
#include "runtime/os/json.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_watch_lua();
    fg_problem problem = fuzz_problem((int32_t)(size % 2));
    problem.variant = fuzz_text(data, size);
    fg_request request;
    fg_generated generated;
    fg_status status = fg_request_from(&problem, &request);
    if (status == FG_OK) status = fg_generate(&request, &generated);
    REQUIRE(status == FG_OK || status == FG_ERROR_INVALID || status == FG_ERROR_MEMORY);
    if (status != FG_OK) return 0;

    json_t *json;
    fg_kernel kernel;
    REQUIRE(fg_json_parse(generated.descriptor, strlen(generated.descriptor), FG_ERROR_COMPILE,
                          "the descriptor", &json) == FG_OK);
    REQUIRE(fg_kernel_from_json(json, &kernel) == FG_OK);
    const char *program = json_string_value(json_object_get(json, "program"));
    REQUIRE(fg_kernel_program(&kernel, program, FG_ERROR_COMPILE) == FG_OK);
    fg_kernel_release(&kernel);
    json_decref(json);
    fg_generated_release(&generated);
    return 0;
}
