// Tiling strings. Packs read them in C and the templates in Lua, and the two must agree.
#include "runtime/problem/tiling.h"
#include "gen/lua/generate.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_watch_lua();
    fg_problem problem = fuzz_problem((int32_t)(size % 2));
    problem.tiling = fuzz_text(data, size);
    fg_knobs knobs;
    const bool parsed = fg_tiling_parse(problem.tiling, &knobs);

    fg_request request;
    char full[FG_TILING_BYTES];
    fg_status status = fg_request_from(&problem, &request);
    if (status == FG_OK) status = fg_complete_tiling(&request, full);
    REQUIRE(status == FG_OK || status == FG_ERROR_INVALID);
    if (status == FG_OK) REQUIRE(parsed && fg_tiling_agrees(full, problem.tiling));
    return 0;
}
