/* What is particular to markers. One of a task waits for that task's end, and for all that it has
 * changed. A conflict among the files before a marker withholds it.
 */
#include <string.h>

#include "stage/flush/order.h"

/* The dirty entry that still has to carry what `ino` had changed by `seq`, or NULL. */
static struct dirty_entry *unflushed(struct flusher *flusher, uint64_t ino, uint64_t seq)
{
    struct dirty_entry *dirty = dirty_find(flusher, ino);
    dirty = dirty ? dirty : dirty_carrier(flusher, ino);
    return dirty && dirty->seq <= seq && dirty->kind != RULE_MARKER && dirty->kind != RULE_LOCAL &&
                   !dirty->times_only
               ? dirty
               : NULL;
}

static bool share_top(struct flusher *flusher, uint64_t ino, const char *path)
{
    auto_free char *own = entry_path_any(flusher->cache, ino);
    size_t size = strcspn(path, "/");

    return path[size] ? !strncmp(own, path, size + 1) : !strchr(own, '/');
}

static bool follows(struct flusher *flusher, const struct dirty_entry *marker, uint64_t ino,
                    const char *path)
{
    const struct order *order = marker->order;
    const struct map *changes =
        order->cohort ? &order->cohort->changed : task_changes(flusher, order->task);
    const struct dirty_entry *dirty = dirty_find(flusher, ino);
    const struct origin_user *user = user_stored(flusher, ino);

    if (changes && (order->task != RECOVERED_TASK || map_get(changes, ino).key))
        return map_get(changes, ino).key;
    /* A marker in a state of format 1 was made to vouch for its top-level directory alone. */
    if (changes && cache_found_format(flusher->cache) == 1 &&
        !share_top(flusher, marker->ino, path))
        return false;
    return (user ? user->uid : 0) == dirty_uid(marker) &&
           !(dirty && dirty->order && dirty->order->seq > order->seq);
}

static bool withhold(struct flusher *flusher, struct dirty_entry *marker, uint64_t ino,
                     const char *path)
{
    struct entry entry;

    if (marker->kind != RULE_MARKER || !marker->order || marker->ino == ino || marker->op ||
        !follows(flusher, marker, ino, path) || !entry_get(flusher->cache, marker->ino, &entry))
        return false;
    auto_free char *why = text_format(
        "withheld because of the conflict at %s; touch it again to release it, or remove it", path);
    blob_put(flusher->cache, BLOB_WITHHELD, entry.ino, why, strlen(why));
    entry_withheld(&entry);
    entry_put(flusher->cache, &entry);
    return true;
}

void markers_withhold(struct flusher *flusher, uint64_t ino, const char *path)
{
    struct dirty_entry *marker;

    TAILQ_FOREACH (marker, &flusher->by_rule[RULE_MARKER], of_rule)
        if (withhold(flusher, marker, ino, path))
            cache_checkpoint(flusher->cache);
}

static bool withheld(struct flusher *flusher, struct dirty_entry *dirty)
{
    struct entry entry;

    for (uint64_t ino = 0; (ino = blob_next(flusher->cache, BLOB_CONFLICT, ino));) {
        const char *text;
        auto_free char *path = conflict_load(flusher->cache, ino, &text);
        if (withhold(flusher, dirty, ino, path))
            break;
    }
    return entry_get(flusher->cache, dirty->ino, &entry) && entry.flags & ENTRY_WITHHELD;
}

static struct dirty_entry *first_of_cohort(struct flusher *flusher, struct cohort *cohort)
{
    for (struct map_slot *next; (next = map_next(&cohort->changed, cohort->passed));
         cohort->passed = next) {
        struct dirty_entry *dirty = unflushed(flusher, next->key, cohort->seq);
        /* A file that has been moved under `hold` since waits for a barrier. */
        if (dirty && (dirty->kind != RULE_HOLD || dirty_urgent(dirty)))
            return dirty;
    }
    return NULL;
}

bool marker_ready(struct flusher *flusher, struct dirty_entry *dirty, struct dirty_entry **blocker)
{
    if (!dirty->order || !dirty->order->gate)
        order_note(flusher, dirty);
    const struct order *order = dirty->order;
    const struct map *changes = task_changes(flusher, order->task);

    *blocker = NULL;
    if (withheld(flusher, dirty) || (changes && !dirty_in_barrier(dirty)))
        return false;
    if (order->cohort && order->task != RECOVERED_TASK)
        return !(*blocker = first_of_cohort(flusher, order->cohort));
    if (!changes)
        return order_gate_open(flusher, dirty, dirty, blocker) &&
               !(order->cohort && (*blocker = first_of_cohort(flusher, order->cohort)));
    map_each (slot, changes)
        if ((*blocker = unflushed(flusher, slot->key, dirty->barrier_seq)))
            return false;
    return true;
}
