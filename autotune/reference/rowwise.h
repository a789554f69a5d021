// Append and merge on the CPU.
#ifndef FG_REFERENCE_ROWWISE_H
#define FG_REFERENCE_ROWWISE_H

#include "autotune/reference/trial_data.h"

// Fills the zeroed results of fg_reference. With `rounded`, they are rounded as they are stored.
void fg_reference_rowwise(const fg_trial *trial, bool rounded, double *const *results);

#endif
