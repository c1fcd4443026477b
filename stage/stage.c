/* A stage's life, its lock and its clock. */
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"
#include "util/tar.h"

/* A stage is never freed, since threads may be stuck at its origin. This shows leak checkers so. */
static struct stage *volatile last_stage;

static const struct {
    const char *name;
    unsigned threads;
} lanes[LANE_COUNT] = {
    [LANE_QUERY] = {"query", 64},           [LANE_FETCH] = {"fetch", 64},
    [LANE_FLUSH] = {"flush", MOST_FLIGHTS}, [LANE_RESUME] = {"resume", 4},
    [LANE_NOTICE] = {"notice", 8},
};

struct stage *stage_lock(struct stage *stage)
{
    pthread_mutex_lock(&stage->lock);
    return stage;
}

void stage_unlock(struct stage *stage)
{
    if (stage->stirred)
        stage_alarm(stage, pending_schedule(stage, clock_now()));
    cache_commit(stage->cache);
    if (!TAKE_AS(stage->has_outgoing, false)) {
        pthread_mutex_unlock(&stage->lock);
        return;
    }
    TAILQ_HEAD(, job) jobs[LANE_COUNT];
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        TAILQ_INIT(&jobs[lane]);
        TAILQ_CONCAT(&jobs[lane], &stage->outgoing[lane], queue);
    }
    pthread_mutex_unlock(&stage->lock);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        for (struct job *job = TAILQ_FIRST(&jobs[lane]), *next; job; job = next) {
            next = TAILQ_NEXT(job, queue);
            pool_add(stage->pools[lane], job);
        }
}

void stage_unlock_for(struct stage *stage, pthread_rwlock_t *io)
{
    /* The scheduler may wait for that lock, so it is left to the clock. */
    if (TAKE_AS(stage->stirred, false))
        stage_alarm(stage, 0);
    pthread_rwlock_rdlock(io);
    stage_unlock(stage);
}

void stage_send(struct stage *stage, enum lane lane, struct job *job)
{
    TAILQ_INSERT_TAIL(&stage->outgoing[lane], job, queue);
    stage->has_outgoing = true;
}

void stage_alarm(struct stage *stage, int64_t time)
{
    if (time >= stage->alarm_at)
        return;
    stage->alarm_at = time;
    pthread_cond_signal(&stage->alarm);
}

void transfer_begin(struct stage *stage, struct transfer *transfer, const char *operation,
                    const char *path, uint64_t cause)
{
    transfer->stage = stage;
    transfer->operation = operation;
    transfer->path = path;
    transfer->cause = cause;
    transfer->progressed = transfer->began = clock_now();
    TAILQ_INSERT_TAIL(&stage->transfers, transfer, all);
}

void transfer_enter(const struct transfer *transfer)
{
    trace_cause = transfer->cause;
    origin_detail()->text[0] = 0;
}

void transfer_end(struct transfer *transfer)
{
    TAILQ_REMOVE(&transfer->stage->transfers, transfer, all);
}

static void *keep_time(void *argument)
{
    struct stage *stage = argument;

    for (;;) {
        LOCKED(stage);
        int64_t now;
        while ((now = clock_now()) < stage->alarm_at)
            condition_wait(&stage->alarm, &stage->lock, stage->alarm_at);
        stage->alarm_at = FOREVER;
        stage_alarm(stage, calls_expire(stage, now));
        stage_alarm(stage, passthrough_tick(stage, now));
        stage_alarm(stage, pending_schedule(stage, now));
        if (space_sweep(stage))
            stage_alarm(stage, now + 10 * MILLISECOND);
    }
    return NULL;
}

static struct stage *stage_new(const struct stage_config *config, struct cache *cache)
{
    struct stage *stage = NEW(struct stage);

    stage->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    stage->config = *config;
    stage->cache = cache;
    stage->origin = config->origin;
    stage->planner = (struct planner){cache,
                                      config->rules,
                                      config->origin ? config->origin->can : 0,
                                      config->cache_size / 4,
                                      pending_activity,
                                      stage};
    stage->owner = geteuid();
    gethostname(stage->host, sizeof stage->host - 1);
    stage->host[strcspn(stage->host, "./")] = 0;
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        stage->pools[lane] = pool_new(lanes[lane].name, lanes[lane].threads);
        TAILQ_INIT(&stage->outgoing[lane]);
    }
    TAILQ_INIT(&stage->transfers);
    TAILQ_INIT(&stage->queries);
    TAILQ_INIT(&stage->flights);
    condition_init(&stage->progress);
    condition_init(&stage->alarm);
    stage->markers = rules_use(config->rules, RULE_MARKER);
    stage->alarm_at = FOREVER;
    stage->newest_task = stage->origin_space_at = ANY_TIME;
    stage->conflicts = json_array();
    return stage;
}

static int make_root(struct cache *cache, struct origin *origin, struct why *why)
{
    struct entry root = {.ino = ROOT, .names = 1};
    struct origin_stat st;

    int rc = origin->ops->stat(origin, "", &st);
    if (rc < 0)
        return why_set(why, rc, "cannot read the origin %s: %s; check that it can be reached",
                       origin->name, strerror(-rc));
    learn_attributes(&root, &st);
    root.checked = clock_now();
    entry_put(cache, &root);
    return 0;
}

int stage_open(const struct stage_config *config, struct stage **result, struct why *why)
{
    struct cache *cache;
    struct entry root;
    pthread_t thread;

    int rc = cache_open(config->state, config->data, !config->origin, &cache, why);
    if (rc < 0)
        return rc;
    bool used = entry_get(cache, ROOT, &root);
    if (config->origin && rules_use(config->rules, RULE_LOG) &&
        !(config->origin->can & ORIGIN_APPEND))
        rc = why_set(why, -EOPNOTSUPP, "%s cannot append, so no rule may say 'log'; use 'flush'",
                     config->origin->name);
    if (!rc && config->origin && config->xattrs && config->origin->can & ORIGIN_WRITE &&
        !(config->origin->can & ORIGIN_XATTRS))
        rc = why_set(why, -EOPNOTSUPP, "%s cannot hold extended attributes; leave out --xattrs",
                     config->origin->name);
    if (!rc && config->origin && rules_use(config->rules, RULE_PACK))
        rc = tar_available(why);
    if (!rc && config->origin && !used)
        rc = make_root(cache, config->origin, why);
    if (rc < 0) {
        cache_close(cache);
        return rc;
    }
    struct stage *stage = stage_new(config, cache);
    stage_lock(stage);
    space_probe(stage);
    rc = used ? recover(stage, why) : 0;
    if (!rc && config->origin && (rc = thread_start(&thread, "clock", keep_time, stage)) < 0)
        why_set(why, rc, "cannot start a thread: %s; raise 'ulimit -u'", strerror(-rc));
    /* Like a closed stage, one that failed to open stays locked until the process ends. */
    last_stage = stage;
    if (rc < 0)
        return rc;
    stage_unlock(stage);
    *result = stage;
    return 0;
}

bool stage_close(struct stage *stage)
{
    stage_lock(stage);
    passthrough_look_all(stage);
    bool unflushed = pending_amount(stage, false).entries;
    cache_commit(stage->cache);
    return unflushed;
}

void stage_attach(struct stage *stage, const struct kernel *kernel)
{
    LOCKED(stage);
    stage->kernel = *kernel;
}

const struct stage_config *stage_config(const struct stage *stage)
{
    return &stage->config;
}
