/* A directory that is renamed before its flush takes along what other nodes have put under its old
 * name. Where the origin could not be asked in time, its flush asks, and reports what is left
 * there.
 */
#include <string.h>

#include "stage/flush/op.h"

void flush_check_old_name(struct flusher *flusher, uint64_t ino)
{
    auto_free char *path = entry_path(flusher->cache, ino, HERE);
    auto_free char *earlier = blob_get(flusher->cache, BLOB_OLD_NAME, ino, NULL);

    if (path && !earlier)
        blob_put(flusher->cache, BLOB_OLD_NAME, ino, path, strlen(path));
}

static char *load(struct flusher *flusher, uint64_t ino)
{
    LOCKED(flusher->core);
    return blob_get(flusher->cache, BLOB_OLD_NAME, ino, NULL);
}

/* An entry that is older than the one that had the name can only have been moved there by us. */
static bool is_ours(struct flusher *flusher, const char *path, uint64_t renamed)
{
    struct entry entry;

    return entry_get(flusher->cache, entry_at(flusher->cache, path), &entry) &&
           (entry.ino < renamed || entry.flags & ENTRY_INTENT ||
            (entry.flags & ENTRY_OWN_MTIME && entry.seen.mode));
}

int old_name_check(const struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    struct origin *origin = flusher->core->config.origin;
    auto_free char *path = load(flusher, op->ino);
    struct origin_stat st;

    int rc = path ? origin->ops->stat(origin, path, &st) : 0;
    if (!path || (rc && !failure_lasts(rc)))
        return rc;
    LOCKED(flusher->core);
    blob_delete(flusher->cache, BLOB_OLD_NAME, op->ino);
    if (rc || !S_ISDIR(st.version.mode) || is_ours(flusher, path, op->ino) ||
        !strcmp(path, op->claim.to))
        return 0;
    auto_free char *text = text_format("it was renamed to %s while the origin did not answer; what "
                                       "other nodes have put in it is still under this name",
                                       op->claim.to);
    flush_conflict(flusher, op->ino, path, text);
    return 0;
}
