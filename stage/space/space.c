/* The limit, and the writers that wait for room under it. */
#include <sys/param.h>

#include "stage/space/internal.h"

#define RESERVE (2 * MIB) /* of the bodies' filesystem, for the namespace to grow */
#define PROBE_EVERY (4 * MIB)
#define SHARE_SHORT (3 * SECOND) /* longer than a writer is parked */

struct space *space_new(struct core *core, struct inodes *inodes, const struct space_events *events)
{
    struct space *space = NEW(struct space);

    *space = (struct space){core, core->cache, inodes, *events};
    space->streams = must(reallocarray(NULL, MOST_STREAMS, sizeof *space->streams));
    timer_init(core, &space->sweep_timer, sweep);
    space_probe(space);
    return space;
}

uint64_t space_limit(const struct space *space)
{
    return space->limit;
}

uint64_t space_used(const struct space *space)
{
    return space_occupied(space);
}

uint64_t space_unflushed(const struct space *space)
{
    return cache_totals(space->cache)->dirty + inodes_usage(space->inodes).unmeasured;
}

bool space_pressure(const struct space *space)
{
    return space->pressure;
}

void space_probe(struct space *space)
{
    struct statvfs st;

    permit_growth(space->inodes, 0, false);
    space->since_probe = 0;
    space->limit = space->core->config.cache_size;
    if (body_space(space->cache, &st) < 0 || !st.f_blocks)
        return;
    uint64_t reach =
        space_used(space) - inodes_usage(space->inodes).incoming + st.f_bavail * st.f_frsize;
    uint64_t reserve = MIN(RESERVE + space->limit / 64, reach / 4);
    space->limit = MIN(space->limit, reach - reserve);
}

bool space_ample(struct space *space)
{
    space_probe(space);
    return !space->pressure && space->limit == space->core->config.cache_size;
}

static uint64_t pressure_level(const struct space *space)
{
    return space->limit / 4 * 3;
}

void space_press(struct space *space)
{
    space->pressure = true;
    space->events.pressure(space->events.context);
}

/* Writes may do without space_claim() for as long as it would have nothing to do. They get a little
 * at a time, since `bytes` are not all that may come meanwhile. */
static void permit_more(struct space *space, uint64_t bytes)
{
    const struct core *core = space->core;
    uint64_t used = space_used(space) + bytes, unflushed = space_unflushed(space) + bytes;
    uint64_t level = core->config.shared ? share_free_below(space)
                     : space->pressure   ? space->limit
                                         : pressure_level(space);
    uint64_t room = MIN(space->limit - MIN(used, space->limit), level - MIN(unflushed, level));

    space->since_probe +=
        permit_growth(space->inodes, MIN(room, MIN(PROBE_EVERY, space->limit / 64)),
                      core->config.data_in_memory && used + bytes <= space->limit / 2);
}

static void make_room(struct space *space, uint64_t bytes)
{
    uint64_t incoming = inodes_usage(space->inodes).incoming;

    space->since_probe += bytes ? bytes : MIN(incoming, PROBE_EVERY / 4);
    if (space->since_probe >= MIN(PROBE_EVERY, space->limit / 16))
        space_probe(space);
    if (space_used(space) + bytes > space->limit) {
        uint64_t slack = bytes + MIN(space->limit / 32, 16 * MIB);
        open_files_measure(space->inodes);
        evict_closed(space, space->limit - MIN(slack, space->limit));
        evict_open(space, space->limit - MIN(bytes, space->limit));
    }
    if (!space->pressure && space_unflushed(space) + bytes > pressure_level(space))
        space_press(space);
    permit_more(space, bytes);
}

void space_make_room(struct space *space)
{
    make_room(space, 0);
}

static int claim_share(struct space *space, struct call *call, uint64_t bytes)
{
    const uid_t user = call->user->uid;

    /* What was spilled for a writer that waited would count again from its next write. */
    if (clock_now() < space->share_short_until)
        evict_written(space);
    if (!share_exceeded(space, user, bytes, false))
        return 0;
    open_files_measure(space->inodes);
    int rc = space->events.refusal(space->events.context, user, map_get(&space->held, user).number);
    if (!rc) {
        space->share_short_until = clock_now() + SHARE_SHORT;
        space_press(space);
        if (space->events.relieve(space->events.context, user))
            return call_park(space->core, call, &space->space_waiters, clock_now() + SECOND);
    }
    return share_exceeded(space, user, bytes, true) ? rc ?: -ENOSPC : 0;
}

static int claim_room(struct space *space, struct call *call, uint64_t bytes)
{
    make_room(space, bytes);
    if (space_used(space) + bytes > space->limit)
        space_probe(space);
    /* However much is pinned or open, writers have a little room, or each write would spill. Where
     * the filesystem is short, that is one write. */
    uint64_t least = space->limit == space->core->config.cache_size ? space->limit / 16 : 0;
    if (space_used(space) + bytes <= space->limit || space_unflushed(space) <= least)
        return 0;
    space_press(space);
    if (inodes_usage(space->inodes).incoming ||
        space->events.relieve(space->events.context, ALL_USERS))
        return call_park(space->core, call, &space->space_waiters, clock_now() + SECOND);
    return -ENOSPC;
}

int space_claim(struct space *space, struct call *call, uint64_t bytes)
{
    int rc = call->user ? claim_share(space, call, bytes) : 0;

    rc = rc ?: claim_room(space, call, bytes);
    if (!rc && call->user)
        share_taken(space, call->user->uid, bytes);
    return rc;
}

void space_review(struct space *space)
{
    if (LIST_EMPTY(&space->space_waiters) && space_unflushed(space) < space->limit / 2 &&
        clock_now() >= space->names_short_until)
        space->pressure = false;
    space_freed(space);
}

void space_freed(struct space *space)
{
    calls_wake(space->core, &space->space_waiters, 0);
}

void space_describe(struct space *space, struct statvfs *st)
{
    const uint64_t block = 4 * KIB, dirty = space_unflushed(space);
    struct statvfs bodies = {0};

    space_probe(space);
    body_space(space->cache, &bodies);
    uint64_t available = (space->limit - MIN(dirty, space->limit)) / block;
    uint64_t files = bodies.f_bavail * bodies.f_frsize / ENTRY_SIZE;
    *st = (struct statvfs){.f_bsize = block,
                           .f_frsize = block,
                           .f_blocks = space->core->config.cache_size / block,
                           .f_bfree = available,
                           .f_bavail = available,
                           .f_files = cache_totals(space->cache)->entries + files,
                           .f_ffree = files,
                           .f_favail = files,
                           .f_namemax = NAME_MAX};
}
