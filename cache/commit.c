/* Commits, and the room that each leaves for the next. */
#include <errno.h>
#include <fcntl.h>
#include <sys/param.h>
#include <unistd.h>

#include "cache/store.h"

#define CHANGES_PER_COMMIT 48

/* The file never shrinks, so it leaves the bodies a quarter of the space that both could have. */
static bool may_grow(struct cache *cache, size_t size)
{
    struct statvfs st;

    if (fstatvfs(cache->file, &st) < 0 || !st.f_blocks)
        return true;
    uint64_t available = st.f_bavail * st.f_frsize;
    return size - cache->map_size <= available &&
           size <= (available + cache->map_size + cache->totals.stored) / 4 * 3;
}

static bool allocate(struct cache *cache, size_t size)
{
    int rc = may_grow(cache, size) ? EINTR : ENOSPC;

    while (rc == EINTR)
        rc = posix_fallocate(cache->file, (off_t)cache->map_size, (off_t)(size - cache->map_size));
    return !rc;
}

static size_t room_for(enum cache_use use)
{
    return HEADROOM + use * HEADROOM / 4;
}

/* Runs between transactions. Returns whether there is room for every use. */
static bool grow(struct cache *cache)
{
    MDB_envinfo info;

    store_check(mdb_env_info(cache->env, &info));
    cache->totals.metadata = (info.me_last_pgno + 1) * (uint64_t)getpagesize();
    size_t least = cache->totals.metadata + room_for(USE_LISTING);
    if (least <= cache->map_size)
        return true;
    least = roundup(least, MIB);
    size_t size = least + cache->map_size / 16 / MIB * MIB;
    if (!allocate(cache, size) && !allocate(cache, size = least))
        return false;
    store_check(mdb_env_set_mapsize(cache->env, size));
    cache->map_size = size;
    return true;
}

static size_t pages_in_use(struct cache *cache)
{
    size_t pages = 0;
    MDB_stat st;

    for (int table = 0; table < TABLE_COUNT; table++) {
        store_check(mdb_stat(cache->txn, cache->tables[table], &st));
        pages += st.ms_branch_pages + st.ms_leaf_pages + st.ms_overflow_pages;
    }
    return pages;
}

void store_restart(struct cache *cache)
{
    invariant_check(cache);
    store_close_cursors(cache);
    store_check(mdb_txn_commit(cache->txn));
    cache->changes = 0;
    removals_commit(cache);
    bool roomy = grow(cache);
    store_check(mdb_txn_begin(cache->env, NULL, 0, &cache->txn));
    /* Pages that removals have freed are room too. */
    cache->occupied = roomy ? 0 : pages_in_use(cache) * getpagesize();
}

void cache_commit(struct cache *cache)
{
    if (cache->changes || cache->dropped.count)
        store_restart(cache);
}

void cache_checkpoint(struct cache *cache)
{
    if (cache->changes >= CHANGES_PER_COMMIT)
        store_restart(cache);
}

static bool lacks_room(const struct cache *cache, enum cache_use use)
{
    return cache->occupied && cache->occupied + room_for(use) > cache->map_size;
}

bool cache_full_for(struct cache *cache, enum cache_use use)
{
    if (lacks_room(cache, use) && !cache->changes)
        store_restart(cache);
    return lacks_room(cache, use);
}
