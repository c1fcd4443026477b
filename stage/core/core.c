/* The lock, and the threads that work after its commits. */
#include "cache/cache.h"
#include "stage/core/internal.h"
#include "util/check.h"
#include "util/cleanup.h"
#include "util/trace.h"

static const struct {
    const char *name;
    unsigned threads;
} lanes[LANE_COUNT] = {
    [LANE_QUERY] = {"query", 64},
    [LANE_FETCH] = {"fetch", 64},
    [LANE_FLUSH] = {"flush", MOST_FLUSH_THREADS},
    [LANE_COPY] = {"copy", 4},
    [LANE_RESUME] = {"resume", 4},
    [LANE_NOTICE] = {"notice", 8},
    [LANE_DIRECT] = {"direct", UINT16_MAX},
};

/* Whether this thread's transfer has a journal to wait for, and its count at the latest lock. */
static _Thread_local bool journaled;
static _Thread_local uint64_t count_at_lock;

struct core *core_new(const struct stage_config *config, struct cache *cache)
{
    struct core_state *state = NEW(struct core_state);

    state->core = (struct core){.config = *config,
                                .cache = cache,
                                .can = config->origin ? config->origin->can : 0,
                                .fetch_limit = config->cache_size / 4,
                                .owner = geteuid(),
                                .pieces = pieces_table_new(),
                                .state = state};
    state->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    pthread_mutex_init(&state->tasks.lock, NULL);
    pthread_mutex_init(&state->users.lock, NULL);
    state->core.self = user_of_daemon(&state->core);
    /* Where others share the cache, a filesystem below the origin's root may have ACLs too. */
    state->core.acls = config->origin && config->origin->ops->acls &&
                       (config->shared || origin_can(&state->core, ORIGIN_POSIX_ACLS));
    condition_init(&state->progress);
    condition_init(&state->alarm);
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        state->pools[lane] = pool_new(lanes[lane].name, lanes[lane].threads);
        TAILQ_INIT(&state->after_commit[lane]);
    }
    TAILQ_INIT(&state->transfers);
    state->alarm_at = FOREVER;
    timer_init(&state->core, &state->call_timer, calls_expire);
    return &state->core;
}

static void count_taken(struct core_state *state)
{
    state->lock_use.taken++;
    state->locked_at = clock_now();
}

static void count_released(struct core_state *state)
{
    state->lock_use.held += clock_now() - state->locked_at;
}

struct lock_use core_lock_use(const struct core *core)
{
    return core->state->lock_use;
}

struct core *core_lock(struct core *core)
{
    pthread_mutex_lock(&core->state->lock);
    count_taken(core->state);
    check_locks_held++;
    if (journaled)
        count_at_lock = cache_journal_count(core->cache);
    return core;
}

static void release(struct core *core)
{
    check_locks_held--;
    count_released(core->state);
    pthread_mutex_unlock(&core->state->lock);
}

static void release_and_start_jobs(struct core *core)
{
    struct core_state *state = core->state;
    struct job_list jobs[LANE_COUNT];

    for (int lane = 0; lane < LANE_COUNT; lane++) {
        TAILQ_INIT(&jobs[lane]);
        TAILQ_CONCAT(&jobs[lane], &state->after_commit[lane], queue);
    }
    release(core);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        for (struct job *job = TAILQ_FIRST(&jobs[lane]), *next; job; job = next) {
            next = TAILQ_NEXT(job, queue);
            pool_add(state->pools[lane], job);
        }
}

static void commit_and_release(struct core *core)
{
    cache_commit(core->cache);
    if (TAKE_AS(core->state->has_jobs, false))
        release_and_start_jobs(core);
    else
        release(core);
    cache_remove_dropped(core->cache);
}

void core_unlock(struct core *core)
{
    bool recorded = journaled && cache_journal_count(core->cache) != count_at_lock;

    commit_and_release(core);
    if (recorded)
        core->config.journal.sync(core->config.journal.context);
}

void core_unlock_for(struct core *core, pthread_rwlock_t *io)
{
    pthread_rwlock_rdlock(io);
    commit_and_release(core);
}

void core_unlock_lazily(struct core *core)
{
    if (core->state->has_jobs) {
        core_unlock(core);
        return;
    }
    cache_checkpoint(core->cache);
    release(core);
    cache_remove_dropped(core->cache);
}

void core_close(struct core *core)
{
    cache_commit(core->cache);
    check_locks_held--;
}

void core_wait(struct core *core, pthread_cond_t *condition, int64_t deadline)
{
    count_released(core->state);
    condition_wait(condition, &core->state->lock, deadline);
    count_taken(core->state);
}

void core_await_progress(struct core *core, int64_t deadline)
{
    core_wait(core, &core->state->progress, deadline);
}

void core_signal_progress(struct core *core)
{
    pthread_cond_broadcast(&core->state->progress);
}

void core_after_commit(struct core *core, enum lane lane, struct job *job)
{
    TAILQ_INSERT_TAIL(&core->state->after_commit[lane], job, queue);
    core->state->has_jobs = true;
}

void transfer_begin(struct core *core, struct transfer *transfer, const char *operation,
                    const char *path, uint64_t cause, const struct origin_user *user)
{
    transfer->core = core;
    transfer->operation = operation;
    transfer->path = path;
    transfer->cause = cause;
    transfer->user = user;
    transfer->progressed = transfer->began = clock_now();
    TAILQ_INSERT_TAIL(&core->state->transfers, transfer, all);
}

void transfer_enter(const struct transfer *transfer)
{
    const struct stage_journal *journal = &transfer->core->config.journal;

    CHECK_UNLOCKED("a call to the origin");
    journaled = journal->sync;
    if (journaled)
        journal->sync(journal->context);
    trace_cause = transfer->cause;
    origin_user = transfer->user;
    origin_detail()->text[0] = 0;
}

void transfer_end(struct core *core, struct transfer *transfer)
{
    journaled = false;
    TAILQ_REMOVE(&core->state->transfers, transfer, all);
}

const struct transfer *transfer_next(struct core *core, const struct transfer *transfer)
{
    return transfer ? TAILQ_NEXT(transfer, all) : TAILQ_FIRST(&core->state->transfers);
}
