/* What all of the simulation shares: the seed's numbers, the trace, the threads and the hosts.
 *
 * One seed runs in one process, on one real thread, and its end frees everything. Simulated threads
 * switch only inside calls, so nothing here needs a lock.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "stage/ops/ops.h"
#include "stage/stage.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_HOSTS 3
#define PATH_SIZE 128
#define OVER_QUOTA ".over"

/* What the fixed run must have met at least once. */
/* clang-format off */
#define RARE_THINGS(X) \
    X(crash) X(crash_at_commit) X(crash_at_body) X(crash_at_unlink) X(crash_at_origin) \
    X(crash_in_recovery) X(call_in_doubt_happened) X(call_in_doubt_did_not) X(call_parked) \
    X(call_failed) X(retry_on_estale) X(late_release) X(no_space) \
    X(passing_error) X(lasting_error) X(error_after_effect) X(outage) X(cut_batch) \
    X(temporary_left) X(window_closed) X(lost_in_window) \
    X(origin_without_ids) X(origin_without_patch) \
    X(step_mkdir) X(step_put) X(step_append) X(step_patch) X(step_move) X(step_move_aside) \
    X(step_link) X(step_remove) X(step_setattr) X(step_open_up) X(fetch) X(fetch_part) \
    X(spill) X(evicted) X(conflict) X(conflict_reported) X(replaced_anothers) \
    X(rule_flush) X(rule_hold) X(rule_local) X(rule_log) X(rule_marker) X(rule_pack) \
    X(rule_through) X(rule_private) X(rule_pin) X(rule_ttl) \
    X(sync_checked) X(fsync_checked) X(task_checked) X(barrier_failed) X(marker_checked) \
    X(brief_file) X(freshness_checked) X(stale_handle) X(directory_renamed) X(hole) \
    X(marker_across) X(removal_checked) X(removal_postponed) X(hidden_for_removal) \
    X(quota_freed) X(steady_checked) X(new_name_conflict) X(namesake_renamed) \
    X(directory_time_checked) X(read_after_loss) X(read_after_touch) X(read_of_growth) \
    X(fetched_ahead) X(shared_sync) X(put_in_subdir) X(tree_published) X(tree_merged) X(tree_abandoned) \
    X(member_moved) X(member_replaced) X(member_removed) X(member_covered) \
    X(rewrite_in_same_second) X(step_copy) X(step_rewrite) \
    X(edit_created) X(edit_extended) X(edit_overwrote) X(edit_resumed) X(edit_conflict)
/* clang-format on */

#define RARE_ENUM(name) RARE_##name,
enum rare {
    RARE_THINGS(RARE_ENUM) RARE_COUNT
};

/* Shared with the parent process. */
struct tally {
    uint64_t rare[RARE_COUNT];
    uint64_t hash; /* of the latest seed's events and switches */
};

extern struct tally *tally;
#define NOTE(thing) ((void)tally->rare[RARE_##thing]++)

struct sim_options {
    bool verbose;
    bool open_window; /* let a change come between the origin's check and its rename */
    const char *scratch;
};

extern struct sim_options sim_options;

/* What the seed has chosen for the whole run. */
struct setup {
    unsigned hosts, can;
    bool ids, crowds, rivals, scanners, growers;
    bool edits;         /* the origin can extend and change a file in place */
    bool packs;         /* the directories of workers and rivals are under `pack` */
    bool holds;         /* the origin can hold a file for a reader */
    bool boundaries;    /* between its directories, which no rename of a file can cross */
    bool in_place;      /* it does not let a file be replaced by its own new version */
    bool whole_seconds; /* of the times at the origin */
    uint64_t cache_size;
    bool roomy; /* the cache is never under pressure */
    int64_t flush_delay, ttl, latency;
    unsigned error_odds;  /* one request in so many fails; 0: none */
    unsigned crash_odds;  /* the mean number of crash points in a daemon's life; 0: no crashes */
    unsigned switch_odds; /* one switch point in so many is taken */
    bool calm;            /* the faults and crashes have ended */
    struct rules *rules;
};

extern struct setup setup;

/* A node. */
struct host {
    unsigned index;
    char name[16];
    char *state;
    struct stage *stage; /* NULL until it has opened */
    unsigned fuse;       /* crash points until the next crash; 0: none is planned */
    unsigned crashes;
    unsigned troubles;                 /* errors and stalls that the origin has given it */
    int64_t troubled_at;               /* the end of the latest */
    unsigned barriers, barriers_begun; /* in progress, and ever */
    unsigned waiting;    /* barriers in progress, with those of calls under `through` */
    int64_t reported_at; /* when the latest of those failed */
    bool over_quota;     /* the origin refuses its files that end in OVER_QUOTA */
    unsigned releases;   /* closes that the stage has not heard of yet */
    unsigned conflicts_made, conflicts_logged, conflicts_reported;
    bool has_local; /* has had bytes that can never leave */
};

/* report.c */

void random_seed(uint64_t seed);
uint64_t random_below(uint64_t bound);
static inline bool one_in(unsigned odds)
{
    return odds && !random_below(odds);
}
#define PICK(array) ((array)[random_below(COUNT(array))])

void event(const char *format, ...) PRINTF(1, 2);
void event_mix(uint64_t number);
void events_print(void);
/* Adds what the host has not flushed to the events. */
void trace_pending(const struct host *host);
/* Ends the seed. `promise` is one of those in docs/simulation.md. */
_Noreturn void broken(const char *promise, const char *format, ...) PRINTF(2, 3);
#define REQUIRE(condition, promise, ...) ((condition) ? (void)0 : broken(promise, __VA_ARGS__))

/* threads.c */

extern int64_t sim_now;
extern bool threads_stand_still; /* thread_switch() does nothing */

_Noreturn void threads_run(void (*first)(void *));
/* The thread ends with the next crash of `host`, which may be NULL. */
void thread_spawn(struct host *host, const char *name, void (*run)(void *), void *argument);
struct host *thread_host(void);
const char *thread_name(void);
/* Lets another thread run, perhaps. */
void thread_switch(void);
void thread_sleep(int64_t span);
/* Returns false if the deadline came before a thread_wake() of `what`. */
bool thread_wait(const void *what, int64_t deadline);
void thread_wake(const void *what);
/* Ends the host's threads, of which the caller is one. */
_Noreturn void threads_kill(struct host *host);
bool threads_have_timer(const struct host *host);

/* system.c */

int64_t sim_wall(void);
/* A switch point at which the calling thread's host may crash. */
void crash_point(enum rare kind);

/* scenario.c */

_Noreturn void scenario_run(uint64_t seed);
