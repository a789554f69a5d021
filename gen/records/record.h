// One tuning record, and its line of JSON. See docs/formats.md.
#ifndef FG_RECORD_H
#define FG_RECORD_H

#include "gen/lua/generate.h"

typedef struct fg_record {
    char gpu[FG_NAME_BYTES], arch[FG_ARCH_BYTES], spec[FG_SPEC_BYTES];
    fg_bucket bucket;
    char shape[96]; // that was timed
    char tiling[FG_TILING_BYTES];
    char outcome[16]; // as in fg_tune_event

    // What it holds for. Another NVRTC or digest makes it stale, unless it is pinned.
    int driver, nvrtc;
    char digest[FG_DIGEST_BYTES];
    bool pinned;
    bool unfinished; // the search ran out of time

    double microseconds, default_microseconds;
    double spread; // slowest round less fastest, over the median
    double error;  // against float64, over what is allowed

    int line; // that it was read from, or 0
} fg_record;

// A record of this request on this machine, with nothing measured yet.
fg_record fg_record_for(const fg_request *request);

// Finds the next line that is not blank, and counts lines. False at the end of the text.
typedef struct fg_lines {
    const char *next, *end;
    const char *line;
    size_t length;
    int number;
} fg_lines;

fg_lines fg_lines_of(const char *text, size_t size);
bool fg_lines_next(fg_lines *lines);

// Reads the current line. Spaces around values, and sm_90 for sm_90a, make no difference.
fg_status fg_record_parse(const fg_lines *lines, fg_record *record);

// One line, without its end, which the caller frees. NULL if memory runs out.
char *fg_record_format(const fg_record *record);

// Whether they are about the same kernel and bucket, and with the second on the same GPU too.
bool fg_record_same_problem(const fg_record *a, const fg_record *b);
bool fg_record_same_key(const fg_record *a, const fg_record *b);

// Orders records by that key.
int fg_record_compare(const fg_record *a, const fg_record *b);

#endif
