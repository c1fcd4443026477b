/* Getting bytes out of a full cache that would not leave by themselves. */
#include "stage/flush/internal.h"

#define WRITER_PATIENCE (30 * SECOND) /* for errors that may pass */
#define RETRY_AFTER (2 * SECOND)      /* a writer has a refused flush tried again */

static bool may_spill(struct flusher *flusher, uint64_t ino)
{
    struct open_info open = open_info(flusher->inodes, ino);

    return !open.passthrough && plan_spill(&flusher->planner, ino, open.last_dir).kind;
}

static void spill(struct flusher *flusher, struct dirty_entry *dirty)
{
    dirty_set_spill(dirty, true);
    dirty_queue(flusher, dirty);
}

static bool spill_if_unlinked(void *context, uint64_t ino)
{
    struct flusher *flusher = context;
    struct entry entry;

    if (!dirty_find(flusher, ino) && entry_get(flusher->cache, ino, &entry) && entry.stored &&
        may_spill(flusher, ino))
        spill(flusher, dirty_ensure(flusher, &entry));
    return true;
}

/* Starts on what has not been tried, and returns whether anything may still leave. */
static bool seek_relief(struct flusher *flusher, uid_t user, uint64_t least)
{
    int64_t now = clock_now();
    uint64_t spilling = 0;
    struct entry entry;
    bool hope = false;

    map_each (slot, &flusher->dirty) {
        struct dirty_entry *dirty = slot->pointer;
        const struct failure *failure = dirty->failure;
        if (!dirty_belongs_to(dirty, user) || !entry_get(flusher->cache, dirty->ino, &entry) ||
            entry.stored < least)
            continue;
        if (dirty->state == DIRTY_RETRY && now - failure->last > RETRY_AFTER) {
            dirty_queue_now(flusher, dirty);
            hope = true;
        } else if (dirty->state == DIRTY_RETRY) {
            hope |= !origin_lasting(failure->error) && now - failure->first < WRITER_PATIENCE;
        } else if (spilling < space_limit(flusher->space) / 2 && may_spill(flusher, dirty->ino)) {
            spilling += entry.stored;
            spill(flusher, dirty);
            hope = true;
        }
    }
    return hope;
}

void flush_pressure(struct flusher *flusher)
{
    if (flusher->queue.count)
        timer_arm(flusher->core, &flusher->timer, 0);
}

/* One user does not wait for the others' flushes, which may never end. */
static bool under_way(struct flusher *flusher, uid_t user)
{
    struct entry entry;

    if (user == ALL_USERS)
        return flusher->running_count || flusher->queue.count;
    map_each (slot, &flusher->dirty) {
        const struct dirty_entry *dirty = slot->pointer;
        if (dirty_uid(dirty) == user &&
            (dirty->state == DIRTY_RUNNING || dirty->state == DIRTY_QUEUED) &&
            entry_get(flusher->cache, dirty->ino, &entry) && entry.stored)
            return true;
    }
    return false;
}

bool flush_relieve(struct flusher *flusher, uid_t user)
{
    if (under_way(flusher, user) || seek_relief(flusher, user, space_limit(flusher->space) / 64))
        return true;
    open_files_each(flusher->inodes, spill_if_unlinked, flusher);
    return under_way(flusher, user) || seek_relief(flusher, user, 1);
}
