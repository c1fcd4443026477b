/* Dirty entries. The set follows from the entries and their names, so it is never out of step with
 * them, and needs no storage of its own; a dirty entry only adds when to flush, and who is waiting.
 */
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>

#include "stage/flush/internal.h"

#define FIRST_BACKOFF (100 * MILLISECOND)
#define MOST_URGENT_BACKOFF SECOND
#define MOST_GRAIN (20 * MILLISECOND) /* flushes that are due this close share a wake-up */
#define MOST_FUTILE_STEPS 100
#define MOST_DELAYS 5 /* before a flush begins; the promise of six leaves it one to end in */

/* An entry's wait for others, before its own next step. */
struct step_wait {
    struct wait wait;
    struct flusher *flusher;
    struct dirty_entry *dirty;
};

static int64_t random_below(int64_t bound)
{
    uint64_t number = 0;

    return bound > 0 && getrandom(&number, sizeof number, 0) > 0 ? (int64_t)(number % bound) : 0;
}

/* Gives it the rule, and the last place in that rule's list. */
static void touch(struct flusher *flusher, struct dirty_entry *dirty, enum rule_kind kind)
{
    if (dirty->touched)
        TAILQ_REMOVE(&flusher->by_rule[dirty->kind], dirty, of_rule);
    dirty->kind = kind;
    dirty->touched = flusher->seq;
    TAILQ_INSERT_TAIL(&flusher->by_rule[kind], dirty, of_rule);
}

struct dirty_entry *dirty_ensure(struct flusher *flusher, const struct entry *entry)
{
    struct map_slot *slot = map_put(&flusher->dirty, entry->ino);

    if (!slot->pointer) {
        struct dirty_entry *dirty = slot->pointer = NEW(struct dirty_entry);
        dirty->ino = entry->ino;
        dirty->seq = ++flusher->seq;
        touch(flusher, dirty, RULE_FLUSH);
        dirty->since = dirty->due = clock_now();
        dirty->user = user_stored(flusher, entry->ino);
        trace_count("flush queue", (int64_t)flusher->dirty.count);
    }
    return slot->pointer;
}

void dirty_free(struct flusher *flusher, struct dirty_entry *dirty)
{
    waits_flushed(dirty, true);
    waits_moved(dirty);
    dirty_idle(flusher, dirty);
    dirty_clear_failure(dirty);
    TAILQ_REMOVE(&flusher->by_rule[dirty->kind], dirty, of_rule);
    map_remove(&flusher->dirty, dirty->ino);
    trace_count("flush queue", (int64_t)flusher->dirty.count);
    free(dirty);
}

void dirty_set_rule(struct flusher *flusher, struct dirty_entry *dirty, enum rule_kind kind)
{
    if (kind != dirty->kind)
        touch(flusher, dirty, kind);
}

void dirty_note_change(struct dirty_entry *dirty, const struct call *call)
{
    dirty->changed_in_op = true;
    dirty->times_only = dirty->settled = false;
    dirty->cause = call ? call->id : dirty->cause;
}

void dirty_set_user(struct dirty_entry *dirty, const struct origin_user *user)
{
    dirty->user = user;
}

void dirty_set_mixed(struct dirty_entry *dirty)
{
    dirty->mixed = true;
}

void dirty_set_times_only(struct dirty_entry *dirty)
{
    dirty->times_only = true;
}

void dirty_want_times_again(struct dirty_entry *dirty)
{
    dirty->times_again = true;
}

bool dirty_overdue(const struct dirty_entry *dirty)
{
    return dirty->overdue && dirty->overdue <= clock_now();
}

void dirty_idle(struct flusher *flusher, struct dirty_entry *dirty)
{
    if (dirty->state == DIRTY_QUEUED)
        heap_remove(&flusher->queue, &dirty->item);
    else if (dirty->state == DIRTY_RETRY)
        heap_remove(&flusher->retries, &dirty->item);
    else if (dirty->state == DIRTY_WAITING)
        wait_cancel(&dirty->blocked->wait);
    free(TAKE(dirty->blocked));
    dirty->in_line = false;
    dirty->state = DIRTY_IDLE;
}

static void needs_schedule(struct flusher *flusher, int64_t time)
{
    if (!flusher->schedule_follows)
        timer_arm(flusher->core, &flusher->timer, time);
}

void dirty_queue(struct flusher *flusher, struct dirty_entry *dirty)
{
    if (dirty->state == DIRTY_RUNNING)
        return;
    dirty_idle(flusher, dirty);
    dirty->item.due = dirty->urgent_waits[URGENT_TASK]      ? URGENT_TASK
                      : dirty_urgent(dirty) || dirty->spill ? URGENT_SYNC
                                                            : dirty->due;
    if (dirty->not_before && dirty->not_before > clock_now())
        dirty->item.due = MAX(dirty->item.due, dirty->not_before);
    dirty->item.order = dirty->times_only ? UINT64_MAX : dirty->seq;
    dirty->state = DIRTY_QUEUED;
    heap_add(&flusher->queue, &dirty->item);
    if (dirty->item.due <= URGENT_SYNC || space_pressure(flusher->space))
        needs_schedule(flusher, 0);
    else if (heap_first(&flusher->queue) == &dirty->item && !flusher->saturated)
        needs_schedule(flusher, dirty->item.due);
}

void dirty_queue_now(struct flusher *flusher, struct dirty_entry *dirty)
{
    int64_t now = clock_now();

    dirty->due = MIN(dirty->due, now);
    dirty_queue(flusher, dirty);
}

void dirty_hold_until(struct dirty_entry *dirty, int64_t time)
{
    dirty->not_before = time;
}

void dirty_set_alone(struct dirty_entry *dirty, bool alone)
{
    dirty->alone = alone;
}

void dirty_set_spill(struct dirty_entry *dirty, bool spill)
{
    dirty->spill = spill;
}

bool dirty_knows_closes(struct flusher *flusher, struct dirty_entry *dirty, uint64_t mark)
{
    if (!mark && !dirty->closes_mark)
        dirty->closes_mark = closes_mark(flusher->inodes);
    if (closes_known(flusher->inodes, mark ? mark : dirty->closes_mark))
        return true;
    map_put(&flusher->awaiting_closes, dirty->ino)->number = 1;
    return false;
}

static void unblocked(struct wait *wait)
{
    struct step_wait *blocked = CONTAINER(wait, struct step_wait, wait);

    dirty_queue(blocked->flusher, blocked->dirty);
}

void dirty_wait_for(struct flusher *flusher, struct dirty_entry *dirty, struct dirty_entry *other)
{
    static const struct wait_owner step = {unblocked};

    dirty_idle(flusher, dirty);
    dirty->state = DIRTY_WAITING;
    dirty->blocked = NEW(struct step_wait);
    *dirty->blocked = (struct step_wait){{&step, UNTIL_MOVED}, flusher, dirty};
    wait_add(&dirty->blocked->wait, other, 0);
}

static int rank(const struct dirty_entry *dirty)
{
    return dirty->urgent_waits[URGENT_TASK] ? 2 : dirty_urgent(dirty);
}

/* Its directory, if that has a step to take first, and will take it as soon as it can. */
static struct dirty_entry *ahead_in_line(struct flusher *flusher, const struct dirty_entry *dirty)
{
    const int64_t now = clock_now();
    struct place place;
    struct dirty_entry *dir =
        link_find(flusher->cache, dirty->ino, HERE, &place) ? dirty_find(flusher, place.dir) : NULL;

    return dir && (dir->in_line || (dir->state == DIRTY_QUEUED && dir->item.due <= now)) &&
                   rank(dir) >= rank(dirty) && (rank(dir) || dir->due <= MAX(now, dirty->due)) &&
                   links_count(flusher->cache, dir->ino, LINK_ONLY_HERE)
               ? dir
               : NULL;
}

/* So each step in a chain of new directories wakes the next level, and not all below it. */
void dirty_wait_for_op(struct flusher *flusher, struct dirty_entry *dirty,
                       struct dirty_entry *other)
{
    struct dirty_entry *dir = ahead_in_line(flusher, dirty);

    dirty_wait_for(flusher, dirty, dir ?: other);
    dirty->in_line = true;
    if (dir)
        dir->leads = true;
}

void dirty_looked_at(struct dirty_entry *dirty)
{
    if (!dirty->in_line && TAKE_AS(dirty->leads, false) && dirty->state != DIRTY_RUNNING)
        waits_moved(dirty);
}

void dirty_settle(struct flusher *flusher, struct dirty_entry *dirty)
{
    dirty_clear_failure(dirty);
    /* What is left of a closed file that is not held is a link that stays: nothing waits for it. */
    if (dirty_urgent(dirty) ||
        (dirty->kind != RULE_HOLD && !open_info(flusher->inodes, dirty->ino).writers))
        dirty->seq = ++flusher->seq;
    touch(flusher, dirty, dirty->kind);
    dirty->settled = !open_info(flusher->inodes, dirty->ino).writers;
    dirty->stays_urgent = false;
    waits_flushed(dirty, true);
    waits_moved(dirty);
}

/* Nodes that start together would flush together, so each burst is late by up to a quarter. */
static int64_t due_after_delay(struct flusher *flusher)
{
    int64_t delay = flusher->core->config.flush_delay, now = clock_now();
    int64_t grain = MAX(MIN(delay / 16, MOST_GRAIN), 1);

    if (delay > FOREVER / 4)
        return FOREVER;
    if (now > flusher->jitter_until)
        flusher->jitter = random_below(delay / 4);
    flusher->jitter_until = now + delay + flusher->jitter;
    return roundup(flusher->jitter_until, grain);
}

static int64_t overdue_after(const struct flusher *flusher, int64_t time)
{
    int64_t delay = flusher->core->config.flush_delay;

    return delay > FOREVER / (2 * MOST_DELAYS) ? FOREVER : time + MOST_DELAYS * delay;
}

void dirty_note_closed(struct flusher *flusher, struct dirty_entry *dirty)
{
    dirty->closed_seq = ++flusher->seq;
    touch(flusher, dirty, dirty->kind);
    if (!dirty->overdue)
        dirty->overdue = overdue_after(flusher, clock_now());
}

void dirty_restart_delay(struct flusher *flusher, struct dirty_entry *dirty,
                         const struct entry *entry, bool fresh)
{
    bool open = entry->flags & ENTRY_WRITING && entry->flags & ENTRY_DIRTY;
    bool stays = (dirty->kind == RULE_HOLD || dirty->kind == RULE_LOCAL) && !entry->seen.mode;
    /* A file is made before it is first opened. */
    bool about_to_open = S_ISREG(entry->mode) && !entry->size && !entry->seen.mode;

    if (!(entry->flags & ENTRY_WRITING) && !about_to_open)
        dirty_note_closed(flusher, dirty);
    if (stays)
        dirty->overdue = 0;
    /* A log's batch is due a delay after its first line, not after its last. */
    if (fresh || dirty->kind != RULE_LOG || dirty->state != DIRTY_QUEUED)
        dirty->due = due_after_delay(flusher);
    open &= dirty->kind != RULE_LOG;
    /* What is only appended to can go while it is open. Anything else waits for its next close. */
    bool goes_open = dirty->overdue && !open_info(flusher->inodes, dirty->ino).rewriters;
    if (dirty->overdue)
        dirty->due = open ? dirty->overdue : MIN(dirty->due, dirty->overdue);
    waits_moved(dirty);
    if (dirty->state == DIRTY_RUNNING ||
        (dirty->state == DIRTY_RETRY && (entry->flags & ENTRY_WRITING || dirty_overdue(dirty))))
        return;
    if ((stays || (open && !goes_open)) && !dirty_urgent(dirty) && !dirty->spill && !dirty->op)
        dirty_idle(flusher, dirty);
    else
        dirty_queue(flusher, dirty);
}

void dirty_closed(struct flusher *flusher, struct dirty_entry *dirty, const struct entry *entry)
{
    dirty_note_closed(flusher, dirty);
    if (!(entry->flags & ENTRY_WRITING) && TAKE_AS(dirty->urgent_at_close, false)) {
        dirty->stays_urgent = true;
        dirty->barrier_seq = ++flusher->seq;
    }
    dirty_restart_delay(flusher, dirty, entry, false);
}

void dirty_urge(struct flusher *flusher, struct dirty_entry *dirty, uint64_t seq)
{
    dirty->seq = MIN(dirty->seq, seq);
    dirty->barrier_seq = MAX(dirty->barrier_seq, seq);
    dirty_queue(flusher, dirty);
}

void dirty_set_stays_urgent(struct dirty_entry *dirty, bool stays)
{
    dirty->stays_urgent = stays;
}

void dirty_urge_at_close(struct dirty_entry *dirty)
{
    dirty->urgent_at_close = true;
}

void dirty_bequeath(const struct dirty_entry *dirty, struct dirty_entry *heir)
{
    heir->seq = MIN(heir->seq, dirty->seq);
    heir->stays_urgent |= dirty->stays_urgent;
}

void dirty_op_began(struct flusher *flusher, struct dirty_entry *dirty, struct flush_op *op)
{
    dirty_idle(flusher, dirty);
    dirty->state = DIRTY_RUNNING;
    dirty->op = op;
    dirty->changed_in_op = dirty->times_again = dirty->settled = false;
    dirty->closes_mark = 0;
    dirty_insist(dirty);
}

void dirty_op_stopped(struct dirty_entry *dirty, bool over)
{
    dirty->state = DIRTY_IDLE;
    dirty->op = over ? NULL : dirty->op;
}

void dirty_flushed(struct flusher *flusher, struct dirty_entry *dirty, uint64_t seq, int64_t time)
{
    dirty->seq = seq;
    touch(flusher, dirty, dirty->kind);
    dirty->since = time;
    dirty->overdue = dirty->closed_seq > seq ? overdue_after(flusher, time) : 0;
    dirty->stays_urgent &= dirty->barrier_seq > seq;
}

bool dirty_count_step(struct dirty_entry *dirty, bool futile)
{
    bool too_many = futile && ++dirty->futile_steps >= MOST_FUTILE_STEPS;

    if (!futile || too_many)
        dirty->futile_steps = 0;
    return too_many;
}

bool failure_lasts(int error)
{
    return origin_lasting(error) || error == -ESTALE || error == -ENOENT;
}

enum log_level failure_level(const struct flusher *flusher, const struct dirty_entry *dirty,
                             int error)
{
    return failure_lasts(error) ? core_failure_level(flusher->core, dirty_urgent(dirty))
                                : LEVEL_INFO;
}

int64_t backoff_after(int64_t first, unsigned doublings, int64_t most)
{
    int64_t backoff = MIN(first << MIN(doublings, 10U), most);

    return backoff / 2 + random_below(backoff / 2);
}

static struct failure *set_failure(struct dirty_entry *dirty, uint64_t attempt, int error,
                                   const char *text)
{
    struct failure *failure = dirty->failure = dirty->failure ?: NEW(struct failure);
    const int64_t now = clock_now();

    free(failure->text);
    *failure = (struct failure){
        error,   failure->attempts + 1,     failure->attempts ? failure->first : now, now,
        attempt, .text = must(strdup(text))};
    return failure;
}

/* Entries that wait `with_others` share the daemon's wake-ups. */
static void back_off(struct flusher *flusher, struct dirty_entry *dirty, bool with_others)
{
    struct failure *failure = dirty->failure;
    const bool awaited = dirty_in_barrier(dirty);
    int64_t pause =
        backoff_after(failure_lasts(failure->error) ? SECOND : FIRST_BACKOFF, failure->attempts - 1,
                      awaited ? MOST_URGENT_BACKOFF : MOST_BACKOFF);

    failure->due = clock_now() + (awaited && dirty->barrier_seq > failure->seq ? 0 : pause);
    if (with_others && pause > 2 * SECOND)
        failure->due -= failure->due % SECOND;
    dirty_idle(flusher, dirty);
    dirty->state = DIRTY_RETRY;
    dirty->item.due = failure->due;
    heap_add(&flusher->retries, &dirty->item);
    needs_schedule(flusher, dirty->item.due);
    waits_moved(dirty);
}

void dirty_fail(struct flusher *flusher, struct dirty_entry *dirty, uint64_t attempt, int error,
                const char *text, enum failure_source source)
{
    const struct failure *earlier = dirty->failure;

    if (source == FAILURE_OWN && (!earlier || earlier->error != error)) {
        auto_free char *path = entry_path_any(flusher->cache, dirty->ino);
        log_at(failure_level(flusher, dirty, error),
               "cannot flush %s: %s; it is kept on this node, and will be tried again", path, text);
    }
    struct failure *failure = set_failure(dirty, attempt, error, text);
    failure->inherited = source == FAILURE_INHERITED;
    failure->tried = failure->inherited ? 0 : failure->last;
    waits_failed(dirty, failure);
    back_off(flusher, dirty, source != FAILURE_OWN);
}

void dirty_refuse(struct flusher *flusher, struct dirty_entry *dirty, int error)
{
    dirty_fail(flusher, dirty, ++flusher->seq, error, strerror(-error), FAILURE_OWN);
}

void dirty_pass_over(struct flusher *flusher, struct dirty_entry *dirty, int error,
                     const char *text, int64_t time)
{
    /* No barrier is as old as its `seq`, so none takes this for the outcome of an attempt. */
    if (dirty->failure && dirty->failure->tried)
        dirty->failure->attempts++;
    else
        set_failure(dirty, 1, error, text);
    dirty->failure->last = time;
    back_off(flusher, dirty, true);
}

void dirty_insist(struct dirty_entry *dirty)
{
    if (dirty->failure)
        dirty->failure->insists = true;
}

void dirty_clear_failure(struct dirty_entry *dirty)
{
    if (dirty->failure)
        free(dirty->failure->text);
    free(TAKE(dirty->failure));
}

uint64_t bytes_to_send(const struct entry *entry)
{
    if (!S_ISREG(entry->mode) || !entry->names || !(entry->flags & (ENTRY_DIRTY | ENTRY_INTENT)))
        return 0;
    bool appends = (entry->flags & (ENTRY_APPENDED | ENTRY_REWRITTEN)) == ENTRY_APPENDED;
    return entry->size - (appends ? MIN(entry->sent, entry->size) : 0);
}
