/* Ops: the steps at the origin that are under way. */
#pragma once

#include "stage/flush/perform.h"

/* op.c */

#define SHORT_OP_BYTES MIB

/* Whether it takes only a few requests, so that other ops may wait for it. */
static inline bool op_is_short(const struct flush_op *op)
{
    return op->intent.bytes.end - op->intent.bytes.start <= SHORT_OP_BYTES && !op->claim.source;
}

static inline bool op_is_batched(const struct flush_op *op)
{
    return op && op->intent.published == PROGRESS_BATCHED;
}

static inline bool op_is_gathered(const struct flusher *flusher, const struct flush_op *op)
{
    return op && op->batch && op->batch == flusher->gathering;
}

/* With `keeps`, a name for what may be the only copy of a file. */
struct place hidden_place(struct flusher *flusher, uint64_t dir, uint64_t number, bool keeps);
/* For the intent of a tree's member: the op that builds its directory, if that has not ended. */
struct flush_op *op_above(const struct flusher *flusher, const struct intent *intent);
struct flush_op *op_new(struct flusher *flusher, uint64_t ino, enum step_kind kind);
/* Records the step's intent, and returns its op. Returns NULL if it fails or turns out empty, or
 * if the op of the entry *blocker is in its way. With `lines`, an open log's unfinished last line
 * stays behind. */
struct flush_op *op_prepare(struct flusher *flusher, struct dirty_entry *dirty,
                            const struct step *step, bool lines, uint64_t *blocker);
/* Makes an op whose outcome was uncertain ready for another attempt. */
int op_prepare_again(struct flush_op *op, const struct dirty_entry *dirty);
/* Returns NULL if the origin no longer has a directory that the intent names. */
struct flush_op *op_for_intent(struct flusher *flusher, const struct entry *entry,
                               const struct intent *intent);
/* Stores the intent again. Call it without the lock. */
void op_record(struct flush_op *op);
/* Keeps what the origin has said of this thread's last error. */
void op_keep_detail(struct flush_op *op);
/* Lets go of the body; an uncertain op keeps only its claim. */
void op_unload(struct flush_op *op);
void op_free(struct flush_op *op);
/* Takes the intent off the entry, which gets back the changes `returned`. */
void intent_end(struct cache *cache, struct entry *entry, uint32_t returned);
/* The step did not happen: gives all its changes back to the entry, and puts that. */
void intent_withdraw(struct cache *cache, struct entry *entry, const struct intent *intent);

/* restore.c: makes an op whose outcome is uncertain from the entry's stored intent. */
int op_restore(struct flusher *flusher, struct dirty_entry *dirty);

/* run.c: hands the op to a thread, which starts after the commit. */
void op_launch(struct flush_op *op);

/* complete.c: takes the outcome into the cache, and frees the op unless that is uncertain. */
void flush_complete(struct flush_op *op);

/* old_name.c: comes before a directory is made. Without the lock. */
int old_name_check(const struct flush_op *op);

/* step_write.c: before a spilled copy is removed, without the lock. */
int op_remove_pieces(struct origin *origin, struct flush_op *op);

/* times.c: deals with the directories whose times the op may have moved. */
void times_after(const struct flush_op *op);

/* snapshot.c: a body as it was when its flush began */

/* With `firm`, bytes are saved before they are overwritten; otherwise that ends the flush. */
int snapshot_take(struct flusher *flusher, const struct entry *entry, uint64_t size, bool firm,
                  struct snapshot **result);
/* As flush_before_overwrite(). */
int snapshot_protect(struct snapshot *snapshot, struct call *call, struct range range);
void snapshot_release(struct snapshot *snapshot);
/* These need no lock. The first two enclose the op's work, and take NULL. */
void snapshot_open(struct snapshot *snapshot, struct transfer *transfer);
void snapshot_close(struct snapshot *snapshot);
/* With `patch`, the source's data is only what the origin's copy lacks, given that it has the
 * first `keep` bytes. */
struct origin_source snapshot_source(struct snapshot *snapshot, bool patch, uint64_t keep);
/* The first gap that ends after `offset`; without one, an empty one at the end. */
struct range snapshot_gap(const struct snapshot *snapshot, uint64_t offset);
/* The version that its gaps are read from; NULL if it has none, or that is no ordinary file. */
const struct version *snapshot_base(const struct snapshot *snapshot);
/* From then on, the tally is the digest_sum() of what the latest source has given, or 0 if that was
 * not read in order. */
void snapshot_keep_tally(struct snapshot *snapshot);
uint64_t snapshot_tally(const struct snapshot *snapshot);
/* The digest of its bytes; 0 if it lacks some. */
uint64_t snapshot_digest(struct snapshot *snapshot);
/* The error that a read gave, or 0; -ECANCELED if the body was overwritten. */
int snapshot_error(struct snapshot *snapshot);
