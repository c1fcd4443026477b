#include "stage/flush/order.h"

#include <sys/param.h>

#include "stage/flush/op.h"

/* The gates between `from` and `to` count as made at `to`. A file before them was removed then, so
 * what stands in for it may have come later: the next checkpoint, say. */
struct postponement {
    uint64_t from, to, closes_mark;
    bool any_task; /* the file had outlasted its task, so another may have made what stands in */
};

TAILQ_HEAD(order_list, order);

/* Each user has an order of their own, so that nobody's failure holds up another. */
struct user_order {
    struct order_list files;    /* oldest first */
    struct order_list reported; /* which later removals need not even look at */
    size_t file_count;          /* in both */
    unsigned gates;
    uint64_t latest_gate, latest_report;
    uint64_t last_blocked; /* the latest removal that was found waiting */
    uint64_t urged_for;    /* the barrier that has last been given all these files */
    struct postponement *postponed;
    size_t postponed_count;
};

static struct user_order *order_of_user(struct flusher *flusher, const struct dirty_entry *dirty)
{
    struct map_slot *slot = map_put(&flusher->orders, (uint64_t)dirty_uid(dirty) + 1);

    if (!slot->pointer) {
        struct user_order *user = slot->pointer = NEW(struct user_order);
        TAILQ_INIT(&user->files);
        TAILQ_INIT(&user->reported);
    }
    return slot->pointer;
}

static void leave_cohort(struct order *order)
{
    struct cohort *cohort = TAKE(order->cohort);

    if (!cohort || --cohort->users)
        return;
    map_clear(&cohort->changed);
    free(cohort);
}

static struct order_list *list_of(const struct order *file)
{
    return file->reported ? &file->user->reported : &file->user->files;
}

static void leave(struct order *order)
{
    struct user_order *user = order->user;

    if (TAKE_AS(order->listed, false)) {
        TAILQ_REMOVE(list_of(order), order, files);
        user->file_count--;
    }
    if (TAKE_AS(order->gate, false) && !--user->gates) {
        free(TAKE(user->postponed));
        user->postponed_count = 0;
    }
}

void order_forget(struct flusher *flusher, struct dirty_entry *dirty)
{
    if (!dirty->order)
        return;
    leave(dirty->order);
    leave_cohort(dirty->order);
    free(TAKE(dirty->order));
}

static void postpone_gates_after(struct flusher *flusher, const struct order *removed)
{
    struct user_order *user = removed->user;
    struct postponement span = {removed->seq, ++flusher->seq, closes_mark(flusher->inodes),
                                removed->outlasts_task};

    if (!user->gates || user->latest_gate < removed->seq)
        return;
    while (user->postponed_count && user->postponed[user->postponed_count - 1].to > span.from) {
        user->postponed_count--;
        span.from = MIN(span.from, user->postponed[user->postponed_count].from);
        span.any_task |= user->postponed[user->postponed_count].any_task;
    }
    user->postponed = must(reallocarray(user->postponed, user->postponed_count + 1, sizeof span));
    user->postponed[user->postponed_count++] = span;
    user->latest_gate = span.to;
}

static int holds_seq(const void *seq, const void *element)
{
    const struct postponement *span = element;

    return *(const uint64_t *)seq < span->from ? -1 : *(const uint64_t *)seq > span->to;
}

/* Where the gate stands now. */
static struct postponement position(const struct order *gate)
{
    const struct user_order *user = gate->user;
    const struct postponement *span =
        user->postponed_count
            ? bsearch(&gate->seq, user->postponed, user->postponed_count, sizeof *span, holds_seq)
            : NULL;

    return span ? *span : (struct postponement){gate->seq, gate->seq, gate->closes_mark};
}

static bool goes_before_gates(enum rule_kind kind)
{
    return kind == RULE_FLUSH || kind == RULE_PACK || kind == RULE_THROUGH;
}

static struct order *ensure(struct flusher *flusher, struct dirty_entry *dirty)
{
    struct order *order = dirty->order ? dirty->order : (dirty->order = NEW(struct order));
    struct user_order *user = order_of_user(flusher, dirty);

    if (order->user != user)
        leave(order);
    order->dirty = dirty;
    order->user = user;
    return order;
}

static void make_file(struct flusher *flusher, struct dirty_entry *dirty, const struct entry *entry)
{
    struct order *order = ensure(flusher, dirty);

    if (order->listed)
        return;
    leave(order);
    TAILQ_INSERT_TAIL(list_of(order), order, files);
    order->user->file_count++;
    /* It may have been reported as another user's. */
    order->user->latest_report = MAX(order->user->latest_report, order->reported);
    order->listed = true;
    order->outlasts_task = false;
    order->gated_at = 0;
    order->archive = packed_into(entry);
    order->seq = ++flusher->seq;
}

static void make_gate(struct flusher *flusher, struct dirty_entry *dirty, uint64_t task)
{
    struct order *order = ensure(flusher, dirty);

    leave(order);
    order->gate = true;
    order->user->gates++;
    order->user->latest_gate = order->seq = ++flusher->seq;
    order->closes_mark = closes_mark(flusher->inodes);
    if (task) {
        order->task = task;
        leave_cohort(order);
    }
}

static void note(struct flusher *flusher, struct dirty_entry *dirty, uint64_t task, bool by_call)
{
    struct entry entry;

    if (!entry_get(flusher->cache, dirty->ino, &entry))
        return;
    bool file = entry.names && !S_ISDIR(entry.mode);
    if (file && goes_before_gates(dirty->kind)) {
        make_file(flusher, dirty, &entry);
        return;
    }
    if (!entry.names && !by_call && dirty->order && dirty->order->gate)
        return;
    if (file ? dirty->kind == RULE_MARKER
             : !entry.names && by_call && dirty->kind != RULE_THROUGH) {
        make_gate(flusher, dirty, task);
        return;
    }
    order_forget(flusher, dirty);
}

void order_note_call(struct flusher *flusher, struct dirty_entry *dirty, uint64_t task)
{
    note(flusher, dirty, task, true);
}

void order_note(struct flusher *flusher, struct dirty_entry *dirty)
{
    note(flusher, dirty, 0, false);
}

void order_file_removed(struct flusher *flusher, const struct dirty_entry *dirty)
{
    if (dirty->order && dirty->order->listed)
        postpone_gates_after(flusher, dirty->order);
}

void order_end_task(struct flusher *flusher, uint64_t task, struct map *changed)
{
    struct cohort *cohort = NEW(struct cohort);

    *cohort = (struct cohort){1, flusher->seq, TAKE_AS(*changed, (struct map){0})};
    map_each (slot, &cohort->changed) {
        struct dirty_entry *dirty = dirty_find(flusher, slot->key);
        if (dirty && dirty->order && task != RECOVERED_TASK)
            dirty->order->outlasts_task = true;
        if (!dirty || !dirty->order || dirty->order->task != task)
            continue;
        cohort->users++;
        dirty->order->cohort = cohort;
    }
    leave_cohort(&(struct order){.cohort = cohort});
}

void order_failure_reported(struct flusher *flusher, struct dirty_entry *dirty)
{
    struct order *order = dirty->order;

    if (!order || !order->listed || order->reported)
        return;
    TAILQ_REMOVE(list_of(order), order, files);
    order->user->latest_report = order->reported = ++flusher->seq;
    TAILQ_INSERT_TAIL(list_of(order), order, files);
}

bool order_precedes(const struct dirty_entry *file, const struct dirty_entry *gate)
{
    return file->order && file->order->listed && file->order->seq < position(gate->order).to;
}

void order_yield(struct dirty_entry *file)
{
    if (!TAKE_AS(file->order->yields, true))
        waits_moved(file);
}

static bool is_marker(const struct flusher *flusher, const struct dirty_entry *gate)
{
    struct place place;

    return link_find(flusher->cache, gate->ino, HERE, &place);
}

struct scan {
    struct flusher *flusher;
    const struct order *gate;
    const struct map *of_task; /* NULL: all of the user's */
    uint64_t until;
    bool by_task; /* it goes through `of_task`, as that has far fewer than the user's lists */
    bool removal, replacing;
    bool doubtful;         /* some file was passed over that may have been closed */
    struct order *file;    /* the latest that it has looked at */
    struct map_slot *slot; /* of that, in `of_task` */
};

static struct scan scan_for(struct flusher *flusher, const struct dirty_entry *gate)
{
    const struct order *order = gate->order;
    const struct map *of_task =
        order->cohort ? &order->cohort->changed : task_changes(flusher, order->task);
    struct postponement at = position(order);
    bool any_task = order->task == RECOVERED_TASK || (order->cohort && at.any_task);
    bool by_task = of_task && !any_task && !flusher->has_archives &&
                   of_task->count < order->user->file_count / 4;

    return (struct scan){flusher, order,   any_task ? NULL : of_task,
                         at.to,   by_task, !is_marker(flusher, gate)};
}

/* The gate's own step is for the batch that is being gathered, and this is the file's last. */
static bool arrives_with_gate(const struct flusher *flusher, const struct dirty_entry *file)
{
    return op_is_gathered(flusher, file->op) && file->op->completes;
}

static struct order *next_of_task(struct scan *scan)
{
    while ((scan->slot = map_next(scan->of_task, scan->slot))) {
        const struct dirty_entry *dirty = dirty_find(scan->flusher, scan->slot->key);
        struct order *file = dirty ? dirty->order : NULL;

        if (file && file->listed && file->user == scan->gate->user)
            return file;
    }
    return NULL;
}

static struct order *next_of_user(const struct scan *scan)
{
    const struct user_order *user = scan->gate->user;
    const bool all_excused = scan->removal && user->latest_report < scan->gate->seq;
    struct order *file = scan->file    ? TAILQ_NEXT(scan->file, files)
                         : all_excused ? NULL
                                       : TAILQ_FIRST(&user->reported);

    if (!file && (!scan->file || scan->file->reported))
        file = TAILQ_FIRST(&user->files);
    return file && (file->reported || file->seq < scan->until) ? file : NULL;
}

/* The next file that the gate waits for. */
static struct order *scan_next(struct scan *scan)
{
    while ((scan->file = scan->by_task ? next_of_task(scan) : next_of_user(scan))) {
        struct order *file = scan->file;
        const struct dirty_entry *dirty = file->dirty;
        bool excused = file->yields || (file->reported && file->reported < scan->gate->seq) ||
                       (scan->replacing && file->gated_at >= scan->gate->seq);

        if (file->seq >= scan->until || dirty->seq >= scan->until || dirty->settled ||
            !goes_before_gates(dirty->kind) ||
            (scan->removal && (excused || arrives_with_gate(scan->flusher, dirty))) ||
            (scan->of_task && !file->archive && !map_get(scan->of_task, dirty->ino).key))
            continue;
        if (dirty->closed_seq > dirty->seq || !open_info(scan->flusher->inodes, dirty->ino).writers)
            return file;
        scan->doubtful = true;
    }
    return NULL;
}

static bool scan_passes(struct scan *scan, struct dirty_entry *asker, struct dirty_entry **blocker)
{
    const struct order *file = scan_next(scan);

    *blocker = file ? file->dirty : NULL;
    return !file && (!scan->doubtful ||
                     dirty_knows_closes(scan->flusher, asker, position(scan->gate).closes_mark));
}

bool order_gate_open(struct flusher *flusher, struct dirty_entry *gate, struct dirty_entry *asker,
                     struct dirty_entry **blocker)
{
    *blocker = NULL;
    if (!gate->order || !gate->order->gate)
        return true;
    struct scan scan = scan_for(flusher, gate);
    bool open = scan_passes(&scan, asker, blocker);
    if (*blocker && asker == gate)
        gate->order->blocker = (*blocker)->ino;
    return open;
}

static void come_to_gate(struct dirty_entry *file, uint64_t seq)
{
    if (!file->order || file->order->gated_at >= seq)
        return;
    file->order->gated_at = seq;
    waits_moved(file);
}

void order_awaits_removal(struct dirty_entry *file)
{
    come_to_gate(file, UINT64_MAX);
}

bool order_may_replace(struct flusher *flusher, struct dirty_entry *gate, struct dirty_entry *file,
                       struct dirty_entry *asker, struct dirty_entry **blocker)
{
    const struct order *order = gate->order;

    *blocker = NULL;
    if (!order || !order->gate || order->renamed_over || is_marker(flusher, gate))
        return true;
    come_to_gate(file, order->seq);
    come_to_gate(asker, order->seq);
    struct scan scan = scan_for(flusher, gate);
    scan.replacing = true;
    return scan_passes(&scan, asker, blocker);
}

uint64_t order_first_awaited(struct flusher *flusher, const struct dirty_entry *gate)
{
    if (!gate->order || !gate->order->gate)
        return 0;
    struct scan scan = scan_for(flusher, gate);
    const struct order *file = scan_next(&scan);
    return file ? file->dirty->ino : 0;
}

void order_urge(struct flusher *flusher, const struct dirty_entry *gate, struct dirty_entry *asker)
{
    struct user_order *user = gate->order->user;
    struct scan scan = scan_for(flusher, gate);

    /* Once for all the gates of a barrier. Whatever this misses is given to it when its turn comes.
     */
    if (!dirty_in_barrier(asker) ||
        TAKE_AS(user->urged_for, asker->barrier_seq) == asker->barrier_seq)
        return;
    uint64_t latest = MIN(user->latest_gate, asker->barrier_seq);
    scan.until = MAX(scan.until, latest);
    for (struct order *file; (file = scan_next(&scan));)
        if (file->dirty != asker)
            waits_bequeath(asker, file->dirty);
}

struct dirty_entry *order_queue_behind(struct flusher *flusher, const struct dirty_entry *gate)
{
    const struct order *order = gate->order;
    struct user_order *user = order->user;
    struct dirty_entry *last = dirty_find(flusher, user->last_blocked);
    const struct order *ahead = last && last->order && last->order->gate ? last->order : NULL;

    if (ahead && ahead->seq >= order->seq)
        return NULL;
    user->last_blocked = gate->ino;
    return ahead && ahead->blocker && last->state == DIRTY_WAITING && ahead->user == user &&
                   ahead->task == order->task && user->latest_report < ahead->seq &&
                   last->barrier_seq >= gate->barrier_seq &&
                   dirty_in_barrier(last) >= dirty_in_barrier(gate)
               ? last
               : NULL;
}

bool order_unblock(struct dirty_entry *gate)
{
    return gate->order && TAKE_AS(gate->order->blocker, 0);
}
