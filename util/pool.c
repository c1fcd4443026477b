#include "util/pool.h"

#include <signal.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/log.h"

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t work;
    TAILQ_HEAD(, job) jobs;
    const char *name;
    unsigned queued, idle, threads, most_threads;
};

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int rc = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!rc)
        pthread_setname_np(*thread, name);
    return -rc;
}

void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;

    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline)
{
    struct timespec until = clock_to_timespec(deadline);

    if (deadline == FOREVER)
        pthread_cond_wait(condition, mutex);
    else
        pthread_cond_timedwait(condition, mutex, &until);
}

static void *serve(void *argument)
{
    struct pool *pool = argument;

    pthread_mutex_lock(&pool->lock);
    for (;;) {
        struct job *job = TAILQ_FIRST(&pool->jobs);
        if (!job) {
            pthread_cond_wait(&pool->work, &pool->lock);
            continue;
        }
        TAILQ_REMOVE(&pool->jobs, job, queue);
        pool->queued--;
        pool->idle--;
        pthread_mutex_unlock(&pool->lock);
        job->run(job);
        pthread_mutex_lock(&pool->lock);
        pool->idle++;
    }
    return NULL;
}

struct pool *pool_new(const char *name, unsigned most_threads)
{
    struct pool *pool = NEW(struct pool);

    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->work, NULL);
    TAILQ_INIT(&pool->jobs);
    pool->name = name;
    pool->most_threads = most_threads;
    return pool;
}

void pool_add(struct pool *pool, struct job *job)
{
    pthread_t thread;

    pthread_mutex_lock(&pool->lock);
    TAILQ_INSERT_TAIL(&pool->jobs, job, queue);
    if (++pool->queued > pool->idle && pool->threads < pool->most_threads) {
        int rc = thread_start(&thread, pool->name, serve, pool);
        if (!rc) {
            pthread_detach(thread);
            pool->threads++;
            pool->idle++;
        } else if (!pool->threads) {
            log_error("cannot start a %s thread: %s; raise 'ulimit -u'", pool->name, strerror(-rc));
        }
    }
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->work);
}
