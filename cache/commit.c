/* Commits, and the room that each leaves for the next. */
#include <errno.h>
#include <fcntl.h>
#include <sys/param.h>
#include <unistd.h>

#include "cache/store.h"

#define CHANGES_PER_COMMIT 48

static int allocate(struct cache *cache, size_t size)
{
    int rc;

    while ((rc = posix_fallocate(cache->file, 0, (off_t)size)) == EINTR)
        ;
    return rc;
}

/* Runs between transactions. */
static void grow(struct cache *cache)
{
    MDB_envinfo info;

    store_check(mdb_env_info(cache->env, &info));
    cache->totals.metadata = (info.me_last_pgno + 1) * (uint64_t)getpagesize();
    cache->full = false;
    if (cache->totals.metadata + HEADROOM <= cache->map_size)
        return;
    size_t least = roundup(cache->totals.metadata + HEADROOM, MIB);
    size_t size = least + cache->map_size / 16 / MIB * MIB;
    if (allocate(cache, size) && allocate(cache, size = least)) {
        cache->full = true;
        return;
    }
    store_check(mdb_env_set_mapsize(cache->env, size));
    cache->map_size = size;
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
    grow(cache);
    store_check(mdb_txn_begin(cache->env, NULL, 0, &cache->txn));
    /* Pages that removals have freed are room too. */
    cache->full = cache->full && pages_in_use(cache) * getpagesize() + HEADROOM > cache->map_size;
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

bool cache_full(struct cache *cache)
{
    if (cache->full && !cache->changes)
        store_restart(cache);
    return cache->full;
}
