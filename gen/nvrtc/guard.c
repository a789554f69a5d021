#include "gen/nvrtc/guard.h"

#include <locale.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>

#include "gen/nvrtc/options.h"
#include "runtime/os/process.h"

static const double LONGEST_EXIT_SECONDS = 60;

// Under the process's lock.
static int inside;          // threads between fg_compiler_enter and fg_compiler_leave
static unsigned generation; // that they belong to
static bool exiting;
static enum { FRESH, PRIMING, PRIMED } state;

static _Thread_local bool entered;

// Host code runs on no thread that is inside, but for a signal handler, which may call exit.
static void wait_at_exit(void) {
    const double deadline = fg_seconds() + LONGEST_EXIT_SECONDS;
    fg_lock();
    exiting = true;
    while (inside > entered && generation == fg_generation() && fg_sleep_until(deadline)) continue;
    fg_unlock();
}

fg_status fg_compiler_enter(void) {
    fg_lock();
    const bool torn = inside && generation != fg_generation(), late = exiting;
    if (!torn && !late) inside++, generation = fg_generation(), entered = true;
    fg_unlock();
    if (torn) {
        return FG_FAIL(FG_ERROR_NO_KERNEL,
                       "this process was forked while NVRTC ran, and so cannot compile; fork "
                       "before or after compiling, or start a new program");
    }
    return late ? FG_FAIL(FG_ERROR_NO_KERNEL, "the process is exiting, and cannot compile") : FG_OK;
}

void fg_compiler_leave(void) {
    fg_lock();
    inside--, entered = false;
    fg_wake();
    fg_unlock();
}

typedef struct call {
    const fg_compiler *compiler;
    nvrtcProgram program;
    int option_count;
    const char *const *options;
    nvrtcResult result;
} call;

static void *compile(void *argument) {
    call *c = argument;
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0), before = uselocale(plain);
    c->result = c->compiler->nvrtcCompileProgram(c->program, c->option_count, c->options);
    uselocale(before);
    if (plain) freelocale(plain);
    return NULL;
}

fg_status fg_compiler_call(const fg_compiler *compiler, nvrtcProgram program, int option_count,
                           const char *const *options, nvrtcResult *result) {
    call c = {compiler, program, option_count, options, NVRTC_SUCCESS};
    pthread_t thread;
    if (!fg_thread_start(&thread, compile, &c))
        return FG_FAIL(FG_ERROR_MEMORY, "cannot start a thread for NVRTC");
    int cancelling;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancelling);
    pthread_join(thread, NULL);
    pthread_setcancelstate(cancelling, &cancelling);
    *result = c.result;
    return FG_OK;
}

// NVRTC puts the handlers back, but without their flags and masks.
static fg_status compile_nothing(const fg_compiler *compiler) {
    const int signals[] = {SIGINT, SIGTERM, SIGXFSZ};
    struct sigaction actions[FG_COUNT(signals)];
    fg_compiler_options options;
    fg_compiler_choose_options(compiler, "sm_80", &options);
    nvrtcProgram program;
    nvrtcResult result = compiler->nvrtcCreateProgram(&program, "", "empty.cu", 0, NULL, NULL);
    if (result != NVRTC_SUCCESS) return FG_OUT_OF_MEMORY();
    for (size_t i = 0; i < FG_COUNT(signals); i++) sigaction(signals[i], NULL, &actions[i]);
    // If this cannot be compiled, the real program's log will say why.
    const fg_status status =
        fg_compiler_call(compiler, program, options.count, options.list, &result);
    for (size_t i = 0; i < FG_COUNT(signals); i++) sigaction(signals[i], &actions[i], NULL);
    compiler->nvrtcDestroyProgram(&program);
    return status;
}

fg_status fg_compiler_prime(const fg_compiler *compiler) {
    FG_TRY(fg_compiler_enter());
    fg_lock();
    while (state == PRIMING) fg_sleep_until(INFINITY);
    const bool ours = state == FRESH;
    if (ours) state = PRIMING;
    fg_unlock();
    fg_status status = FG_OK;
    if (ours) {
        status = compile_nothing(compiler);
        // Handlers run in reverse order, so this one comes before all of NVRTC's destructors.
        if (status == FG_OK && atexit(wait_at_exit) != 0) status = FG_OUT_OF_MEMORY();
        fg_lock();
        state = status == FG_OK ? PRIMED : FRESH;
        fg_unlock();
    }
    fg_compiler_leave();
    return status;
}
