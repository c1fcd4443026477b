/* Opening, reading, changing and syncing direct files. */
#include <fcntl.h>
#include <string.h>

#include "stage/ops/direct.h"

#define JUST_FOUND (10 * SECOND)
#define MOST_FOUND 1024

bool direct_is(const struct stage *stage, uint64_t ino)
{
    return stage->direct_files.count && direct_find(stage, ino);
}

void direct_note_lookup(struct stage *stage, const struct entry *entry, const struct rule *rule)
{
    if (!rule_locks_at_origin(stage->core, rule) || !S_ISREG(entry->mode) || entry->size ||
        rule_ttl(stage->core, rule))
        return;
    if (stage->just_found.count >= MOST_FOUND) {
        map_each (slot, &stage->just_found)
            free(slot->pointer);
        map_clear(&stage->just_found);
    }
    struct map_slot *slot = map_put(&stage->just_found, entry->ino);
    free(slot->pointer);
    slot->pointer = entry_path_any(stage->cache, entry->ino);
}

bool direct_just_removed(const struct stage *stage, const struct entry *entry)
{
    return entry->flags & ENTRY_DETACHED && !entry->size &&
           entry->checked > clock_now() - JUST_FOUND &&
           map_get(&stage->just_found, entry->ino).pointer;
}

static int perform_nothing(struct work *work, struct origin_direct *file)
{
    return 0;
}

int direct_for_change(struct stage *stage, struct call *call, uint64_t ino, bool overwrites)
{
    struct direct_file *file = stage->direct_files.count ? direct_find(stage, ino) : NULL;
    struct entry entry;

    /* A lock would never get its turn beside changes that keep coming. */
    if (!file && locks_await_flush(stage, ino)) {
        auto_free char *path = entry_path_any(stage->cache, ino);
        int rc = direct_begin_locked(stage, call, ino, path);
        return rc == PARKED ? rc : !rc;
    }
    if (!file || file->locked || !entry_get(stage->cache, ino, &entry) || !entry.names)
        return file != NULL;
    const struct work look = {"stat", file, file->first, perform_nothing, .stats = true};
    if (file->first && work_call(call, &look, NULL) == PARKED)
        return PARKED;
    work_abandon(call);
    if ((file = direct_find(stage, ino)) && file->users)
        return call_park(stage->core, call, &stage->reopeners, clock_now() + DIRECT_POLL);
    if (file)
        direct_end(file, overwrites && !version_same_object(&file->opened, &entry.seen));
    return call_restart(stage->core, call);
}

int direct_for_open(struct stage *stage, struct call *call, const struct entry *entry,
                    const struct rule *rule, int flags)
{
    if (flags & O_TRUNC)
        return direct_for_change(stage, call, entry->ino, false);
    if (direct_is(stage, entry->ino))
        return true;
    if ((flags & O_ACCMODE) == O_RDONLY || !S_ISREG(entry->mode) || !entry->names ||
        !rule_locks_at_origin(stage->core, rule) || flush_is_pending(stage->flusher, entry->ino) ||
        open_info(stage->inodes, entry->ino).writers)
        return false;
    auto_free char *path = entry_path(stage->cache, entry->ino, THERE);
    int rc = path ? direct_begin(stage, call, entry->ino, path) : -ENOENT;
    return rc == PARKED ? rc : !rc;
}

bool direct_prepare(struct stage *stage, const struct entry *entry, const struct rule *rule,
                    struct opening *opening)
{
    struct handle *handle = opening->handle;

    handle->access = opening->flags & O_ACCMODE;
    if (rule->kind == RULE_THROUGH && entry->names)
        handle->path = entry_path_any(stage->cache, entry->ino);
    if ((!rule_locks_at_origin(stage->core, rule) && !direct_is(stage, entry->ino)) ||
        open_info(stage->inodes, entry->ino).passthrough)
        return false;
    /* Other nodes change the bytes, and move the end, without the kernel's knowledge. */
    opening->keep_cache = false;
    handle->direct = opening->direct = opening->flags & O_APPEND && handle->writer;
    return true;
}

void direct_release(struct stage *stage, struct handle *handle)
{
    struct direct_file *file = direct_find(stage, handle->ino);

    if (file) {
        file->writers -= TAKE_AS(handle->writer, false);
        file->rewriters -= TAKE_AS(handle->rewriter, false);
    }
    channel_release(stage, handle->channel);
    free(handle->path);
}

/* Runs the work on the handle's own descriptor, or with no handle on a new one. */
static int call_on(struct stage *stage, struct call *call, uint64_t ino, struct handle *handle,
                   struct work work, const void *bytes)
{
    work.file = direct_find(stage, ino);
    /* While it was cached, a conflict may have made it another file. */
    if (handle &&
        (!handle->channel || (handle->channel->id && handle->channel->id != work.file->id))) {
        channel_release(stage, handle->channel);
        handle->channel = channel_new(handle->access, handle->access);
    }
    work.channel = handle ? handle->channel : channel_new(O_WRONLY, O_WRONLY);
    int rc = work_call(call, &work, bytes);
    if (!handle)
        channel_release(stage, work.channel);
    return rc;
}

static int perform_resize(struct work *work, struct origin_direct *file)
{
    return work->changes ? file->ops->resize(file, work->size) : 0;
}

int direct_open(struct stage *stage, struct call *call, uint64_t ino, const struct rule *rule,
                struct opening *opening)
{
    int access = opening->flags & O_ACCMODE;
    bool truncate = opening->flags & O_TRUNC;
    struct entry entry;

    if (truncate && access == O_RDONLY)
        access = O_RDWR;
    struct work work = {"open", direct_find(stage, ino), channel_new(access, access),
                        perform_resize, .changes = truncate};
    int rc = work_call(call, &work, NULL);
    channel_release(stage, work.channel);
    if (!entry_load(stage->inodes, ino, &entry))
        return rc ?: -ESTALE;
    if (rc && !(rc == -ESTALE && direct_just_removed(stage, &entry)))
        return rc;
    struct open_file *file = open_file_hold(stage->inodes, &entry);
    struct handle *handle = opening->handle = NEW(struct handle);
    *handle = (struct handle){file, ino, call->user, access != O_RDONLY,
                              access != O_RDONLY && !(opening->flags & O_APPEND)};
    work.file->ending = false;
    work.file->writers += handle->writer;
    work.file->rewriters += handle->rewriter;
    if (handle->writer) {
        work.file->opened = entry.seen;
        flush_opened(stage->flusher, call, &entry);
    }
    handle->channel = call->work->channel;
    handle->channel->users++;
    direct_prepare(stage, &entry, rule, opening);
    handle->through = opening->flush = handle->writer;
    open_file_count_opens(file, 1);
    return 0;
}

int direct_open_removed(struct stage *stage, struct call *call, uint64_t ino,
                        struct opening *opening)
{
    /* It may only have changed. */
    int rc = direct_begin(stage, call, ino, map_get(&stage->just_found, ino).pointer);

    return rc == PARKED ? rc
           : rc         ? -ESTALE
                        : direct_open(stage, call, ino, &(struct rule){RULE_THROUGH}, opening);
}

static int perform_read(struct work *work, struct origin_direct *file)
{
    work->bytes = must(malloc(work->size + 1));
    return file->ops->read(file, work->bytes, work->size, work->offset);
}

int direct_read(struct stage *stage, struct call *call, struct handle *handle, void *buffer,
                size_t size, uint64_t offset)
{
    int n = call_on(stage, call, handle->ino, handle,
                    (struct work){"read", .perform = perform_read, .offset = offset, .size = size},
                    NULL);

    contents_seek_reader(handle->file, offset);
    if (n > 0)
        memcpy(buffer, call->work->bytes, n);
    return n;
}

static int perform_write(struct work *work, struct origin_direct *file)
{
    return file->ops->write(file, work->bytes, work->size, work->offset);
}

int direct_write(struct stage *stage, struct call *call, struct handle *handle, const void *bytes,
                 size_t size, uint64_t offset)
{
    return call_on(stage, call, handle->ino, handle,
                   (struct work){"write", .perform = perform_write, .changes = true,
                                 .offset = offset == AT_END ? DIRECT_APPEND : offset, .size = size},
                   bytes);
}

static int perform_truncate(struct work *work, struct origin_direct *file)
{
    int rc = file->ops->resize(file, work->size);

    /* With no handle, no close will do so. */
    return rc || !work->mode ? rc : file->ops->sync(file);
}

int direct_resize(struct stage *stage, struct call *call, struct entry *entry, uint64_t size,
                  bool by_handle)
{
    int rc = call_on(stage, call, entry->ino, NULL,
                     (struct work){"truncate", .perform = perform_truncate, .changes = true,
                                   .size = size, .mode = !by_handle},
                     NULL);

    entry_load(stage->inodes, entry->ino, entry);
    return rc;
}

static int perform_allocate(struct work *work, struct origin_direct *file)
{
    return file->ops->allocate(file, work->mode, work->offset, work->size);
}

int direct_allocate(struct stage *stage, struct call *call, struct handle *handle, int mode,
                    uint64_t offset, uint64_t size)
{
    return call_on(stage, call, handle->ino, handle,
                   (struct work){"fallocate", .perform = perform_allocate, .changes = true,
                                 .offset = offset, .size = size, .mode = mode},
                   NULL);
}

int direct_seek(struct stage *stage, uint64_t ino, uint64_t offset, int whence, uint64_t *found)
{
    struct entry entry;

    if (!entry_get(stage->cache, ino, &entry) || offset >= entry.size)
        return -ENXIO;
    *found = whence == SEEK_DATA ? offset : entry.size;
    return 0;
}

int direct_sync(struct stage *stage, struct call *call, uint64_t ino)
{
    struct direct_file *file = direct_find(stage, ino);

    if (!file || !file->first || (file->changes <= file->synced && !call->work))
        return 0;
    return work_call(call, &(struct work){"fsync", file, file->first, work_sync}, NULL);
}
