// A trial's KV cache: shuffled pages, with poison wherever no request has a key.
// Each of these does nothing for a trial that has none.
#ifndef FG_TRIAL_CACHE_H
#define FG_TRIAL_CACHE_H

#include "autotune/reference/trial_data.h"

fg_status fg_trial_cache_create(fg_trial *trial);
void fg_trial_cache_destroy(fg_trial *trial);

// Attention: sends the keys and values, rounding them in place.
fg_status fg_trial_cache_upload(fg_trial *trial);

// Append: poisons the cache; and fetches the new rows, failing if any other was written.
fg_status fg_trial_cache_reset(const fg_trial *trial);
fg_status fg_trial_cache_download(fg_trial *trial);

// Points `args` at the turn-th copy.
void fg_trial_cache_turn(const fg_trial *trial, int turn, fg_args *args);

#endif
