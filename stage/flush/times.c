/* The times of directories. A flush moves them at the origin, later than the calls that it stands
 * for. So the mount does not show that, and a directory that it has made, or whose time was set,
 * gets its time back at the origin after the names in it.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/op.h"

bool times_alone(struct cache *cache, const struct entry *entry)
{
    struct place place;

    return S_ISDIR(entry->mode) &&
           (entry->flags & (ENTRY_CHANGES | ENTRY_INTENT)) == ENTRY_NEW_MTIME &&
           (entry->ino == ROOT || (link_find(cache, entry->ino, HERE, &place) &&
                                   slot_get(cache, &place).there == entry->ino));
}

static void restore_later(struct flusher *flusher, struct dirty_entry *cause, struct entry *dir)
{
    struct dirty_entry *dirty = dirty_find(flusher, dir->ino);
    bool fresh = !dirty;
    /* A time that a call has set, and that is still pending, is a change like any other. */
    bool by_call = dirty && !dirty->times_only && dir->flags & ENTRY_NEW_MTIME;

    entry_attrs_changed(dir, ENTRY_NEW_MTIME);
    entry_put(flusher->cache, dir);
    if (fresh) {
        dirty = dirty_ensure(flusher, dir);
        dirty_set_rule(flusher, dirty, entry_rule(flusher->core, dir).kind);
    }
    if (!by_call && times_alone(flusher->cache, dir))
        dirty_set_times_only(dirty);
    if (dirty->times_only && dirty->state != DIRTY_RETRY)
        dirty_restart_delay(flusher, dirty, dir, fresh);
    waits_disturbed(cause, dirty);
}

static void note_own_change(const struct flush_op *op, uint64_t ino)
{
    int64_t now = clock_wall(), took = clock_now() - op->transfer.began;

    /* The origin's clock may be ahead of ours. */
    learn_own_change(op->flusher->inodes, ino,
                     op->st.ctime > now - took ? MAX(now, op->st.ctime + took) : now);
}

static void disturbed(const struct flush_op *op, uint64_t ino)
{
    struct flusher *flusher = op->flusher;
    struct entry dir;

    note_own_change(op, ino);
    if (entry_get(flusher->cache, ino, &dir) && dir.flags & ENTRY_OWN_MTIME && dir.names &&
        entry_is_there(flusher->cache, ino))
        restore_later(flusher, dirty_find(flusher, op->ino), &dir);
}

/* In a tree of packs, a step may add an archive or a directory anywhere above its name. A batch
 * adds only its archive, and brings the times of its packed directories along. */
static void disturbed_above(const struct flush_op *op, uint64_t dir, const char *path)
{
    const struct core *core = op->flusher->core;
    const bool only_time = S_ISDIR(op->intent.type) && op->attrs.set == ORIGIN_SET_MTIME;
    struct place place = {dir};
    struct rule_tops tops;

    if (!dir || !core->config.origin->ops->batch)
        return;
    auto_free char *above = must(strdup(path));
    do {
        *(strrchr(above, '/') ?: above) = 0;
        if (!rules_pack_tops(core->config.rules, above, &tops))
            return;
        if (tops.deepest == strlen(above) || !(op_is_batched(op) || only_time))
            disturbed(op, place.dir);
        else
            note_own_change(op, place.dir);
    } while (link_find(core->cache, place.dir, THERE, &place) ||
             link_find(core->cache, place.dir, HERE, &place));
}

void times_after(const struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    enum step_kind kind = intent->kind;

    /* A step on the directory itself moves its ctime, even one that seems to have failed. */
    if (S_ISDIR(intent->type) && kind != STEP_MKDIR &&
        !(op->foreign && op->outcome == OUTCOME_DONE))
        note_own_change(op, op->ino);
    disturbed_above(op, intent->from.dir, op->claim.from);
    disturbed_above(op, intent->to.dir, op->claim.to);
    if (op_is_batched(op)) {
        note_own_change(op, op->ino);
        return;
    }
    if (kind == STEP_MOVE || kind == STEP_REMOVE)
        disturbed(op, intent->from.dir);
    if (intent->to.dir && !(intent->replaced == op->ino &&
                            (kind == STEP_APPEND || intent->published == PROGRESS_IN_PLACE)))
        disturbed(op, intent->to.dir);
    if (kind == STEP_MKDIR &&
        (op->outcome == OUTCOME_DONE || (op->outcome == OUTCOME_MERGED && op->again)))
        disturbed(op, op->ino);
}
