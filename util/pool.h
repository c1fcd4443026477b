/* Threads that start when there is work for them, and sleep without a timer when there is none.
 * Jobs run in the order given and belong to the caller. Safe from any thread.
 */
#pragma once

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

struct job {
    void (*run)(struct job *job);
    TAILQ_ENTRY(job) queue;
};

struct pool *pool_new(const char *name, unsigned most_threads);
void pool_add(struct pool *pool, struct job *job);

/* Starts a thread that takes no signals. Returns a negative errno. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* A condition on clock_now()'s clock, and a wait until `deadline`, which may be FOREVER. */
void condition_init(pthread_cond_t *condition);
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline);

#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
