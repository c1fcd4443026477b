/* Evicting bytes that the origin has. */
#include <sys/param.h>

#include "stage/space/internal.h"

#define BEHIND MIB /* of an open file stays, behind its latest read */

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
        bool open = open_file_find(space->inodes, entry.ino);
        if (!open && evictable(space, &entry)) {
            evict_body(space, &entry);
        } else if (open || !packed_archive(space->cache, entry.ino)) {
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

static int by_start(const void *a, const void *b)
{
    uint64_t first = ((const struct range *)a)->start, second = ((const struct range *)b)->start;

    return (first > second) - (first < second);
}

static struct range near_cursor(const struct space *space, const struct open_info *open,
                                uint64_t end)
{
    uint64_t cursor = MIN(open->cursor, end);
    uint64_t behind = open->cursor == NO_CURSOR ? 0 : MIN(BEHIND, space->limit / 16);
    uint64_t ahead =
        open->writers && !open->cursor ? space->core->fetch_limit : 2 * space_read_ahead(space);

    return (struct range){cursor - MIN(cursor, behind), cursor + MAX(ahead, MIB) + MIB / 4};
}

/* An open file keeps only what its readers are near. Returns whether that is more than one place,
 * of which some may turn out to have been left for good. */
static bool evict_far_parts(struct space *space, uint64_t ino)
{
    struct open_info open = open_info(space->inodes, ino);
    struct open_file *file = open_file_find(space->inodes, ino);
    struct range kept[MOST_STREAMS + 1];
    struct entry entry;

    if (!open.opens || open.kept || open.passthrough || !entry_load(space->inodes, ino, &entry) ||
        !entry.stored || entry.flags & ENTRY_WHOLE || open_file_body(file, &entry) < 0)
        return false;
    uint64_t end = evictable(space, &entry) ? entry.size : sent_lines(space, &entry);
    if (!end)
        return false;
    if (entry.flags & ENTRY_DIVERGED)
        entry_log_shed(&entry);
    size_t streams = streams_kept(space, ino, kept);
    kept[streams] = near_cursor(space, &open, end);
    qsort(kept, streams + 1, sizeof *kept, by_start);
    contents_evict(file, &entry, end, kept, streams + 1);
    return streams > 1;
}

static void evict_listed(struct space *space, bool writers, uint64_t target)
{
    struct map again = {0};

    for (uint64_t ino; space_occupied(space) > target &&
                       (ino = open_files_next_evictable(space->inodes, writers));)
        if (evict_far_parts(space, ino))
            map_put(&again, ino)->number = 1;
    map_each (slot, &again)
        open_file_may_evict(open_file_find(space->inodes, slot->key));
    map_clear(&again);
}

void evict_open(struct space *space, uint64_t target)
{
    evict_listed(space, true, target);
    evict_listed(space, false, target);
}

void evict_written(struct space *space)
{
    evict_listed(space, true, 0);
}

void space_shrink(struct space *space, uint64_t bytes)
{
    open_files_measure(space->inodes);
    uint64_t used = space_occupied(space), target = used - MIN(bytes, used);

    evict_closed(space, target);
    evict_open(space, target);
}

static void evict_named(struct space *space, uint64_t ino, struct map *dirs,
                        struct stage_amount *dropped)
{
    struct entry entry;

    if (!ino || !entry_get(space->cache, ino, &entry))
        return;
    if (S_ISDIR(entry.mode)) {
        map_put(dirs, ino)->number = 1;
    } else if (entry.flags & ENTRY_BODY && !open_file_find(space->inodes, ino) &&
               evictable(space, &entry)) {
        dropped->entries++;
        dropped->bytes += entry.stored;
        evict_body(space, &entry);
    }
}

struct stage_amount space_evict_path(struct space *space, const char *path)
{
    struct stage_amount dropped = {0};
    struct map below = {0};
    struct slot name;

    evict_named(space, entry_at(space->cache, path), &below, &dropped);
    while (below.count) {
        struct map dirs = TAKE_AS(below, (struct map){0});
        map_each (dir, &dirs)
            for (struct place place = {dir->key}; slot_next(space->cache, &place, &name);)
                evict_named(space, name.here, &below, &dropped);
        map_clear(&dirs);
    }
    return dropped;
}
