// The language of launch programs.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/launch/launcher.h"
#include "tests/support/harness.h"

#define START "argument bytes=256; "
#define END " launch f blocks=1, threads=32;"

static fg_status parse(const char *text) {
    fg_program *program;
    const fg_status status = fg_program_parse(text, FG_ERROR_INVALID, &program);
    fg_program_destroy(program);
    return status;
}

// With batch = 3, len_q = 10 and len_k = 0.
static int64_t value_of(const char *definitions, const char *expression) {
    char text[1024];
    fg_program *program;
    snprintf(text, sizeof text, START "%s tile_map bytes=%s;" END, definitions, expression);
    assert_ok(fg_program_parse(text, FG_ERROR_INVALID, &program));
    const fg_variables v = {.call.args = {.batch = 3, .len_q = 10}};
    fg_code_run(&program->code, FG_BY_SHAPE, &v, program->code.initial);
    const int64_t value = program->code.initial[program->tile_map_bytes].whole;
    fg_program_destroy(program);
    return value;
}

static const struct {
    const char *expression;
    int64_t value;
} VALUES[] = {{"len_q + batch * 2 - 1", 15},
              {"len_q - batch - 1", 6},
              {"len_q / batch * 100 + len_q % batch * 10 + cdiv(len_q, batch)", 314},
              {"min(len_q, batch) - max(len_q, -batch) + gcd(len_q, 15)", -2},
              {"(batch < 3) + 2 * (batch <= 3) + 4 * (batch > 2) + 8 * (batch >= 4)", 6},
              {"(batch == 3) + 2 * (batch != 3) + 4 * !len_k + 8 * !batch", 5},
              {"len_k || batch && len_q", 10},
              {"len_k && batch", 0},
              {"len_k ? 1 : batch ? 2 : 3", 2},
              {"1.0 * len_q / batch > 3.3 && max(0.5, batch) < 3.01", 1},
              {"argmin(n, 1, len_q, 1, (n - 7) * (n - 7))", 7},
              {"argmin(n, 1, len_q, 1, n > batch ? 5 : 9)", 4},
              {"argmin(n, 1, len_q, 0.5, 100 - 7 * n)", 8},
              {"argmin(n, batch, 0, 1, 1 / len_k)", 3},
              {"argmin(n, 1, 9, 1, max(n - argmin(m, 1, batch, 1, -m), 3 - n))", 3},
              {"len_k ? len_q / len_k : 4", 4},
              {"len_q / len_k", FG_NO_VALUE},
              {"1 + -len_q / batch", FG_NO_VALUE},
              {"min(len_q * 1000000000000000000, 5)", FG_NO_VALUE},
              {"len_q % len_k ? 1 : 1", FG_NO_VALUE},
              {"1.0 / len_k < 2", FG_NO_VALUE},
              {"argmin(n, 0, 2000 * batch, 1, n)", FG_NO_VALUE},
              {"argmin(n, 0, batch, 1, 6 / n)", FG_NO_VALUE}};

static void constants_and_variables_give_the_same_values(void **state) {
    for (size_t i = 0; i < 2 * FG_COUNT(VALUES); i++) {
        const char *constants = i % 2 ? "let batch = 3; let len_q = 10; let len_k = 0;" : "";
        if (value_of(constants, VALUES[i / 2].expression) != VALUES[i / 2].value)
            fail_msg("%s %s is wrong", constants, VALUES[i / 2].expression);
    }
}

static void a_definition_sees_those_before_it(void **state) {
    assert_int_equal(value_of("let x = 1; let f(y, batch) = x + y * batch; let x = x + 10;",
                              "f(x, 2) + f(batch, len_q)"),
                     23 + 31);
}

static void a_fault_is_named_with_its_line(void **state) {
    static const char *const CASES[][2] = {
        {"", "it launches nothing"},
        {END, "it has no argument"},
        {START "\n\nlunch f blocks=1;", "there is no statement 'lunch', in `lunch f blocks=1;`"},
        {START "launch f blocks=1;", "threads is missing"},
        {START "launch f blocks=1, threads=32, grid=2;", "'grid' is unknown or repeated"},
        {START "launch f blocks=1, threads=32, blocks=2;", "'blocks' is unknown or repeated"},
        {START "launch f blocks=1, threads=batch;", "threads must be constant"},
        {START "launch f blocks=1, threads=32, cluster=9;", "cluster is 9; allowed: 1 to 8"},
        {START "launch f blocks=1.5, threads=32;", "blocks must be a whole number"},
        {START "launch f blocks=1, threads=32", "';' is missing"},
        {START "launch f blocks=bach, threads=32;", "there is no number named 'bach'"},
        {START "launch f blocks=cache, threads=32;", "there is no number named 'cache'"},
        {START "launch f blocks=1, threads=32, when=iteration;", "not depend on the iteration"},
        {START "workspace bytes=q.row;" END, "bytes must depend on the shape alone"},
        {START "let f(x) = x; workspace bytes=f(1, 2);" END, "'f' does not take 2 arguments"},
        {START "let f(x) = x; workspace bytes=f;" END, "'f' does not take 0 arguments"},
        {START "let x = x; workspace bytes=x;" END, "there is no number named 'x'"},
        {START "workspace bytes=99999999999999999999;" END, "is no number"},
        {START "workspace bytes=batch % 1.5;" END, "a real stands where a whole number must"},
        {START "workspace bytes=argmin(n, 1, 2, 1, argmin(m, 1, 2, 1, n));" END, "another one's"},
        {START "set at=252, bytes=8, value=1;" END, "at is 252; allowed: 0 to 248"},
        {START "copy q at=0, bytes=33;" END, "bytes is 33; allowed: 1 to 32"},
        {START "copy r at=0, bytes=8;" END, "a call has no 'r'"},
        {START "map at=0, address=1, element_bytes=1, extents=[1, 1], box=[1, 1];" END, "stride"}};
    for (size_t i = 0; i < FG_COUNT(CASES); i++)
        assert_refused(parse(CASES[i][0]), FG_ERROR_INVALID, CASES[i][1]);
}

// START, then `piece` so many times with its number and the one before, then `last`.
static fg_status parse_repeated(const char *first, const char *piece, int count, const char *last) {
    char *text;
    size_t size;
    FILE *to = open_memstream(&text, &size);
    fprintf(to, START "%s", first);
    for (int i = 1; i <= count; i++) fprintf(to, piece, i, i - 1, i - 1);
    fputs(last, to);
    fclose(to);
    const fg_status status = parse(text);
    free(text);
    return status;
}

static void every_size_is_bounded(void **state) {
    assert_refused(parse_repeated("let f0(x) = x;", "let f%d(x) = f%d(x) + f%d(x);", 30,
                                  "workspace bytes=f30(0);" END),
                   FG_ERROR_INVALID, "too long to read");
    assert_refused(parse_repeated("workspace bytes=", "(", 9000, ""), FG_ERROR_INVALID, "deeply");
    assert_refused(parse_repeated("workspace bytes=batch", "+%d", 600, ";" END), FG_ERROR_INVALID,
                   "too many expressions");
    assert_refused(parse_repeated("", "let x%d = 1;", 300, END), FG_ERROR_INVALID, "definitions");
    assert_refused(parse_repeated("", END, 17, ""), FG_ERROR_INVALID, "too many launches");
    assert_refused(parse_repeated("", "set at=0, bytes=4, value=1;", 300, END), FG_ERROR_INVALID,
                   "too many statements");
    assert_refused(
        parse_repeated("", "map at=0, address=%d, element_bytes=1, extents=1, box=1;", 25, END),
        FG_ERROR_INVALID, "too many tensor maps");
}

static char launched[256];

static CUresult note_launch(const CUlaunchConfig *config, CUfunction function, void **arguments,
                            void **extra) {
    const int32_t *words = arguments[0];
    snprintf(launched + strlen(launched), sizeof launched - strlen(launched), "%s%u(%d,%d) ",
             (const char *)function, config->gridDimX, words[0], words[1]);
    return CUDA_SUCCESS;
}

static const CUkernel FUNCTIONS[] = {(CUkernel) "a", (CUkernel) "b", (CUkernel) "c",
                                     (CUkernel) "d"};

static fg_status launch_with(const char *text, fg_variables *variables) {
    fg_program *program;
    assert_ok(fg_program_parse(text, FG_ERROR_INVALID, &program));
    const fg_launcher launcher = {program, FUNCTIONS, &(fg_driver){.cuLaunchKernelEx = note_launch},
                                  &(fg_device){0}, fg_memo_create(program)};
    *launched = '\0';
    const fg_status status = fg_launch_all(&launcher, variables, NULL);
    free(launcher.memo);
    fg_program_destroy(program);
    return status;
}

static fg_status launch(const char *text, int64_t batch) {
    return launch_with(text, &(fg_variables){.call.args.batch = batch});
}

static void a_change_of_one_size_reaches_all_that_depends_on_it(void **state) {
    fg_program *program;
    assert_ok(fg_program_parse(START "let parts = argmin(n, 1, 8, 1, max(n * batch, len_k / n));"
                                     "workspace bytes=1000 * parts + 10 * len_q + heads;" END,
                               FG_ERROR_INVALID, &program));
    const int64_t calls[][5] = {{1, 16, 0, 0, 4000}, {4, 16, 0, 0, 2000}, {4, 36, 0, 0, 3000},
                                {4, 36, 5, 0, 3050}, {4, 36, 5, 7, 3057}, {4, 0, 5, 7, 1057}};
    fg_number *values = program->code.initial;
    for (size_t i = 0; i < FG_COUNT(calls); i++) {
        const int64_t *c = calls[i];
        const fg_variables v = {
            .call.args = {.batch = c[0], .len_k = c[1], .len_q = c[2], .heads = c[3]}};
        fg_code_run(&program->code, FG_BY_SHAPE, &v, values);
        assert_int_equal(values[program->workspace_bytes].whole, c[4]);
    }
    fg_program_destroy(program);
}

static int encodings;

// A map's first two words are its address and its extent. The driver spoils one that it refuses.
static CUresult note_map(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                         const cuuint64_t *extents, const cuuint64_t *strides,
                         const cuuint32_t *box, const cuuint32_t *steps,
                         CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                         CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    encodings++;
    *map = (CUtensorMap){{(uintptr_t)address | extents[0] << 32}};
    return extents[0] ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult note_address(CUtensorMap *map, void *address) {
    map->opaque[0] = map->opaque[0] >> 32 << 32 | (uintptr_t)address;
    return CUDA_SUCCESS;
}

static CUresult name_error(CUresult error, const char **name) {
    *name = "refused";
    return CUDA_SUCCESS;
}

static void a_map_is_encoded_only_for_a_new_geometry(void **state) {
    const struct {
        int64_t k, v, len_k, len_q;
        const char *launched;
        int encodings;
    } calls[] = {{16, 32, 5, 5, "a1(16,5) b1(32,5) ", 1},
                 {16, 32, 5, 5, "a1(16,5) b1(32,5) ", 0},
                 {48, 64, 5, 5, "a1(48,5) b1(64,5) ", 0},
                 {48, 64, 6, 5, "a1(48,6) b1(64,5) ", 1},
                 {48, 64, 0, 5, "", 1},
                 {48, 64, 6, 7, "a1(48,6) b1(64,7) ", 2},
                 {0, 64, 6, 6, "a1(0,0) b1(64,6) ", 1},
                 {48, 64, 6, 6, "a1(48,6) b1(64,6) ", 1}};
    fg_program *program;
    assert_ok(
        fg_program_parse("argument bytes=128; launch a blocks=1, threads=32;"
                         "map at=0, address=k.address, element_bytes=1, extents=len_k, box=1;"
                         "launch b blocks=1, threads=32;"
                         "map at=0, address=v.address, element_bytes=1, extents=len_q, box=1;",
                         FG_ERROR_INVALID, &program));
    const fg_driver driver = {.cuLaunchKernelEx = note_launch,
                              .cuGetErrorName = name_error,
                              .cuTensorMapEncodeTiled = note_map,
                              .cuTensorMapReplaceAddress = note_address};
    const fg_launcher launcher = {program, FUNCTIONS, &driver, &(fg_device){0},
                                  fg_memo_create(program)};
    for (size_t i = 0; i < FG_COUNT(calls); i++) {
        fg_variables v = {.call.args = {.len_k = calls[i].len_k, .len_q = calls[i].len_q}};
        v.call.tensors[FG_K].address = (uint64_t)calls[i].k;
        v.call.tensors[FG_V].address = (uint64_t)calls[i].v;
        *launched = '\0', encodings = 0;
        assert_int_equal(fg_launch_all(&launcher, &v, NULL) == FG_OK, calls[i].len_k > 0);
        assert_string_equal(launched, calls[i].launched);
        assert_int_equal(encodings, calls[i].encodings);
    }
    free(launcher.memo);
    fg_program_destroy(program);
}

static void a_schedule_is_seen_only_where_one_is_needed(void **state) {
    const char *text = START "schedule bytes=16 * (batch - 1); workspace bytes=scheduling;"
                             "set at=0, bytes=4, value=schedule;"
                             "launch a blocks=1, threads=32, when=scheduling || !has_schedule;"
                             "launch b blocks=1, threads=32, when=!scheduling;";
    const struct {
        int64_t batch, address, scheduling;
        const char *launched;
    } cases[] = {{2, 0, 0, "a1(0,0) b1(0,0) "},
                 {2, 32, 1, "a1(32,0) "},
                 {2, 32, 0, "b1(32,0) "},
                 {1, 33, 0, "a1(0,0) b1(0,0) "}};
    for (size_t i = 0; i < FG_COUNT(cases); i++) {
        fg_variables v = {
            .call.args = {.batch = cases[i].batch, .schedule = (void *)cases[i].address},
            .scheduling = cases[i].scheduling};
        assert_ok(launch_with(text, &v));
        assert_string_equal(launched, cases[i].launched);
    }
    fg_variables misaligned = {.call.args = {.batch = 2, .schedule = (void *)8}};
    assert_refused(launch_with(text, &misaligned), FG_ERROR_INVALID, "schedule is 0x8");
}

// That is how a kernel from an older pack is kept from a call that names slots.
static void a_program_tells_what_it_reads(void **state) {
    fg_program *program;
    const char *text = START "set at=0, bytes=8, value=slot_mapping + batch;" END;
    assert_ok(fg_program_parse(text, FG_ERROR_INVALID, &program));
    assert_true(fg_program_reads(program, "slot_mapping"));
    assert_false(fg_program_reads(program, "block_table"));
    fg_program_destroy(program);
}

static void launches_repeat_together_and_writes_stay(void **state) {
    const char *text = START "set at=0, bytes=4, value=-1;"
                             "launch a blocks=1, threads=32, when=batch > 1;"
                             "set at=0, bytes=4, value=7;"
                             "launch b blocks=2 + iteration, threads=32, repeat=batch;"
                             "launch c blocks=iteration, threads=32, repeat=batch;"
                             "set at=4, bytes=4, value=10 * iteration;"
                             "launch d blocks=5 + iteration, threads=32;";
    assert_ok(launch(text, 2));
    assert_string_equal(launched, "a1(7,0) b2(7,0) b3(7,0) c1(7,10) d5(7,10) ");
    assert_ok(launch(text, 0));
    assert_string_equal(launched, "d5(-1,0) ");
}

static void a_call_is_refused_before_its_first_launch(void **state) {
    static const char *const CASES[][2] = {
        {START END "launch b blocks=batch * 1073741824, threads=32;", "2^31 - 1 tiles"},
        {START END "launch b blocks=batch, threads=32, cluster=2;", "3 blocks, in clusters of 2"},
        {START END "launch b blocks=1, threads=32, repeat=2000 * batch;", "too large"},
        {START END "launch b blocks=1, threads=32, when=batch / len_q;", "too large"},
        {START END "launch b blocks=1, threads=32, repeat=batch;"
                   "set at=0, bytes=4, value=iteration * 2147483648;",
         "too large"}};
    for (size_t i = 0; i < FG_COUNT(CASES); i++) {
        assert_refused(launch(CASES[i][0], 3), FG_ERROR_UNSUPPORTED, CASES[i][1]);
        assert_string_equal(launched, "");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(constants_and_variables_give_the_same_values),
        cmocka_unit_test(a_definition_sees_those_before_it),
        cmocka_unit_test(a_fault_is_named_with_its_line),
        cmocka_unit_test(every_size_is_bounded),
        cmocka_unit_test(a_change_of_one_size_reaches_all_that_depends_on_it),
        cmocka_unit_test(a_map_is_encoded_only_for_a_new_geometry),
        cmocka_unit_test(a_schedule_is_seen_only_where_one_is_needed),
        cmocka_unit_test(a_program_tells_what_it_reads),
        cmocka_unit_test(launches_repeat_together_and_writes_stay),
        cmocka_unit_test(a_call_is_refused_before_its_first_launch)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
