/* The flusher. An entry that differs from the origin has a pend, which the scheduler moves between
 * its queues. Each step at the origin is a flight, stored as an intent before it starts. Barriers
 * wait for pends. The stage's lock guards all three.
 */
#pragma once

#include "stage/node.h"

/* At once: all flights, and those that no barrier of a task waits for. */
#define MOST_FLIGHTS 64
#define MOST_BACKGROUND_FLIGHTS 32

/* The kernel tells of a close late. This is how long to wait for that, where it matters. */
#define RELEASE_GRACE (250 * MILLISECOND)

enum pend_state {
    PEND_IDLE,    /* held, local or open: only a change or a barrier wakes it */
    PEND_QUEUED,  /* for its time, or for a free thread */
    PEND_WAITING, /* for another pend */
    PEND_FLYING,
    PEND_RETRY
};

/* The earliest times in the queue are kept for barriers. */
enum urgency {
    URGENT_TASK = 1,
    URGENT_SYNC = 2
};

struct failure {
    int error;
    unsigned attempts;
    int64_t first, last;
    uint64_t tick;  /* at which the attempt began */
    bool inherited; /* from what it waits for */
    char *text;
};

struct pend {
    uint64_t ino;
    uint64_t tick; /* of the oldest change that is not flushed */
    int64_t since, due;
    int64_t not_before; /* holds even against a barrier */
    struct heap_item item;
    enum pend_state state : 8;
    enum rule_kind kind : 8;
    bool spill;

    bool released;                      /* a barrier has left it unflushed, so it stays urgent */
    bool hurried;                       /* it becomes urgent when its last writer closes it */
    uint8_t bounces;                    /* steps in a row that came to nothing */
    uint64_t cause;                     /* the latest request that changed it, for the trace */
    uint64_t urged;                     /* the tick of the latest barrier that wants it */
    unsigned barriers[URGENT_SYNC + 1]; /* how many want it: in all, and by urgency */
    struct flight *flight;
    struct failure *failure;
    LIST_HEAD(, pend) waiters;
    LIST_ENTRY(pend) waiting;
    struct order *order; /* see marker.c */
};

/* pending.c */

static inline struct pend *pend_find(struct stage *stage, uint64_t ino)
{
    return map_get(&stage->pends, ino).pointer;
}

/* A call has changed the entry: puts it, and starts its delay. `call` and `rule` may be NULL. */
void pending_changed(struct stage *stage, struct call *call, struct entry *entry,
                     const struct rule *rule);
/* The entry's last writer has closed it. */
void pending_closed(struct stage *stage, const struct entry *entry);
/* Brings the entry's pend up to date after any other event. May free the entry. */
void pending_review(struct stage *stage, uint64_t ino);
/* A directory has moved, so the rules of what is in it may have changed. */
void pending_reconsider(struct stage *stage);
/* `heir` takes over work from `pend`, with its tasks and barriers. */
void pending_bequeath(struct stage *stage, struct pend *pend, uint64_t heir);
/* The entry's pend, made if need be. Changes nothing in the cache. */
struct pend *pend_ensure(struct stage *stage, const struct entry *entry);
/* Takes it off its queue, and makes it idle. */
void pend_unqueue(struct stage *stage, struct pend *pend);
void pend_wait(struct stage *stage, struct pend *pend, struct pend *other);
void pend_queue(struct stage *stage, struct pend *pend);
void pend_wake_waiters(struct stage *stage, struct pend *pend);
/* Its step, begun at the tick `attempt`, has failed, and will be tried again. */
void pend_fail(struct stage *stage, struct pend *pend, uint64_t attempt, int error,
               const char *text, bool inherited);
/* The same for a step that could not begin. */
void pend_refuse(struct stage *stage, struct pend *pend, int error);
/* Whether an error will come again until a person acts. */
bool failure_lasts(int error);
void pend_recover(struct pend *pend);
unsigned pending_activity(void *context, uint64_t ino);
/* What is pending under `local`, or under all other rules. */
struct stage_amount pending_amount(struct stage *stage, bool local);
/* The bytes that the entry's flush has to send. */
uint64_t pending_bytes(const struct entry *entry);
/* Whether it is pending only under `local`. */
bool pending_local(struct stage *stage, const struct entry *entry);

static inline bool pend_urgent(const struct pend *pend)
{
    return pend->barriers[0] || pend->released;
}

/* schedule.c */

/* Starts what is due, and returns when to look again. */
int64_t pending_schedule(struct stage *stage, int64_t now);

/* This is the stored format of BLOB_INTENT: see CACHE_FORMAT. */
struct intent {
    uint32_t kind;  /* enum step_kind */
    uint32_t taken; /* the entry's flags that this step answers; they return if it fails */
    uint32_t type;
    uint32_t published; /* the call that changes the name may have been made */
    uint64_t temporary; /* the number in its hidden name */
    uint64_t replaced;  /* the entry that has `to` there, or 0 */
    struct version seen, replaces;
    struct version expected; /* once published: what a put makes, or what an append found */
    uint64_t sent;           /* the entry's, before */
    struct range bytes;
    struct place from, to;
};

enum outcome {
    OUTCOME_DONE,
    OUTCOME_MERGED,    /* the directory was there already */
    OUTCOME_UNDONE,    /* it did not happen: plan again */
    OUTCOME_CONFLICT,  /* `to` holds what this node has not seen */
    OUTCOME_CHANGED,   /* `from` does */
    OUTCOME_VANISHED,  /* `from` is gone */
    OUTCOME_NO_PARENT, /* the directory of `to` is */
    OUTCOME_SPARED,    /* the directory holds others' files */
    OUTCOME_FAILED,    /* it did not happen */
    OUTCOME_UNCERTAIN  /* it failed, and may have happened: find out first */
};

/* While it runs, its thread owns all but the list and the paths, which do not change. */
struct flight {
    struct transfer transfer;
    uint64_t ino;
    uint64_t tick; /* of its latest launch */
    struct intent intent;
    char *from, *to, *temporary;
    char *source; /* a copy that it reads from: other flights may read that, but not change it */
    bool below;   /* also claims all that is below its paths */
    bool running;
    bool again; /* an earlier attempt may have happened */
    bool last;  /* no change that the entry had at the start is left for another step */
    struct origin_attrs attrs;
    char *target;
    bool keep_xattrs; /* those of the file that it replaces */
    bool copy_xattrs; /* those of `source` */
    bool shared;      /* a log, which is ours to change whoever has appended to it */
    struct node *node;
    struct snapshot *snapshot;
    TAILQ_ENTRY(flight) all;

    enum outcome outcome;
    int error;
    struct origin_stat st;
    bool foreign; /* `st` is not of the version that the entry has */
    bool redo;    /* it happened, but perhaps not in full */
};

/* flight.c */

/* Starts the step, unless it fails or turns out empty; or returns the entry whose flight is in its
 * way. With `lines`, an open log's unfinished last line stays behind. */
uint64_t flight_start(struct stage *stage, struct pend *pend, const struct step *step, bool lines);
/* Starts a flight again whose outcome was uncertain. */
void flight_retry(struct stage *stage, struct pend *pend);
/* Makes such a flight from the entry's stored intent. */
int flight_restore(struct stage *stage, struct pend *pend);
/* Stores the intent again. Call it without the lock. */
void flight_record(struct flight *flight);
/* Lets go of the body; an uncertain flight keeps only its claim on its paths. */
void flight_unload(struct stage *stage, struct flight *flight);
void flight_free(struct stage *stage, struct flight *flight);
/* A flight that may change `path`, or NULL. */
struct flight *flight_touching(struct stage *stage, const char *path);

/* perform.c: does the step and sets the outcome. Without the lock. */
void perform(struct origin *origin, struct flight *flight);

/* landing.c: takes the outcome into the cache. */
void flight_land(struct stage *stage, struct flight *flight, const char *detail);
/* The step did not happen: gives its changes back to the entry, and puts that. */
void intent_withdraw(struct stage *stage, struct entry *entry, const struct intent *intent);

/* conflict.c */

/* Gives the entry a conflict name instead of `place`. */
void conflict_rename(struct stage *stage, uint64_t ino, const struct place *place);
/* Keeps a conflict until a barrier has reported it. */
void conflict_report(struct stage *stage, uint64_t ino, const char *path, const char *text);
/* Lists it for `status`. */
void conflict_show(struct stage *stage, const char *path, const char *text);
/* The stored conflict's path, for the caller to free; its text follows the NUL. */
char *conflict_load(struct stage *stage, uint64_t ino, const char **text);

/* barrier.c */

struct barrier *barrier_new(struct stage *stage, enum urgency urgency);
/* Covers the entry, and the directories above it. */
void barrier_add(struct barrier *barrier, uint64_t ino);
/* Covers up to three entries (0: none), then goes on as call_flushed(). */
int call_flush(struct stage *stage, struct call *call, uint64_t a, uint64_t b, uint64_t c);
/* The same for a call that succeeds whatever the origin says: a failure is for later barriers. */
int call_hasten(struct stage *stage, struct call *call, uint64_t ino);
/* Returns PARKED until the call's barrier has ended, and then 0 or its first error. */
int call_flushed(struct stage *stage, struct call *call);
/* Ends the barriers' wait for the pend as far as its tick allows; with `all`, wholly. */
void barriers_pass(struct stage *stage, struct pend *pend, bool all);
/* Fails it in those that should wait no longer. */
void barriers_fail(struct stage *stage, struct pend *pend, const struct failure *failure);
void barriers_conflict(struct stage *stage, uint64_t ino, const char *path, const char *text);
void barriers_share(struct stage *stage, uint64_t ino, uint64_t heir);
void barrier_free(struct barrier *barrier);

/* marker.c: what must reach the origin before a marker */

/* Records the pend's place in the order of changes. `task` may be 0. */
void marker_note(struct stage *stage, struct pend *pend, uint64_t task);
void marker_forget(struct stage *stage, struct pend *pend);
/* Whether the marker may go. If not, *blocker is the pend that it waits for, or NULL. */
bool marker_ready(struct stage *stage, struct pend *pend, struct pend **blocker);
/* What a dead daemon left counts as the work of one task. */
#define RECOVERED_TASK UINT64_MAX
/* A task has ended, with these changes. */
void markers_release(struct stage *stage, uint64_t task, const struct map *changed);
/* The entry is in conflict. */
void markers_withhold(struct stage *stage, uint64_t ino, const char *path);
/* An archive takes the place of a file in that order. */
void marker_inherit(struct stage *stage, const struct pend *pend, struct pend *heir);
/* The changes of a task that still runs, or NULL. */
const struct map *task_changes(struct stage *stage, uint64_t number);

/* pack.c */

/* Where a packed file's bytes are. This is the stored format of BLOB_PACK. */
struct packed {
    uint64_t archive, offset;
};

/* The pend of the archive that holds the entry, or NULL. */
struct pend *pack_pend(struct stage *stage, uint64_t ino);
/* Gathers the entry at `place`, and others like it, into a new archive. */
int pack_gather(struct stage *stage, struct pend *pend, const struct place *place);
