// Attention on the CPU, written to be obviously right.
#ifndef FG_REFERENCE_H
#define FG_REFERENCE_H

#include "autotune/reference/trial_data.h"

// A read with an index out of range, which makes its query's row NaN.
typedef struct fg_stray {
    const fg_node *read; // NULL if there is none
    int axis;
    int64_t index;
    fg_site site;
} fg_stray;

// The tensors that a trial's passes write, laid out like its values. The others are NULL.
typedef struct fg_results {
    double *tensors[FG_TENSORS];
    double *gradients[FG_TRIAL_INPUTS]; // of trial->inputs
    fg_stray stray;                     // the first of the first sequence that has any
} fg_results;

// Computes in float64 from the trial's inputs. With `unfused`, it rounds wherever a matrix
// product, a score function, a softmax and another product in the trial's dtype would store a
// result. Release the results even if this fails.
fg_status fg_reference(const fg_trial *trial, bool unfused, fg_results *results);
void fg_results_release(fg_results *results);

#endif
