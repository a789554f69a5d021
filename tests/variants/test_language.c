// What a variant may say, and what it is told when it may not.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/problem/request.h"
#include "tests/support/harness.h"

#define MASK(body) "function mask(b, h, q, k)\n" body "\nend"
#define SCORE(body) "function score(s, b, h, q, k)\n" body "\nend"

static fg_problem problem_of(const char *text) {
    fg_problem p = simple_case(FG_PASS_BACKWARD, 256, 256).problem;
    p.arch = "sm_90a", p.variant = text, p.variant_name = "mine.lua";
    return p;
}

static char *source_of(const char *text) {
    const fg_problem p = problem_of(text);
    char *source = NULL;
    assert_ok(fg_emit(NULL, &p, FG_EMIT_CUDA, &source));
    return source;
}

// The message must begin with the file, and with the line unless that is 0.
static void assert_mistake(const char *text, int line, const char *words) {
    const fg_problem p = problem_of(text);
    char *source = NULL, place[32];
    if (fg_emit(NULL, &p, FG_EMIT_CUDA, &source) != FG_ERROR_INVALID)
        fail_msg("this was not refused as invalid (%s):\n%.500s", fg_last_error(), text);
    snprintf(place, sizeof place, line ? "mine.lua:%d: " : "mine.lua:", line);
    if (strncmp(fg_last_error(), place, strlen(place)) != 0 || !strstr(fg_last_error(), words))
        fail_msg("expected '%s...%s', but got '%s' for:\n%.500s", place, words, fg_last_error(),
                 text);
}

static void what_cannot_be_traced_is_refused(void **state) {
    assert_mistake(MASK("if q >= k then return true end return false"), 2, "write where(");
    assert_mistake(MASK("if false then\nelseif q == 12345 then end return true"), 3, "where(");
    assert_mistake(MASK("if q then return true end"), 2, "cannot decide");
    assert_mistake(MASK("while k < q do k = k + 1 end"), 2, "cannot decide");
    assert_mistake(MASK("repeat\nuntil q < k"), 3, "cannot decide");
    assert_mistake(MASK("assert(q < k)"), 2, "cannot decide");
    assert_mistake(MASK("for i = 1, q do end"), 2, "loop to a constant");
    assert_mistake(MASK("return q % 2 and k > 0"), 2, "write x ~= 0");
    assert_mistake(MASK("return not (q % 2)"), 2, "write x ~= 0");
    assert_mistake(MASK("return (q < k) == 1"), 2, "expected a boolean");
    assert_mistake(MASK("return q < k < 3"), 2, "where(c, 1, 0)");
    assert_mistake(MASK("return q < k or 1"), 2, "one side of `or`");
    assert_mistake(SCORE("return 1 + (q < k and s)"), 2, "`c and x or y`");
    assert_mistake(SCORE("return s + (({ 1, 2 })[h] or 0)"), 2, "declare a tensor");
    assert_mistake(SCORE("local t = {}\nt[h] = 1"), 3, "declare a tensor");
    assert_mistake(SCORE("local t = { [h] = 1 }"), 2, "declare a tensor");
    assert_mistake("local n = 0\nlocal function bump()\nn = n + 1 return true end\n" //
                   MASK("return q < k and bump() and k < n"),
                   3, "whatever the traced condition");
    assert_mistake(
        "local function helper(x)\nreturn where(x, 1, 2)\nend\n" SCORE("return helper(s)"), 2,
        "write x ~= 0");
}

static void mistakes_are_placed_and_explained(void **state) {
    assert_mistake("", 0, "define `function score(");
    assert_mistake("return { mask = function() return true end }", 0, "return nothing");
    assert_mistake("\nlocal function mask() return true end", 2, "write `function mask(");
    assert_mistake("\n\nfunction masc() return true end", 3, "write `local` before 'masc'");
    assert_mistake(MASK("return true") "\n" MASK("return false"), 4, "defined once");
    assert_mistake(MASK("return q != k"), 2, "near '!'; write `~=`");
    assert_mistake(MASK("return q > k && k > 0"), 2, "write `and`");
    assert_mistake("variants/mine", 0, "a path that ends in .lua");
    assert_mistake("-- caf\xc3\xa9\nint(\xe2\x80\x9cn\xe2\x80\x9d)", 2, "a curly quote (U+201C)");
    assert_mistake(MASK("return q\xc2\xa0> k"), 2, "a no-break space (U+00A0)");
    assert_mistake("error('\\27[2J\\n')", 1, "\\u{1B}[2J\\u{A}");
    assert_mistake(MASK("return q >= kv"), 2, "'kv' is not defined");
    assert_mistake(MASK("return math.random() < 0.5"), 2, "'math.random' is not defined");
    assert_mistake("\n" MASK("return q - k"), 2, "in what mask returns: expected a boolean");
    assert_mistake(SCORE("s = s + 1"), 1, "end it with `return x`");
    assert_mistake(SCORE("return q > k"), 1, "where(c, 1, 0)");
    assert_mistake(SCORE("return s + 0 / 0"), 2, "NaN");
    assert_mistake(SCORE("return s + (q / 2 & 1)"), 2, "write a // b");
    assert_mistake(SCORE("return s + 1 // 0"), 2, "divide by zero");
    assert_mistake(SCORE("return exp(s, 2)"), 2, "one argument");
    assert_mistake(SCORE("return sigmoid(s, 2)"), 2, "sigmoid is given 2 arguments");
    assert_mistake(SCORE("return math.log(s, 2, 3)"), 2, "takes at most 2");
    assert_mistake(SCORE("return where(q < k, s, 0, 1)"), 2, "takes at most 3");
    assert_mistake("--[[\n\n]] local text = [==[\n]]\n]==] .. '\\\n' error('on purpose')", 6,
                   "on purpose");
}

static void parameters_must_be_in_their_places(void **state) {
    const char *const masks[] = {"q, k",
                                 "i, j",
                                 "h, q, k",
                                 "b, q, k",
                                 "k",
                                 "q, k, b, h",
                                 "b, h, k, q",
                                 "h, b, q, k",
                                 "b, h, q, q",
                                 "...",
                                 "b, h, ...",
                                 "b, h, q, ...",
                                 "_, k",
                                 "s, b, h, q",
                                 "s, b, h, q, k",
                                 "b, h, q, k, p",
                                 "b, h, kv_idx, q_idx",
                                 "batch, head, Key, Query"};
    const char *const scores[] = {"s, q, k", "b, h, q, k", "b, h, q, k, s", "s, h", "q", "x, y"};
    char text[128], words[128];
    for (size_t i = 0; i < FG_COUNT(masks); i++) {
        snprintf(text, sizeof text, "\nfunction mask(%s) return true end", masks[i]);
        snprintf(words, sizeof words, "mask takes (%s); write `function mask(b, h, q, k)`",
                 masks[i]);
        assert_mistake(text, 2, words);
    }
    for (size_t i = 0; i < FG_COUNT(scores); i++) {
        snprintf(text, sizeof text, "function score(%s) return 0 end", scores[i]);
        assert_mistake(text, 1, "write `function score(s, b, h, q, k)`");
    }
    assert_mistake("mask = function(q, k) return q >= k end", 1, "takes (q, k)");
    assert_mistake("local function f(q, k) return q >= k end\nmask = f", 2, "takes (q, k)");
    assert_mistake("local t = {} function t:f(b, h, q, k) return true end mask = t.f", 1,
                   "(self, b,");
    assert_mistake("score = max", 1, "takes (...)");

    const char *const sound[] = {
        "function score(x) return 2 * x end", "function score(s, _, h) return s + h end",
        "function score(score, batch, head, q_idx, kv_idx) return score + q_idx end",
        "function mask(_, _, i, j) return i >= j end",
        "local function f(n) return function(b, h, q, k) return q < n end end mask = f(4)"};
    for (size_t i = 0; i < FG_COUNT(sound); i++) fg_free(source_of(sound[i]));
}

static void declarations_are_checked(void **state) {
#define TABLE "local t = tensor('t', 'float32', 2)\n"
    assert_mistake(TABLE SCORE("return s + t[h]"), 3, "has rank 2");
    assert_mistake(TABLE SCORE("return s + t[h][q][k]"), 3, "once for each of its axes");
    assert_mistake(TABLE SCORE("return s + t(h, q)"), 3, "t[i][j]");
    assert_mistake(TABLE SCORE("return s + t[h][q / 2]"), 3, "write a // b");
    assert_mistake(TABLE SCORE("t[0] = 1"), 3, "cannot be changed");
    assert_mistake(TABLE "int('t')", 2, "declared twice");
    assert_mistake("tensor('t', 'double', 1)", 1, "\"float32\"");
    assert_mistake("tensor('t', 'int32', 5)", 1, "rank is 1, 2, 3 or 4");
    assert_mistake("tensor('t', 'int32', 1, { gradient = true })", 1, "tensor of floats");
    assert_mistake("tensor('t', 'float32', 1, { grad = true })", 1, "{ gradient = true }");
    assert_mistake("float('x', { gradient = true })", 1, "write tensor(name");
    assert_mistake("int('n', 1.5)", 1, "an integer of 32 bits");
    assert_mistake("int('n', 8, { min = 1 })", 1, "int is given 3 arguments");
    assert_mistake("float('x', inf)", 1, "a finite float");
    assert_mistake("int('n', { default = 0, min = 1 })", 1, "in that order");
    assert_mistake("for i = 1, 21 do int('n' .. i) end", 1, "20 parameters");
    assert_mistake("for i = 1, 7 do tensor('t' .. i, 'bool', 1) end", 1, "6 tensors");
}

static void the_sandbox_has_no_doors(void **state) {
    const char *const names[] = {
        "io",       "os",     "debug",       "package",        "require",
        "load",     "dofile", "read_source", "name_character", "confine",
        "_G",       "pcall",  "xpcall",      "getmetatable",   "setmetatable",
        "rawequal", "string", "table",       "coroutine",      "tostring",
        "type",     "spec",   "pairs",       "print",          "collectgarbage"};
    for (size_t i = 0; i < FG_COUNT(names); i++) {
        char text[64];
        snprintf(text, sizeof text, "local x = %s", names[i]);
        assert_mistake(text, 1, "is not defined");
    }
    assert_mistake("local x = _ENV", 1, "reserved");
    assert_mistake("local x = __.get", 1, "reserved");
    assert_mistake("local x = ('x'):rep(1e9)", 1, "no methods");
    assert_mistake("local x = ('x')['find']", 1, "a tensor or a table");
    assert_mistake(MASK("return q.op"), 2, "no fields");
    assert_mistake("\x1bLua", 1, "escape code");
}

static void runaway_variants_are_stopped(void **state) {
    assert_mistake("\nwhile true do end", 2, "too long");
    assert_mistake(MASK("::again:: goto again"), 2, "too long");
    assert_mistake("local function f() return f() end\nf()", 1, "stack overflow");
    assert_mistake("local s = 'x'\nwhile true do s = s .. s end", 2, "short strings");
    assert_mistake("local t = {}\nwhile true do t = { t, t, t, t, t, t, t, t } end", 0, "too ");
    assert_mistake(SCORE("for i = 1, 1e9 do s = s * s + i end"), 2, "more than 1000 operations");
    assert_mistake("local t = tensor('t', 'float32', 1, { gradient = true })\n" //
                   SCORE("for i = 1, 150 do s = tanh(s + t[i]) end return s"),
                   0, "the derivatives have more than");

    static char text[FG_LARGEST_VARIANT];
    char *end = stpcpy(text, "local x = true");
    while (end < text + sizeof text - 16) end = stpcpy(end, " or x");
    assert_mistake(text, 0, "split the expression");
}

static void sharing_keeps_an_expression_small(void **state) {
    char *source = source_of(SCORE("local n = q - k\nfor i = 1, 90 do s, n = s * s, n + n end\n"
                                   "return s + n"));
    assert_true(strlen(source) < 300000);
    fg_free(source);
}

static int occurrences(const char *text, const char *part) {
    int count = 0;
    for (; (text = strstr(text, part)); text++) count++;
    return count;
}

// Inlined for each score, these would take the compiler many minutes.
static void a_long_function_is_compiled_once(void **state) {
    fg_problem p = problem_of(SCORE("for i = 1, 100 do s = sin(s) + i end return s") "\n" //
                              MASK("local x = q * 0.5 for i = 1, 100 do x = (x + i) / (k + x) end "
                                   "return q < k and x > 3"));
    p.pass = FG_PASS_FORWARD;
    char *ptx = NULL;
    assert_ok(fg_emit(NULL, &p, FG_EMIT_PTX, &ptx));
    assert_int_equal(occurrences(ptx, "sin.approx"), 100);
    assert_int_equal(occurrences(ptx, "cos.approx"), 0);
    assert_in_range(occurrences(ptx, "div.rn.f32"), 100, 150);
    fg_free(ptx);

    char *source = source_of(p.variant); // and the cheap half of the mask still skips tiles
    assert_contains(source, " = below(");
    assert_null(strstr(source, " = ratio("));
    fg_free(source);
}

static void names_cannot_break_the_source(void **state) {
    assert_mistake("int('a */ #error')", 1, "letters, digits and underscores");
    assert_mistake("int('a\\n')", 1, "letters, digits and underscores");
    assert_mistake("int('.softcap')", 1, "letters, digits and underscores");
    fg_problem p = problem_of("local a, b, c = int('params'), float('return'), float('softcap')\n"
                              "local t = tensor('q', 'int64', 1)\n" //
                              SCORE("return s * c + a + t[k] + 1e300 * 0 + 1e-300 * q"));
    p.pass = FG_PASS_FORWARD, p.features = FG_SOFTCAP, p.variant_name = "\"\n#error %s\\";
    char *ptx = NULL;
    assert_ok(fg_emit(NULL, &p, FG_EMIT_PTX, &ptx));
    assert_contains(ptx, "tanh.approx");
    fg_free(ptx);
}

static void the_source_depends_on_the_formula_alone(void **state) {
#define TEXT(start, line)                                                                          \
    start "local gain = float('gain', 0.5) -- a comment" line "function score(s, b, h, q, k)" line \
          "return gain * s + 1.25 * (q - k) end" line "function mask(b, h, q, k)" line             \
          "return q >= k end" line
    char *plain = source_of(TEXT("", "\n"));
    assert_contains(plain, "1.25f");
    const char *const others[] = {TEXT("", "\r\n"), TEXT("", "\r"), TEXT("\xef\xbb\xbf", "\r\n")};
    for (size_t i = 0; i < FG_COUNT(others); i++) {
        char *other = source_of(others[i]);
        assert_string_equal(other, plain);
        fg_free(other);
    }
    fg_free(plain);
    assert_mistake("\xef\xbb\xbf\r\n\r\nlocal x = y\r\n", 3, "'y' is not defined");
}

static bool needs_map(uint32_t features, const char *text) {
    fg_problem p = problem_of(text);
    p.features = features;
    char *source = NULL;
    assert_ok(fg_emit(NULL, &p, FG_EMIT_CUDA, &source));
    const bool found = strstr(source, "fg_tile_map(");
    fg_free(source);
    return found;
}

static void only_masks_that_read_by_position_need_a_map(void **state) {
    assert_true(needs_map(FG_MASK, NULL));
    assert_true(needs_map(0, TABLE MASK("return t[b][k] > 0")));
    assert_false(needs_map(0, TABLE MASK("return q - k < t[b][h]")));
    assert_false(needs_map(FG_WINDOW | FG_CHUNK | FG_BIAS, NULL));
    assert_false(needs_map(FG_TREE, NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_cannot_be_traced_is_refused),
        cmocka_unit_test(mistakes_are_placed_and_explained),
        cmocka_unit_test(parameters_must_be_in_their_places),
        cmocka_unit_test(declarations_are_checked),
        cmocka_unit_test(the_sandbox_has_no_doors),
        cmocka_unit_test(runaway_variants_are_stopped),
        cmocka_unit_test(sharing_keeps_an_expression_small),
        cmocka_unit_test(a_long_function_is_compiled_once),
        cmocka_unit_test(names_cannot_break_the_source),
        cmocka_unit_test(the_source_depends_on_the_formula_alone),
        cmocka_unit_test(only_masks_that_read_by_position_need_a_map),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
