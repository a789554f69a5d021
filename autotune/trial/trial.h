// A problem with its own tensors, on the host and on a GPU, to be checked or timed.
#ifndef FG_TRIAL_H
#define FG_TRIAL_H

#include "autotune/reference/trial_data.h"

// Plans, allocates, and draws the inputs' values from N(0, 1). Rows in no sequence are NaN.
// Destroy the trial even if this fails.
fg_status fg_trial_create(fg_engine *engine, int32_t device, const fg_case *setup, fg_trial *trial);
void fg_trial_destroy(fg_trial *trial);

// Sends the inputs' values, rounding them in place. Outputs, gaps and workspace are poisoned.
fg_status fg_trial_upload(fg_trial *trial);

// Changes the tiling of the case's pass. The text must outlive the trial's next use.
fg_status fg_trial_retile(fg_engine *engine, int32_t device, const char *tiling, fg_trial *trial);

// Enqueues one pass on the trial's stream. The second takes the turn-th copy of a KV cache.
fg_status fg_trial_launch(const fg_trial *trial, int32_t pass);
fg_status fg_trial_launch_turn(const fg_trial *trial, int32_t pass, int turn);

// Waits, and fetches the outputs' values. Fails if anything between their rows was written.
fg_status fg_trial_download(fg_trial *trial);

// Upload, each pass, download; and the same again with the inputs where they are.
fg_status fg_trial_run(fg_trial *trial);
fg_status fg_trial_rerun(fg_trial *trial);

// The case for a problem's typical shape. `offsets` gets memory to free after the trial.
fg_status fg_case_from(const fg_problem *problem, const fg_trial_options *options, bool ragged,
                       fg_case *setup, int32_t **offsets);

// The same for a packed problem without a KV cache. Its sequences have up to twice its lengths, so
// that their mean is about the problem's, and fill the tensors.
fg_status fg_case_around_mean(const fg_problem *problem, fg_case *setup, int32_t **offsets);

#endif
