/* An op's time on its thread. */
#include "stage/flush/burst.h"
#include "stage/flush/pack.h"
#include "stage/flush/refusal.h"
#include "stage/flush/tree.h"

static const char *const operations[] = {
    [STEP_MKDIR] = "mkdir",   [STEP_PUT] = "write",       [STEP_APPEND] = "append",
    [STEP_PATCH] = "spill",   [STEP_MOVE] = "rename",     [STEP_LINK] = "link",
    [STEP_REMOVE] = "remove", [STEP_SETATTR] = "setattr", [STEP_OPEN_UP] = "setattr",
    [STEP_FETCH] = "fetch",
};

/* Returns the digest of what was written, if its version cannot be trusted alone. */
static uint64_t work(struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    struct origin *origin = flusher->core->config.origin;

    if (op->intent.kind == STEP_FETCH) {
        op->error = fetch_whole(flusher->fetcher, op->ino);
        op->outcome = op->error ? OUTCOME_FAILED : OUTCOME_DONE;
        return 0;
    }
    bool publishes = op->member && op->member->tree->state == TREE_CLOSED;
    int rc = op->intent.kind == STEP_MKDIR && !publishes ? old_name_check(op)
                                                         : op_remove_pieces(origin, op);
    if (rc) {
        op->error = rc;
        op->outcome = op->again ? OUTCOME_UNCERTAIN : OUTCOME_FAILED;
        return 0;
    }
    if (!burst_enter(origin, op))
        return 0;
    snapshot_open(op->snapshot, &op->transfer);
    perform(origin, op);
    burst_leave(origin, op);
    bool unsettled = op->outcome == OUTCOME_DONE && !op->redo && op->snapshot &&
                     op->intent.kind != STEP_APPEND &&
                     version_unsettled(flusher->core, &op->st.version, clock_wall(), true);
    uint64_t digest = op->outcome == OUTCOME_DONE ? intent_digest(&op->intent) : 0;
    if (!digest && unsettled)
        digest = snapshot_digest(op->snapshot);
    snapshot_close(op->snapshot);
    return digest;
}

static void run(struct job *job)
{
    struct flush_op *op = CONTAINER(job, struct flush_op, transfer.job);
    struct flusher *flusher = op->flusher;
    int64_t span = trace_begin();

    transfer_enter(&op->transfer);
    if (op->batch)
        pack_work(op->batch);
    else
        op->digest_written = work(op);
    op_keep_detail(op);
    trace_span("flush", op->transfer.operation, span, trace_cause, op->transfer.path);
    LOCKED(flusher->core);
    transfer_end(flusher->core, &op->transfer);
    TAILQ_REMOVE(&flusher->running, op, running);
    trace_count("flushing", --flusher->running_count);
    flusher->schedule_follows = true;
    if (op->batch)
        pack_complete(op->batch);
    else if (op->member)
        tree_op_ended(op);
    else if (!burst_keeps(op))
        flush_complete(op);
    schedule(flusher);
}

void op_launch(struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    struct dirty_entry *dirty = dirty_find(flusher, op->ino);
    const char *path = op->claim.to ? op->claim.to : op->claim.from ? op->claim.from : "";

    dirty_op_began(flusher, dirty, op);
    refusal_op_began(op);
    op->seq = ++flusher->seq;
    op->transfer.job.run = run;
    transfer_begin(flusher->core, &op->transfer, op->batch ? "pack" : operations[op->intent.kind],
                   path, dirty->cause, op->user);
    if (!op->member && !op->batch)
        burst_join(op);
    if (!op_is_member(op))
        claim_take(flusher->fetcher, &op->claim);
    TAILQ_INSERT_TAIL(&flusher->running, op, running);
    trace_count("flushing", ++flusher->running_count);
    core_after_commit(flusher->core, LANE_FLUSH, &op->transfer.job);
}
