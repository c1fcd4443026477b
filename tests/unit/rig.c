/* The rig's stage, clock and jobs. */
#include "tests/unit/rig.h"

#include <semaphore.h>
#include <string.h>

#include "cache/cache.h"
#include "origin/packed/packed.h"
#include "util/file.h"
#include "util/tar.h"
#include "util/text.h"

#define MOST_ROUNDS 10000 /* of any loop that a fault in the stage could make endless */

#define WRAP(type, name, ...)                                                                      \
    type wrap_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                        \
    type wrap_##name(__VA_ARGS__)

struct stage *stage;

static struct {
    char path[32];
    struct origin *origin;
    struct rules *rules;
    int64_t now, alarm;
    unsigned seed;
    TAILQ_HEAD(, job) ops, jobs;
    void *(*clock)(void *);
    void *clock_argument;
    void (*archive_action)(void);
    bool in_clock;
    jmp_buf clock_sleeps;
} rig;

/* A stage is never freed. This shows leak checkers so. */
static struct stage *volatile stages[256];
static size_t stage_count;

WRAP(int, clock_gettime, clockid_t clock, struct timespec *time)
{
    *time = clock_to_timespec(rig.now + (clock == CLOCK_REALTIME ? 1700000000 * SECOND : 0));
    return 0;
}

WRAP(ssize_t, getrandom, void *buffer, size_t size, unsigned flags)
{
    for (size_t i = 0; i < size; i++)
        ((unsigned char *)buffer)[i] = rand_r(&rig.seed);
    return (ssize_t)size;
}

/* A pool is only its name. */
WRAP(const void *, pool_new, const char *name, unsigned most_threads)
{
    return name;
}

WRAP(void, pool_add, const void *pool, struct job *job)
{
    if (!strcmp(pool, "flush"))
        TAILQ_INSERT_TAIL(&rig.ops, job, queue);
    else
        TAILQ_INSERT_TAIL(&rig.jobs, job, queue);
}

WRAP(int, thread_start, pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    assert_string_equal(name, "clock");
    rig.clock = run;
    rig.clock_argument = argument;
    return 0;
}

/* The clock thread keeps nothing between rounds, so it is left when it sleeps, and begun anew. */
WRAP(void, condition_wait, pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline)
{
    assert_true(rig.in_clock);
    rig.alarm = deadline;
    core_unlock(stage->core);
    longjmp(rig.clock_sleeps, 1);
}

static void fire_timers(void)
{
    rig.in_clock = true;
    if (!setjmp(rig.clock_sleeps))
        rig.clock(rig.clock_argument);
    rig.in_clock = false;
}

static void settle(void)
{
    for (int round = 0; round < MOST_ROUNDS; round++) {
        fire_timers();
        struct job *job = TAILQ_FIRST(&rig.jobs);
        if (!job)
            return;
        TAILQ_REMOVE(&rig.jobs, job, queue);
        job->run(job);
    }
    fail_msg("the jobs never end");
}

/* An op waits for a fetch. */
WRAP(int, sem_wait, sem_t *semaphore)
{
    settle();
    assert_int_equal(sem_trywait(semaphore), 0);
    return 0;
}

int real_tar_close(struct tar *tar) __asm__("__real_tar_close");

WRAP(int, tar_close, struct tar *tar)
{
    if (rig.archive_action)
        TAKE(rig.archive_action)();
    return real_tar_close(tar);
}

void at_end_of_archive(void (*action)(void))
{
    rig.archive_action = action;
}

int rig_setup(void **state)
{
    rig = (__typeof__(rig)){"/tmp/stagefs-rig-XXXXXX", .now = 1000 * SECOND};
    rig.origin = there_reset(true);
    log_set_level(LEVEL_ERROR);
    return mkdtemp(rig.path) ? 0 : -1;
}

int rig_teardown(void **state)
{
    if (stage)
        cache_close(TAKE(stage)->cache);
    rules_free(rig.rules);
    return file_remove_tree(rig.path);
}

static void drop_attributes(void *context, uint64_t ino)
{
}

static void drop_name(void *context, uint64_t dir, const char *name)
{
}

static void open_stage(void)
{
    static const struct kernel kernel = {drop_attributes, drop_name};
    const struct packed_options packs = {rig.rules, CACHE_SIZE};
    const struct stage_config config = {.state = rig.path,
                                        .data = rig.path,
                                        .origin = packed_open(rig.origin, &packs),
                                        .rules = rig.rules,
                                        .cache_size = CACHE_SIZE,
                                        .flush_delay = DELAY,
                                        .ttl = 1000 * DELAY};
    struct why why;

    TAILQ_INIT(&rig.ops);
    TAILQ_INIT(&rig.jobs);
    if (stage_open(&config, &stage, &why))
        fail_msg("%s", why.text);
    stage_attach(stage, &kernel);
    assert_true(stage_count < COUNT(stages));
    stages[stage_count++] = stage;
}

void start(const char *rules)
{
    assert_int_equal(rules_add(&rig.rules, "rules", rules, strlen(rules), NULL), 0);
    open_stage();
}

void crash(void)
{
    cache_close(TAKE(stage)->cache);
    open_stage();
}

static bool is_named(struct job *job, const char *op)
{
    const struct transfer *transfer = CONTAINER(job, struct transfer, job);
    auto_free char *name = text_format("%s %s", transfer->operation, transfer->path);

    return !strncmp(name, op, strlen(op));
}

unsigned started(const char *op)
{
    unsigned count = 0;
    struct job *job;

    settle();
    TAILQ_FOREACH (job, &rig.ops, queue)
        count += is_named(job, op);
    return count;
}

void finish(const char *op)
{
    struct job *job;

    settle();
    TAILQ_FOREACH (job, &rig.ops, queue)
        if (is_named(job, op)) {
            TAILQ_REMOVE(&rig.ops, job, queue);
            job->run(job);
            settle();
            return;
        }
    fail_msg("no '%s' has started", op);
}

void finish_all(void)
{
    for (int round = 0; started(""); round++) {
        assert_true(round < MOST_ROUNDS);
        finish("");
    }
}

static void advance(int64_t span, void (*work)(void))
{
    int64_t end = rig.now + span;

    for (work(); rig.now < end; work())
        rig.now = rig.alarm < end ? rig.alarm : end;
}

void pass_time(int64_t span)
{
    advance(span, settle);
}

void run_for(int64_t span)
{
    advance(span, finish_all);
}

static void take_turn(int round)
{
    assert_true(round < MOST_ROUNDS);
    if (started(""))
        finish("");
    else if (rig.alarm == FOREVER)
        fail_msg("it waits, and nothing more will happen");
    else
        rig.now = rig.alarm;
}

void await(struct test_call *call)
{
    for (int round = 0; !resumed(call); round++)
        take_turn(round);
}

bool resumed(struct test_call *call)
{
    settle();
    return TAKE_AS(call->resumed, false);
}

bool ended(struct barrier *barrier)
{
    settle();
    return barrier_wait(barrier, 0, NULL, NULL);
}

struct verdict sync_all(void)
{
    struct barrier *barrier = sync_of("");

    for (int round = 0; !ended(barrier); round++)
        take_turn(round);
    return verdict_of(barrier);
}
