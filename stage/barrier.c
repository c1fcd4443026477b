/* Barriers. Each is a set of pends, and ends when every one has passed the barrier's tick or has
 * failed. Barriers that want one pend share its flights.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"

#define NOTICE_WAIT (200 * MILLISECOND)

struct barrier {
    struct stage *stage;
    enum urgency urgency;
    uint64_t tick, cause;
    int64_t began, span;
    struct map members;   /* ino -> its bytes + 1 */
    struct map conflicts; /* ino -> its index in `failures` + 1 */
    struct stage_amount total, kept;
    uint64_t bytes_left, failed;
    json_t *failures;
    int error;
    bool passing, lenient;
    struct call_list waiters;
    LIST_ENTRY(barrier) all;
};

struct barrier *barrier_new(struct stage *stage, enum urgency urgency)
{
    struct barrier *barrier = NEW(struct barrier);

    passthrough_look_all(stage);
    *barrier = (struct barrier){stage,       urgency,       ++stage->tick,           trace_cause,
                                clock_now(), trace_begin(), .failures = json_array()};
    LIST_INSERT_HEAD(&stage->barriers, barrier, all);
    return barrier;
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

static void record_conflict(struct barrier *barrier, uint64_t ino, const char *path,
                            const char *text)
{
    struct map_slot *slot = map_put(&barrier->conflicts, ino);

    if (slot->number) {
        json_array_set_new(barrier->failures, slot->number - 1, failure_json(path, text, true));
        return;
    }
    slot->number = barrier->failed + 1;
    record(barrier, -EIO, path, text, true);
}

static void join(struct barrier *barrier, struct pend *pend)
{
    struct entry entry;

    if (!pend || map_get(&barrier->members, pend->ino).key ||
        !entry_load(barrier->stage, pend->ino, &entry))
        return;
    uint64_t bytes = pending_bytes(&entry);
    map_put(&barrier->members, pend->ino)->number = bytes + 1;
    barrier->total.entries++;
    barrier->total.bytes += bytes;
    barrier->bytes_left += bytes;
    pend->barriers[0]++;
    pend->barriers[barrier->urgency]++;
    pend->tick = MIN(pend->tick, barrier->tick);
    pend->urged = MAX(pend->urged, barrier->tick);
    pend_queue(barrier->stage, pend);
}

/* Returns the member's bytes. */
static uint64_t part(struct barrier *barrier, struct pend *pend)
{
    uint64_t bytes = map_get(&barrier->members, pend->ino).number - 1;

    map_remove(&barrier->members, pend->ino);
    barrier->bytes_left -= bytes;
    pend->barriers[0]--;
    pend->barriers[barrier->urgency]--;
    if (!barrier->members.count) {
        calls_wake(barrier->stage, &barrier->waiters, 0);
        pthread_cond_broadcast(&barrier->stage->progress);
    }
    return bytes;
}

static void give_up(struct barrier *barrier, struct pend *pend, int error, const char *text)
{
    auto_free char *path =
        barrier->failed < MOST_LISTED ? entry_path_any(barrier->stage->cache, pend->ino) : NULL;

    record(barrier, error, path, text, false);
    barrier->passing |= error != -ETIME && !failure_lasts(error);
    barrier->kept.entries++;
    barrier->kept.bytes += part(barrier, pend);
    pend->released = true;
}

void barrier_add(struct barrier *barrier, uint64_t ino)
{
    struct stage *stage = barrier->stage;
    const char *text;
    auto_free char *path = conflict_load(stage, ino, &text);

    if (path)
        record_conflict(barrier, ino, path, text);
    join(barrier, pend_find(stage, ino));
    /* A file is not at its path until the directories above it have moved. */
    for (struct place place = {ino}; link_find(stage->cache, place.dir, HERE, &place);)
        if (pend_find(stage, place.dir) && entry_is_there(stage, place.dir))
            join(barrier, pend_find(stage, place.dir));
    join(barrier, pack_pend(stage, ino));
}

#define barriers_with(barrier, stage, ino)                                                         \
    LIST_FOREACH (barrier, &(stage)->barriers, all)                                                \
        if (map_get(&(barrier)->members, ino).key)

void barriers_pass(struct stage *stage, struct pend *pend, bool all)
{
    struct barrier *barrier;

    barriers_with (barrier, stage, pend->ino)
        if (all || pend->tick > barrier->tick)
            part(barrier, pend);
}

void barriers_fail(struct stage *stage, struct pend *pend, const struct failure *failure)
{
    struct barrier *barrier;

    /* An attempt from before the barrier does not count: the cause may have been mended since. */
    barriers_with (barrier, stage, pend->ino)
        if ((failure_lasts(failure->error) && failure->tick > barrier->tick) ||
            failure->last - MAX(failure->first, barrier->began) > PATIENCE)
            give_up(barrier, pend, failure->error, failure->text);
}

void barriers_conflict(struct stage *stage, uint64_t ino, const char *path, const char *text)
{
    struct barrier *barrier;

    barriers_with (barrier, stage, ino)
        record_conflict(barrier, ino, path, text);
}

void barriers_share(struct stage *stage, uint64_t ino, uint64_t heir)
{
    struct barrier *barrier;

    barriers_with (barrier, stage, ino)
        if (!pend_find(stage, heir)->failure ||
            pend_find(stage, heir)->failure->tick < barrier->tick)
            join(barrier, pend_find(stage, heir));
}

static void abandon(struct barrier *barrier)
{
    struct map members = {0};

    map_each (slot, &barrier->members)
        map_put(&members, slot->key)->number = 1;
    map_each (slot, &members) {
        struct pend *pend = pend_find(barrier->stage, slot->key);
        give_up(barrier, pend, -ETIME,
                pend->failure ? pend->failure->text : "the origin has not taken it yet");
    }
    map_clear(&members);
}

void barrier_free(struct barrier *barrier)
{
    abandon(barrier);
    trace_span("barrier", barrier->urgency == URGENT_SYNC ? "sync" : "task", barrier->span,
               barrier->cause, NULL);
    LIST_REMOVE(barrier, all);
    map_clear(&barrier->members);
    map_clear(&barrier->conflicts);
    json_decref(barrier->failures);
    free(barrier);
}

int call_flush(struct stage *stage, struct call *call, uint64_t a, uint64_t b, uint64_t c)
{
    const uint64_t all[] = {a, b, c};

    call->barrier = barrier_new(stage, URGENT_TASK);
    for (size_t i = 0; i < COUNT(all); i++)
        if (all[i])
            barrier_add(call->barrier, all[i]);
    return call_flushed(stage, call);
}

int call_hasten(struct stage *stage, struct call *call, uint64_t ino)
{
    call->barrier = barrier_new(stage, URGENT_TASK);
    call->barrier->lenient = true;
    barrier_add(call->barrier, ino);
    return call_flushed(stage, call);
}

/* A call can only give an errno, so its conflicts stay stored for a barrier that can name them. */
int call_flushed(struct stage *stage, struct call *call)
{
    if (call->barrier->members.count)
        return call_park(stage, call, &call->barrier->waiters, FOREVER);
    int error = call->barrier->lenient ? 0 : call->barrier->error;
    barrier_free(TAKE(call->barrier));
    return error;
}

static bool named_within(struct stage *stage, uint64_t ino, const char *top)
{
    for (struct link link = {0}; *top && link_next(stage->cache, ino, &link);)
        for (enum side side = HERE; side <= THERE; side++) {
            auto_free char *path = place_path_any(stage->cache, &link.place, side);
            if (path_within(path, top))
                return true;
        }
    return !*top;
}

struct barrier *stage_sync(struct stage *stage, const char *path, enum barrier_scope scope)
{
    LOCKED(stage);
    struct barrier *barrier = barrier_new(stage, URGENT_SYNC);
    map_each (slot, &stage->pends) {
        const struct node *node = node_find(stage, slot->key);
        if (!named_within(stage, slot->key, path))
            continue;
        /* It may be closed already: the kernel tells us only after close() has returned. */
        if (scope == BARRIER_CLOSED && node && node->writers)
            ((struct pend *)slot->pointer)->hurried = true;
        else if (*path)
            barrier_add(barrier, slot->key);
        else
            join(barrier, slot->pointer);
    }
    uint64_t top = entry_at(stage, path);
    if (top)
        barrier_add(barrier, top);
    for (uint64_t ino = 0; (ino = blob_next(stage->cache, BLOB_CONFLICT, ino));) {
        const char *text;
        auto_free char *at = conflict_load(stage, ino, &text);
        if (path_within(at, path))
            record_conflict(barrier, ino, at, text);
    }
    return barrier;
}

bool barrier_wait(struct barrier *barrier, int64_t timeout, struct stage_amount *left,
                  struct stage_amount *total)
{
    struct stage *stage = barrier->stage;
    int64_t deadline = clock_after(clock_now(), timeout);

    LOCKED(stage);
    while (barrier->members.count && clock_now() < deadline)
        condition_wait(&stage->progress, &stage->lock, deadline);
    /* So that the name of a conflict already shows the origin's file. */
    deadline = clock_now() + NOTICE_WAIT;
    while (!barrier->members.count && barrier->conflicts.count && stage->notices &&
           clock_now() < deadline)
        condition_wait(&stage->progress, &stage->lock, deadline);
    if (left)
        *left = (struct stage_amount){barrier->members.count, barrier->bytes_left};
    if (total)
        *total = barrier->total;
    return !barrier->members.count;
}

json_t *barrier_finish(struct barrier *barrier)
{
    struct stage *stage = barrier->stage;

    LOCKED(stage);
    map_each (slot, &barrier->conflicts) {
        if (!barrier->members.count)
            blob_delete(stage->cache, BLOB_CONFLICT, slot->key);
        cache_checkpoint(stage->cache);
    }
    abandon(barrier);
    json_t *result = json_pack(
        "{sb sb sO sI s{sI sI}}", "ok", !barrier->failed, "passing", barrier->passing, "failures",
        barrier->failures, "failed", (json_int_t)barrier->failed, "kept", "entries",
        (json_int_t)barrier->kept.entries, "bytes", (json_int_t)barrier->kept.bytes);
    barrier_free(barrier);
    return result;
}
