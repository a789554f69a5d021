// Plausible values for the inputs of a trial's features and variant.
#ifndef FG_MADE_UP_H
#define FG_MADE_UP_H

#include "autotune/trial/trial.h"

// The case's own, a declared default, or else one that suits the lengths. Dropout is set too.
void fg_make_up_scalars(fg_trial *trial);

// A tensor is as large as its indices reach, within reason. Bit i of the case's seed broadcasts
// axis i of a bias or a mask.
fg_status fg_make_up_tensors(fg_trial *trial);

#endif
