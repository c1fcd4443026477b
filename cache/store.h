/* The LMDB tables, for the cache's own files. Numbers in keys are big-endian, so that they sort. */
#pragma once

#include <inttypes.h>
#include <lmdb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "cache/cache.h"
#include "util/map.h"
#include "util/units.h"

/* The map is always backed by allocated space: a store into a hole of a full tmpfs is SIGBUS. Of
 * its free part, the last HEADROOM is kept for the changes that cannot be refused. */
#define HEADROOM MIB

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

/* Changes are stored as gaps are, under numbers that no entry has. */
#define CHANGED(ino) ((ino) | UINT64_C(1) << 63)
#define TAKEN(ino) ((ino) | UINT64_C(1) << 62)

struct meta {
    uint64_t format, identity;
    uint64_t numbers; /* none at or above this has been given out */
};

/* The files of bodies whose drop is committed. `lock` guards them, and is taken after the owner's.
 */
struct removals {
    pthread_mutex_t lock;
    pthread_cond_t removed;
    struct map files; /* number -> its bytes + 1 */
    uint64_t *queue;
    size_t room;
    _Atomic size_t count;
    _Atomic uint64_t bytes;
};

/* A request reads its few entries, and the names above them, many times over. So the latest answers
 * are kept, by inode number, until a row of that number changes. An `ino` of 0 is none. */
#define MEMO_SIZE 128

struct memo {
    struct entry entries[MEMO_SIZE];
    struct first_link {
        uint64_t ino;
        struct place place; /* its dir is 0 if there is none */
    } links[MEMO_SIZE][2];  /* on each side */
};

struct cache {
    MDB_env *env;
    MDB_txn *txn;
    MDB_dbi tables[TABLE_COUNT];
    MDB_cursor *cursors[TABLE_COUNT];
    int file, bodies;
    bool read_only;
    unsigned changes;
    size_t map_size;
    size_t occupied; /* of the map, or 0 while that can grow */
    struct meta meta;
    uint64_t found_format, next_number;
    struct cache_totals totals;
    struct map dropped; /* in this transaction: a body's number -> its bytes + 1 */
    struct removals removals;
    /* names.c: ino -> struct subsets, of a file with many links, and of a large directory */
    struct map many_links, many_slots;
    bool checked;
    struct map touched;      /* entries to check at the commit */
    struct journal *journal; /* NULL until one is kept */
    struct memo memo;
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
/* The same, if LMDB has returned an error. */
void store_check(int rc);
void store_close_cursors(struct cache *cache);
void store_put_meta(struct cache *cache);
/* Commits, and begins the next transaction. */
void store_restart(struct cache *cache);

/* `value` is NULL for a deletion. */
void journal_note(struct cache *cache, enum table table, const MDB_val *key, const MDB_val *value);
void journal_free(struct journal *journal);

void names_free(struct cache *cache);
void entry_count_all(struct cache *cache);
void entry_body_dropped(struct entry *entry);

struct body_name {
    char text[24];
};

static inline struct body_name body_name(uint64_t ino)
{
    struct body_name name;

    snprintf(name.text, sizeof name.text, "%" PRIu64, ino);
    return name;
}

void removals_init(struct removals *removals);
void removals_free(struct removals *removals);
void removals_commit(struct cache *cache);

static inline void invariant_note(struct cache *cache, uint64_t ino)
{
    if (STAGEFS_CHECKS && cache->checked && ino)
        map_put(&cache->touched, ino)->number = 1;
}
void invariant_check(struct cache *cache);
