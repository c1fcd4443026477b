/* Loading and making entries, and taking over those of a dead daemon. */
#include <fcntl.h>
#include <sys/param.h>

#include "stage/inode/internal.h"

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
        entry->flags & ENTRY_WRITING ? map_get(&inodes->files, ino).pointer : NULL;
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

static void finish_truncation(struct inodes *inodes, struct entry *entry)
{
    size_t bytes = 0;
    auto_free uint64_t *size = blob_get(inodes->cache, BLOB_TRUNCATION, entry->ino, &bytes);
    auto_close int fd = bytes == sizeof *size ? body_open(inodes->cache, entry->ino, O_WRONLY) : -1;

    if (fd >= 0 && !ftruncate(fd, (off_t)*size))
        read_body(inodes, entry);
    blob_delete(inodes->cache, BLOB_TRUNCATION, entry->ino);
}

void entry_take_over(struct inodes *inodes, struct entry *entry)
{
    struct range gap = {0};

    entry->checked = LONG_AGO;
    entry->used = 0;
    if (passthrough_take_over(inodes, entry)) {
        entry_put(inodes->cache, entry);
        return;
    }
    if (entry->flags & ENTRY_WRITING) {
        finish_truncation(inodes, entry);
        gap_remove(inodes->cache, entry->ino, (struct range){entry->size, UINT64_MAX});
        /* In format 1, a truncation may have been recorded and not made. */
        while (gap_next(inodes->cache, entry->ino, gap.end, &gap))
            entry->sent = MAX(entry->sent, gap.end);
    }
    entry_taken_over(entry);
    if ((entry->flags & (ENTRY_BODY | ENTRY_DIRTY | ENTRY_INTENT)) == ENTRY_BODY) {
        auto_close int fd = body_open(inodes->cache, entry->ino, O_PATH);
        struct stat st;
        if (fd == -ENOENT || (fd >= 0 && !fstat(fd, &st) && (uint64_t)st.st_size != entry->size))
            body_drop(inodes->cache, entry);
    }
    entry_put(inodes->cache, entry);
}
