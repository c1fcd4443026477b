/* The flusher: brings the origin in line with the names, bytes and attributes here. It is told of
 * events, and decides by itself when to take which step. Barriers wait for it.
 *
 * The stage owns `struct flusher`, and the lock guards it and all in it. A barrier and a task
 * belong to whoever began them, until they are finished or ended.
 */
#pragma once

#include <jansson.h>

#include "stage/fetch/fetch.h"

struct flusher;
struct barrier;
struct task;

struct flush_events {
    /* The barrier of a task or a sync covers that direct file, which has nothing to flush. */
    void (*covers_direct)(void *context, struct barrier *barrier, uint64_t ino);
    void *context;
};

struct flusher *flusher_new(struct core *core, struct inodes *inodes, struct space *space,
                            struct fetcher *fetcher, const struct flush_events *events);
/* Goes on with what the last daemon left unflushed. */
int flusher_recover(struct flusher *flusher, struct why *why);

/* Events */

/* A call has changed the entry: puts it, and starts its delay. `call` and `rule` may be NULL. */
void flush_changed(struct flusher *flusher, struct call *call, struct entry *entry,
                   const struct rule *rule);
/* The end of the call's task, if any, must cover the entry too. */
void flush_involved(struct flusher *flusher, const struct call *call, uint64_t ino);
/* A rename has put another entry in its place. */
void flush_renamed_over(struct flusher *flusher, uint64_t ino);
/* The call has opened it for writing; a writer has closed it. */
void flush_opened(struct flusher *flusher, const struct call *call, const struct entry *entry);
void flush_closed(struct flusher *flusher, const struct entry *entry);
/* That close is over. A file that is overdue starts now, before it is opened again. */
void flush_released(struct flusher *flusher, uint64_t ino);
void flush_closes_known(struct flusher *flusher);
/* Anything else that may bear on its flush has happened. May free the entry. */
void flush_review(struct flusher *flusher, uint64_t ino);
/* A directory has moved, so the rules of what is in it may have changed. */
void flush_directory_moved(struct flusher *flusher, uint64_t dir);
/* It is about to be moved before its flush, and the origin has not said what it has of that name.
 */
void flush_check_old_name(struct flusher *flusher, uint64_t ino);
/* Keeps a conflict until a barrier has reported it. */
void flush_conflict(struct flusher *flusher, uint64_t ino, const char *path, const char *text);
/* The range of a body is about to change. Returns PARKED while the old bytes are being saved for a
 * flush in progress, and otherwise 0. */
int flush_before_overwrite(struct flusher *flusher, struct call *call, uint64_t ino,
                           struct range range);
/* The cache is filling up; and it is full, or a user's share is. The second returns whether
 * anything may still leave. */
void flush_pressure(struct flusher *flusher);
bool flush_relieve(struct flusher *flusher, uid_t user);
/* As `count_held` and `refusal` in struct space_events. */
void flush_count_held(struct flusher *flusher, struct map *held);
int flush_refusal(struct flusher *flusher, uid_t user, uint64_t held);

/* Questions */

bool flush_is_idle(const struct flusher *flusher);
bool flush_is_pending(const struct flusher *flusher, uint64_t ino);
/* Whether it has changes here that news from the origin must not undo. */
bool flush_overrides_origin(const struct flusher *flusher, uint64_t ino);
/* Whether a flush is reading the entry's body now. */
bool flush_reads_body(const struct flusher *flusher, uint64_t ino);
/* What is pending under `local`, or under all other rules. */
struct stage_amount flush_amount(struct flusher *flusher, bool local);
/* Calls `each` for every pending entry. */
void flush_each(struct flusher *flusher, void (*each)(void *context, uint64_t ino), void *context);
/* The flusher's parts of stage_status_for(), and all of stage_pending_for(). */
json_t *flush_status(struct flusher *flusher, uid_t user);
json_t *flush_listing(struct flusher *flusher, uid_t user);
/* Whether the entry's stored intent, or the lack of one, is as it should be. */
bool flush_intent_sound(struct cache *cache, const struct entry *entry);

/* Barriers of calls. Each returns PARKED until the barrier has ended, and then 0 or its first
 * error. While call->barrier is set, go on with flush_call_resume(). */

/* Covers up to three entries (0: none), and the directories above them. */
int flush_call(struct flusher *flusher, struct call *call, uint64_t a, uint64_t b, uint64_t c);
/* For a call that succeeds whatever the origin says: a failure is for later barriers. */
int flush_call_leniently(struct flusher *flusher, struct call *call, uint64_t ino);
/* Also covers the names made and removed in the directory, but no file in progress. */
int flush_call_directory(struct flusher *flusher, struct call *call, uint64_t dir);
/* Covers what the call's user has changed since flush_mark(), but for `hold` files. */
int flush_call_since(struct flusher *flusher, struct call *call, uint64_t mark);
uint64_t flush_mark(struct flusher *flusher);
int flush_call_resume(struct call *call);

/* Flushes that must come before a call. Each returns PARKED, and then 0 whatever the outcome; the
 * call starts again each time. */

int flush_first(struct flusher *flusher, struct call *call, uint64_t ino);
/* As flush_call_since(). */
int flush_first_since(struct flusher *flusher, struct call *call, uint64_t mark);
/* Only what other users have left unflushed, and bears on the caller's change: on the entry, or on
 * the permissions of the directories above it. With `below`, on all that is in it too. */
int flush_others_first(struct flusher *flusher, struct call *call, uint64_t ino, bool below);
/* Ends the call's barriers. */
void flush_call_abandon(struct call *call);

/* Keeps the barrier from ending until the release, which may come after it is freed. An error there
 * is reported as the entry's; the result says whether the entry's user has been told. */
struct barrier_hold *flush_barrier_hold(struct barrier *barrier, uint64_t ino);
bool flush_barrier_release(struct barrier_hold *hold, int error);

/* Other barriers. Each flushes what had changed when it began. These calls take the lock. */

/* Covers `path` and everything below it, `hold` files too. */
struct barrier *flush_sync(struct flusher *flusher, uid_t user, const char *path,
                           enum barrier_scope scope);

/* As barrier_wait() and barrier_finish() in stage.h. */
bool flush_barrier_wait(struct barrier *barrier, int64_t timeout, struct stage_amount *left,
                        struct stage_amount *total);
json_t *flush_barrier_finish(struct barrier *barrier);

/* As stage_task_begin_for() and stage_task_end(). */
struct task *flush_task_begin(struct flusher *flusher, uid_t user, pid_t pid,
                              const uint64_t *inherited, size_t count);
struct barrier *flush_task_end(struct task *task);
