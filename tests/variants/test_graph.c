// Holds the traced graph to Lua itself, which runs the same text on plain numbers, and its
// derivatives to finite differences.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autotune/reference/numbers.h"
#include "gen/lua/lua_api.h"
#include "tests/support/harness.h"
#include "tests/variants/expressions.h"

enum { SITES = 20, IDS = 4, TABLE, INPUTS, ELEMENTS = 11, MOST_NODES = 6000 };

// The inputs that random variants declare, and the library, for Lua and for the graph.
static const char LIBRARY[] =
    "local values = { n = 7, m = 3, gain = 0.75, which = 0 }\n"
    "function int(name) return values[name] end float = int\n"
    "function tensor(name) local t = {}\n"
    "  for i = 0, 10 do t[i] = name == 'ids' and i * i - 20 or i / 8 - 0.4 end t[11] = 0\n"
    "  return name == 'ids' and t or { [0] = t, t, t } end\n"
    "for name, f in pairs(math) do _G[name] = f end\n"
    "function where(c, x, y) if c then return x end return y end\n"
    "function tanh(x) return 1 - 2 / (exp(2 * x) + 1) end\n"
    "function sigmoid(x) return 1 / (1 + exp(-x)) end\n"
    "function exp2(x) return 2 ^ x end function log2(x) return log(x, 2) end\n"
    "function log1p(x) return log(1 + x) end\n"
    "function softplus(x) return x > 40 and x or log(1 + exp(x)) end\n"
    "function logsigmoid(x) return x - softplus(x) end\n"
    "function round(x) return tointeger(x + 3 * 2 ^ 51 - 3 * 2 ^ 51) end\n"
    "function erf(x) local sum, step = 0, max(min(x, 7), -7) / 4000 -- by Simpson's rule\n"
    "  for i = 0, 4000 do\n"
    "    sum = sum + exp(-(i * step) ^ 2) * (i % 4000 == 0 and 1 or 2 + i % 2 * 2) end\n"
    "  return sum * step / 3 * 2 / sqrt(pi) end\n"
    "offset, len_k = 30, 330\n";

static fg_value ids[ELEMENTS], table[ELEMENTS], values[MOST_NODES];
static const fg_host_input HOST[INPUTS] = {{.scalar = 7},
                                           {.scalar = 3},
                                           {.scalar = 0.75},
                                           {.scalar = 0},
                                           {.extent = {ELEMENTS, 1, 1, 1}, .values = ids},
                                           {.extent = {1, ELEMENTS, 1, 1}, .values = table}};

static void *allocate(void *user, void *block, size_t old_size, size_t size) {
    if (size) return realloc(block, size);
    free(block);
    return NULL;
}

// What Lua makes of the variant's one function, or NaN if it divides by zero.
static double by_lua(const char *text, const fg_site *at) {
    const fg_lua *lua;
    assert_ok(fg_lua_get(&lua));
    char *program;
    assert_true(asprintf(&program,
                         "%s%s\nlocal s, at = %a, { %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
                         " }\n"
                         "if score then return score(s, at[1], at[2], at[3], at[4]) end\n"
                         "return mask(at[1], at[2], at[3], at[4]) and 1 or 0",
                         LIBRARY, text, at->score, at->batch, at->head, at->query, at->key) > 0);
    lua_State *state = lua->lua_newstate(allocate, NULL);
    lua->luaL_requiref(state, LUA_GNAME, lua->luaopen_base, 1);
    lua->luaL_requiref(state, LUA_MATHLIBNAME, lua->luaopen_math, 1);
    const bool ran = lua->luaL_loadbufferx(state, program, strlen(program), "=", "t") == LUA_OK &&
                     lua->lua_pcallk(state, 0, 1, 0, 0, NULL) == LUA_OK;
    const char *result = lua->lua_tolstring(state, -1, NULL);
    if (!ran && !strstr(result, "'n%")) assert_contains(result, "divide by zero");
    const double x = ran ? strtod(result, NULL) : NAN;
    lua->lua_close(state);
    free(program);
    return x;
}

static double by_graph(const fg_formula *f, const fg_site *at) {
    fg_formula_evaluate(f, HOST, at, 0, f->node_count, values);
    return values[f->score].real;
}

static fg_site random_site(uint64_t *state) {
    fg_site at = {.offset = 30, .len_q = 300, .len_k = 330};
    at.score = fg_random_normal(state), at.batch = fg_random_below(state, 3);
    at.head = fg_random_below(state, 3), at.query = fg_random_below(state, at.len_q);
    at.key = fg_random_below(state, at.len_k);
    return at;
}

static fg_formula formula_of(const char *text) {
    fg_problem p = simple_case(FG_PASS_BACKWARD, 1, 1).problem;
    p.variant = text;
    fg_formula f;
    assert_ok(fg_formula_create(&p, &f));
    return f;
}

// Returns at how many sites Lua had an answer.
static int compare_with_lua(const char *text, uint64_t state) {
    fg_formula f = formula_of(text);
    int compared = 0;
    for (int i = 0; i < SITES; i++) {
        const fg_site at = random_site(&state);
        const double want = by_lua(text, &at), score = by_graph(&f, &at);
        const double got = strstr(text, "function score") ? score : (double)values[f.mask].whole;
        if (isnan(want)) continue;
        compared++;
        if (!(fabs(got - want) <= 1e-10 * (1 + fabs(want))))
            fail_msg("%g, not %g, at q = %" PRId64 ", k = %" PRId64 ":\n%s", got, want, at.query,
                     at.key, text);
    }
    fg_formula_release(&f);
    return compared;
}

static void random_expressions_mean_what_lua_says(void **state) {
    const int count = (int)setting_or("EXPRESSIONS", 150);
    int compared = 0;
    for (uint64_t seed = 0; seed < 2 * (uint64_t)count; seed++) {
        char *text = seed % 2 ? random_scores(seed, 1) : random_exact_masks(seed, 1);
        compared += compare_with_lua(text, seed);
        free(text);
    }
    assert_true(compared > 3 * count * SITES / 2);
}

static void all_of_luas_syntax_survives_the_rewriting(void **state) {
    const char *const bodies[] = {
        "return q<k and-s or not(q>=k+9)and 2^-q or-2^2",
        "return q > 200 and (k > 100 and 1 or 2) or k > 150 and q > 50 and 3 or 4",
        "local function f(x, y) y = y or 2 return x == nil and 0 or x * y end\n"
        "return f(s) + f(s, q) + f() + (false and q or k) + (1 < 2 and k or q)",
        "local function f(...) return q < k and select(2, ...) or ..., select('#', ...) end\n"
        "local a, n = f(s, k, nil) return a + n",
        "local t = { 1, [2] = { 5; x = 6, }, y = q >= k } t[2][1], t[1] = t[1], t[2].x\n"
        "local o = { n = 3 } function o:add(x) return self.n + x end o['f'] = o.add\n"
        ";(o).n = 4 return where(t.y, t[1], t[2][1]) + o:f(s) + #t",
        "local n <const> = 3 for i = 0x1p1, 1e+1, .5e1 do s = s + i end\n"
        "for _, x in ipairs { q, k } do s = s + x end\n"
        "local i = 0 repeat local j = i i = i + 1 until j >= n\n"
        "while i < 9 do i = i + 1 if i == 6 then goto on elseif i > 7 then break else s = s + 1 "
        "end\n"
        "::on:: end do return s + i; end",
        "local function size(x) return #x end --[=[ q < k ]] ]=] -- and\n"
        "return size'a<b' + size\"\\\"--\" + size[[x and\ny]] + size('a' .. 1 .. 'b') + size{ 1 }",
        "local function twice(x) local y y = x + x return y end\n"
        "return q < k and twice(s) or twice(q)",
        "return erf(0.3) + erf(-2.5) + erf(9) + softplus(-3) + logsigmoid(2) + log1p(1e-6) + "
        "log1p(4) + exp2(1.5) + log2(10) + sigmoid(1) + floor(log2(q + 1))",
        "return round(2.5) + 3 * round(-3.5) + 9 * round(0.7) + round(q / 2) + round(k) + round(s) "
        "+ atan(s) + atan(4)",
        "return floor(q / 3) + ceil(k / 7) + floor(s * 2.5) + q // 2^3 + s // 0.3 + s % -0.3 + "
        "(q <= 2^7 and 1 or 0) + max(q, k, 100) + log(k + 1, 2) + (-s) ^ 5",
    };
    for (size_t i = 0; i < FG_COUNT(bodies); i++) {
        char *text;
        assert_true(asprintf(&text, "function score(s, b, h, q, k)\n%s\nend", bodies[i]) > 0);
        assert_int_equal(compare_with_lua(text, i), SITES);
        free(text);
    }
}

static void assert_derivative(const fg_formula *f, fg_site *at, double *by, double derivative,
                              const char *text) {
    const double x = *by, step = 1e-6;
    *by = x + step;
    const double above = by_graph(f, at);
    *by = x - step;
    const double below = by_graph(f, at), difference = (above - below) / (2 * step);
    *by = x;
    if (!(fabs(difference - derivative) <= 1e-5 * (1 + fabs(derivative) + fabs(above))))
        fail_msg("the derivative is %g, not %g, at s = %g:\n%s", difference, derivative, at->score,
                 text);
}

static void derivatives_match_finite_differences(void **state) {
    int reads = 0;
    for (uint64_t seed = 0; seed < (uint64_t)setting_or("EXPRESSIONS", 150); seed++) {
        char *text = random_scores(seed, 1);
        fg_formula f = formula_of(text);
        uint64_t random = seed;
        for (int i = 0; i < SITES; i++) {
            fg_site at = random_site(&random);
            double gradient[ELEMENTS] = {0};
            by_graph(&f, &at);
            for (const fg_gradient_nodes *g = f.gradients; g < f.gradients + f.gradient_count; g++)
                gradient[fg_element_read(&f.nodes[g->read], HOST, values)] +=
                    values[g->derivative].real;
            assert_derivative(&f, &at, &at.score, values[f.slope].real, text);
            for (int e = 0; e < ELEMENTS; e++)
                assert_derivative(&f, &at, &table[e].real, gradient[e], text);
        }
        reads += f.gradient_count;
        fg_formula_release(&f);
        free(text);
    }
    assert_true(reads > 50);
}

static void division_by_zero_and_overflow_are_defined(void **state) {
    fg_formula f = formula_of("function mask(b, h, q, k) local least = q - q + (1 << 63)\n"
                              "return k // 0 == 0 and k % 0 == k and least // -1 == least and\n"
                              "least % -1 == 0 and abs(least) == least and least - 1 > 0 end");
    by_graph(&f, &(fg_site){.query = 5, .key = 9});
    assert_int_equal(values[f.mask].whole, 1);
    fg_formula_release(&f);
}

int main(void) {
    for (int i = 0; i < ELEMENTS; i++) ids[i].whole = i * i - 20, table[i].real = i / 8.0 - 0.4;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_expressions_mean_what_lua_says),
        cmocka_unit_test(all_of_luas_syntax_survives_the_rewriting),
        cmocka_unit_test(derivatives_match_finite_differences),
        cmocka_unit_test(division_by_zero_and_overflow_are_defined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
