// What a trial's features and variant read: synthetic values, on the host and on the GPU.
#ifndef FG_TRIAL_INPUTS_H
#define FG_TRIAL_INPUTS_H

#include "autotune/reference/trial_data.h"

// Makes trial->inputs, and points trial->args at them. The plans and the stream exist. Without
// features or a variant, trial->inputs stays NULL.
fg_status fg_trial_inputs_create(fg_trial *trial);
void fg_trial_inputs_destroy(fg_trial *trial);

// Sends the values, rounding them in place; readies the gradients for a run; and fetches them.
fg_status fg_trial_inputs_upload(fg_trial *trial);
fg_status fg_trial_inputs_reset(const fg_trial *trial);
fg_status fg_trial_inputs_download(fg_trial *trial);

#endif
