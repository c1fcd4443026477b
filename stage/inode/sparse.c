/* Files that may have holes in what is not fetched. Programs look for holes only in a file that
 * occupies less than its size, so that much is kept of the origin's copy.
 */
#include <sys/param.h>

#include "stage/inode/internal.h"

void sparse_learn(struct cache *cache, const struct entry *entry, const struct origin_stat *st)
{
    if (!S_ISREG(entry->mode) || st->version.size < LEAST_HOLE)
        return;
    if (st->unallocated < LEAST_HOLE)
        blob_delete(cache, BLOB_SPARSE, entry->ino);
    else if (st->unallocated != sparse_bytes(cache, entry))
        blob_put(cache, BLOB_SPARSE, entry->ino, &st->unallocated, sizeof st->unallocated);
}

/* Some is left, since programs take a file with no blocks for one hole, without looking. */
uint64_t sparse_bytes(struct cache *cache, const struct entry *entry)
{
    size_t size = 0;

    if (!S_ISREG(entry->mode) || entry->size < LEAST_HOLE)
        return 0;
    auto_free uint64_t *bytes = blob_get(cache, BLOB_SPARSE, entry->ino, &size);
    return size == sizeof *bytes ? MIN(*bytes, entry->size - LEAST_HOLE / 2) : 0;
}
