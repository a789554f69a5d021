// What a trial's features and variant read: made-up values, on the host and on the GPU.
#ifndef FG_TRIAL_INPUTS_H
#define FG_TRIAL_INPUTS_H

#include "autotune/reference/formula.h"
#include "flashgen/tools.h"

struct fg_trial;

// As in fg_trial_options.
typedef struct fg_case_inputs {
    double softcap, dropout;
    int64_t window_left, window_right, chunk;
    const fg_binding *bindings;
    int64_t binding_count;
    uint32_t given_features;
} fg_case_inputs;

enum { FG_TRIAL_INPUTS = FG_MOST_SCALARS + FG_MOST_INPUT_TENSORS + 1 };

// The kernel's inputs, and then ".sinks" if there are any. Their values may be changed before an
// upload.
typedef struct fg_trial_inputs {
    fg_formula formula;
    int count;
    fg_host_input host[FG_TRIAL_INPUTS];
    float *gradients[FG_TRIAL_INPUTS]; // as downloaded; NULL where the trial asks for none
    fg_tensor device[FG_TRIAL_INPUTS];
    fg_binding bindings[FG_TRIAL_INPUTS];
} fg_trial_inputs;

// Makes trial->inputs, and points trial->args at them. The plans and the stream exist. Without
// features or a variant, trial->inputs stays NULL.
fg_status fg_trial_inputs_create(struct fg_trial *trial);
void fg_trial_inputs_destroy(struct fg_trial *trial);

// Sends the values, rounding them in place; readies the gradients for a run; and fetches them.
fg_status fg_trial_inputs_upload(struct fg_trial *trial);
fg_status fg_trial_inputs_reset(const struct fg_trial *trial);
fg_status fg_trial_inputs_download(struct fg_trial *trial);

// The input of this name, or NULL.
fg_host_input *fg_trial_input(const struct fg_trial *trial, const char *name);

// The first score of the first head of a sequence.
fg_site fg_trial_site(const struct fg_trial *trial, int64_t sequence);

#endif
