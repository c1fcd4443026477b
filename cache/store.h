/* The LMDB tables, for the cache's own files. Numbers in keys are big-endian, so that they sort. */
#pragma once

#include <lmdb.h>

#include "cache/cache.h"
#include "util/map.h"

enum table {
    TABLE_ENTRIES, /* ino -> struct entry */
    TABLE_SLOTS,   /* dir, name -> struct slot */
    TABLE_LINKS,   /* ino, dir, name -> a bit per side */
    TABLE_GAPS,    /* ino, end -> start */
    TABLE_AGES,    /* used, ino -> nothing; for clean bodies */
    TABLE_IDS,     /* the origin's id -> ino; for objects with several names */
    TABLE_BLOBS,   /* kind, ino -> bytes */
    TABLE_META,    /* 0 -> struct meta */
    TABLE_COUNT
};

struct meta {
    uint64_t format, identity;
    uint64_t numbers; /* none at or above this has been given out */
};

struct cache {
    MDB_env *env;
    MDB_txn *txn;
    MDB_dbi tables[TABLE_COUNT];
    MDB_cursor *cursors[TABLE_COUNT];
    int file, bodies;
    bool read_only, full;
    unsigned changes;
    size_t map_size;
    struct meta meta;
    uint64_t next_number;
    struct cache_totals totals;
    struct map dropped; /* bodies to remove at the commit */
};

struct key {
    size_t size;
    unsigned char bytes[2 * sizeof(uint64_t) + NAME_MAX + 1];
};

void key_start(struct key *key, uint64_t number);
void key_add(struct key *key, uint64_t number);
void key_add_name(struct key *key, const char *name);
uint64_t key_number(const MDB_val *key, size_t index);

/* Values are valid until the next change, and may be unaligned. */
bool store_get(struct cache *cache, enum table table, const struct key *key, MDB_val *value);
/* Copies a value of a known size. */
bool store_read(struct cache *cache, enum table table, const struct key *key, void *value,
                size_t size);
/* The first record after `key` that shares its first `prefix` bytes. */
bool store_after(struct cache *cache, enum table table, const struct key *key, size_t prefix,
                 MDB_val *found, MDB_val *value);
void store_put(struct cache *cache, enum table table, const struct key *key, const void *value,
               size_t size);
void store_delete(struct cache *cache, enum table table, const struct key *key);
/* Ends the process: the namespace holds what no release wrote. */
_Noreturn void store_damaged(const char *what);

void entry_count_all(struct cache *cache);
void body_remove_dropped(struct cache *cache);
