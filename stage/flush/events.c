/* What the flusher does when it is told of an event. */
#include "stage/flush/order.h"
#include "stage/flush/refusal.h"

/* What another user has left unflushed, and could not be flushed first, stays theirs. */
static void take_for_user(struct flusher *flusher, const struct call *call,
                          const struct entry *entry)
{
    struct dirty_entry *dirty = dirty_find(flusher, entry->ino);

    if (dirty && entry->names && !dirty->times_only &&
        dirty_uid(dirty) != (call->user ? call->uid : 0)) {
        if (call->user)
            dirty_set_mixed(dirty);
        return;
    }
    user_store(flusher, entry->ino, call->user);
    if (dirty)
        dirty_set_user(dirty, call->user);
}

void flush_changed(struct flusher *flusher, struct call *call, struct entry *entry,
                   const struct rule *rule)
{
    if (entry->flags & ENTRY_WITHHELD)
        blob_delete(flusher->cache, BLOB_WITHHELD, entry->ino);
    entry_changed(entry);
    entry_put(flusher->cache, entry);
    struct dirty_entry *dirty = dirty_find(flusher, entry->ino);
    if (call)
        take_for_user(flusher, call, entry);
    if (dirty)
        dirty_note_change(dirty, call);
    if (dirty && !entry->names)
        order_file_removed(flusher, dirty);
    if (!plan_needed(flusher->cache, entry)) {
        flush_review(flusher, entry->ino);
        return;
    }
    bool fresh = !dirty;
    if (fresh)
        dirty_note_change(dirty = dirty_ensure(flusher, entry), call);
    dirty_set_rule(flusher, dirty,
                   rule && !packed_into(entry) ? rule->kind
                                               : entry_rule(flusher->core, entry).kind);
    dirty_restart_delay(flusher, dirty, entry, fresh);
    if (call)
        order_note_call(flusher, dirty, task_note(flusher, call, entry->ino));
    else
        order_note(flusher, dirty);
}

void flush_involved(struct flusher *flusher, const struct call *call, uint64_t ino)
{
    struct dirty_entry *dirty = dirty_find(flusher, ino);
    uint64_t task = task_note(flusher, call, ino);

    /* The copy that a spilled file has left under its name becomes a removal only now. */
    if (dirty && !dirty->order)
        order_note_call(flusher, dirty, task);
}

void flush_renamed_over(struct flusher *flusher, uint64_t ino)
{
    struct dirty_entry *dirty = dirty_find(flusher, ino);

    if (dirty && dirty->order && dirty->order->gate)
        dirty->order->renamed_over = true;
}

void flush_opened(struct flusher *flusher, const struct call *call, const struct entry *entry)
{
    take_for_user(flusher, call, entry);
    task_note(flusher, call, entry->ino);
}

void flush_closes_known(struct flusher *flusher)
{
    struct map waiting = TAKE_AS(flusher->awaiting_closes, (struct map){0});

    map_each (slot, &waiting) {
        struct dirty_entry *dirty = dirty_find(flusher, slot->key);
        if (dirty && dirty->state == DIRTY_IDLE)
            dirty_queue(flusher, dirty);
    }
    map_clear(&waiting);
}

void flush_closed(struct flusher *flusher, const struct entry *entry)
{
    struct dirty_entry *dirty = dirty_find(flusher, entry->ino);

    if (dirty)
        dirty_closed(flusher, dirty, entry);
}

void flush_review(struct flusher *flusher, uint64_t ino)
{
    struct dirty_entry *dirty = dirty_find(flusher, ino);
    struct entry entry;
    bool exists = entry_get(flusher->cache, ino, &entry);

    if ((dirty && dirty->op) ||
        (exists && (plan_needed(flusher->cache, &entry) || (dirty && dirty->spill)))) {
        if (!dirty) {
            dirty = dirty_ensure(flusher, &entry);
            dirty_set_rule(flusher, dirty, entry_rule(flusher->core, &entry).kind);
            order_note(flusher, dirty);
        }
        waits_moved(dirty);
        if (dirty->state != DIRTY_RETRY)
            dirty_queue(flusher, dirty);
        return;
    }
    if (dirty) {
        order_forget(flusher, dirty);
        dirty_free(flusher, dirty);
        if (!flusher->dirty.count)
            refusals_forget(flusher);
    }
    entry_reap(flusher->inodes, ino);
}

void flush_directory_moved(struct flusher *flusher, uint64_t dir)
{
    struct map below = {0};
    struct entry entry;

    if (TAILQ_EMPTY(&flusher->by_rule[RULE_HOLD]) && TAILQ_EMPTY(&flusher->by_rule[RULE_LOCAL]))
        return;
    const struct map *moved = entries_below(flusher, dir, "", &below) ? &below : &flusher->dirty;
    map_each (slot, moved) {
        struct dirty_entry *dirty = dirty_find(flusher, slot->key);
        if (!dirty || (dirty->kind != RULE_HOLD && dirty->kind != RULE_LOCAL) ||
            !entry_get(flusher->cache, dirty->ino, &entry))
            continue;
        enum rule_kind kind = entry_rule(flusher->core, &entry).kind;
        if (kind == dirty->kind)
            continue;
        dirty_set_rule(flusher, dirty, kind);
        dirty_restart_delay(flusher, dirty, &entry, true);
        order_note(flusher, dirty);
    }
    map_clear(&below);
}

void flush_bequeath(struct flusher *flusher, struct dirty_entry *dirty, uint64_t heir)
{
    user_store(flusher, heir, dirty->user);
    flush_review(flusher, heir);
    struct dirty_entry *next = dirty_find(flusher, heir);
    if (!next)
        return;
    dirty_bequeath(dirty, next);
    tasks_bequeath(flusher, dirty->ino, heir);
    waits_bequeath(dirty, next);
    dirty_queue(flusher, next);
}

int flush_before_overwrite(struct flusher *flusher, struct call *call, uint64_t ino,
                           struct range range)
{
    return flush_reads_body(flusher, ino)
               ? snapshot_protect(dirty_find(flusher, ino)->op->snapshot, call, range)
               : 0;
}

bool flush_is_pending(const struct flusher *flusher, uint64_t ino)
{
    return dirty_find(flusher, ino);
}

bool flush_overrides_origin(const struct flusher *flusher, uint64_t ino)
{
    const struct dirty_entry *dirty = dirty_find(flusher, ino);

    return dirty && !dirty->times_only;
}

bool flush_reads_body(const struct flusher *flusher, uint64_t ino)
{
    const struct dirty_entry *dirty = dirty_find(flusher, ino);

    return dirty && dirty->op && dirty->op->snapshot;
}
