/* Which ranges of a body have been overwritten. */
#include <sys/param.h>

#include "cache/store.h"

#define BLOCK 4096

static const struct range everything = {0, UINT64_MAX};

static bool has_any(struct cache *cache, uint64_t set)
{
    return gap_next(cache, set, 0, &(struct range){0});
}

static void add_all(struct cache *cache, uint64_t from, uint64_t to)
{
    for (struct range range = {0}; gap_next(cache, from, range.end, &range);)
        gap_add(cache, to, range);
}

bool changes_listed(struct cache *cache, const struct entry *entry)
{
    return entry->flags & ENTRY_REWRITTEN && has_any(cache, CHANGED(entry->ino));
}

void changes_add(struct cache *cache, const struct entry *entry, struct range range)
{
    range.start = range.start / BLOCK * BLOCK;
    range.end = roundup(MIN(range.end, entry->sent), BLOCK);
    if (cache_full(cache))
        changes_unlist(cache, entry->ino);
    else
        gap_add(cache, CHANGED(entry->ino), range);
}

void changes_unlist(struct cache *cache, uint64_t ino)
{
    gap_remove(cache, CHANGED(ino), everything);
}

void changes_take(struct cache *cache, const struct entry *entry, bool all)
{
    uint64_t ino = entry->ino;

    if (changes_listed(cache, entry))
        add_all(cache, CHANGED(ino), TAKEN(ino));
    else if (all)
        gap_add(cache, TAKEN(ino), (struct range){0, entry->sent});
    changes_unlist(cache, ino);
    for (struct range gap = {0}; gap_next(cache, ino, gap.end, &gap);)
        gap_remove(cache, TAKEN(ino), gap);
}

bool changes_next_taken(struct cache *cache, uint64_t ino, uint64_t offset, struct range *range)
{
    return gap_next(cache, TAKEN(ino), offset, range);
}

void changes_end(struct cache *cache, const struct entry *entry, bool returned)
{
    uint64_t ino = entry->ino;

    if (returned && !has_any(cache, TAKEN(ino)))
        changes_unlist(cache, ino);
    else if (returned && (!(entry->flags & ENTRY_REWRITTEN) || changes_listed(cache, entry)))
        add_all(cache, TAKEN(ino), CHANGED(ino));
    gap_remove(cache, TAKEN(ino), everything);
}
