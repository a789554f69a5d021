// What an earlier run of the tuner tried.
#ifndef FG_REPLAY_H
#define FG_REPLAY_H

#include "autotune/search/runner.h"

// Tells the listener about the journal's candidates for a record, the default first.
fg_status fg_replay_trials(fg_gpu_runner *runner, const fg_record *record);

#endif
