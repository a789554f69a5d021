#include "cli/report.h"

#include <stdlib.h>
#include <string.h>

#include "cli/files.h"
#include "cli/output.h"

void print_table(json_t *results) {
    print("%s\n%-32s %-28s %10s %10s %6s  %s\n", text_of(json_array_get(results, 0), "gpu"),
          "kernel", "shape", "default us", "tuned us", "gain", "outcome");
    for (size_t i = 0; i < json_array_size(results); i++) {
        json_t *r = json_array_get(results, i);
        const double before = number_of(r, "default_microseconds"),
                     after = number_of(r, "microseconds");
        print("%-32s %-28s ", text_of(r, "spec"), text_of(r, "shape"));
        if (before > 0 && after > 0)
            print("%10.1f %10.1f %+5.1f%%", before, after, 100 * (before / after - 1));
        else
            print("%10s %10s %6s", "-", "-", "-");
        print("  %s %s\n", text_of(r, "outcome"),
              strcmp(text_of(r, "outcome"), "default") ? text_of(r, "tiling") : "");
    }
}

static void write_escaped(FILE *to, const char *text) {
    for (; *text; text++) fprintf(to, strchr("<>&\"", *text) ? "&#%d;" : "%c", *text);
}

// Calls in a microsecond, or 0.
static double speed_of(json_t *candidate) {
    const double microseconds = number_of(candidate, "microseconds");
    return microseconds > 0 ? 1 / microseconds : 0;
}

static int faster_first(const void *a, const void *b) {
    const double x = speed_of(*(json_t *const *)a), y = speed_of(*(json_t *const *)b);
    return (x < y) - (x > y);
}

// A bar for each candidate. The first that was tried is the default.
static void plot(FILE *to, json_t *result) {
    enum { ROW = 18, LONGEST = 320 };
    json_t *candidates = json_object_get(result, "candidates");
    const size_t count = json_array_size(candidates);
    json_t **sorted = count ? calloc(count, sizeof(json_t *)) : NULL;
    if (!count) fputs("<p>No candidate has been timed with this cache folder.</p>\n", to);
    if (!sorted) return;
    for (size_t i = 0; i < count; i++) sorted[i] = json_array_get(candidates, i);
    qsort(sorted, count, sizeof(json_t *), faster_first);
    fprintf(to, "<svg width=\"1400\" height=\"%zu\">\n", count * ROW);
    for (size_t i = 0; i < count; i++) {
        const double speed = speed_of(sorted[i]), tflops = number_of(sorted[i], "tflops");
        const char *tiling = text_of(sorted[i], "tiling");
        const bool chosen = strcmp(tiling, text_of(result, "tiling")) == 0,
                   first = sorted[i] == json_array_get(candidates, 0);
        fprintf(
            to,
            "<rect y=\"%zu\" width=\"%.1f\" height=\"14\" fill=\"%s\"/><text x=\"%d\" y=\"%zu\">",
            i * ROW, speed > 0 ? LONGEST * speed / speed_of(sorted[0]) : 0,
            chosen  ? "#1a7f37"
            : first ? "#bf8700"
                    : "#8c959f",
            LONGEST + 8, i * ROW + 12);
        if (tflops > 0)
            fprintf(to, "%.4g", tflops);
        else if (speed > 0)
            fprintf(to, "%.4g &micro;s", 1 / speed);
        else
            write_escaped(to, text_of(sorted[i], "outcome"));
        fprintf(to, "%s%s: ", chosen ? ", chosen" : "", first ? ", default" : "");
        write_escaped(to, tiling);
        fputs("</text>\n", to);
    }
    fputs("</svg>\n", to);
    free(sorted);
}

int write_report(const char *path, json_t *results) {
    char *page = NULL;
    size_t size;
    FILE *to = open_memstream(&page, &size);
    if (!to) return complain(EXIT_FAILED, "out of host memory");
    fputs("<!DOCTYPE html>\n<meta charset=\"utf-8\"><title>flashgen tuning</title>\n"
          "<style>body{font:15px sans-serif;margin:2em}text{font:12px monospace}</style>\n<h1>",
          to);
    write_escaped(to, text_of(json_array_get(results, 0), "gpu"));
    fputs("</h1>\n", to);
    size_t bars = 0;
    for (size_t i = 0; i < json_array_size(results); i++)
        bars += json_array_size(json_object_get(json_array_get(results, i), "candidates"));
    if (bars)
        fputs("<p>Bars are TFLOP/s in a brief screening, which flatters a power-limited GPU. "
              "The choice among the fastest was made at steady power.</p>\n",
              to);
    for (size_t i = 0; i < json_array_size(results); i++) {
        json_t *r = json_array_get(results, i);
        const char *const keys[] = {"spec", "shape", "outcome"}, *const after[] = {", ", ": ",
                                                                                   "</h2>\n"};
        fputs("<h2>", to);
        for (int k = 0; k < 3; k++) write_escaped(to, text_of(r, keys[k])), fputs(after[k], to);
        if (number_of(r, "microseconds") > 0) {
            fprintf(to,
                    "<p>At steady power: %.1f &micro;s by default, %.1f &micro;s as chosen.</p>\n",
                    number_of(r, "default_microseconds"), number_of(r, "microseconds"));
        }
        plot(to, r);
    }
    const int status = fclose(to) == 0 ? write_whole(path, page, size)
                                       : complain(EXIT_FAILED, "out of host memory");
    free(page);
    return status;
}
