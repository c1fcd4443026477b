/* Versions that came too early to be trusted. Where times are whole seconds, a file can be written
 * again with no change to its version for as long as that second lasts. So bytes that were read or
 * written that early are compared with the origin's before the version is relied on.
 */
#include "stage/inode/internal.h"

/* This is the stored format of BLOB_UNSETTLED. */
struct unsettled {
    struct version version;
    uint64_t digest;
};

bool version_unsettled(const struct core *core, const struct version *version, int64_t time,
                       bool ours)
{
    bool coarse = version->id ? version->stamp % SECOND == 0 : origin_can(core, ORIGIN_WEAK_STAMPS);
    /* Our own flush has just moved the ctime, but any write would move an mtime that is older. */
    int64_t changed =
        version->id && version->stamp && !ours ? (int64_t)version->stamp : version->mtime;

    return S_ISREG(version->mode) && version->size && coarse && version->mtime % SECOND == 0 &&
           time < clock_after(changed, UNSETTLED_SPAN);
}

void unsettled_note(struct cache *cache, const struct entry *entry, uint64_t digest)
{
    blob_put(cache, BLOB_UNSETTLED, entry->ino, &(struct unsettled){entry->seen, digest},
             sizeof(struct unsettled));
}

void unsettled_clear(struct cache *cache, uint64_t ino)
{
    blob_delete(cache, BLOB_UNSETTLED, ino);
}

bool unsettled_find(struct cache *cache, const struct entry *entry, uint64_t *digest)
{
    size_t size = 0;

    if (!S_ISREG(entry->mode) || entry->seen.mtime % SECOND)
        return false;
    auto_free struct unsettled *stored = blob_get(cache, BLOB_UNSETTLED, entry->ino, &size);
    if (size != sizeof *stored || stored->version.size != entry->seen.size ||
        stored->version.mtime != entry->seen.mtime)
        return false;
    if (digest)
        *digest = stored->digest;
    return true;
}
