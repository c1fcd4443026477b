/* Barriers. Each waits for a set of dirty entries, and ends when every one has flushed what it had
 * changed by then, or has failed. Barriers that want one entry share its ops.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/order.h"

#define NOTICE_WAIT (200 * MILLISECOND)

struct barrier {
    struct wait wait;
    struct flusher *flusher;
    uint64_t cause;
    int64_t began, span;
    struct map conflicts; /* ino -> its index in `failures` + 1 */
    struct map dirs;      /* those whose times it covers, unless it covers all */
    struct map above;     /* the directories that join_above() has seen */
    struct stage_amount total, kept;
    uint64_t failed;
    uid_t user;
    json_t *failures;
    int error;
    bool passing, lenient;
    struct call_list waiters;
    pthread_cond_t ended;
    LIST_HEAD(, barrier_hold) holds; /* each counts as an entry of the wait */
};

struct barrier_hold {
    struct barrier *barrier; /* NULL once that has given up */
    uint64_t ino;
    LIST_ENTRY(barrier_hold) all;
};

static struct barrier *barrier_of(struct wait *wait)
{
    return CONTAINER(wait, struct barrier, wait);
}

static json_t *failure_json(const char *path, const char *text, bool conflict)
{
    return json_pack("{so so sb}", "path", text_json(path), "error", text_json(text), "conflict",
                     conflict);
}

static void record(struct barrier *barrier, int error, const char *path, const char *text,
                   bool conflict)
{
    if (barrier->failed++ < MOST_LISTED)
        json_array_append_new(barrier->failures, failure_json(path, text, conflict));
    if (!barrier->error)
        barrier->error = error == -ESTALE || !origin_lasting(error) ? -EIO : error;
}

void barrier_add_conflict(struct barrier *barrier, uint64_t ino, const char *path, const char *text)
{
    if (barrier->user != ALL_USERS && barrier->user != conflict_uid(barrier->flusher->cache, ino))
        return;
    struct map_slot *slot = map_put(&barrier->conflicts, ino);
    if (slot->number) {
        json_array_set_new(barrier->failures, slot->number - 1, failure_json(path, text, true));
        return;
    }
    slot->number = barrier->failed + 1;
    record(barrier, -EIO, path, text, true);
}

void barrier_join(struct barrier *barrier, struct dirty_entry *dirty)
{
    struct entry entry;

    if (!dirty || wait_has(&barrier->wait, dirty) ||
        !entry_load(barrier->flusher->inodes, dirty->ino, &entry))
        return;
    uint64_t bytes = bytes_to_send(&entry);
    wait_add(&barrier->wait, dirty, bytes);
    if (S_ISDIR(entry.mode) && barrier->wait.urgency != URGENT_SYNC)
        map_put(&barrier->dirs, entry.ino)->number = 1;
    barrier->total.entries++;
    barrier->total.bytes += bytes;
    dirty_urge(barrier->flusher, dirty, barrier->wait.seq);
}

static void add_stored_conflict(struct barrier *barrier, uint64_t ino)
{
    const char *text;
    auto_free char *path = conflict_load(barrier->flusher->cache, ino, &text);

    if (path)
        barrier_add_conflict(barrier, ino, path, text);
}

/* Once for each directory: the rest of the way up is the same for all that is in it. */
static void join_above(struct barrier *barrier, struct place place)
{
    struct flusher *flusher = barrier->flusher;

    while (!TAKE_AS(map_put(&barrier->above, place.dir)->number, 1)) {
        add_stored_conflict(barrier, place.dir);
        if (flush_overrides_origin(flusher, place.dir) && entry_is_there(flusher->cache, place.dir))
            barrier_join(barrier, dirty_find(flusher, place.dir));
        if (!link_find(flusher->cache, place.dir, HERE, &place))
            return;
    }
}

void barrier_add(struct barrier *barrier, uint64_t ino)
{
    struct flusher *flusher = barrier->flusher;

    add_stored_conflict(barrier, ino);
    barrier_join(barrier, dirty_find(flusher, ino));
    /* A file is not at its path until the directories above it have moved. */
    for (struct link link = {0}; link_next_of(flusher->cache, ino, LINKS_HERE, &link);
         link.place = (struct place){link.place.dir + 1})
        join_above(barrier, link.place);
    barrier_join(barrier, dirty_carrier(flusher, ino));
}

static void give_up(struct barrier *barrier, struct dirty_entry *dirty, int error, const char *text)
{
    auto_free char *path =
        barrier->failed < MOST_LISTED ? entry_path_any(barrier->flusher->cache, dirty->ino) : NULL;

    if (dirty_belongs_to(dirty, barrier->user))
        record(barrier, error, path, text, false);
    else
        record(barrier, error, "another user's change, which yours needs", strerror(-error), false);
    barrier->passing |= error != -ETIME && !failure_lasts(error);
    barrier->kept.entries++;
    barrier->kept.bytes += wait_remove(&barrier->wait, dirty);
    dirty_set_stays_urgent(dirty, true);
}

static void on_ended(struct wait *wait)
{
    struct barrier *barrier = barrier_of(wait);

    calls_wake(barrier->flusher->core, &barrier->waiters, 0);
    pthread_cond_broadcast(&barrier->ended);
}

/* An attempt from before the barrier does not count: the cause may have been mended since. */
static void on_failed(struct wait *wait, struct dirty_entry *dirty, const struct failure *failure)
{
    struct barrier *barrier = barrier_of(wait);

    if ((failure_lasts(failure->error) && failure->seq > wait->seq) ||
        failure->last - MAX(failure->first, barrier->began) > BARRIER_PATIENCE) {
        /* Only a report that its user may read lets that user's removals go ahead. */
        if (!barrier->lenient && dirty_belongs_to(dirty, barrier->user))
            order_failure_reported(barrier->flusher, dirty);
        give_up(barrier, dirty, failure->error, failure->text);
    }
}

static void on_conflict(struct wait *wait, uint64_t ino, const char *path, const char *text)
{
    barrier_add_conflict(barrier_of(wait), ino, path, text);
}

static void on_inherit(struct wait *wait, struct dirty_entry *heir)
{
    if (!heir->failure || heir->failure->seq < wait->seq)
        barrier_join(barrier_of(wait), heir);
}

static void on_disturbed(struct wait *wait, struct dirty_entry *dir)
{
    if (wait->urgency != URGENT_SYNC && !map_get(&barrier_of(wait)->dirs, dir->ino).key)
        return;
    dirty_want_times_again(dir);
    on_inherit(wait, dir);
}

struct barrier *barrier_new(struct flusher *flusher, enum urgency urgency)
{
    static const struct wait_owner owner = {on_ended, on_failed, on_conflict, on_inherit,
                                            on_disturbed};
    struct barrier *barrier = NEW(struct barrier);

    flusher->schedule_follows = true;
    passthrough_look_all(flusher->inodes);
    *barrier = (struct barrier){{&owner, UNTIL_FLUSHED, urgency, ++flusher->seq},
                                flusher,
                                trace_cause,
                                clock_now(),
                                trace_begin(),
                                .user = ALL_USERS,
                                .failures = json_array()};
    condition_init(&barrier->ended);
    if (urgency == URGENT_TASK)
        flusher->task_barrier = barrier->wait.seq;
    return barrier;
}

void barrier_keep_to(struct barrier *barrier, uid_t user)
{
    barrier->user = user;
}

void barrier_start(struct barrier *barrier)
{
    map_clear(&barrier->above);
    schedule(barrier->flusher);
}

struct barrier_hold *flush_barrier_hold(struct barrier *barrier, uint64_t ino)
{
    struct barrier_hold *hold = NEW(struct barrier_hold);

    *hold = (struct barrier_hold){barrier, ino};
    LIST_INSERT_HEAD(&barrier->holds, hold, all);
    barrier->wait.left.entries++;
    barrier->total.entries++;
    return hold;
}

/* Returns whether the barrier is one of the entry's user. */
static bool end_hold(struct barrier_hold *hold, int error, const char *text)
{
    struct barrier *barrier = TAKE(hold->barrier);
    const struct origin_user *user = user_stored(barrier->flusher, hold->ino);
    const bool own = barrier->user == ALL_USERS || barrier->user == (user ? user->uid : 0);

    if (error && own) {
        auto_free char *path = entry_path_any(barrier->flusher->cache, hold->ino);
        record(barrier, error, path, text, false);
    }
    LIST_REMOVE(hold, all);
    if (!--barrier->wait.left.entries)
        on_ended(&barrier->wait);
    return own;
}

bool flush_barrier_release(struct barrier_hold *hold, int error)
{
    auto_free struct barrier_hold *ended = hold;

    return ended->barrier && end_hold(ended, error, strerror(-error));
}

static void abandon(struct barrier *barrier)
{
    while (!LIST_EMPTY(&barrier->holds))
        end_hold(LIST_FIRST(&barrier->holds), -ETIME, "the origin has not synced it yet");
    for (struct dirty_entry *dirty; (dirty = wait_first(&barrier->wait));)
        give_up(barrier, dirty, -ETIME,
                dirty->failure ? dirty->failure->text : "the origin has not taken it yet");
}

static void barrier_free(struct barrier *barrier)
{
    abandon(barrier);
    trace_span("barrier", barrier->wait.urgency == URGENT_SYNC ? "sync" : "task", barrier->span,
               barrier->cause, NULL);
    map_clear(&barrier->conflicts);
    map_clear(&barrier->dirs);
    json_decref(barrier->failures);
    pthread_cond_destroy(&barrier->ended);
    free(barrier);
}

int barrier_start_for(struct barrier *barrier, struct call *call, bool lenient)
{
    barrier->lenient = lenient;
    call->barrier = barrier;
    barrier_start(barrier);
    return flush_call_resume(call);
}

int barrier_start_first(struct barrier *barrier, struct call *call)
{
    if (!call->first) {
        barrier->lenient = true;
        call->first = barrier;
        barrier_start(barrier);
    }
    if (barrier->wait.left.entries)
        return call_park(barrier->flusher->core, call, &barrier->waiters, FOREVER);
    barrier_free(TAKE(call->first));
    return 0;
}

/* A call can only give an errno, so its conflicts stay stored for a barrier that can name them. */
int flush_call_resume(struct call *call)
{
    struct barrier *barrier = call->barrier;

    if (barrier->wait.left.entries)
        return call_park(barrier->flusher->core, call, &barrier->waiters, FOREVER);
    int error = barrier->lenient ? 0 : barrier->error;
    flush_call_abandon(call);
    return error;
}

void flush_call_abandon(struct call *call)
{
    if (call->barrier)
        barrier_free(TAKE(call->barrier));
    if (call->first)
        barrier_free(TAKE(call->first));
}

bool flush_barrier_wait(struct barrier *barrier, int64_t timeout, struct stage_amount *left,
                        struct stage_amount *total)
{
    struct flusher *flusher = barrier->flusher;
    int64_t deadline = clock_after(clock_now(), timeout);

    LOCKED(flusher->core);
    while (barrier->wait.left.entries && clock_now() < deadline)
        core_wait(flusher->core, &barrier->ended, deadline);
    /* So that the name of a conflict already shows the origin's file. */
    deadline = clock_now() + NOTICE_WAIT;
    while (!barrier->wait.left.entries && barrier->conflicts.count &&
           kernel_notices(flusher->inodes) && clock_now() < deadline)
        core_await_progress(flusher->core, deadline);
    if (left)
        *left = barrier->wait.left;
    if (total)
        *total = barrier->total;
    return !barrier->wait.left.entries;
}

json_t *flush_barrier_finish(struct barrier *barrier)
{
    struct flusher *flusher = barrier->flusher;

    LOCKED(flusher->core);
    map_each (slot, &barrier->conflicts) {
        if (!barrier->wait.left.entries)
            blob_delete(flusher->cache, BLOB_CONFLICT, slot->key);
        cache_checkpoint(flusher->cache);
    }
    abandon(barrier);
    json_t *result = json_pack(
        "{sb sb sO sI s{sI sI}}", "ok", !barrier->failed, "passing", barrier->passing, "failures",
        barrier->failures, "failed", (json_int_t)barrier->failed, "kept", "entries",
        (json_int_t)barrier->kept.entries, "bytes", (json_int_t)barrier->kept.bytes);
    barrier_free(barrier);
    return result;
}
