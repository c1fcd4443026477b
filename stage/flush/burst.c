/* An op that has left its directory unsynced, or has used a subdirectory, is kept with its intent
 * until a round has synced the directory. A round also removes the subdirectories that no running
 * op uses. So each of those is named by some intent for as long as it exists.
 */
#include "stage/flush/burst.h"

#include <pthread.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush/in_place.h"

#define MOST_KEPT 512 /* in all bursts, as each still has its claim */
#define MOST_WAIT SECOND
#define MOST_TASK_WAIT (20 * MILLISECOND)

/* A temporary holds its directory's lock for four requests, and its link the other's for three. */
#define SUBDIRS 2
/* They are worth their own requests if this many of the next entries in the queue go there. */
#define SAMPLE 128
#define LEAST_OF_SAMPLE 32
#define FIRST_SAMPLE_AT 4

struct subdir {
    struct place place;
    char *path;
    unsigned running;
    pthread_mutex_t making; /* guards `made` */
    bool made;
    int error; /* of its removal */
};

TAILQ_HEAD(op_list, flush_op);

struct round {
    struct transfer transfer;
    struct op_list ops;
    struct subdir *subdirs[SUBDIRS];
    struct origin_sync sync;
};

struct burst {
    struct flusher *flusher;
    uint64_t dir;
    const struct origin_user *user;
    unsigned running, new_files;

    struct op_list kept;
    unsigned kept_count;
    int64_t since;         /* when the first was kept */
    bool for_task;         /* a task's barrier waits for one */
    uint64_t task_barrier; /* the latest that has been looked for */

    bool crowded, plain; /* its new files get subdirectories; they cannot */
    struct subdir *subdirs[SUBDIRS];
    struct round round; /* under way if it has ops */
    LIST_ENTRY(burst) all;
};

static const struct place *changed_place(const struct flush_op *op)
{
    return op->intent.kind == STEP_REMOVE ? &op->intent.from : &op->intent.to;
}

static struct burst *burst_of(const struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    uint64_t dir = changed_place(op)->dir;
    struct burst *burst;

    LIST_FOREACH (burst, &flusher->bursts, all)
        if (burst->dir == dir && burst->user == op->user)
            return burst;
    burst = NEW(struct burst);
    *burst = (struct burst){flusher, dir, op->user};
    TAILQ_INIT(&burst->kept);
    TAILQ_INIT(&burst->round.ops);
    LIST_INSERT_HEAD(&flusher->bursts, burst, all);
    return burst;
}

static bool many_follow(const struct burst *burst)
{
    const struct flusher *flusher = burst->flusher;
    const int64_t now = clock_now();
    unsigned count = 0;
    struct place place;

    for (size_t i = 0; i < MIN(flusher->queue.count, SAMPLE); i++) {
        const struct dirty_entry *dirty =
            CONTAINER(flusher->queue.items[i], struct dirty_entry, item);
        count += dirty->item.due <= now && link_find(flusher->cache, dirty->ino, HERE, &place) &&
                 place.dir == burst->dir;
    }
    return count >= LEAST_OF_SAMPLE;
}

/* An ACL of another kind may tell files from directories in what it passes on. */
static bool passes_all_on(const struct flusher *flusher, uint64_t ino)
{
    struct entry dir;

    if (!origin_can(flusher->core, ORIGIN_OPAQUE_ACLS))
        return true;
    struct acls acls =
        entry_get(flusher->cache, ino, &dir) ? acls_of(flusher->cache, &dir) : (struct acls){0};
    free(acls.posix.bytes);
    return acls.stored && !acls.opaque;
}

static struct subdir *subdir_new(const struct burst *burst)
{
    struct flusher *flusher = burst->flusher;
    struct subdir *subdir = NEW(struct subdir);

    subdir->place = hidden_place(flusher, burst->dir, cache_new_number(flusher->cache), false);
    subdir->path = place_path(flusher->cache, &subdir->place, THERE);
    pthread_mutex_init(&subdir->making, NULL);
    return subdir;
}

static void subdir_free(struct subdir *subdir)
{
    if (!subdir)
        return;
    pthread_mutex_destroy(&subdir->making);
    free(subdir->path);
    free(subdir);
}

static void give_subdir(struct burst *burst, struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    unsigned number = ++burst->new_files;

    if (!burst->crowded && number % LEAST_OF_SAMPLE == FIRST_SAMPLE_AT)
        burst->crowded = many_follow(burst) && passes_all_on(flusher, burst->dir);
    if (!burst->crowded || burst->plain)
        return;
    struct subdir **subdir = &burst->subdirs[number % SUBDIRS];
    op->subdir = *subdir = *subdir ?: subdir_new(burst);
    op->subdir->running++;
    op->intent.from = place_of(0, op->subdir->place.name);
    blob_put(flusher->cache, BLOB_INTENT, op->ino, &op->intent, sizeof op->intent);
    auto_free char *beside = op->temporary;
    op->temporary = path_join(op->subdir->path, path_name(beside));
}

void burst_join(struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    const struct intent *intent = &op->intent;
    const enum step_kind kind = intent->kind;

    if (op->again || !op_is_short(op) ||
        !(kind == STEP_MKDIR || kind == STEP_PUT || kind == STEP_REMOVE ||
          (kind == STEP_APPEND && !intent->replaced)))
        return;
    struct burst *burst = op->burst = burst_of(op);
    const struct heap_item *next = heap_first(&flusher->queue);
    if (burst->running++ || burst->kept_count || (next && next->due <= clock_now()))
        op->sync.path = kind == STEP_REMOVE ? op->claim.from : op->claim.to;
    if (kind == STEP_PUT && intent->bytes.end && !intent->replaced && !op->in_place->kind &&
        origin_can(flusher->core, ORIGIN_SUBDIRS))
        give_subdir(burst, op);
}

/* What is made in it gets the group, default ACL and striping that it has inherited. */
static int subdir_make(struct origin *origin, struct subdir *subdir)
{
    const struct origin_attrs attrs = {.mode = S_IFDIR | S_IRWXU};
    struct origin_sync never = {subdir->path};
    struct origin_stat st;

    pthread_mutex_lock(&subdir->making);
    origin_sync_later = &never;
    int rc = subdir->made ? 0 : origin->ops->mkdir(origin, subdir->path, &attrs, &st);
    origin_sync_later = NULL;
    subdir->made = !rc || rc == -EEXIST;
    pthread_mutex_unlock(&subdir->making);
    return rc == -EEXIST ? 0 : rc;
}

/* One that is not empty is named by the intent of what is in it. */
static int subdir_remove(struct origin *origin, const char *path)
{
    int rc = origin->ops->remove(origin, path, S_IFDIR, NULL);
    struct origin_stat st;

    if (origin_lasting(rc) && origin->ops->stat(origin, path, &st) == -ENOENT)
        return 0;
    return rc == -ENOENT || rc == -ENOTEMPTY || rc == -ESTALE ? 0 : rc;
}

bool burst_enter(struct origin *origin, struct flush_op *op)
{
    int rc = op->subdir ? subdir_make(origin, op->subdir) : 0;

    if (rc) {
        op->error = rc;
        op->outcome = failure_lasts(rc) ? OUTCOME_UNDONE : OUTCOME_FAILED;
    }
    origin_sync_later = op->sync.path && !op->again && !rc ? &op->sync : NULL;
    return !rc;
}

void burst_leave(struct origin *origin, struct flush_op *op)
{
    origin_sync_later = NULL;
    if (!op->again || !intent_in_subdir(&op->intent) || op->outcome == OUTCOME_UNCERTAIN)
        return;
    auto_free char *path =
        must(strndup(op->temporary, path_name(op->temporary) - op->temporary - 1));
    int rc = subdir_remove(origin, path);
    if (rc) {
        op->error = rc;
        op->outcome = OUTCOME_UNCERTAIN;
    }
}

static bool task_waits(const struct flush_op *op)
{
    return dirty_find(op->flusher, op->ino)->urgent_waits[URGENT_TASK];
}

bool burst_keeps(struct flush_op *op)
{
    struct burst *burst = TAKE(op->burst);

    if (burst)
        burst->running--;
    if (op->subdir) {
        op->subdir->running--;
        burst->plain |= op->outcome > OUTCOME_DONE;
    } else if (!op->sync.origin || op->outcome == OUTCOME_UNCERTAIN) {
        return false;
    }
    burst = burst ?: burst_of(op);
    op_unload(op);
    TAILQ_INSERT_TAIL(&burst->kept, op, running);
    op->flusher->kept_count++;
    if (!burst->kept_count++)
        burst->since = clock_now();
    burst->for_task |= task_waits(op);
    return true;
}

/* The last op of a subdirectory that could not be removed is to try again. */
static void complete_round(struct round *round, int error)
{
    for (struct flush_op *op; (op = TAILQ_FIRST(&round->ops));) {
        struct flusher *flusher = op->flusher;
        int rc = op->sync.origin ? error : 0;

        TAILQ_REMOVE(&round->ops, op, running);
        for (size_t i = 0; i < SUBDIRS; i++)
            if (op->subdir && op->subdir == round->subdirs[i] && !rc)
                rc = TAKE_AS(op->subdir->error, 0);
        op->subdir = NULL;
        op->sync.origin = error ? op->sync.origin : NULL;
        if (rc) {
            op->error = rc;
            op->outcome = OUTCOME_UNCERTAIN;
            op_keep_detail(op);
        }
        flush_complete(op);
        cache_checkpoint(flusher->cache);
    }
    for (size_t i = 0; i < SUBDIRS; i++)
        subdir_free(TAKE(round->subdirs[i]));
}

static void run_round(struct job *job)
{
    struct burst *burst = CONTAINER(job, struct burst, round.transfer.job);
    struct flusher *flusher = burst->flusher;
    struct round *round = &burst->round;
    int64_t span = trace_begin();

    transfer_enter(&round->transfer);
    for (size_t i = 0; i < SUBDIRS; i++) {
        struct subdir *subdir = round->subdirs[i];
        struct origin_sync sync = {subdir ? subdir->path : NULL};

        origin_sync_later = &sync;
        if (subdir)
            subdir->error = subdir_remove(flusher->core->config.origin, subdir->path);
        origin_sync_later = NULL;
        round->sync = round->sync.origin ? round->sync : sync;
    }
    int rc = origin_sync_now(&round->sync);
    trace_span("flush", round->transfer.operation, span, trace_cause, round->transfer.path);
    LOCKED(flusher->core);
    transfer_end(flusher->core, &round->transfer);
    flusher->running_count--;
    complete_round(round, rc);
    timer_arm(flusher->core, &flusher->timer, 0);
}

static void start_round(struct burst *burst)
{
    struct flusher *flusher = burst->flusher;
    struct round *round = &burst->round;
    const struct flush_op *first = TAILQ_FIRST(&burst->kept), *op;

    round->sync = (struct origin_sync){0};
    TAILQ_FOREACH (op, &burst->kept, running)
        round->sync = op->sync.origin ? op->sync : round->sync;
    TAILQ_CONCAT(&round->ops, &burst->kept, running);
    flusher->kept_count -= TAKE_AS(burst->kept_count, 0);
    burst->for_task = false;
    for (size_t i = 0; i < SUBDIRS; i++)
        if (burst->subdirs[i] && !burst->subdirs[i]->running)
            round->subdirs[i] = TAKE(burst->subdirs[i]);
    round->transfer.job.run = run_round;
    transfer_begin(flusher->core, &round->transfer, "sync", first->transfer.path,
                   first->transfer.cause, burst->user);
    flusher->running_count++;
    core_after_commit(flusher->core, LANE_FLUSH, &round->transfer.job);
}

/* More ops may come while some run, or while the scheduler has not started all that is due. */
static int64_t round_due(struct burst *burst)
{
    const struct flusher *flusher = burst->flusher;
    const struct flush_op *op;

    if (TAKE_AS(burst->task_barrier, flusher->task_barrier) != flusher->task_barrier)
        TAILQ_FOREACH (op, &burst->kept, running)
            burst->for_task |= task_waits(op);
    bool backlog =
        flusher->saturated && (!burst->for_task || heap_first(&flusher->queue)->due == URGENT_TASK);
    if (!burst->running && !backlog)
        return 0;
    return burst->since + (burst->for_task && !backlog ? MOST_TASK_WAIT : MOST_WAIT);
}

int64_t bursts_review(struct flusher *flusher, int64_t now)
{
    struct burst *largest = NULL;
    int64_t next = FOREVER;

    for (struct burst *burst = LIST_FIRST(&flusher->bursts), *after; burst; burst = after) {
        after = LIST_NEXT(burst, all);
        if (!TAILQ_EMPTY(&burst->round.ops) || (burst->running && !burst->kept_count))
            continue;
        if (!burst->kept_count) {
            LIST_REMOVE(burst, all);
            free(burst);
            continue;
        }
        int64_t due = round_due(burst);
        if (due <= now)
            start_round(burst);
        else
            next = MIN(next, due);
        if (burst->kept_count > (largest ? largest->kept_count : 0))
            largest = burst;
    }
    if (largest && flusher->kept_count >= MOST_KEPT)
        start_round(largest);
    return next;
}
