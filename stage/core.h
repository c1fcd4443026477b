/* What the stage's files share. One lock guards all of it, the cache included, and every function
 * here needs that lock unless it says otherwise. Nobody holds it across a call to the origin.
 * Releasing it commits the cache, and only then starts the work that was queued under it.
 */
#pragma once

#include <stdatomic.h>

#include "cache/cache.h"
#include "origin/origin.h"
#include "stage/heap.h"
#include "stage/ops.h"
#include "stage/plan.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/map.h"
#include "util/text.h"
#include "util/trace.h"
#include "util/units.h"

#define STALL SECOND           /* a revalidation that takes longer is answered from the cache */
#define PATIENCE (10 * SECOND) /* how long barriers and writers bear errors that may pass */
#define MOST_LISTED 100        /* failures and the like, in one report */

/* Times by clock_now(): that of what was never checked, and the demand that even that meets. */
#define LONG_AGO (INT64_MIN / 2 - 1)
#define ANY_TIME INT64_MIN

enum lane {
    LANE_QUERY,
    LANE_FETCH,
    LANE_FLUSH,
    LANE_RESUME,
    LANE_NOTICE,
    LANE_COUNT
};

/* Work at the origin, as `status` shows it. */
struct transfer {
    struct job job;
    struct stage *stage;
    const char *operation, *path;
    uint64_t cause;
    int64_t began;
    _Atomic int64_t progressed;
    TAILQ_ENTRY(transfer) all;
};

struct stage {
    pthread_mutex_t lock;
    struct stage_config config;
    struct cache *cache;
    struct origin *origin;
    struct planner planner;
    struct kernel kernel;
    uid_t owner;
    unsigned warned; /* of what the origin cannot hold */
    char host[HOST_NAME_MAX + 1];

    struct pool *pools[LANE_COUNT];
    TAILQ_HEAD(, job) outgoing[LANE_COUNT];
    bool has_outgoing;
    TAILQ_HEAD(, transfer) transfers;
    unsigned notices;
    pthread_cond_t progress; /* a barrier has ended, or the notices are out */

    pthread_cond_t alarm;
    int64_t alarm_at;
    struct call_list timed;

    struct map references; /* ino -> how many the kernel has */
    struct map leases;     /* ino -> until when the kernel trusts its attributes */
    size_t leases_pruned;
    struct map asked; /* place_hash() -> when the origin last answered about that name */
    struct map made;  /* dir -> new names in it, since `made_since` or its last listing ahead */
    int64_t made_since;
    struct map nodes;
    LIST_HEAD(, node) watched; /* those that the kernel writes to itself */
    TAILQ_HEAD(, query) queries;
    struct call_list displaced; /* readers of what a flush is moving */
    unsigned fetches;

    struct map pends;
    struct heap queue, retries;
    bool stirred; /* the scheduler has something to look at */
    uint64_t tick;
    bool saturated; /* it waits for a flight to end */
    int64_t jitter, jitter_until;
    TAILQ_HEAD(, flight) flights;
    unsigned flying;
    bool markers; /* some rule says so */
    struct map groups;
    LIST_HEAD(, barrier) barriers;
    json_t *conflicts; /* the latest ones */
    uint64_t conflict_count;

    LIST_HEAD(, task) tasks;
    _Atomic unsigned task_count;
    uint64_t task_numbers;
    int64_t newest_task;
    struct map lineage; /* pid -> task, for a short while */
    int64_t lineage_since;

    uint64_t unmeasured;  /* bytes that open bodies may have grown by */
    uint64_t incoming;    /* and those of fetches in progress */
    uint64_t limit;       /* the cache's size, or less on a node that is short of space */
    uint64_t since_probe; /* bytes taken since `limit` was worked out */
    struct statvfs origin_space;
    int64_t origin_space_at;
    bool pressure;            /* flush without delay */
    struct call_list cramped; /* writers that wait for room */
    uint64_t sweep_at, sweep_above, sweep_asked;
    unsigned sweep_rounds;
};

/* stage.c */

struct stage *stage_lock(struct stage *stage);
void stage_unlock(struct stage *stage);

/* Trades the lock for a share in a node's. */
void stage_unlock_for(struct stage *stage, pthread_rwlock_t *io);

static inline void stage_unlock_scope(struct stage **stage)
{
    stage_unlock(*stage);
}

/* Holds the lock until the end of the scope. */
#define LOCKED(stage)                                                                              \
    __attribute__((cleanup(stage_unlock_scope), unused)) struct stage *locked_ = stage_lock(stage)

/* Runs the job on that lane's threads, after the commit. */
void stage_send(struct stage *stage, enum lane lane, struct job *job);
/* Wakes the stage's clock at `time`, if not earlier. */
void stage_alarm(struct stage *stage, int64_t time);
/* `operation` and `path` must outlive the transfer. */
void transfer_begin(struct stage *stage, struct transfer *transfer, const char *operation,
                    const char *path, uint64_t cause);
/* Makes this thread work for the transfer. Needs no lock. */
void transfer_enter(const struct transfer *transfer);
void transfer_end(struct transfer *transfer);

static inline bool stage_can(const struct stage *stage, unsigned can)
{
    return stage->planner.can & can;
}

/* call.c */

/* Returns PARKED. The call is also resumed at `deadline`, which may be FOREVER. */
int call_park(struct stage *stage, struct call *call, struct call_list *list, int64_t deadline);
/* Resumes them all. An error stays in each call, and answers all its later needs of the origin. */
void calls_wake(struct stage *stage, struct call_list *list, int error);
void calls_move(struct call_list *from, struct call_list *to);
/* Resumes those whose deadline has come, and returns the next deadline. */
int64_t calls_expire(struct stage *stage, int64_t now);
/* Repeats `attempt` until it no longer parks. Call it without the lock. */
int call_blocking(struct stage *stage, int (*attempt)(struct stage *, struct call *, uint64_t),
                  uint64_t ino);

/* kernel.c: what the kernel has cached */

/* Describes the entry, with a lease until `until`. */
void kernel_describe(struct stage *stage, const struct entry *entry, int64_t until,
                     struct found *found);
void kernel_refer(struct stage *stage, uint64_t ino);
void kernel_drop_name(struct stage *stage, const struct place *place);
void kernel_drop_attributes(struct stage *stage, uint64_t ino);
/* Ends the leases on all that the origin may have changed. Call it without the lock. */
void kernel_revoke(struct stage *stage);
void entry_stat(struct stage *stage, const struct entry *entry, struct stat *st);

/* entries.c */

/* With the size and mtime of an open body. */
bool entry_load(struct stage *stage, uint64_t ino, struct entry *entry);
/* Gives a name here to the entry, or takes one from it; the caller puts the entry. */
void entry_name(struct stage *stage, struct entry *entry, const struct place *place);
void entry_unname(struct stage *stage, struct entry *entry, const struct place *place);
bool entry_is_there(struct stage *stage, uint64_t ino);
bool entry_has_children(struct stage *stage, uint64_t dir, enum side side);
/* A new entry of the caller's, without a name. */
struct entry entry_new(struct stage *stage, uint32_t mode, uid_t uid, gid_t gid);
/* Frees as much of the entry as nothing needs any more. */
void entry_reap(struct stage *stage, uint64_t ino);
/* The entry at a path here, as far as the cache knows; or 0. */
uint64_t entry_at(struct stage *stage, const char *path);
/* Whether the caller may change something under this rule. */
int change_allowed(struct stage *stage, const struct call *call, enum rule_kind kind);
/* Loads an entry that is about to be changed, and checks that it may be. */
int entry_for_change(struct stage *stage, struct call *call, uint64_t ino, struct entry *entry,
                     struct rule *rule);

/* lookup.c: how fresh the cache must be. These return 0, PARKED or the origin's error. */

int64_t rule_ttl(const struct stage *stage, const struct rule *rule);
/* The time since which the origin must have been asked, for the call's task alone. */
int64_t fresh_for_task(struct stage *stage, struct call *call, const struct rule *rule);
/* The same with the TTL. */
int64_t fresh_since(struct stage *stage, struct call *call, const struct rule *rule);
/* Since when the origin is known to lack a name that the cache lacks. */
int64_t known_absent(struct stage *stage, const struct entry *dir, const struct place *place);
/* The entry that has a name, as of `since`; -ENOENT if there is none. */
int fresh_name(struct stage *stage, struct call *call, const struct place *place,
               const struct rule *rule, int64_t since, struct entry *entry);
int fresh_entry(struct stage *stage, struct call *call, const struct entry *entry,
                const struct rule *rule, int64_t since);
int fresh_listing(struct stage *stage, struct call *call, uint64_t ino);
/* The call has made a name in the directory, under that rule. Never parks. */
void fresh_ahead(struct stage *stage, struct call *call, uint64_t ino, const struct rule *rule);
/* Whether an entry is one that the origin decides. */
bool entry_follows_origin(struct stage *stage, const struct entry *entry);
/* Describes an entry for the kernel, with the lease that its rule allows. */
void entry_describe(struct stage *stage, const struct entry *entry, const struct rule *rule,
                    struct found *found);

/* query.c: questions to the origin about names */

enum query_kind {
    QUERY_STAT,
    QUERY_LIST,
    QUERY_XATTRS,
    QUERY_STATFS
};

/* Parks the call on an answer that is no older than `since`. A stat is of `place`, or of the root
 * if its dir is 0; the others are of the entry `place->dir`. With `cached` it returns 0 instead if
 * the origin stalls or fails. */
int query_ask(struct stage *stage, struct call *call, enum query_kind kind,
              const struct place *place, int64_t since, bool cached);
/* Lists a directory with nobody waiting, unless that is under way. */
void query_list_ahead(struct stage *stage, const struct call *call, uint64_t dir);
/* A flush is about to change `path`, and with `below` all that is in it. */
void queries_disturb(struct stage *stage, const char *path, bool below);
/* A flush has ended: ask again what it disturbed. */
void queries_resume(struct stage *stage);

/* learn.c: what the origin's answers mean for the cache */

uint64_t place_hash(const struct place *place);
/* The origin had `st` under that name at `time`; NULL: nothing. */
void learn_stat(struct stage *stage, const struct place *place, const struct origin_stat *st,
                const char *target, int64_t time);
/* The origin has something of that type (0: any) under that name. */
void learn_name(struct stage *stage, const struct place *place, uint32_t type);
void learn_attributes(struct entry *entry, const struct origin_stat *st);
/* Brings a diverged log back in line with the origin, once nothing uses or changes it. */
void learn_log(struct stage *stage, struct entry *entry);
/* The origin no longer has what the cache has seen under that name. */
void learn_gone(struct stage *stage, const struct place *place);
/* The same for all names of an entry. */
void learn_all_gone(struct stage *stage, uint64_t ino);
/* The origin may have something under that name that the cache does not know. */
void learn_unknown(struct stage *stage, const struct place *place);

/* space.c */

/* Takes room for bytes that a writer adds. Returns 0, PARKED or -ENOSPC. */
int space_claim(struct stage *stage, struct call *call, uint64_t bytes);
/* Makes what room it can for bytes that are fetched. */
void space_prepare(struct stage *stage, uint64_t bytes);
/* Works out the limit afresh, after the bodies' filesystem has refused a write. */
void space_probe(struct stage *stage);
/* Room may have been freed, or a flush has failed. */
void space_review(struct stage *stage);
uint64_t space_used(struct stage *stage);
/* Evicts some clean entries if there are too many. Returns whether to call again soon. */
bool space_sweep(struct stage *stage);
void space_note_entry(struct stage *stage);

/* task.c */

/* Finds the call's task, if it has not yet. May read /proc. */
void task_identify(struct stage *stage, struct call *call);
/* Records that the call's task, if any, has changed the entry. Returns the task's number or 0. */
uint64_t task_note(struct stage *stage, struct call *call, uint64_t ino);
/* The tasks that changed `ino` have also changed `heir`. */
void tasks_share(struct stage *stage, uint64_t ino, uint64_t heir);

/* recover.c */

/* Rebuilds what a daemon keeps in memory from the state that the last one left. */
int recover(struct stage *stage, struct why *why);
