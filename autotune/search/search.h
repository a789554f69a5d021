// Finds the fastest of a list of tilings while trying few of them. It knows nothing of GPUs, so
// tests can run it on recorded timings.
#ifndef FG_SEARCH_H
#define FG_SEARCH_H

#include "runtime/problem/request.h"
#include "runtime/problem/tiling.h"

// Candidates that are tried together: as many as a large machine compiles at once.
enum { FG_BATCH = 16, FG_FINALISTS = 5 };

typedef struct fg_candidate {
    const char *tiling;
    fg_knobs knobs; // the same names in the same order in all
    bool tried;
    double microseconds; // by a quick timing; 0 if it was not fit to be timed
    double error;
    double final_microseconds, spread; // finalists only
} fg_candidate;

typedef struct fg_runner {
    void *user;
    // Tries candidates, or leaves some untried once time is up. `best` is the time to beat, or 0.
    fg_status (*try_batch)(void *user, fg_candidate **batch, int count, double best);
    // Times them side by side, carefully. One that fails gets a time of 0.
    fg_status (*compare)(void *user, fg_candidate **finalists, int count);
    // The same at another shape that the record would serve, where the winner must not lose. NULL
    // if there is none.
    fg_status (*compare_elsewhere)(void *user, fg_candidate **finalists, int count);
} fg_runner;

// The first candidate is the default, and wins ties. `winner` is NULL if none could be timed, and
// `finished` is false if the runner ran out of time.
fg_status fg_search(fg_candidate *candidates, size_t count, bool exhaustive,
                    const fg_runner *runner, const fg_candidate **winner, bool *finished);

#endif
