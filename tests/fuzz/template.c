// Templates: the input takes the place of the forward kernel's.
#include "runtime/os/file.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_watch_lua();
    char path[PATH_MAX], *source;
    if (!getenv("FLASHGEN_TEMPLATE_DIR")) setenv("FLASHGEN_TEMPLATE_DIR", fuzz_folder(), 1);
    REQUIRE(fg_file_path(fuzz_folder(), "sm90/forward.cu", "", path));
    REQUIRE(fg_file_publish(path, data, size));
    const fg_problem problem = fuzz_problem(FG_PASS_FORWARD);
    const fg_status status = fg_emit(fuzz_engine(), &problem, FG_EMIT_CUDA, &source);
    REQUIRE(status == FG_OK ? source != NULL
                            : status == FG_ERROR_COMPILE || status == FG_ERROR_MEMORY);
    fg_free(source);
    return 0;
}
