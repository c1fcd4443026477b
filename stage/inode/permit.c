/* Reads and writes without the stage's lock; see struct permits. */
#include <fcntl.h>

#include "stage/inode/internal.h"
#include "util/file.h"

#define LARGE_WRITE (64 * KIB)
#define LARGE_FILE (8 * MIB)

uint64_t permit_growth(struct inodes *inodes, uint64_t bytes, bool ahead)
{
    inodes->allocates_ahead = ahead;
    return TAKE_AS(inodes->spare_given, bytes) - atomic_exchange(&inodes->spare, bytes);
}

/* Returns true with a share in `io`. A call without the permit keeps off that lock, so that a drain
 * cannot starve. */
static bool enter(struct open_file *file, const atomic_bool *permit)
{
    if (!*permit)
        return false;
    pthread_rwlock_rdlock(&file->io);
    if (*permit)
        return true;
    pthread_rwlock_unlock(&file->io);
    return false;
}

bool permit_read(struct open_file *file, void *buffer, size_t size, uint64_t offset,
                 ssize_t *result)
{
    if (!enter(file, &file->permits.read))
        return false;
    file->cursor = offset;
    *result = file_read_at(file->fd, buffer, size, offset);
    pthread_rwlock_unlock(&file->io);
    return true;
}

static bool take_spare(struct inodes *inodes, uint64_t bytes)
{
    for (uint64_t spare = inodes->spare; spare >= bytes;)
        if (atomic_compare_exchange_weak(&inodes->spare, &spare, spare - bytes))
            return true;
    return false;
}

static bool admit_write(struct open_file *file, size_t size, bool append, uint64_t *offset)
{
    uint64_t start = append ? file->size : *offset;
    struct range range = {start, start + size};

    if (range.end > MOST_SIZE || !contents_ready(file, range) || file->unmeasured >= MEASURE_EVERY)
        return false;
    uint64_t room = contents_growth(file, range);
    if (room && !take_spare(file->inodes, room))
        return false;
    contents_note_write(file, range);
    open_file_grow(file, room);
    *offset = start;
    return true;
}

bool permit_write(struct open_file *file, const void *bytes, size_t size, bool append,
                  uint64_t *offset, ssize_t *result)
{
    if (!enter(file, &file->permits.write))
        return false;
    pthread_mutex_lock(&file->permits.turn);
    bool admitted = file->permits.write && admit_write(file, size, append, offset);
    pthread_mutex_unlock(&file->permits.turn);
    if (admitted)
        *result = contents_store(file, bytes, size, *offset);
    else
        pthread_rwlock_unlock(&file->io);
    return admitted;
}

/* Most of a large write's time goes to allocating pages, first in the kernel's cache and then in
 * the body. So the body's pages for the next one are allocated while the writer is getting its own.
 */
void permit_allocate_ahead(struct open_file *file, size_t size, void (*answer)(void *context),
                           void *context)
{
    if (size < LARGE_WRITE || !file->inodes->allocates_ahead ||
        !enter(file, &file->permits.write)) {
        answer(context);
        return;
    }
    pthread_mutex_lock(&file->permits.turn);
    uint64_t end = file->permits.write && file->growing ? file->size : 0;
    if (end >= LARGE_FILE)
        file->ahead = true;
    pthread_mutex_unlock(&file->permits.turn);
    /* The handle may be closed from here on. The share in `io` keeps the file. */
    answer(context);
    if (end >= LARGE_FILE)
        fallocate(file->fd, FALLOC_FL_KEEP_SIZE, (off_t)end, (off_t)size);
    pthread_rwlock_unlock(&file->io);
}
