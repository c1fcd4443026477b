/* The scheduler: asks the planner about each pend that is due, and starts the step or notes what
 * the pend waits for.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"

#define LONG_FLIGHT (2 * SECOND) /* one that is older no longer holds others up */

static bool failed_since(const struct pend *pend, const struct pend *asker)
{
    return pend->state == PEND_RETRY && pend->failure->tick > asker->urged;
}

static void wait_for(struct stage *stage, struct pend *pend, struct pend *other)
{
    if (!failed_since(other, pend)) {
        if (other->state == PEND_RETRY) {
            other->due = clock_now();
            pend_queue(stage, other);
        }
        pend_wait(stage, pend, other);
        return;
    }
    auto_free char *path = entry_path_any(stage->cache, other->ino);
    auto_free char *text = other->failure->inherited
                               ? must(strdup(other->failure->text))
                               : text_format("waits for %s: %s", path, other->failure->text);
    pend_fail(stage, pend, ++stage->tick, other->failure->error, text, true);
}

static void rest(struct stage *stage, struct pend *pend)
{
    pend_recover(pend);
    if (pend_urgent(pend))
        pend->tick = ++stage->tick;
    pend->released = false;
    barriers_pass(stage, pend, true);
    pend_wake_waiters(stage, pend);
}

static bool marker_may_go(struct stage *stage, struct pend *pend)
{
    struct pend *blocker = NULL;

    if (marker_ready(stage, pend, &blocker))
        return true;
    if (blocker) {
        barriers_share(stage, pend->ino, blocker->ino);
        wait_for(stage, pend, blocker);
        return false;
    }
    auto_free char *why = blob_get(stage->cache, BLOB_WITHHELD, pend->ino, NULL);
    if (why)
        barriers_fail(stage, pend,
                      &(struct failure){.error = -ESTALE, .tick = ++stage->tick, .text = why});
    pend->released &= pend->state == PEND_QUEUED;
    return false;
}

static void take_step(struct stage *stage, struct pend *pend, const struct step *step)
{
    struct entry entry;

    if (!entry_get(stage->cache, step->ino, &entry))
        return;
    struct pend *actor = pend_ensure(stage, &entry);
    if (actor != pend && (step->kind == STEP_WAIT || actor->flight || failed_since(actor, pend))) {
        wait_for(stage, pend, actor);
        return;
    }
    if (step->kind == STEP_PACK) {
        /* Queued first, since packing may be the end of it. */
        pend_queue(stage, pend);
        int rc = pack_gather(stage, actor, &step->to);
        if (rc)
            pend_refuse(stage, pend, rc);
        return;
    }
    /* Whoever waits for the step also waits for the directory to be closed again. */
    if (step->kind == STEP_OPEN_UP) {
        tasks_share(stage, pend->ino, actor->ino);
        barriers_share(stage, pend->ino, actor->ino);
    }
    bool lines = actor == pend && !pend_urgent(pend);
    uint64_t blocker = flight_start(stage, actor, step, lines);
    if (blocker) {
        wait_for(stage, pend, pend_find(stage, blocker));
        if (actor != pend && actor->state == PEND_IDLE)
            pending_review(stage, step->ino);
    } else if (actor != pend) {
        wait_for(stage, pend, actor);
    }
}

/* Only a closed file can be packed. */
static bool awaits_release(struct stage *stage, struct pend *pend, const struct entry *entry)
{
    if (pend->kind != RULE_PACK || !pend_urgent(pend) || !(entry->flags & ENTRY_WRITING) ||
        entry->seen.mode || pend->not_before)
        return false;
    pend->not_before = clock_now() + RELEASE_GRACE;
    pend_queue(stage, pend);
    return true;
}

static void advance(struct stage *stage, struct pend *pend)
{
    struct step step = {STEP_NONE};
    struct entry entry;

    pend_unqueue(stage, pend);
    if (pend->flight) {
        flight_retry(stage, pend);
        return;
    }
    const struct node *node = node_find(stage, pend->ino);
    bool spilling = pend->spill;
    if (spilling && stage->pressure && !pend_urgent(pend))
        step = plan_spill(&stage->planner, pend->ino, node ? node->last_dir : 0);
    pend->spill = step.kind;
    if (!entry_get(stage->cache, pend->ino, &entry) ||
        !(step.kind || plan_needed(stage->cache, &entry))) {
        pending_review(stage, pend->ino);
        return;
    }
    pend->kind = plan_rule(&stage->planner, &entry).kind;
    if (spilling && !stage->pressure) {
        pend_queue(stage, pend);
        return;
    }
    if (!step.kind && pend->kind == RULE_MARKER && entry.names && !S_ISDIR(entry.mode) &&
        !marker_may_go(stage, pend))
        return;
    if (!step.kind && awaits_release(stage, pend, &entry))
        return;
    if (!step.kind)
        step = plan(&stage->planner, pend->ino);
    if (step.kind)
        take_step(stage, pend, &step);
    else
        rest(stage, pend);
}

static bool has_room(struct stage *stage, const struct heap_item *item, int64_t now)
{
    struct flight *flight;
    unsigned recent = 0;

    if (item->due == URGENT_TASK || stage->flying >= MOST_BACKGROUND_FLIGHTS + MOST_FLIGHTS / 4)
        return item->due == URGENT_TASK && stage->flying < MOST_FLIGHTS;
    unsigned width = traffic_width(stage->origin->traffic, MOST_BACKGROUND_FLIGHTS);
    if (stage->flying < width)
        return true;
    TAILQ_FOREACH (flight, &stage->flights, all)
        recent += flight->running && now - flight->transfer.began < LONG_FLIGHT;
    return recent < width;
}

int64_t pending_schedule(struct stage *stage, int64_t now)
{
    struct heap_item *item;
    bool moved = false;

    if (!stage->origin)
        return FOREVER;
    while ((item = heap_first(&stage->retries)) && item->due <= now) {
        struct pend *pend = CONTAINER(item, struct pend, item);
        pend->due = MIN(pend->due, now);
        pend_queue(stage, pend);
    }
    int64_t next = FOREVER;
    stage->saturated = true;
    while ((item = heap_first(&stage->queue))) {
        /* Pressure waives the flush delay, but no wait that has a reason. */
        if ((stage->pressure ? CONTAINER(item, struct pend, item)->not_before : item->due) >
            clock_now())
            break;
        if (!has_room(stage, item, now)) {
            next = now + LONG_FLIGHT;
            break;
        }
        advance(stage, CONTAINER(item, struct pend, item));
        cache_checkpoint(stage->cache);
        moved = true;
    }
    stage->saturated = next != FOREVER;
    stage->stirred = false;
    if (item && !stage->saturated)
        next = stage->pressure ? CONTAINER(item, struct pend, item)->not_before : item->due;
    if (moved && !stage->flying)
        space_review(stage);
    item = heap_first(&stage->retries);
    return item ? MIN(next, item->due) : next;
}
