/* A body as it was when its flush began, while writers go on. Appends do not disturb it. Before
 * anything else changes, the old blocks are saved in a side file, or the flush is given up.
 * A mutex of its own guards it, and is taken after the stage's lock.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/node.h"
#include "util/file.h"

#define BLOCK (64 * KIB)
/* The kernel's own writes come without warning, so all blocks are saved first, up to this size. */
#define MOST_SAVED_AHEAD (64 * MIB)

struct snapshot {
    pthread_mutex_t lock;
    struct stage *stage;
    struct transfer *transfer;
    int fd, side, error;
    bool firm, patch;
    uint64_t size, keep;
    struct map saved; /* block number + 1 */
    struct range *gaps;
    size_t gap_count;
    struct source source;
};

int snapshot_take(struct stage *stage, struct node *node, const struct entry *entry, uint64_t size,
                  bool firm, struct snapshot **result)
{
    int fd = entry->flags & ENTRY_BODY ? body_open(stage->cache, entry->ino, O_RDONLY) : -1;

    if (fd < 0 && entry->flags & ENTRY_BODY)
        return fd == -ENOENT ? -EIO : fd;
    struct snapshot *snapshot = NEW(struct snapshot);
    *snapshot = (struct snapshot){
        PTHREAD_MUTEX_INITIALIZER, stage, .fd = fd, .side = -1, .firm = firm, .size = size};
    struct range gap = {0, fd < 0 ? size : 0};
    for (bool more = fd < 0 ? size > 0 : gap_next(stage->cache, entry->ino, 0, &gap); more;
         more = gap_next(stage->cache, entry->ino, gap.end, &gap)) {
        snapshot->gaps = must(reallocarray(snapshot->gaps, snapshot->gap_count + 1, sizeof gap));
        snapshot->gaps[snapshot->gap_count++] = gap;
    }
    if (snapshot->gap_count)
        snapshot->source = source_of(stage, entry);
    if (node->overwriters && firm && size <= MOST_SAVED_AHEAD)
        snapshot_protect(snapshot, (struct range){0, size});
    *result = snapshot;
    return 0;
}

void snapshot_free(struct snapshot *snapshot)
{
    if (!snapshot)
        return;
    cleanup_close(&snapshot->fd);
    cleanup_close(&snapshot->side);
    map_clear(&snapshot->saved);
    free(snapshot->gaps);
    free(snapshot->source.path);
    free(snapshot);
}

static int save(struct snapshot *snapshot, struct range range)
{
    auto_free char *bytes = must(malloc(BLOCK));

    if (snapshot->side < 0 && (snapshot->side = body_scratch(snapshot->stage->cache)) < 0)
        return snapshot->side;
    if (ftruncate(snapshot->side, (off_t)snapshot->size) < 0)
        return -errno;
    for (uint64_t block = range.start / BLOCK; block * BLOCK < range.end; block++) {
        off_t data = lseek(snapshot->fd, (off_t)(block * BLOCK), SEEK_DATA);
        if (map_get(&snapshot->saved, block + 1).key)
            continue;
        map_put(&snapshot->saved, block + 1)->number = 1;
        if (data < 0 || (uint64_t)data >= (block + 1) * BLOCK)
            continue;
        ssize_t n = file_read_at(snapshot->fd, bytes, BLOCK, block * BLOCK);
        int rc = n < 0 ? (int)n : file_write_at(snapshot->side, bytes, n, block * BLOCK);
        if (rc)
            return rc;
    }
    return 0;
}

void snapshot_protect(struct snapshot *snapshot, struct range range)
{
    range.end = MIN(range.end, snapshot->size);
    if (range.start >= range.end || snapshot->fd < 0)
        return;
    pthread_mutex_lock(&snapshot->lock);
    if (!snapshot->error && (!snapshot->firm || save(snapshot, range) < 0))
        snapshot->error = -ECANCELED;
    pthread_mutex_unlock(&snapshot->lock);
}

int snapshot_error(struct snapshot *snapshot)
{
    pthread_mutex_lock(&snapshot->lock);
    int error = snapshot->error;
    pthread_mutex_unlock(&snapshot->lock);
    return error;
}

/* The first gap that ends after `offset`; without one, an empty one at the end. */
static struct range gap_after(const struct snapshot *snapshot, uint64_t offset)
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
    return rc;
}

struct window {
    char *buffer;
    uint64_t offset;
};

static int copy_in(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct window *window = context;

    memcpy(window->buffer + (offset - window->offset), bytes, size);
    return 0;
}

static int read_bytes(void *context, void *buffer, size_t size, uint64_t offset)
{
    struct snapshot *snapshot = context;
    int rc = 0;

    snapshot->transfer->progressed = clock_now();
    for (uint64_t at = offset, end; !rc && at < offset + size; at = end) {
        struct range gap = gap_after(snapshot, at);
        bool remote = gap.start <= at && at < gap.end;
        end = MIN(offset + size, remote ? gap.end : gap.start > at ? gap.start : UINT64_MAX);
        struct range part = {at, end};
        rc = remote ? fetch_into(snapshot->stage->origin, &snapshot->source, part, copy_in,
                                 &(struct window){buffer, offset})
                    : read_local(snapshot, (char *)buffer + (at - offset), part);
    }
    pthread_mutex_lock(&snapshot->lock);
    if (rc == -ESTALE || rc == -ECANCELED)
        snapshot->error = rc;
    pthread_mutex_unlock(&snapshot->lock);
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
    struct range gap = gap_after(snapshot, offset), data;

    if (!snapshot->patch) {
        data = local_stretch(snapshot, offset);
        if (gap.start < data.start)
            data = (struct range){MAX(gap.start, offset), gap.end};
    } else {
        /* The copy has the gaps' bytes, and may have old ones where the body has a hole. */
        for (;; offset = gap.end, gap = gap_after(snapshot, offset)) {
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

struct origin_source snapshot_source(struct snapshot *snapshot, struct transfer *transfer,
                                     bool patch, uint64_t keep)
{
    snapshot->transfer = transfer;
    snapshot->patch = patch;
    snapshot->keep = keep;
    return (struct origin_source){snapshot->size, read_bytes, find_data, snapshot};
}
