/* The users of root's shared mount. Each may hold unflushed a little less than is left for the
 * others: so one whose files cannot leave takes under half of the cache, and the next under half of
 * the rest. It cannot wait for the origin's refusal, which may come when the cache is full.
 */
#include <sys/param.h>

#include "stage/space/internal.h"

#define COUNT_LASTS (100 * MILLISECOND)

static bool count_is_recent(const struct space *space, uint64_t total)
{
    uint64_t drift = MAX(total, space->held_total) - MIN(total, space->held_total);

    return drift <= space->limit / 64 && clock_now() - space->held_at < COUNT_LASTS;
}

/* The margin lets the pressure end while one user's share is stuck. */
uint64_t share_free_below(const struct space *space)
{
    return (space->limit - space->limit / 16) / 2;
}

bool share_exceeded(struct space *space, uid_t user, uint64_t bytes, bool exact)
{
    const uint64_t room = 2 * share_free_below(space);
    uint64_t total = space_unflushed(space);

    if (2 * (total + bytes) <= room)
        return false;
    if (exact || !count_is_recent(space, total)) {
        map_clear(&space->held);
        space->events.count_held(space->events.context, &space->held);
        space->held_total = total = space_unflushed(space);
        space->held_at = clock_now();
    }
    uint64_t held = map_get(&space->held, user).number;
    return held && held + total + 2 * bytes > room;
}

void share_taken(struct space *space, uid_t user, uint64_t bytes)
{
    if (bytes)
        map_put(&space->held, user)->number += bytes;
    space->held_total += bytes;
}
