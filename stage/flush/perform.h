/* One step at the origin: what is stored of it, how it ends, and what that means for its entry. */
#pragma once

#include "stage/flush/internal.h"

/* How far a step may have got. Stored. */
enum progress {
    PROGRESS_NONE,
    PROGRESS_PUBLISHED,  /* the call that changes the name may have been made */
    PROGRESS_IN_PLACE,   /* a put is changing the origin's own copy */
    PROGRESS_COPYING,    /* a move or link is copying to its hidden name */
    PROGRESS_COPIED,     /* `expected` is that copy, with the time when it began as its stamp */
    PROGRESS_TREE,       /* a directory is being built under its hidden name */
    PROGRESS_TREE_NAMED, /* and that, or what is in it, may have been moved to its own */
    /* It is being built in such a directory. Once it is, `expected` is its version, and the stamp
     * in `replaces` the digest of its bytes if that version cannot be trusted alone. */
    PROGRESS_MEMBER,
    PROGRESS_BATCHED /* it is in a batch; with an `expected` version, one that may have appeared */
};

/* This is the stored format of BLOB_INTENT: see CACHE_FORMAT. */
struct intent {
    uint32_t kind;  /* enum step_kind */
    uint32_t taken; /* the entry's flags that this step answers; they return if it fails */
    uint32_t type;
    uint32_t published; /* enum progress */
    uint64_t temporary; /* the number in its hidden name */
    uint64_t replaced;  /* the entry that has `to` there, or 0 */
    struct version seen, replaces;
    struct version expected; /* once published: what a put makes, or what an append found */
    uint64_t sent;           /* the entry's, before */
    struct range bytes;
    struct place from, to; /* a put's `from` may name the subdirectory that has its temporary */
};

static inline bool intent_in_subdir(const struct intent *intent)
{
    return !intent->from.dir && intent->from.name[0];
}

static inline bool intent_of_tree(const struct intent *intent)
{
    return intent->published >= PROGRESS_TREE && intent->published <= PROGRESS_MEMBER;
}

/* A put whose version cannot be trusted alone has no link count in `expected`, and the digest of
 * its bytes as the stamp. Returns that, or 0. */
static inline uint64_t intent_digest(const struct intent *intent)
{
    return intent->kind == STEP_PUT && intent->published == PROGRESS_PUBLISHED &&
                   intent->expected.mode && !intent->expected.nlink
               ? intent->expected.stamp
               : 0;
}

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

/* What is in a directory that was moved as a copy. */
struct copied {
    struct copied *next, *children;
    struct version version;
    char name[];
};

void copied_free(struct copied *list);

/* While it runs, its thread owns all but the lists and the claim, which do not change. */
struct flush_op {
    struct transfer transfer;
    struct flusher *flusher;
    uint64_t ino; /* the entry whose intent it is */
    uint64_t seq; /* of its latest attempt */
    struct intent intent;
    struct claim claim; /* has the paths of the intent's places */
    char *temporary;
    bool again; /* an earlier attempt may have happened */
    bool last;  /* no change that the entry had at the start is left for another step */
    struct origin_attrs attrs;
    char *target;
    bool keep_xattrs;    /* those of the file that it replaces */
    bool copy_xattrs;    /* those of the claim's source */
    bool removed;        /* the entry has no name here */
    bool shared;         /* a log, which is ours to change whoever has appended to it */
    const char *earlier; /* the path of the entry's older copy, as origin_put has it */
    bool alone;          /* a new log that no other node writes */
    bool opens_any;      /* an empty `through` file, for which one made meanwhile will do */
    bool exclusive;      /* the name must have been free, even of equal bytes */
    /* If not 0: the digest (util/digest.h) of what it replaces, removes or changes, whose version
     * came too early to be trusted alone. */
    uint64_t digest;
    const struct origin_user *user;
    struct open_file *file;
    struct snapshot *snapshot;
    struct in_place *in_place;
    struct batch *batch;           /* while it is in one */
    bool completes;                /* its step in that is the last that its entry needs */
    struct burst *burst;           /* while it runs in one */
    struct subdir *subdir;         /* of that, for its temporary */
    struct member *member;         /* of a tree, which includes the root */
    TAILQ_ENTRY(flush_op) running; /* or kept by a burst */
    LIST_ENTRY(flush_op) all;

    enum outcome outcome;
    int error;
    struct origin_stat st;
    bool foreign;            /* `st` is not of the version that the entry has */
    bool redo;               /* it happened, but perhaps not in full */
    struct copied *copied;   /* apply_step() takes it */
    struct origin_sync sync; /* that it still needs, if `origin` is set */
    char *detail;            /* of its error */
    uint64_t digest_written; /* of the bytes that it has written, if their version is unsettled */
};

/* perform.c: does the step and sets the outcome. Without the lock. */
void perform(struct origin *origin, struct flush_op *op);

/* apply.c: what a step that has happened means for the entry, which it puts. */

struct applied {
    uint64_t split;    /* the entry that now stands for the old file under its other names, or 0 */
    uint64_t replaced; /* the entry that had the name there, or 0 */
};

struct applied apply_step(struct flush_op *op, struct entry *entry);
