/* Reading and writing bodies. The common case takes the stage's lock for a few checks, needs no
 * transaction, and moves its bytes under the node's lock alone.
 *
 * A change is recorded before it is made, and a gap is removed only after it is filled. So a kill
 * at any point leaves a body that is right wherever it claims to be.
 */
#include <fcntl.h>
#include <sys/param.h>

#include "stage/flush.h"
#include "util/file.h"

#define PAGE (4 * KIB)
#define MEASURE_EVERY (8 * MIB)
#define NEARBY (2 * MIB) /* the kernel's read-ahead arrives out of order */
#define LARGE_WRITE (64 * KIB)
#define LARGE_FILE (8 * MIB)
#define MOST_SIZE ((uint64_t)INT64_MAX)

static int prepare_read(struct stage *stage, struct call *call, struct handle *handle,
                        struct range range)
{
    struct node *node = handle->node;
    bool sequential = range.start <= handle->next + NEARBY && handle->next <= range.start + NEARBY;

    if (range.end > handle->next || !sequential) {
        handle->run = sequential && handle->next
                          ? handle->run + MIN(range.end - handle->next, range.end - range.start)
                          : 0;
        handle->next = range.end;
    }
    node->cursor = range.start;
    if (node->fd >= 0 && node->complete)
        return 0;
    uint64_t window = fetch_window(stage);
    return fetch_range(stage, call, node, range, MIN(2 * handle->run, window));
}

ssize_t op_read(struct stage *stage, struct call *call, struct handle *handle, void *buffer,
                size_t size, uint64_t offset)
{
    stage_lock(stage);
    struct node *node = handle->node;
    int rc = prepare_read(stage, call, handle, (struct range){offset, offset + size});
    if (rc) {
        stage_unlock(stage);
        return rc;
    }
    int fd = node->fd;
    stage_unlock_for(stage, &node->io);
    ssize_t n = fd < 0 ? 0 : file_read_at(fd, buffer, size, offset);
    pthread_rwlock_unlock(&node->io);
    return n;
}

/* A file that fits is fetched before its first change, so that a change at the origin cannot leave
 * us with half of a version. A log only sends its new bytes, and a spilled copy is ours alone. */
static int fetch_before_change(struct stage *stage, struct call *call, struct node *node,
                               struct entry *entry, uint64_t size, bool appending)
{
    bool needless = entry->flags & ENTRY_SPILLED || (entry->flags & ENTRY_DIRTY && appending);

    if (!size || needless || entry_complete(stage->cache, entry))
        return 0;
    if (!(entry->flags & (ENTRY_WHOLE | ENTRY_FROM_PACK)) &&
        (size > stage->planner.fetch_limit ||
         (appending && plan_rule(&stage->planner, entry).kind == RULE_LOG)))
        return 0;
    node->cursor = 0;
    int rc = fetch_range(stage, call, node, (struct range){0, size}, 0);
    entry_load(stage, node->ino, entry);
    return rc;
}

static uint64_t growth(const struct node *node, struct range range)
{
    uint64_t start = range.start / PAGE * PAGE, end = roundup(range.end, PAGE);

    if (node->stored + node->unmeasured >= node->size || range.start >= node->size)
        start = MAX(start, roundup(node->size, PAGE));
    return end > start ? end - start : 0;
}

/* Makes ready to change the range, of which `room` bytes may be new. */
static int prepare_change(struct stage *stage, struct call *call, struct node *node,
                          struct range range, uint64_t room)
{
    bool simple = node->dirty && node->fd >= 0 && node->complete && range.start >= node->sent;
    struct entry entry;
    int rc = 0;

    if (range.end > MOST_SIZE || range.end < range.start)
        return -EFBIG;
    if (!simple && entry_load(stage, node->ino, &entry))
        rc = fetch_before_change(stage, call, node, &entry, entry.size, range.start >= entry.size);
    if (!rc && room)
        rc = space_claim(stage, call, room);
    if (rc)
        return rc;
    /* Making room may have evicted this very body. */
    if (!simple || !node->dirty || node->unmeasured >= MEASURE_EVERY) {
        if (!entry_load(stage, node->ino, &entry))
            return -ESTALE;
        if ((rc = node_body(stage, node, &entry)) < 0)
            return rc;
        if (node->unmeasured >= MEASURE_EVERY)
            node_measure(stage, node, &entry);
        if (!node->dirty || range.start < node->sent)
            node_dirty(stage, NULL, node, &entry, range.start);
        else
            entry_put(stage->cache, &entry);
    }
    if (node->snapshot)
        snapshot_protect(node->snapshot, range);
    node->unmeasured += room;
    stage->unmeasured += room;
    return 0;
}

static bool over_gap(struct stage *stage, const struct node *node, struct range range)
{
    struct range gap;

    return !node->complete && gap_next(stage->cache, node->ino, range.start, &gap) &&
           gap.start < range.end;
}

/* Call these two around a change that is made under the stage's lock. */
static void begin_alone(struct stage *stage, struct node *node, struct range range)
{
    cache_commit(stage->cache);
    fetch_cancel(node, range);
    node_drain(node);
}

static void end_alone(struct stage *stage, struct node *node, struct range filled)
{
    struct entry entry;
    struct stat st;

    if (!fstat(node->fd, &st))
        node->size = st.st_size;
    node->mtime = clock_wall();
    gap_remove(stage->cache, node->ino, filled);
    if (!entry_load(stage, node->ino, &entry))
        return;
    node_measure(stage, node, &entry);
    node->complete = entry_complete(stage->cache, &entry);
    entry_put(stage->cache, &entry);
}

ssize_t op_write(struct stage *stage, struct call *call, struct handle *handle, const void *bytes,
                 size_t size, uint64_t offset)
{
    stage_lock(stage);
    struct node *node = handle->node;
    passthrough_look(stage, node);
    offset = offset == AT_END ? node->size : offset;
    struct range range = {offset, offset + size};
    int rc = prepare_change(stage, call, node, range, growth(node, range));
    if (rc) {
        stage_unlock(stage);
        return rc;
    }
    if (over_gap(stage, node, range)) {
        begin_alone(stage, node, range);
        rc = cache_full(stage->cache) ? -ENOSPC : file_write_at(node->fd, bytes, size, offset);
        end_alone(stage, node, rc ? (struct range){0} : range);
        stage_unlock(stage);
        return rc ? rc : (ssize_t)size;
    }
    node->growing = range.end > node->size && range.start <= node->size;
    node->size = MAX(node->size, range.end);
    node->mtime = clock_wall();
    stage_unlock_for(stage, &node->io);
    ssize_t n = pwrite(node->fd, bytes, size, (off_t)offset);
    rc = -errno;
    pthread_rwlock_unlock(&node->io);
    if (n == (ssize_t)size)
        return n;
    stage_lock(stage);
    node_drain(node);
    end_alone(stage, node, (struct range){0});
    space_probe(stage);
    stage_unlock(stage);
    /* Others have filled the filesystem. With the limit that this leaves, room may be made. */
    if (n < 0 && rc == -ENOSPC && !TAKE_AS(call->ino, node->ino))
        return op_write(stage, call, handle, bytes, size, offset);
    return n < 0 ? rc : n;
}

/* Most of a large write's time goes to allocating pages, first in the kernel's cache and then in
 * the body. So the body's pages for the next one are allocated while the writer is getting its own.
 */
void op_written(struct stage *stage, uint64_t ino, size_t size)
{
    if (size < LARGE_WRITE || !stage->config.data_in_memory)
        return;
    stage_lock(stage);
    struct node *node = node_find(stage, ino);
    if (!node || !node->writers || !node->growing || node->passed || node->size < LARGE_FILE ||
        space_used(stage) + size > stage->limit / 2) {
        stage_unlock(stage);
        return;
    }
    off_t end = (off_t)node->size;
    node->ahead = true;
    stage_unlock_for(stage, &node->io);
    fallocate(node->fd, FALLOC_FL_KEEP_SIZE, end, (off_t)size);
    pthread_rwlock_unlock(&node->io);
}

int node_truncate(struct stage *stage, struct call *call, struct node *node, struct entry *entry,
                  uint64_t size)
{
    struct range rest = {MIN(size, entry->size), UINT64_MAX};

    int rc = fetch_before_change(stage, call, node, entry, rest.start, false);
    rc = rc ? rc : node_body(stage, node, entry);
    if (rc)
        return rc;
    node_dirty(stage, call, node, entry, rest.start);
    if (node->snapshot)
        snapshot_protect(node->snapshot, rest);
    /* Recorded first: an origin's copy that is patched must be cut too. */
    entry->sent = MIN(entry->sent, size);
    entry_put(stage->cache, entry);
    begin_alone(stage, node, rest);
    rc = ftruncate(node->fd, (off_t)size) < 0 ? -errno : 0;
    end_alone(stage, node, rc ? (struct range){0} : rest);
    entry_load(stage, node->ino, entry);
    if (!LIST_EMPTY(&stage->cramped))
        space_review(stage);
    return rc;
}

/* Reserving space here would promise nothing about the origin, and would take from the cache what
 * a spill cannot give back. So a body only grows by a hole. */
int op_fallocate(struct stage *stage, struct call *call, struct handle *handle, int mode,
                 uint64_t offset, uint64_t size)
{
    const int zeroing = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE;
    struct entry entry;

    if (mode & ~(zeroing | FALLOC_FL_KEEP_SIZE))
        return -EOPNOTSUPP;
    LOCKED(stage);
    struct node *node = handle->node;
    passthrough_look(stage, node);
    struct range inside = {offset, MIN(offset + size, node->size)};
    if (mode & zeroing && inside.start < inside.end) {
        int rc = prepare_change(stage, call, node, inside, 0);
        if (rc)
            return rc;
        begin_alone(stage, node, inside);
        if (fallocate(node->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
                      (off_t)(inside.end - offset)) < 0)
            return -errno;
        end_alone(stage, node, inside);
    }
    if (mode & FALLOC_FL_KEEP_SIZE || offset + size <= node->size)
        return 0;
    return entry_load(stage, node->ino, &entry)
               ? node_truncate(stage, call, node, &entry, offset + size)
               : -ESTALE;
}

/* A gap counts as data. */
off_t op_seek(struct stage *stage, struct handle *handle, uint64_t offset, int whence)
{
    struct entry entry;
    struct range gap;

    LOCKED(stage);
    struct node *node = handle->node;
    passthrough_look(stage, node);
    if (!entry_load(stage, node->ino, &entry) || offset >= entry.size)
        return -ENXIO;
    int rc = node_body(stage, node, &entry);
    if (rc)
        return rc;
    for (;;) {
        off_t found = lseek(node->fd, (off_t)offset, whence);
        rc = -errno;
        if (whence == SEEK_DATA) {
            if (!gap_next(stage->cache, node->ino, offset, &gap) ||
                (found >= 0 && (uint64_t)found < gap.start))
                return found < 0 ? rc : found;
            return (off_t)MAX(gap.start, offset);
        }
        if (found < 0)
            return (off_t)entry.size;
        if (!gap_next(stage->cache, node->ino, found, &gap) || gap.start > (uint64_t)found)
            return found;
        offset = gap.end;
    }
}
