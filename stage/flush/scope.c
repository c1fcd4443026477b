/* What each kind of barrier covers. */
#include "stage/flush/op.h"

int flush_call(struct flusher *flusher, struct call *call, uint64_t a, uint64_t b, uint64_t c)
{
    struct barrier *barrier = barrier_new(flusher, URGENT_TASK);
    const uint64_t all[] = {a, b, c};

    for (size_t i = 0; i < COUNT(all); i++)
        if (all[i])
            barrier_add(barrier, all[i]);
    return barrier_start_for(barrier, call, false);
}

int flush_call_leniently(struct flusher *flusher, struct call *call, uint64_t ino)
{
    struct barrier *barrier = barrier_new(flusher, URGENT_TASK);

    barrier_add(barrier, ino);
    return barrier_start_for(barrier, call, true);
}

static bool in_progress(struct flusher *flusher, uint64_t ino)
{
    struct entry entry;

    return entry_get(flusher->cache, ino, &entry) && entry.names && entry.flags & ENTRY_WRITING &&
           entry.flags & (ENTRY_DIRTY | ENTRY_SPILLED);
}

int flush_call_directory(struct flusher *flusher, struct call *call, uint64_t dir)
{
    struct barrier *barrier = barrier_new(flusher, URGENT_TASK);
    struct slot slot;

    barrier_add(barrier, dir);
    for (struct place place = {dir}; slot_next(flusher->cache, &place, &slot);) {
        const uint64_t both[] = {slot.here, slot.there};
        for (size_t i = 0; slot.here != slot.there && i < COUNT(both); i++) {
            struct dirty_entry *dirty = dirty_find(flusher, both[i]);
            if (dirty && dirty->kind != RULE_HOLD && dirty->kind != RULE_MARKER &&
                !in_progress(flusher, both[i]))
                barrier_add(barrier, both[i]);
        }
    }
    return barrier_start_for(barrier, call, false);
}

static bool named_within(struct flusher *flusher, uint64_t ino, const char *top)
{
    const struct flush_op *op = dirty_find(flusher, ino)->op;

    /* A file that was removed during its first flush has no name on either side yet. */
    if (*top && op && op->claim.to) {
        auto_free char *path = place_path_any(flusher->cache, &op->intent.to, HERE);
        if (path_within(path, top) || path_within(op->claim.to, top))
            return true;
    }
    for (struct link link = {0}; *top && link_next(flusher->cache, ino, &link);)
        for (enum side side = HERE; side <= THERE; side++) {
            auto_free char *path = place_path_any(flusher->cache, &link.place, side);
            if (path_within(path, top))
                return true;
        }
    return !*top;
}

struct barrier *flush_sync(struct flusher *flusher, const char *path, enum barrier_scope scope)
{
    LOCKED(flusher->core);
    struct barrier *barrier = barrier_new(flusher, URGENT_SYNC);
    map_each (slot, &flusher->dirty) {
        if (!named_within(flusher, slot->key, path))
            continue;
        /* It may be closed already: the kernel tells us only after close() has returned. */
        if (scope == BARRIER_CLOSED && open_info(flusher->inodes, slot->key).writers)
            dirty_urge_at_close(slot->pointer);
        else if (*path)
            barrier_add(barrier, slot->key);
        else
            barrier_join(barrier, slot->pointer);
    }
    uint64_t top = entry_at(flusher->cache, path);
    if (top)
        barrier_add(barrier, top);
    for (uint64_t ino = 0; (ino = blob_next(flusher->cache, BLOB_CONFLICT, ino));) {
        const char *text;
        auto_free char *at = conflict_load(flusher->cache, ino, &text);
        if (path_within(at, path))
            barrier_add_conflict(barrier, ino, at, text);
    }
    barrier_start(barrier);
    return barrier;
}

struct barrier *flush_task_end(struct task *task)
{
    struct flusher *flusher = task->flusher;

    LOCKED(flusher->core);
    struct barrier *barrier = barrier_new(flusher, URGENT_TASK);
    map_each (slot, &task->changed)
        barrier_add(barrier, slot->key);
    markers_release(flusher, task->number, &task->changed);
    task_free(task);
    barrier_start(barrier);
    return barrier;
}
