/* Requests about open files. copy_file_range is left to the kernel. */
#include <string.h>

#include "fs/request.h"
#include "util/cleanup.h"

#if HAVE_PASSTHROUGH
static int back(void *context, int fd)
{
    const struct request *r = context;
    int id = fuse_passthrough_open(r->req, fd), error = errno;

    if (id <= 0 && error != ENOMEM && atomic_exchange(&r->session->passthrough, false)) {
        r->session->backing_error = error;
        log_warning("the kernel refused passthrough (%s); the daemon does all I/O",
                    strerror(error));
    }
    return id;
}
#endif

static struct opening opening_of(struct request *r)
{
    struct opening opening = {r->file.flags, .context = r, .pass_writes = r->session->pass_writes};

#if HAVE_PASSTHROUGH
    opening.back = r->session->passthrough ? back : NULL;
#endif
    return opening;
}

static void describe(struct request *r, const struct opening *opening)
{
    r->file.fh = (uintptr_t)opening->handle;
    r->file.keep_cache = opening->keep_cache && !opening->backing;
    r->file.direct_io = opening->direct;
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 11)
    r->file.noflush = !r->session->flushes;
#endif
#if HAVE_PASSTHROUGH
    r->file.backing_id = opening->backing;
#endif
    r->session->open_files++;
    HAPPENS(r, HANDLE_OPENED);
}

static int release(struct request *r)
{
    HAS_HAPPENED(r, HANDLE_USED);
    r->session->open_files--;
    return op_release(r->stage, request_handle(r));
}

static int serve_open(struct request *r)
{
    struct opening opening = opening_of(r);
    int rc = op_open(r->stage, &r->call, r->ino, &opening);

    if (rc)
        return rc;
    describe(r, &opening);
    if (fuse_reply_open(request_end(r), &r->file) == -ENOENT)
        release(r);
    return 0;
}

static void on_open(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_open, serve_open, ino, .file = *file});
}

static int serve_create(struct request *r)
{
    struct opening opening = opening_of(r);
    struct making making = {r->making.mode, .opening = &opening, .umask = r->making.umask};
    struct found found;
    int rc = strcmp(r->name, "/") ? op_make(r->stage, &r->call, r->ino, r->name, &making, &found)
                                  : op_make_unnamed(r->stage, &r->call, r->ino, &making, &found);

    if (rc)
        return rc;
    describe(r, &opening);
    struct fuse_entry_param entry = request_entry(&found);
    if (fuse_reply_create(request_end(r), &entry, &r->file) == -ENOENT) {
        release(r);
        op_forget(r->stage, entry.ino, 1);
    }
    return 0;
}

static void on_create(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode,
                      struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_create, serve_create, dir, .name = name,
                                       .making = {mode}, .file = *file});
}

static int serve_release(struct request *r)
{
    __attribute__((unused)) int backing = release(r);

#if HAVE_PASSTHROUGH
    if (backing)
        fuse_passthrough_close(r->req, backing);
#endif
    return request_done(r, 0);
}

static void on_release(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_release, serve_release, ino, .file = *file});
}

static int serve_read(struct request *r)
{
    auto_free char *bytes = must(malloc(r->size));

    HAS_HAPPENED(r, HANDLE_OPENED);
    ssize_t n = op_read(r->stage, &r->call, request_handle(r), bytes, r->size, r->offset);
    if (n < 0)
        return (int)n;
    HAPPENS(r, HANDLE_USED);
    fuse_reply_buf(request_end(r), bytes, n);
    return 0;
}

static void on_read(fuse_req_t req, fuse_ino_t ino, size_t size, off_t offset,
                    struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_read, serve_read, ino, .size = size,
                                       .offset = offset, .file = *file});
}

static void answer_write(void *context)
{
    const struct request *r = context;

    HAPPENS(r, HANDLE_USED);
    fuse_reply_write(r->req, r->written);
}

static int serve_write(struct request *r)
{
    /* The kernel's idea of where a log ends may be out of date. */
    uint64_t offset = r->file.flags & O_APPEND && !r->file.writepage ? AT_END : r->offset;

    HAS_HAPPENED(r, HANDLE_OPENED);
    ssize_t n = r->written
                    ? r->written
                    : op_write(r->stage, &r->call, request_handle(r), r->data, r->size, offset);
    if (n < 0)
        return (int)n;
    r->written = n;
    int rc = r->file.flags & O_DSYNC && handle_is_direct(request_handle(r))
                 ? op_fsync(r->stage, &r->call, r->ino)
                 : 0;
    if (rc)
        return rc;
    request_end(r);
    op_written(request_handle(r), n, answer_write, r);
    return 0;
}

static void on_write(fuse_req_t req, fuse_ino_t ino, const char *bytes, size_t size, off_t offset,
                     struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_write, serve_write, ino, .data = bytes, .size = size,
                                       .offset = offset, .file = *file});
}

/* ENOSYS stops these requests for the whole mount. */
static int serve_flush(struct request *r)
{
    if (!r->session->flushes)
        return -ENOSYS;
    int rc =
        r->unlocked ? 0 : op_close_locks(r->stage, &r->call, request_handle(r), r->file.lock_owner);
    if (rc)
        return rc;
    r->unlocked = true;
    return request_done(r, op_flush(r->stage, &r->call, request_handle(r)));
}

static void on_flush(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_flush, serve_flush, ino, .file = *file});
}

static int serve_fsync(struct request *r)
{
    return request_done(r, op_fsync(r->stage, &r->call, r->ino));
}

static void on_fsync(fuse_req_t req, fuse_ino_t ino, int data_only, struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_fsync, serve_fsync, ino});
}

static int serve_fallocate(struct request *r)
{
    return request_done(
        r, op_fallocate(r->stage, &r->call, request_handle(r), r->flags, r->offset, r->size));
}

static void on_fallocate(fuse_req_t req, fuse_ino_t ino, int mode, off_t offset, off_t size,
                         struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_fallocate, serve_fallocate, ino, .size = size,
                                       .offset = offset, .flags = mode, .file = *file});
}

static int serve_lseek(struct request *r)
{
    uint64_t found = 0;
    int rc = op_seek(r->stage, &r->call, request_handle(r), r->offset, r->flags, &found);

    if (rc)
        return rc;
    fuse_reply_lseek(request_end(r), (off_t)found);
    return 0;
}

static void on_lseek(fuse_req_t req, fuse_ino_t ino, off_t offset, int whence,
                     struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_lseek, serve_lseek, ino, .offset = offset,
                                       .flags = whence, .file = *file});
}

void serve_files(struct fuse_lowlevel_ops *ops)
{
    ops->open = on_open;
    ops->create = on_create;
    ops->release = on_release;
    ops->read = on_read;
    ops->write = on_write;
    ops->flush = on_flush;
    ops->fsync = on_fsync;
    ops->fsyncdir = on_fsync;
    ops->fallocate = on_fallocate;
    ops->lseek = on_lseek;
}
