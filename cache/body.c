/* Bodies, and the gaps in them. */

#include <errno.h>
#include <fcntl.h>

#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "cache/store.h"
#include "util/cleanup.h"

static const struct key *gap_key(struct key *key, uint64_t ino, uint64_t end)
{
    key_start(key, ino);
    key_add(key, end);
    return key;
}

bool gap_next(struct cache *cache, uint64_t ino, uint64_t offset, struct range *gap)
{
    MDB_val found, value;
    struct key key;

    if (!store_after(cache, TABLE_GAPS, gap_key(&key, ino, offset), sizeof ino, &found, &value))
        return false;
    if (value.mv_size != sizeof gap->start)
        store_damaged("a gap's record has the wrong size");
    memcpy(&gap->start, value.mv_data, sizeof gap->start);
    gap->end = key_number(&found, 1);
    return true;
}

static void put_gap(struct cache *cache, uint64_t ino, uint64_t start, uint64_t end)
{
    struct key key;

    if (start < end)
        store_put(cache, TABLE_GAPS, gap_key(&key, ino, end), &start, sizeof start);
}

void gap_add(struct cache *cache, uint64_t ino, struct range range)
{
    struct range gap;
    struct key key;

    while (gap_next(cache, ino, MAX(range.start, 1) - 1, &gap) && gap.start <= range.end) {
        store_delete(cache, TABLE_GAPS, gap_key(&key, ino, gap.end));
        range = (struct range){MIN(range.start, gap.start), MAX(range.end, gap.end)};
    }
    put_gap(cache, ino, range.start, range.end);
}

void gap_remove(struct cache *cache, uint64_t ino, struct range range)
{
    struct range gap;
    struct key key;

    while (range.start < range.end && gap_next(cache, ino, range.start, &gap) &&
           gap.start < range.end) {
        store_delete(cache, TABLE_GAPS, gap_key(&key, ino, gap.end));
        put_gap(cache, ino, gap.start, range.start);
        put_gap(cache, ino, range.end, gap.end);
    }
}

bool entry_complete(struct cache *cache, const struct entry *entry)
{
    struct range gap;

    if (!S_ISREG(entry->mode))
        return true;
    return entry->flags & ENTRY_BODY ? !gap_next(cache, entry->ino, 0, &gap) : !entry->size;
}

int body_open(struct cache *cache, uint64_t ino, int flags)
{
    int fd = openat(cache->bodies, body_name(ino).text, flags | O_CLOEXEC | O_NOFOLLOW, 0600);

    return fd < 0 ? -errno : fd;
}

int body_scratch(struct cache *cache)
{
    int fd = openat(cache->bodies, ".", O_RDWR | O_TMPFILE | O_CLOEXEC, 0600);

    return fd < 0 ? -errno : fd;
}

void body_drop(struct cache *cache, struct entry *entry)
{
    if (!(entry->flags & ENTRY_BODY))
        return;
    gap_remove(cache, entry->ino, (struct range){0, UINT64_MAX});
    gap_remove(cache, CHANGED(entry->ino), (struct range){0, UINT64_MAX});
    map_put(&cache->dropped, entry->ino)->number = entry->stored + 1;
    entry_body_dropped(entry);
}

void body_abandon(struct cache *cache, uint64_t ino)
{
    map_put(&cache->dropped, ino)->number = 1;
}

int body_space(struct cache *cache, struct statvfs *st)
{
    if (fstatvfs(cache->bodies, st) < 0)
        return -errno;
    st->f_bavail += st->f_frsize ? cache->removals.bytes / st->f_frsize : 0;
    return 0;
}
