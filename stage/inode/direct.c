/* Open files whose bytes are only at the origin. The entry has no body and no writer meanwhile, and
 * stands for the origin's file however that changes. */
#include "stage/inode/internal.h"

int open_file_begin_direct(struct open_file *file, struct entry *entry)
{
    if (entry->flags & (ENTRY_DIRTY | ENTRY_INTENT | ENTRY_SPILLED) || !entry->seen.mode)
        return -EBUSY;
    if (file->passthrough.on || !source_is_plain(entry))
        return -EOPNOTSUPP;
    if (!LIST_EMPTY(&file->fills) || file->keepers)
        return -EAGAIN;
    open_file_drain(file);
    cleanup_close(&file->fd);
    file->fd = -1;
    file->inodes->usage.unmeasured -= TAKE_AS(file->unmeasured, 0);
    file->stored = 0;
    file->direct = true;
    file->ahead = file->evicted = file->complete = file->outdated = false;
    file->writers = file->rewriters = 0;
    entry_writing_ended(entry);
    entry_log_agrees(entry);
    body_drop(file->inodes->cache, entry);
    unsettled_clear(file->inodes->cache, entry->ino);
    entry_put(file->inodes->cache, entry);
    return 0;
}

void open_file_end_direct(struct open_file *file, unsigned writers, unsigned rewriters,
                          bool outdated)
{
    struct entry entry;

    file->direct = false;
    if (!writers || !entry_get(file->inodes->cache, file->ino, &entry))
        return;
    open_file_add_writer(file, &entry);
    file->writers = writers;
    file->rewriters = rewriters;
    file->outdated = outdated;
}

void learn_direct(struct open_file *file, const struct origin_stat *st, int64_t time)
{
    struct inodes *inodes = file->inodes;
    struct entry entry;

    if (!entry_get(inodes->cache, file->ino, &entry) || file->stated > time ||
        !version_same_id(&entry.seen, &st->version))
        return;
    int64_t set_here = entry.mtime;
    learn_attributes(&entry, st);
    if (entry.flags & ENTRY_NEW_MTIME)
        entry.mtime = set_here;
    file->stated = time;
    entry_put(inodes->cache, &entry);
}

void kernel_drop_pages(struct inodes *inodes, uint64_t ino)
{
    if (inodes->kernel.drop_pages)
        inodes->kernel.drop_pages(inodes->kernel.context, ino);
}

void kernel_store_byte(struct inodes *inodes, uint64_t ino, uint64_t offset, char byte)
{
    if (inodes->kernel.store_byte)
        inodes->kernel.store_byte(inodes->kernel.context, ino, offset, byte);
}

bool learn_direct_name(struct inodes *inodes, struct entry *entry, const struct origin_stat *st,
                       int64_t time)
{
    if (!st || !S_ISREG(st->version.mode) || !version_same_id(&entry->seen, &st->version))
        return false;
    entry->checked = time;
    entry_put(inodes->cache, entry);
    learn_direct(open_file_find(inodes, entry->ino), st, time);
    return true;
}
