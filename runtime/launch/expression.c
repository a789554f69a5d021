#include "runtime/launch/expression.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "runtime/launch/variables.h"
#include "runtime/os/text.h"

// Definitions expand at each use, so the text's length bounds neither the work nor the stack.
enum { MOST_STEPS = 100000, MOST_DEPTH = 48, MOST_PARAMETERS = 6, LONGEST_WORD = 63 };
enum { QUOTED = 200 }; // of the line at fault

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"
#define DIGITS "0123456789"

void fg_parser_start(fg_parser *parser, const char *text) {
    parser->text = parser->at = text;
    parser->graph.count = 1;
}

void fg_parser_fail(fg_parser *parser, const char *format, ...) {
    if (!*parser->fault) {
        const char *line = parser->at;
        while (line > parser->text && line[-1] != '\n') line--;
        char cause[160];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(cause, sizeof cause, format, arguments);
        va_end(arguments);
        const char *end = fg_find_unprintable(line);
        const size_t length = end ? (size_t)(end - line) : strlen(line);
        snprintf(parser->fault, sizeof parser->fault, "%s, in `%.*s`", cause,
                 length < QUOTED ? (int)length : QUOTED, line);
    }
    parser->at = "";
}

static char peek(fg_parser *p) {
    if (*p->fault) p->at = "";
    for (; *p->at == ' ' || *p->at == '\n'; p->at++) p->steps++;
    if (p->steps > MOST_STEPS) fg_parser_fail(p, "it takes too long to read");
    if (p->graph.fault) fg_parser_fail(p, "%s", p->graph.fault);
    return *p->at;
}

bool fg_parser_at_end(fg_parser *parser) { return !peek(parser); }

bool fg_parser_accept(fg_parser *parser, const char *symbols) {
    if (peek(parser) != *symbols || strncmp(parser->at, symbols, strlen(symbols)) != 0)
        return false;
    parser->at += strlen(symbols), parser->steps++;
    return true;
}

void fg_parser_expect(fg_parser *parser, const char *symbols) {
    if (!fg_parser_accept(parser, symbols)) fg_parser_fail(parser, "'%s' is missing", symbols);
}

static fg_word parse_word(fg_parser *p) {
    peek(p);
    const fg_word word = {p->at, strspn(p->at, LETTERS DIGITS ".")};
    p->at += word.length, p->steps++;
    if (word.length > 0 && word.length <= LONGEST_WORD) return word;
    fg_parser_fail(p, word.length ? "a word is too long" : "a name or a number is missing");
    return (fg_word){"", 0};
}

fg_word fg_parse_name(fg_parser *parser) {
    if (!strchr(LETTERS, peek(parser))) fg_parser_fail(parser, "a name is missing");
    return parse_word(parser);
}

static bool same(fg_word a, fg_word b) {
    return a.length == b.length && memcmp(a.text, b.text, a.length) == 0;
}

bool fg_word_is(fg_word word, const char *name) {
    return same(word, (fg_word){name, strlen(name)});
}

void fg_parse_definition(fg_parser *parser) {
    const fg_word name = fg_parse_name(parser);
    if (parser->definition_count == FG_MOST_DEFINITIONS)
        fg_parser_fail(parser, "it has too many definitions");
    if (*parser->fault) return;
    parser->definitions[parser->definition_count++] = (fg_definition){.name = name};
    parser->at += strcspn(parser->at, ";");
}

// The parameters and argmin variables that an expression sees, the innermost first.
typedef struct binding {
    const struct binding *outer;
    fg_word name;
    fg_register value;
} binding;

typedef struct scope {
    const binding *bindings;
    int definitions; // it sees the first so many
} scope;

// Digits with at most one point. It does not use strtod, which follows the locale.
static fg_register parse_number(fg_parser *p) {
    const fg_word word = parse_word(p);
    const char *point = memchr(word.text, '.', word.length);
    int64_t digits = 0;
    double divisor = 1;
    for (const char *c = word.text; c < word.text + word.length; c++) {
        if (c == point) continue;
        if (!strchr(DIGITS, *c) || __builtin_mul_overflow(digits, 10, &digits) ||
            __builtin_add_overflow(digits, *c - '0', &digits))
            fg_parser_fail(p, "'%.*s' is no number", (int)word.length, word.text);
        if (point && c > point) divisor *= 10;
    }
    return point ? fg_graph_real(&p->graph, (double)digits / divisor)
                 : fg_graph_whole(&p->graph, digits);
}

// NOLINTBEGIN(misc-no-recursion): MOST_DEPTH bounds it
static fg_register parse_choice(fg_parser *p, scope s);

static int parse_arguments(fg_parser *p, scope s, binding arguments[MOST_PARAMETERS]) {
    int count = 0;
    if (!fg_parser_accept(p, "(")) return count;
    do {
        arguments[count].value = parse_choice(p, s);
    } while (++count < MOST_PARAMETERS && fg_parser_accept(p, ","));
    fg_parser_expect(p, ")");
    return count;
}

static fg_register expand(fg_parser *p, fg_definition *definition, binding *arguments, int count) {
    if (*p->fault || (definition->known && !count)) return definition->value;
    const char *const use = p->at;
    scope inner = {.definitions = (int)(definition - p->definitions)};
    p->at = definition->name.text + definition->name.length;
    int bound = 0;
    for (; bound < count && fg_parser_accept(p, bound ? "," : "("); bound++) {
        arguments[bound].outer = inner.bindings, arguments[bound].name = fg_parse_name(p);
        inner.bindings = &arguments[bound];
    }
    if (bound < count || (count ? !fg_parser_accept(p, ")") : peek(p) == '(')) {
        p->at = use;
        fg_parser_fail(p, "'%.*s' does not take %d arguments", (int)definition->name.length,
                       definition->name.text, count);
    }
    fg_parser_expect(p, "=");
    definition->value = parse_choice(p, inner), definition->known = !count;
    fg_parser_expect(p, ";");
    p->at = use;
    return definition->value;
}

// argmin(variable, first, last, margin, cost)
static fg_register parse_argmin(fg_parser *p, scope s) {
    fg_parser_expect(p, "(");
    binding variable = {.outer = s.bindings, .name = fg_parse_name(p)};
    fg_register bounds[3];
    for (int i = 0; i < 3; i++) fg_parser_expect(p, ","), bounds[i] = parse_choice(p, s);
    variable.value = fg_graph_variable(&p->graph);
    fg_parser_expect(p, ",");
    const fg_register cost = parse_choice(p, (scope){&variable, s.definitions});
    fg_parser_expect(p, ")");
    return fg_graph_argmin(&p->graph, variable.value, bounds[0], bounds[1], bounds[2], cost);
}

static fg_register parse_named(fg_parser *p, scope s) {
    static const struct {
        const char *name;
        fg_operation operation;
    } functions[] = {
        {"min", FG_OP_MIN}, {"max", FG_OP_MAX}, {"cdiv", FG_OP_DIVIDE_UP}, {"gcd", FG_OP_GCD}};
    const fg_word name = fg_parse_name(p);
    if (fg_word_is(name, "argmin")) return parse_argmin(p, s);
    binding arguments[MOST_PARAMETERS];
    const int count = parse_arguments(p, s, arguments);
    for (const binding *b = s.bindings; b && !count; b = b->outer) {
        if (same(b->name, name)) return b->value;
    }
    for (int i = s.definitions; i-- > 0;) {
        if (same(p->definitions[i].name, name))
            return expand(p, &p->definitions[i], arguments, count);
    }
    for (size_t i = 0; i < FG_COUNT(functions) && count == 2; i++) {
        if (!fg_word_is(name, functions[i].name)) continue;
        return fg_graph_apply(&p->graph, functions[i].operation, arguments[0].value,
                              arguments[1].value);
    }
    const fg_variable variable = fg_variable_named(name.text, name.length);
    if (variable.stage != FG_CONSTANT && !count)
        return fg_graph_read(&p->graph, (uint16_t)variable.offset, variable.stage);
    fg_parser_fail(p, "there is no %s '%.*s'", count ? "such function as" : "number named",
                   (int)name.length, name.text);
    return 0;
}

static fg_register negation(fg_graph *g, fg_register x) {
    return fg_graph_apply(g, FG_OP_EQUAL, x, 0);
}

static fg_register parse_operand(fg_parser *p, scope s) {
    const bool minus = fg_parser_accept(p, "-"), negated = !minus && fg_parser_accept(p, "!");
    fg_register x;
    if (fg_parser_accept(p, "(")) {
        x = parse_choice(p, s);
        fg_parser_expect(p, ")");
    } else {
        x = strchr(LETTERS, peek(p)) ? parse_named(p, s) : parse_number(p);
    }
    if (minus) return fg_graph_apply(&p->graph, FG_OP_SUBTRACT, 0, x);
    return negated ? negation(&p->graph, x) : x;
}

typedef struct infix {
    const char *symbols;
    int precedence;
    fg_operation operation;
    bool swapped, negated;
} infix;

// `x || y` is `x ? x : y`, and `x && y` is `x ? y : x`. A symbol comes before those that begin it.
static const infix INFIXES[] = {{"||", 1, .operation = FG_OP_SELECT},
                                {"&&", 2, FG_OP_SELECT, .swapped = true},
                                {"==", 3, .operation = FG_OP_EQUAL},
                                {"!=", 3, FG_OP_EQUAL, .negated = true},
                                {"<=", 4, FG_OP_LESS, .swapped = true, .negated = true},
                                {">=", 4, FG_OP_LESS, .negated = true},
                                {"<", 4, .operation = FG_OP_LESS},
                                {">", 4, FG_OP_LESS, .swapped = true},
                                {"+", 5, .operation = FG_OP_ADD},
                                {"-", 5, .operation = FG_OP_SUBTRACT},
                                {"*", 6, .operation = FG_OP_MULTIPLY},
                                {"/", 6, .operation = FG_OP_DIVIDE},
                                {"%", 6, .operation = FG_OP_REMAINDER}};

static const infix *accept_infix(fg_parser *p, int above) {
    const char next = peek(p);
    for (const infix *in = INFIXES; in < INFIXES + FG_COUNT(INFIXES); in++) {
        if (*in->symbols == next && in->precedence > above && fg_parser_accept(p, in->symbols))
            return in;
    }
    return NULL;
}

static fg_register parse_infixes(fg_parser *p, scope s, int above) {
    fg_register left = parse_operand(p, s);
    for (const infix *in; (in = accept_infix(p, above));) {
        const fg_register right = parse_infixes(p, s, in->precedence);
        const fg_register x = in->swapped ? right : left, y = in->swapped ? left : right;
        left = in->operation == FG_OP_SELECT ? fg_graph_select(&p->graph, left, x, y)
                                             : fg_graph_apply(&p->graph, in->operation, x, y);
        if (in->negated) left = negation(&p->graph, left);
    }
    return left;
}

static fg_register parse_choice(fg_parser *p, scope s) {
    if (p->depth == MOST_DEPTH) fg_parser_fail(p, "expressions nest too deeply");
    if (*p->fault) return 0;
    p->depth++;
    fg_register value = parse_infixes(p, s, 0);
    if (fg_parser_accept(p, "?")) {
        const fg_register then = parse_choice(p, s);
        fg_parser_expect(p, ":");
        const fg_register otherwise = parse_choice(p, s);
        value = fg_graph_select(&p->graph, value, then, otherwise);
    }
    p->depth--;
    return value;
}
// NOLINTEND(misc-no-recursion)

fg_register fg_parse_expression(fg_parser *parser) {
    return parse_choice(parser, (scope){.definitions = parser->definition_count});
}
