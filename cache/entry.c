/* Entries with their indexes, and blobs. */
#include <string.h>
#include <sys/stat.h>

#include "cache/packing.h"
#include "cache/store.h"
#include "util/cleanup.h"

bool entry_get(struct cache *cache, uint64_t ino, struct entry *entry)
{
    struct entry *known = &cache->memo.entries[ino % MEMO_SIZE];
    struct key key;
    MDB_val value;

    if (ino && known->ino == ino) {
        *entry = *known;
        return true;
    }
    key_start(&key, ino);
    if (!store_get(cache, TABLE_ENTRIES, &key, &value))
        return false;
    if (!entry_unpack(value.mv_data, value.mv_size, entry) || entry->ino != ino)
        store_damaged("an entry is malformed");
    *known = *entry;
    return true;
}

static bool clean(const struct entry *entry)
{
    const uint32_t kept = ENTRY_DIRTY | ENTRY_WRITING | ENTRY_INTENT | ENTRY_PINNED;

    return (entry->flags & (ENTRY_BODY | kept)) == ENTRY_BODY;
}

static uint64_t shared_id(const struct entry *entry)
{
    return entry->seen.nlink > 1 && !S_ISDIR(entry->mode) ? entry->seen.id : 0;
}

static void count(struct cache_totals *totals, const struct entry *entry, int sign)
{
    totals->entries += entry->ino ? sign : 0;
    totals->stored += sign * entry->stored;
    if (entry->flags & (ENTRY_DIRTY | ENTRY_INTENT))
        totals->dirty += sign * entry->stored;
}

/* Either entry may be zeroed. */
static void reindex(struct cache *cache, const struct entry *old, const struct entry *new)
{
    struct key key;

    count(&cache->totals, old, -1);
    count(&cache->totals, new, 1);
    if (clean(old) && (!clean(new) || old->used != new->used)) {
        key_start(&key, old->used);
        key_add(&key, old->ino);
        store_delete(cache, TABLE_AGES, &key);
    }
    if (clean(new) && (!clean(old) || old->used != new->used)) {
        key_start(&key, new->used);
        key_add(&key, new->ino);
        store_put(cache, TABLE_AGES, &key, "", 0);
    }
    if (shared_id(old) == shared_id(new))
        return;
    if (shared_id(old) && entry_with_id(cache, shared_id(old)) == old->ino) {
        key_start(&key, shared_id(old));
        store_delete(cache, TABLE_IDS, &key);
    }
    if (shared_id(new)) {
        key_start(&key, shared_id(new));
        store_put(cache, TABLE_IDS, &key, &new->ino, sizeof new->ino);
    }
}

void entry_put(struct cache *cache, const struct entry *entry)
{
    struct entry_packed packed;
    struct entry old = {0};
    struct key key;

    if (entry_get(cache, entry->ino, &old) && !memcmp(&old, entry, sizeof old))
        return;
    key_start(&key, entry->ino);
    entry_pack(entry, &packed);
    store_put(cache, TABLE_ENTRIES, &key, packed.bytes, packed.size);
    cache->memo.entries[entry->ino % MEMO_SIZE] = *entry;
    reindex(cache, &old, entry);
    invariant_note(cache, entry->ino);
}

void entry_delete(struct cache *cache, uint64_t ino)
{
    struct entry old;
    struct key key;

    if (!entry_get(cache, ino, &old))
        return;
    reindex(cache, &old, &(struct entry){0});
    body_drop(cache, &old);
    for (enum blob kind = 0; kind < BLOB_KINDS; kind++)
        if (kind != BLOB_CONFLICT)
            blob_delete(cache, kind, ino);
    key_start(&key, ino);
    store_delete(cache, TABLE_ENTRIES, &key);
}

bool entry_next(struct cache *cache, uint64_t ino, struct entry *entry)
{
    MDB_val found, value;
    struct key key;

    key_start(&key, ino);
    if (!store_after(cache, TABLE_ENTRIES, &key, 0, &found, &value))
        return false;
    uint64_t next = key_number(&found, 0);
    if (next <= ino || !entry_get(cache, next, entry))
        store_damaged("the entries are out of order");
    return true;
}

bool entry_next_clean(struct cache *cache, struct entry *entry)
{
    MDB_val found, value;
    struct key key;

    key_start(&key, entry->used);
    key_add(&key, entry->ino);
    return store_after(cache, TABLE_AGES, &key, 0, &found, &value) &&
           entry_get(cache, key_number(&found, 1), entry);
}

uint64_t entry_with_id(struct cache *cache, uint64_t id)
{
    uint64_t ino = 0;
    struct key key;

    key_start(&key, id);
    store_read(cache, TABLE_IDS, &key, &ino, sizeof ino);
    return ino;
}

void entry_count_all(struct cache *cache)
{
    for (struct entry entry = {0}; entry_next(cache, entry.ino, &entry);)
        count(&cache->totals, &entry, 1);
}

static const struct key *blob_key(struct key *key, enum blob kind, uint64_t ino)
{
    key_start(key, kind);
    key_add(key, ino);
    return key;
}

void *blob_get(struct cache *cache, enum blob kind, uint64_t ino, size_t *size)
{
    struct key key;
    MDB_val value;

    if (!store_get(cache, TABLE_BLOBS, blob_key(&key, kind, ino), &value))
        return NULL;
    if (size)
        *size = value.mv_size;
    return memcpy(must(calloc(1, value.mv_size + 1)), value.mv_data, value.mv_size);
}

void blob_put(struct cache *cache, enum blob kind, uint64_t ino, const void *bytes, size_t size)
{
    struct key key;

    store_put(cache, TABLE_BLOBS, blob_key(&key, kind, ino), bytes, size);
    invariant_note(cache, ino);
}

void blob_delete(struct cache *cache, enum blob kind, uint64_t ino)
{
    struct key key;
    MDB_val value;

    /* LMDB copies the page even where it finds nothing to delete. */
    if (!store_get(cache, TABLE_BLOBS, blob_key(&key, kind, ino), &value))
        return;
    store_delete(cache, TABLE_BLOBS, &key);
    invariant_note(cache, ino);
}

uint64_t blob_next(struct cache *cache, enum blob kind, uint64_t ino)
{
    MDB_val found, value;
    struct key key;

    if (!store_after(cache, TABLE_BLOBS, blob_key(&key, kind, ino), sizeof ino, &found, &value))
        return 0;
    return key_number(&found, 1);
}
