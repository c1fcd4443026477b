#include "bench/bench.h"

/* From 3.12 on, libfuse stops at ten threads unless it is told otherwise through its newer API. */
#undef FUSE_USE_VERSION
#define FUSE_USE_VERSION METER_FUSE_API

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <fuse_lowlevel.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/resource.h>

#include "bench/census.h"
#include "bench/referee.h"
#include "bench/throttle.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/text.h"

enum {
    MOST_THREADS = 256
};

static struct {
    const struct meter_config *config;
    struct throttle *throttle;
    struct fuse *fuse;
    int root;
    pthread_mutex_t lock;
    /* The kernel drops the releases that it has not yet sent when the mount ends. */
    LIST_HEAD(, handle) handles;
} meter = {.lock = PTHREAD_MUTEX_INITIALIZER};

struct handle {
    LIST_ENTRY(handle) link;
    int fd;
    bool counts; /* it holds METER_COUNTS */
    bool writes;
    _Atomic uint64_t lock_owner;
};

static struct handle *handle_of(const struct fuse_file_info *file)
{
    return (struct handle *)(uintptr_t)file->fh; /* NOLINT(performance-no-int-to-ptr) */
}

static int fd_of(const struct fuse_file_info *file)
{
    return handle_of(file)->fd;
}

static const char *relative(const char *path)
{
    return path && path[1] ? path + 1 : ".";
}

static bool is_counts(const char *path)
{
    return path && !strcmp(path + 1, METER_COUNTS);
}

static const char *shown(const char *path)
{
    return path ? path + 1 : "";
}

/* Returns the referee's verdict. */
static int admit(enum traffic_kind kind, const char *path, const char *to)
{
    if (is_counts(path) || is_counts(to))
        return EPERM;
    throttle_pass(meter.throttle, kind, shown(path));
    if (meter.config->by_directory)
        census_request(kind, shown(path), shown(to));
    return referee_ask(meter.config->referee, throttle_kind_name(kind), shown(path),
                       to ? shown(to) : NULL);
}

static int count_bytes(enum traffic_kind kind, const char *path, int done)
{
    if (done > 0)
        throttle_add_bytes(meter.throttle, kind, done);
    if (done > 0 && meter.config->by_directory)
        census_bytes(kind, shown(path), done);
    return done;
}

static json_t *counts_json(void)
{
    json_t *counts = throttle_json(meter.throttle);

    if (meter.config->by_directory)
        json_object_set_new(counts, "directories", census_json());
    return counts;
}

static int result(ssize_t returned)
{
    return returned < 0 ? -errno : (int)returned;
}

/* Evaluates `work`, which gives a count or a negative errno, unless the verdict forbids it. */
#define JUDGED(verdict, work)                                                                      \
    ({                                                                                             \
        int verdict_ = (verdict), done_ = verdict_ > 0 ? -verdict_ : (work);                       \
        verdict_ < 0 ? verdict_ : done_;                                                           \
    })
#define METERED(kind, path, work) JUDGED(admit(TRAFFIC_##kind, path, NULL), work)
#define METERED_CALL(kind, path, call) METERED(kind, path, result(call))

static int on_getattr(const char *path, struct stat *st, struct fuse_file_info *file)
{
    if (is_counts(path)) {
        *st = (struct stat){.st_mode = S_IFREG | 0444,
                            .st_ino = (ino_t)-2,
                            .st_nlink = 1,
                            .st_uid = geteuid(),
                            .st_gid = getegid()};
        return 0;
    }
    return METERED_CALL(getattr, path,
                        file ? fstat(fd_of(file), st)
                             : fstatat(meter.root, relative(path), st, AT_SYMLINK_NOFOLLOW));
}

static int on_readlink(const char *path, char *target, size_t size)
{
    int length =
        METERED_CALL(readlink, path, readlinkat(meter.root, relative(path), target, size - 1));

    if (length < 0)
        return length;
    target[length] = 0;
    return 0;
}

static int on_mknod(const char *path, mode_t mode, dev_t device)
{
    return METERED_CALL(create, path, mknodat(meter.root, relative(path), mode, device));
}

static int on_mkdir(const char *path, mode_t mode)
{
    return METERED_CALL(mkdir, path, mkdirat(meter.root, relative(path), mode));
}

static int on_unlink(const char *path)
{
    return METERED_CALL(unlink, path, unlinkat(meter.root, relative(path), 0));
}

static int on_rmdir(const char *path)
{
    return METERED_CALL(rmdir, path, unlinkat(meter.root, relative(path), AT_REMOVEDIR));
}

static int on_symlink(const char *target, const char *path)
{
    return METERED_CALL(symlink, path, symlinkat(target, meter.root, relative(path)));
}

static int on_rename(const char *from, const char *to, unsigned flags)
{
    if (flags)
        return -EINVAL;
    return JUDGED(admit(TRAFFIC_rename, from, to),
                  result(renameat(meter.root, relative(from), meter.root, relative(to))));
}

static int on_link(const char *from, const char *to)
{
    return JUDGED(admit(TRAFFIC_link, from, to),
                  result(linkat(meter.root, relative(from), meter.root, relative(to), 0)));
}

static int on_chmod(const char *path, mode_t mode, struct fuse_file_info *file)
{
    return METERED_CALL(setattr, path,
                        file ? fchmod(fd_of(file), mode)
                             : fchmodat(meter.root, relative(path), mode, 0));
}

static int on_chown(const char *path, uid_t uid, gid_t gid, struct fuse_file_info *file)
{
    return METERED_CALL(setattr, path,
                        file ? fchown(fd_of(file), uid, gid)
                             : fchownat(meter.root, relative(path), uid, gid, AT_SYMLINK_NOFOLLOW));
}

static int on_utimens(const char *path, const struct timespec times[2], struct fuse_file_info *file)
{
    return METERED_CALL(setattr, path,
                        file ? futimens(fd_of(file), times)
                             : utimensat(meter.root, relative(path), times, AT_SYMLINK_NOFOLLOW));
}

static int truncate_by_name(const char *path, off_t size)
{
    auto_close int fd = openat(meter.root, relative(path), O_WRONLY | O_NOFOLLOW | O_CLOEXEC);

    return result(fd < 0 ? fd : ftruncate(fd, size));
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *file)
{
    return METERED(setattr, path,
                   file ? result(ftruncate(fd_of(file), size)) : truncate_by_name(path, size));
}

static int hand_out(int fd, bool counts, struct fuse_file_info *file)
{
    if (fd < 0)
        return fd;
    struct handle *handle = NEW(struct handle);
    handle->fd = fd;
    handle->counts = counts;
    handle->writes = (file->flags & O_ACCMODE) != O_RDONLY;
    file->fh = (uintptr_t)handle;
    pthread_mutex_lock(&meter.lock);
    LIST_INSERT_HEAD(&meter.handles, handle, link);
    pthread_mutex_unlock(&meter.lock);
    return 0;
}

static int snapshot_counts(void)
{
    auto_close int fd = memfd_create(METER_COUNTS, MFD_CLOEXEC);

    if (fd < 0)
        return -errno;
    json_t *counts = counts_json();
    int rc = json_dumpfd(counts, fd, JSON_INDENT(2));
    json_decref(counts);
    return rc < 0 || write(fd, "\n", 1) < 0 ? -EIO : TAKE_FD(fd);
}

static int open_file(enum traffic_kind kind, const char *path, mode_t mode,
                     struct fuse_file_info *file)
{
    int flags = (file->flags & ~O_DIRECT) | O_NOFOLLOW | O_CLOEXEC;
    auto_close int fd = -1;
    int rc = JUDGED(admit(kind, path, NULL),
                    fd = result(openat(meter.root, relative(path), flags, mode)));

    return rc < 0 ? rc : hand_out(TAKE_FD(fd), false, file);
}

static int on_open(const char *path, struct fuse_file_info *file)
{
    if (!is_counts(path) || (file->flags & O_ACCMODE) != O_RDONLY)
        return open_file(TRAFFIC_open, path, 0, file);
    file->direct_io = 1;
    return hand_out(snapshot_counts(), true, file);
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *file)
{
    return open_file(TRAFFIC_create, path, mode, file);
}

static int on_read(const char *path, char *buffer, size_t size, off_t offset,
                   struct fuse_file_info *file)
{
    if (handle_of(file)->counts)
        return (int)file_read_at(fd_of(file), buffer, size, offset);
    int done = METERED(read, path, (int)file_read_at(fd_of(file), buffer, size, offset));
    return count_bytes(TRAFFIC_read, path, done);
}

static int on_write(const char *path, const char *buffer, size_t size, off_t offset,
                    struct fuse_file_info *file)
{
    int done = METERED_CALL(write, path, pwrite(fd_of(file), buffer, size, offset));

    return count_bytes(TRAFFIC_write, path, done);
}

static int on_statfs(const char *path, struct statvfs *st)
{
    return METERED_CALL(statfs, "/", fstatvfs(meter.root, st));
}

static int close_copy(int fd)
{
    int copy = dup(fd);

    return result(copy < 0 ? copy : close(copy));
}

/* NFS writes back, and reports a full disk, at every close. */
static int on_flush(const char *path, struct fuse_file_info *file)
{
    if (!handle_of(file)->writes)
        return 0;
    return JUDGED(referee_ask(meter.config->referee, "close", shown(path), NULL),
                  close_copy(fd_of(file)));
}

static int on_release(const char *path, struct fuse_file_info *file)
{
    auto_free struct handle *handle = handle_of(file);

    pthread_mutex_lock(&meter.lock);
    LIST_REMOVE(handle, link);
    pthread_mutex_unlock(&meter.lock);
    return result(close(handle->fd));
}

static int on_fsync(const char *path, int data_only, struct fuse_file_info *file)
{
    return METERED_CALL(fsync, path, data_only ? fdatasync(fd_of(file)) : fsync(fd_of(file)));
}

static int open_directory(const char *path)
{
    return result(openat(meter.root, relative(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

static int on_fsyncdir(const char *path, int data_only, struct fuse_file_info *file)
{
    auto_close int fd = open_directory(path);

    return fd < 0 ? fd
                  : JUDGED(referee_ask(meter.config->referee, "fsyncdir", shown(path), NULL),
                           result(fsync(fd)));
}

static int list(const char *path, void *buffer, fuse_fill_dir_t fill)
{
    int fd = path ? open_directory(path) : -ENOENT;

    if (fd < 0)
        return fd;
    DIR *directory = must(fdopendir(fd));
    for (struct dirent *entry; (errno = 0, entry = readdir(directory));) {
        struct stat st = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
        fill(buffer, entry->d_name, &st, 0, 0);
    }
    int rc = -errno;
    closedir(directory);
    return rc;
}

static int on_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags)
{
    return METERED(readdir, path, list(path, buffer, fill));
}

/* Each handle locks with its own descriptor. libfuse unlocks at every close, in the name of whoever
 * closes, which must not release a lock that belongs to the open file. */
static int on_lock(const char *path, struct fuse_file_info *file, int command, struct flock *lock)
{
    struct handle *handle = handle_of(file);
    struct flock ours = *lock;

    ours.l_pid = 0;
    if (command == F_GETLK) {
        int rc = result(fcntl(handle->fd, F_OFD_GETLK, &ours));
        *lock = ours;
        lock->l_pid = 0;
        return rc;
    }
    if (lock->l_type != F_UNLCK)
        handle->lock_owner = file->lock_owner;
    else if (handle->lock_owner != file->lock_owner)
        return 0;
    return result(fcntl(handle->fd, command == F_SETLKW ? F_OFD_SETLKW : F_OFD_SETLK, &ours));
}

static int on_flock(const char *path, struct fuse_file_info *file, int operation)
{
    return result(flock(fd_of(file), operation));
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
    config->use_ino = config->hard_remove = 1;
    config->entry_timeout = config->attr_timeout = (double)meter.config->cache / SECOND;
    config->negative_timeout = 0;
    return NULL;
}

static const struct fuse_operations operations = {
    .init = on_init,
    .getattr = on_getattr,
    .readlink = on_readlink,
    .mknod = on_mknod,
    .mkdir = on_mkdir,
    .unlink = on_unlink,
    .rmdir = on_rmdir,
    .symlink = on_symlink,
    .rename = on_rename,
    .link = on_link,
    .chmod = on_chmod,
    .chown = on_chown,
    .utimens = on_utimens,
    .truncate = on_truncate,
    .open = on_open,
    .create = on_create,
    .read = on_read,
    .write = on_write,
    .statfs = on_statfs,
    .flush = on_flush,
    .release = on_release,
    .fsync = on_fsync,
    .fsyncdir = on_fsyncdir,
    .readdir = on_readdir,
    .lock = on_lock,
    .flock = on_flock,
};

#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 18)
#define OPCODE_STATX 52

/* A libfuse that was built without statx never answers that request. Refused, it is not sent
 * again. */
static ssize_t receive(int device, void *buffer, size_t size, void *context)
{
    const struct fuse_in_header *in = buffer;
    ssize_t got;

    while ((got = read(device, buffer, size)) > 0 && in->opcode == OPCODE_STATX) {
        struct fuse_out_header out = {sizeof out, -ENOSYS, in->unique};
        if (write(device, &out, sizeof out) < 0 && errno != ENOENT)
            return -1;
    }
    return got;
}

static ssize_t reply(int device, struct iovec *parts, int count, void *context)
{
    return writev(device, parts, count);
}

static void refuse_statx(struct fuse_session *session)
{
    static const struct fuse_custom_io io = {.read = receive, .writev = reply};

    fuse_session_custom_io(session, &io, fuse_session_fd(session));
}
#else
static void refuse_statx(struct fuse_session *session)
{
}
#endif

static int attach(const char *mountpoint)
{
    struct fuse_args args = FUSE_ARGS_INIT(0, NULL);

    fuse_opt_add_arg(&args, "stagefs");
    fuse_opt_add_arg(&args, "-ofsname=meter,subtype=stagefs-meter");
    if (meter.config->mount_options) {
        fuse_opt_add_arg(&args, "-o");
        fuse_opt_add_arg(&args, meter.config->mount_options);
    }
    meter.fuse = fuse_new(&args, &operations, sizeof operations, NULL);
    fuse_opt_free_args(&args);
    if (meter.fuse && !fuse_mount(meter.fuse, mountpoint))
        return 0;
    if (meter.fuse)
        fuse_destroy(meter.fuse);
    return -EIO;
}

int meter_mount(const struct meter_config *config, struct why *why)
{
    auto_close int root = open(config->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (root < 0)
        return why_set(why, -errno, "cannot open the directory %s: %m", config->directory);
    auto_free char *mountpoint = realpath(config->mountpoint, NULL);
    auto_close int point = mountpoint ? open(mountpoint, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    if (point < 0)
        return why_set(why, -errno, "cannot mount on %s: %m; give a directory that exists",
                       config->mountpoint);
    auto_free char *directory = realpath(config->directory, NULL);
    if (directory && strcmp(directory, mountpoint) && path_within(mountpoint + 1, directory + 1))
        return why_set(why, -EINVAL,
                       "%s lies inside %s, so the meter would wait for itself; "
                       "mount it elsewhere",
                       mountpoint, directory);
    int rc = throttle_open(root, config->latency, config->max_ops, &meter.throttle, why);
    if (rc < 0)
        return rc;
    meter.config = config;
    rc = attach(mountpoint);
    if (rc < 0) {
        throttle_close(meter.throttle);
        return why_set(why, rc, "cannot mount on %s; 'stagefs doctor' checks access to FUSE",
                       mountpoint);
    }
    meter.root = TAKE_FD(root);
    return 0;
}

static void loop(void)
{
#if FUSE_USE_VERSION >= 312
    struct fuse_loop_config *threads = must(fuse_loop_cfg_create());

    fuse_loop_cfg_set_max_threads(threads, MOST_THREADS);
    fuse_loop_mt(meter.fuse, threads);
    fuse_loop_cfg_destroy(threads);
#else
    fuse_loop_mt(meter.fuse, &(struct fuse_loop_config){.max_idle_threads = MOST_THREADS});
#endif
}

/* Before 3.18, libfuse's loop sleeps through a signal that comes just before it waits. The alarm
 * wakes it again. */
static void on_signal(int number)
{
    fuse_exit(meter.fuse);
    alarm(1);
}

/* What the caller has ignored, as nohup does, stays ignored. */
static void handle_signals(void (*handler)(int))
{
    static const int ending[] = {SIGHUP, SIGINT, SIGTERM, SIGALRM};
    struct sigaction before;

    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < COUNT(ending); i++)
        if (!sigaction(ending[i], NULL, &before) && before.sa_handler != SIG_IGN)
            sigaction(ending[i], &(struct sigaction){.sa_handler = handler}, NULL);
}

json_t *meter_serve(bool foreground)
{
    struct fuse_session *session = fuse_get_session(meter.fuse);
    struct rlimit files;

    umask(0);
    refuse_statx(session);
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    handle_signals(on_signal);
    if (!fuse_daemonize(foreground))
        loop();
    handle_signals(SIG_IGN);
    fuse_unmount(meter.fuse);
    fuse_destroy(meter.fuse);
    for (struct handle *handle = LIST_FIRST(&meter.handles), *next; handle; handle = next) {
        next = LIST_NEXT(handle, link);
        close(handle->fd);
        free(handle);
    }
    close(meter.root);

    json_t *counts = counts_json();
    throttle_close(meter.throttle);
    return counts;
}
