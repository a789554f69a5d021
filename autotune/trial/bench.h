// Timing by graph replay.
#ifndef FG_BENCH_H
#define FG_BENCH_H

#include "autotune/trial/trial.h"

// A GPU under load is power-limited, so a fair timing follows an untimed stretch.
typedef struct fg_pace {
    double untimed_ms, timed_ms;
    double give_up_microseconds; // if a first call is slower, that is the result
} fg_pace;

// Of one call of the case's pass.
fg_status fg_trial_time(const fg_trial *trial, fg_pace pace, double *microseconds);

// At the request's shape. A causal mask counts by its area, so a square one is half of the whole.
double fg_count_flops(const fg_request *request);

// Sorts the times. The spread is the slowest less the fastest, over the median.
double fg_median(double *times, int count, double *spread);

#endif
