/* The scheduler: asks the planner about each dirty entry that is due, and starts the step or notes
 * what the entry waits for.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/burst.h"
#include "stage/flush/order.h"
#include "stage/flush/pack.h"
#include "stage/flush/refusal.h"
#include "stage/flush/tree.h"

/* At once: all ops, and those that no barrier of a task waits for. */
#define MOST_OPS MOST_FLUSH_THREADS
#define MOST_BACKGROUND_OPS 32
#define LONG_OP (2 * SECOND) /* one that is older no longer holds others up */

static bool failed_since(const struct dirty_entry *dirty, const struct dirty_entry *asker)
{
    return dirty->state == DIRTY_RETRY && dirty->failure->seq > asker->barrier_seq;
}

static void wait_for(struct flusher *flusher, struct dirty_entry *dirty, struct dirty_entry *other)
{
    tree_hurry(other->op, dirty);
    if (!failed_since(other, dirty)) {
        if (other->state == DIRTY_RETRY) {
            dirty_insist(other);
            dirty_queue_now(flusher, other);
        }
        dirty_wait_for(flusher, dirty, other);
        return;
    }
    auto_free char *path = entry_path_any(flusher->cache, other->ino);
    /* A user reads this, and must not learn another's names from it. */
    auto_free char *text =
        dirty->user && dirty_uid(other) != dirty_uid(dirty)
            ? text_format("waits for another user's change: %s", strerror(-other->failure->error))
        : other->failure->inherited ? must(strdup(other->failure->text))
                                    : text_format("waits for %s: %s", path, other->failure->text);
    dirty_fail(flusher, dirty, ++flusher->seq, other->failure->error, text, FAILURE_INHERITED);
}

/* `actor` has to take a step before `dirty` can. */
static void wait_for_step(struct flusher *flusher, struct dirty_entry *dirty,
                          struct dirty_entry *actor)
{
    if (actor->state != DIRTY_RUNNING) {
        wait_for(flusher, dirty, actor);
        return;
    }
    tree_hurry(actor->op, dirty);
    dirty_wait_for_op(flusher, dirty, actor);
}

/* A gate that is overdue no longer lets the file have its delay. */
static void wait_at_gate(struct flusher *flusher, struct dirty_entry *dirty,
                         struct dirty_entry *gate, struct dirty_entry *file, bool queued)
{
    order_urge(flusher, gate, dirty);
    waits_bequeath(dirty, file);
    if (dirty_overdue(gate) && file->state == DIRTY_QUEUED)
        dirty_queue_now(flusher, file);
    struct dirty_entry *ahead =
        queued && !failed_since(file, dirty) ? order_queue_behind(flusher, gate) : NULL;
    if (ahead)
        dirty_wait_for(flusher, dirty, ahead);
    else
        wait_for(flusher, dirty, file);
}

static bool marker_may_go(struct flusher *flusher, struct dirty_entry *dirty)
{
    struct dirty_entry *blocker = NULL;

    if (marker_ready(flusher, dirty, &blocker))
        return true;
    if (blocker) {
        wait_at_gate(flusher, dirty, dirty, blocker, false);
        return false;
    }
    auto_free char *why = blob_get(flusher->cache, BLOB_WITHHELD, dirty->ino, NULL);
    if (why)
        waits_failed(dirty,
                     &(struct failure){.error = -ESTALE, .seq = ++flusher->seq, .text = why});
    if (!map_get(&flusher->awaiting_closes, dirty->ino).key)
        dirty_set_stays_urgent(dirty, false);
    return false;
}

static bool takes_name_away(const struct step *step, const struct entry *entry)
{
    return !entry->names && (step->kind == STEP_REMOVE || step->kind == STEP_MOVE) &&
           !name_hidden(step->from.name);
}

static void take_step(struct flusher *flusher, struct dirty_entry *dirty, const struct step *step);

/* The file needs the name that a later removal frees, and that removal waits for it. So its bytes
 * go to a hidden name first. Returns whether that has begun. */
static bool spill_for_removal(struct flusher *flusher, struct dirty_entry *file)
{
    struct step step = plan_spill(&flusher->planner, file->ino, 0);
    struct entry entry;

    if (step.kind && !file->order->yields && entry_get(flusher->cache, file->ino, &entry) &&
        S_ISREG(entry.mode) && entry.size && !(entry.flags & ENTRY_SPILLED)) {
        take_step(flusher, file, &step);
        return true;
    }
    order_yield(file);
    return false;
}

static bool removal_may_go(struct flusher *flusher, struct dirty_entry *dirty,
                           struct dirty_entry *removal)
{
    struct dirty_entry *blocker;

    if (!removal->order || !removal->order->gate)
        return true;
    if (order_precedes(dirty, removal) && spill_for_removal(flusher, dirty))
        return false;
    if (order_gate_open(flusher, removal, dirty, &blocker))
        return true;
    if (blocker && dirty != removal)
        order_awaits_removal(dirty);
    if (blocker)
        wait_at_gate(flusher, dirty, removal, blocker, dirty == removal);
    return false;
}

/* A file that takes the name of a removed one waits as that removal would. */
static bool replacement_may_go(struct flusher *flusher, struct dirty_entry *dirty,
                               struct dirty_entry *actor, const struct step *step)
{
    bool named = step->to.dir && step->to.name[0];
    uint64_t old = named ? slot_get(flusher->cache, &step->to).there : 0;
    struct dirty_entry *removal = old && old != step->ino ? dirty_find(flusher, old) : NULL,
                       *blocker;

    if (!removal || order_may_replace(flusher, removal, actor, dirty, &blocker))
        return true;
    if (blocker)
        wait_at_gate(flusher, dirty, removal, blocker, false);
    return false;
}

static void take_step(struct flusher *flusher, struct dirty_entry *dirty, const struct step *step)
{
    struct entry entry;

    if (!entry_get(flusher->cache, step->ino, &entry))
        return;
    struct dirty_entry *actor = dirty_ensure(flusher, &entry);
    /* A failure that it has inherited may be this entry's own, and says nothing of its step. */
    bool failed = failed_since(actor, dirty) && !actor->failure->inherited;
    if (actor != dirty && (step->kind == STEP_WAIT || actor->op || failed)) {
        wait_for_step(flusher, dirty, actor);
        return;
    }
    struct dirty_entry *earlier = step->batched ? pack_in_the_way(flusher, step) : NULL;
    if (earlier) {
        wait_for(flusher, dirty, earlier);
        return;
    }
    if (takes_name_away(step, &entry) && !removal_may_go(flusher, dirty, actor))
        return;
    if (!replacement_may_go(flusher, dirty, actor, step))
        return;
    if (refusal_stops_step(flusher, actor, dirty, step)) {
        if (actor != dirty)
            wait_for(flusher, dirty, actor);
        return;
    }
    /* Whoever waits for the step also waits for the directory to be closed again. */
    if (step->kind == STEP_OPEN_UP) {
        tasks_bequeath(flusher, dirty->ino, actor->ino);
        waits_bequeath(dirty, actor);
    }
    bool lines = actor == dirty && !dirty_urgent(dirty);
    uint64_t blocker = 0;
    struct flush_op *op = op_prepare(flusher, actor, step, lines, &blocker);
    if (op && step->batched)
        pack_join(op, step);
    else if (op && step->in_tree)
        tree_join(op);
    else if (op && step->kind == STEP_MKDIR)
        tree_consider(op, dirty);
    if (op && !step->batched)
        op_launch(op);
    if (blocker) {
        wait_for(flusher, dirty, dirty_find(flusher, blocker));
        if (actor != dirty && actor->state == DIRTY_IDLE)
            flush_review(flusher, step->ino);
    } else if (actor != dirty) {
        wait_for_step(flusher, dirty, actor);
    }
}

/* Only a closed file is packed a second time. */
static bool awaits_release(struct flusher *flusher, struct dirty_entry *dirty,
                           const struct entry *entry)
{
    return dirty->kind == RULE_PACK && dirty_urgent(dirty) && entry->flags & ENTRY_WRITING &&
           entry->seen.mode && !dirty_knows_closes(flusher, dirty, 0);
}

static void advance(struct flusher *flusher, struct dirty_entry *dirty)
{
    struct step step = {STEP_NONE};
    struct entry entry;

    if (dirty->op && op_is_member(dirty->op)) {
        wait_for(flusher, dirty, dirty_find(flusher, dirty->op->member->tree->root.op->ino));
        return;
    }
    if (op_is_batched(dirty->op)) {
        op_launch(pack_again(flusher, dirty));
        return;
    }
    if (dirty->op) {
        if (refusal_stops_op(flusher, dirty))
            return;
        int rc = op_prepare_again(dirty->op, dirty);
        if (rc)
            dirty_refuse(flusher, dirty, rc);
        else
            op_launch(dirty->op);
        return;
    }
    bool spilling = dirty->spill;
    if (spilling && space_pressure(flusher->space) && !dirty_urgent(dirty))
        step = plan_spill(&flusher->planner, dirty->ino,
                          open_info(flusher->inodes, dirty->ino).last_dir);
    dirty_set_spill(dirty, step.kind);
    if (!entry_get(flusher->cache, dirty->ino, &entry) ||
        !(step.kind || plan_needed(flusher->cache, &entry))) {
        flush_review(flusher, dirty->ino);
        return;
    }
    dirty_set_rule(flusher, dirty, entry_rule(flusher->core, &entry).kind);
    if (spilling && !space_pressure(flusher->space)) {
        dirty_queue(flusher, dirty);
        return;
    }
    if (!step.kind && dirty->kind == RULE_MARKER && entry.names && !S_ISDIR(entry.mode) &&
        !marker_may_go(flusher, dirty))
        return;
    if (!step.kind && awaits_release(flusher, dirty, &entry))
        return;
    if (!step.kind)
        step = plan(&flusher->planner, dirty->ino);
    if (step.kind == STEP_WAIT)
        tree_plan(flusher, dirty, &step);
    step.batched = pack_takes(flusher, &step);
    if (step.kind)
        take_step(flusher, dirty, &step);
    else
        dirty_settle(flusher, dirty);
}

/* Removals may be queued behind this one, and go on once it no longer waits for a file. */
static void advance_in_order(struct flusher *flusher, struct dirty_entry *dirty,
                             const struct step *step)
{
    uint64_t ino = dirty->ino;
    bool was_blocked = order_unblock(dirty);

    dirty_idle(flusher, dirty);
    if (step)
        take_step(flusher, dirty, step);
    else
        advance(flusher, dirty);
    dirty = dirty_find(flusher, ino);
    if (dirty)
        dirty_looked_at(dirty);
    if (dirty && was_blocked && !(dirty->order && dirty->order->blocker))
        waits_moved(dirty);
}

static void fill_batch(struct flusher *flusher)
{
    struct step step;

    if (!flusher->gathering)
        return;
    for (struct dirty_entry *dirty; (dirty = pack_next(flusher, &step));) {
        advance_in_order(flusher, dirty, &step);
        cache_checkpoint(flusher->cache);
    }
    op_launch(pack_close(flusher));
}

static bool has_room(struct flusher *flusher, const struct heap_item *item, int64_t now)
{
    struct flush_op *op;
    unsigned recent = 0;

    if (item->due == URGENT_TASK || flusher->running_count >= MOST_BACKGROUND_OPS + MOST_OPS / 4)
        return item->due == URGENT_TASK && flusher->running_count < MOST_OPS;
    unsigned width = traffic_width(flusher->core->config.origin->traffic, MOST_BACKGROUND_OPS);
    if (flusher->running_count < width)
        return true;
    TAILQ_FOREACH (op, &flusher->running, running)
        recent += now - op->transfer.began < LONG_OP;
    return recent < width;
}

/* Pressure waives the flush delay, but no wait that has a reason. */
static int64_t start_of(const struct flusher *flusher, struct heap_item *item)
{
    return space_pressure(flusher->space) ? CONTAINER(item, struct dirty_entry, item)->not_before
                                          : item->due;
}

/* Returns when to look again. */
static int64_t start_due(struct flusher *flusher, int64_t now)
{
    struct heap_item *item;
    bool moved = false;

    while ((item = heap_first(&flusher->retries)) && item->due <= now)
        dirty_queue_now(flusher, CONTAINER(item, struct dirty_entry, item));
    flusher->saturated = false;
    while ((item = heap_first(&flusher->queue)) && start_of(flusher, item) <= clock_now()) {
        flusher->saturated = !has_room(flusher, item, now);
        if (flusher->saturated)
            break;
        advance_in_order(flusher, CONTAINER(item, struct dirty_entry, item), NULL);
        fill_batch(flusher);
        cache_checkpoint(flusher->cache);
        moved = true;
    }
    int64_t next = flusher->saturated ? now + LONG_OP : item ? start_of(flusher, item) : FOREVER;
    int64_t syncs = bursts_review(flusher, clock_now());
    next = MIN(next, syncs);
    for (struct flush_op *root; (root = tree_close_next(flusher));)
        op_launch(root);
    if (moved && !flusher->running_count)
        space_review(flusher->space);
    item = heap_first(&flusher->retries);
    return item ? MIN(next, item->due) : next;
}

int64_t schedule_on_time(struct timer *timer, int64_t now)
{
    struct flusher *flusher = CONTAINER(timer, struct flusher, timer);

    flusher->schedule_follows = true;
    int64_t next = start_due(flusher, now);
    flusher->schedule_follows = false;
    return next;
}

void schedule(struct flusher *flusher)
{
    timer_arm(flusher->core, &flusher->timer, schedule_on_time(&flusher->timer, clock_now()));
}

void flush_released(struct flusher *flusher, uint64_t ino)
{
    const struct dirty_entry *dirty = dirty_find(flusher, ino);

    if (dirty && dirty->state == DIRTY_QUEUED && dirty_overdue(dirty))
        schedule(flusher);
}
