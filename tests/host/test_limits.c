// Input that is too large or too deep is refused by name, and what is merely large is taken.
#include <stdio.h>
#include <stdlib.h>

#include "runtime/os/json.h"
#include "tests/host/apart.h"

static char *folder;
static fg_engine *engine;

static int begin(void **state) {
    folder = make_folder();
    return fg_engine_create(
        &(fg_engine_options){.size = sizeof(fg_engine_options), .cache_dir = folder}, &engine);
}

static int end(void **state) {
    fg_engine_destroy(engine);
    remove_folder(folder);
    return 0;
}

// Valid until the next call.
static const char *repeated(const char *head, const char *body, size_t count, const char *tail) {
    static char *text;
    free(text);
    text = malloc(strlen(head) + count * strlen(body) + strlen(tail) + 1);
    char *at = stpcpy(text, head);
    for (size_t i = 0; i < count; i++) at = stpcpy(at, body);
    stpcpy(at, tail);
    return text;
}

static fg_status parse(const char *text) {
    json_t *json;
    const fg_status status = fg_json_parse(text, strlen(text), FG_ERROR_CORRUPT, "it", &json);
    json_decref(json);
    return status;
}

static void json_is_one_shallow_object(void **state) {
    assert_ok(parse(repeated("{\"a\": \"\\\"", "[", 100000, "\"}")));
    assert_refused(parse(repeated("{\"a\": ", "[", 32, "")), FG_ERROR_CORRUPT, "more than 32 deep");
    const char *const wrong[] = {"", "[]", "1", "{},{}", "{}]", "{} x", "{\"a\":1,\"a\":1}", "{"};
    for (size_t i = 0; i < FG_COUNT(wrong); i++)
        assert_int_equal(parse(wrong[i]), FG_ERROR_CORRUPT);
}

static fg_status import(const char *text) {
    return fg_records_import(engine, text, strlen(text), "theirs");
}

static void records_have_limits(void **state) {
    assert_refused(import(repeated("{", " ", 16 << 10, "}")), FG_ERROR_INVALID,
                   "theirs:1: the line is longer than 16384 bytes");
    assert_refused(import(repeated("", "\n", 32 << 20, "\n")), FG_ERROR_UNSUPPORTED,
                   "at most 32 MiB");
}

static void many_records_can_be_merged(void **state) {
    char *text, *exported;
    size_t size;
    FILE *to = open_memstream(&text, &size);
    for (int i = 0; i < 20000; i++) {
        fprintf(to,
                "{\"schema\": 1, \"gpu\": \"%d\", \"arch\": \"sm_90a\", \"spec\": "
                "\"forward-fp16-d8-%016x\", "
                "\"len_q\": 64, \"len_k\": 64, \"rows\": 32768, \"group\": 1, \"tiling\": "
                "\"64x64\", \"pinned\": true}\n",
                i, i);
    }
    fclose(to);
    assert_ok(import(text));
    assert_ok(import(text));
    assert_ok(fg_records_export(engine, &exported));
    assert_true(strcmp(exported, text) == 0);
    free(text), free(exported);
}

static void packs_have_limits(void **state) {
    assert_refused(fg_engine_add_pack(engine, "", UINT64_C(1) << 32), FG_ERROR_UNSUPPORTED,
                   "below 4 GiB");
    assert_refused(fg_engine_add_pack_file(engine, "/dev/zero"), FG_ERROR_IO, "/dev/zero");
    assert_refused(fg_engine_add_pack_file(engine, folder), FG_ERROR_IO, "Is a directory");
}

static fg_status emit(const char *tiling, const char *variant) {
    const fg_problem problem = {.size = sizeof problem,
                                .dtype = FG_DTYPE_F16,
                                .head_dim = 64,
                                .arch = "sm_90a",
                                .tiling = tiling,
                                .variant = variant};
    char *source;
    const fg_status status = fg_emit(engine, &problem, FG_EMIT_CUDA, &source);
    fg_free(source);
    return status;
}

static void strings_of_a_problem_have_limits(void **state) {
    assert_ok(emit(repeated("64x64", " ", 250, ""), NULL));
    assert_refused(emit(repeated("64x64", " ", 251, ""), NULL), FG_ERROR_INVALID, "than 255 bytes");
    assert_refused(emit(NULL, repeated("", " ", 64 << 10, " ")), FG_ERROR_INVALID, "65536 bytes");
}

static fg_status emit_from(const char *text) {
    write_file(folder, "sm90/forward.cu", text);
    setenv("FLASHGEN_TEMPLATE_DIR", folder, 1);
    const fg_status status = emit(NULL, NULL);
    unsetenv("FLASHGEN_TEMPLATE_DIR");
    return status;
}

static void templates_have_limits(void **state) {
    assert_refused(emit_from("//% while true do end"), FG_ERROR_COMPILE, "runs for too long");
    assert_refused(emit_from(repeated("$", "(", 1000, "")), FG_ERROR_COMPILE, "not closed");
    assert_refused(emit_from(repeated("", "//% do\n", 1000, "")), FG_ERROR_COMPILE, "overflow");
    assert_refused(emit_from("$(('x'):rep(1 << 30))"), FG_ERROR_MEMORY, "memory");
    assert_refused(emit_from(repeated("", " ", 1 << 20, " ")), FG_ERROR_COMPILE, "cannot read");
}

// A pattern could keep Lua in one step, where no limit is looked at, for years.
static void manifests_have_no_patterns(void **state) {
    const char text[] = "local s = 'aaaa' s:find('a-a-b')";
    fg_manifest *manifest;
    assert_ok(fg_manifest_create(&manifest));
    assert_refused(fg_manifest_read(manifest, text, strlen(text), NULL), FG_ERROR_INVALID,
                   "'find'");
    fg_manifest_destroy(manifest);
}

static fg_status read_manifest(const char *text) {
    fg_manifest *manifest;
    assert_ok(fg_manifest_create(&manifest));
    const fg_status status = fg_manifest_read(manifest, text, strlen(text), "m.lua");
    fg_manifest_destroy(manifest);
    return status;
}

static void manifests_have_limits(void **state) {
    const char line[] =
        "kernels { arch = 'sm_90a', pass = 'forward', dtype = 'bf16', d = 128, dv = 128, "
        "causal = true, batch = 8, heads = 16, kv_heads = 16, n = 64, nk = 64, }\n";
    assert_ok(read_manifest(repeated("", line, 100000, "")));
    assert_refused(read_manifest("\nfor i = 1, 100001 do kernels { n = i } end"), FG_ERROR_INVALID,
                   "m.lua:2: it lists more than 100000 problems");
    assert_refused(read_manifest("\nwhile true do kernels { D = { 8 }, N = 1, NK = 1, DV = 8, "
                                 "Batch = 1, Heads = 1, Causal = true } end"),
                   FG_ERROR_INVALID, "m.lua:2: it runs for too long; a manifest may take 50");
    assert_refused(read_manifest("local s = 'x' while true do s = s .. s end"), FG_ERROR_INVALID,
                   "m.lua: it takes too much memory; a manifest may take 64 MB");
    assert_ok(read_manifest(repeated("kernels {} --", " ", (32 << 20) - 13, "")));
    assert_refused(read_manifest(repeated("kernels {} --", " ", 40 << 20, "")), FG_ERROR_INVALID,
                   "m.lua is too large: a manifest may take 64 MB");
}

int main(void) {
#define TEST(function) cmocka_unit_test_setup_teardown(function, begin, end)
    const struct CMUnitTest tests[] = {
        TEST(json_is_one_shallow_object),       TEST(records_have_limits),
        TEST(many_records_can_be_merged),       TEST(packs_have_limits),
        TEST(strings_of_a_problem_have_limits), TEST(templates_have_limits),
        TEST(manifests_have_no_patterns),       TEST(manifests_have_limits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
