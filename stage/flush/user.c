/* Whose change an entry's is. A root daemon flushes it as that user, so an entry holds the changes
 * of one user at a time: what another has left is flushed before it is changed again.
 */
#include "stage/flush/internal.h"

const struct origin_user *user_stored(struct flusher *flusher, uint64_t ino)
{
    size_t size = 0;
    auto_free struct origin_user *user =
        flusher->has_users ? blob_get(flusher->cache, BLOB_USER, ino, &size) : NULL;

    return size >= sizeof *user && size == user_size(user) ? user_intern(flusher->core, user)
                                                           : NULL;
}

void user_store(struct flusher *flusher, uint64_t ino, const struct origin_user *user)
{
    if (!flusher->has_users || user == user_stored(flusher, ino))
        return;
    if (user)
        blob_put(flusher->cache, BLOB_USER, ino, user, user_size(user));
    else
        blob_delete(flusher->cache, BLOB_USER, ino);
}
