/* What each kind of barrier covers. */
#include "stage/flush/op.h"
#include "stage/flush/order.h"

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
    for (struct place place = {dir}; slot_next_pending(flusher->cache, &place, &slot);) {
        const uint64_t both[] = {slot.here, slot.there};
        for (size_t i = 0; i < COUNT(both); i++) {
            struct dirty_entry *dirty = dirty_find(flusher, both[i]);
            if (dirty && dirty->kind != RULE_HOLD && dirty->kind != RULE_MARKER &&
                !in_progress(flusher, both[i]))
                barrier_add(barrier, both[i]);
        }
    }
    return barrier_start_for(barrier, call, false);
}

static bool concerns(const struct dirty_entry *dirty, uid_t user)
{
    return dirty_belongs_to(dirty, user) || dirty->mixed;
}

struct direct_scope {
    struct flusher *flusher;
    struct barrier *barrier;
    const char *top;
};

static bool cover_if_direct(void *context, uint64_t ino)
{
    const struct direct_scope *scope = context;
    struct flusher *flusher = scope->flusher;

    if (!open_info(flusher->inodes, ino).direct)
        return true;
    auto_free char *path = entry_path_any(flusher->cache, ino);
    if (path_within(path, scope->top))
        flusher->events.covers_direct(flusher->events.context, scope->barrier, ino);
    return true;
}

static void cover_direct_files(struct direct_scope scope)
{
    struct flusher *flusher = scope.flusher;
    struct map below = {0};

    if (!rules_use(flusher->core->config.rules, RULE_THROUGH))
        return;
    if (!entries_below(flusher, ROOT, scope.top, &below))
        open_files_each(flusher->inodes, cover_if_direct, &scope);
    map_each (slot, &below)
        cover_if_direct(&scope, slot->key);
    map_clear(&below);
}

struct barrier *flush_sync(struct flusher *flusher, uid_t user, const char *path,
                           enum barrier_scope scope)
{
    LOCKED(flusher->core);
    struct barrier *barrier = barrier_new(flusher, URGENT_SYNC);
    barrier_keep_to(barrier, user);
    struct map within = dirty_within(flusher, path);
    map_each (slot, &within) {
        if (!concerns(slot->pointer, user))
            continue;
        /* It may be closed already: the kernel tells us only after close() has returned. */
        if (scope == BARRIER_CLOSED && open_info(flusher->inodes, slot->key).writers)
            dirty_urge_at_close(slot->pointer);
        else if (*path || user != ALL_USERS)
            barrier_add(barrier, slot->key);
        else
            barrier_join(barrier, slot->pointer);
    }
    map_clear(&within);
    if (scope == BARRIER_ALL)
        cover_direct_files((struct direct_scope){flusher, barrier, path});
    uint64_t top = entry_at(flusher->cache, path);
    if (top && user == ALL_USERS)
        barrier_add(barrier, top);
    /* A file that is flushed is not at its path until the user's directories above it have moved.
     */
    for (struct place place = {top};
         top && user != ALL_USERS && link_find(flusher->cache, place.dir, HERE, &place);)
        if (flush_overrides_origin(flusher, place.dir) &&
            concerns(dirty_find(flusher, place.dir), user))
            barrier_add(barrier, place.dir);
    for (uint64_t ino = 0; (ino = blob_next(flusher->cache, BLOB_CONFLICT, ino));) {
        const char *text;
        auto_free char *at = conflict_load(flusher->cache, ino, &text);
        if (path_within(at, path))
            barrier_add_conflict(barrier, ino, at, text);
    }
    barrier_start(barrier);
    return barrier;
}

/* Returns whether the call has not had a flush first for this entry yet. */
static bool note_first(struct call *call, uint64_t ino)
{
    for (size_t i = 0; i < COUNT(call->flushed_first) && call->flushed_first[i] != ino; i++)
        if (!call->flushed_first[i]) {
            call->flushed_first[i] = ino;
            return true;
        }
    return false;
}

/* The scheduler may change entries, so the call starts again even if there is nothing to wait for.
 */
static int start_first(struct flusher *flusher, struct barrier *barrier, struct call *call)
{
    return barrier_start_first(barrier, call) ? PARKED : call_restart(flusher->core, call);
}

static int flush_with_path(struct flusher *flusher, struct call *call, uint64_t ino)
{
    struct barrier *barrier = barrier_new(flusher, URGENT_TASK);

    barrier_add(barrier, ino);
    return start_first(flusher, barrier, call);
}

int flush_first(struct flusher *flusher, struct call *call, uint64_t ino)
{
    if (call->first && barrier_start_first(call->first, call))
        return PARKED;
    return dirty_find(flusher, ino) && note_first(call, ino) ? flush_with_path(flusher, call, ino)
                                                             : 0;
}

static bool is_anothers(const struct dirty_entry *dirty, const struct call *call)
{
    return dirty && !dirty->times_only && dirty->kind != RULE_LOCAL &&
           dirty_uid(dirty) != (call->user ? call->uid : 0);
}

static bool others_bear_on(struct flusher *flusher, const struct call *call, uint64_t ino)
{
    struct place place = {ino};
    struct entry entry;

    /* A directory that the origin lacks is made with all that it has here, whoever needs it. */
    do
        if (is_anothers(dirty_find(flusher, place.dir), call) &&
            entry_get(flusher->cache, place.dir, &entry) &&
            (!S_ISDIR(entry.mode) || entry_is_there(flusher->cache, entry.ino) ||
             entry.flags & ENTRY_INTENT))
            return true;
    while (link_find(flusher->cache, place.dir, HERE, &place));
    return false;
}

int flush_others_first(struct flusher *flusher, struct call *call, uint64_t ino, bool below)
{
    if (call->first && barrier_start_first(call->first, call))
        return PARKED;
    if (!flusher->has_users)
        return 0;
    if (!below)
        return others_bear_on(flusher, call, ino) && note_first(call, ino)
                   ? flush_with_path(flusher, call, ino)
                   : 0;
    if (!note_first(call, ino))
        return 0;
    auto_free char *top = entry_path_any(flusher->cache, ino);
    struct map within = dirty_within(flusher, top);
    bool any = others_bear_on(flusher, call, ino);
    map_each (slot, &within)
        any = any || is_anothers(slot->pointer, call);
    struct barrier *barrier = any ? barrier_new(flusher, URGENT_TASK) : NULL;
    if (barrier)
        barrier_add(barrier, ino);
    map_each (slot, &within)
        if (barrier && is_anothers(dirty_find(flusher, slot->key), call))
            barrier_add(barrier, slot->key);
    map_clear(&within);
    return barrier ? start_first(flusher, barrier, call) : 0;
}

struct barrier *flush_task_end(struct task *task)
{
    struct flusher *flusher = task->flusher;

    LOCKED(flusher->core);
    struct barrier *barrier = barrier_new(flusher, URGENT_TASK);
    barrier_keep_to(barrier, task->user);
    map_each (slot, &task->changed) {
        barrier_add(barrier, slot->key);
        cover_if_direct(&(struct direct_scope){flusher, barrier, ""}, slot->key);
    }
    order_end_task(flusher, task->number, &task->changed);
    task_free(task);
    barrier_start(barrier);
    return barrier;
}
