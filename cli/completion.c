#include "cli/completion.h"

#include <ctype.h>
#include <popt.h>
#include <stdio.h>
#include <string.h>

// The help's alternatives, as in "[list|clear|dir]", without its capitals and punctuation.
static void print_choices(const char *shown) {
    for (; shown && *shown; shown++)
        putchar(islower((unsigned char)*shown) || isdigit((unsigned char)*shown) ? *shown : ' ');
}

static bool has_choices(const char *shown) { return shown && strchr(shown, '|'); }

void print_completion(const command *commands, int count) {
    puts("# Use it with: source <(flashgen completion)\n"
         "_flashgen() {\n"
         "    local word=${COMP_WORDS[COMP_CWORD]} flags=--help words=\n"
         "    case $COMP_CWORD:${COMP_WORDS[1]} in");
    printf("    1:* | 2:help) words='help");
    for (int i = 0; i < count; i++) printf(" %s", commands[i].name);
    puts("' ;;");
    for (const command *c = commands; c < commands + count; c++) {
        printf("    *:%s)\n        flags+='", c->name);
        for (int i = 0; flag_of(c->takes, i); i++)
            printf(" --%s", flag_of(c->takes, i)->option.longName);
        printf("'\n        ((COMP_CWORD > 2)) || words='");
        if (has_choices(c->words)) print_choices(c->words);
        puts("' ;;");
    }
    puts("    esac\n    case ${COMP_WORDS[COMP_CWORD - 1]} in");
    for (int i = 0; flag_of(~0U, i); i++) {
        if (!has_choices(flag_of(~0U, i)->option.argDescrip)) continue;
        printf("    --%s) words='", flag_of(~0U, i)->option.longName);
        print_choices(flag_of(~0U, i)->option.argDescrip);
        puts("' ;;");
    }
    puts("    esac\n"
         "    [[ $word != -* ]] || words=$flags\n"
         "    COMPREPLY=($(compgen -W \"$words\" -- \"$word\"))\n"
         "}\n"
         "complete -o default -F _flashgen flashgen");
}
