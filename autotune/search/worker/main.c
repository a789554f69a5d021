// flashgen-worker: checks and times the tilings that the tuner sends, until it hangs up.
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "autotune/search/worker.h"
#include "autotune/trial/check.h"

static fg_worker_setup setup;
static fg_engine *engine;
static fg_trial checked, timed;
static fg_standard standard;
static int32_t *offsets[2];

// Small enough for float64, but with several ragged tiles each way, and more of them than blocks.
static fg_status prepare_check(void) {
    fg_problem small = setup.problem;
    small.len_q = 200, small.len_k = 330, small.batch = 2;
    small.heads_kv = timed.plans[0]->device.processors / 8 + 1;
    small.heads = 2 * small.heads_kv;
    if (fg_trial_request(&timed)->bucket.len_q <= 64 && fg_trial_request(&timed)->cached)
        small.len_q = 9, small.len_k = 2300; // for the decode kernel
    if (fg_trial_request(&timed)->sparse) small.topk = 150;
    if (small.page_size > small.len_k) small.page_size = 0;
    fg_case c;
    FG_TRY(fg_case_from(&small, NULL, true, &c, &offsets[1]));
    FG_TRY(fg_trial_create(engine, setup.device, &c, &checked));
    FG_TRY(fg_trial_upload(&checked));
    return fg_standard_fit(&checked, false, &standard);
}

static fg_status prepare(ssize_t received) {
    if (received != sizeof setup || strcmp(setup.version, fg_version()) != 0) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "it is from flashgen %s, and the library is not",
                       fg_version());
    }
    unsetenv("FLASHGEN_PACKS"), unsetenv("FLASHGEN_PACKS_ONLY"), unsetenv("FLASHGEN_USAGE_LOG");
    setenv("FLASHGEN_NVRTC", setup.nvrtc, 1); // the host may have found it where we would not
    FG_TRY(fg_engine_create(&(fg_engine_options){.size = sizeof(fg_engine_options),
                                                 .cache_dir = setup.cache_dir,
                                                 .cache_limit_bytes = setup.cache_limit},
                            &engine));
    setup.problem.tiling = setup.tiling, setup.problem.family = setup.family;
    setup.problem.variant = *setup.variant ? setup.variant : NULL;
    fg_request request;
    FG_TRY(fg_request_from(&setup.problem, &request));
    // Pages of 16 are the commonest, and one page for each request is a contiguous cache.
    setup.problem.page_size = !request.cached                            ? 0
                              : !request.page_size                       ? 16
                              : request.page_size == request.shape.len_k ? 0
                                                                         : request.page_size;
    fg_case c;
    FG_TRY(setup.ragged ? fg_case_around_mean(&setup.problem, &c, &offsets[0])
                        : fg_case_from(&setup.problem, NULL, false, &c, &offsets[0]));
    c.timing_only = true;
    FG_TRY(fg_trial_create(engine, setup.device, &c, &timed));
    FG_TRY(fg_trial_upload(&timed));
    if (c.problem.pass == FG_PASS_BACKWARD) FG_TRY(fg_trial_launch(&timed, FG_PASS_FORWARD));
    return prepare_check();
}

static fg_status obey(const fg_worker_order *order, fg_worker_reply *reply) {
    if (order->check) {
        FG_TRY(fg_trial_retile(engine, setup.device, order->tiling, &checked));
        FG_TRY(fg_trial_rerun(&checked));
        reply->error = fmin(fg_standard_apply(&standard, &checked).error_ratio, 1e9);
        if (reply->error > 1) return FG_OK;
    }
    FG_TRY(fg_trial_retile(engine, setup.device, order->tiling, &timed));
    return fg_trial_time(&timed, order->pace, &reply->microseconds);
}

static bool answer(fg_status status, fg_worker_reply *reply) {
    reply->status = status;
    snprintf(reply->message, sizeof reply->message, "%s", status == FG_OK ? "" : fg_last_error());
    return send(STDIN_FILENO, reply, sizeof *reply, MSG_NOSIGNAL) > 0 && status == FG_OK;
}

int main(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL); // even from inside a hung kernel
    const ssize_t received = recv(STDIN_FILENO, &setup, sizeof setup, MSG_TRUNC);
    if (received <= 0) {
        fputs("flashgen-worker is started by the tuner; run `flashgen tune`\n", stderr);
        return EXIT_FAILURE;
    }
    bool going = answer(prepare(received), &(fg_worker_reply){0});
    for (fg_worker_order order;
         going && recv(STDIN_FILENO, &order, sizeof order, 0) == sizeof order;) {
        fg_worker_reply reply = {0};
        going = answer(obey(&order, &reply), &reply);
    }
    _exit(going ? EXIT_SUCCESS : EXIT_FAILURE); // the driver may be in no state to shut down
}
