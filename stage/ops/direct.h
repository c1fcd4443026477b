/* Direct files. Once a `through` file is locked, all its reads and writes go to the origin's own
 * copy, until its last close. One that is opened to be updated is direct from then on, since other
 * nodes may change it before the lock comes. If a change comes first, it is cached again, so that
 * its flush can find a conflict.
 *
 * The lock guards everything here, but for what a work's thread is said to own.
 */
#pragma once

#include "stage/ops/internal.h"

#define DIRECT_POLL (10 * MILLISECOND) /* for the end of a file's fetches or works */

/* One descriptor at the origin, which the first work that needs it opens. */
struct channel {
    struct job closing;
    unsigned users;
    uint64_t id;          /* of the origin's file, once a work has used it */
    int access, fallback; /* O_RDWR and so on; the second is for where the first is refused */
    pthread_mutex_t opening;
    _Atomic(struct origin_direct *) file;
};

struct direct_file {
    struct stage *stage;
    uint64_t ino, id;
    struct open_file *open;
    char *path;
    struct channel *first; /* that was opened: the others are made from it, whatever its name */
    unsigned users;        /* works, and holders of locks */
    unsigned writers, rewriters; /* handles */
    struct version opened;       /* as the latest of those found it */
    bool locked;                 /* at some time */
    bool ending;                 /* its last sync has been tried */
    _Atomic uint64_t changes, synced;
    _Atomic int sync_error;      /* that no barrier has reported; a later sync proves nothing */
    _Atomic uint64_t shown_size; /* what the kernel had when a lock was last taken */
};

/* Some calls to the origin, on a thread of their own. It outlives a call that is given up. */
struct work {
    const char *operation;
    struct direct_file *file;
    struct channel *channel;
    /* Without the lock. The thread owns the fields down to `thread`. */
    int (*perform)(struct work *work, struct origin_direct *file);
    /* Under the lock, whatever the outcome. May be NULL. */
    void (*finish)(struct work *work);
    bool changes, stats; /* it changes the file; it is followed by a look at the attributes */
    bool waits;          /* for a lock, which is no stall */
    char *bytes;
    uint64_t offset, size;
    int mode;
    struct file_lock lock;
    struct holder *holder;
    struct barrier_hold *hold;
    int rc;
    struct why detail;

    _Atomic pid_t thread; /* while it waits for a lock */
    atomic_bool cancelled;
    bool done, abandoned;
    struct channel *source;
    char *path;
    struct transfer transfer;
    struct call_list waiters;
    LIST_ENTRY(work) waiting;
};

/* direct.c */

struct direct_file *direct_find(const struct stage *stage, uint64_t ino);
/* Makes the open file direct, if it is not. `path` is for one that has lost its name here. Returns
 * 0 or PARKED; -EBUSY if it cannot be flushed; -EOPNOTSUPP if it cannot be direct. */
int direct_begin(struct stage *stage, struct call *call, uint64_t ino, const char *path);
/* The same for a lock, after which changes go to the origin too. */
int direct_begin_locked(struct stage *stage, struct call *call, uint64_t ino, const char *path);
/* Makes it a cached file again. No work or holder may use it. */
void direct_end(struct direct_file *file, bool outdated);

struct channel *channel_new(int access, int fallback);
/* Accepts NULL. */
void channel_release(struct stage *stage, struct channel *channel);

/* Starts a copy of `work` for the call, unless it has that one already. Returns PARKED until it is
 * done, and then its result. `bytes`, if not NULL, are copied for it. */
int work_call(struct call *call, const struct work *work, const void *bytes);
/* Makes the file's changes durable, from a work's thread. */
int work_sync(struct work *work, struct origin_direct *file);
