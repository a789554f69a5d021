#include "tests/variants/expressions.h"

#include <stdio.h>
#include <string.h>

#include "autotune/reference/numbers.h"
#include "tests/support/harness.h"

// A kind of expression is a capital letter, which its forms may use. Forms end in semicolons.
typedef struct rule {
    char kind;
    const char *leaves, *branches;
} rule;

static const rule RULES[] = {
    {'I', "q;k;q;k;(q + offset);(q + offset - k);(k - q);h;b;n;m;(n - 7);len_k;ids[k % 11];#ids;",
     "(I + I);(I - I);(I * I);(3 * I);(-I);(I // n);(I % n);(I // m);(I % m);(I // 16);(I % 16);"
     "(I // -5);(I % 6);(I // I);(I % I);abs(I);min(I, I);max(I, I);(I & I);(I | I);(I ~ I);(~I);"
     "(I & 31);(I << 3);(I >> 2);(I << m);(I >> I % 70);(I * 4000000000);where(B, I, I);"
     "(B and I or B and I or I);"},
    {'B', "(I < I);(I <= I);(I == I);(I >= I);",
     "(I < I);(I > I);(I <= I);(I ~= I);(I >= I);(B and B);(B or B);(not B);(B == B);"
     "where(B, B, B);"},
    {'D', "(q - k);(q + offset - k);(2 * k - q);abs(k - q);(-abs(q - k));(k % 9);h;", "D;"},
    {'F', "s;s;s;(gain * s);(D / 300);(gain * D / 200);table[h][k % 5];table[0][q % 5];0.7;gain;",
     "(F + F);(F - F);(F * F);(-F);(F / (2 + sin(F)));(F / gain);tanh(F);exp(tanh(F));sigmoid(F);"
     "exp2(sin(F));log2(2 + sin(F));log1p(sin(F) / 2);erf(F);softplus(F);logsigmoid(F);atan(3 * F);"
     "log(2 + cos(F));sqrt(1 + F ^ 2);abs(F);min(F, F);max(F, F);"
     "((2 + cos(F)) ^ tanh(F));(2 ^ sin(F));(F ^ 3 / 9);where(q % 3 == k % 2, F, F);"
     "where(s < 0.3 and exp(s) / exp(s) > 0, F, F);(F + table[h][floor(s) % 5]);"},
    {'R', "q;k;(q - k);(0.5 * k);(k / 3);gain;(gain * 1e30);(gain * inf);(gain * 0);n;(k % n);",
     "(R + R);(R - R);(R * R * 1.0);(R / R);(-R);abs(R);min(R, R);max(R, R);sqrt(R);exp(R / 99);"
     "log(R);tanh(R / 99);floor(R * 0.3);ceil(R / 7);(R // 2.5);(R % 2.5);sin(R);(R ^ gain);"
     "exp2(R / 99);log2(R);log1p(R / 99);erf(R / 99);sigmoid(R);softplus(R);where(W, R, R);"
     "atan(R);round(R / 4);"},
    {'W', "(R < R);(R >= R);", "(R < R);(R <= R);(R == R);(R > R);(W and W);(W or B);(not W);"},
};

// NOLINTNEXTLINE(misc-no-recursion)
static void expand(FILE *to, char kind, int depth, uint64_t *state) {
    const rule *r = RULES;
    while (r->kind != kind) r++;
    const char *form = depth > 0 ? r->branches : r->leaves;
    int64_t count = 0;
    for (const char *at = form; *at; at++) count += *at == ';';
    for (int64_t skip = fg_random_below(state, count); skip; skip--) form = strchr(form, ';') + 1;
    for (; *form != ';'; form++) {
        if (*form >= 'A' && *form <= 'Z')
            expand(to, *form, depth - 1, state);
        else
            fputc(*form, to);
    }
}

static char *variant(const char *signature, char kind, uint64_t seed, int count) {
    char *text = NULL;
    size_t size;
    FILE *to = open_memstream(&text, &size);
    assert_non_null(to);
    fprintf(to,
            "local n, m = int('n', 7), int('m', { default = 3, min = 0, max = 40 })\n"
            "local gain, which = float('gain', 0.75), int('which', 0)\n"
            "local ids, table = tensor('ids', 'int32', 1), tensor('table', 'float32', 2, "
            "{ gradient = true })\nfunction %s\n  local x\n",
            signature);
    for (int i = 0; i < count; i++) {
        fprintf(to, i ? "  x = where(which == %d, " : "  x = ", i);
        expand(to, kind, 1 + i % 3 + (count == 1 ? 2 : 0), &seed);
        fputs(i ? ", x)\n" : "\n", to);
    }
    fputs("  return x\nend\n", to);
    assert_int_equal(fclose(to), 0);
    return text;
}

char *random_scores(uint64_t seed, int count) {
    return variant("score(s, b, h, q, k)", 'F', seed, count);
}
char *random_exact_masks(uint64_t seed, int count) {
    return variant("mask(b, h, q, k)", 'B', seed, count);
}
char *random_wild_masks(uint64_t seed, int count) {
    return variant("mask(b, h, q, k)", 'W', seed, count);
}
