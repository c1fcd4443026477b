/* A body as it was when its flush began, while writers go on. Appends do not disturb it. Before
 * anything else changes, the old blocks are saved in a side file, or the flush is given up. The
 * call that wants to change them is parked meanwhile.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush/op.h"
#include "util/digest.h"
#include "util/file.h"

#define BLOCK (64 * KIB)
/* The kernel's own writes come without warning, so all blocks are saved first, up to this size. */
#define MOST_SAVED_AHEAD (64 * MIB)

struct snapshot {
    struct core *core;
    bool firm, has_body, save_ahead;
    bool own_copy; /* its gaps are in a version of this very file, which others may change */
    uint64_t size;
    struct range *gaps;
    size_t gap_count;
    struct source source;
    atomic_int error;

    /* The op's thread's */
    struct transfer *transfer;
    bool patch;
    uint64_t keep;
    bool stale; /* the gaps cannot be read */
    bool tallied;
    uint64_t tally, tally_end;

    /* Under the stage's lock */
    unsigned holders;
    struct map writable; /* blocks that are known to be saved: their number + 1 */
    struct range saving;
    struct job job;
    struct call_list waiters;

    /* Under this one, which is never taken with the stage's */
    pthread_mutex_t lock;
    int fd, side;
    struct map saved;
};

int snapshot_take(struct flusher *flusher, const struct entry *entry, uint64_t size, bool firm,
                  struct snapshot **result)
{
    struct cache *cache = flusher->cache;
    int fd = entry->flags & ENTRY_BODY ? body_open(cache, entry->ino, O_RDONLY) : -1;

    if (fd < 0 && entry->flags & ENTRY_BODY)
        return fd == -ENOENT ? -EIO : fd;
    struct snapshot *snapshot = NEW(struct snapshot);
    *snapshot = (struct snapshot){flusher->core, firm,         fd >= 0,
                                  .size = size,  .holders = 1, .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .fd = fd,      .side = -1};
    snapshot->save_ahead = firm && fd >= 0 && size <= MOST_SAVED_AHEAD &&
                           open_info(flusher->inodes, entry->ino).overwritten;
    struct range gap = {0, fd < 0 ? size : 0};
    for (bool more = fd < 0 ? size > 0 : gap_next(cache, entry->ino, 0, &gap); more;
         more = gap_next(cache, entry->ino, gap.end, &gap)) {
        snapshot->gaps = must(reallocarray(snapshot->gaps, snapshot->gap_count + 1, sizeof gap));
        snapshot->gaps[snapshot->gap_count++] = gap;
    }
    if (snapshot->gap_count)
        snapshot->source = source_of(flusher->core, entry);
    snapshot->own_copy =
        source_is_plain(entry) && !(entry->flags & (ENTRY_SPILLED | ENTRY_APPENDED));
    *result = snapshot;
    return 0;
}

void snapshot_release(struct snapshot *snapshot)
{
    if (!snapshot || --snapshot->holders)
        return;
    map_clear(&snapshot->writable);
    map_clear(&snapshot->saved);
    free(snapshot->gaps);
    free(snapshot->source.path);
    free(snapshot);
}

/* Needs the snapshot's lock. */
static int save_block(struct snapshot *snapshot, uint64_t block, char *bytes)
{
    if (snapshot->error || map_get(&snapshot->saved, block + 1).key)
        return snapshot->error;
    if (snapshot->side < 0) {
        snapshot->side = body_scratch(snapshot->core->cache);
        if (snapshot->side < 0 || ftruncate(snapshot->side, (off_t)snapshot->size) < 0)
            return -EIO;
    }
    off_t data = lseek(snapshot->fd, (off_t)(block * BLOCK), SEEK_DATA);
    map_put(&snapshot->saved, block + 1)->number = 1;
    if (data < 0 || (uint64_t)data >= (block + 1) * BLOCK)
        return 0;
    ssize_t n = file_read_at(snapshot->fd, bytes, BLOCK, block * BLOCK);
    return n < 0 ? (int)n : file_write_at(snapshot->side, bytes, n, block * BLOCK);
}

static void cancel(struct snapshot *snapshot)
{
    atomic_compare_exchange_strong(&snapshot->error, &(int){0}, -ECANCELED);
}

static void save(struct snapshot *snapshot, struct range range)
{
    auto_free char *bytes = must(malloc(BLOCK));

    for (uint64_t block = range.start / BLOCK; block * BLOCK < range.end && !snapshot->error;
         block++) {
        pthread_mutex_lock(&snapshot->lock);
        if (save_block(snapshot, block, bytes) < 0)
            cancel(snapshot);
        pthread_mutex_unlock(&snapshot->lock);
    }
}

static void save_for_calls(struct job *job)
{
    struct snapshot *snapshot = CONTAINER(job, struct snapshot, job);
    struct range range = snapshot->saving;

    save(snapshot, range);
    LOCKED(snapshot->core);
    for (uint64_t block = range.start / BLOCK; block * BLOCK < range.end && !snapshot->error;
         block++)
        map_put(&snapshot->writable, block + 1)->number = 1;
    snapshot->saving = (struct range){0};
    calls_wake(snapshot->core, &snapshot->waiters, 0);
    snapshot_release(snapshot);
}

int snapshot_protect(struct snapshot *snapshot, struct call *call, struct range range)
{
    range.end = MIN(range.end, snapshot->size);
    while (range.start < range.end && map_get(&snapshot->writable, range.start / BLOCK + 1).key)
        range.start = (range.start / BLOCK + 1) * BLOCK;
    if (range.start >= range.end || !snapshot->has_body || snapshot->error)
        return 0;
    if (!snapshot->firm) {
        cancel(snapshot);
        return 0;
    }
    if (!snapshot->saving.end) {
        snapshot->saving = range;
        snapshot->holders++;
        snapshot->job.run = save_for_calls;
        core_after_commit(snapshot->core, LANE_COPY, &snapshot->job);
    }
    return call_park(snapshot->core, call, &snapshot->waiters, FOREVER);
}

void snapshot_open(struct snapshot *snapshot, struct transfer *transfer)
{
    if (!snapshot)
        return;
    snapshot->transfer = transfer;
    if (snapshot->save_ahead)
        save(snapshot, (struct range){0, snapshot->size});
}

/* Freeing the side file may take long. */
void snapshot_close(struct snapshot *snapshot)
{
    if (!snapshot)
        return;
    pthread_mutex_lock(&snapshot->lock);
    cancel(snapshot);
    cleanup_close(&snapshot->fd);
    cleanup_close(&snapshot->side);
    snapshot->fd = snapshot->side = -1;
    pthread_mutex_unlock(&snapshot->lock);
}

int snapshot_error(struct snapshot *snapshot)
{
    return snapshot->error ? snapshot->error : snapshot->stale ? -ESTALE : 0;
}

const struct version *snapshot_base(const struct snapshot *snapshot)
{
    return snapshot->gap_count && snapshot->own_copy ? &snapshot->source.version : NULL;
}

void snapshot_keep_tally(struct snapshot *snapshot)
{
    snapshot->tallied = true;
}

uint64_t snapshot_tally(const struct snapshot *snapshot)
{
    return snapshot->tally_end == UINT64_MAX ? 0 : snapshot->tally;
}

struct range snapshot_gap(const struct snapshot *snapshot, uint64_t offset)
{
    for (size_t i = 0; i < snapshot->gap_count; i++)
        if (snapshot->gaps[i].end > offset)
            return snapshot->gaps[i];
    return (struct range){snapshot->size, snapshot->size};
}

static int read_local(struct snapshot *snapshot, char *buffer, struct range range)
{
    pthread_mutex_lock(&snapshot->lock);
    int rc = snapshot->error;
    for (uint64_t at = range.start, end; !rc && at < range.end; at = end) {
        end = snapshot->saved.count ? MIN(range.end, (at / BLOCK + 1) * BLOCK) : range.end;
        int fd = map_get(&snapshot->saved, at / BLOCK + 1).key ? snapshot->side : snapshot->fd;
        ssize_t n = file_read_at(fd, buffer + (at - range.start), end - at, at);
        rc = n < 0 ? (int)n : (uint64_t)n < end - at ? -ECANCELED : 0;
    }
    pthread_mutex_unlock(&snapshot->lock);
    /* A writer cancels it before it writes. */
    return rc ? rc : snapshot->error;
}

static int read_bytes(void *context, void *buffer, size_t size, uint64_t offset)
{
    struct snapshot *snapshot = context;
    int rc = 0;

    snapshot->transfer->progressed = clock_now();
    for (uint64_t at = offset, end; !rc && at < offset + size; at = end) {
        struct range gap = snapshot_gap(snapshot, at);
        bool remote = gap.start <= at && at < gap.end;
        end = MIN(offset + size, remote ? gap.end : gap.start > at ? gap.start : UINT64_MAX);
        struct range part = {at, end};
        rc = remote ? fetch_into(snapshot->core->config.origin, &snapshot->source, part,
                                 origin_fill, &(struct origin_window){buffer, offset})
                    : read_local(snapshot, (char *)buffer + (at - offset), part);
    }
    snapshot->stale |= rc == -ESTALE;
    if (rc == -ECANCELED)
        snapshot->error = rc;
    if (!rc && snapshot->tallied) {
        snapshot->tally += digest_sum(buffer, size, offset);
        snapshot->tally_end = offset < snapshot->tally_end ? UINT64_MAX : offset + size;
    }
    return rc;
}

/* The first stretch at or after `offset` that is not a hole in `fd`. */
static struct range stretch_of(int fd, uint64_t offset)
{
    off_t start = fd < 0 ? -1 : lseek(fd, (off_t)offset, SEEK_DATA);
    off_t end = start < 0 ? -1 : lseek(fd, start, SEEK_HOLE);

    return end < 0 ? (struct range){UINT64_MAX, UINT64_MAX} : (struct range){start, end};
}

static struct range local_stretch(struct snapshot *snapshot, uint64_t offset)
{
    pthread_mutex_lock(&snapshot->lock);
    struct range body = stretch_of(snapshot->fd, offset), side = stretch_of(snapshot->side, offset);
    /* A read is what reports the error. */
    if (snapshot->error)
        body = (struct range){offset, UINT64_MAX};
    pthread_mutex_unlock(&snapshot->lock);
    return body.start <= side.start ? body : side;
}

static bool find_data(void *context, uint64_t offset, uint64_t *start, uint64_t *end)
{
    struct snapshot *snapshot = context;
    struct range gap = snapshot_gap(snapshot, offset), data;

    if (!snapshot->patch) {
        data = local_stretch(snapshot, offset);
        if (gap.start < data.start)
            data = (struct range){MAX(gap.start, offset), gap.end};
    } else {
        /* The copy has the gaps' bytes, and may have old ones where the body has a hole. */
        for (;; offset = gap.end, gap = snapshot_gap(snapshot, offset)) {
            data = offset < snapshot->keep ? (struct range){offset, snapshot->keep}
                                           : local_stretch(snapshot, offset);
            data.end = MIN(data.end, gap.start);
            if (data.start < data.end || gap.start >= snapshot->size)
                break;
        }
    }
    *start = data.start;
    *end = MIN(data.end, snapshot->size);
    return *start < *end;
}

struct origin_source snapshot_source(struct snapshot *snapshot, bool patch, uint64_t keep)
{
    snapshot->patch = patch;
    snapshot->keep = keep;
    snapshot->tally = snapshot->tally_end = 0;
    return (struct origin_source){snapshot->size, read_bytes, find_data, snapshot,
                                  snapshot->gap_count > 0};
}

uint64_t snapshot_digest(struct snapshot *snapshot)
{
    auto_free char *bytes = must(malloc(BLOCK));
    struct digest digest = {0};

    if (snapshot->gap_count)
        return 0;
    for (uint64_t at = 0, end; at < snapshot->size; at = end) {
        at = local_stretch(snapshot, at).start;
        if (at >= snapshot->size)
            break;
        end = MIN(at + BLOCK, snapshot->size);
        if (read_local(snapshot, bytes, (struct range){at, end}))
            return 0;
        digest_add(&digest, bytes, end - at, at);
    }
    return digest_end(&digest);
}
