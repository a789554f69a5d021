// Reads a launch program's words, definitions and expressions, into a graph.
#ifndef FG_EXPRESSION_H
#define FG_EXPRESSION_H

#include <stddef.h>

#include "runtime/launch/graph.h"

enum { FG_MOST_DEFINITIONS = 256 };

// A part of the text.
typedef struct fg_word {
    const char *text;
    size_t length;
} fg_word;

// It is read when it is used, and sees the definitions before it.
typedef struct fg_definition {
    fg_word name; // its parameters and its expression follow
    bool known;   // it has no parameters, and `value` is its node
    fg_register value;
} fg_definition;

// After the first fault, the text seems to have ended, and results mean nothing.
typedef struct fg_parser {
    const char *text, *at;
    char fault[400];
    int depth, steps;
    int definition_count;
    fg_definition definitions[FG_MOST_DEFINITIONS];
    fg_graph graph;
} fg_parser;

// `parser` must be all zeros.
void fg_parser_start(fg_parser *parser, const char *text);
bool fg_parser_at_end(fg_parser *parser);
void fg_parser_fail(fg_parser *parser, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

// Passes these symbols if they come next; the second fails if they do not.
bool fg_parser_accept(fg_parser *parser, const char *symbols);
void fg_parser_expect(fg_parser *parser, const char *symbols);

fg_word fg_parse_name(fg_parser *parser);
bool fg_word_is(fg_word word, const char *name);

// What follows `let`, up to the semicolon.
void fg_parse_definition(fg_parser *parser);

fg_register fg_parse_expression(fg_parser *parser);

#endif
