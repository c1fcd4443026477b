/* The flusher's own structures. An entry that differs from the origin has a dirty_entry, which the
 * scheduler moves between its queues. Each step at the origin is a flush_op, stored as an intent
 * before it starts. Whatever must come after other entries' flushes has a wait for them.
 */
#pragma once

#include "stage/flush/flush.h"
#include "stage/flush/plan.h"
#include "util/cleanup.h"
#include "util/heap.h"
#include "util/map.h"
#include "util/text.h"
#include "util/trace.h"
#include "util/units.h"

#define RULE_KINDS (RULE_THROUGH + 1)
#define MOST_BACKOFF (60 * SECOND)
#define BARRIER_PATIENCE (10 * SECOND) /* with errors that may pass */

struct flusher {
    struct core *core;
    struct cache *cache;
    struct inodes *inodes;
    struct space *space;
    struct fetcher *fetcher;
    struct planner planner;
    struct flush_events events;
    char host[HOST_NAME_MAX + 1];

    uint64_t seq;     /* orders changes, attempts and barriers */
    struct map dirty; /* ino -> struct dirty_entry */
    TAILQ_HEAD(dirty_list, dirty_entry) by_rule[RULE_KINDS]; /* each by `touched` */
    int64_t jitter, jitter_until;

    struct heap queue, retries;
    struct timer timer;
    bool schedule_follows; /* this thread calls schedule() before it unlocks */
    bool saturated;        /* the scheduler waits for an op to end */
    LIST_HEAD(, flush_op) ops;
    TAILQ_HEAD(, flush_op) running;
    unsigned running_count;
    LIST_HEAD(, burst) bursts;
    unsigned kept_count;        /* ops that those keep */
    uint64_t task_barrier;      /* the `seq` of the latest barrier of a task or a call */
    LIST_HEAD(, tree) trees;    /* the open ones */
    LIST_HEAD(, batch) batches; /* those that run */
    struct batch *gathering;
    bool has_archives; /* that release 200f509 has written, and may not have flushed */

    struct map tasks;           /* number -> struct task */
    bool has_users;             /* entries may have BLOB_USER */
    struct map orders;          /* uid + 1 -> see order.c */
    struct map refusals;        /* see refusal.c */
    struct map awaiting_closes; /* entries to review once more closes are known */
    json_t *conflicts;          /* the latest ones */
    uint64_t conflict_count;
};

/* The earliest times in the queue are kept for barriers. */
enum urgency {
    NOT_URGENT,
    URGENT_TASK,
    URGENT_SYNC
};

enum wait_until {
    UNTIL_MOVED,   /* each has taken a step, failed in one, or been changed */
    UNTIL_FLUSHED, /* each has flushed all that it had changed by the wait's `seq` */
    UNTIL_COUNT
};

enum dirty_state {
    DIRTY_IDLE,    /* held, local or open: only a change or a barrier wakes it */
    DIRTY_QUEUED,  /* for its time, or for a free thread */
    DIRTY_WAITING, /* for another entry */
    DIRTY_RUNNING,
    DIRTY_RETRY
};

struct failure {
    int error;
    unsigned attempts;
    int64_t first, last;
    uint64_t seq;   /* at which the attempt began */
    bool inherited; /* from what it waits for */
    char *text;
    int64_t tried; /* when its own step last failed, or 0 */
    int64_t due;   /* the end of its back-off */
    bool insists;  /* no refusal passes it over until it has failed again */
};

enum failure_source {
    FAILURE_OWN,
    FAILURE_COMMON, /* its own, and like many others: it is not logged */
    FAILURE_INHERITED
};

/* Only dirty.c changes it, but for the last three fields, which say whose they are. */
struct dirty_entry {
    uint64_t ino;
    uint64_t seq;     /* of the oldest change that is not flushed */
    uint64_t touched; /* neither `seq` nor `closed_seq` is later */
    TAILQ_ENTRY(dirty_entry) of_rule;
    int64_t since, due;
    uint64_t closed_seq;  /* of the latest close, or change while it was closed */
    int64_t overdue;      /* when it leaves however often it is changed, or 0 */
    uint64_t closes_mark; /* of a barrier that waits to learn whether it is closed */
    int64_t not_before;   /* holds even against a barrier */
    struct heap_item item;
    enum dirty_state state : 8;
    enum rule_kind kind : 8;
    bool spill;
    bool stays_urgent;    /* a barrier has left it unflushed */
    bool urgent_at_close; /* it becomes urgent when its last writer closes it */
    bool changed_in_op;
    bool alone;           /* no batch takes its next step */
    bool mixed;           /* it may hold changes of others than `user` */
    bool settled;         /* it is closed, and no step is left for it as things stand */
    bool in_line;         /* it waits for a running op, or behind its directory for one */
    bool leads;           /* something waits behind it so */
    bool times_only;      /* a directory that just needs its mtime back, which goes last */
    bool times_again;     /* a flush that a barrier wants has moved that since its op began */
    uint8_t futile_steps; /* in a row */
    uint64_t cause;       /* the latest request that changed it, for the trace */
    uint64_t barrier_seq; /* of the latest barrier that wants it */
    const struct origin_user *user;
    struct flush_op *op;
    struct failure *failure;
    struct step_wait *blocked; /* while it is DIRTY_WAITING */

    LIST_HEAD(, wait_link) waits[UNTIL_COUNT]; /* wait.c: who waits for it */
    unsigned urgent_waits[URGENT_SYNC + 1];    /* wait.c: how many of those have each urgency */
    struct order *order;                       /* order.c */
};

static inline struct dirty_entry *dirty_find(const struct flusher *flusher, uint64_t ino)
{
    return map_get(&flusher->dirty, ino).pointer;
}

static inline bool dirty_in_barrier(const struct dirty_entry *dirty)
{
    return dirty->urgent_waits[URGENT_TASK] || dirty->urgent_waits[URGENT_SYNC];
}

static inline bool dirty_urgent(const struct dirty_entry *dirty)
{
    return dirty_in_barrier(dirty) || dirty->stays_urgent;
}

static inline uid_t dirty_uid(const struct dirty_entry *dirty)
{
    return dirty->user ? dirty->user->uid : 0;
}

static inline bool dirty_belongs_to(const struct dirty_entry *dirty, uid_t user)
{
    return user == ALL_USERS || dirty_uid(dirty) == user;
}

/* wait.c: the one way in which a barrier, a marker or a step waits for other entries */

struct wait;

/* All but the first may be NULL. Each may remove the entry from its own wait, and no other. */
struct wait_owner {
    /* The last entry has left it. */
    void (*ended)(struct wait *wait);
    void (*failed)(struct wait *wait, struct dirty_entry *dirty, const struct failure *failure);
    void (*conflict)(struct wait *wait, uint64_t ino, const char *path, const char *text);
    /* One of its entries is not done before `heir` is. */
    void (*inherit)(struct wait *wait, struct dirty_entry *heir);
    /* The flush of one of its entries has moved the time of that directory. */
    void (*disturbed)(struct wait *wait, struct dirty_entry *dir);
};

/* Its owner fills in the first four fields, and zeroes the rest. */
struct wait {
    const struct wait_owner *owner;
    enum wait_until until;
    enum urgency urgency; /* which its entries get */
    uint64_t seq;
    struct stage_amount left;
    LIST_HEAD(, wait_link) links;
};

bool wait_has(const struct wait *wait, const struct dirty_entry *dirty);
void wait_add(struct wait *wait, struct dirty_entry *dirty, uint64_t bytes);
/* Returns the entry's bytes. */
uint64_t wait_remove(struct wait *wait, struct dirty_entry *dirty);
/* One of its entries, or NULL. */
struct dirty_entry *wait_first(const struct wait *wait);
/* Leaves it empty, without telling its owner. */
void wait_cancel(struct wait *wait);

/* News of an entry, for all who wait for it. */
void waits_moved(struct dirty_entry *dirty);
/* As far as its `seq` says; or with `all`, there is nothing more to wait for. */
void waits_flushed(struct dirty_entry *dirty, bool all);
void waits_failed(struct dirty_entry *dirty, const struct failure *failure);
/* `ino` is the entry itself, or a directory above it. */
void waits_conflict(struct dirty_entry *dirty, uint64_t ino, const char *path, const char *text);
void waits_bequeath(struct dirty_entry *dirty, struct dirty_entry *heir);
void waits_disturbed(struct dirty_entry *dirty, struct dirty_entry *dir);

/* dirty.c: the states of a dirty entry */

/* The entry's, made if need be. Changes nothing in the cache. */
struct dirty_entry *dirty_ensure(struct flusher *flusher, const struct entry *entry);
void dirty_free(struct flusher *flusher, struct dirty_entry *dirty);
void dirty_set_rule(struct flusher *flusher, struct dirty_entry *dirty, enum rule_kind kind);
/* A call, which may be NULL, has changed it. */
void dirty_note_change(struct dirty_entry *dirty, const struct call *call);
/* Queues it for the end of a new delay, or leaves it idle while it is open or held. */
void dirty_restart_delay(struct flusher *flusher, struct dirty_entry *dirty,
                         const struct entry *entry, bool fresh);
void dirty_set_user(struct dirty_entry *dirty, const struct origin_user *user);
void dirty_set_mixed(struct dirty_entry *dirty);
void dirty_set_times_only(struct dirty_entry *dirty);
void dirty_want_times_again(struct dirty_entry *dirty);
bool dirty_overdue(const struct dirty_entry *dirty);
/* As closes_known(). If not, it is idle until they are. A mark of 0 is one for its barriers. */
bool dirty_knows_closes(struct flusher *flusher, struct dirty_entry *dirty, uint64_t mark);
/* It was closed with these changes, whoever opens it next. */
void dirty_note_closed(struct flusher *flusher, struct dirty_entry *dirty);
void dirty_closed(struct flusher *flusher, struct dirty_entry *dirty, const struct entry *entry);

void dirty_idle(struct flusher *flusher, struct dirty_entry *dirty);
void dirty_queue(struct flusher *flusher, struct dirty_entry *dirty);
/* Queues it with no more delay or back-off. */
void dirty_queue_now(struct flusher *flusher, struct dirty_entry *dirty);
/* It takes no step before `time`, whoever wants it. */
void dirty_hold_until(struct dirty_entry *dirty, int64_t time);
void dirty_set_alone(struct dirty_entry *dirty, bool alone);
void dirty_set_spill(struct dirty_entry *dirty, bool spill);
/* Until `other` has moved. */
void dirty_wait_for(struct flusher *flusher, struct dirty_entry *dirty, struct dirty_entry *other);
/* The same, for the running op of `other`. */
void dirty_wait_for_op(struct flusher *flusher, struct dirty_entry *dirty,
                       struct dirty_entry *other);
/* The scheduler has looked at it. What waits behind it goes on, if it is no longer in line. */
void dirty_looked_at(struct dirty_entry *dirty);
/* There is no step for it now, so nobody need wait for it. */
void dirty_settle(struct flusher *flusher, struct dirty_entry *dirty);

/* A barrier of that `seq` wants it; has given up on it; wants it once it is closed. */
void dirty_urge(struct flusher *flusher, struct dirty_entry *dirty, uint64_t seq);
void dirty_set_stays_urgent(struct dirty_entry *dirty, bool stays);
void dirty_urge_at_close(struct dirty_entry *dirty);
/* `heir` is as old and as urgent. */
void dirty_bequeath(const struct dirty_entry *dirty, struct dirty_entry *heir);

/* An op covers it; has stopped, and with `over` lets go of it. */
void dirty_op_began(struct flusher *flusher, struct dirty_entry *dirty, struct flush_op *op);
void dirty_op_stopped(struct dirty_entry *dirty, bool over);
/* All that it had changed before the attempt `seq`, which began at `time`, is at the origin. */
void dirty_flushed(struct flusher *flusher, struct dirty_entry *dirty, uint64_t seq, int64_t time);
/* Counts a step that came to nothing, or one that did not. Returns whether there were too many. */
bool dirty_count_step(struct dirty_entry *dirty, bool futile);
/* Its step, begun at the `seq` of `attempt`, has failed, and will be tried again. */
void dirty_fail(struct flusher *flusher, struct dirty_entry *dirty, uint64_t attempt, int error,
                const char *text, enum failure_source source);
/* The same for a step that could not begin. */
void dirty_refuse(struct flusher *flusher, struct dirty_entry *dirty, int error);
/* Its step is not even tried, since one like it has failed so at `time`. */
void dirty_pass_over(struct flusher *flusher, struct dirty_entry *dirty, int error,
                     const char *text, int64_t time);
/* It is not passed over until it has failed again. */
void dirty_insist(struct dirty_entry *dirty);
void dirty_clear_failure(struct dirty_entry *dirty);
/* Whether an error will come again until a person acts. */
bool failure_lasts(int error);
enum log_level failure_level(const struct flusher *flusher, const struct dirty_entry *dirty,
                             int error);
/* A random pause, from half to all of `first` doubled so many times. */
int64_t backoff_after(int64_t first, unsigned doublings, int64_t most);
/* The bytes that the entry's flush has to send. */
uint64_t bytes_to_send(const struct entry *entry);

/* below.c */

/* Finds all entries with a name, on either side, at or below `path` in `dir`, and perhaps some
 * more. Returns false, with none, if that would take longer than to look at all that are dirty. */
bool entries_below(struct flusher *flusher, uint64_t dir, const char *path, struct map *found);
/* The dirty entries with a name at or below `top`, in a map like the flusher's. */
struct map dirty_within(struct flusher *flusher, const char *top);

/* events.c: `heir` takes over work from `dirty`, with its tasks and waits. */
void flush_bequeath(struct flusher *flusher, struct dirty_entry *dirty, uint64_t heir);

/* schedule.c */

/* Starts what is due. Set `schedule_follows` first, so that the timer is not woken for it. */
void schedule(struct flusher *flusher);
int64_t schedule_on_time(struct timer *timer, int64_t now);

/* conflict.c */

/* Gives the entry a conflict name instead of `place`. */
void conflict_rename(struct flusher *flusher, uint64_t ino, const struct place *place);
/* Lists it for `status`. */
void conflict_show(struct flusher *flusher, uint64_t ino, const char *path, const char *text);
/* The stored conflict's path, for the caller to free; its text follows the NUL. */
char *conflict_load(struct cache *cache, uint64_t ino, const char **text);
/* Whose change it was. */
uid_t conflict_uid(struct cache *cache, uint64_t ino);

/* barrier.c */

/* Add to it, then start it. */
struct barrier *barrier_new(struct flusher *flusher, enum urgency urgency);
/* It reports only that user's conflicts, and names only that user's entries. */
void barrier_keep_to(struct barrier *barrier, uid_t user);
void barrier_start(struct barrier *barrier);
/* Covers the entry; with what its path depends on; a conflict that it has had. */
void barrier_join(struct barrier *barrier, struct dirty_entry *dirty);
void barrier_add(struct barrier *barrier, uint64_t ino);
void barrier_add_conflict(struct barrier *barrier, uint64_t ino, const char *path,
                          const char *text);
/* Starts it as one that a call must let end first. Returns PARKED or 0. */
int barrier_start_first(struct barrier *barrier, struct call *call);
/* Starts it, and goes on as flush_call_resume(). */
int barrier_start_for(struct barrier *barrier, struct call *call, bool lenient);

/* task.c: what each task has changed */

struct task {
    struct flusher *flusher;
    uint64_t number;
    uid_t user; /* who may learn of its barrier, or ALL_USERS */
    struct map changed;
    size_t pruned;
};

/* Records that the call's task has changed the entry. Returns the task's number, or 0. */
uint64_t task_note(struct flusher *flusher, const struct call *call, uint64_t ino);
/* The tasks that changed `ino` have also changed `heir`. */
void tasks_bequeath(struct flusher *flusher, uint64_t ino, uint64_t heir);
/* The changes of a task that still runs, or NULL. */
const struct map *task_changes(const struct flusher *flusher, uint64_t number);
void task_free(struct task *task);

/* user.c */

const struct origin_user *user_stored(struct flusher *flusher, uint64_t ino);
void user_store(struct flusher *flusher, uint64_t ino, const struct origin_user *user);

/* times.c: whether the entry is a directory that lacks only its mtime at the origin. */
bool times_alone(struct cache *cache, const struct entry *entry);

/* The dirty entry of the archive that carries the entry's changes, or NULL. */
static inline struct dirty_entry *dirty_carrier(const struct flusher *flusher, uint64_t ino)
{
    return dirty_find(flusher, packed_archive(flusher->cache, ino));
}
