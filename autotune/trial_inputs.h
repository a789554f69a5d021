// What a trial's features and variant read: made-up values, on the host and on the GPU.
#ifndef FG_TRIAL_INPUTS_H
#define FG_TRIAL_INPUTS_H

#include "flashgen/tools.h"

struct fg_trial;

// As in fg_trial_options.
typedef struct fg_case_inputs {
    double softcap, dropout;
    int64_t window_left, window_right, chunk;
    const fg_binding *bindings;
    int64_t binding_count;
} fg_case_inputs;

// Makes trial->inputs, and points trial->args at them. The plans and the stream exist.
fg_status fg_trial_inputs_create(struct fg_trial *trial);
void fg_trial_inputs_destroy(struct fg_trial *trial);

// Sends the values; readies the gradients for a run; and fetches them.
fg_status fg_trial_inputs_upload(struct fg_trial *trial);
fg_status fg_trial_inputs_reset(const struct fg_trial *trial);
fg_status fg_trial_inputs_download(struct fg_trial *trial);

#endif
