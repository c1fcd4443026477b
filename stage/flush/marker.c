/* What a marker waits for: the files of its task, or else the `flush` files that were changed
 * before it below the same top-level directory, and are closed by now.
 */
#include <string.h>

#include "stage/flush/internal.h"

/* What an ended task changed; its markers share it. */
struct cohort {
    unsigned users;
    uint64_t seq;
    size_t passed, count;
    uint64_t inos[];
};

/* The pending files below one top-level directory, oldest first. */
TAILQ_HEAD(group, order);

struct order {
    struct dirty_entry *dirty;
    uint64_t top, seq;
    bool listed; /* in the group of `top` */
    TAILQ_ENTRY(order) in_group;
    /* Of a marker */
    int64_t made;
    uint64_t task;
    struct cohort *cohort;
};

static uint64_t top_of(struct flusher *flusher, uint64_t ino)
{
    uint64_t top = ROOT;

    for (struct place place = {ino};
         link_find(flusher->cache, place.dir, HERE, &place) && place.dir != ROOT;)
        top = place.dir;
    return top;
}

static void unlist(struct flusher *flusher, struct order *order)
{
    struct group *group = map_get(&flusher->groups, order->top).pointer;

    if (!TAKE_AS(order->listed, false))
        return;
    TAILQ_REMOVE(group, order, in_group);
    if (TAILQ_EMPTY(group)) {
        map_remove(&flusher->groups, order->top);
        free(group);
    }
}

static void enlist(struct flusher *flusher, struct order *order, uint64_t top)
{
    struct map_slot *slot = map_put(&flusher->groups, top);

    if (!slot->pointer) {
        slot->pointer = NEW(struct group);
        TAILQ_INIT((struct group *)slot->pointer);
    }
    TAILQ_INSERT_TAIL((struct group *)slot->pointer, order, in_group);
    order->top = top;
    order->seq = ++flusher->seq;
    order->listed = true;
}

static void leave_cohort(struct order *order)
{
    struct cohort *cohort = TAKE(order->cohort);

    if (cohort && !--cohort->users)
        free(cohort);
}

void marker_forget(struct flusher *flusher, struct dirty_entry *dirty)
{
    if (!dirty->order)
        return;
    unlist(flusher, dirty->order);
    leave_cohort(dirty->order);
    free(TAKE(dirty->order));
}

static bool goes_before_markers(enum rule_kind kind)
{
    return kind == RULE_FLUSH || kind == RULE_PACK || kind == RULE_THROUGH;
}

void marker_note(struct flusher *flusher, struct dirty_entry *dirty, uint64_t task)
{
    struct entry entry;

    if (!flusher->markers)
        return;
    if ((dirty->kind != RULE_MARKER && !goes_before_markers(dirty->kind)) ||
        !entry_get(flusher->cache, dirty->ino, &entry) || S_ISDIR(entry.mode) || !entry.names) {
        marker_forget(flusher, dirty);
        return;
    }
    struct order *order = dirty->order ? dirty->order : (dirty->order = NEW(struct order));
    uint64_t top = top_of(flusher, dirty->ino);
    order->dirty = dirty;
    if (dirty->kind == RULE_MARKER || top != order->top)
        unlist(flusher, order);
    if (dirty->kind != RULE_MARKER) {
        if (!order->listed)
            enlist(flusher, order, top);
        return;
    }
    order->top = top;
    order->seq = ++flusher->seq;
    order->made = clock_now();
    if (task) {
        order->task = task;
        leave_cohort(order);
    }
}

void marker_bequeath(struct flusher *flusher, const struct dirty_entry *dirty,
                     struct dirty_entry *heir)
{
    struct order *order = dirty->order, *next = heir->order;

    if (!order || !order->listed || !next || (next->listed && next->seq < order->seq))
        return;
    unlist(flusher, next);
    TAILQ_INSERT_BEFORE(order, next, in_group);
    next->top = order->top;
    next->seq = order->seq;
    next->listed = true;
}

/* The dirty entry that still has to carry what `ino` had changed by `seq`, or NULL. */
static struct dirty_entry *unflushed(struct flusher *flusher, uint64_t ino, uint64_t seq)
{
    struct dirty_entry *dirty = dirty_find(flusher, ino);
    dirty = dirty ? dirty : dirty_carrier(flusher, ino);
    return dirty && dirty->seq <= seq && dirty->kind != RULE_MARKER && dirty->kind != RULE_LOCAL
               ? dirty
               : NULL;
}

static struct dirty_entry *first_of_group(struct flusher *flusher, const struct order *marker)
{
    struct group *group = map_get(&flusher->groups, marker->top).pointer;

    for (struct order *order = group ? TAILQ_FIRST(group) : NULL; order && order->seq < marker->seq;
         order = TAILQ_NEXT(order, in_group)) {
        struct dirty_entry *dirty = order->dirty;
        if (dirty->seq >= marker->seq || !goes_before_markers(dirty->kind))
            continue;
        if (dirty->state != DIRTY_IDLE || dirty_urgent(dirty))
            return dirty;
        /* It seems open, and may have been closed just before the marker was made. */
        dirty_hold_until(marker->dirty, marker->made + RELEASE_GRACE);
    }
    return NULL;
}

static bool follows(struct flusher *flusher, const struct order *marker, uint64_t ino,
                    const char *path)
{
    const struct map *changes = task_changes(flusher, marker->task);
    struct dirty_entry *dirty = dirty_find(flusher, ino);

    if (changes)
        return map_get(changes, ino).key;
    for (size_t i = 0; marker->cohort && i < marker->cohort->count; i++)
        if (marker->cohort->inos[i] == ino)
            return true;
    if (marker->cohort && marker->task != RECOVERED_TASK)
        return false;
    auto_free char *top = must(strndup(path, strchr(path, '/') ? strcspn(path, "/") : 0));
    return entry_at(flusher->cache, top) == marker->top &&
           !(dirty && dirty->order && dirty->order->seq > marker->seq);
}

static bool withhold(struct flusher *flusher, struct dirty_entry *marker, uint64_t ino,
                     const char *path)
{
    struct entry entry;

    if (marker->kind != RULE_MARKER || !marker->order || marker->ino == ino || marker->op ||
        !follows(flusher, marker->order, ino, path) ||
        !entry_get(flusher->cache, marker->ino, &entry))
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
    if (!flusher->markers)
        return;
    map_each (slot, &flusher->dirty)
        if (withhold(flusher, slot->pointer, ino, path))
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

bool marker_ready(struct flusher *flusher, struct dirty_entry *dirty, struct dirty_entry **blocker)
{
    if (!dirty->order || dirty->order->listed)
        marker_note(flusher, dirty, 0);
    struct order *order = dirty->order;
    if (!order)
        return true;
    struct cohort *cohort = order->cohort;
    const struct map *changes = task_changes(flusher, order->task);

    if (withheld(flusher, dirty) || (changes && !dirty_in_barrier(dirty)))
        return false;
    if (changes) {
        map_each (slot, changes)
            if ((*blocker = unflushed(flusher, slot->key, dirty->barrier_seq)))
                break;
    } else if (cohort) {
        for (; cohort->passed < cohort->count; cohort->passed++) {
            *blocker = unflushed(flusher, cohort->inos[cohort->passed], cohort->seq);
            /* A file that has been moved under `hold` since waits for a barrier. */
            if (*blocker && ((*blocker)->kind != RULE_HOLD || dirty_urgent(*blocker)))
                break;
            *blocker = NULL;
        }
    } else {
        *blocker = first_of_group(flusher, order);
    }
    if (!*blocker && dirty->not_before > clock_now()) {
        dirty_queue(flusher, dirty);
        return false;
    }
    return !*blocker;
}

void markers_release(struct flusher *flusher, uint64_t task, const struct map *changed)
{
    struct cohort *cohort = NULL;

    map_each (slot, changed) {
        struct dirty_entry *dirty = dirty_find(flusher, slot->key);
        if (!dirty || !dirty->order || dirty->order->task != task)
            continue;
        if (!cohort) {
            cohort = must(calloc(1, sizeof *cohort + changed->count * sizeof(uint64_t)));
            cohort->seq = flusher->seq;
            map_each (member, changed)
                cohort->inos[cohort->count++] = member->key;
        }
        cohort->users++;
        dirty->order->cohort = cohort;
    }
}
