/* The barrier before a lock at the origin is released. */
#include "stage/flush/internal.h"

uint64_t flush_mark(struct flusher *flusher)
{
    return ++flusher->seq;
}

bool flush_is_idle(const struct flusher *flusher)
{
    return !flusher->dirty.count;
}

/* A write to a file that is dirty already leaves no mark, so a log counts whenever it is. */
static bool changed_since(const struct dirty_entry *dirty, uint64_t mark)
{
    if (dirty->kind == RULE_HOLD || dirty->kind == RULE_LOCAL || dirty->times_only)
        return false;
    return dirty->seq > mark || dirty->closed_seq > mark || dirty->kind == RULE_LOG;
}

/* NULL if it would cover nothing. */
static struct barrier *cover(struct flusher *flusher, const struct call *call, uint64_t mark)
{
    struct barrier *barrier = NULL;

    map_each (slot, &flusher->dirty) {
        const struct dirty_entry *dirty = slot->pointer;
        if (dirty_uid(dirty) != (call->user ? call->user->uid : 0) || !changed_since(dirty, mark))
            continue;
        barrier = barrier ?: barrier_new(flusher, URGENT_TASK);
        barrier_add(barrier, slot->key);
    }
    return barrier;
}

int flush_call_since(struct flusher *flusher, struct call *call, uint64_t mark)
{
    struct barrier *barrier = cover(flusher, call, mark);

    return barrier ? barrier_start_for(barrier, call, false) : 0;
}

int flush_first_since(struct flusher *flusher, struct call *call, uint64_t mark)
{
    if (call->first && barrier_start_first(call->first, call))
        return PARKED;
    struct barrier *barrier =
        TAKE_AS(call->unlock_flushed, true) ? NULL : cover(flusher, call, mark);
    if (!barrier)
        return 0;
    return barrier_start_first(barrier, call) ?: call_restart(flusher->core, call);
}
