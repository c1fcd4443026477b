/* Locks at the origin. A lock also orders data: what its holder has changed is flushed before it is
 * released, and whoever takes it trusts nothing that was cached before. */
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>

#include "stage/ops/locks.h"

/* Ends a wait. Nobody else sends it. A thread that has yet to begin its wait needs another. */
#define INTERRUPT_SIGNAL (SIGRTMIN + 1)
#define INTERRUPT_AGAIN (20 * MILLISECOND)
/* The kernel reports the close that releases a flock only after it has returned. */
#define CLOSE_GRACE_US 30000
#define COMPLAIN_EVERY (10 * SECOND)

static struct stage *stage_of(const struct holder *holder)
{
    return holder->file->stage;
}

static void on_interrupt(int signal)
{
}

static int64_t interrupt_cancelled(struct timer *timer, int64_t now)
{
    struct locks *locks = CONTAINER(timer, struct locks, interrupter);
    int64_t again = FOREVER;
    struct work *work;

    LIST_FOREACH (work, &locks->waiting, waiting) {
        pid_t thread = work->thread;
        if (work->cancelled && thread)
            syscall(SYS_tgkill, getpid(), thread, INTERRUPT_SIGNAL);
        again = work->cancelled ? now + INTERRUPT_AGAIN : again;
    }
    return again;
}

void origin_locks_init(struct locks *locks)
{
    sigaction(INTERRUPT_SIGNAL, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    timer_init(locks->stage->core, &locks->interrupter, interrupt_cancelled);
    locks->complained = LONG_AGO;
}

void origin_lock_cancel(const struct holder *holder, const struct work *only)
{
    struct locks *locks = stage_of(holder)->locks;
    struct work *work;

    LIST_FOREACH (work, &locks->waiting, waiting)
        if (work->holder == holder && (!only || work == only) &&
            !atomic_exchange(&work->cancelled, true))
            timer_arm(locks->stage->core, &locks->interrupter, clock_now());
}

bool origin_lock_awaited(const struct holder *holder, const struct file_lock *lock)
{
    const struct work *work;

    LIST_FOREACH (work, &stage_of(holder)->locks->waiting, waiting)
        if (work->holder->file == holder->file && work->holder != holder && !work->cancelled &&
            !holder->table.count && work->lock.type == lock->type &&
            work->lock.flock == lock->flock && work->lock.start == lock->start &&
            work->lock.last == lock->last)
            return true;
    return false;
}

static int refuse(struct stage *stage, const char *path, const char *cause)
{
    int64_t now = clock_now();

    if (now - stage->locks->complained > COMPLAIN_EVERY) {
        stage->locks->complained = now;
        log_error(
            "cannot lock %s at the origin: %s; under a rule other than 'through', it would be "
            "locked in this mount only",
            path, cause);
    }
    return -ENOLCK;
}

int origin_lock_attach(struct holder *holder, struct call *call, const struct handle *handle)
{
    struct stage *stage = stage_of(holder);
    struct entry entry;

    if (holder->channel || holder->gone || holder->table.count ||
        origin_can(stage->core, ORIGIN_DISCARD) || !entry_load(stage->inodes, handle->ino, &entry))
        return 0;
    auto_free char *name = entry.names ? entry_path_any(stage->cache, handle->ino) : NULL;
    /* Its own lock would keep nobody out. */
    if (name && handle->path && strstr(name, CONFLICT_MARK) && !strstr(handle->path, CONFLICT_MARK))
        return refuse(stage, handle->path,
                      "it was written before it was locked, and is in conflict");
    bool through = entry.names ? entry_rule(stage->core, &entry).kind == RULE_THROUGH
                               : entry.flags & ENTRY_DETACHED && handle->path;
    if (!through && !direct_find(stage, handle->ino))
        return 0;
    const char *path = name ?: handle->path ?: "";
    int rc = direct_begin_locked(stage, call, handle->ino, path);
    holder->attaching = rc == PARKED;
    if (rc == PARKED)
        return rc;
    if (rc)
        return refuse(stage, path,
                      rc == -EBUSY ? "the file cannot be flushed, as 'stagefs pending' shows"
                      : stage->core->config.origin->ops->open_direct
                          ? "it is an input, or was opened under another rule"
                          : "this kind of origin has no locks");
    /* A process may go on to lock through another of its handles. */
    holder->channel =
        holder->flock ? channel_new(handle->access, O_RDONLY) : channel_new(O_RDWR, handle->access);
    direct_find(stage, handle->ino)->users++;
    task_count_lockers(stage->core, 1);
    return 0;
}

void origin_lock_detach(struct holder *holder)
{
    struct stage *stage = stage_of(holder);

    if (!holder->channel)
        return;
    task_count_lockers(stage->core, -1);
    channel_release(stage, TAKE(holder->channel));
    direct_find(stage, holder->file->ino)->users--;
    direct_review(stage, holder->file->ino);
}

int origin_lock_flush(struct holder *holder, struct call *call)
{
    struct stage *stage = stage_of(holder);

    if (call->unlock_flushed || !holder->channel)
        return 0;
    if (!call->barrier && !flush_is_idle(stage->flusher) && closes_await(stage->inodes, call))
        return PARKED;
    int rc = call->barrier ? flush_call_resume(call)
                           : flush_call_since(stage->flusher, call, holder->mark);
    if (rc == PARKED)
        return rc;
    call->unlock_flushed = true;
    if (rc)
        log_warning("%s is being unlocked although not all that was changed under the lock is at "
                    "the origin: %s; see 'stagefs pending'",
                    direct_find(stage, holder->file->ino)->path, strerror(-rc));
    return 0;
}

static int await_lock(struct work *work, struct origin_direct *file)
{
    sigset_t interrupt;
    int rc = -EINTR;

    sigemptyset(&interrupt);
    sigaddset(&interrupt, INTERRUPT_SIGNAL);
    pthread_sigmask(SIG_UNBLOCK, &interrupt, NULL);
    work->thread = (pid_t)syscall(SYS_gettid);
    while (rc == -EINTR && !work->cancelled)
        rc = file->ops->lock(file, &work->lock, true);
    work->thread = 0;
    pthread_sigmask(SIG_BLOCK, &interrupt, NULL);
    return rc;
}

static int try_lock(struct work *work, struct origin_direct *file)
{
    int rc = file->ops->lock(file, &work->lock, false);

    if (rc != -EAGAIN || !work->lock.flock)
        return rc;
    usleep(CLOSE_GRACE_US);
    return file->ops->lock(file, &work->lock, false);
}

/* Before a read past its idea of the end, the kernel asks for the size. But it throws the answer
 * away if the inode was invalidated meanwhile, as by another process's lock, and reads nothing. */
static void show_growth(struct work *work, struct origin_direct *file)
{
    struct origin_stat st;
    char last;

    if (file->ops->stat(file, &st))
        return;
    const uint64_t size = st.version.size;
    if (size > work->file->shown_size) {
        if (file->ops->read(file, &last, 1, size - 1) != 1)
            return;
        kernel_store_byte(work->file->stage->inodes, work->file->ino, size - 1, last);
    }
    work->file->shown_size = size;
}

/* `mode` says that a lock for writing is given up. Dropping pages writes back those of mappings. */
static int perform_set(struct work *work, struct origin_direct *file)
{
    struct stage *stage = work->file->stage;

    if (work->mode) {
        kernel_drop_pages(stage->inodes, work->file->ino);
        int error = work_sync(work, file);
        if (error)
            log_warning("cannot sync %s before it is unlocked: %s", work->path, strerror(-error));
    }
    int rc = work->waits ? await_lock(work, file) : try_lock(work, file);
    if (rc || work->lock.type == F_UNLCK)
        return rc;
    task_lock_taken(stage->core);
    kernel_revoke(stage->inodes);
    show_growth(work, file);
    kernel_drop_pages(stage->inodes, work->file->ino);
    return 0;
}

static void finish_work(struct work *work)
{
    struct holder *holder = work->holder;

    holder->works--;
    if (work->waits)
        LIST_REMOVE(work, waiting);
    else
        holder->busy = false;
    if (work->rc == -ENOLCK || work->rc == -EOPNOTSUPP)
        work->rc = refuse(stage_of(holder), work->path,
                          *work->detail.text ? work->detail.text : strerror(ENOLCK));
    holder_changed(holder);
}

/* Nobody can open a file that the origin has removed, so its locks are left to the mount. */
static void lock_here_if_gone(struct work *work)
{
    struct stage *stage = stage_of(work->holder);
    struct entry entry;

    if (work->rc != -ESTALE || work->channel->file || work->holder->works ||
        !entry_get(stage->cache, work->file->ino, &entry) || entry.names)
        return;
    work->rc = -EINTR;
    work->holder->gone = true;
    if (!TAKE_AS(stage->locks->warned_of_gone, true))
        log_warning("%s was removed or replaced at the origin after it was opened, so a lock on "
                    "it holds in this mount only",
                    work->path);
    origin_lock_detach(work->holder);
}

static void finish_set(struct work *work)
{
    struct holder *holder = work->holder;
    struct stage *stage = stage_of(holder);

    if (!work->rc && work->lock.type == F_WRLCK && !holder_writes(holder))
        holder->mark = flush_mark(stage->flusher);
    if (!work->rc || work->lock.type == F_UNLCK)
        lock_table_set(&holder->table, &work->lock);
    if (!work->rc)
        kernel_drop_attributes(stage->inodes, holder->file->ino);
    finish_work(work);
    lock_here_if_gone(work);
}

static int call_for(struct holder *holder, struct call *call, struct work work)
{
    struct stage *stage = stage_of(holder);
    bool starts = !call->work;

    work.operation = "lock";
    work.file = direct_find(stage, holder->file->ino);
    work.channel = holder->channel;
    work.holder = holder;
    int rc = work_call(call, &work, NULL);
    if (!starts || !call->work)
        return rc;
    holder->works++;
    holder->busy |= !work.waits;
    if (work.waits)
        LIST_INSERT_HEAD(&stage->locks->waiting, call->work, waiting);
    return rc;
}

int origin_lock_set(struct holder *holder, struct call *call, const struct file_lock *lock,
                    bool wait)
{
    bool gives_up = lock->type != F_WRLCK && lock_table_writes(&holder->table, lock);

    if (gives_up && origin_lock_flush(holder, call))
        return PARKED;
    return call_for(holder, call,
                    (struct work){.perform = perform_set,
                                  .finish = finish_set,
                                  .stats = lock->type != F_UNLCK,
                                  .waits = wait && lock->type != F_UNLCK,
                                  .mode = gives_up,
                                  .lock = *lock});
}

static int perform_test(struct work *work, struct origin_direct *file)
{
    return file->ops->test(file, &work->lock);
}

static void finish_test(struct work *work)
{
    finish_work(work);
    lock_here_if_gone(work);
}

int origin_lock_test(struct holder *holder, struct call *call, struct file_lock *lock)
{
    return call_for(holder, call,
                    (struct work){.perform = perform_test, .finish = finish_test, .lock = *lock});
}
