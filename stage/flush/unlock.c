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
static void find_changed(const struct dirty_list *list, uid_t user, uint64_t mark,
                         struct map *found)
{
    for (const struct dirty_entry *dirty = TAILQ_LAST(list, dirty_list);
         dirty && (dirty->touched > mark || dirty->kind == RULE_LOG);
         dirty = TAILQ_PREV(dirty, dirty_list, of_rule))
        if (dirty_uid(dirty) == user && !dirty->times_only &&
            (dirty->seq > mark || dirty->closed_seq > mark || dirty->kind == RULE_LOG))
            map_put(found, dirty->ino)->number = 1;
}

/* NULL if it would cover nothing. */
static struct barrier *cover(struct flusher *flusher, const struct call *call, uint64_t mark)
{
    struct map changed = {0};

    for (int kind = 0; kind < RULE_KINDS; kind++)
        if (kind != RULE_HOLD && kind != RULE_LOCAL)
            find_changed(&flusher->by_rule[kind], call->user ? call->user->uid : 0, mark, &changed);
    struct barrier *barrier = changed.count ? barrier_new(flusher, URGENT_TASK) : NULL;
    map_each (slot, &changed)
        barrier_add(barrier, slot->key);
    map_clear(&changed);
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
