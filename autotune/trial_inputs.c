#include "autotune/trial_inputs.h"

#include "autotune/trial.h"

fg_status fg_trial_inputs_create(fg_trial *trial) {
    if (!trial->setup.problem.features && !trial->setup.problem.variant) return FG_OK;
    return FG_FAIL(FG_ERROR_UNSUPPORTED, "trials cannot make up the inputs of a variant");
}

void fg_trial_inputs_destroy(fg_trial *trial) { (void)trial; }
fg_status fg_trial_inputs_upload(fg_trial *trial) { return (void)trial, FG_OK; }
fg_status fg_trial_inputs_reset(const fg_trial *trial) { return (void)trial, FG_OK; }
fg_status fg_trial_inputs_download(fg_trial *trial) { return (void)trial, FG_OK; }
