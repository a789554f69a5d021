// From a manifest to a pack.
#include <stdlib.h>
#include <string.h>

#include "gen/pack/choice.h"
#include "gen/parallel.h"

typedef struct outcome {
    fg_status status;
    char *message;
} outcome;

typedef struct build {
    fg_engine *engine;
    fg_pack_choice choice;
    outcome *outcomes; // of each kernel
} build;

static void compile_one(void *user, size_t i) {
    const build *b = user;
    fg_module *module;
    bool compiled;
    b->outcomes[i].status = fg_provide(b->engine, &b->choice.requests[i], &module, &compiled);
    if (b->outcomes[i].status == FG_OK)
        b->choice.entries[i].kernel = &module->kernel;
    else
        b->outcomes[i].message = strdup(fg_last_error());
}

static fg_status compile_all(build *b) {
    b->outcomes = calloc(b->choice.count, sizeof *b->outcomes);
    if (!b->outcomes) return FG_OUT_OF_MEMORY();
    fg_parallel(b->choice.count, compile_one, b);
    fg_status status = FG_OK;
    for (const outcome *o = b->outcomes; o < b->outcomes + b->choice.count; o++) {
        if (status == FG_OK && o->status != FG_OK)
            status = o->message ? FG_FAIL(o->status, "%s", o->message) : FG_OUT_OF_MEMORY();
        free(o->message);
    }
    free(b->outcomes);
    return status;
}

fg_status fg_pack_build(fg_engine *engine, const fg_manifest *manifest, const char *gpu,
                        void **bytes, uint64_t *size) {
    FG_REQUIRE(manifest);
    FG_REQUIRE(bytes);
    FG_REQUIRE(size);
    *bytes = NULL;
    if (manifest->count == 0) return FG_FAIL(FG_ERROR_INVALID, "the manifest lists no kernels");
    FG_TRY(fg_engine_resolve(&engine));
    build b = {.engine = engine};
    fg_status status = fg_pack_choose(engine, manifest, gpu, &b.choice);
    if (status == FG_OK) status = compile_all(&b);
    if (status == FG_OK) fg_pack_mark_fallbacks(b.choice.entries, b.choice.count);
    size_t written = 0;
    if (status == FG_OK) status = fg_pack_write(b.choice.entries, b.choice.count, bytes, &written);
    *size = written;
    free(b.choice.requests);
    free(b.choice.entries);
    return status;
}
