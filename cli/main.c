// The flashgen command.
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"

enum {
    TAKES_MANY = TAKES_PROBLEM | TAKES_LISTS,
    RUNS_ON_GPU = TAKES_PROBLEM | TAKES_TRIAL | TAKES_DEVICE | TAKES_JSON
};

static const command COMMANDS[] = {
    {"emit", "print a kernel's CUDA source or PTX", TAKES_PROBLEM | TAKES_PTX, NULL, run_emit},
    {"compile", "compile a kernel into the cache", TAKES_PROBLEM | TAKES_JSON, NULL, run_compile},
    {"check", "run a kernel on the GPU against float64", RUNS_ON_GPU, NULL, run_check},
    {"bench", "time a kernel on the GPU", RUNS_ON_GPU, NULL, run_bench},
    {"tune", "find this GPU's fastest tilings",
     TAKES_MANY | TAKES_TUNING | TAKES_DEVICE | TAKES_JSON, "[MANIFEST...]", run_tune},
    {"records", "export, import, pin or remove tuning records",
     TAKES_PROBLEM | TAKES_DEVICE | TAKES_OUTPUT, "[export|import FILE...|pin|remove]",
     run_records},
    {"pack", "compile kernels into a pack", TAKES_MANY | TAKES_PACKING | TAKES_OUTPUT,
     "-o FILE [MANIFEST...]", run_pack},
    {"inspect", "list and verify a pack", TAKES_JSON, "FILE", run_inspect},
    {"cache", "list or clear the cache", TAKES_JSON, "[list|clear|dir]", run_cache},
    {"doctor", "say what was found here, and how to get the rest", TAKES_DEVICE | TAKES_JSON, NULL,
     run_doctor},
};
enum { COMMAND_COUNT = sizeof COMMANDS / sizeof COMMANDS[0] };

static void print_usage(FILE *to) {
    fputs("Usage: flashgen COMMAND [OPTION...]\n\nCommands:\n", to);
    for (int i = 0; i < COMMAND_COUNT; i++) {
        fprintf(to, "  %-8s %s\n", COMMANDS[i].name, COMMANDS[i].summary);
    }
    fputs("\nExample: flashgen compile --arch sm_90a --d 128 --dtype bf16 --causal\n"
          "`flashgen COMMAND --help` lists a command's options.\n",
          to);
}

static int dispatch(int argc, const char **argv) {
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
    if (argc > 1) fprintf(stderr, "flashgen: there is no command '%s'\n\n", name);
    print_usage(stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    const int status = dispatch(argc, (const char **)argv);
    if (fflush(stdout) == 0 && !ferror(stdout)) return status;
    perror("flashgen: cannot write the output");
    return EXIT_FAILED;
}
