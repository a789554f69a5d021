#include "autotune/check.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autotune/numbers.h"

typedef struct verdict {
    double relative_l2, ratio;
} verdict;

static double error_of(double got, double exact) {
    return got == exact ? 0 : isnan(got - exact) ? INFINITY : fabs(got - exact);
}

static double allowance(int32_t dtype, const double *exact, const double *unfused, size_t count) {
    double largest = 0, worst = 0;
    for (size_t i = 0; i < count; i++) {
        largest = fmax(largest, fabs(exact[i]));
        // Where unfused attention overflows, it sets no standard.
        if (isfinite(unfused[i])) worst = fmax(worst, fabs(unfused[i] - exact[i]));
    }
    return 2 * worst + fg_ulp(dtype, largest);
}

static verdict judge_tensor(const fg_trial *trial, fg_tensor_id id, const double *exact,
                            double allowed) {
    const float *got = trial->tensors[id].values;
    const size_t count = fg_trial_count(&trial->tensors[id]);
    double errors = 0, sizes = 0, ratio = 0;
    for (size_t i = 0; i < count; i++) {
        // An LSE can be too large for a float, and is then rightly infinite.
        const double want = id == FG_LSE && isinf((float)exact[i]) ? (float)exact[i] : exact[i];
        const double error = error_of(got[i], want), size = isfinite(want) ? fabs(want) : 0;
        errors += error * error;
        sizes += size * size;
        const double limit = id == FG_LSE ? 1e-3 * fmax(1, size) : allowed;
        if (error > ratio * limit) ratio = error / limit;
    }
    return (verdict){errors > 0 ? sqrt(errors / sizes) : 0, ratio};
}

fg_status fg_standard_compute(const fg_trial *trial, fg_standard *standard) {
    FG_TRY(fg_reference(trial, false, &standard->exact));
    fg_results unfused;
    const fg_status status = fg_reference(trial, true, &unfused);
    for (int id = 0; status == FG_OK && id < FG_TENSORS; id++) {
        if (!unfused.tensors[id]) continue;
        standard->allowed[id] = allowance(trial->setup.problem.dtype, standard->exact.tensors[id],
                                          unfused.tensors[id], fg_trial_count(&trial->tensors[id]));
    }
    fg_results_release(&unfused);
    return status;
}

fg_check_report fg_standard_apply(const fg_standard *standard, const fg_trial *trial) {
    fg_check_report report = {.size = sizeof report};
    for (fg_tensor_id id = 0; id < FG_TENSORS; id++) {
        if (!standard->exact.tensors[id]) continue;
        const verdict v =
            judge_tensor(trial, id, standard->exact.tensors[id], standard->allowed[id]);
        report.relative_l2 = fmax(report.relative_l2, v.relative_l2);
        report.error_ratio = fmax(report.error_ratio, v.ratio);
        const size_t used = strlen(report.detail);
        snprintf(report.detail + used, sizeof report.detail - used, "%s%s %.2e (%.2g)",
                 used ? ", " : "", FG_TENSOR_KINDS[id].name, v.relative_l2, v.ratio);
    }
    report.passed = report.error_ratio <= 1;
    return report;
}

fg_status fg_trial_judge(const fg_trial *trial, fg_check_report *report) {
    fg_standard standard;
    const fg_status status = fg_standard_compute(trial, &standard);
    if (status == FG_OK) *report = fg_standard_apply(&standard, trial);
    fg_results_release(&standard.exact);
    return status;
}

fg_status fg_check(fg_engine *engine, const fg_problem *problem, int32_t device,
                   const fg_trial_options *options, fg_check_report *report) {
    FG_TRY(fg_check_struct(report, FG_THROUGH(fg_check_report, detail), "fg_check_report"));
    fg_case setup;
    int32_t *offsets;
    FG_TRY(fg_case_from(problem, options, true, &setup, &offsets));
    fg_trial trial;
    fg_check_report ours;
    fg_status status = fg_trial_create(engine, device, &setup, &trial);
    if (status == FG_OK) status = fg_trial_run(&trial);
    if (status == FG_OK) status = fg_trial_judge(&trial, &ours);
    if (status == FG_OK) fg_write_struct(report, &ours, sizeof ours);
    fg_trial_destroy(&trial);
    free(offsets);
    return status;
}
