/* The core: what all modules of a stage stand on. It has the lock, the timers, the threads, the
 * calls that wait, and which task a call comes from.
 *
 * The stage owns it, and never frees it, since threads may be stuck at the origin. Its lock, "the
 * lock" in all of stage/, guards the cache and every module; a function needs it unless it says
 * otherwise. Nobody holds it across anything that may block or take long (see util/check.h).
 */
#pragma once

#include <errno.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "origin/origin.h"
#include "origin/pieces/pieces.h"
#include "rules/rules.h"
#include "util/clock.h"
#include "util/pool.h"

#define MOST_LISTED 100 /* failures and the like, in one report */

/* Times by clock_now(): that of what was never checked, and the demand that even that meets. */
#define LONG_AGO (INT64_MIN / 2 - 1)
#define ANY_TIME INT64_MIN

/* Where the state's changes are kept for another node (stage_write_changes). */
struct stage_journal {
    /* Returns once all that is committed is durable there. It is called with no lock held, before
     * work at the origin begins, and whenever that work has recorded something. May be NULL. */
    void (*sync)(void *context);
    void *context;
    bool resumed; /* the state was restored from it */
};

struct stage_config {
    /* Two directories that exist and that the caller has locked. The stage keeps `namespace.mdb` in
     * the first and `bodies/` in the second; they may be the same. */
    const char *state, *data;
    /* Both stay the caller's. Without an origin the state is only read, and never changed: just
     * stage_verify, stage_pending, stage_export and stage_unflushed may be called. */
    struct origin *origin;
    const struct rules *rules;
    uint64_t cache_size;
    int64_t flush_delay, ttl;
    bool fsync_local, xattrs;
    bool data_in_memory;
    bool shared;        /* other users may use the mount */
    bool checks_access; /* the kernel leaves permissions to the stage */
    bool quiet;         /* whoever reads the log also gets the last barrier's report */
    struct stage_journal journal;
};

/* In place of the user to whose changes a report or a barrier keeps. */
#define ALL_USERS ((uid_t)-1)

struct stage_amount {
    uint64_t entries, bytes;
};

enum barrier_scope {
    BARRIER_ALL,
    BARRIER_CLOSED /* leaves out files that are open for writing, which go when they are closed */
};

/* How the stage takes back what the kernel has cached. The first call never waits. The others may
 * wait for a request, so they are made with no lock held. */
struct kernel {
    void (*drop_attributes)(void *context, uint64_t ino);
    void (*drop_name)(void *context, uint64_t dir, const char *name);
    /* Returns once all requests that have been read are served or parked. */
    void (*drain)(void *context);
    void *context;
    /* Optional. Writes back the dirty ones first. */
    void (*drop_pages)(void *context, uint64_t ino);
    /* Optional. Makes the file at least so long for the kernel that it has this byte. */
    void (*store_byte)(void *context, uint64_t ino, uint64_t offset, char byte);
};

/* An entry, and how long the kernel may keep its name and its attributes. */
struct found {
    struct stat st;
    int64_t name_lease, lease;
};

/* These may be read without the lock. */
struct core {
    struct stage_config config;
    struct cache *cache;
    _Atomic unsigned can; /* enum origin_can; it may lose what the origin turns out to refuse */
    uint64_t fetch_limit; /* the largest file to fetch whole */
    uid_t owner;
    bool acls;                      /* the origin's are fetched and shown */
    const struct origin_user *self; /* the daemon's own ids */
    struct pieces_table *pieces;
    struct core_state *state;
    atomic_uint failures_logged;
};

/* These two need no lock. Timers fire only after the second. */
struct core *core_new(const struct stage_config *config, struct cache *cache);
int core_start(struct core *core, struct why *why);

static inline bool origin_can(const struct core *core, unsigned can)
{
    return core->can & can;
}

static inline void origin_cannot(struct core *core, unsigned can)
{
    core->can &= ~can;
}

/* How to log a flush's lasting failure. A job's own stderr gets the first few, and none that a
 * barrier `reports`. */
static inline enum log_level core_failure_level(struct core *core, bool reports)
{
    return core->config.quiet && (reports || ++core->failures_logged > 3) ? LEVEL_INFO
                                                                          : LEVEL_WARNING;
}

/* The lock */

struct core *core_lock(struct core *core);
/* Commits and unlocks. Then it does what had to wait for that commit: it starts the jobs given to
 * core_after_commit(), and removes the bodies that were dropped. */
void core_unlock(struct core *core);
/* The same, with a share in `io` taken first. */
void core_unlock_for(struct core *core, pthread_rwlock_t *io);
/* Where nothing has changed that a crash must keep, so that a later commit will do. */
void core_unlock_lazily(struct core *core);
/* Commits, and keeps the lock from all threads for good. */
void core_close(struct core *core);

static inline void core_unlock_scope(struct core **core)
{
    core_unlock(*core);
}

/* Holds the lock until the end of the scope. */
#define LOCKED(of)                                                                                 \
    __attribute__((cleanup(core_unlock_scope), unused)) struct core *locked_ = core_lock(of)

/* How often the lock has been taken, and for how long in all. */
struct lock_use {
    uint64_t taken;
    int64_t held;
};

struct lock_use core_lock_use(const struct core *core);

/* Sleeps without the lock until `condition` is signalled, or `deadline`. Commits nothing. */
void core_wait(struct core *core, pthread_cond_t *condition, int64_t deadline);
/* The same for core_signal_progress(). */
void core_await_progress(struct core *core, int64_t deadline);
void core_signal_progress(struct core *core);

/* Threads. Each lane has its own, so that none starves another. */

#define MOST_FLUSH_THREADS 64

enum lane {
    LANE_QUERY,
    LANE_FETCH,
    LANE_FLUSH,
    LANE_COPY, /* between files on this node */
    LANE_RESUME,
    LANE_NOTICE,
    LANE_DIRECT, /* files that are open at the origin; a wait for a lock takes a thread */
    LANE_COUNT
};

void core_after_commit(struct core *core, enum lane lane, struct job *job);

/* Timers */

struct timer {
    /* Called under the lock. Returns when to fire again, or FOREVER. */
    int64_t (*fire)(struct timer *timer, int64_t now);
    int64_t at;
    SLIST_ENTRY(timer) all;
};

void timer_init(struct core *core, struct timer *timer, int64_t (*fire)(struct timer *, int64_t));
/* Has it fire at `time`, if not earlier. */
void timer_arm(struct core *core, struct timer *timer, int64_t time);

/* Transfers: work at the origin, as `status` shows it. */

struct transfer {
    struct job job;
    struct core *core;
    const char *operation, *path;
    uint64_t cause;
    const struct origin_user *user;
    int64_t began;
    _Atomic int64_t progressed;
    TAILQ_ENTRY(transfer) all;
};

/* `operation` and `path` must outlive the transfer. */
void transfer_begin(struct core *core, struct transfer *transfer, const char *operation,
                    const char *path, uint64_t cause, const struct origin_user *user);
/* Makes this thread work for the transfer. Needs no lock. */
void transfer_enter(const struct transfer *transfer);
void transfer_end(struct core *core, struct transfer *transfer);
/* Steps through them. Start with NULL. */
const struct transfer *transfer_next(struct core *core, const struct transfer *transfer);

/* Calls */

#define PARKED (-EINPROGRESS)

LIST_HEAD(call_list, call);

/* One request. After PARKED, repeat the same call with the same struct: at once with `resume` set
 * if it had none, and otherwise when `resume` is called, from another thread. Until then it belongs
 * to the stage. End it with call_finish(). */
struct call {
    void (*resume)(struct call *call);
    uint64_t id;
    pid_t pid;
    uid_t uid;
    gid_t gid;
    int64_t began;

    /* The rest is the stage's, and starts zeroed. */
    int error;
    bool parked, impatient, task_known;
    bool paused; /* once, for room in the namespace */
    uint64_t task;
    const struct origin_user *user; /* whom the origin is asked as; NULL: the daemon */
    int64_t task_began, deadline;
    uint64_t ino;            /* what it has made, or tried once already */
    struct barrier *barrier; /* and the flush that it waits for */
    struct barrier *first; /* a flush that must come before it, and the entries that have had one */
    uint64_t flushed_first[4];
    uint64_t opening, opening_at; /* the entry whose first fetch it has begun, and where */
    bool opening_awaited;         /* so it has heard how that ended */
    uint64_t closes_mark;
    struct work *work;                 /* on a direct file */
    uint64_t lock_owner, lock_blocker; /* while it waits for an fcntl lock */
    bool unlock_flushed;
    LIST_ENTRY(call) waiting, timed;
    struct job job;
};

/* Returns PARKED. The call is also resumed at `deadline`, which may be FOREVER. */
int call_park(struct core *core, struct call *call, struct call_list *list, int64_t deadline);
/* Has it start again at once. Returns PARKED. */
int call_restart(struct core *core, struct call *call);
/* From now on it is resumed several times a second. */
void call_poll(struct core *core, struct call *call);
/* Resumes them all. An error stays in each call, and answers all its later needs of the origin. */
void calls_wake(struct core *core, struct call_list *list, int error);
void calls_move(struct call_list *from, struct call_list *to);
/* Repeats `attempt`, as this thread's user, until it no longer parks. Call it without the lock. */
int call_blocking(int (*attempt)(void *context, struct call *call), void *context);

/* Tasks: the process trees that run under `stagefs exec`. */

/* Returns the task's number, which is never 0. */
uint64_t task_register(struct core *core, pid_t pid);
void task_unregister(struct core *core, uint64_t number);
/* Counts it as having begun now. Does nothing for 0, or for one that has ended. */
void task_renew(struct core *core, uint64_t number);
unsigned task_count(const struct core *core);
/* When the latest task began; ANY_TIME while none runs. */
int64_t task_latest_start(const struct core *core);
/* While some may have locks at the origin, all calls need news from after the latest was taken, as
 * if a task had begun then. Neither needs the lock. */
void task_count_lockers(struct core *core, int step);
void task_lock_taken(struct core *core);
/* Finds the call's task, if it has not yet. It may read /proc: call it without the lock. */
void task_identify(struct core *core, struct call *call);

/* Users: whom a root daemon acts as, on a mount that it shares. None of this needs the lock. */

/* Sets the call's user. It may read /proc: call it without the lock. */
void user_identify(struct core *core, struct call *call);
/* An equal one that lasts for good, so that users can be compared by address. */
const struct origin_user *user_intern(struct core *core, const struct origin_user *user);
size_t user_size(const struct origin_user *user);
bool user_in_group(const struct origin_user *user, gid_t gid);
