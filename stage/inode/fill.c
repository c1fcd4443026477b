/* Filling gaps. One is removed only after all of its bytes are in the body. */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/inode/internal.h"
#include "util/file.h"

void fill_begin(struct inodes *inodes, struct fill *fill, const struct entry *entry,
                struct range range)
{
    *fill = (struct fill){open_file_hold(inodes, entry), range};
    LIST_INSERT_HEAD(&fill->file->fills, fill, of_file);
    inodes->usage.incoming += range.end - range.start;
}

static bool all_zeros(const char *bytes, size_t size)
{
    return !*bytes && !memcmp(bytes, bytes + 1, size - 1);
}

/* Zeros become holes, so that a sparse file is still one when it goes back. */
static int store(int fd, const char *bytes, size_t size, uint64_t offset)
{
    for (size_t start = 0, end; start < size; start = end) {
        bool hole = size - start >= LEAST_HOLE && all_zeros(bytes + start, LEAST_HOLE);
        for (end = start + LEAST_HOLE;
             end + LEAST_HOLE <= size && all_zeros(bytes + end, LEAST_HOLE) == hole;)
            end += LEAST_HOLE;
        end = MIN(end, size);
        if (hole && !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                               (off_t)(offset + start), (off_t)(end - start)))
            continue;
        int rc = file_write_at(fd, bytes + start, end - start, offset + start);
        if (rc)
            return rc;
    }
    return 0;
}

int fill_store(struct fill *fill, const void *bytes, size_t size, uint64_t offset)
{
    pthread_rwlock_rdlock(&fill->file->io);
    int rc = fill->cancelled ? -ECANCELED : store(fill->file->fd, bytes, size, offset);
    pthread_rwlock_unlock(&fill->file->io);
    return rc;
}

void fill_end(struct fill *fill, bool filled)
{
    struct open_file *file = fill->file;
    struct inodes *inodes = file->inodes;
    struct entry entry;

    LIST_REMOVE(fill, of_file);
    inodes->usage.incoming -= fill->range.end - fill->range.start;
    if (!entry_load(inodes, file->ino, &entry))
        return;
    if (filled && !fill->cancelled)
        gap_remove(inodes->cache, entry.ino, fill->range);
    bool had_gaps = !TAKE_AS(file->complete, entry_complete(inodes->cache, &entry));
    /* From now on, recovery would take the body's mtime for that of a write. */
    if (had_gaps && file->complete && file->writers)
        open_file_stamp(file);
    open_file_measure(file, &entry);
    entry.used = clock_now();
    entry_put(inodes->cache, &entry);
}

void fills_cancel(struct open_file *file, struct range range)
{
    struct fill *fill;

    LIST_FOREACH (fill, &file->fills, of_file)
        if (fill->range.start < range.end && range.start < fill->range.end)
            fill->cancelled = true;
}

struct fill *fill_covering(struct open_file *file, struct range *range, unsigned *count)
{
    struct fill *fill, *found = NULL;

    *count = 0;
    LIST_FOREACH (fill, &file->fills, of_file) {
        if (fill->cancelled)
            continue;
        ++*count;
        if (fill->range.start > range->start)
            range->end = MIN(range->end, fill->range.start);
        else if (fill->range.end > range->start)
            found = fill;
    }
    return found;
}

struct fill *fill_oldest(struct open_file *file)
{
    struct fill *fill, *oldest = NULL;

    LIST_FOREACH (fill, &file->fills, of_file)
        oldest = fill;
    return oldest;
}

void fills_stop(struct open_file *file)
{
    fills_cancel(file, (struct range){0, UINT64_MAX});
    open_file_drain(file);
}
