// flashgen pack and flashgen inspect.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/files.h"
#include "cli/output.h"
#include "cli/pack_source.h"
#include "cli/problems.h"

typedef struct tally {
    int kernels, tuned;
} tally;

static void count_kernel(void *user, const fg_kernel_report *kernel) {
    tally *t = user;
    t->kernels++, t->tuned += kernel->tuned == FG_TUNED;
}

static int compile_pack(options *o, void **bytes, uint64_t *size) {
    fg_manifest *manifest;
    int status = options_manifest(o, true, &manifest);
    show_log(FG_LOG_WARNING);
    if (status == EXIT_OK)
        status = outcome_of(fg_pack_build(NULL, manifest, o->texts[GPU], bytes, size));
    fg_manifest_destroy(manifest);
    return status;
}

// Takes in one pack after another.
static int merge_packs(const options *o, void **bytes, uint64_t *size) {
    if (o->narrowed || o->texts[ARCH] || o->texts[GPU])
        return complain(EXIT_USAGE, "packs are merged as they are; leave out the other flags");
    int status = EXIT_OK;
    for (int i = 0; status == EXIT_OK && i < o->word_count; i++) {
        char *next;
        size_t next_size;
        void *before = *bytes;
        status = read_whole(o->words[i], &PACK, &next, &next_size);
        if (status != EXIT_OK) break;
        if (fg_pack_merge(before ? before : next, before ? *size : next_size, next, next_size,
                          bytes, size) != FG_OK)
            status = complain(EXIT_FAILED, "%s: %s", o->words[i], fg_last_error());
        fg_free(before);
        free(next);
    }
    return status;
}

int run_pack(options *o) {
    const char *path = o->texts[OUTPUT], *symbol = o->texts[C_SYMBOL];
    if (!path) return complain(EXIT_USAGE, "say where the pack goes, with -o FILE");
    int status = symbol ? check_symbol(symbol) : EXIT_OK, packs = 0;
    if (status == EXIT_OK) status = check_output(o, path, symbol ? &PACK_SOURCE : &PACK);
    if (status != EXIT_OK) return status;
    for (int i = 0; i < o->word_count; i++) packs += is_marked(o->words[i], &PACK);
    if (packs && packs < o->word_count)
        return complain(EXIT_USAGE, "give manifests to compile or packs to merge, not both");

    void *bytes = NULL;
    uint64_t size = 0;
    tally t = {0};
    status = packs ? merge_packs(o, &bytes, &size) : compile_pack(o, &bytes, &size);
    if (status == EXIT_OK) status = outcome_of(fg_pack_inspect(bytes, size, count_kernel, &t));
    if (status == EXIT_OK)
        status = symbol ? write_as_c(path, symbol, bytes, size) : write_whole(path, bytes, size);
    if (status == EXIT_OK) {
        remark("packed %d kernels, %" PRIu64 " bytes, into %s; %d of %d kernels tuned", t.kernels,
               size, path, t.tuned, t.kernels);
    }
    fg_free(bytes);
    return status;
}

static json_t *deployment_json(const fg_kernel_report *k) {
    json_t *buckets = json_array();
    for (const int32_t *b = k->buckets; b < k->buckets + (size_t)4 * (size_t)k->bucket_count;
         b += 4)
        json_array_append_new(buckets, json_pack("[iiii]", b[0], b[1], b[2], b[3]));
    return json_pack("{s:i s:i s:o? s:b s:o s:s?}", "compiler_version", k->compiler_version,
                     "least_driver_version", k->compiler_version / 1000 * 1000, "tuned",
                     k->tuned == FG_TUNING_UNKNOWN ? NULL : json_boolean(k->tuned == FG_TUNED),
                     "fallback", k->fallback, "buckets", buckets, "variant_name", k->variant_name);
}

static void print_deployment(const fg_kernel_report *k) {
    enum { MOST_SHOWN = 3 };
    print("    %sNVRTC %d.%d, so a driver for CUDA %d or later",
          k->tuned == FG_TUNED     ? "tuned; "
          : k->tuned == FG_UNTUNED ? "untuned; "
                                   : "",
          k->compiler_version / 1000, k->compiler_version % 1000 / 10, k->compiler_version / 1000);
    if (k->variant_name) print("; variant %s", k->variant_name);
    print("\n    for ");
    for (size_t i = 0; i < (size_t)k->bucket_count && i < MOST_SHOWN; i++) {
        const int32_t *b = k->buckets + 4 * i;
        print("%slen_q %d, len_k %d, rows %d, group %d", i ? "; " : "", b[0], b[1], b[2], b[3]);
    }
    if (k->bucket_count > MOST_SHOWN) print("; %d more buckets", k->bucket_count - MOST_SHOWN);
    if (k->fallback) print("%sall shapes that no other lists", k->bucket_count ? "; " : "");
    print("%s\n", k->fallback || k->bucket_count ? "" : "plans that name this tiling");
}

typedef struct inspection {
    const char *path;
    bool json;
} inspection;

static void print_kernel(void *user, const fg_kernel_report *k) {
    const inspection *of = user;
    if (of->json) {
        json_t *object = kernel_json(k);
        json_object_update_new(object, deployment_json(k));
        if (of->path) json_object_set_new(object, "file", json_string(of->path));
        print_json(object);
    } else {
        print("%s  %s  %s\n", k->arch, k->spec, k->tiling);
        print_deployment(k);
    }
}

static int inspect(const options *o, const char *path) {
    char *bytes;
    size_t size;
    int status = read_whole(path, &PACK, &bytes, &size);
    if (status != EXIT_OK) return status;
    tally t = {0};
    inspection of = {o->word_count > 1 ? path : NULL, o->json};
    if (of.path && !o->json) print("%s:\n", path);
    if (fg_pack_inspect(bytes, size, count_kernel, &t) != FG_OK ||
        fg_pack_inspect(bytes, size, print_kernel, &of) != FG_OK)
        status = complain(EXIT_FAILED, "%s: %s", path, fg_last_error());
    if (status == EXIT_OK && !o->json)
        print("%d kernels, %zu bytes, all verified\n", t.kernels, size);
    free(bytes);
    return status;
}

int run_inspect(options *o) {
    if (!o->word_count) return complain(EXIT_USAGE, "name a pack: flashgen inspect FILE...");
    int status = EXIT_OK;
    for (int i = 0; i < o->word_count; i++) {
        if (inspect(o, o->words[i]) != EXIT_OK) status = EXIT_FAILED;
    }
    return status;
}
