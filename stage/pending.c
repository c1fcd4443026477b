/* The pending set. It follows from the entries and their names, so it is never out of step with
 * them, and needs no storage of its own; a pend only adds when to flush, and who is waiting.
 */
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>

#include "stage/flush.h"

#define FIRST_BACKOFF (100 * MILLISECOND)
#define MOST_BACKOFF (60 * SECOND)
#define MOST_URGENT_BACKOFF SECOND
#define MOST_GRAIN (20 * MILLISECOND) /* flushes that are due this close share a wake-up */

static int64_t random_below(int64_t bound)
{
    uint64_t number = 0;

    return bound > 0 && getrandom(&number, sizeof number, 0) > 0 ? (int64_t)(number % bound) : 0;
}

void pend_unqueue(struct stage *stage, struct pend *pend)
{
    if (pend->state == PEND_QUEUED)
        heap_remove(&stage->queue, &pend->item);
    else if (pend->state == PEND_RETRY)
        heap_remove(&stage->retries, &pend->item);
    else if (pend->state == PEND_WAITING)
        LIST_REMOVE(pend, waiting);
    pend->state = PEND_IDLE;
}

void pend_queue(struct stage *stage, struct pend *pend)
{
    if (pend->state == PEND_FLYING)
        return;
    pend_unqueue(stage, pend);
    pend->item.due = pend->barriers[URGENT_TASK]        ? URGENT_TASK
                     : pend_urgent(pend) || pend->spill ? URGENT_SYNC
                                                        : pend->due;
    if (pend->not_before && pend->not_before > clock_now())
        pend->item.due = MAX(pend->item.due, pend->not_before);
    pend->item.order = pend->tick;
    pend->state = PEND_QUEUED;
    heap_add(&stage->queue, &pend->item);
    if (pend->item.due <= URGENT_SYNC || stage->pressure)
        stage->stirred = true;
    else if (heap_first(&stage->queue) == &pend->item && !stage->saturated)
        stage_alarm(stage, pend->item.due);
}

void pend_wait(struct stage *stage, struct pend *pend, struct pend *other)
{
    pend_unqueue(stage, pend);
    pend->state = PEND_WAITING;
    LIST_INSERT_HEAD(&other->waiters, pend, waiting);
}

void pend_wake_waiters(struct stage *stage, struct pend *pend)
{
    for (struct pend *waiter; (waiter = LIST_FIRST(&pend->waiters));)
        pend_queue(stage, waiter);
}

bool failure_lasts(int error)
{
    return origin_lasting(error) || error == -ESTALE || error == -ENOENT;
}

void pend_fail(struct stage *stage, struct pend *pend, uint64_t attempt, int error,
               const char *text, bool inherited)
{
    struct failure *failure = pend->failure ? pend->failure : (pend->failure = NEW(struct failure));
    int64_t now = clock_now();

    if (!inherited && (!failure->attempts || failure->error != error)) {
        auto_free char *path = entry_path_any(stage->cache, pend->ino);
        log_at(failure_lasts(error) ? LEVEL_WARNING : LEVEL_INFO,
               "cannot flush %s: %s; it is kept on this node, and will be tried again", path, text);
    }
    free(failure->text);
    *failure = (struct failure){
        error,     failure->attempts + 1, failure->attempts ? failure->first : now, now, attempt,
        inherited, must(strdup(text))};
    barriers_fail(stage, pend, failure);
    int64_t backoff = (failure_lasts(error) ? SECOND : FIRST_BACKOFF)
                      << MIN(failure->attempts - 1, 10U);
    backoff = MIN(backoff, pend->barriers[0] ? MOST_URGENT_BACKOFF : MOST_BACKOFF);
    if (pend->barriers[0] && pend->urged > attempt)
        backoff = 0;
    pend_unqueue(stage, pend);
    pend->state = PEND_RETRY;
    pend->item.due = now + backoff / 2 + random_below(backoff / 2);
    heap_add(&stage->retries, &pend->item);
    stage_alarm(stage, pend->item.due);
    pend_wake_waiters(stage, pend);
}

void pend_refuse(struct stage *stage, struct pend *pend, int error)
{
    pend_fail(stage, pend, ++stage->tick, error, strerror(-error), false);
}

void pend_recover(struct pend *pend)
{
    if (pend->failure)
        free(pend->failure->text);
    free(TAKE(pend->failure));
}

struct pend *pend_ensure(struct stage *stage, const struct entry *entry)
{
    struct map_slot *slot = map_put(&stage->pends, entry->ino);

    if (!slot->pointer) {
        struct pend *pend = slot->pointer = NEW(struct pend);
        pend->ino = entry->ino;
        pend->tick = ++stage->tick;
        pend->since = pend->due = clock_now();
        trace_count("flush queue", (int64_t)stage->pends.count);
    }
    return slot->pointer;
}

static void drop(struct stage *stage, struct pend *pend)
{
    barriers_pass(stage, pend, true);
    pend_wake_waiters(stage, pend);
    pend_unqueue(stage, pend);
    marker_forget(stage, pend);
    pend_recover(pend);
    map_remove(&stage->pends, pend->ino);
    trace_count("flush queue", (int64_t)stage->pends.count);
    free(pend);
}

/* Nodes that start together would flush together, so each burst is late by up to a quarter. */
static int64_t due_after_delay(struct stage *stage)
{
    int64_t delay = stage->config.flush_delay, now = clock_now();
    int64_t grain = MAX(MIN(delay / 16, MOST_GRAIN), 1);

    if (delay > FOREVER / 4)
        return FOREVER;
    if (now > stage->jitter_until)
        stage->jitter = random_below(delay / 4);
    stage->jitter_until = now + delay + stage->jitter;
    return roundup(stage->jitter_until, grain);
}

static void restart_delay(struct stage *stage, struct pend *pend, const struct entry *entry,
                          bool fresh)
{
    bool open = entry->flags & ENTRY_WRITING && entry->flags & ENTRY_DIRTY;
    bool stays = (pend->kind == RULE_HOLD || pend->kind == RULE_LOCAL) && !entry->seen.mode;

    /* A log's batch is due a delay after its first line, not after its last. */
    if (fresh || pend->kind != RULE_LOG || pend->state != PEND_QUEUED)
        pend->due = due_after_delay(stage);
    pend_wake_waiters(stage, pend);
    if (pend->state == PEND_FLYING || (pend->state == PEND_RETRY && entry->flags & ENTRY_WRITING))
        return;
    if ((stays || (open && pend->kind != RULE_LOG)) && !pend_urgent(pend) && !pend->spill &&
        !pend->flight)
        pend_unqueue(stage, pend);
    else
        pend_queue(stage, pend);
}

void pending_changed(struct stage *stage, struct call *call, struct entry *entry,
                     const struct rule *rule)
{
    if (entry->flags & ENTRY_WITHHELD)
        blob_delete(stage->cache, BLOB_WITHHELD, entry->ino);
    entry->flags &= ~(ENTRY_PACKED | ENTRY_PINNED | ENTRY_WITHHELD);
    entry_put(stage->cache, entry);
    if (!plan_needed(stage->cache, entry)) {
        pending_review(stage, entry->ino);
        return;
    }
    bool fresh = !pend_find(stage, entry->ino);
    struct pend *pend = pend_ensure(stage, entry);
    pend->kind = rule && !(entry->flags & ENTRY_ARCHIVE) ? rule->kind
                                                         : plan_rule(&stage->planner, entry).kind;
    pend->cause = call ? call->id : pend->cause;
    restart_delay(stage, pend, entry, fresh);
    marker_note(stage, pend, call ? task_note(stage, call, entry->ino) : 0);
}

void pending_closed(struct stage *stage, const struct entry *entry)
{
    struct pend *pend = pend_find(stage, entry->ino);

    if (!pend)
        return;
    pend->not_before = 0;
    if (TAKE_AS(pend->hurried, false)) {
        pend->released = true;
        pend->urged = ++stage->tick;
    }
    restart_delay(stage, pend, entry, false);
}

void pending_review(struct stage *stage, uint64_t ino)
{
    struct pend *pend = pend_find(stage, ino);
    struct entry entry;
    bool exists = entry_get(stage->cache, ino, &entry);

    if (exists && (plan_needed(stage->cache, &entry) || (pend && (pend->flight || pend->spill)))) {
        if (!pend) {
            pend = pend_ensure(stage, &entry);
            pend->kind = plan_rule(&stage->planner, &entry).kind;
            marker_note(stage, pend, 0);
        }
        pend_wake_waiters(stage, pend);
        if (pend->state != PEND_RETRY)
            pend_queue(stage, pend);
        return;
    }
    if (pend)
        drop(stage, pend);

    entry_reap(stage, ino);
}

void pending_reconsider(struct stage *stage)
{
    const struct rules *rules = stage->config.rules;
    struct entry entry;

    if (!rules_use(rules, RULE_HOLD) && !rules_use(rules, RULE_LOCAL))
        return;
    map_each (slot, &stage->pends) {
        struct pend *pend = slot->pointer;
        if ((pend->kind != RULE_HOLD && pend->kind != RULE_LOCAL) ||
            !entry_get(stage->cache, pend->ino, &entry))
            continue;
        enum rule_kind kind = plan_rule(&stage->planner, &entry).kind;
        if (kind == pend->kind)
            continue;
        pend->kind = kind;
        restart_delay(stage, pend, &entry, true);
        marker_note(stage, pend, 0);
    }
}

void pending_bequeath(struct stage *stage, struct pend *pend, uint64_t heir)
{
    pending_review(stage, heir);
    struct pend *next = pend_find(stage, heir);
    if (!next)
        return;
    next->tick = MIN(next->tick, pend->tick);
    next->released |= pend->released;
    tasks_share(stage, pend->ino, heir);
    barriers_share(stage, pend->ino, heir);
    pend_queue(stage, next);
}

unsigned pending_activity(void *context, uint64_t ino)
{
    const struct node *node = node_find(context, ino);
    const struct pend *pend = pend_find(context, ino);

    return (node && (node->opens || node->mapped) ? ACTIVE_OPEN : 0) |
           (node && node->writers ? ACTIVE_WRITER : 0) | (pend ? ACTIVE_PENDING : 0) |
           (pend && pend_urgent(pend) ? ACTIVE_URGENT : 0);
}

uint64_t pending_bytes(const struct entry *entry)
{
    if (!S_ISREG(entry->mode) || !entry->names || !(entry->flags & (ENTRY_DIRTY | ENTRY_INTENT)))
        return 0;
    bool appends = (entry->flags & (ENTRY_APPENDED | ENTRY_REWRITTEN)) == ENTRY_APPENDED;
    return entry->size - (appends ? MIN(entry->sent, entry->size) : 0);
}

bool pending_local(struct stage *stage, const struct entry *entry)
{
    return !(entry->flags & ENTRY_INTENT) && plan_rule(&stage->planner, entry).kind == RULE_LOCAL &&
           plan_names_agree(&stage->planner, entry);
}

struct stage_amount pending_amount(struct stage *stage, bool local)
{
    struct stage_amount amount = {0};
    struct entry entry;

    map_each (slot, &stage->pends) {
        bool candidate = ((const struct pend *)slot->pointer)->kind == RULE_LOCAL;
        if ((candidate || !local) && entry_load(stage, slot->key, &entry) &&
            (candidate && pending_local(stage, &entry)) == local) {
            amount.entries++;
            amount.bytes += pending_bytes(&entry);
        }
    }
    return amount;
}
