#include "runtime/launch/graph.h"

#include <stdlib.h>
#include <string.h>

static fg_register fail(fg_graph *g, const char *fault) {
    if (!g->fault) g->fault = fault;
    return 0;
}

static fg_register append(fg_graph *g, fg_graph_node node, fg_number value) {
    if (g->count == FG_MOST_VALUES) return fail(g, "it has too many expressions");
    node.instruction.result = (fg_register)g->count;
    g->nodes[g->count] = node, g->constants[g->count] = value;
    return (fg_register)g->count++;
}

static fg_register constant(fg_graph *g, fg_number value, bool real) {
    for (int i = 0; i < g->count; i++) {
        const fg_graph_node *n = &g->nodes[i];
        if (g->constants[i].whole == value.whole && n->stage == FG_CONSTANT && n->real == real)
            return (fg_register)i;
    }
    return append(g, (fg_graph_node){.real = real}, value);
}

fg_register fg_graph_whole(fg_graph *graph, int64_t x) {
    return constant(graph, (fg_number){.whole = x}, false);
}

fg_register fg_graph_real(fg_graph *graph, double x) {
    return constant(graph, (fg_number){.real = x}, true);
}

static fg_register shared(fg_graph *g, fg_graph_node node) {
    const fg_instruction *wanted = &node.instruction;
    for (int i = 0; i < g->count; i++) {
        const fg_instruction *known = &g->nodes[i].instruction;
        if (known->operation == wanted->operation &&
            memcmp(known->operands, wanted->operands, sizeof known->operands) == 0)
            return (fg_register)i;
    }
    return append(g, node, (fg_number){0});
}

fg_register fg_graph_read(fg_graph *graph, uint16_t offset, fg_stage stage) {
    return shared(graph, (fg_graph_node){{FG_OP_READ, .operands = {offset}}, .stage = stage});
}

static void inherit(fg_graph *g, fg_graph_node *node, fg_register operand) {
    const fg_graph_node *from = &g->nodes[operand];
    if (from->stage > node->stage) node->stage = from->stage;
    if (from->loop && node->loop && from->loop != node->loop)
        fail(g, "an argmin varies with another one's variable");
    if (from->loop) node->loop = from->loop;
}

static fg_register operate(fg_graph *g, fg_operation operation, bool real, fg_register x,
                           fg_register y, fg_register z) {
    fg_graph_node node = {{(uint16_t)operation, .operands = {x, y, z}}, .real = real};
    for (int i = 0; i < 3; i++) inherit(g, &node, node.instruction.operands[i]);
    if (node.stage != FG_CONSTANT) return shared(g, node);
    const fg_instruction now = {(uint16_t)operation, .operands = {0, 1, 2}, .inputs = FG_ANY_INPUT};
    fg_number values[] = {g->constants[x], g->constants[y], g->constants[z]};
    fg_instructions_run(&now, &now + 1, FG_ANY_INPUT, values);
    return constant(g, values[0], real);
}

static fg_register to_real(fg_graph *g, fg_register x) {
    return g->nodes[x].real ? x : operate(g, FG_OP_TO_REAL, true, x, 0, 0);
}

static void require_whole(fg_graph *g, fg_register x) {
    if (g->nodes[x].real) fail(g, "a real stands where a whole number must");
}

fg_register fg_graph_apply(fg_graph *graph, fg_operation operation, fg_register x, fg_register y) {
    if (operation >= FG_OP_ADD && (graph->nodes[x].real || graph->nodes[y].real)) {
        x = to_real(graph, x), y = to_real(graph, y);
        return operate(graph, operation + 1, operation != FG_OP_LESS, x, y, 0);
    }
    require_whole(graph, x), require_whole(graph, y);
    return operate(graph, operation, false, x, y, 0);
}

fg_register fg_graph_select(fg_graph *graph, fg_register condition, fg_register x, fg_register y) {
    const bool real = graph->nodes[x].real || graph->nodes[y].real;
    if (real) x = to_real(graph, x), y = to_real(graph, y);
    require_whole(graph, condition);
    const int64_t known = graph->constants[condition].whole;
    if (graph->nodes[condition].stage == FG_CONSTANT && known != FG_NO_VALUE) return known ? x : y;
    return operate(graph, FG_OP_SELECT, real, condition, x, y);
}

fg_register fg_graph_variable(fg_graph *graph) {
    const fg_graph_node node = {.stage = FG_BY_SHAPE, .loop = (fg_register)graph->count};
    return append(graph, node, (fg_number){0});
}

fg_register fg_graph_argmin(fg_graph *graph, fg_register variable, fg_register first,
                            fg_register last, fg_register margin, fg_register cost) {
    require_whole(graph, first), require_whole(graph, last);
    margin = to_real(graph, margin), cost = to_real(graph, cost);
    fg_graph_node node = {
        .instruction = {FG_OP_ARGMIN, .operands = {variable, first, last, margin, cost}}};
    for (int i = 0; i < 5; i++) inherit(graph, &node, node.instruction.operands[i]);
    node.loop = 0;
    return append(graph, node, (fg_number){0});
}

// Operands come before the nodes that use them, so one pass backward finds all.
static void mark_needed(fg_graph *g) {
    for (int i = g->count; i-- > 0;) {
        const fg_instruction *in = &g->nodes[i].instruction;
        for (int k = 0; g->nodes[i].needed && in->operation > FG_OP_READ && k < 5; k++)
            g->nodes[in->operands[k]].needed = true;
    }
}

// The read of a size has just its own bit. Sizes that had to share one would only cost time.
static void mark_inputs(fg_graph *g) {
    unsigned sizes = 0;
    for (fg_graph_node *n = g->nodes; n < g->nodes + g->count; n++) {
        fg_instruction *in = &n->instruction;
        const bool size = in->operation == FG_OP_READ && n->stage == FG_BY_SHAPE;
        in->inputs = size ? 2U << sizes++ % 31 : FG_ANY_INPUT;
        for (int k = 0; in->operation > FG_OP_READ && k < 5; k++)
            in->inputs |= g->nodes[in->operands[k]].instruction.inputs;
    }
}

// Returns the end of what it has written.
static fg_instruction *emit_argmin(const fg_graph *g, const fg_graph_node *argmin,
                                   fg_instruction *to) {
    fg_instruction *head = to++;
    *head = argmin->instruction;
    for (const fg_graph_node *n = &g->nodes[head->operands[0]] + 1; n < argmin; n++) {
        if (n->needed && n->loop == head->operands[0]) *to++ = n->instruction, head->body++;
    }
    return to;
}

static fg_instruction *emit_stage(const fg_graph *g, fg_stage stage, bool reads,
                                  fg_instruction *to) {
    for (const fg_graph_node *n = g->nodes; n < g->nodes + g->count; n++) {
        const fg_operation operation = n->instruction.operation;
        if (!n->needed || n->loop || n->stage != stage || (operation == FG_OP_READ) != reads)
            continue;
        if (operation == FG_OP_ARGMIN) {
            to = emit_argmin(g, n, to);
        } else {
            *to++ = n->instruction;
        }
    }
    return to;
}

bool fg_graph_emit(fg_graph *graph, fg_code *code) {
    const size_t count = (size_t)graph->count;
    *code = (fg_code){.instructions = malloc(count * sizeof *code->instructions),
                      .initial = malloc(count * sizeof *code->initial),
                      .value_count = graph->count};
    if (!code->instructions || !code->initial) return false;
    mark_needed(graph);
    mark_inputs(graph);
    fg_instruction *const start = code->instructions, *to = start;
    for (fg_stage stage = FG_BY_SHAPE; stage < FG_STAGES; stage++) {
        code->stages[stage].first = (int)(to - start);
        to = emit_stage(graph, stage, true, to);
        code->stages[stage].after_reads = (int)(to - start);
        to = emit_stage(graph, stage, false, to);
        code->stages[stage].end = (int)(to - start);
    }
    memcpy(code->initial, graph->constants, count * sizeof *code->initial);
    fg_instructions_run(start + code->stages[FG_BY_SHAPE].after_reads,
                        start + code->stages[FG_BY_SHAPE].end, FG_ANY_INPUT, code->initial);
    return true;
}
