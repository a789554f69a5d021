#include "cli/pack_source.h"

#include <inttypes.h>
#include <regex.h>
#include <stdlib.h>

#include "cli/files.h"
#include "cli/output.h"

// The keywords of C and C++, what compilers predefine, and the names that <stdint.h> may take.
static const char TAKEN[] =
    "^(alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|char(8|16|32)_t|"
    "class|co_(await|return|yield)|compl|concept|const|const(eval|expr|init)|continue|decltype|"
    "(const|dynamic|reinterpret|static)_cast|default|delete|do|double|else|enum|explicit|export|"
    "extern|false|float|for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not|"
    "not_eq|nullptr|operator|or|or_eq|private|protected|public|register|requires|restrict|return|"
    "short|signed|sizeof|static|static_assert|struct|switch|template|this|thread_local|throw|true|"
    "try|typedef|typeid|typename|typeof|typeof_unqual|union|unsigned|using|virtual|void|volatile|"
    "wchar_t|while|xor|xor_eq|main|std|linux|unix|_[A-Z_].*|u?int.*_t|"
    "(U?INT.*|PTRDIFF|SIG_ATOMIC|SIZE|WCHAR|WINT)_(MAX|MIN|WIDTH|C))$";

static bool matches(const char *pattern, const char *text) {
    regex_t compiled;
    if (regcomp(&compiled, pattern, REG_EXTENDED | REG_NOSUB) != 0) return false;
    const bool found = regexec(&compiled, text, 0, NULL, 0) == 0;
    regfree(&compiled);
    return found;
}

int check_symbol(const char *name) {
    if (!matches("^[A-Za-z_][A-Za-z0-9_]*$", name))
        return complain(EXIT_USAGE, "--c-symbol must be a C identifier");
    if (!matches(TAKEN, name)) return EXIT_OK;
    return complain(EXIT_USAGE, "--c-symbol is '%s', which C or C++ reserves", name);
}

int write_as_c(const char *path, const char *name, const unsigned char *bytes, uint64_t size) {
    char *source = NULL;
    size_t length;
    FILE *to = open_memstream(&source, &length);
    if (!to) return complain(EXIT_FAILED, "out of host memory");
    fprintf(to,
            "%s Declare these two, and call fg_engine_add_pack(engine, %s, %s_size). */\n"
            "#include <stdint.h>\n\n#ifdef __cplusplus\nextern \"C\" {\n#endif\n"
            "extern const unsigned char %s[];\nextern const uint64_t %s_size;\n"
            "#ifdef __cplusplus\n}\n#endif\n\nconst uint64_t %s_size = %" PRIu64
            ";\nconst unsigned char %s[] = {",
            PACK_SOURCE.mark, name, name, name, name, name, size, name);
    for (uint64_t i = 0; i < size; i++) fprintf(to, "%s%u,", i % 24 ? "" : "\n", bytes[i]);
    fputs("\n};\n", to);
    const int status = fclose(to) == 0 ? write_whole(path, source, length)
                                       : complain(EXIT_FAILED, "out of host memory");
    free(source);
    return status;
}
