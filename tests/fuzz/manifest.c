// Manifests: one adds problems, or is refused as the caller's mistake and adds none.
#include "gen/pack/manifest.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_watch_lua();
    fg_manifest *manifest;
    REQUIRE(fg_manifest_create(&manifest) == FG_OK);
    const fg_status status = fg_manifest_read(manifest, (const char *)data, size, NULL);
    REQUIRE(status != FG_ERROR_COMPILE && (status == FG_OK) == (manifest->count > 0));
    fg_manifest_destroy(manifest);
    return 0;
}
