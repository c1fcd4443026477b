/* A flusher's start. The intents of a dead daemon become ops that first find out how far they got.
 */
#include <inttypes.h>
#include <string.h>

#include "stage/flush/op.h"
#include "stage/flush/order.h"

static bool closed_to(const struct origin_user *user, const struct entry *dir)
{
    int shift = dir->uid == user->uid ? 6 : user_in_group(user, dir->gid) ? 3 : 0;

    return !(dir->mode >> shift & S_IWOTH) &&
           !(dir->flags & ENTRY_OWN_MODE && dir->uid == user->uid);
}

static bool is_foreign(const struct flusher *flusher, const struct dirty_entry *dirty)
{
    const struct origin_user *user = dirty->user ? dirty->user : flusher->core->self;
    struct entry entry, dir;
    struct place place;

    if (!user->uid || !origin_can(flusher->core, ORIGIN_OWNERS) ||
        !entry_get(flusher->cache, dirty->ino, &entry) || !entry.seen.mode ||
        !link_find(flusher->cache, dirty->ino, THERE, &place) ||
        !entry_get(flusher->cache, place.dir, &dir))
        return false;
    bool inherits_group = dir.mode & S_ISGID && dir.gid == entry.gid;
    return entry.uid != user->uid || !(inherits_group || user_in_group(user, entry.gid)) ||
           closed_to(user, &dir);
}

static unsigned activity(void *context, uint64_t ino)
{
    const struct flusher *flusher = context;
    const struct dirty_entry *dirty = dirty_find(flusher, ino);
    struct open_info open = open_info(flusher->inodes, ino);
    bool writing =
        open.writers && !(dirty && dirty_overdue(dirty) && !open.rewriters && !open.mapped);

    return ((open.opens && !open.direct) || open.mapped ? ACTIVE_OPEN : 0) |
           (writing ? ACTIVE_WRITER : 0) | (dirty ? ACTIVE_PENDING : 0) |
           (dirty && dirty_urgent(dirty) ? ACTIVE_URGENT : 0) |
           (dirty && op_is_gathered(flusher, dirty->op) ? ACTIVE_GATHERED : 0) |
           (dirty && is_foreign(flusher, dirty) ? ACTIVE_FOREIGN : 0);
}

struct flusher *flusher_new(struct core *core, struct inodes *inodes, struct space *space,
                            struct fetcher *fetcher, const struct flush_events *events)
{
    struct flusher *flusher = NEW(struct flusher);

    *flusher = (struct flusher){
        core, core->cache, inodes, space, fetcher, {core, activity, flusher}, *events};
    gethostname(flusher->host, sizeof flusher->host - 1);
    flusher->host[strcspn(flusher->host, "./")] = 0;
    timer_init(core, &flusher->timer, schedule_on_time);
    TAILQ_INIT(&flusher->running);
    for (int kind = 0; kind < RULE_KINDS; kind++)
        TAILQ_INIT(&flusher->by_rule[kind]);
    flusher->has_users =
        (core->config.shared && !core->owner) || blob_next(core->cache, BLOB_USER, 0);
    flusher->conflicts = json_array();
    return flusher;
}

static int adopt(struct flusher *flusher, const struct entry *entry, struct map *unflushed)
{
    struct dirty_entry *dirty = dirty_ensure(flusher, entry);

    dirty_set_rule(flusher, dirty, entry_rule(flusher->core, entry).kind);
    if (!flusher->core->config.origin)
        return 0;
    flusher->has_archives |= packed_into(entry);
    /* Who else has changed it is not stored. */
    if (entry->mode & (S_IWGRP | S_IWOTH) || entry->uid != dirty_uid(dirty))
        dirty_set_mixed(dirty);
    if (dirty->kind != RULE_HOLD)
        map_put(unflushed, entry->ino)->number = 1;
    order_note(flusher, dirty);
    if (dirty->order && dirty->order->listed && !(entry->flags & ENTRY_WRITING))
        dirty_note_closed(flusher, dirty);
    if (times_alone(flusher->cache, entry))
        dirty_set_times_only(dirty);
    dirty_queue(flusher, dirty);
    return entry->flags & ENTRY_INTENT ? op_restore(flusher, dirty) : 0;
}

int flusher_recover(struct flusher *flusher, struct why *why)
{
    struct map unflushed = {0};
    int rc = 0;

    for (struct entry entry = {0}; !rc && entry_next(flusher->cache, entry.ino, &entry);) {
        entry_load(flusher->inodes, entry.ino, &entry);
        if (flusher->core->config.origin)
            entry_take_over(flusher->inodes, &entry);
        if (plan_needed(flusher->cache, &entry))
            rc = adopt(flusher, &entry, &unflushed);
        else if (flusher->core->config.origin)
            flush_review(flusher, entry.ino);
        if (rc)
            why_set(why, rc,
                    "the record of entry %" PRIu64 "'s flush is damaged; run 'stagefs check' on %s",
                    entry.ino, flusher->core->config.state);
        cache_checkpoint(flusher->cache);
    }
    /* Which came first is not stored, so markers and removals wait for all files. */
    map_each (slot, &flusher->dirty)
        if (flusher->core->config.origin)
            order_note_call(flusher, slot->pointer, RECOVERED_TASK);
    order_end_task(flusher, RECOVERED_TASK, &unflushed);
    for (uint64_t ino = 0; (ino = blob_next(flusher->cache, BLOB_CONFLICT, ino));) {
        const char *text;
        auto_free char *path = conflict_load(flusher->cache, ino, &text);
        conflict_show(flusher, ino, path, text);
    }
    return rc;
}
