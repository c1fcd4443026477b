/* What happens to an entry when nothing uses it any more. */
#include "stage/inode/internal.h"

/* It keeps its inode number: a log that many nodes append to would otherwise change under every
 * open. */
void entry_renew_log(struct inodes *inodes, struct entry *entry)
{
    body_drop(inodes->cache, entry);
    entry_log_agrees(entry);
    entry->size = entry->sent = entry->seen.size;
    entry->mtime = entry->seen.mtime;
    kernel_drop_attributes(inodes, entry->ino);
}

void entry_reap(struct inodes *inodes, uint64_t ino)
{
    struct open_file *file = open_file_find(inodes, ino);
    struct entry entry;

    if (file)
        open_file_may_evict(file);
    if (file || !entry_get(inodes->cache, ino, &entry))
        return;
    if (entry.flags & ENTRY_PINNED) {
        entry_body_unpinned(&entry);
        entry_put(inodes->cache, &entry);
    }
    if (entry.flags & ENTRY_DIVERGED && entry_follows_origin(inodes, &entry)) {
        entry_renew_log(inodes, &entry);
        entry_put(inodes->cache, &entry);
    }
    if (entry.names || entry.flags & ENTRY_INTENT)
        return;
    if (kernel_knows(inodes, ino) || entry_is_there(inodes->cache, ino)) {
        body_drop(inodes->cache, &entry);
        entry_put(inodes->cache, &entry);
    } else {
        entry_delete(inodes->cache, ino);
    }
}

void kernel_forget(struct inodes *inodes, uint64_t ino, uint64_t references)
{
    if (map_get(&inodes->references, ino).number > references) {
        map_put(&inodes->references, ino)->number -= references;
        return;
    }
    map_remove(&inodes->references, ino);
    map_remove(&inodes->leases, ino);
    map_remove(&inodes->own_leases, ino);
    map_remove(&inodes->listings, ino);
    map_remove(&inodes->read, ino);
    entry_reap(inodes, ino);
}
