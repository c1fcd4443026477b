/* Requests about locks, on a mount whose stage keeps them. */
#include <sys/file.h>

#include "fs/request.h"

static struct flock region_of(const struct locking *locking)
{
    const struct file_lock *lock = &locking->lock;

    return (struct flock){.l_type = (short)lock->type,
                          .l_whence = SEEK_SET,
                          .l_start = (off_t)lock->start,
                          .l_len =
                              lock->last == LOCK_TO_END ? 0 : (off_t)(lock->last - lock->start + 1),
                          .l_pid = locking->pid};
}

static int serve_lock(struct request *r)
{
    struct locking locking = r->locking;

    /* Unlike other calls, a wait for a lock is expected to end at any signal. */
    locking.interrupted = locking.wait && r->interrupted;
    int rc = op_lock(r->stage, &r->call, request_handle(r), &locking);
    if (rc || !locking.test)
        return request_done(r, rc);
    struct flock found = region_of(&locking);
    fuse_reply_lock(request_end(r), &found);
    return 0;
}

static void run(fuse_req_t req, fuse_ino_t ino, const struct fuse_file_info *file,
                struct locking locking)
{
    locking.owner = file->lock_owner;
    locking.wait &= locking.lock.type != F_UNLCK;
    request_run(
        req, &(struct request){REQUEST_lock, serve_lock, ino, .locking = locking, .file = *file});
}

static struct file_lock lock_of(const struct flock *region)
{
    return (struct file_lock){region->l_type, false, region->l_start,
                              region->l_len ? (uint64_t)region->l_start + region->l_len - 1
                                            : LOCK_TO_END};
}

static void on_getlk(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file,
                     struct flock *region)
{
    run(req, ino, file, (struct locking){lock_of(region), .test = true});
}

static void on_setlk(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file,
                     struct flock *region, int wait)
{
    run(req, ino, file, (struct locking){lock_of(region), .pid = region->l_pid, .wait = wait});
}

static void on_flock(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file, int how)
{
    int type = how & LOCK_UN ? F_UNLCK : how & LOCK_SH ? F_RDLCK : F_WRLCK;

    run(req, ino, file,
        (struct locking){
            {type, true, 0, LOCK_TO_END}, .pid = fuse_req_ctx(req)->pid, .wait = !(how & LOCK_NB)});
}

void serve_locks(struct fuse_lowlevel_ops *ops)
{
    ops->getlk = on_getlk;
    ops->setlk = on_setlk;
    ops->flock = on_flock;
}
