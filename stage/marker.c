/* What a marker waits for: the files of its task, or else the `flush` files that were changed
 * before it below the same top-level directory, and are closed by now.
 */
#include <string.h>

#include "stage/flush.h"

/* What an ended task changed; its markers share it. */
struct cohort {
    unsigned users;
    uint64_t tick;
    size_t passed, count;
    uint64_t inos[];
};

/* The pending files below one top-level directory, oldest first. */
TAILQ_HEAD(group, order);

struct order {
    struct pend *pend;
    uint64_t top, tick;
    bool listed; /* in the group of `top` */
    TAILQ_ENTRY(order) in_group;
    /* Of a marker */
    int64_t made;
    uint64_t task;
    struct cohort *cohort;
};

static uint64_t top_of(struct stage *stage, uint64_t ino)
{
    uint64_t top = ROOT;

    for (struct place place = {ino};
         link_find(stage->cache, place.dir, HERE, &place) && place.dir != ROOT;)
        top = place.dir;
    return top;
}

static void unlist(struct stage *stage, struct order *order)
{
    struct group *group = map_get(&stage->groups, order->top).pointer;

    if (!TAKE_AS(order->listed, false))
        return;
    TAILQ_REMOVE(group, order, in_group);
    if (TAILQ_EMPTY(group)) {
        map_remove(&stage->groups, order->top);
        free(group);
    }
}

static void enlist(struct stage *stage, struct order *order, uint64_t top)
{
    struct map_slot *slot = map_put(&stage->groups, top);

    if (!slot->pointer) {
        slot->pointer = NEW(struct group);
        TAILQ_INIT((struct group *)slot->pointer);
    }
    TAILQ_INSERT_TAIL((struct group *)slot->pointer, order, in_group);
    order->top = top;
    order->tick = ++stage->tick;
    order->listed = true;
}

static void leave_cohort(struct order *order)
{
    struct cohort *cohort = TAKE(order->cohort);

    if (cohort && !--cohort->users)
        free(cohort);
}

void marker_forget(struct stage *stage, struct pend *pend)
{
    if (!pend->order)
        return;
    unlist(stage, pend->order);
    leave_cohort(pend->order);
    free(TAKE(pend->order));
}

static bool goes_before_markers(enum rule_kind kind)
{
    return kind == RULE_FLUSH || kind == RULE_PACK || kind == RULE_THROUGH;
}

void marker_note(struct stage *stage, struct pend *pend, uint64_t task)
{
    struct entry entry;

    if (!stage->markers)
        return;
    if ((pend->kind != RULE_MARKER && !goes_before_markers(pend->kind)) ||
        !entry_get(stage->cache, pend->ino, &entry) || S_ISDIR(entry.mode) || !entry.names) {
        marker_forget(stage, pend);
        return;
    }
    struct order *order = pend->order ? pend->order : (pend->order = NEW(struct order));
    uint64_t top = top_of(stage, pend->ino);
    order->pend = pend;
    if (pend->kind == RULE_MARKER || top != order->top)
        unlist(stage, order);
    if (pend->kind != RULE_MARKER) {
        if (!order->listed)
            enlist(stage, order, top);
        return;
    }
    order->top = top;
    order->tick = ++stage->tick;
    order->made = clock_now();
    if (task) {
        order->task = task;
        leave_cohort(order);
    }
}

void marker_inherit(struct stage *stage, const struct pend *pend, struct pend *heir)
{
    struct order *order = pend->order, *next = heir->order;

    if (!order || !order->listed || !next || (next->listed && next->tick < order->tick))
        return;
    unlist(stage, next);
    TAILQ_INSERT_BEFORE(order, next, in_group);
    next->top = order->top;
    next->tick = order->tick;
    next->listed = true;
}

/* The pend that still has to carry what `ino` had changed by `tick`, or NULL. */
static struct pend *unflushed(struct stage *stage, uint64_t ino, uint64_t tick)
{
    struct pend *pend = pend_find(stage, ino);
    pend = pend ? pend : pack_pend(stage, ino);
    return pend && pend->tick <= tick && pend->kind != RULE_MARKER && pend->kind != RULE_LOCAL
               ? pend
               : NULL;
}

static struct pend *first_of_group(struct stage *stage, const struct order *marker)
{
    struct group *group = map_get(&stage->groups, marker->top).pointer;

    for (struct order *order = group ? TAILQ_FIRST(group) : NULL;
         order && order->tick < marker->tick; order = TAILQ_NEXT(order, in_group)) {
        struct pend *pend = order->pend;
        if (pend->tick >= marker->tick || !goes_before_markers(pend->kind))
            continue;
        if (pend->state != PEND_IDLE || pend_urgent(pend))
            return pend;
        /* It seems open, and may have been closed just before the marker was made. */
        marker->pend->not_before = marker->made + RELEASE_GRACE;
    }
    return NULL;
}

static bool follows(struct stage *stage, const struct order *marker, uint64_t ino, const char *path)
{
    const struct map *changes = task_changes(stage, marker->task);
    struct pend *pend = pend_find(stage, ino);

    if (changes)
        return map_get(changes, ino).key;
    for (size_t i = 0; marker->cohort && i < marker->cohort->count; i++)
        if (marker->cohort->inos[i] == ino)
            return true;
    if (marker->cohort && marker->task != RECOVERED_TASK)
        return false;
    auto_free char *top = must(strndup(path, strchr(path, '/') ? strcspn(path, "/") : 0));
    return entry_at(stage, top) == marker->top &&
           !(pend && pend->order && pend->order->tick > marker->tick);
}

static bool withhold(struct stage *stage, struct pend *marker, uint64_t ino, const char *path)
{
    struct entry entry;

    if (marker->kind != RULE_MARKER || !marker->order || marker->ino == ino || marker->flight ||
        !follows(stage, marker->order, ino, path) || !entry_get(stage->cache, marker->ino, &entry))
        return false;
    auto_free char *why = text_format(
        "withheld because of the conflict at %s; touch it again to release it, or remove it", path);
    blob_put(stage->cache, BLOB_WITHHELD, entry.ino, why, strlen(why));
    entry.flags |= ENTRY_WITHHELD;
    entry_put(stage->cache, &entry);
    return true;
}

void markers_withhold(struct stage *stage, uint64_t ino, const char *path)
{
    if (!stage->markers)
        return;
    map_each (slot, &stage->pends)
        if (withhold(stage, slot->pointer, ino, path))
            cache_checkpoint(stage->cache);
}

static bool withheld(struct stage *stage, struct pend *pend)
{
    struct entry entry;

    for (uint64_t ino = 0; (ino = blob_next(stage->cache, BLOB_CONFLICT, ino));) {
        const char *text;
        auto_free char *path = conflict_load(stage, ino, &text);
        if (withhold(stage, pend, ino, path))
            break;
    }
    return entry_get(stage->cache, pend->ino, &entry) && entry.flags & ENTRY_WITHHELD;
}

bool marker_ready(struct stage *stage, struct pend *pend, struct pend **blocker)
{
    if (!pend->order || pend->order->listed)
        marker_note(stage, pend, 0);
    struct order *order = pend->order;
    if (!order)
        return true;
    struct cohort *cohort = order->cohort;
    const struct map *changes = task_changes(stage, order->task);

    if (withheld(stage, pend) || (changes && !pend->barriers[0]))
        return false;
    if (changes) {
        map_each (slot, changes)
            if ((*blocker = unflushed(stage, slot->key, pend->urged)))
                break;
    } else if (cohort) {
        while (cohort->passed < cohort->count &&
               !(*blocker = unflushed(stage, cohort->inos[cohort->passed], cohort->tick)))
            cohort->passed++;
    } else {
        *blocker = first_of_group(stage, order);
    }
    if (!*blocker && pend->not_before > clock_now()) {
        pend_queue(stage, pend);
        return false;
    }
    return !*blocker;
}

void markers_release(struct stage *stage, uint64_t task, const struct map *changed)
{
    struct cohort *cohort = NULL;

    map_each (slot, changed) {
        struct pend *pend = pend_find(stage, slot->key);
        if (!pend || !pend->order || pend->order->task != task)
            continue;
        if (!cohort) {
            cohort = must(calloc(1, sizeof *cohort + changed->count * sizeof(uint64_t)));
            cohort->tick = stage->tick;
            map_each (member, changed)
                cohort->inos[cohort->count++] = member->key;
        }
        cohort->users++;
        pend->order->cohort = cohort;
    }
}
