// Judges a trial's outputs against float64.
//
// A tensor passes if its largest error is at most twice that of unfused attention in the same
// dtype, plus one ulp of its largest value. LSE passes within 1e-3 * max(1, |LSE|).
#ifndef FG_CHECK_H
#define FG_CHECK_H

#include "autotune/trial.h"

// The trial has been run.
fg_status fg_trial_judge(const fg_trial *trial, fg_check_report *report);

#endif
