/* Keys, records and numbers. */
#include "cache/store.h"

#include <endian.h>
#include <string.h>

#include "util/cleanup.h"

#define NUMBERS_PER_GRANT 4096

static void (*on_damage)(const char *what);

void cache_on_damage(void (*report)(const char *what))
{
    on_damage = report;
}

_Noreturn void store_damaged(const char *what)
{
    if (on_damage)
        on_damage(what);
    log_fatal("cannot use the namespace: %s; the state is kept: run 'stagefs check' on it", what);
}

void store_check(int rc)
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
        store_check(mdb_cursor_open(cache->txn, cache->tables[table], &cache->cursors[table]));
    int rc = mdb_cursor_get(cache->cursors[table], key, value, how);
    if (rc != MDB_NOTFOUND)
        store_check(rc);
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

static void note_change(struct cache *cache, enum table table, const MDB_val *key,
                        const MDB_val *value)
{
    size_t at = key_number(key, 0) % MEMO_SIZE;

    if (table == TABLE_ENTRIES)
        cache->memo.entries[at].ino = 0;
    if (table == TABLE_LINKS)
        cache->memo.links[at][HERE].ino = cache->memo.links[at][THERE].ino = 0;
    cache->changes++;
    if (cache->journal)
        journal_note(cache, table, key, value);
}

void store_put(struct cache *cache, enum table table, const struct key *key, const void *value,
               size_t size)
{
    MDB_val where = key_value(key), what = {size, (void *)value};

    store_check(mdb_put(cache->txn, cache->tables[table], &where, &what, 0));
    note_change(cache, table, &where, &what);
}

void store_delete(struct cache *cache, enum table table, const struct key *key)
{
    MDB_val where = key_value(key);
    int rc = mdb_del(cache->txn, cache->tables[table], &where, NULL);

    if (rc == MDB_NOTFOUND)
        return;
    store_check(rc);
    note_change(cache, table, &where, NULL);
}

void store_close_cursors(struct cache *cache)
{
    for (int table = 0; table < TABLE_COUNT; table++)
        if (cache->cursors[table])
            mdb_cursor_close(TAKE(cache->cursors[table]));
}

const struct cache_totals *cache_totals(const struct cache *cache)
{
    return &cache->totals;
}

uint64_t cache_found_format(const struct cache *cache)
{
    return cache->found_format;
}

uint64_t cache_identity(const struct cache *cache)
{
    return cache->meta.identity;
}

void store_put_meta(struct cache *cache)
{
    struct key key;

    key_start(&key, 0);
    store_put(cache, TABLE_META, &key, &cache->meta, sizeof cache->meta);
}

uint64_t cache_new_number(struct cache *cache)
{
    if (cache->next_number >= cache->meta.numbers) {
        cache->meta.numbers = cache->next_number + NUMBERS_PER_GRANT;
        store_put_meta(cache);
    }
    return cache->next_number++;
}
