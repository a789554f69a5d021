#include "autotune/search/replay.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/os/file.h"

enum { LARGEST_JOURNAL = 256 << 20 };

typedef struct trials {
    fg_record *all;
    size_t count;
} trials;

// A tiling's latest outcome counts. If its code has changed, so has that of all before it.
static fg_status take(trials *t, const fg_record *trial) {
    size_t i = 0;
    while (i < t->count && strcmp(t->all[i].tiling, trial->tiling) != 0) i++;
    if (i < t->count && strcmp(t->all[i].digest, trial->digest) != 0) i = t->count = 0;
    if (i == t->count) {
        fg_record *all = reallocarray(t->all, t->count + 1, sizeof *all);
        if (!all) return FG_OUT_OF_MEMORY();
        t->all = all, t->count++;
    }
    t->all[i] = *trial;
    return FG_OK;
}

fg_status fg_replay_trials(fg_gpu_runner *runner, const fg_record *record) {
    size_t size;
    char *journal = runner->options->listener
                        ? fg_file_read(runner->journal_path, LARGEST_JOURNAL, &size)
                        : NULL;
    if (!journal) return FG_OK;
    trials t = {0};
    fg_status status = FG_OK;
    for (fg_lines lines = fg_lines_of(journal, size); status == FG_OK && fg_lines_next(&lines);) {
        fg_record trial;
        if (memmem(lines.line, lines.length, runner->request.spec, strlen(runner->request.spec)) &&
            fg_record_parse(&lines, &trial) == FG_OK && fg_record_same_key(&trial, record) &&
            trial.nvrtc == record->nvrtc && strcmp(trial.shape, record->shape) == 0)
            status = take(&t, &trial);
    }
    for (size_t i = 0; status == FG_OK && i < t.count; i++)
        fg_gpu_runner_report(runner, FG_TUNE_CANDIDATE, &t.all[i]);
    free(t.all);
    free(journal);
    return status;
}
