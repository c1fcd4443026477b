/* Trees. A new directory with many small files is built under a hidden name, with each file made
 * in place, and appears by one rename. Its op is the tree's root. Each entry that goes into it is a
 * member, whose op and intent end only with the root's: so all that waits for a member also waits
 * for the rename. The flusher owns the trees, and the lock guards them; a closed one belongs to
 * the thread of its root.
 */
#pragma once

#include "stage/flush/op.h"

enum tree_state {
    TREE_STARTING,
    TREE_OPEN, /* it takes members */
    TREE_CLOSED
};

enum arrival {
    ARRIVAL_NONE,
    ARRIVAL_WHOLE, /* it has its name, with all that is in it */
    ARRIVAL_MERGED /* a directory has its name, and its members must each be moved there */
};

struct member {
    struct flush_op *op;
    struct tree *tree;
    struct member *parent;   /* NULL for the root */
    struct origin_sync sync; /* of the names in it */
    enum arrival arrival;
    bool synced; /* by the probe */
    STAILQ_ENTRY(member) all;
};

struct tree {
    enum tree_state state;
    struct member root;
    STAILQ_HEAD(, member) members; /* those that are built, each after its directory */
    unsigned running;
    bool spoiled; /* it may hold part of a file */

    bool known_free;   /* the origin has just said so of its name */
    int64_t horizon;   /* it takes the entries whose time in the queue is no later */
    struct map wanted; /* the entries that it may take */
    uint64_t *awaited; /* those that may yet come */
    size_t awaited_count;
    struct map names; /* that its members have */
    LIST_ENTRY(tree) all;
};

/* tree.c */

/* Before the launch of a directory's op, which `asker` needs: makes it a root if that pays. */
void tree_consider(struct flush_op *op, const struct dirty_entry *asker);
/* The entry was told to wait for `ino`. If that is a root, changes the step to the next one that
 * brings the entry into its tree, where there is one. */
void tree_plan(struct flusher *flusher, const struct dirty_entry *dirty, struct step *step);
/* For a member's op, before its launch; and for one that a dead daemon has left, or its root. */
void tree_join(struct flush_op *op);
void tree_restore(struct flush_op *op);
/* The entry waits for that op, so the op's tree takes nothing that is less urgent. */
void tree_hurry(const struct flush_op *op, const struct dirty_entry *dirty);
/* After the work of a root or a member. Completes what has ended. */
void tree_op_ended(struct flush_op *op);
/* Closes a tree that nothing more will join, and returns its root to be launched again; or NULL. */
struct flush_op *tree_close_next(struct flusher *flusher);

static inline bool op_is_member(const struct flush_op *op)
{
    return op->member && op->member->parent;
}

/* step_tree.c: the work of a root or a member. Without the lock. */
enum outcome step_tree(struct origin *origin, struct flush_op *op);
