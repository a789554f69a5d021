#include "cli/output.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>

// U+0080 to U+009F are control characters too.
static void print_escaped(FILE *to, const char *before, const char *after, const char *format,
                          va_list arguments) {
    char *text, *escaped;
    size_t size;
    if (vasprintf(&text, format, arguments) < 0) return;
    FILE *line = open_memstream(&escaped, &size); // so that threads' lines do not mingle
    for (const unsigned char *c = (const unsigned char *)text; line && *c; c++) {
        const bool wide = *c == 0xC2 && c[1] >= 0x80 && c[1] < 0xA0;
        c += wide;
        fprintf(line, wide || *c == 0x7F || (*c < ' ' && *c != '\n') ? "\\u{%X}" : "%c", *c);
    }
    if (line && fclose(line) == 0) {
        fprintf(to, "%s%s%s", before, escaped, after);
        free(escaped);
    }
    free(text);
}

void print(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_escaped(stdout, "", "", format, arguments);
    va_end(arguments);
}

void remark(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_escaped(stderr, "", "\n", format, arguments);
    va_end(arguments);
}

int complain(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_escaped(stderr, "flashgen: ", "\n", format, arguments);
    va_end(arguments);
    return status;
}

int outcome_of(fg_status status) {
    if (status == FG_OK) return EXIT_OK;
    return complain(status == FG_ERROR_INVALID ? EXIT_USAGE : EXIT_FAILED, "%s", fg_last_error());
}

static void print_logged(void *user, int32_t level, const char *message) {
    (void)user;
    remark("%s%s", level == FG_LOG_WARNING ? "flashgen: warning: " : "", message);
}

void show_log(int32_t level) {
    const char *chosen = getenv("FLASHGEN_LOG");
    if (!chosen || !*chosen) fg_engine_set_log(NULL, level, print_logged, NULL);
}

const char *text_of(json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

double number_of(json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

void print_json(json_t *object) {
    json_dumpf(object, stdout, JSON_REAL_PRECISION(6) | JSON_ENSURE_ASCII);
    putchar('\n');
    json_decref(object);
}

json_t *kernel_json(const fg_kernel_report *k) {
    return json_pack("{s:s s:s s:s s:i s:i s:b s:i s:I}", "spec", k->spec, "arch", k->arch,
                     "tiling", k->tiling, "registers", k->registers, "spill_bytes", k->spill_bytes,
                     "serialized", k->serialized, "shared_bytes", k->shared_bytes, "cubin_bytes",
                     (json_int_t)k->cubin_bytes);
}
