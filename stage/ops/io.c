/* Reading and writing. Before bytes move, what is missing is fetched, room is made, and a flush in
 * progress saves what it still needs.
 */
#include <fcntl.h>
#include <sys/param.h>

#include "stage/ops/internal.h"

#define SEEK_STEP MIB

static int prepare_read(struct stage *stage, struct call *call, struct handle *handle,
                        struct range range)
{
    if (contents_seek_reader(handle->file, range.start))
        return 0;
    handle->streams = true;
    uint64_t ahead = space_stream_read(stage->space, handle, handle->ino, range, call->began);
    return fetch_range(stage->fetcher, call, handle->ino, range, ahead);
}

ssize_t op_read(struct stage *stage, struct call *call, struct handle *handle, void *buffer,
                size_t size, uint64_t offset)
{
    ssize_t done;

    if (permit_read(handle->file, buffer, size, offset, &done))
        return done;
    core_lock(stage->core);
    call->user = handle->user;
    if (direct_is(stage, handle->ino)) {
        int n = direct_read(stage, call, handle, buffer, size, offset);
        core_unlock(stage->core);
        return n;
    }
    int rc = prepare_read(stage, call, handle, (struct range){offset, offset + size});
    if (!rc)
        return contents_read(handle->file, buffer, size, offset);
    core_unlock(stage->core);
    return rc;
}

/* Whether the change will be sent without the rest of the file. */
static bool sent_alone(struct stage *stage, const struct entry *entry, bool appending)
{
    struct rule rule = entry_rule(stage->core, entry);

    if (rule.kind == RULE_LOG)
        return appending;
    return (appending || rule.inplace) && entry->size > FETCHED_BEFORE_CHANGE &&
           stage->core->config.origin->ops->edit && rule.kind != RULE_PACK &&
           rule.kind != RULE_LOCAL;
}

/* Any other file that fits is fetched before its first change, so that a change at the origin
 * cannot leave us with half of a version. A spilled copy is ours alone. */
static int fetch_before_change(struct stage *stage, struct call *call, struct open_file *file,
                               struct entry *entry, uint64_t size, bool appending)
{
    bool needless = entry->flags & ENTRY_SPILLED || (entry->flags & ENTRY_DIRTY && appending);

    if (!size || needless || entry_complete(stage->cache, entry))
        return 0;
    if (source_is_plain(entry) &&
        (size > stage->core->fetch_limit || sent_alone(stage, entry, appending)))
        return 0;
    contents_seek_reader(file, 0);
    int rc = fetch_range(stage->fetcher, call, entry->ino, (struct range){0, size}, 0);
    entry_load(stage->inodes, entry->ino, entry);
    /* A file may be open to writers alone. */
    if (rc == -EACCES && appending)
        rc = call->error = 0;
    return rc;
}

/* Makes ready to change the range, of which `room` bytes may be new. */
static int prepare_change(struct stage *stage, struct call *call, struct handle *handle,
                          struct range range, uint64_t room)
{
    struct entry entry;
    int rc = 0;

    if (range.end > MOST_SIZE || range.end < range.start)
        return -EFBIG;
    if (!contents_ready(handle->file, range) && entry_load(stage->inodes, handle->ino, &entry))
        rc = fetch_before_change(stage, call, handle->file, &entry, entry.size,
                                 range.start >= entry.size);
    if (!rc && room)
        rc = space_claim(stage->space, call, room);
    rc = rc ? rc : flush_before_overwrite(stage->flusher, call, handle->ino, range);
    return rc ? rc : contents_prepare(handle->file, range, room);
}

void drop_set_id(struct stage *stage, const struct call *call, struct entry *entry)
{
    if (!call->uid || entry->mode == without_set_id(entry->mode))
        return;
    entry->mode = without_set_id(entry->mode);
    entry_attrs_changed(entry, ENTRY_NEW_MODE);
    entry_put(stage->cache, entry);
    kernel_drop_attributes(stage->inodes, entry->ino);
}

/* Returns whether it has come as far as the body, at `*offset`. */
static bool write_with_lock(struct stage *stage, struct call *call, struct handle *handle,
                            const void *bytes, size_t size, uint64_t *offset, ssize_t *result)
{
    core_lock(stage->core);
    call->user = handle->user;
    int direct = direct_for_change(stage, call, handle->ino, *offset != AT_END);
    if (direct) {
        *result = direct < 0 ? direct : direct_write(stage, call, handle, bytes, size, *offset);
        core_unlock(stage->core);
        return false;
    }
    passthrough_look(stage->inodes, handle->ino);
    uint64_t end = open_info(stage->inodes, handle->ino).size; /* which also ends the permit */
    *offset = *offset == AT_END ? end : *offset;
    struct range range = {*offset, *offset + size};
    *result = prepare_change(stage, call, handle, range, contents_growth(handle->file, range));
    if (*result) {
        core_unlock(stage->core);
        return false;
    }
    struct entry entry;
    if (handle->direct && entry_load(stage->inodes, handle->ino, &entry))
        drop_set_id(stage, call, &entry);
    *result = contents_write(handle->file, bytes, size, *offset,
                             !flush_reads_body(stage->flusher, handle->ino));
    return true;
}

ssize_t op_write(struct stage *stage, struct call *call, struct handle *handle, const void *bytes,
                 size_t size, uint64_t offset)
{
    ssize_t n;
    bool tried = permit_write(handle->file, bytes, size, offset == AT_END, &offset, &n) ||
                 write_with_lock(stage, call, handle, bytes, size, &offset, &n);

    if (!tried || n == (ssize_t)size)
        return n;
    core_lock(stage->core);
    space_probe(stage->space);
    core_unlock(stage->core);
    /* Others have filled the filesystem. With the limit that this leaves, room may be made. */
    if (n == -ENOSPC && !TAKE_AS(call->ino, handle->ino))
        return op_write(stage, call, handle, bytes, size, offset);
    return n;
}

bool handle_is_direct(const struct handle *handle)
{
    return handle->direct;
}

void op_written(struct handle *handle, size_t size, void (*answer)(void *context), void *context)
{
    permit_allocate_ahead(handle->file, size, answer, context);
}

int fetch_before_loss(struct stage *stage, struct call *call, struct entry *entry)
{
    if (entry->size > MIN(SMALL_FILE, stage->core->fetch_limit) || !source_is_plain(entry) ||
        entry->flags & (ENTRY_DIRTY | ENTRY_INTENT | ENTRY_SPILLED | ENTRY_APPENDED) ||
        !version_unsettled(stage->core, &entry->seen, clock_wall(), false) ||
        entry_complete(stage->cache, entry))
        return 0;
    struct open_file *file = open_file_hold(stage->inodes, entry);
    int rc = fetch_range(stage->fetcher, call, entry->ino, (struct range){0, entry->size}, 0);
    open_file_release(file);
    entry_load(stage->inodes, entry->ino, entry);
    /* Nobody needs the right to read what they remove. */
    call->error = 0;
    return rc == PARKED ? rc : 0;
}

int truncate_entry(struct stage *stage, struct call *call, struct open_file *file,
                   struct entry *entry, uint64_t size)
{
    struct range rest = {MIN(size, entry->size), UINT64_MAX};
    int rc = fetch_before_loss(stage, call, entry);

    rc = rc ? rc : fetch_before_change(stage, call, file, entry, rest.start, size >= entry->size);
    rc = rc ? rc : flush_before_overwrite(stage->flusher, call, entry->ino, rest);
    if (rc)
        return rc;
    rc = contents_truncate(file, call, entry, size);
    space_freed(stage->space);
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
    SERVING(stage, call);
    int direct = direct_for_change(stage, call, handle->ino, true);
    if (direct)
        return direct < 0 ? direct : direct_allocate(stage, call, handle, mode, offset, size);
    passthrough_look(stage->inodes, handle->ino);
    uint64_t end = open_info(stage->inodes, handle->ino).size;
    struct range inside = {offset, MIN(offset + size, end)};
    if (mode & zeroing && inside.start < inside.end) {
        int rc = prepare_change(stage, call, handle, inside, 0);
        rc = rc ? rc : contents_zero(handle->file, inside);
        if (rc)
            return rc;
    }
    if (mode & FALLOC_FL_KEEP_SIZE || offset + size <= end)
        return 0;
    return entry_load(stage->inodes, handle->ino, &entry)
               ? truncate_entry(stage, call, handle->file, &entry, offset + size)
               : -ESTALE;
}

/* Where the origin's copy has holes, only its bytes tell where. So the gaps on the way are fetched,
 * and `call->opening_at` is how far nothing has been found. A search for a hole ends early rather
 * than push out of the cache what is about to be read; the next search for data goes on from there.
 */
static int fetch_for_seek(struct stage *stage, struct call *call, struct handle *handle,
                          uint64_t offset, int whence, uint64_t *found)
{
    struct range gap;

    if (!gap_next(stage->cache, handle->ino, MAX(offset, call->opening_at), &gap) ||
        gap.start > *found || (whence == SEEK_HOLE && gap.start == *found))
        return 0;
    call->opening_at = MAX(gap.start, MAX(offset, call->opening_at));
    if (whence == SEEK_HOLE && call->opening_at - offset > stage->core->fetch_limit) {
        *found = call->opening_at;
        return 0;
    }
    uint64_t start = call->opening_at / SEEK_STEP * SEEK_STEP;
    contents_seek_reader(handle->file, start);
    return fetch_range(stage->fetcher, call, handle->ino, (struct range){start, start + SEEK_STEP},
                       space_read_ahead(stage->space));
}

int op_seek(struct stage *stage, struct call *call, struct handle *handle, uint64_t offset,
            int whence, uint64_t *found)
{
    struct entry entry;

    LOCKED(stage->core);
    call->user = handle->user;
    if (direct_is(stage, handle->ino))
        return direct_seek(stage, handle->ino, offset, whence, found);
    off_t at = contents_seek(handle->file, MAX(offset, call->opening_at), whence);
    if (at < 0)
        return (int)at;
    *found = at;
    if (call->error || !entry_get(stage->cache, handle->ino, &entry) ||
        !sparse_bytes(stage->cache, &entry))
        return 0;
    return fetch_for_seek(stage, call, handle, offset, whence, found);
}
