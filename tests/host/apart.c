#include "tests/host/apart.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_THREADS = 64, PATIENCE_SECONDS = 300 };

typedef struct runner {
    pthread_t thread;
    pthread_barrier_t *gate;
    test_part *part;
    void *user;
    int index;
    fg_status status;
    char message[512];
} runner;

static void *run(void *argument) {
    runner *r = argument;
    pthread_barrier_wait(r->gate);
    r->status = r->part(r->user, r->index);
    snprintf(r->message, sizeof r->message, "%s", fg_last_error());
    return NULL;
}

fg_status on_threads(int count, size_t stack_bytes, test_part *part, void *user) {
    runner runners[MOST_THREADS];
    pthread_barrier_t gate;
    pthread_attr_t attributes;
    assert_in_range(count, 1, MOST_THREADS);
    pthread_barrier_init(&gate, NULL, (unsigned)count);
    pthread_attr_init(&attributes);
    if (stack_bytes) assert_int_equal(pthread_attr_setstacksize(&attributes, stack_bytes), 0);
    for (int i = 0; i < count; i++) {
        runners[i] = (runner){.gate = &gate, .part = part, .user = user, .index = i};
        assert_int_equal(pthread_create(&runners[i].thread, &attributes, run, &runners[i]), 0);
    }
    fg_status status = FG_OK;
    for (int i = 0; i < count; i++) {
        pthread_join(runners[i].thread, NULL);
        if (status == FG_OK && runners[i].status != FG_OK)
            status = FG_FAIL(runners[i].status, "thread %d: %s", i, runners[i].message);
    }
    pthread_attr_destroy(&attributes);
    pthread_barrier_destroy(&gate);
    return status;
}

fg_status in_child(bool through_exit, test_part *part, void *user) {
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL}; // which cmocka would catch
        for (size_t i = 0; i < FG_COUNT(faults); i++) signal(faults[i], SIG_DFL);
        alarm(PATIENCE_SECONDS);
        const fg_status status = part(user, 0);
        if (status != FG_OK) fprintf(stderr, "in the child: %s\n", fg_last_error());
        if (through_exit) exit(status);
        _exit(status);
    }
    int outcome = -1;
    if (child > 0) waitpid(child, &outcome, 0);
    if (outcome == 0) return FG_OK;
    return FG_FAIL(WIFEXITED(outcome) ? WEXITSTATUS(outcome) : FG_ERROR_CORRUPT,
                   "the child ended with %#x", (unsigned)outcome);
}
