/* Locks. A mount with a `through` rule keeps all of them itself, since the kernel leaves it either
 * all or none. locks.c decides between the holders in the mount; lock_origin.c then takes those on
 * `through` files at the origin too, with a descriptor for each holder. The stage's lock guards all
 * of it.
 */
#pragma once

#include "stage/ops/direct.h"
#include "stage/ops/lock_table.h"

struct locks {
    struct stage *stage;
    struct map files;          /* ino -> struct locked_file */
    LIST_HEAD(, work) waiting; /* at the origin */
    struct timer interrupter;
    bool warned_of_gone;
    int64_t complained;
};

/* It ends with its last holder. */
struct locked_file {
    struct stage *stage;
    uint64_t ino;
    LIST_HEAD(, holder) holders;
    struct call_list waiters; /* for any change to those */
};

/* A process, or an open file description. */
struct holder {
    struct locked_file *file;
    bool flock;
    uint64_t owner;              /* the kernel's name for it; of a flock, the handle */
    const struct handle *handle; /* the latest that it has used; only to compare with */
    pid_t pid;
    const struct origin_user *user;
    struct lock_table table;
    struct channel *channel; /* if its locks are at the origin */
    uint64_t mark;           /* the flusher's, from when it began to hold one for writing */
    unsigned works;          /* under way */
    bool busy;               /* one of those does not wait */
    bool gone;               /* the origin no longer has the file */
    bool attaching;          /* its first lock waits for the file's flush */
    bool leaving;
    struct call leave;
    LIST_ENTRY(holder) of_file;
};

static inline void holder_changed(const struct holder *holder)
{
    calls_wake(holder->file->stage->core, &holder->file->waiters, 0);
}

static inline bool holder_writes(const struct holder *holder)
{
    return lock_table_writes(&holder->table,
                             &(struct file_lock){.flock = holder->flock, .last = LOCK_TO_END});
}

/* lock_origin.c. Those that take a call return 0, PARKED or an error. */

void origin_locks_init(struct locks *locks);
/* Gives the holder a channel, if the handle's file is one to lock at the origin. */
int origin_lock_attach(struct holder *holder, struct call *call, const struct handle *handle);
void origin_lock_detach(struct holder *holder);
/* Takes, changes or releases a lock there, and then in the holder's table. */
int origin_lock_set(struct holder *holder, struct call *call, const struct file_lock *lock,
                    bool wait);
int origin_lock_test(struct holder *holder, struct call *call, struct file_lock *lock);
/* Flushes what has changed under the holder's locks for writing. A call does so once. */
int origin_lock_flush(struct holder *holder, struct call *call);
/* Whether another holder of the file already waits there for that very lock. */
bool origin_lock_awaited(const struct holder *holder, const struct file_lock *lock);
/* Ends the holder's waits there; with a work, only that one. */
void origin_lock_cancel(const struct holder *holder, const struct work *only);
