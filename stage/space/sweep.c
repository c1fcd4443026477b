/* Evicting clean entries, so that the namespace stays in proportion to the cache. */
#include <sys/param.h>

#include "stage/space/internal.h"

#define LEAST_ENTRIES 4096
#define MOST_ENTRIES 262144
#define SWEEP_BATCH 2048
#define SWEEP_PAUSE (10 * MILLISECOND)
#define NAME_PAUSE (20 * MILLISECOND)
#define ANSWER_PAUSE (2 * SECOND)
#define SHORTAGE_LASTS (10 * SECOND)

/* Metadata may take a quarter as much as the bodies. */
static uint64_t most_entries(const struct space *space)
{
    uint64_t most =
        MIN(MAX(space->core->config.cache_size / 4 / ENTRY_SIZE, LEAST_ENTRIES), MOST_ENTRIES);

    return space->names_short_until ? MIN(most, space->names_fitting) : most;
}

static bool nearly_full(struct space *space)
{
    return cache_full_for(space->cache, USE_LISTING);
}

void space_entry_added(struct space *space)
{
    uint64_t most = most_entries(space);

    if (cache_totals(space->cache)->entries > MAX(most, space->sweep_above) || nearly_full(space))
        timer_arm(space->core, &space->sweep_timer, clock_now() + SWEEP_PAUSE);
}

/* The wait must end by itself: the kernel lets go of no name in a directory that a call is in. */
static bool pause_once(struct space *space, struct call *call, int64_t span)
{
    if (call->paused)
        return false;
    call->paused = call->resume;
    space_entry_added(space);
    return call_park(space->core, call, &space->sweep_waiters, clock_now() + span);
}

int space_claim_name(struct space *space, struct call *call)
{
    if (!nearly_full(space))
        return 0;
    if (!cache_full(space->cache))
        return pause_once(space, call, NAME_PAUSE) ? PARKED : 0;
    space_entry_added(space);
    /* The records of running flushes take room too, and give it back. */
    int64_t now = clock_now();
    if (now < call->began + SHORTAGE_LASTS &&
        space->events.relieve(space->events.context, ALL_USERS))
        return call_park(space->core, call, &space->sweep_waiters, now + NAME_PAUSE);
    return -ENOSPC;
}

bool space_await_sweep(struct space *space, struct call *call)
{
    return pause_once(space, call, ANSWER_PAUSE);
}

void space_directory_closed(struct space *space, uint64_t names)
{
    if (names > space->sweep_above / 16)
        space->sweep_above = 0;
    space_entry_added(space);
}

static void evict_entry(struct space *space, struct entry *entry, int64_t now)
{
    struct link link = {0};

    if (entry->ino == ROOT || entry->names != 1 || packed_into(entry) ||
        open_file_find(space->inodes, entry->ino) ||
        space->events.unflushed(space->events.context, entry->ino) ||
        !link_next(space->cache, entry->ino, &link) || !link.there ||
        open_file_find(space->inodes, link.place.dir) || entry->used > now - SECOND ||
        entry->checked > now - SECOND ||
        (entry->flags & ENTRY_BODY && entry_rule(space->core, entry).pin))
        return;
    /* The entry goes on a later round, once the kernel has forgotten it. A directory may be
     * somebody's current one, so the kernel is left to decide. */
    if (kernel_knows(space->inodes, entry->ino)) {
        if (!S_ISDIR(entry->mode))
            kernel_drop_name(space->inodes, &link.place);
        return;
    }
    if (S_ISDIR(entry->mode) && (entry_has_children(space->cache, entry->ino, HERE) ||
                                 entry_has_children(space->cache, entry->ino, THERE)))
        return;
    entry_unname(space->cache, entry, &link.place);
    slot_set(space->cache, &link.place, THERE, 0);
    entry_delete(space->cache, entry->ino);
    learn_unknown(space->inodes, &link.place);
    cache_checkpoint(space->cache);
}

/* The namespace may grow again once clean bodies have gone. If not, entries must: clean ones at
 * once, and the others when they are flushed. */
static void review_shortage(struct space *space, int64_t now)
{
    if (now >= space->names_short_until)
        space->names_short_until = 0;
    if (!nearly_full(space))
        return;
    space->names_short_until = now + SHORTAGE_LASTS;
    space->names_fitting = cache_totals(space->cache)->entries / 2;
    space->sweep_above = 0;
    space_probe(space);
    space_make_room(space);
    space_press(space);
}

/* Goes through the entries oldest first, twice: the second round takes what the kernel has let go
 * in the first. What is left then cannot go, so the next sweep waits for an eighth more. */
static bool sweep_some(struct space *space, int64_t now)
{
    const struct cache_totals *totals = cache_totals(space->cache);
    struct entry entry;

    if (!space->sweep_rounds)
        review_shortage(space, now);
    uint64_t most = most_entries(space), target = most - most / 8;
    if (!space->sweep_rounds && totals->entries <= MAX(most, space->sweep_above))
        return false;
    if (!space->sweep_rounds)
        space->sweep_rounds = 2;
    if (kernel_notices(space->inodes))
        return true;
    for (unsigned i = 0; i < SWEEP_BATCH; i++) {
        if (totals->entries <= target + (space->sweep_rounds == 2 ? space->sweep_asked : 0) ||
            !entry_next(space->cache, space->sweep_at, &entry)) {
            space->sweep_at = space->sweep_asked = 0;
            space->sweep_above = totals->entries + totals->entries / 8;
            return --space->sweep_rounds;
        }
        space->sweep_at = entry.ino;
        unsigned notices = kernel_notices(space->inodes);
        evict_entry(space, &entry, now);
        space->sweep_asked += kernel_notices(space->inodes) - notices;
    }
    return true;
}

int64_t sweep(struct timer *timer, int64_t now)
{
    struct space *space = CONTAINER(timer, struct space, sweep_timer);

    if (sweep_some(space, now))
        return now + SWEEP_PAUSE;
    calls_wake(space->core, &space->sweep_waiters, 0);
    return FOREVER;
}
