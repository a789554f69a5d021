#include "gen/parallel.h"

#include "runtime/os/process.h"

enum { MOST_THREADS = 128 };

typedef struct loop {
    void (*work)(void *user, size_t i);
    void *user;
    size_t count;
    atomic_size_t next;
} loop;

static void *take_work(void *argument) {
    loop *l = argument;
    for (size_t i; (i = l->next++) < l->count;) l->work(l->user, i);
    return NULL;
}

void fg_parallel(size_t count, void (*work)(void *user, size_t i), void *user) {
    loop l = {work, user, count, 0};
    const size_t usable = fg_cores();
    pthread_t threads[MOST_THREADS];
    size_t started = 0;
    while (started < MOST_THREADS && started + 1 < usable && started + 1 < count &&
           fg_thread_start(&threads[started], take_work, &l)) {
        started++;
    }
    take_work(&l);
    while (started > 0) pthread_join(threads[--started], NULL);
}
