/* Who holds which lock in the mount, and who waits. A call finds its holder anew at each attempt,
 * since a close may have ended it meanwhile. */
#include "stage/ops/locks.h"

#include <fcntl.h>

#define MOST_DEADLOCK_STEPS 10 /* as in the kernel */

struct locks *locks_new(struct stage *stage)
{
    struct locks *locks = NEW(struct locks);

    locks->stage = stage;
    origin_locks_init(locks);
    return locks;
}

bool stage_keeps_locks(const struct stage *stage)
{
    return stage->locks;
}

static struct locked_file *file_find(const struct stage *stage, uint64_t ino)
{
    return stage->locks ? map_get(&stage->locks->files, ino).pointer : NULL;
}

static struct holder *holder_find(const struct locked_file *file, bool flock, uint64_t owner)
{
    struct holder *holder = file ? LIST_FIRST(&file->holders) : NULL;

    while (holder && (holder->flock != flock || holder->owner != owner))
        holder = LIST_NEXT(holder, of_file);
    return holder;
}

static struct holder *holder_for(struct stage *stage, const struct call *call,
                                 const struct handle *handle, const struct locking *locking)
{
    struct locked_file *file = file_find(stage, handle->ino);
    bool flock = locking->lock.flock;
    uint64_t owner = flock ? (uintptr_t)handle : locking->owner;
    struct holder *holder = holder_find(file, flock, owner);

    if (holder || locking->lock.type == F_UNLCK)
        return holder;
    if (!file) {
        file = map_put(&stage->locks->files, handle->ino)->pointer = NEW(struct locked_file);
        *file = (struct locked_file){stage, handle->ino};
    }
    holder = NEW(struct holder);
    *holder = (struct holder){file, flock, owner, handle, .user = call->user};
    LIST_INSERT_HEAD(&file->holders, holder, of_file);
    return holder;
}

static void holder_free(struct holder *holder)
{
    struct locked_file *file = holder->file;
    struct stage *stage = file->stage;

    holder_changed(holder);
    origin_lock_detach(holder);
    LIST_REMOVE(holder, of_file);
    free(holder->table.locks);
    free(holder);
    if (!LIST_EMPTY(&file->holders))
        return;
    map_remove(&stage->locks->files, file->ino);
    free(file);
}

static int await_change(const struct holder *holder, struct call *call)
{
    return call_park(holder->file->stage->core, call, &holder->file->waiters, FOREVER);
}

/* Goes on by itself, as the process that has closed the file may be dead. */
static void leave(struct holder *holder)
{
    const struct file_lock all = {F_UNLCK, holder->flock, 0, LOCK_TO_END};
    struct call *call = &holder->leave;

    if (holder->works) {
        await_change(holder, call);
        return;
    }
    if (holder->channel && holder->table.count) {
        origin_lock_set(holder, call, &all, false);
        return;
    }
    work_abandon(call);
    flush_call_abandon(call);
    holder_free(holder);
}

static void resume_leaving(struct call *call)
{
    struct holder *holder = CONTAINER(call, struct holder, leave);

    LOCKED(holder->file->stage->core);
    leave(holder);
}

static void start_leaving(struct holder *holder)
{
    if (TAKE_AS(holder->leaving, true))
        return;
    holder->leave = (struct call){resume_leaving, .began = clock_now(), .user = holder->user};
    origin_lock_cancel(holder, NULL);
    leave(holder);
}

void locks_release(struct stage *stage, const struct handle *handle)
{
    struct locked_file *file = file_find(stage, handle->ino);

    for (struct holder *holder = file ? LIST_FIRST(&file->holders) : NULL, *next; holder;
         holder = next) {
        next = LIST_NEXT(holder, of_file);
        if (holder->handle != handle)
            continue;
        holder->handle = NULL;
        holder->owner = holder->flock ? 0 : holder->owner;
        start_leaving(holder);
    }
}

int op_close_locks(struct stage *stage, struct call *call, const struct handle *handle,
                   uint64_t owner)
{
    SERVING(stage, call);
    struct holder *holder = holder_find(file_find(stage, handle->ino), false, owner);
    if (holder && !TAKE_AS(call->ino, handle->ino))
        start_leaving(holder);
    struct locked_file *file = file_find(stage, handle->ino);
    holder = holder_find(file, false, owner);
    if (holder && holder->leaving)
        return await_change(holder, call);
    /* Only the last close releases a flock, and nobody can wait for that. It is mostly the taker's,
     * so flushing now makes the release follow at once. */
    holder = holder_find(file, true, (uintptr_t)handle);
    if (holder && (call->barrier || (holder->pid == call->pid && holder_writes(holder))))
        return origin_lock_flush(holder, call);
    return 0;
}

bool locks_await_flush(const struct stage *stage, uint64_t ino)
{
    const struct locked_file *file = file_find(stage, ino);
    const struct holder *holder = file ? LIST_FIRST(&file->holders) : NULL;

    while (holder && !holder->attaching)
        holder = LIST_NEXT(holder, of_file);
    return holder;
}

int locks_before_removal(struct stage *stage, struct call *call, uint64_t ino)
{
    const struct locked_file *file = file_find(stage, ino);

    for (const struct holder *holder = file ? LIST_FIRST(&file->holders) : NULL; holder;
         holder = LIST_NEXT(holder, of_file))
        if (holder->channel && holder_writes(holder))
            return closes_await(stage->inodes, call)
                       ?: flush_first_since(stage->flusher, call, holder->mark);
    return 0;
}

static const struct holder *find_blocker(const struct holder *holder, const struct file_lock *lock)
{
    const struct holder *other;

    LIST_FOREACH (other, &holder->file->holders, of_file)
        if (other != holder && lock_table_blocker(&other->table, lock))
            return other;
    return NULL;
}

/* The owner whose fcntl lock this one waits for in the mount, or 0. */
static uint64_t awaited_by(const struct locks *locks, uint64_t owner)
{
    const struct call *call;

    map_each (slot, &locks->files)
        LIST_FOREACH (call, &((struct locked_file *)slot->pointer)->waiters, waiting)
            if (call->lock_blocker && call->lock_owner == owner)
                return call->lock_blocker;
    return 0;
}

static bool would_deadlock(const struct holder *holder, uint64_t blocker)
{
    for (int step = 0; blocker && blocker != holder->owner && step < MOST_DEADLOCK_STEPS; step++)
        blocker = awaited_by(holder->file->stage->locks, blocker);
    return blocker == holder->owner;
}

/* Returns 0 if the blocker really holds its lock. It may be a file that was closed just now. */
static int await_closes(const struct holder *blocker, struct call *call)
{
    return blocker->leaving ? await_change(blocker, call)
                            : closes_await(blocker->file->stage->inodes, call);
}

static int await_blocker(const struct holder *holder, const struct holder *blocker,
                         struct call *call, bool wait)
{
    if (!wait)
        return await_closes(blocker, call) ?: -EAGAIN;
    if (!holder->flock && !blocker->leaving) {
        if (would_deadlock(holder, blocker->owner))
            return -EDEADLK;
        call->lock_owner = holder->owner;
        call->lock_blocker = blocker->owner;
    }
    return await_change(holder, call);
}

static int set(struct holder *holder, struct call *call, const struct file_lock *lock, bool wait)
{
    if (holder->channel)
        return origin_lock_set(holder, call, lock, wait);
    if (lock->type != F_WRLCK && lock_table_holds(&holder->table, lock))
        holder_changed(holder);
    lock_table_set(&holder->table, lock);
    return 0;
}

/* Returns 0 once the holder can take a request through that handle. */
static int make_ready(struct holder *holder, struct call *call, const struct handle *handle)
{
    call->lock_blocker = 0;
    if (holder->leaving || holder->busy)
        return await_change(holder, call);
    /* The kernel's name for an open file description may be that of one that was just closed. */
    if (holder->handle != handle && closes_await(holder->file->stage->inodes, call))
        return PARKED;
    holder->handle = handle;
    return 0;
}

/* Returns PARKED while the call's work is under way, and then whether its result is the call's. It
 * is not if the file was gone, the holder has left, or it only released a flock for another. */
static int await_work(struct stage *stage, struct call *call, const struct locking *locking)
{
    struct work *work = call->work;

    if (!work)
        return false;
    if (!work->done)
        return call_park(stage->core, call, &work->waiters, FOREVER);
    if (work->rc != -EINTR && (locking->test || work->lock.type == locking->lock.type))
        return true;
    call->unlock_flushed = false;
    work_abandon(call);
    return false;
}

/* A cancelled wait may still get its lock. Only a holder that has no other can undo that, by
 * leaving. Returns whether it does. */
static bool cancel_wait(const struct work *work)
{
    struct holder *holder = work->holder;

    origin_lock_cancel(holder, work);
    if (holder->table.count || holder->works > 1)
        return false;
    start_leaving(holder);
    return true;
}

void locks_call_ended(struct call *call)
{
    if (call->work && call->work->waits && !call->work->done)
        cancel_wait(call->work);
}

static int give_up(struct stage *stage, struct call *call)
{
    struct work *work = call->work;

    return work && !work->done && !cancel_wait(work)
               ? call_park(stage->core, call, &work->waiters, FOREVER)
               : -EINTR;
}

static int test(struct holder *holder, struct call *call, struct locking *locking)
{
    const struct holder *blocker = find_blocker(holder, &locking->lock);

    if (!blocker && holder->channel)
        return origin_lock_test(holder, call, &locking->lock);
    if (blocker && await_closes(blocker, call))
        return PARKED;
    locking->pid = blocker ? blocker->pid : 0;
    locking->lock = blocker ? *lock_table_blocker(&blocker->table, &locking->lock)
                            : (struct file_lock){F_UNLCK};
    return 0;
}

static int take(struct holder *holder, struct call *call, const struct locking *locking)
{
    const struct file_lock *lock = &locking->lock;

    if (lock->type == F_UNLCK)
        return lock_table_holds(&holder->table, lock) ? set(holder, call, lock, false) : 0;
    /* As in the kernel, a shared flock is lost on the way to an exclusive one. */
    if (lock->flock && lock->type == F_WRLCK && holder->table.count &&
        holder->table.locks->type == F_RDLCK &&
        set(holder, call, &(struct file_lock){F_UNLCK, true, 0, LOCK_TO_END}, false))
        return PARKED;
    const struct holder *blocker = find_blocker(holder, lock);
    if (blocker)
        return await_blocker(holder, blocker, call, locking->wait);
    /* One thread, and one place in the origin's queue, will do for all who want the same. */
    if (locking->wait && origin_lock_awaited(holder, lock))
        return await_change(holder, call);
    holder->pid = locking->pid;
    return set(holder, call, lock, locking->wait);
}

int op_lock(struct stage *stage, struct call *call, const struct handle *handle,
            struct locking *locking)
{
    SERVING(stage, call);
    if (locking->interrupted && !(call->work && call->work->done && !call->work->rc))
        return give_up(stage, call);
    int rc = await_work(stage, call, locking);
    if (rc == PARKED)
        return rc;
    if (rc) {
        locking->lock = call->work->lock;
        locking->pid = 0;
        return call->work->rc;
    }
    struct holder *holder = holder_for(stage, call, handle, locking);
    if (!holder)
        return 0;
    rc = make_ready(holder, call, handle);
    if (!rc && locking->lock.type != F_UNLCK)
        rc = origin_lock_attach(holder, call, handle);
    return rc ?: locking->test ? test(holder, call, locking) : take(holder, call, locking);
}
