#include "autotune/reference/formula.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gen/lua/generate.h"

// clang-format off
#define VARIABLES(X)                                                                               \
    X(batch) X(head) X(query) X(key) X(len_q) X(len_k) X(offset) X(first_q) X(first_k) X(heads)    \
    X(heads_kv) X(block)
#define OPERATIONS(X)                                                                              \
    VARIABLES(X) X(score) X(const) X(param) X(extent) X(read) X(where)                             \
    X(add) X(sub) X(mul) X(min) X(max) X(abs) X(idiv) X(mod) X(band) X(bor) X(bxor) X(shl) X(shr)  \
    X(toint) X(tofloat) X(div) X(pow) X(neg) X(floor) X(exp) X(log) X(sqrt) X(tanh) X(sin) X(cos)  \
    X(exp2) X(log2) X(log1p) X(erf) X(sigmoid) X(softplus) X(atan) X(rint)                        \
    X(lt) X(le) X(eq) X(not) X(and) X(or)
// clang-format on

#define CODE(name) OP_##name,
#define NAME(name) #name,
enum { OPERATIONS(CODE) OPS };
static const char *const OP_NAMES[OPS] = {OPERATIONS(NAME)};

static int integer_at(const json_t *list, size_t i) {
    return (int)json_integer_value(json_array_get(list, i));
}

static bool read_node(json_t *json, fg_node *node) {
    const char *op;
    int real;
    json_int_t bits;
    json_t *operands = NULL;
    node->input = -1;
    if (json_unpack(json, "{s:s s:b s:I s?i s?o}", "op", &op, "real", &real, "bits", &bits, "input",
                    &node->input, "operands", &operands) != 0) {
        return false;
    }
    while (node->op < OPS && strcmp(op, OP_NAMES[node->op]) != 0) node->op++;
    node->real = real, node->constant.whole = bits;
    node->operand_count = (int)json_array_size(operands);
    for (size_t i = 0; i < FG_COUNT(node->operands); i++)
        node->operands[i] = integer_at(operands, i);
    return node->op < OPS;
}

// The roots are the mask, the score and its slope, and then each read and the derivative by it.
static fg_status read_formula(const json_t *json, fg_formula *f) {
    const json_t *nodes = json_object_get(json, "nodes"), *roots = json_object_get(json, "roots");
    if (!json_array_size(nodes) || json_array_size(roots) < 3) return FG_OUT_OF_MEMORY();
    f->node_count = (int)json_array_size(nodes);
    f->gradient_count = ((int)json_array_size(roots) - 3) / 2;
    f->nodes = calloc((size_t)f->node_count, sizeof *f->nodes);
    f->gradients = calloc((size_t)f->gradient_count + 1, sizeof *f->gradients);
    if (!f->nodes || !f->gradients) return FG_OUT_OF_MEMORY();
    f->mask = integer_at(roots, 0), f->score = integer_at(roots, 1),
    f->slope = integer_at(roots, 2);
    for (size_t i = 0; i < (size_t)f->gradient_count; i++)
        f->gradients[i] =
            (fg_gradient_nodes){integer_at(roots, 3 + 2 * i), integer_at(roots, 4 + 2 * i)};
    for (size_t i = 0; i < (size_t)f->node_count; i++) {
        if (!read_node(json_array_get(nodes, i), &f->nodes[i]))
            return FG_FAIL(FG_ERROR_UNSUPPORTED,
                           "the reference cannot evaluate the variant's node %zu", i);
        fg_node *node = &f->nodes[i];
        node->from_tensor = node->op == OP_read || node->op == OP_extent;
        for (int n = 0; n < node->operand_count; n++)
            node->from_tensor |= f->nodes[node->operands[n]].from_tensor;
    }
    return FG_OK;
}

fg_status fg_formula_create(const fg_problem *problem, fg_formula *formula) {
    *formula = (fg_formula){0};
    fg_request request;
    char *results[2];
    FG_TRY(fg_request_from(problem, &request));
    FG_TRY(fg_script_call("formula", fg_push_request, &request, results));
    json_t *json = json_loads(results[0], 0, NULL);
    free(results[0]);
    const fg_status status = read_formula(json, formula);
    json_decref(json);
    return status;
}

void fg_formula_release(fg_formula *formula) {
    free(formula->nodes);
    free(formula->gradients);
    *formula = (fg_formula){0};
}

bool fg_input_is_real(const fg_input *input) { return FG_DTYPES[input->type].fraction_bits; }

size_t fg_element_count(const fg_host_input *t) {
    return (size_t)(t->extent[0] * t->extent[1] * t->extent[2] * t->extent[3]);
}

size_t fg_element_read(const fg_node *read, const fg_host_input *inputs, const fg_value *values) {
    int64_t element = 0;
    for (int axis = 0; axis < read->operand_count; axis++) {
        const int64_t extent = inputs[read->input].extent[axis],
                      index = values[read->operands[axis]].whole;
        element = element * extent + (index < 0 ? 0 : index < extent ? index : extent - 1);
    }
    return (size_t)element;
}

static uint64_t quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (uint64_t)a * (uint64_t)b;
    return (uint64_t)(a / b - (a % b != 0 && (a < 0) != (b < 0)));
}

static uint64_t shifted(uint64_t a, int64_t by) {
    return by <= -64 || by >= 64 ? 0 : by < 0 ? a >> -by : a << by;
}

// Operands and result are integers or booleans. Unsigned arithmetic wraps as Lua's does.
static uint64_t on_integers(int op, int64_t a, int64_t b) {
    const uint64_t x = (uint64_t)a, y = (uint64_t)b;
    switch (op) {
    case OP_add: return x + y;
    case OP_sub: return x - y;
    case OP_mul: return x * y;
    case OP_min: return a < b ? x : y;
    case OP_max: return a > b ? x : y;
    case OP_abs: return a < 0 ? -x : x;
    case OP_idiv: return quotient(a, b);
    case OP_mod: return x - quotient(a, b) * y;
    case OP_bxor: return x ^ y;
    case OP_shl: return shifted(x, b);
    case OP_shr: return shifted(x, (int64_t)-y);
    case OP_lt: return a < b;
    case OP_le: return a <= b;
    case OP_eq: return a == b;
    case OP_not: return !a;
    case OP_band:
    case OP_and: return x & y;
    default: return x | y;
    }
}

static double on_reals(int op, double a, double b) {
    switch (op) {
    case OP_add: return a + b;
    case OP_sub: return a - b;
    case OP_mul: return a * b;
    case OP_div: return a / b;
    case OP_pow: return pow(a, b);
    case OP_min: return fmin(a, b);
    case OP_max: return fmax(a, b);
    case OP_abs: return fabs(a);
    case OP_neg: return -a;
    case OP_floor: return floor(a);
    case OP_exp: return exp(a);
    case OP_log: return log(a);
    case OP_sqrt: return sqrt(a);
    case OP_tanh: return tanh(a);
    case OP_sin: return sin(a);
    case OP_cos: return cos(a);
    case OP_exp2: return exp2(a);
    case OP_log2: return log2(a);
    case OP_log1p: return log1p(a);
    case OP_erf: return erf(a);
    case OP_sigmoid: return 1 / (1 + exp(-a));
    case OP_softplus: return fmax(a, 0) + log1p(exp(-fabs(a)));
    case OP_atan: return atan(a);
    case OP_rint: return rint(a);
    case OP_lt: return a < b;
    case OP_le: return a <= b;
    case OP_eq: return a == b;
    default: return a; // to an integer
    }
}

static int64_t saturated(double x, double limit) { return (int64_t)fmin(fmax(x, -limit), limit); }

static fg_value value_of(const fg_formula *f, const fg_node *n, const fg_host_input *inputs,
                         const fg_site *site, const fg_value *values) {
    switch (n->op) {
#define VARIABLE(name)                                                                             \
    case OP_##name: return (fg_value){.whole = site->name};
        VARIABLES(VARIABLE)
    case OP_score: return (fg_value){.real = site->score};
    case OP_const: return n->constant;
    case OP_extent: return (fg_value){.whole = inputs[n->input].extent[n->constant.whole]};
    case OP_param:
        if (n->real) return (fg_value){.real = (float)inputs[n->input].scalar};
        return (fg_value){.whole = saturated(inputs[n->input].scalar, INT32_MAX)};
    case OP_read:
        if (!inputs[n->input].values) return (fg_value){0};
        return inputs[n->input].values[fg_element_read(n, inputs, values)];
    default: break;
    }
    const fg_value a = values[n->operands[0]], b = values[n->operands[1]];
    if (n->op == OP_where) return a.whole ? b : values[n->operands[2]];
    if (n->op == OP_tofloat) return (fg_value){.real = (double)a.whole};
    if (!f->nodes[n->operands[0]].real)
        return (fg_value){.whole = (int64_t)on_integers(n->op, a.whole, b.whole)};
    const double result = on_reals(n->op, a.real, b.real);
    return n->real ? (fg_value){.real = result}
                   : (fg_value){.whole = saturated(result, 0x1p31 - 128)};
}

void fg_formula_evaluate(const fg_formula *formula, const fg_host_input *inputs,
                         const fg_site *site, int first, int end, fg_value *values) {
    for (int i = first; i < end; i++)
        values[i] = value_of(formula, &formula->nodes[i], inputs, site, values);
}

int fg_stray_axis(const fg_node *read, const fg_host_input *inputs, const fg_value *values) {
    for (int axis = 0; axis < read->operand_count; axis++) {
        const int64_t extent = inputs[read->input].extent[axis],
                      index = values[read->operands[axis]].whole;
        if (extent > 1 && (index < 0 || index >= extent)) return axis;
    }
    return -1;
}

static int culprit_of(const fg_node *n, const fg_value *values, const int *culprits) {
    const int *x = n->operands;
    if (n->op == OP_where && culprits[x[0]] < 0) return culprits[x[values[x[0]].whole ? 1 : 2]];
    int culprit = -1;
    for (int i = n->operand_count - 1; i >= 0; i--) {
        const bool decides = n->op == (values[x[i]].whole ? OP_or : OP_and);
        if (culprits[x[i]] >= 0) culprit = culprits[x[i]];
        if (culprits[x[i]] < 0 && decides) return -1;
    }
    return culprit;
}

void fg_formula_blame(const fg_formula *formula, const fg_host_input *inputs,
                      const fg_value *values, int first, int end, int *culprits) {
    for (int i = first; i < end; i++) {
        const fg_node *n = &formula->nodes[i];
        culprits[i] = n->from_tensor ? culprit_of(n, values, culprits) : -1;
        if (culprits[i] < 0 && n->op == OP_read && fg_stray_axis(n, inputs, values) >= 0)
            culprits[i] = i;
    }
}
