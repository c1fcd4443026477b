/* The scheduler. Threads are coroutines, the seed picks which one runs, and the clock jumps when
 * all of them wait. The pthread calls of the product are built on that.
 */
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <ucontext.h>

#include "tests/sim/sim.h"
#include "tests/sim/wrap.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define __sanitizer_start_switch_fiber(...) ((void)0)
#define __sanitizer_finish_switch_fiber(...) ((void)0)
#define __asan_unpoison_memory_region(...) ((void)0)
#endif

#define MOST_THREADS 1024
#define STACK_SIZE (512 * KIB)
#define GUARD_SIZE (64 * KIB)
#define MOST_TURNS 5000000

struct thread {
    struct host *host;
    const char *name;
    uint64_t number;
    const void *awaited; /* NULL: it can run */
    int64_t deadline;
    void (*run)(void *);
    void *(*run_posix)(void *);
    void *argument;
    char *stack, *locals;
    struct thread *next_spare;
    ucontext_t context;
};

int64_t sim_now = 1000 * SECOND;

bool threads_stand_still;

static struct thread *threads[MOST_THREADS], *current, *spares;
static unsigned thread_count;
static uint64_t numbers, turns;

/* The program's _Thread_local variables, of which each coroutine has a copy. */
static struct {
    char *live, *initial;
    size_t size;
} locals;

static int find_locals(struct dl_phdr_info *info, size_t size, void *context)
{
    for (int i = 0; i < info->dlpi_phnum; i++)
        if (info->dlpi_phdr[i].p_type == PT_TLS)
            locals.size = info->dlpi_phdr[i].p_memsz;
    locals.live = info->dlpi_tls_data;
    locals.initial = memcpy(must(malloc(locals.size)), locals.live, locals.size);
    return 1;
}

static struct thread *choose(void)
{
    REQUIRE(++turns < MOST_TURNS, "8 (progress)", "the threads run on without end");
    for (;;) {
        struct thread *ready[MOST_THREADS];
        int64_t soonest = FOREVER;
        unsigned count = 0;

        for (unsigned i = 0; i < thread_count; i++)
            if (!threads[i]->awaited || threads[i]->deadline <= sim_now)
                ready[count++] = threads[i];
            else
                soonest = MIN(soonest, threads[i]->deadline);
        if (count)
            return ready[random_below(count)];
        REQUIRE(soonest != FOREVER, "8 (progress)", "all threads wait for each other");
        sim_now = soonest;
    }
}

static void run_next(void)
{
    struct thread *self = current, *next = choose();
    int error = errno;
    __attribute__((unused)) void *sanitizer_stack = NULL;

    event_mix(next->number);
    if (next == self)
        return;
    memcpy(self->locals, locals.live, locals.size);
    memcpy(locals.live, next->locals, locals.size);
    current = next;
    __sanitizer_start_switch_fiber(&sanitizer_stack, next->stack, STACK_SIZE);
    swapcontext(&self->context, &next->context);
    __sanitizer_finish_switch_fiber(sanitizer_stack, NULL, NULL);
    errno = error;
}

/* Ends the calling thread, and all those of `host`. */
void threads_kill(struct host *host)
{
    unsigned kept = 0;

    for (unsigned i = 0; i < thread_count; i++) {
        struct thread *thread = threads[i];
        if (thread == current || (host && thread->host == host))
            thread->next_spare = TAKE_AS(spares, thread);
        else
            threads[kept++] = thread;
    }
    thread_count = kept;
    run_next();
    abort();
}

static void enter(void)
{
    __sanitizer_finish_switch_fiber(NULL, NULL, NULL);
    if (current->run)
        current->run(current->argument);
    else
        current->run_posix(current->argument);
    threads_kill(NULL);
}

static struct thread *allocate(void)
{
    struct thread *thread = NEW(struct thread);
    char *area = mmap(NULL, GUARD_SIZE + STACK_SIZE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);

    if (area == MAP_FAILED || mprotect(area, GUARD_SIZE, PROT_NONE) < 0)
        abort();
    thread->stack = area + GUARD_SIZE;
    thread->locals = must(malloc(locals.size));
    return thread;
}

static void prepare(struct thread *thread)
{
    __asan_unpoison_memory_region(thread->stack, STACK_SIZE);
    getcontext(&thread->context);
    thread->context.uc_stack = (stack_t){.ss_sp = thread->stack, .ss_size = STACK_SIZE};
    makecontext(&thread->context, enter, 0);
}

void thread_spawn(struct host *host, const char *name, void (*run)(void *), void *argument)
{
    struct thread *thread = spares ? TAKE_AS(spares, spares->next_spare) : allocate();

    REQUIRE(thread_count < MOST_THREADS, "8 (progress)", "there are too many threads");
    *thread = (struct thread){host,
                              name,
                              ++numbers,
                              .run = run,
                              .argument = argument,
                              .stack = thread->stack,
                              .locals = thread->locals};
    memcpy(thread->locals, locals.initial, locals.size);
    prepare(thread);
    threads[thread_count++] = thread;
}

void threads_run(void (*first)(void *))
{
    dl_iterate_phdr(find_locals, NULL);
    current = allocate();
    thread_spawn(NULL, "main", first, NULL);
    run_next();
    abort();
}

struct host *thread_host(void)
{
    return current ? current->host : NULL;
}

const char *thread_name(void)
{
    return current ? current->name : "";
}

bool thread_wait(const void *what, int64_t deadline)
{
    current->awaited = what;
    current->deadline = deadline;
    run_next();
    return !TAKE(current->awaited);
}

void thread_wake(const void *what)
{
    for (unsigned i = 0; i < thread_count; i++)
        if (threads[i]->awaited == what)
            threads[i]->awaited = NULL;
}

void thread_sleep(int64_t span)
{
    thread_wait(current, sim_now + span);
}

void thread_switch(void)
{
    if (!current || threads_stand_still || !one_in(setup.switch_odds))
        return;
    if (one_in(32))
        thread_sleep((int64_t)random_below(2 * MILLISECOND));
    else
        run_next();
}

bool threads_have_timer(const struct host *host)
{
    for (unsigned i = 0; i < thread_count; i++)
        if (threads[i]->host == host && (!threads[i]->awaited || threads[i]->deadline != FOREVER))
            return true;
    return false;
}

WRAP(int, pthread_create, pthread_t *id, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument)
{
    thread_spawn(current->host, "thread", NULL, argument);
    threads[thread_count - 1]->run_posix = run;
    *id = numbers;
    return 0;
}

WRAP(int, pthread_setname_np, pthread_t id, const char *name)
{
    for (unsigned i = 0; i < thread_count; i++)
        if (threads[i]->number == id)
            threads[i]->name = name;
    return 0;
}

WRAP(int, pthread_detach, pthread_t id)
{
    return 0;
}

WRAP(int, pthread_sigmask, int how, const sigset_t *set, sigset_t *before)
{
    return 0;
}

/* A lock's first word, which every initializer clears, counts its readers, or is -1 for a writer.
 */
typedef int __attribute__((may_alias)) lock_word;

static int acquire(void *lock, bool shared)
{
    lock_word *holders = lock;

    thread_switch();
    while (shared ? *holders < 0 : *holders)
        thread_wait(lock, FOREVER);
    *holders += shared ? 1 : -1;
    return 0;
}

static void release(void *lock)
{
    lock_word *holders = lock;

    REQUIRE(*holders, "8 (progress)", "a lock that nobody holds is released");
    *holders = MAX(*holders - 1, 0);
    thread_wake(lock);
}

WRAP(int, pthread_mutex_lock, pthread_mutex_t *mutex)
{
    return acquire(mutex, false);
}

WRAP(int, pthread_mutex_unlock, pthread_mutex_t *mutex)
{
    release(mutex);
    thread_switch();
    return 0;
}

WRAP(int, pthread_rwlock_rdlock, pthread_rwlock_t *lock)
{
    return acquire(lock, true);
}

WRAP(int, pthread_rwlock_wrlock, pthread_rwlock_t *lock)
{
    return acquire(lock, false);
}

WRAP(int, pthread_rwlock_unlock, pthread_rwlock_t *lock)
{
    release(lock);
    thread_switch();
    return 0;
}

static int await_condition(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline)
{
    release(mutex);
    bool woken = thread_wait(condition, deadline);
    acquire(mutex, false);
    return woken ? 0 : ETIMEDOUT;
}

WRAP(int, pthread_cond_wait, pthread_cond_t *condition, pthread_mutex_t *mutex)
{
    return await_condition(condition, mutex, FOREVER);
}

WRAP(int, pthread_cond_timedwait, pthread_cond_t *condition, pthread_mutex_t *mutex,
     const struct timespec *until)
{
    return await_condition(condition, mutex, clock_from_timespec(*until));
}

WRAP(int, pthread_cond_signal, pthread_cond_t *condition)
{
    for (unsigned i = 0; i < thread_count; i++)
        if (threads[i]->awaited == condition) {
            threads[i]->awaited = NULL;
            break;
        }
    return 0;
}

WRAP(int, pthread_cond_broadcast, pthread_cond_t *condition)
{
    thread_wake(condition);
    return 0;
}

WRAP(int, sem_wait, sem_t *semaphore)
{
    while (sem_trywait(semaphore) < 0)
        thread_wait(semaphore, FOREVER);
    return 0;
}

WRAP(int, sem_post, sem_t *semaphore)
{
    thread_wake(semaphore);
    return REAL(sem_post)(semaphore);
}
