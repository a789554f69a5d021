// From templates to source: the template language, tilings as text, and NVRTC's errors.
#include <stdlib.h>
#include <string.h>

#include "gen/lua/sources.h"
#include "tests/support/harness.h"

static char *folder, *text;

static int begin(void **state) {
    folder = make_folder();
    return setenv("FLASHGEN_TEMPLATE_DIR", folder, 1);
}

static int end(void **state) {
    remove_folder(folder);
    fg_free(text);
    text = NULL;
    return 0;
}

static fg_status emit(int32_t format, const char *tiling) {
    const fg_problem problem = {.size = sizeof problem,
                                .dtype = FG_DTYPE_BF16,
                                .head_dim = 128,
                                .tiling = tiling,
                                .arch = "sm_90a"};
    fg_free(text);
    return fg_emit(NULL, &problem, format, &text);
}

static fg_status render(const char *template) {
    write_file(folder, "sm90/forward.cu", template);
    return emit(FG_EMIT_CUDA, NULL);
}

static void source_is_self_contained_and_reproducible(void **state) {
    assert_ok(emit(FG_EMIT_CUDA, NULL));
    char *first = strdup(text);
    assert_contains(text, "// forward-bf16-d128, for sm_90a, tiling 128x128,");
    assert_null(strstr(text, "#include"));
    for (int i = 0; i < 5; i++) {
        assert_ok(emit(FG_EMIT_CUDA, NULL));
        assert_string_equal(text, first);
    }
    free(first);
    assert_ok(emit(FG_EMIT_PTX, NULL));
    assert_contains(text, "wgmma.mma_async");
    assert_contains(text, "cp.async.bulk.tensor");
}

static void only_the_ptx_folder_has_inline_ptx(void **state) {
    for (const fg_source *source = FG_SOURCES; source->name; source++) {
        const char *t = (const char *)source->text;
        if (strncmp(source->name, "ptx/", 4) == 0) continue;
        if (strstr(t, "asm(") || strstr(t, "asm volatile"))
            fail_msg("%s has inline PTX", source->name);
    }
}

static void templates_substitute_select_and_repeat(void **state) {
    write_file(folder, "part.cuh", "part\r\n");
    assert_ok(render("a $(spec.d_qk // (1 + 1)) $(spec.causal) \"\\\n"
                     "  //% for i = 1, 2 do\n$(i)\n//% include 'part.cuh'\n//% end\nz"));
    assert_string_equal(text, "#line 1 \"sm90/forward.cu\"\na 64 false \"\\\n"
                              "#line 3 \"sm90/forward.cu\"\n1\n#line 1 \"part.cuh\"\npart\n"
                              "#line 3 \"sm90/forward.cu\"\n2\n#line 6 \"sm90/forward.cu\"\nz\n");
}

static void what_a_source_does_not_use_is_left_out(void **state) {
    write_file(folder, "part.cuh", "// All of this goes.\n\nDEVICE void idle() {}\n");
    assert_ok(render("//% include 'part.cuh'\n"
                     "constexpr bool OFF = false, ON = true;\n"
                     "// Goes with its function.\n"
                     "template <int N>\n"
                     "DEVICE void unreached(int x = {}) {\n"
                     "    idle(\"}\");\n"
                     "}\n"
                     "struct Used {\n"
                     "    DEVICE Used() : x{0} {}\n"
                     "    DEVICE void spare() {}\n"
                     "    DEVICE void operator()() {}\n"
                     "};\n"
                     "void kernel() {\n"
                     "    if constexpr (OFF) unreached<1>();\n"
                     "    if constexpr (ON) Used(); // not spare()\n"
                     "    if (x)\n"
                     "        if constexpr (OFF) a();\n"
                     "    if constexpr (OFF) b();\n"
                     "    else c();\n"
                     "}"));
    assert_string_equal(text, "#line 2 \"sm90/forward.cu\"\n"
                              "constexpr bool OFF = false, ON = true;\n"
                              "#line 8 \"sm90/forward.cu\"\n"
                              "struct Used {\n"
                              "    DEVICE Used() : x{0} {}\n"
                              "#line 11 \"sm90/forward.cu\"\n"
                              "    DEVICE void operator()() {}\n"
                              "};\n"
                              "void kernel() {\n"
                              "#line 15 \"sm90/forward.cu\"\n"
                              "    if constexpr (ON) Used(); // not spare()\n"
                              "    if (x)\n"
                              "        if constexpr (OFF) a();\n"
                              "    if constexpr (OFF) b();\n"
                              "    else c();\n"
                              "}\n");
}

static void template_mistakes_cite_their_line(void **state) {
    assert_refused(render("\n$(nothing)"), FG_ERROR_COMPILE,
                   "sm90/forward.cu:2: undefined name 'nothing'");
    assert_refused(render("\n\n//% if tiling.chian then end"), FG_ERROR_COMPILE,
                   "forward.cu:3: tiling has no field 'chian'");
    assert_refused(render("$(128 / 2)"), FG_ERROR_COMPILE, "forward.cu:1: $(...) gave 64.0");
    assert_refused(render("$(1"), FG_ERROR_COMPILE, "forward.cu:1: $( is not closed");
    assert_refused(render("//% if then"), FG_ERROR_COMPILE, "forward.cu:1:");
    assert_refused(render("//% include 'gone.cuh'"), FG_ERROR_COMPILE,
                   "no template named 'gone.cuh'");
    assert_refused(render("//% io.open('x')"), FG_ERROR_COMPILE, "undefined name 'io'");
    assert_int_equal(render("$(('x'):rep(1 << 30))"), FG_ERROR_MEMORY);
}

static void a_compile_error_brings_the_log(void **state) {
    write_file(folder, "sm90/forward.cu", "//% if true then\nint x = ;\n//% end\n");
    assert_refused(emit(FG_EMIT_PTX, NULL), FG_ERROR_COMPILE, "sm90/forward.cu(2): error");
}

static void tilings_are_read_leniently(void **state) {
    assert_ok(emit(FG_EMIT_CUDA, " 64 X 96 , STAGES = 3,,chain=0 "));
    assert_contains(text, "tiling 64x96,stages=3,");
    assert_contains(text, ",chain=0,");
}

static void bad_tilings_say_what_is_allowed(void **state) {
    assert_refused(emit(FG_EMIT_CUDA, "100x128"), FG_ERROR_INVALID,
                   "m is 100; allowed: 64, 128, 192");
    assert_refused(emit(FG_EMIT_CUDA, "stage=2"), FG_ERROR_INVALID,
                   "no knob 'stage'; this kernel has: m, n, stages");
    assert_refused(emit(FG_EMIT_CUDA, "128"), FG_ERROR_INVALID, "'128' is neither a tile");
    assert_refused(emit(FG_EMIT_CUDA, "chain=1,chain=0"), FG_ERROR_INVALID, "chain is given twice");
    assert_refused(emit(FG_EMIT_CUDA, "128x128,stages=4"), FG_ERROR_INVALID,
                   "bytes of shared memory");
    assert_refused(emit(FG_EMIT_CUDA, "192x256"), FG_ERROR_INVALID, "registers");
}

// Without speculation a step looks for a maximum in each of its two parts, so neither may be empty.
static void all_four_quarters_overlap_only_with_speculation(void **state) {
    assert_refused(emit(FG_EMIT_CUDA, "split=4,hope=0"), FG_ERROR_INVALID, "split=4 needs hope=1");
    fg_problem short_and_narrow = simple_case(FG_PASS_FORWARD, 1000, 1000).problem;
    short_and_narrow.arch = "sm_90a";
    short_and_narrow.head_dim = short_and_narrow.head_dim_v = 64;
    const char *const cases[][2] = {{"hope=1", ",split=4,"}, {"hope=0", ",split=3,"}};
    for (size_t i = 0; i < FG_COUNT(cases); i++) {
        short_and_narrow.tiling = cases[i][0];
        fg_free(text);
        assert_ok(fg_emit(NULL, &short_and_narrow, FG_EMIT_CUDA, &text));
        assert_contains(text, cases[i][1]);
    }
}

// Blocks of many warpgroups start with few registers, and ptxas gives up on too wide a product.
static void the_widest_head_that_a_tiling_takes_compiles(void **state) {
    static const struct {
        const char *tiling;
        int32_t pass, widest;
    } cases[] = {{"192x16,q_regs=0,q_stages=1", FG_PASS_FORWARD, 192},
                 {"256x16,q_regs=0,q_stages=1", FG_PASS_FORWARD, 128},
                 {"16x192,fused=0,paired=0,saved=0,kv_stages=1", FG_PASS_BACKWARD, 192},
                 {"16x64,fused=0,paired=0,saved=0,dq_m=192,dq_n=16", FG_PASS_BACKWARD, 192}};
    for (size_t i = 0; i < FG_COUNT(cases); i++) {
        fg_problem problem = simple_case(cases[i].pass, 1000, 1000).problem;
        problem.arch = "sm_90a", problem.tiling = cases[i].tiling;
        problem.head_dim = problem.head_dim_v = 16;
        int32_t *width = cases[i].pass == FG_PASS_FORWARD ? &problem.head_dim_v : &problem.head_dim;
        fg_kernel_report report = {.size = sizeof report};
        *width = cases[i].widest;
        assert_ok(fg_compile(NULL, &problem, &report));
        *width += 8;
        assert_refused(fg_compile(NULL, &problem, &report), FG_ERROR_INVALID, "a product needs");
    }
}

int main(void) {
#define TEST(function) cmocka_unit_test_setup_teardown(function, begin, end)
    const struct CMUnitTest tests[] = {
        TEST(source_is_self_contained_and_reproducible),
        TEST(only_the_ptx_folder_has_inline_ptx),
        TEST(templates_substitute_select_and_repeat),
        TEST(what_a_source_does_not_use_is_left_out),
        TEST(template_mistakes_cite_their_line),
        TEST(a_compile_error_brings_the_log),
        TEST(tilings_are_read_leniently),
        TEST(bad_tilings_say_what_is_allowed),
        TEST(all_four_quarters_overlap_only_with_speculation),
        TEST(the_widest_head_that_a_tiling_takes_compiles),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
