/* Making and opening a namespace. One that this release cannot use is left as it is. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "cache/store.h"
#include "util/cleanup.h"
#include "util/text.h"

static const char *const table_names[TABLE_COUNT] = {"entries", "slots", "links", "gaps",
                                                     "ages",    "ids",   "blobs", "meta"};

static int refuse(const char *path, int rc, struct why *why)
{
    return why_set(why, rc > 0 ? -rc : -EUCLEAN,
                   "cannot open %s: %s; it is left as it is: run 'stagefs check' on its state",
                   path, mdb_strerror(rc));
}

static void on_assertion(MDB_env *env, const char *text)
{
    log_debug("LMDB: %s", text);
    store_damaged("a page is malformed");
}

static int open_environment(struct cache *cache, const char *path, unsigned flags)
{
    int rc = mdb_env_create(&cache->env);

    rc = rc ? rc : mdb_env_set_assert(cache->env, on_assertion);
    rc = rc ? rc : mdb_env_set_maxdbs(cache->env, TABLE_COUNT);
    rc = rc ? rc : mdb_env_set_mapsize(cache->env, cache->map_size);
    rc = rc ? rc : mdb_env_open(cache->env, path, flags | MDB_NOSUBDIR | MDB_NOLOCK, 0600);
    return rc ? rc : mdb_txn_begin(cache->env, NULL, flags & MDB_RDONLY, &cache->txn);
}

static void close_environment(struct cache *cache)
{
    store_close_cursors(cache);
    if (cache->txn)
        mdb_txn_abort(TAKE(cache->txn));
    if (cache->env)
        mdb_env_close(TAKE(cache->env));
}

static int open_tables(struct cache *cache, unsigned flags)
{
    int rc = 0;

    for (int table = 0; table < TABLE_COUNT && !rc; table++)
        rc = mdb_dbi_open(cache->txn, table_names[table], flags, &cache->tables[table]);
    return rc;
}

/* Made under another name, so that a namespace that exists has always been whole. */
static int create(struct cache *cache, const char *path, struct why *why)
{
    auto_free char *draft = text_format("%s.new", path);
    auto_close int fd = open(draft, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

    cache->map_size = HEADROOM;
    int rc = fd < 0 ? errno : open_environment(cache, draft, MDB_NOSYNC);
    rc = rc ? rc : open_tables(cache, MDB_CREATE);
    if (!rc && getrandom(&cache->meta.identity, sizeof cache->meta.identity, 0) < 0)
        rc = errno;
    if (!rc) {
        cache->meta.format = CACHE_FORMAT;
        cache->meta.numbers = ROOT + 1;
        store_put_meta(cache);
        rc = mdb_txn_commit(TAKE(cache->txn));
    }
    close_environment(cache);
    rc = rc ? rc : posix_fallocate(fd, 0, 2 * HEADROOM);
    if (!rc && !rename(draft, path))
        return 0;
    rc = rc ? rc : errno;
    unlink(draft);
    return why_set(why, rc > 0 ? -rc : -EIO, "cannot make %s: %s; free space or give --state", path,
                   mdb_strerror(rc));
}

/* Opens without a change to the file, and checks that this release may use it. */
static int inspect(struct cache *cache, const char *path, struct why *why)
{
    MDB_envinfo info;
    MDB_val value;
    struct key key;
    struct stat st;

    if (fstat(cache->file, &st) < 0)
        return refuse(path, errno, why);
    cache->map_size = st.st_size;
    int rc =
        st.st_size < 2 * getpagesize() ? MDB_INVALID : open_environment(cache, path, MDB_RDONLY);
    rc = rc ? rc : mdb_env_info(cache->env, &info);
    if (!rc && (info.me_last_pgno + 1) * getpagesize() > cache->map_size)
        rc = MDB_CORRUPTED;
    rc = rc ? rc : mdb_dbi_open(cache->txn, table_names[TABLE_META], 0, &cache->tables[TABLE_META]);
    key_start(&key, 0);
    if (rc || !store_get(cache, TABLE_META, &key, &value) || value.mv_size < sizeof cache->meta)
        return refuse(path, rc ? rc : MDB_CORRUPTED, why);
    memcpy(&cache->meta, value.mv_data, sizeof cache->meta);
    if (cache->meta.format < OLDEST_CACHE_FORMAT || cache->meta.format > CACHE_FORMAT)
        return why_set(why, -EPROTO,
                       "%s has format %" PRIu64 ", and this stagefs knows format %d; it is left as "
                       "it is: use the newer release that wrote it",
                       path, cache->meta.format, CACHE_FORMAT);
    rc = open_tables(cache, 0);
    return rc ? refuse(path, rc, why) : 0;
}

static int load(struct cache *cache, const char *state, const char *data, struct why *why)
{
    auto_free char *path = path_join(state, "namespace.mdb");
    auto_free char *bodies = path_join(data, "bodies");
    int flags = (cache->read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC;
    int rc = 0;

    if (!cache->read_only && access(path, F_OK) < 0) {
        /* Bodies without a namespace may be somebody's only copy. */
        if (rmdir(bodies) < 0 && errno != ENOENT)
            return why_set(why, -EUCLEAN, "%s holds files, but %s is missing; move them away",
                           bodies, path);
        rc = mkdir(bodies, 0700) < 0 ? refuse(bodies, errno, why) : create(cache, path, why);
    }
    if (rc)
        return rc;
    if ((cache->file = open(path, flags)) < 0)
        return refuse(path, errno, why);
    if ((cache->bodies = open(bodies, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return refuse(bodies, errno, why);
    if ((rc = inspect(cache, path, why)) < 0)
        return rc;
    entry_count_all(cache);
    cache->next_number = cache->meta.numbers;
    cache->found_format = cache->meta.format;
    if (cache->read_only)
        return 0;
    close_environment(cache);
    rc = open_environment(cache, path, MDB_NOSYNC | MDB_WRITEMAP | MDB_NOMEMINIT);
    rc = rc ? rc : open_tables(cache, 0);
    if (rc)
        return refuse(path, rc, why);
    if (TAKE_AS(cache->meta.format, CACHE_FORMAT) != CACHE_FORMAT)
        store_put_meta(cache);
    store_restart(cache);
    return 0;
}

int cache_open(const char *state, const char *data, bool read_only, struct cache **result,
               struct why *why)
{
    struct cache *cache = NEW(struct cache);

    cache->file = cache->bodies = -1;
    cache->read_only = read_only;
    removals_init(&cache->removals);
    int rc = load(cache, state, data, why);
    if (rc < 0)
        cache_close(cache);
    else
        *result = cache;
    return rc;
}

void cache_close(struct cache *cache)
{
    if (!cache)
        return;
    close_environment(cache);
    cleanup_close(&cache->file);
    cleanup_close(&cache->bodies);
    names_free(cache);
    map_clear(&cache->dropped);
    map_clear(&cache->touched);
    journal_free(cache->journal);
    removals_free(&cache->removals);
    free(cache);
}
