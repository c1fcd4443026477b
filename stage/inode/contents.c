/* Reading and changing a body. The common case needs no transaction, moves its bytes under the open
 * file's lock alone, and gives a permit to the calls that follow.
 *
 * A change is recorded before it is made, and a gap is removed only after it is filled. So a kill
 * at any point leaves a body that is right wherever it claims to be.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/inode/internal.h"
#include "util/file.h"
#include "util/units.h"

#define PAGE (4 * KIB)
#define LONGEST_LINE (64 * KIB)

bool contents_seek_reader(struct open_file *file, uint64_t offset)
{
    file->cursor = offset;
    open_file_note_read(file);
    open_file_may_evict(file);
    return file->fd >= 0 && file->complete;
}

ssize_t contents_read(struct open_file *file, void *buffer, size_t size, uint64_t offset)
{
    int fd = file->fd;

    cache_commit(file->inodes->cache);
    file->permits.read = fd >= 0 && file->complete;
    core_unlock_for(file->inodes->core, &file->io);
    ssize_t n = fd < 0 ? 0 : file_read_at(fd, buffer, size, offset);
    pthread_rwlock_unlock(&file->io);
    return n;
}

bool contents_ready(const struct open_file *file, struct range range)
{
    return file->dirty && file->fd >= 0 && file->complete && range.start >= file->sent;
}

uint64_t contents_growth(const struct open_file *file, struct range range)
{
    uint64_t start = range.start / PAGE * PAGE, end = roundup(range.end, PAGE);

    if (file->stored + file->unmeasured >= file->size || range.start >= file->size)
        start = MAX(start, roundup(file->size, PAGE));
    return end > start ? end - start : 0;
}

int contents_prepare(struct open_file *file, struct range range, uint64_t room)
{
    struct inodes *inodes = file->inodes;
    struct entry entry;

    if (!contents_ready(file, range) || file->unmeasured >= MEASURE_EVERY) {
        int rc = entry_load(inodes, file->ino, &entry) ? open_file_body(file, &entry) : -ESTALE;
        if (rc)
            return rc;
        /* While there are gaps, only the entry keeps the time of a write. */
        if (!file->complete)
            entry.mtime = entry.ctime = file->mtime = clock_wall();
        if (file->unmeasured >= MEASURE_EVERY)
            open_file_measure(file, &entry);
        if (!file->dirty || range.start < file->sent)
            open_file_dirty(file, NULL, &entry, range);
        else
            entry_put(inodes->cache, &entry);
    }
    open_file_expect_growth(file);
    open_file_grow(file, room);
    return 0;
}

/* Commits what was recorded, and returns once nobody else touches the range. */
static void begin_alone(struct open_file *file, struct range range)
{
    cache_commit(file->inodes->cache);
    fills_cancel(file, range);
    open_file_drain(file);
}

static void end_alone(struct open_file *file, struct range filled)
{
    struct entry entry;
    struct stat st;

    if (!fstat(file->fd, &st))
        file->size = st.st_size;
    file->mtime = clock_wall();
    gap_remove(file->inodes->cache, file->ino, filled);
    if (!entry_load(file->inodes, file->ino, &entry))
        return;
    open_file_measure(file, &entry);
    file->complete = entry_complete(file->inodes->cache, &entry);
    entry_put(file->inodes->cache, &entry);
}

static bool over_gap(const struct open_file *file, struct range range)
{
    struct range gap;

    return !file->complete && gap_next(file->inodes->cache, file->ino, range.start, &gap) &&
           gap.start < range.end;
}

/* Readers of the range wait for it as for a fetch, so that none is started over the new bytes. */
static ssize_t write_over_gap(struct open_file *file, const void *bytes, struct range range)
{
    struct inodes *inodes = file->inodes;
    size_t size = range.end - range.start;
    struct entry entry;
    struct fill fill;

    begin_alone(file, range);
    if (cache_full(inodes->cache) || !entry_load(inodes, file->ino, &entry)) {
        core_unlock(inodes->core);
        return -ENOSPC;
    }
    uint64_t old_size = file->size;
    file->size = MAX(file->size, range.end);
    fill_begin(inodes, &fill, &entry, range);
    core_unlock_for(inodes->core, &file->io);
    int rc = file_write_at(file->fd, bytes, size, range.start);
    fill.written = !rc;
    pthread_rwlock_unlock(&file->io);

    LOCKED(inodes->core);
    if (rc && range.end > old_size) {
        open_file_drain(file);
        end_alone(file, (struct range){0});
    }
    fill_end(&fill, fill.written);
    calls_wake(inodes->core, &fill.waiters, 0);
    open_file_release(file);
    return rc ? rc : (ssize_t)size;
}

void contents_note_write(struct open_file *file, struct range range)
{
    file->growing = range.end > file->size && range.start <= file->size;
    file->size = MAX(file->size, range.end);
    if (file->complete)
        file->mtime = clock_wall();
}

ssize_t contents_store(struct open_file *file, const void *bytes, size_t size, uint64_t offset)
{
    ssize_t n = pwrite(file->fd, bytes, size, (off_t)offset);
    int rc = -errno;

    pthread_rwlock_unlock(&file->io);
    if (n == (ssize_t)size)
        return n;
    LOCKED(file->inodes->core);
    open_file_drain(file);
    end_alone(file, (struct range){0});
    return n < 0 ? rc : n;
}

ssize_t contents_write(struct open_file *file, const void *bytes, size_t size, uint64_t offset,
                       bool permit)
{
    struct range range = {offset, offset + size};

    if (over_gap(file, range))
        return write_over_gap(file, bytes, range);
    contents_note_write(file, range);
    cache_commit(file->inodes->cache);
    file->permits.write = permit && file->complete && !file->passthrough.on;
    core_unlock_for(file->inodes->core, &file->io);
    return contents_store(file, bytes, size, offset);
}

static int punch(struct open_file *file, struct range range)
{
    return fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)range.start,
                     (off_t)(range.end - range.start)) < 0
               ? -errno
               : 0;
}

int contents_zero(struct open_file *file, struct range range)
{
    begin_alone(file, range);
    int rc = punch(file, range);
    if (!rc)
        end_alone(file, range);
    return rc;
}

int contents_truncate(struct open_file *file, struct call *call, struct entry *entry, uint64_t size)
{
    struct range rest = {MIN(size, entry->size), UINT64_MAX};
    int rc = open_file_body(file, entry);

    if (rc)
        return rc;
    open_file_dirty(file, call, entry, rest);
    /* Recorded first: an origin's copy that is patched must be cut too. */
    entry->sent = MIN(entry->sent, size);
    if (!file->complete)
        entry->mtime = file->mtime = clock_wall();
    entry_put(file->inodes->cache, entry);
    /* Left uncut by a kill, it would count as changed, and yet depend on the origin's copy. */
    bool recorded = over_gap(file, rest);
    if (recorded)
        blob_put(file->inodes->cache, BLOB_TRUNCATION, entry->ino, &size, sizeof size);
    begin_alone(file, rest);
    rc = ftruncate(file->fd, (off_t)size) < 0 ? -errno : 0;
    if (recorded)
        blob_delete(file->inodes->cache, BLOB_TRUNCATION, entry->ino);
    end_alone(file, rc ? (struct range){0} : rest);
    entry_load(file->inodes, file->ino, entry);
    return rc;
}

off_t contents_seek(struct open_file *file, uint64_t offset, int whence)
{
    struct entry entry;
    struct range gap;

    open_file_look(file);
    if (!entry_load(file->inodes, file->ino, &entry) || offset >= entry.size)
        return -ENXIO;
    int rc = open_file_body(file, &entry);
    if (rc)
        return rc;
    for (;;) {
        off_t found = lseek(file->fd, (off_t)offset, whence);
        rc = -errno;
        if (whence == SEEK_DATA) {
            if (!gap_next(file->inodes->cache, file->ino, offset, &gap) ||
                (found >= 0 && (uint64_t)found < gap.start))
                return found < 0 ? rc : found;
            return (off_t)MAX(gap.start, offset);
        }
        if (found < 0)
            return (off_t)entry.size;
        if (!gap_next(file->inodes->cache, file->ino, found, &gap) || gap.start > (uint64_t)found)
            return found;
        offset = gap.end;
    }
}

uint64_t contents_last_line_end(struct open_file *file, struct range range)
{
    uint64_t start = MAX(range.start, range.end - MIN(range.end, LONGEST_LINE));
    char page[PAGE];

    for (uint64_t end = range.end, at; file->fd >= 0 && end > start; end = at) {
        at = end - MIN(end - start, sizeof page);
        ssize_t n = pread(file->fd, page, end - at, (off_t)at);
        const char *newline = n > 0 ? memrchr(page, '\n', n) : NULL;
        if (newline)
            return at + (newline - page) + 1;
    }
    return start > range.start ? range.end : range.start;
}

void contents_trim(struct open_file *file, const struct entry *entry)
{
    if (!file->writers && ftruncate(file->fd, (off_t)entry->size) < 0)
        log_debug("cannot trim a body: %s", strerror(errno));
}

int contents_give_up_gaps(struct inodes *inodes, struct entry *entry)
{
    struct open_file *file = open_file_hold(inodes, entry);
    int rc = open_file_body(file, entry);

    /* A fetch that failed may have left bytes of another version. */
    for (struct range gap = {0}; !rc && gap_next(inodes->cache, entry->ino, gap.end, &gap);)
        rc = punch(file, gap);
    if (!rc) {
        gap_remove(inodes->cache, entry->ino, (struct range){0, UINT64_MAX});
        source_forget_base(inodes->cache, entry->ino);
        open_file_measure(file, entry);
        entry_put(inodes->cache, entry);
    }
    open_file_release(file);
    return rc;
}

static void evict_range(struct open_file *file, struct range range)
{
    struct cache *cache = file->inodes->cache;
    struct range gap;

    if (range.start >= range.end || (gap_next(cache, file->ino, range.start, &gap) &&
                                     gap.start <= range.start && gap.end >= range.end))
        return;
    open_file_drain(file);
    gap_add(cache, file->ino, range);
    file->complete = false;
    file->evicted = true;
    begin_alone(file, range);
    punch(file, range);
}

void contents_evict(struct open_file *file, struct entry *entry, uint64_t end,
                    const struct range *kept, size_t count)
{
    uint64_t at = 0;

    entry_put(file->inodes->cache, entry);
    for (size_t i = 0; i < count; i++) {
        evict_range(file, (struct range){at, MIN(kept[i].start, end)});
        at = MAX(at, kept[i].end);
    }
    evict_range(file, (struct range){at, end});
    open_file_measure(file, entry);
    entry_put(file->inodes->cache, entry);
    cache_checkpoint(file->inodes->cache);
}
