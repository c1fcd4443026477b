/* What each user of a shared mount holds in the cache, and whether it can leave. */
#include "stage/flush/internal.h"

#define RETRY_AFTER (2 * SECOND) /* a writer has refused flushes tried again */

struct census {
    struct flusher *flusher;
    struct map *held;
};

static void count(const struct census *census, const struct origin_user *user, uint64_t ino)
{
    struct entry entry;

    if (user && entry_get(census->flusher->cache, ino, &entry) && entry.stored &&
        entry.flags & (ENTRY_DIRTY | ENTRY_INTENT))
        map_put(census->held, user->uid)->number += entry.stored;
}

/* A file that is open and has no name needs no flush. */
static bool count_open(void *context, uint64_t ino)
{
    const struct census *census = context;

    if (!dirty_find(census->flusher, ino))
        count(census, user_stored(census->flusher, ino), ino);
    return true;
}

void flush_count_held(struct flusher *flusher, struct map *held)
{
    struct census census = {flusher, held};

    open_files_measure(flusher->inodes);
    map_each (slot, &flusher->dirty)
        count(&census, ((const struct dirty_entry *)slot->pointer)->user, slot->key);
    open_files_each(flusher->inodes, count_open, &census);
}

static bool is_refused(const struct dirty_entry *dirty, uid_t user)
{
    return dirty_uid(dirty) == user && dirty->failure && origin_lasting(dirty->failure->error);
}

int flush_refusal(struct flusher *flusher, uid_t user, uint64_t held)
{
    const struct failure *latest = NULL;
    uint64_t refused = 0;
    struct entry entry;

    map_each (slot, &flusher->dirty) {
        const struct dirty_entry *dirty = slot->pointer;
        if (!is_refused(dirty, user) || !entry_get(flusher->cache, dirty->ino, &entry))
            continue;
        refused += entry.stored;
        if (!latest || dirty->failure->last > latest->last)
            latest = dirty->failure;
    }
    if (!latest || refused < held / 2)
        return 0;
    if (clock_now() - latest->last <= RETRY_AFTER)
        return latest->error;
    map_each (slot, &flusher->dirty) {
        struct dirty_entry *dirty = slot->pointer;
        if (is_refused(dirty, user) && dirty->state == DIRTY_RETRY)
            dirty_queue_now(flusher, dirty);
    }
    return 0;
}
