// flashgen pack and flashgen inspect.
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/files.h"
#include "cli/output.h"

static bool is_identifier(const char *name) {
    const char *at = name;
    while (isalnum((unsigned char)*at) || *at == '_') at++;
    return !*at && at > name && !isdigit((unsigned char)*name);
}

static bool write_as_c(const char *path, const char *name, const unsigned char *bytes,
                       uint64_t size) {
    char *source = NULL;
    size_t length;
    FILE *to = open_memstream(&source, &length);
    if (!to) return false;
    fprintf(to,
            "/* A flashgen pack. Declare these two, and call fg_engine_add_pack(engine, %s, "
            "%s_size). */\n"
            "#include <stdint.h>\n\n#ifdef __cplusplus\nextern \"C\" {\n#endif\n"
            "extern const unsigned char %s[];\nextern const uint64_t %s_size;\n"
            "#ifdef __cplusplus\n}\n#endif\n\nconst uint64_t %s_size = %" PRIu64
            ";\nconst unsigned char %s[] = {",
            name, name, name, name, name, size, name);
    for (uint64_t i = 0; i < size; i++) fprintf(to, "%s%u,", i % 24 ? "" : "\n", bytes[i]);
    fputs("\n};\n", to);
    const bool written = fclose(to) == 0 && write_whole(path, source, length);
    free(source);
    return written;
}

static void count_kernel(void *user, const fg_kernel_report *kernel) {
    (void)kernel;
    ++*(int *)user;
}

int run_pack(options *o) {
    const char *path = o->texts[OUTPUT], *symbol = o->texts[C_SYMBOL];
    if (!path || (symbol && !is_identifier(symbol))) {
        fputs(path ? "flashgen: --c-symbol must be a C identifier\n"
                   : "flashgen: say where the pack goes, with -o FILE\n",
              stderr);
        return EXIT_USAGE;
    }
    fg_manifest *manifest;
    int status = options_manifest(o, true, &manifest);
    void *bytes = NULL;
    uint64_t size = 0;
    int kernels = 0;
    if (status == EXIT_OK)
        status = outcome_of(fg_pack_build(NULL, manifest, o->texts[GPU], &bytes, &size));
    if (status == EXIT_OK)
        status = outcome_of(fg_pack_inspect(bytes, size, count_kernel, &kernels));
    if (status == EXIT_OK &&
        !(symbol ? write_as_c(path, symbol, bytes, size) : write_whole(path, bytes, size)))
        status = EXIT_FAILED;
    if (status == EXIT_OK)
        fprintf(stderr, "packed %d kernels, %" PRIu64 " bytes, into %s\n", kernels, size, path);
    fg_free(bytes);
    fg_manifest_destroy(manifest);
    return status;
}

static void print_kernel(void *user, const fg_kernel_report *k) {
    if (((const options *)user)->json)
        print_json(kernel_json(k));
    else
        printf("%s  %s  %s\n", k->arch, k->spec, k->tiling);
}

int run_inspect(options *o) {
    if (o->word_count != 1) {
        fputs("flashgen: name one pack: flashgen inspect FILE\n", stderr);
        return EXIT_USAGE;
    }
    size_t size;
    char *bytes = read_whole(o->words[0], &size);
    if (!bytes) return EXIT_FAILED;
    int kernels = 0;
    const bool whole = fg_pack_inspect(bytes, size, count_kernel, &kernels) == FG_OK &&
                       fg_pack_inspect(bytes, size, print_kernel, o) == FG_OK;
    if (!whole) fprintf(stderr, "flashgen: %s: %s\n", o->words[0], fg_last_error());
    if (whole && !o->json) printf("%d kernels, %zu bytes, all verified\n", kernels, size);
    free(bytes);
    return whole ? EXIT_OK : EXIT_FAILED;
}
