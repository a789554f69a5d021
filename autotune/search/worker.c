// The tuner's side of the worker.
#include "autotune/search/worker.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROGRAM "flashgen-worker"
static const double SETUP_SECONDS = 300;

// $FLASHGEN_WORKER; else beside the library, or where it is installed below that; else on PATH.
static void find_program(char path[PATH_MAX]) {
    const char *chosen = fg_setting("FLASHGEN_WORKER");
    const char *const places[] = {PROGRAM, "flashgen/" PROGRAM};
    for (size_t i = 0; !chosen && i < FG_COUNT(places); i++) {
        if (fg_path_beside_us(places[i], path) && access(path, X_OK) == 0) return;
    }
    snprintf(path, PATH_MAX, "%s", chosen ? chosen : PROGRAM);
}

fg_status fg_worker_start(fg_worker *worker) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        return FG_FAIL(FG_ERROR_IO, "cannot make a socket for " PROGRAM ": %s", strerror(errno));
    }
    char path[PATH_MAX];
    find_program(path);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    // In a group of its own, or Ctrl-C would end it and the candidate would be blamed.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    pid_t pid;
    const int error =
        posix_spawnp(&pid, path, &actions, &attributes, (char *[]){path, NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    close(ends[1]);
    if (error) {
        close(ends[0]);
        return FG_FAIL(FG_ERROR_IO,
                       "cannot start %s: %s; put it beside the library, or set FLASHGEN_WORKER",
                       path, strerror(error));
    }
    worker->pid = pid, worker->socket = ends[0], worker->ready = false;
    snprintf(worker->setup.version, sizeof worker->setup.version, "%s", fg_version());
    send(worker->socket, &worker->setup, sizeof worker->setup,
         MSG_NOSIGNAL); // a failure shows in the reply
    return FG_OK;
}

void fg_worker_stop(fg_worker *worker) {
    if (!worker->pid) return;
    kill(worker->pid, SIGKILL);
    while (waitpid(worker->pid, NULL, 0) < 0 && errno == EINTR) continue;
    close(worker->socket);
    worker->pid = 0;
}

// NULL if a reply came; else what became of the worker, which is then stopped.
static const char *receive(fg_worker *worker, double seconds, fg_worker_reply *reply) {
    *reply = (fg_worker_reply){.status = FG_ERROR_DRIVER, .message = "it ended without an answer"};
    struct pollfd socket = {.fd = worker->socket, .events = POLLIN};
    const double deadline = fg_seconds() + seconds;
    bool answered = false;
    while (!answered && fg_seconds() < deadline) answered = poll(&socket, 1, 100) > 0;
    if (answered && recv(worker->socket, reply, sizeof *reply, 0) == sizeof *reply &&
        reply->status == FG_OK)
        return NULL;
    fg_worker_stop(worker);
    return answered ? "fault" : "hang";
}

fg_status fg_worker_run(fg_worker *worker, const fg_worker_order *order, double seconds,
                        fg_worker_reply *reply, const char **outcome) {
    if (!worker->pid) FG_TRY(fg_worker_start(worker));
    if (!worker->ready && receive(worker, SETUP_SECONDS, reply)) {
        return FG_FAIL(reply->status, PROGRAM " could not prepare: %s", reply->message);
    }
    worker->ready = true;
    send(worker->socket, order, sizeof *order, MSG_NOSIGNAL);
    *outcome = receive(worker, seconds, reply);
    if (!*outcome) *outcome = reply->error <= 1 ? "timed" : "wrong";
    return FG_OK;
}
