#include "cache/store.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/text.h"
#include "util/units.h"

/* The map is always backed by allocated space: a store into a hole of a full tmpfs is SIGBUS. Of
 * its free part, the last HEADROOM is kept for the changes that cannot be refused. */
#define HEADROOM MIB
#define CHANGES_PER_COMMIT 48
#define NUMBERS_PER_GRANT 4096

static const char *const table_names[TABLE_COUNT] = {"entries", "slots", "links", "gaps",
                                                     "ages",    "ids",   "blobs", "meta"};

_Noreturn void store_damaged(const char *what)
{
    log_error("cannot use the namespace: %s; the state is kept: run 'stagefs check' on it", what);
    _exit(1);
}

static void check(int rc)
{
    if (rc)
        store_damaged(mdb_strerror(rc));
}

void key_start(struct key *key, uint64_t number)
{
    key->size = 0;
    key_add(key, number);
}

void key_add(struct key *key, uint64_t number)
{
    number = htobe64(number);
    memcpy(key->bytes + key->size, &number, sizeof number);
    key->size += sizeof number;
}

void key_add_name(struct key *key, const char *name)
{
    size_t size = strnlen(name, NAME_MAX);

    memcpy(key->bytes + key->size, name, size);
    key->size += size;
}

uint64_t key_number(const MDB_val *key, size_t index)
{
    uint64_t number;

    if (key->mv_size < (index + 1) * sizeof number)
        store_damaged("a key is too short");
    memcpy(&number, (const char *)key->mv_data + index * sizeof number, sizeof number);
    return be64toh(number);
}

static MDB_val key_value(const struct key *key)
{
    return (MDB_val){key->size, (void *)key->bytes};
}

/* A cursor stays on its page, so a request's reads and writes near one key share one search. */
static bool seek(struct cache *cache, enum table table, MDB_val *key, MDB_val *value,
                 MDB_cursor_op how)
{
    if (!cache->cursors[table])
        check(mdb_cursor_open(cache->txn, cache->tables[table], &cache->cursors[table]));
    int rc = mdb_cursor_get(cache->cursors[table], key, value, how);
    if (rc != MDB_NOTFOUND)
        check(rc);
    return !rc;
}

bool store_get(struct cache *cache, enum table table, const struct key *key, MDB_val *value)
{
    MDB_val wanted = key_value(key);

    return seek(cache, table, &wanted, value, MDB_SET);
}

bool store_read(struct cache *cache, enum table table, const struct key *key, void *value,
                size_t size)
{
    MDB_val found;

    if (!store_get(cache, table, key, &found))
        return false;
    if (found.mv_size != size)
        store_damaged("a record has the wrong size");
    memcpy(value, found.mv_data, size);
    return true;
}

bool store_after(struct cache *cache, enum table table, const struct key *key, size_t prefix,
                 MDB_val *found, MDB_val *value)
{
    struct key next;

    memcpy(next.bytes, key->bytes, key->size);
    next.bytes[key->size] = 0;
    *found = (MDB_val){key->size + 1, next.bytes};
    return seek(cache, table, found, value, MDB_SET_RANGE) && found->mv_size >= prefix &&
           !memcmp(found->mv_data, key->bytes, prefix);
}

void store_put(struct cache *cache, enum table table, const struct key *key, const void *value,
               size_t size)
{
    MDB_val where = key_value(key), what = {size, (void *)value};

    check(mdb_put(cache->txn, cache->tables[table], &where, &what, 0));
    cache->changes++;
}

void store_delete(struct cache *cache, enum table table, const struct key *key)
{
    MDB_val where = key_value(key);
    int rc = mdb_del(cache->txn, cache->tables[table], &where, NULL);

    if (rc == MDB_NOTFOUND)
        return;
    check(rc);
    cache->changes++;
}

static void close_cursors(struct cache *cache)
{
    for (int table = 0; table < TABLE_COUNT; table++)
        if (cache->cursors[table])
            mdb_cursor_close(TAKE(cache->cursors[table]));
}

/* Runs between transactions. */
static void grow(struct cache *cache)
{
    MDB_envinfo info;

    check(mdb_env_info(cache->env, &info));
    cache->totals.metadata = (info.me_last_pgno + 1) * (uint64_t)getpagesize();
    cache->full = false;
    if (cache->totals.metadata + HEADROOM <= cache->map_size)
        return;
    size_t least = roundup(cache->totals.metadata + HEADROOM, MIB);
    size_t size = least + cache->map_size / 16 / MIB * MIB;
    if (posix_fallocate(cache->file, 0, (off_t)size) &&
        posix_fallocate(cache->file, 0, (off_t)(size = least))) {
        cache->full = true;
        return;
    }
    check(mdb_env_set_mapsize(cache->env, size));
    cache->map_size = size;
}

static size_t pages_in_use(struct cache *cache)
{
    size_t pages = 0;
    MDB_stat st;

    for (int table = 0; table < TABLE_COUNT; table++) {
        check(mdb_stat(cache->txn, cache->tables[table], &st));
        pages += st.ms_branch_pages + st.ms_leaf_pages + st.ms_overflow_pages;
    }
    return pages;
}

static void restart(struct cache *cache)
{
    close_cursors(cache);
    check(mdb_txn_commit(cache->txn));
    cache->changes = 0;
    body_remove_dropped(cache);
    grow(cache);
    check(mdb_txn_begin(cache->env, NULL, 0, &cache->txn));
    /* Pages that removals have freed are room too. */
    cache->full = cache->full && pages_in_use(cache) * getpagesize() + HEADROOM > cache->map_size;
}

void cache_commit(struct cache *cache)
{
    if (cache->changes)
        restart(cache);
}

void cache_checkpoint(struct cache *cache)
{
    if (cache->changes >= CHANGES_PER_COMMIT)
        restart(cache);
}

bool cache_full(struct cache *cache)
{
    if (cache->full && !cache->changes)
        restart(cache);
    return cache->full;
}

const struct cache_totals *cache_totals(const struct cache *cache)
{
    return &cache->totals;
}

uint64_t cache_identity(const struct cache *cache)
{
    return cache->meta.identity;
}

static void put_meta(struct cache *cache)
{
    struct key key;

    key_start(&key, 0);
    store_put(cache, TABLE_META, &key, &cache->meta, sizeof cache->meta);
}

uint64_t cache_new_number(struct cache *cache)
{
    if (cache->next_number >= cache->meta.numbers) {
        cache->meta.numbers = cache->next_number + NUMBERS_PER_GRANT;
        put_meta(cache);
    }
    return cache->next_number++;
}

static int refuse(const char *path, int rc, struct why *why)
{
    return why_set(why, rc > 0 ? -rc : -EUCLEAN,
                   "cannot open %s: %s; it is left as it is: run 'stagefs check' on its state",
                   path, mdb_strerror(rc));
}

static int open_environment(struct cache *cache, const char *path, unsigned flags)
{
    int rc = mdb_env_create(&cache->env);

    rc = rc ? rc : mdb_env_set_maxdbs(cache->env, TABLE_COUNT);
    rc = rc ? rc : mdb_env_set_mapsize(cache->env, cache->map_size);
    rc = rc ? rc : mdb_env_open(cache->env, path, flags | MDB_NOSUBDIR | MDB_NOLOCK, 0600);
    return rc ? rc : mdb_txn_begin(cache->env, NULL, flags & MDB_RDONLY, &cache->txn);
}

static void close_environment(struct cache *cache)
{
    close_cursors(cache);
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
        put_meta(cache);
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
    if (cache->meta.format != CACHE_FORMAT)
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
    if (cache->read_only)
        return 0;
    close_environment(cache);
    rc = open_environment(cache, path, MDB_NOSYNC | MDB_WRITEMAP | MDB_NOMEMINIT);
    rc = rc ? rc : open_tables(cache, 0);
    if (rc)
        return refuse(path, rc, why);
    restart(cache);
    return 0;
}

int cache_open(const char *state, const char *data, bool read_only, struct cache **result,
               struct why *why)
{
    struct cache *cache = NEW(struct cache);

    cache->file = cache->bodies = -1;
    cache->read_only = read_only;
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
    map_clear(&cache->dropped);
    free(cache);
}
