/* Under `pack`, steps go to the origin many at once, as one batch that is made whole or not at all.
 * Each is still an op with an intent of its own. A batch is gathered within one hold of the lock.
 * Meanwhile the planner and the order take its steps as made, since all that follows them goes into
 * the same batch. While it runs, the next steps for its tree wait, and so share the next one.
 */
#pragma once

#include "stage/flush/op.h"

struct batched {
    struct flush_op *op;
    size_t number; /* in the order of gathering */
    bool ordered;  /* as origin_change has it */
    bool alone;    /* out: its step is one for an op by itself */
    int64_t parent_times[2];
    struct origin_source bytes;
};

struct batch {
    struct flusher *flusher;
    uint64_t top; /* the directory that gets its archive */
    const struct origin_user *user;
    struct batched *steps; /* the first one's op has the transfer */
    size_t count;
    bool again; /* an earlier attempt may have happened, so this one only finds out */
    LIST_ENTRY(batch) all;

    /* While it is gathered */
    uint64_t bytes;
    bool moves_directories; /* and does nothing else */
    bool refused;           /* all its steps have been */
    struct map busy;        /* the entries and places that its steps concern */
    struct candidate *candidates;
    size_t candidate_count, next;
    size_t count_at_turn; /* when that one was last planned */
    size_t most_steps;
};

/* pack.c */

/* Whether the step is one for a batch. */
bool pack_takes(struct flusher *flusher, const struct step *step);
/* What such a step has to wait for, or NULL. */
struct dirty_entry *pack_in_the_way(struct flusher *flusher, const struct step *step);
/* Adds its op to the batch that is being gathered, or begins one. */
void pack_join(struct flush_op *op, const struct step *step);
/* Another entry with a step for that batch, due or not; or NULL. */
struct dirty_entry *pack_next(struct flusher *flusher, struct step *step);
/* Both return the op to launch for a batch: the one that has been gathered; and one of the entry's
 * uncertain op and all others like it. */
struct flush_op *pack_close(struct flusher *flusher);
struct flush_op *pack_again(struct flusher *flusher, struct dirty_entry *first);

/* pack_run.c */

/* Sets the outcome of each op. Without the lock. */
void pack_work(struct batch *batch);
/* Completes them, and frees the batch. */
void pack_complete(struct batch *batch);
