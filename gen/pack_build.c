// From a manifest to a pack: chooses as plans would, and compiles.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gen/manifest.h"
#include "gen/parallel.h"
#include "gen/records.h"
#include "runtime/pack.h"

typedef struct wanted {
    fg_request request; // with its tiling in full
    int weight;         // buckets that chose it
    fg_status status;
    char *message;
} wanted;

typedef struct build {
    fg_engine *engine;
    wanted *kernels;
    fg_pack_entry *entries; // beside them
    size_t count;
} build;

static bool same_kind(const fg_request *a, const fg_request *b) {
    return strcmp(a->spec, b->spec) == 0 && strcmp(a->arch, b->arch) == 0;
}

static fg_status find_or_add(build *b, const fg_request *request, size_t *i) {
    for (*i = 0; *i < b->count; ++*i) {
        const fg_request *known = &b->kernels[*i].request;
        if (same_kind(known, request) && strcmp(known->tiling, request->tiling) == 0) return FG_OK;
    }
    wanted *kernels = reallocarray(b->kernels, b->count + 1, sizeof *kernels);
    if (kernels) b->kernels = kernels;
    fg_pack_entry *entries = reallocarray(b->entries, b->count + 1, sizeof *entries);
    if (entries) b->entries = entries;
    if (!kernels || !entries) return FG_OUT_OF_MEMORY();
    b->kernels[b->count] = (wanted){.request = *request};
    b->entries[b->count++] = (fg_pack_entry){0};
    return FG_OK;
}

// A kernel whose tiling was asked for by name claims no bucket: plans that name it find it anyway.
static fg_status choose(build *b, fg_request request, int bucket) {
    const bool named = *request.tiling;
    request.bucket = fg_bucket_number(bucket);
    fg_records_apply(b->engine, &request);
    FG_TRY(fg_complete_tiling(&request, request.tiling));
    size_t i;
    FG_TRY(find_or_add(b, &request, &i));
    if (!named && !b->entries[i].claims[bucket]) b->kernels[i].weight++;
    b->entries[i].claims[bucket] |= !named;
    return FG_OK;
}

static fg_status choose_all(build *b, const fg_manifest *manifest, const char *gpu) {
    for (const fg_manifest_item *item = manifest->items; item < manifest->items + manifest->count;
         item++) {
        fg_request request = item->request;
        FG_TRY(fg_request_settle(&request));
        snprintf(request.gpu, sizeof request.gpu, "%s", gpu ? gpu : "");
        const bool every_shape = !item->problem->len_q && !*request.tiling;
        for (int bucket = 0; bucket < (request.cached ? FG_BUCKETS : FG_PLAIN_BUCKETS); bucket++) {
            if (every_shape || fg_bucket_same(fg_bucket_number(bucket), request.bucket))
                FG_TRY(choose(b, request, bucket));
        }
    }
    return FG_OK;
}

// The kernel that most buckets chose needs no list of them.
static void mark_fallbacks(build *b) {
    for (size_t i = 0; i < b->count; i++) {
        bool heaviest = true;
        for (size_t j = 0; j < b->count; j++) {
            const int lead = b->kernels[j].weight - b->kernels[i].weight;
            if (same_kind(&b->kernels[i].request, &b->kernels[j].request) &&
                (lead > 0 || (lead == 0 && j < i)))
                heaviest = false;
        }
        if (heaviest) b->entries[i] = (fg_pack_entry){.fallback = true};
    }
}

static void compile_one(void *user, size_t i) {
    const build *b = user;
    wanted *w = &b->kernels[i];
    fg_module *module;
    bool compiled;
    w->status = fg_provide(b->engine, &w->request, &module, &compiled);
    if (w->status == FG_OK)
        b->entries[i].kernel = &module->kernel;
    else
        w->message = strdup(fg_last_error());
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
    fg_status status = choose_all(&b, manifest, gpu);
    if (status == FG_OK) {
        mark_fallbacks(&b);
        fg_parallel(b.count, compile_one, &b);
    }
    for (const wanted *w = b.kernels; w && w < b.kernels + b.count; w++) {
        if (status == FG_OK && w->status != FG_OK)
            status = w->message ? FG_FAIL(w->status, "%s", w->message) : FG_OUT_OF_MEMORY();
        free(w->message);
    }
    size_t written = 0;
    if (status == FG_OK) status = fg_pack_write(b.entries, b.count, bytes, &written);
    *size = written;
    free(b.kernels);
    free(b.entries);
    return status;
}
