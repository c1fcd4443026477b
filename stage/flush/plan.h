/* The planner: the next step that brings the origin closer to an entry's state here. It only reads
 * the cache, so it can be tested alone. Its caller holds the lock.
 */
#pragma once

#include "stage/inode/inode.h"

/* Steps up to STEP_OPEN_UP are stored in intents: keep their numbers. */
enum step_kind {
    STEP_NONE, /* nothing may or need be done now */
    STEP_MKDIR,
    STEP_PUT,
    STEP_APPEND,
    STEP_PATCH, /* bring a spilled copy up to date */
    STEP_MOVE,
    STEP_LINK,
    STEP_REMOVE,
    STEP_SETATTR,
    STEP_OPEN_UP, /* give a read-only directory's owner access, for a step inside it */
    STEP_FETCH,   /* the origin's copy is about to go, and is still needed here */
    STEP_WAIT     /* until `ino` has moved on */
};

/* A step may be for another entry than the one asked about: its parent, or one in its way. */
struct step {
    enum step_kind kind;
    uint64_t ino;
    struct place from, to; /* an empty name in `to` asks for a new hidden one */
    bool in_tree;          /* `to` is in a directory of a tree that is being built (tree.h) */
    bool batched;          /* it goes into a batch (pack.h) */
};

/* What the planner cannot read from the cache. */
enum activity {
    ACTIVE_OPEN = 1 << 0,
    ACTIVE_WRITER = 1 << 1,
    ACTIVE_URGENT = 1 << 2, /* a barrier wants it, held or open though it be */
    ACTIVE_PENDING = 1 << 3,
    ACTIVE_GATHERED = 1 << 5, /* its step is in the batch that is being gathered */
    ACTIVE_FOREIGN = 1 << 4   /* a new copy at the origin would lose its ids, or not be let in */
};

struct planner {
    const struct core *core;
    unsigned (*activity)(void *context, uint64_t ino);
    void *context;
};

struct step plan(const struct planner *planner, uint64_t ino);
/* A step that lets the entry's body be evicted, though it may not be flushed yet. One without a
 * name spills near `last_dir`, if that is not 0. */
struct step plan_spill(const struct planner *planner, uint64_t ino, uint64_t last_dir);

/* Whether the entry belongs in the pending set. */
bool plan_needed(struct cache *cache, const struct entry *entry);
/* Whether no name of the entry is left to make or remove at the origin. */
bool plan_names_agree(const struct planner *planner, const struct entry *entry);
/* in_place.c: whether its changes may go into the file that the origin has at `place` now. */
bool spills_in_place(const struct core *core, const struct entry *entry, const struct place *place);
