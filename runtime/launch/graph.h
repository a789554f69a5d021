// The graph of a launch program's expressions. Equal expressions share a node, those of constants
// are computed at once, and what nothing needs is left out of the code.
#ifndef FG_GRAPH_H
#define FG_GRAPH_H

#include <stdbool.h>

#include "runtime/launch/code.h"

typedef struct fg_graph_node {
    fg_instruction instruction; // whose result is the node's own index
    fg_stage stage;
    fg_register loop; // the variable of the argmin that it varies with, or 0
    bool real, needed;
} fg_graph_node;

// All zeros but for a count of 1 is an empty graph: node 0 is the constant 0.
typedef struct fg_graph {
    int count;
    const char *fault; // the first; from then on, results are some node that exists
    fg_graph_node nodes[FG_MOST_VALUES];
    fg_number constants[FG_MOST_VALUES]; // beside them
} fg_graph;

fg_register fg_graph_whole(fg_graph *graph, int64_t x);
fg_register fg_graph_real(fg_graph *graph, double x);
fg_register fg_graph_read(fg_graph *graph, uint16_t offset, fg_stage stage);

// `operation` is the form for whole numbers. If either operand is real, so is the other.
fg_register fg_graph_apply(fg_graph *graph, fg_operation operation, fg_register x, fg_register y);
fg_register fg_graph_select(fg_graph *graph, fg_register condition, fg_register x, fg_register y);

// A new variable, and then the argmin over it.
fg_register fg_graph_variable(fg_graph *graph);
fg_register fg_graph_argmin(fg_graph *graph, fg_register variable, fg_register first,
                            fg_register last, fg_register margin, fg_register cost);

// The code for the nodes that are marked as needed. False if memory runs out; the caller frees what
// `code` owns either way.
bool fg_graph_emit(fg_graph *graph, fg_code *code);

#endif
