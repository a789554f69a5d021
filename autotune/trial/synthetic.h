// Plausible values for the inputs of a trial's features and variant.
#ifndef FG_SYNTHETIC_H
#define FG_SYNTHETIC_H

#include "autotune/reference/trial_data.h"

// The case's own, a declared default, or else one that suits the lengths. Dropout is set too.
void fg_synthesize_scalars(fg_trial *trial);

// A tensor is as large as its indices reach, within reason. Bit i of the case's seed broadcasts
// axis i of a bias or a mask.
fg_status fg_synthesize_tensors(fg_trial *trial);

#endif
