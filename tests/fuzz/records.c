// Tuning records: what is read can be written and read again, and importing twice is importing
// once.
#include <unistd.h>

#include "gen/records/records.h"
#include "runtime/os/file.h"
#include "tests/fuzz/fuzz.h"

static void read_each_line(const char *text, size_t size) {
    for (fg_lines lines = fg_lines_of(text, size); fg_lines_next(&lines);) {
        fg_record record, again;
        if (fg_record_parse(&lines, &record) != FG_OK) continue;
        char *line = fg_record_format(&record);
        REQUIRE(line);
        fg_lines written = fg_lines_of(line, strlen(line));
        REQUIRE(fg_lines_next(&written) && fg_record_parse(&written, &again) == FG_OK);
        REQUIRE(fg_record_same_key(&record, &again) && strcmp(record.tiling, again.tiling) == 0);
        REQUIRE(!fg_lines_next(&written));
        free(line);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data;
    read_each_line(text, size);

    char path[PATH_MAX], *exported[2];
    fg_engine *engine = fuzz_engine();
    REQUIRE(fg_records_path(engine, "records.jsonl", path) == FG_OK);
    if (fg_records_import(engine, text, size, NULL) == FG_OK) {
        REQUIRE(fg_records_export(engine, &exported[0]) == FG_OK);
        REQUIRE(fg_records_import(engine, text, size, NULL) == FG_OK);
        REQUIRE(fg_records_export(engine, &exported[1]) == FG_OK);
        REQUIRE(strcmp(exported[0], exported[1]) == 0);
        free(exported[0]), free(exported[1]);

        // Whatever the records say, a plan gets a tiling.
        const fg_problem problem = fuzz_problem(FG_PASS_FORWARD);
        fg_request request;
        REQUIRE(fg_request_from(&problem, &request) == FG_OK);
        fg_records_apply(engine, &request);
        REQUIRE(!*request.tiling || fg_complete_tiling(&request, request.tiling) == FG_OK);
        unlink(path);
    }
    return 0;
}
