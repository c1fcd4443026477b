/* A batch's time on its thread. Whatever the origin does not simply make is left to an op of its
 * own, which finds out why.
 */
#include <string.h>

#include "stage/flush/pack.h"
#include "stage/flush/step.h"

struct attempt {
    struct batch *batch;
    struct origin_change *changes;
    bool published; /* or may have been */
};

/* One file that cannot be read must not fail the others. */
static int read_bytes(void *context, void *buffer, size_t size, uint64_t offset)
{
    struct batched *step = context;
    int rc = step->bytes.read(step->bytes.context, buffer, size, offset);

    step->alone = rc && rc != -ECANCELED;
    return rc ? -ECANCELED : 0;
}

static struct origin_change change_of(struct batched *step)
{
    static const enum origin_change_kind kinds[] = {
        [STEP_MKDIR] = BATCH_MKDIR, [STEP_PUT] = BATCH_PUT,       [STEP_MOVE] = BATCH_RENAME,
        [STEP_LINK] = BATCH_LINK,   [STEP_REMOVE] = BATCH_REMOVE, [STEP_SETATTR] = BATCH_SETATTR};
    const struct flush_op *op = step->op;
    const struct intent *intent = &op->intent;
    struct origin_change change = {kinds[intent->kind],
                                   intent->type,
                                   op->claim.from,
                                   op->claim.to,
                                   op->attrs,
                                   .target = op->target,
                                   .seen = &intent->seen,
                                   .replaces = intent->replaced ? &intent->replaces : NULL,
                                   .ordered = step->ordered,
                                   .parent_times = {step->parent_times[0], step->parent_times[1]}};

    if (op->snapshot) {
        step->bytes = snapshot_source(op->snapshot, false, 0);
        change.source = (struct origin_source){step->bytes.size, read_bytes, NULL, step};
    }
    return change;
}

/* An intent with an `expected` version is that of a change in the archive. */
static int record(void *context)
{
    struct attempt *attempt = context;
    const struct batch *batch = attempt->batch;

    LOCKED(batch->flusher->core);
    for (size_t i = 0; i < batch->count; i++) {
        struct flush_op *op = batch->steps[i].op;
        if (attempt->changes[i].result)
            continue;
        op->intent.expected = attempt->changes[i].st.version;
        op->intent.expected.mode |= op->intent.type;
        blob_put(batch->flusher->cache, BLOB_INTENT, op->ino, &op->intent, sizeof op->intent);
        cache_checkpoint(batch->flusher->cache);
    }
    attempt->published = true;
    return 0;
}

static enum outcome outcome_of(struct batched *step, int rc)
{
    struct flush_op *op = step->op;

    if (!rc || (rc == -EEXIST && op->intent.kind == STEP_MKDIR))
        return rc ? OUTCOME_MERGED : OUTCOME_DONE;
    if (rc == -ENOENT && !op->intent.from.dir)
        return OUTCOME_NO_PARENT;
    step->alone |= rc != -EAGAIN && rc != -ECANCELED;
    op->error = -ECANCELED;
    return OUTCOME_UNDONE;
}

/* Somebody may be allowed to write in a directory, but not beside the packs. */
static enum outcome failure_of(struct batched *step, int rc, bool published)
{
    if (rc == -ENOENT || rc == -EACCES || rc == -EPERM)
        return outcome_of(step, rc);
    step->op->error = rc;
    return published && !origin_lasting(rc) ? OUTCOME_UNCERTAIN : OUTCOME_FAILED;
}

static void make(struct origin *origin, struct batch *batch)
{
    auto_free struct origin_change *changes = must(calloc(batch->count, sizeof *changes));
    struct attempt attempt = {batch, changes};
    int rc = 0;

    for (size_t i = 0; i < batch->count; i++) {
        struct flush_op *op = batch->steps[i].op;
        snapshot_open(op->snapshot, &batch->steps[0].op->transfer);
        changes[i] = change_of(&batch->steps[i]);
        rc = rc ?: op->intent.kind == STEP_MKDIR ? old_name_check(op) : 0;
    }
    if (!rc)
        rc = origin->ops->batch(origin,
                                &(struct origin_batch){changes, batch->count, record, &attempt});
    for (size_t i = 0; i < batch->count; i++) {
        struct batched *step = &batch->steps[i];
        step->op->st = changes[i].st;
        step->op->outcome = rc && changes[i].result != -EXDEV
                                ? failure_of(step, rc, attempt.published)
                                : outcome_of(step, changes[i].result);
        snapshot_close(step->op->snapshot);
    }
}

static bool has_happened(const struct flush_op *op, bool found)
{
    const struct version *expected = &op->intent.expected, *now = &op->st.version;
    const bool same = found && step_same_type(op, &op->st) && version_same_id(expected, now);

    /* What is in a directory may have been made, though that was there already. */
    if (op->intent.kind == STEP_MKDIR || !expected->mode)
        return op->intent.kind == STEP_MKDIR && found && step_same_type(op, &op->st);
    if (op->intent.kind == STEP_REMOVE)
        return !found || !step_same_type(op, &op->st) || !version_same_id(&op->intent.seen, now);
    /* Attributes are set again, unless a new mtime would make that look like a conflict. */
    if (op->intent.kind == STEP_SETATTR)
        return same && !S_ISDIR(now->mode) && op->intent.seen.mtime != now->mtime &&
               expected->mtime == now->mtime;
    return same;
}

static int probe(struct origin *origin, struct flush_op *op)
{
    const enum step_kind kind = op->intent.kind;
    struct origin_stat source;

    op->outcome = OUTCOME_UNDONE;
    op->error = -ECANCELED;
    int rc = step_finish(origin, op)
                 ?: origin->ops->stat(origin, op->claim.to ?: op->claim.from, &op->st);
    if ((rc && rc != -ENOENT) || !has_happened(op, !rc))
        return rc == -ENOENT ? 0 : rc;
    /* A directory has no id to be known by. */
    if (kind == STEP_MOVE && S_ISDIR(op->intent.type) &&
        (rc = origin->ops->stat(origin, op->claim.from, &source)) != -ENOENT)
        return rc;
    op->outcome = kind == STEP_MKDIR ? OUTCOME_MERGED : OUTCOME_DONE;
    op->redo = kind == STEP_PUT;
    return 0;
}

/* One look at the packs serves all. */
static void probe_all(struct origin *origin, struct batch *batch)
{
    struct origin_freshness freshness = {clock_now(), FOREVER, .flushing = true};
    int rc = 0;

    origin_freshness = &freshness;
    for (size_t i = 0; !rc && i < batch->count; i++)
        rc = probe(origin, batch->steps[i].op);
    origin_freshness = NULL;
    for (size_t i = 0; rc && i < batch->count; i++) {
        batch->steps[i].op->outcome = OUTCOME_UNCERTAIN;
        batch->steps[i].op->error = rc;
    }
}

void pack_complete(struct batch *batch)
{
    struct flusher *flusher = batch->flusher;

    const uint64_t seq = batch->steps[0].op->seq;
    const int64_t began = batch->steps[0].op->transfer.began;

    LIST_REMOVE(batch, all);
    for (size_t i = 0; i < batch->count; i++)
        if (batch->steps[i].op->outcome != OUTCOME_UNCERTAIN)
            claim_drop(flusher->fetcher, &batch->steps[i].op->claim);
    for (const struct batched *step = batch->steps; step < batch->steps + batch->count; step++) {
        step->op->batch = NULL;
        step->op->seq = seq;
        step->op->transfer.began = began;
        dirty_set_alone(dirty_find(flusher, step->op->ino), step->alone);
        flush_complete(step->op);
        cache_checkpoint(flusher->cache);
    }
    free(batch->steps);
    free(batch);
}

void pack_work(struct batch *batch)
{
    (batch->again ? probe_all : make)(batch->flusher->core->config.origin, batch);
    for (size_t i = 0; i < batch->count; i++)
        op_keep_detail(batch->steps[i].op);
}
