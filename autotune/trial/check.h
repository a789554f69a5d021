// Judges a trial's outputs against float64.
//
// A tensor passes if its largest error is at most twice that of unfused attention in the same
// dtype, plus one ulp of its largest value. LSE passes within 1e-3 * max(1, |LSE|). NaN is
// right only where a variant's index is out of range.
#ifndef FG_CHECK_H
#define FG_CHECK_H

#include "autotune/reference/reference.h"
#include "autotune/trial/trial.h"

typedef struct fg_standard {
    fg_results exact;
    double allowed[FG_TENSORS], allowed_in_gradient[FG_TRIAL_INPUTS];
} fg_standard;

// The trial's inputs have been uploaded. Release `exact` even if this fails.
fg_status fg_standard_compute(const fg_trial *trial, fg_standard *standard);

// The same, after broadcasting each axis of a synthetic tensor that an index leaves. It fails
// instead if the trial has `callers_shape` and no tensor could do, since the index is negative by
// itself.
fg_status fg_standard_fit(fg_trial *trial, bool callers_shape, fg_standard *standard);

fg_check_report fg_standard_apply(const fg_standard *standard, const fg_trial *trial);

// Compute and apply at once, for a trial that has been run.
fg_status fg_trial_judge(const fg_trial *trial, fg_check_report *report);

#endif
