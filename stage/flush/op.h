/* Ops: the steps at the origin that are under way. */
#pragma once

#include "stage/flush/internal.h"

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

/* While it runs, its thread owns all but the lists and the claim, which do not change. */
struct flush_op {
    struct transfer transfer;
    struct flusher *flusher;
    /* The entry whose intent it is, and others that it covers: they take no step of their own
     * until it ends. */
    uint64_t ino;
    uint64_t *covered;
    size_t covered_count;
    uint64_t seq; /* of its latest attempt */
    struct intent intent;
    struct claim claim; /* has the paths of the intent's places */
    char *temporary;
    bool again; /* an earlier attempt may have happened */
    bool last;  /* no change that the entry had at the start is left for another step */
    struct origin_attrs attrs;
    char *target;
    bool keep_xattrs; /* those of the file that it replaces */
    bool copy_xattrs; /* those of the claim's source */
    bool removed;     /* the entry has no name here */
    bool shared;      /* a log, which is ours to change whoever has appended to it */
    struct open_file *file;
    struct snapshot *snapshot;
    struct pack *pack;
    TAILQ_ENTRY(flush_op) running;

    enum outcome outcome;
    int error;
    struct origin_stat st;
    bool foreign; /* `st` is not of the version that the entry has */
    bool redo;    /* it happened, but perhaps not in full */
};

/* op.c */

struct flush_op *op_new(struct flusher *flusher, uint64_t ino, enum step_kind kind);
void op_cover(struct flush_op *op, uint64_t ino);
/* Records the step's intent, and returns its op. Returns NULL if it fails or turns out empty, or
 * if the op of the entry *blocker is in its way. With `lines`, an open log's unfinished last line
 * stays behind. */
struct flush_op *op_prepare(struct flusher *flusher, struct dirty_entry *dirty,
                            const struct step *step, bool lines, uint64_t *blocker);
/* Makes an op whose outcome was uncertain ready for another attempt. */
int op_prepare_again(struct flush_op *op, const struct dirty_entry *dirty);
/* Makes such an op from the entry's stored intent. */
int op_restore(struct flusher *flusher, struct dirty_entry *dirty);
/* Stores the intent again. Call it without the lock. */
void op_record(struct flush_op *op);
/* Lets go of the body; an uncertain op keeps only its claim. */
void op_unload(struct flush_op *op);
void op_free(struct flush_op *op);
/* Takes the intent off the entry, which gets back the changes `returned`. */
void intent_end(struct cache *cache, struct entry *entry, uint32_t returned);
/* The step did not happen: gives all its changes back to the entry, and puts that. */
void intent_withdraw(struct cache *cache, struct entry *entry, const struct intent *intent);

/* run.c: hands the op to a thread, which starts after the commit. */
void op_launch(struct flush_op *op);

/* perform.c: does the step and sets the outcome. Without the lock. */
void perform(struct origin *origin, struct flush_op *op);

/* complete.c: takes the outcome into the cache, and frees the op unless that is uncertain. */
void flush_complete(struct flush_op *op, const char *detail);

/* apply.c: what a step that has happened means for the entry, which it puts. */

struct applied {
    uint64_t split;    /* the entry that now stands for the old file under its other names, or 0 */
    uint64_t replaced; /* the entry that had the name there, or 0 */
};

struct applied apply_step(const struct flush_op *op, struct entry *entry);

/* pack.c */

/* An op that gathers the entry at `place`, and others like it, into a new archive. */
int pack_prepare(struct flusher *flusher, struct dirty_entry *dirty, const struct place *place,
                 struct flush_op **result);
/* Writes the archive. Without the lock. */
int pack_write(struct pack *pack);
/* Frees the pack. If it was `written`, its archive takes over the members that have not changed. */
void pack_complete(struct pack *pack, bool written);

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
/* The error that a read gave, or 0; -ECANCELED if the body was overwritten. */
int snapshot_error(struct snapshot *snapshot);
