/* Loading and making entries. */
#include <fcntl.h>

#include "stage/inode/internal.h"

/* A read lease is refused while anybody has the body open for writing, as a mapping does. */
bool body_has_writer(int probe)
{
    bool refused = fcntl(probe, F_SETLEASE, F_RDLCK) < 0 && errno == EAGAIN;

    fcntl(probe, F_SETLEASE, F_UNLCK);
    return refused;
}

bool passthrough_outlives(struct cache *cache, const struct entry *entry)
{
    auto_close int probe =
        entry->flags & ENTRY_PASSED ? body_open(cache, entry->ino, O_RDONLY) : -1;

    return probe >= 0 && body_has_writer(probe);
}

/* What a dead daemon's writers left in the body. A cleared mtime says that the entry's holds, and
 * so do gaps: a fetch moves the body's. */
static void read_body(struct inodes *inodes, struct entry *entry)
{
    auto_close int fd = body_open(inodes->cache, entry->ino, O_PATH);
    struct stat st;

    if (fd < 0 || fstat(fd, &st) < 0)
        return;
    int64_t mtime = clock_from_timespec(st.st_mtim);
    if (entry->flags & ENTRY_MAPPED || passthrough_outlives(inodes->cache, entry) ||
        (entry->flags & ENTRY_PASSED && (mtime || entry->size != (uint64_t)st.st_size)))
        entry_bytes_changed(entry, entry->flags & ENTRY_MAPPED ? 0 : UINT64_MAX);
    if (mtime && entry->flags & ENTRY_DIRTY && entry_complete(inodes->cache, entry))
        entry->mtime = mtime;
    entry->size = st.st_size;
    entry->stored = 512 * (uint64_t)st.st_blocks;
}

bool entry_load(struct inodes *inodes, uint64_t ino, struct entry *entry)
{
    if (!ino || !entry_get(inodes->cache, ino, entry))
        return false;
    const struct open_file *file =
        entry->flags & ENTRY_WRITING ? open_file_find(inodes, ino) : NULL;
    if (!file && entry->flags & ENTRY_WRITING && entry->flags & ENTRY_BODY)
        read_body(inodes, entry);
    if (file && (file->mtime != entry->mtime || file->size != entry->size)) {
        entry->size = file->size;
        entry->mtime = file->mtime;
        entry->ctime = file->mtime > entry->ctime ? file->mtime : entry->ctime;
    }
    return true;
}

struct entry entry_new(struct inodes *inodes, uint32_t mode, uid_t uid, gid_t gid)
{
    int64_t now = clock_wall();

    inodes->events.entry_added(inodes->events.context);
    return (struct entry){.ino = cache_new_number(inodes->cache),
                          .mode = mode,
                          .uid = uid,
                          .gid = gid,
                          .atime = now,
                          .mtime = now,
                          .ctime = now,
                          .checked = LONG_AGO};
}
