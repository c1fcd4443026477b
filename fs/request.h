/* FUSE requests. One is served on the thread that read it, from that thread's stack. If the stage
 * parks it, it moves to the heap and is served again when the stage resumes it, so no thread that
 * reads the device ever waits for the origin.
 */
#pragma once

#undef FUSE_USE_VERSION
#define FUSE_USE_VERSION 35
#include <fuse_lowlevel.h>
#include <stdatomic.h>

#include "fs/fs.h"
#include "stage/ops/ops.h"

/* clang-format off */
#define REQUEST_KINDS(X) \
    X(lookup) X(getattr) X(setattr) X(readlink) X(mknod) X(mkdir) X(unlink) X(rmdir) X(symlink) \
    X(rename) X(link) X(create) X(open) X(read) X(write) X(flush) X(release) X(fsync) X(opendir) \
    X(readdir) X(releasedir) X(statfs) X(getxattr) X(setxattr) X(fallocate) X(lseek) \
    X(access) X(lock)
/* clang-format on */

#define REQUEST_ENUM(name) REQUEST_##name,
enum request_kind {
    REQUEST_KINDS(REQUEST_ENUM) REQUEST_KIND_COUNT
};

#define MOST_THREADS 8

/* A thread that reads the device. */
struct server {
    struct session *session;
    _Atomic pid_t tid;      /* 0 unless it runs */
    _Atomic uint64_t turns; /* how often it has come back for a request */
};

#define MOST_WALKS 256

/* A thread's latest request, if that was a lookup whose attributes the kernel may not keep. */
struct walk {
    _Atomic pid_t pid;
    fuse_ino_t ino;
    int64_t began, answered;
};

struct session {
    struct session_config config;
    struct stage *stage;
    struct fuse_session *fuse;
    bool flushes;      /* some close may have work to do */
    bool drops_set_id; /* the kernel leaves that to the daemon */
    bool pass_writes;
    atomic_bool passthrough;
    struct why io_reason;
    atomic_int backing_error; /* why the kernel refused a body */
    atomic_flag polling, over;
    int64_t poll_again; /* belongs to the thread that has set `polling` */
    _Atomic uint64_t served[REQUEST_KIND_COUNT], numbers;
    atomic_long open_files;
    struct server servers[MOST_THREADS];
    pthread_mutex_t walks_lock;
    struct walk walks[MOST_WALKS]; /* by pid */
};

struct request {
    enum request_kind kind;
    /* Returns PARKED, an error to reply with, or 0 after it has replied. */
    int (*serve)(struct request *request);
    fuse_ino_t ino, other;
    const char *name, *other_name;
    const char *data; /* `size` bytes, if set */
    size_t size;
    uint64_t offset;
    int flags;
    bool unlocked;   /* a close has released its locks */
    ssize_t written; /* by an earlier attempt at this request */
    struct making making;
    struct change change;
    struct locking locking;
    struct fuse_file_info file;

    struct session *session;
    struct stage *stage;
    fuse_req_t req;
    int64_t span;
    atomic_bool interrupted;
    struct call call;
};

static inline struct handle *request_handle(const struct request *request)
{
    return (struct handle *)(uintptr_t)request->file.fh;
}

/* The kernel uses a handle only after the answer to its open, and releases it only after the
 * answers to its reads and writes. No lock shows ThreadSanitizer that order, so these do. */

enum handle_event {
    HANDLE_OPENED,
    HANDLE_USED
};

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define HAPPENS(request, event) __tsan_release((char *)request_handle(request) + (event))
#define HAS_HAPPENED(request, event) __tsan_acquire((char *)request_handle(request) + (event))
#else
#define HAPPENS(request, event) ((void)0)
#define HAS_HAPPENED(request, event) ((void)0)
#endif

void request_run(fuse_req_t req, struct request *request);
/* Ends the request's part in the stage, and returns what to reply to. */
fuse_req_t request_end(struct request *request);
/* Replies with no data if `rc` is 0, and returns it. */
int request_done(struct request *request, int rc);
/* Replies with an entry if `rc` is 0, and returns it. */
int request_found(struct request *request, int rc, const struct found *found);
struct fuse_entry_param request_entry(const struct found *found);

/* These fill in their requests: fs/names.c, fs/files.c and fs/locks.c. */
void serve_names(struct fuse_lowlevel_ops *ops, bool xattrs);
void serve_files(struct fuse_lowlevel_ops *ops);
void serve_locks(struct fuse_lowlevel_ops *ops);

/* walk.c */
void walk_note(const struct request *lookup, fuse_ino_t ino);
/* When the request's system call began, as far as that is known. Call it for every request. */
int64_t walk_continue(const struct request *request);

/* servers.c: the threads that read the device. */
int servers_start(struct session *session, struct why *why);
/* Returns once every request that has been read is served or parked. */
void servers_drain(struct session *session);
