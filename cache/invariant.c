/* What every committed entry satisfies. A kill can follow any commit, so recovery relies on it. */
#include <inttypes.h>
#include <sys/stat.h>

#include "cache/store.h"
#include "util/check.h"
#include "util/cleanup.h"
#include "util/text.h"

#define OF_FILES                                                                                   \
    (ENTRY_BODY | ENTRY_WRITING | ENTRY_REWRITTEN | ENTRY_SPILLED | ENTRY_APPENDED |               \
     ENTRY_FROM_PACK | ENTRY_ARCHIVE)
#define OF_DIRECTORIES (ENTRY_LISTED | ENTRY_EVICTED | ENTRY_LOST | ENTRY_OWN_MTIME)

static const struct {
    uint32_t flag, needs, excludes;
    const char *fault;
} flag_rules[] = {
    {ENTRY_REWRITTEN, ENTRY_DIRTY, 0, "it is rewritten, but not dirty"},
    {ENTRY_PASSED, ENTRY_WRITING | ENTRY_BODY, 0, "the kernel writes to it, but it is not open"},
    {ENTRY_MAPPED, ENTRY_PASSED, 0, "it is mapped, but not by passthrough"},
    {ENTRY_PINNED, ENTRY_BODY, 0, "it is pinned, but has no body"},
    {ENTRY_PACKED, 0, ENTRY_CHANGES, "it counts as packed, but has changed since"},
    {ENTRY_UNSTATED, 0, ENTRY_CHANGES | ENTRY_BODY, "it is in use, but was never examined"},
};

static const char *flags_fault(const struct entry *entry)
{
    for (size_t i = 0; i < COUNT(flag_rules); i++)
        if (entry->flags & flag_rules[i].flag &&
            (flag_rules[i].needs & ~entry->flags || flag_rules[i].excludes & entry->flags))
            return flag_rules[i].fault;
    if (entry->flags & OF_FILES && !S_ISREG(entry->mode))
        return "it is no file, but has a file's flags";
    if (entry->flags & (S_ISDIR(entry->mode) ? ENTRY_DIRTY : OF_DIRECTORIES))
        return "its flags and its type disagree on whether it is a directory";
    return entry->flags & ENTRY_DETACHED && entry->names ? "it is detached, but has a name" : NULL;
}

static bool has_blob(struct cache *cache, enum blob kind, uint64_t ino)
{
    return blob_next(cache, kind, ino - 1) == ino;
}

const char *entry_fault(struct cache *cache, const struct entry *entry)
{
    uint32_t names = (entry->ino == ROOT) + links_count(cache, entry->ino, LINKS_HERE);
    struct range gap;

    if (names != entry->names)
        return "the number of its names is wrong";
    if (has_blob(cache, BLOB_INTENT, entry->ino) != !!(entry->flags & ENTRY_INTENT))
        return "its flags and its intent disagree";
    if (has_blob(cache, BLOB_WITHHELD, entry->ino) != !!(entry->flags & ENTRY_WITHHELD))
        return "its flags and the reason to withhold it disagree";
    if (entry->flags & (ENTRY_PACKED | ENTRY_FROM_PACK) && !has_blob(cache, BLOB_PACK, entry->ino))
        return "it is packed, but in no archive";
    if (!(entry->flags & ENTRY_BODY) && (entry->stored || gap_next(cache, entry->ino, 0, &gap)))
        return "it has no body, but takes space or has gaps";
    return flags_fault(entry);
}

void invariant_check(struct cache *cache)
{
    struct entry entry;

    map_each (slot, &cache->touched) {
        const char *fault = entry_get(cache, slot->key, &entry) ? entry_fault(cache, &entry) : NULL;
        CHECK(!fault, text_format("entry %" PRIu64 " (flags %#x) is committed, and %s", entry.ino,
                                  entry.flags, fault));
    }
    map_clear(&cache->touched);
}

void cache_check_commits(struct cache *cache)
{
    cache->checked = true;
}
