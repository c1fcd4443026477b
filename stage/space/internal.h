/* What the files of space/ share. */
#pragma once

#include "stage/space/space.h"
#include "util/cleanup.h"
#include "util/units.h"

#define ENTRY_SIZE 400 /* about what one takes in the namespace */

#define MOST_STREAMS 1024

struct stream {
    uint64_t ino;
    const void *handle; /* of its latest read */
    uint64_t next, run; /* where it goes on, and how far it has come */
    struct range kept;
    int64_t used;
};

struct space {
    struct core *core;
    struct cache *cache;
    struct inodes *inodes;
    struct space_events events;

    uint64_t limit;
    uint64_t since_probe; /* bytes taken since `limit` was worked out */
    bool pressure;
    struct call_list space_waiters;

    struct map held;     /* uid -> unflushed bytes: as counted, and those claimed since */
    uint64_t held_total; /* space_unflushed() at that count, and all claims since */
    int64_t held_at, share_short_until;

    struct timer sweep_timer;
    uint64_t sweep_at, sweep_above, sweep_asked;
    unsigned sweep_rounds;
    int64_t names_short_until; /* the namespace has been full, and has room for `names_fitting` */
    uint64_t names_fitting;
    struct call_list sweep_waiters;

    size_t stream_count;
    struct stream *streams; /* the most recent first */
};

static inline uint64_t space_occupied(const struct space *space)
{
    struct inode_usage usage = inodes_usage(space->inodes);

    return cache_totals(space->cache)->stored + usage.unmeasured + usage.incoming;
}

/* space.c: waives the flush delay. */
void space_press(struct space *space);

/* evict.c: each evicts until no more than `target` bytes are used. */
void evict_closed(struct space *space, uint64_t target);
void evict_open(struct space *space, uint64_t target);
/* What the origin has of the files that are open for writing. */
void evict_written(struct space *space);

/* share.c: whether so many more bytes would take a user past their share; and that they took them.
 * Unless `exact`, the first may go by a recent count. */
bool share_exceeded(struct space *space, uid_t user, uint64_t bytes, bool exact);
void share_taken(struct space *space, uid_t user, uint64_t bytes);
/* Up to how many unflushed bytes in all nobody can be past their share. */
uint64_t share_free_below(const struct space *space);

/* streams.c: the parts of a file that streams are about to read, up to MOST_STREAMS. Those of all
 * files together stay within half of the limit. */
size_t streams_kept(const struct space *space, uint64_t ino, struct range *kept);

/* sweep.c: evicts some clean entries if there are too many. */
int64_t sweep(struct timer *timer, int64_t now);
