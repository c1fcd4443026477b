/* An open file's life, and keeping its entry in step with its body. */
#include <fcntl.h>
#include <string.h>

#include "stage/inode/internal.h"

struct open_file *open_file_hold(struct inodes *inodes, const struct entry *entry)
{
    struct map_slot *slot = map_put(&inodes->files, entry->ino);
    struct open_file *file = slot->pointer;

    if (!file) {
        slot->pointer = file = NEW(struct open_file);
        *file = (struct open_file){inodes,
                                   entry->ino,
                                   .fd = -1,
                                   .size = entry->size,
                                   .mtime = entry->mtime,
                                   .stored = entry->stored,
                                   .cursor = NO_CURSOR};
        pthread_rwlock_init(&file->io, NULL);
        pthread_mutex_init(&file->permits.turn, NULL);
    }
    permit_end_writes(file);
    file->holders++;
    return file;
}

void open_file_release(struct open_file *file)
{
    struct inodes *inodes = file->inodes;
    uint64_t ino = file->ino;

    if (--file->holders) {
        open_file_may_evict(file);
        return;
    }
    open_file_drain(file);
    open_file_unlist(file);
    inodes->usage.unmeasured -= file->unmeasured;
    map_remove(&inodes->files, ino);
    if (file->noted_read && !kernel_knows(inodes, ino))
        map_remove(&inodes->read, ino);
    cleanup_close(&file->fd);
    pthread_rwlock_destroy(&file->io);
    pthread_mutex_destroy(&file->permits.turn);
    free(file);
    entry_reap(inodes, ino);
}

void open_file_count_opens(struct open_file *file, int step)
{
    file->opens += step;
}

void open_file_count_rewriters(struct open_file *file, int step)
{
    file->rewriters += step;
}

void open_file_count_keepers(struct open_file *file, int step)
{
    file->keepers += step;
    if (step < 0)
        open_file_may_evict(file);
}

void open_file_set_last_dir(struct inodes *inodes, uint64_t ino, uint64_t dir)
{
    struct open_file *file = open_file_find(inodes, ino);

    if (file)
        file->last_dir = dir;
}

void open_file_set_mtime(struct inodes *inodes, uint64_t ino, int64_t mtime)
{
    struct open_file *file = open_file_find(inodes, ino);

    if (!file || !file->writers)
        return;
    file->mtime = mtime;
    open_file_stamp(file);
}

void open_file_adopt_mtime(struct inodes *inodes, uint64_t ino, int64_t mtime)
{
    struct open_file *file = open_file_find(inodes, ino);

    if (file)
        file->mtime = mtime;
    kernel_drop_attributes(inodes, ino);
}

int open_file_body(struct open_file *file, struct entry *entry)
{
    if (file->fd >= 0 || file->direct)
        return file->direct ? -EBUSY : 0;
    bool exists = entry->flags & ENTRY_BODY;
    auto_close int fd = exists ? body_open(file->inodes->cache, entry->ino, O_RDWR)
                               : body_create(file->inodes->cache, entry->ino);
    if (fd < 0)
        return fd == -ENOENT ? -EIO : fd;
    if (!exists) {
        if (entry->size && ftruncate(fd, (off_t)entry->size) < 0)
            return -errno;
        gap_add(file->inodes->cache, entry->ino, (struct range){0, entry->size});
        entry_body_made(entry);
        entry->used = clock_now();
        entry_put(file->inodes->cache, entry);
    }
    file->fd = TAKE_FD(fd);
    file->complete = entry_complete(file->inodes->cache, entry);
    return 0;
}

void open_file_measure(struct open_file *file, struct entry *entry)
{
    struct stat st;

    permit_end_writes(file);
    if (file->fd < 0 || fstat(file->fd, &st) < 0)
        return;
    file->stored = entry->stored = 512 * (uint64_t)st.st_blocks;
    file->inodes->usage.unmeasured -= TAKE_AS(file->unmeasured, 0);
}

void open_files_measure(struct inodes *inodes)
{
    struct entry entry;

    for (struct open_file *file; (file = open_files_next_grown(inodes));) {
        if (!file->unmeasured || !entry_load(inodes, file->ino, &entry))
            continue;
        open_file_drain(file);
        open_file_measure(file, &entry);
        entry_put(inodes->cache, &entry);
        cache_checkpoint(inodes->cache);
    }
}

/* A writer that has filled a gap cannot remove it before it has the lock again. Whoever drains
 * does so for it, since it goes on to rely on the gaps. */
void open_file_drain(struct open_file *file)
{
    struct fill *fill;

    permit_end_writes(file);
    file->permits.read = false;
    pthread_rwlock_wrlock(&file->io);
    pthread_rwlock_unlock(&file->io);
    LIST_FOREACH (fill, &file->fills, of_file)
        if (atomic_exchange(&fill->written, false))
            gap_remove(file->inodes->cache, file->ino, fill->range);
}

void open_file_add_writer(struct open_file *file, struct entry *entry)
{
    if (file->writers++)
        return;
    file->size = entry->size;
    file->mtime = entry->mtime;
    file->dirty = false;
    open_file_note_read(file);
    if (entry->flags & ENTRY_BODY && !open_file_body(file, entry))
        open_file_stamp(file);
    entry_writing_began(entry);
    entry_put(file->inodes->cache, entry);
}

/* The entry is committed first: recovery takes an open file's mtime from its body. */
static void trim(struct open_file *file, struct entry *entry)
{
    struct stat st;

    entry_put(file->inodes->cache, entry);
    cache_commit(file->inodes->cache);
    open_file_drain(file);
    if (fstat(file->fd, &st) < 0 || ftruncate(file->fd, st.st_size) < 0)
        log_debug("cannot trim a body: %s", strerror(errno));
}

void open_file_drop_writer(struct open_file *file, struct entry *entry)
{
    if (--file->writers) {
        file->inodes->events.closed(file->inodes->events.context, entry);
        return;
    }
    entry_writing_ended(entry);
    file->outdated = false;
    if (TAKE_AS(file->ahead, false))
        trim(file, entry);
    open_file_measure(file, entry);
    entry->used = clock_now();
    entry_put(file->inodes->cache, entry);
    file->inodes->events.closed(file->inodes->events.context, entry);
}

void open_file_created(struct open_file *file, const struct entry *entry)
{
    file->dirty = true;
    file->sent = entry->sent;
}

void open_file_dirty(struct open_file *file, struct call *call, struct entry *entry,
                     struct range range)
{
    struct cache *cache = file->inodes->cache;
    bool listed = changes_listed(cache, entry);

    if (range.start < entry->sent && !(entry->flags & ENTRY_REWRITTEN)) {
        struct rule rule = entry_rule(file->inodes->core, entry);
        changes_unlist(cache, entry->ino);
        listed = rule_overwrites(file->inodes->core, &rule);
    }
    if (TAKE_AS(file->outdated, false))
        entry_diverged(entry);
    if (range.start < entry->sent && listed)
        changes_add(cache, entry, range);
    entry_bytes_changed(entry, range.start);
    file->sent = entry->flags & ENTRY_REWRITTEN && !listed ? 0 : entry->sent;
    file->dirty = true;
    file->inodes->events.written(file->inodes->events.context, call, entry);
}

void open_file_stamp(struct open_file *file)
{
    /* Allocating ahead would show as a write. */
    file->growing = false;
    if (file->ahead)
        open_file_drain(file);
    if (file->fd >= 0)
        futimens(file->fd, (struct timespec[2]){{.tv_nsec = UTIME_OMIT}, {0}});
    file->body_mtime = 0;
}

void open_file_look(struct open_file *file)
{
    struct entry entry;
    struct stat st;

    if (!file->passthrough.silent || fstat(file->fd, &st) < 0)
        return;
    int64_t mtime = clock_from_timespec(st.st_mtim);
    uint64_t size = file->size, stored = 512 * (uint64_t)st.st_blocks;
    if (mtime == file->body_mtime && size == (uint64_t)st.st_size && !file->passthrough.mapped)
        return;
    if (mtime != file->body_mtime)
        file->mtime = file->body_mtime = mtime;
    file->size = st.st_size;
    if (stored > file->stored + file->unmeasured) {
        open_file_expect_growth(file);
        open_file_grow(file, stored - file->stored - file->unmeasured);
    }
    uint64_t offset = file->passthrough.overwriters ? 0 : size;
    if ((!file->dirty || offset < file->sent) && entry_load(file->inodes, file->ino, &entry))
        open_file_dirty(file, NULL, &entry, (struct range){offset, UINT64_MAX});
    file->inodes->events.grew(file->inodes->events.context);
}

void open_file_begin_flush(struct open_file *file, struct entry *entry)
{
    open_file_drain(file);
    open_file_look(file);
    if (file->passthrough.silent)
        open_file_stamp(file);
    entry_load(file->inodes, file->ino, entry);
    open_file_measure(file, entry);
    file->dirty = false;
}

bool open_file_extend(struct open_file *file, struct entry *entry, uint64_t size)
{
    open_file_drain(file);
    if (file->passthrough.on || entry->flags & ENTRY_DIVERGED || open_file_body(file, entry) < 0 ||
        ftruncate(file->fd, (off_t)size) < 0)
        return false;
    gap_add(file->inodes->cache, entry->ino, (struct range){entry->size, size});
    file->complete = false;
    return true;
}
