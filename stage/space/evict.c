/* Evicting bytes that the origin has. */
#include <sys/param.h>

#include "stage/space/internal.h"
#include "util/text.h"

#define MOST_READ_AHEAD (32 * MIB)
#define BEHIND MIB /* of an open file stays, behind its reader */

uint64_t space_read_ahead(const struct space *space)
{
    return MIN(MOST_READ_AHEAD, space->limit / 8);
}

/* Whether the bytes can be had again, and may go. */
static bool evictable(struct space *space, const struct entry *entry)
{
    struct source source = source_of(space->core, entry);
    auto_free char *path = source.path;

    return path && !(entry->flags & (ENTRY_DIRTY | ENTRY_INTENT | ENTRY_DIVERGED)) &&
           (entry->mode & entry->seen.mode & S_IRUSR || !space->core->owner || source.member) &&
           !entry_rule(space->core, entry).pin;
}

static void evict_body(struct space *space, struct entry *entry)
{
    body_drop(space->cache, entry);
    entry_put(space->cache, entry);
    cache_checkpoint(space->cache);
}

void evict_closed(struct space *space, uint64_t target)
{
    for (struct entry at = {0};
         space_occupied(space) > target && entry_next_clean(space->cache, &at);) {
        struct entry entry = at;
        if (open_file_find(space->inodes, entry.ino))
            continue;
        if (evictable(space, &entry)) {
            evict_body(space, &entry);
        } else if (!packed_archive(space->cache, entry.ino)) {
            entry_body_pinned(&entry);
            entry_put(space->cache, &entry);
            cache_checkpoint(space->cache);
        }
    }
    cache_commit(space->cache);
}

/* How much of an open log may go, though it has lines that are not flushed. */
static uint64_t sent_lines(struct space *space, const struct entry *entry)
{
    const uint32_t state = ENTRY_APPENDED | ENTRY_REWRITTEN | ENTRY_INTENT;
    /* What goes of a diverged one cannot be read again through this handle. */
    bool worth = !(entry->flags & ENTRY_DIVERGED) || entry->stored > space->limit / 16;

    return (entry->flags & state) == ENTRY_APPENDED && worth && entry->names &&
                   entry_is_there(space->cache, entry->ino)
               ? entry->sent
               : 0;
}

struct eviction {
    struct space *space;
    uint64_t target;
};

/* An open file keeps only what its reader is near. */
static bool evict_far_parts(void *context, uint64_t ino)
{
    const struct eviction *eviction = context;
    struct space *space = eviction->space;
    struct open_info open = open_info(space->inodes, ino);
    struct open_file *file = open_file_find(space->inodes, ino);
    struct entry entry;

    if (space_occupied(space) <= eviction->target)
        return false;
    if (!open.opens || open.kept || open.passthrough || !entry_load(space->inodes, ino, &entry) ||
        !entry.stored || entry.flags & ENTRY_WHOLE || open_file_body(file, &entry) < 0)
        return true;
    uint64_t end = evictable(space, &entry) ? entry.size : sent_lines(space, &entry);
    if (end && entry.flags & ENTRY_DIVERGED)
        entry_log_shed(&entry);
    uint64_t cursor = MIN(open.cursor, end);
    uint64_t behind = open.cursor == NO_CURSOR ? 0 : MIN(BEHIND, space->limit / 16);
    uint64_t ahead =
        open.writers && !open.cursor ? space->core->fetch_limit : 2 * space_read_ahead(space);
    contents_evict(file, &entry, (struct range){0, cursor - MIN(cursor, behind)},
                   (struct range){cursor + MAX(ahead, MIB) + MIB / 4, end});
    return true;
}

void evict_open(struct space *space, uint64_t target)
{
    open_files_each(space->inodes, evict_far_parts, &(struct eviction){space, target});
}

static bool evict_if_written(void *context, uint64_t ino)
{
    const struct eviction *eviction = context;

    return !open_info(eviction->space->inodes, ino).writers || evict_far_parts(context, ino);
}

void evict_written(struct space *space)
{
    open_files_each(space->inodes, evict_if_written, &(struct eviction){space, 0});
}

void space_shrink(struct space *space, uint64_t bytes)
{
    open_files_measure(space->inodes);
    uint64_t used = space_occupied(space), target = used - MIN(bytes, used);

    evict_closed(space, target);
    evict_open(space, target);
}

struct stage_amount space_evict_path(struct space *space, const char *path)
{
    struct stage_amount dropped = {0};

    for (struct entry entry = {0}; entry_next(space->cache, entry.ino, &entry);) {
        if (!(entry.flags & ENTRY_BODY) || open_file_find(space->inodes, entry.ino))
            continue;
        bool inside = false;
        for (struct link link = {0}; !inside && link_next(space->cache, entry.ino, &link);) {
            auto_free char *at = link.here ? place_path(space->cache, &link.place, HERE) : NULL;
            inside = at && path_within(at, path);
        }
        if (!inside || !evictable(space, &entry))
            continue;
        dropped.entries++;
        dropped.bytes += entry.stored;
        evict_body(space, &entry);
    }
    return dropped;
}
