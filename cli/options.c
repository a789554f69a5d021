#include "cli/options.h"

#include <popt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/output.h"
#include "cli/values.h"

static bool read_all(const command *c, poptContext context, options *o) {
    int number;
    while ((number = poptGetNextOpt(context)) > 0) {
        const flag *f = flag_numbered(number);
        char *text = poptGetOptArg(context);
        if (text && o->texts[number]) {
            complain(EXIT_USAGE, "--%s is given twice", f->option.longName);
            free(text);
            return false;
        }
        o->texts[number] = text;
        o->narrowed |= f->group == TAKES_PROBLEM && number != ARCH;
        o->described |= f->group == TAKES_PROBLEM && number != ARCH && number != TILE;
        if ((c->takes & TAKES_LISTS) && is_list(f)) continue;
        if (!apply_or_complain(f, text, o)) return false;
    }
    if (number < -1) {
        complain(EXIT_USAGE, "%s: %s; see `flashgen %s --help`", poptBadOption(context, 0),
                 poptStrerror(number), c->name);
        return false;
    }
    if (!c->words && poptPeekArg(context)) {
        complain(EXIT_USAGE, "unexpected argument '%s'; see `flashgen %s --help`",
                 poptPeekArg(context), c->name);
        return false;
    }
    while (o->words && poptPeekArg(context))
        o->words[o->word_count++] = strdup(poptGetArg(context));
    return o->words;
}

bool options_parse(const command *c, int argc, const char **argv, options *o) {
    *o = (options){.problem = {.size = sizeof(fg_problem)},
                   .trial = {.size = sizeof(fg_trial_options), .values = &o->values},
                   .values = {.size = sizeof(fg_args)},
                   .tune = {.size = sizeof(fg_tune_options)},
                   .device = FG_CURRENT_DEVICE,
                   .words = calloc((size_t)argc, sizeof(char *))};
    const flag *f;
    for (int i = 0; (f = flag_of(TAKES_PROBLEM, i)); i++) {
        const char *initial = text_of(f->row, "default");
        if (*initial && !apply_or_complain(f, initial, o)) return false;
    }
    struct poptOption table[FLAG_END + 2] = {0};
    int count = 0;
    for (; (f = flag_of(c->takes, count)); count++) table[count] = f->option;
    table[count] = (struct poptOption){.argInfo = POPT_ARG_INCLUDE_TABLE, .arg = poptHelpOptions};

    char name[64], usage[160];
    snprintf(name, sizeof name, "flashgen %s", c->name);
    snprintf(usage, sizeof usage, "%s%s[OPTION...]%s", c->words ? c->words : "",
             c->words ? " " : "",
             c->takes & TAKES_LISTS ? "\nValues may be lists, as in --d 64,128." : "");
    argv[0] = name;
    poptContext context = poptGetContext(NULL, argc, argv, table, 0);
    poptSetOtherOptionHelp(context, usage);
    const bool ok = read_all(c, context, o);
    poptFreeContext(context);
    argv[0] = c->name;
    return ok;
}

void options_release(options *o) {
    for (int i = 0; i < FLAG_END; i++) free(o->texts[i]);
    for (int i = 0; i < o->word_count; i++) free(o->words[i]);
    free(o->words);
    for (int i = 0; i < o->trial.binding_count; i++) free((char *)o->bindings[i].name);
    free(o->variant);
}
