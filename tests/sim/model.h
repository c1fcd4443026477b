/* The model of a top-level directory that one process has to itself, so that it is exact. */
#pragma once

#include "tests/sim/kernel.h"
#include "tests/sim/shown.h"

#define MOST_NAMES 48
#define MOST_INODES 96
#define MOST_VERSIONS 256

struct inode {
    uint32_t mode;
    unsigned version;              /* of the content, from 1 */
    const struct content *content; /* or a symlink's target */
    int64_t mtime;                 /* 0 unless it was set, or stat has shown a directory's */
    char xattr;
};

struct name {
    char path[PATH_SIZE];
    unsigned inode;
};

/* What a program would see. Inodes count from 1. */
struct tree {
    struct name names[MOST_NAMES];
    unsigned count;
    struct inode inodes[MOST_INODES];
};

/* What else is known about an inode. */
struct past {
    const struct content *versions[MOST_VERSIONS];
    const struct object *first; /* its first copy at the origin */
    unsigned version_count;
    const struct content *torn; /* the latest write that a crash has interrupted */
    const char *last_names[16]; /* all that it has had */
    unsigned kinds;             /* the rules of those, as bits */
    unsigned delivered;         /* the latest version under a name at the origin */
    uint64_t ino;               /* in the mount, once known */
    bool fixed;                 /* is never moved, linked or overwritten */
    bool brief;                 /* was removed within the delay, so it must never leave */
    bool changed;               /* by the task that runs */
    bool of_task;               /* was made by a task */
    bool moved;                 /* has been renamed or linked */
    bool own_time;              /* of a directory: it was made here, or its time was set */
    bool time_set;              /* and no name in it has changed since */
    unsigned writers;
    int64_t made_at;
    struct gate *removal;       /* once its last name is going */
    const struct gate *visited; /* by require_removal_in_order() */
    struct gate *vouches_for;   /* of a marker */
};

struct model {
    char top[8];
    struct host *host;
    /* While `in_doubt`, a call may or may not have turned the first into the second. */
    struct tree now, next;
    bool in_doubt;
    bool has_freed_name;
    bool has_gates; /* a marker or a removal, which may wait for the files of other processes */
    struct past *pasts[MOST_INODES];
    unsigned inode_count;
};

#define KIND(kind) (1U << (kind))

static inline bool is_flushed_plainly(const struct past *past)
{
    return past->kinds && !(past->kinds & ~(KIND(RULE_FLUSH) | KIND(RULE_PACK)));
}

static inline enum rule_kind kind_of(const char *path)
{
    return rules_match(setup.rules, path, false).kind;
}

/* A marker outside a task vouches for the whole mount, and a new daemon knows no tasks. */
static inline bool may_withhold(const struct model *model, unsigned inode)
{
    const struct past *past = model->pasts[inode];

    return past->vouches_for && model->host->conflicts_logged &&
           (!past->of_task || model->host->crashes);
}

/* model.c. The changes are made to `next`. */

struct model *model_new(struct host *host, const char *top);
/* The model that has the path, or NULL. */
struct model *model_of(const char *path);
/* Steps through all. Start with NULL. */
const struct model *model_next(const struct model *after);
/* The inode at a path, or 0. */
unsigned tree_find(const struct tree *tree, const char *path);
unsigned tree_links(const struct tree *tree, unsigned inode);
bool tree_has_children(const struct tree *tree, const char *path);

unsigned model_make(struct model *model, const char *path, uint32_t mode,
                    const struct content *content);
void model_link(struct model *model, const char *path, unsigned inode);
void model_unlink(struct model *model, const char *path);
void model_rename(struct model *model, const char *from, const char *to, bool exchange);
void model_write(struct model *model, unsigned inode, const struct content *content);
/* Ends the doubt. */
void model_settle(struct model *model, bool happened);

/* audit.c: the mount against the model */

/* Whether the origin's faults explain an error of a call that began at that time. */
bool error_excused(const struct host *host, int error, int64_t began);
void audit_stat(struct model *model, const char *path, const struct stat *st);
/* Compares all names, and with `deep` all bytes. Settles a call that is in doubt. */
void audit_tree(struct model *model, struct client *client, bool deep);

/* order.c */

/* The files that a marker or removal made now must follow. */
struct gate *gate_new(const struct model *model, bool of_task);
/* A barrier may have reported a failure while the call was on its way. */
void gate_call_ended(struct gate *gate, const struct host *host);
void require_marker_in_order(const struct model *model, const char *path, const struct gate *gate);
void require_removal_in_order(const char *path, const struct gate *gate);

/* delivery.c: the origin against the model */

void delivery_watch(struct model *model, const char *path, const struct object *object);
void delivery_watch_removal(struct model *model, const char *path, const struct object *object);
/* Each requires that the origin has something as the model has it, and names `cause` if not. */
void require_inode(struct model *model, unsigned inode, bool held_too, const char *cause);
void require_names_in(struct model *model, const char *dir, const char *cause);
void require_tree(struct model *model, const char *top, const char *cause);
