// The flashgen command.
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/completion.h"
#include "cli/output.h"

enum {
    TAKES_MANY = TAKES_PROBLEM | TAKES_LISTS,
    RUNS_ON_GPU = TAKES_MANY | TAKES_TRIAL | TAKES_DEVICE | TAKES_JSON
};

static int run_completion(options *o);

static const command COMMANDS[] = {
    {"emit", "print a kernel's CUDA source, PTX or launches", TAKES_PROBLEM | TAKES_FORMAT, NULL,
     run_emit},
    {"compile", "compile kernels into the cache", TAKES_MANY | TAKES_JSON, "[MANIFEST...]",
     run_compile},
    {"check", "run kernels on the GPU against float64", RUNS_ON_GPU, "[MANIFEST...]", run_check},
    {"bench", "time kernels on the GPU", RUNS_ON_GPU, "[MANIFEST...]", run_bench},
    {"tune", "find this GPU's fastest tilings",
     TAKES_MANY | TAKES_TUNING | TAKES_DEVICE | TAKES_JSON, "[MANIFEST...]", run_tune},
    {"records", "list, export, import, pin or remove tuning records",
     TAKES_PROBLEM | TAKES_DEVICE | TAKES_OUTPUT | TAKES_JSON,
     "[list WORD...|export|import FILE...|pin|remove]", run_records},
    {"pack", "compile kernels into a pack, or merge packs",
     TAKES_MANY | TAKES_PACKING | TAKES_OUTPUT, "-o FILE [MANIFEST... or PACK...]", run_pack},
    {"inspect", "list and verify packs", TAKES_JSON, "FILE...", run_inspect},
    {"cache", "list or clear the cache", TAKES_CLEARING | TAKES_JSON, "[list|clear|dir]",
     run_cache},
    {"doctor", "try all that flashgen needs, and say how to get what is missing",
     TAKES_DEVICE | TAKES_HEALTH | TAKES_JSON, NULL, run_doctor},
    {"completion", "print a script that completes commands in bash or zsh", 0, NULL,
     run_completion},
};
enum { COMMAND_COUNT = sizeof COMMANDS / sizeof COMMANDS[0] };

static int run_completion(options *o) {
    (void)o;
    print_completion(COMMANDS, COMMAND_COUNT);
    return EXIT_OK;
}

static void print_usage(FILE *to) {
    fputs("Usage: flashgen COMMAND [OPTION...]\n\nCommands:\n", to);
    for (int i = 0; i < COMMAND_COUNT; i++) {
        fprintf(to, "  %-11s %s\n", COMMANDS[i].name, COMMANDS[i].summary);
    }
    fputs("\nExample: flashgen compile --arch sm_90a --d 128 --dtype bf16 --causal\n"
          "`flashgen COMMAND --help` lists a command's options.\n",
          to);
}

static int dispatch(int argc, const char **argv) {
    const char *asked[] = {argv[0], argc > 2 ? argv[2] : "", "--help", NULL};
    if (argc == 3 && strcmp(argv[1], "help") == 0) argv = asked;
    const char *name = argc > 1 ? argv[1] : "";
    for (int i = 0; i < COMMAND_COUNT; i++) {
        if (strcmp(name, COMMANDS[i].name) != 0) continue;
        options o;
        const bool parsed = options_parse(&COMMANDS[i], argc - 1, argv + 1, &o);
        const int status = parsed ? COMMANDS[i].run(&o) : EXIT_USAGE;
        options_release(&o);
        return status;
    }
    if (strcmp(name, "--version") == 0) {
        printf("flashgen %s\n", fg_version());
        return EXIT_OK;
    }
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return EXIT_OK;
    }
    if (argc > 1) complain(EXIT_USAGE, "there is no command '%s'\n", name);
    print_usage(stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    signal(SIGXFSZ, SIG_IGN); // a write past `ulimit -f` then fails as on a full disk
    const int status = flags_load() ? dispatch(argc, (const char **)argv) : EXIT_FAILED;
    if (fflush(stdout) == 0 && !ferror(stdout)) return status;
    perror("flashgen: cannot write the output");
    return EXIT_FAILED;
}
