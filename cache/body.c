/* Bodies, and the gaps in them. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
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

struct body_name {
    char text[24];
};

static struct body_name body_name(uint64_t ino)
{
    struct body_name name;

    snprintf(name.text, sizeof name.text, "%" PRIu64, ino);
    return name;
}

int body_open(struct cache *cache, uint64_t ino, int flags)
{
    int fd = openat(cache->bodies, body_name(ino).text, flags | O_CLOEXEC | O_NOFOLLOW, 0600);

    return fd < 0 ? -errno : fd;
}

int body_create(struct cache *cache, uint64_t ino)
{
    if (map_get(&cache->dropped, ino).key)
        cache_commit(cache);
    return body_open(cache, ino, O_RDWR | O_CREAT | O_TRUNC);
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
    map_put(&cache->dropped, entry->ino)->number = 1;
    entry->flags &= ~(ENTRY_BODY | ENTRY_PINNED);
    entry->stored = 0;
}

void body_remove_dropped(struct cache *cache)
{
    map_each (slot, &cache->dropped)
        unlinkat(cache->bodies, body_name(slot->key).text, 0);
    map_clear(&cache->dropped);
}

void body_sweep(struct cache *cache)
{
    DIR *dir = fdopendir(openat(cache->bodies, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    struct entry entry;

    if (!dir)
        return;
    for (struct dirent *file; (file = readdir(dir));) {
        uint64_t ino = strtoull(file->d_name, NULL, 10);
        if (ino && !(entry_get(cache, ino, &entry) && entry.flags & ENTRY_BODY))
            unlinkat(cache->bodies, file->d_name, 0);
    }
    closedir(dir);
}

int body_space(struct cache *cache, struct statvfs *st)
{
    return fstatvfs(cache->bodies, st) < 0 ? -errno : 0;
}
