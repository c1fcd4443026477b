/* Space: keeps the cache within its limit. In this order: clean bodies are evicted, changes are
 * flushed early, open and held files spill, and only then a writer gets ENOSPC. Fetches never wait.
 * It also evicts clean entries when there are too many, or the namespace has no room for more.
 *
 * The stage owns `struct space`, and the lock guards it.
 */
#pragma once

#include "stage/inode/inode.h"
#include "util/map.h"

struct space;

/* What the flusher is told, and asked. All run under the lock. */
struct space_events {
    /* From now on space_pressure() holds. */
    void (*pressure)(void *context);
    /* Start on what has not been tried. Returns whether anything of the user's, or of ALL_USERS,
     * may still leave the cache. */
    bool (*relieve)(void *context, uid_t user);
    bool (*unflushed)(void *context, uint64_t ino);
    /* Adds each user's unflushed bytes to a map from uids. */
    void (*count_held)(void *context, struct map *held);
    /* The error with which the origin has just refused most of the user's `held` bytes, or 0. */
    int (*refusal)(void *context, uid_t user, uint64_t held);
    void *context;
};

struct space *space_new(struct core *core, struct inodes *inodes,
                        const struct space_events *events);

/* The cache's size, or less on a node that is short of space. */
uint64_t space_limit(const struct space *space);
uint64_t space_used(const struct space *space);
uint64_t space_unflushed(const struct space *space);
/* Whether changes should be flushed without their delay. */
bool space_pressure(const struct space *space);
/* How far ahead of a lone reader bytes may be fetched. */
uint64_t space_read_ahead(const struct space *space);
/* Notes a read of a file with gaps, and returns how far to fetch ahead of it. */
uint64_t space_stream_read(struct space *space, const void *handle, uint64_t ino,
                           struct range range, int64_t now);
void space_streams_end(struct space *space, const void *handle);
/* Whether there is room for a writer that cannot be made to wait. */
bool space_ample(struct space *space);
/* The cache's own figures. */
void space_describe(struct space *space, struct statvfs *st);

/* Takes room for bytes that a writer adds. Returns 0, PARKED or -ENOSPC; or for a user who has
 * their share of a shared mount, the error that keeps their files from leaving. */
int space_claim(struct space *space, struct call *call, uint64_t bytes);
/* Makes what room it can for bytes that have come, or are being fetched. */
void space_make_room(struct space *space);
/* Works out the limit afresh, after the bodies' filesystem has refused a write. */
void space_probe(struct space *space);
/* A flush has ended, well or not. */
void space_review(struct space *space);
/* Room may have been freed in another way. */
void space_freed(struct space *space);
/* Drops the clean bodies at and below `path`, but for pinned and open ones. */
struct stage_amount space_evict_path(struct space *space, const char *path);
/* Evicts so many bytes, if it has them, for others on the bodies' filesystem. */
void space_shrink(struct space *space, uint64_t bytes);

/* Before a call adds a name. While the namespace is nearly full it is slowed down, so that flushes
 * and evictions keep up; a full one waits for running flushes. Returns 0, PARKED or -ENOSPC. */
int space_claim_name(struct space *space, struct call *call);
/* An answer of the origin's did not fit. Returns whether the call is parked for another try. */
bool space_await_sweep(struct space *space, struct call *call);
void space_entry_added(struct space *space);
/* The entries of a directory were spared while its `names` were being read. */
void space_directory_closed(struct space *space, uint64_t names);
