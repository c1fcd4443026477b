/* The system under a daemon: clocks, identity, the log, and its files, which are real. A crash
 * does what the kernel does for a killed process: it closes them, and keeps what was written.
 */
#include <dirent.h>
#include <fcntl.h>
#include <lmdb.h>
#include <stdarg.h>
#include <stdio.h>

#include "tests/sim/kernel.h"
#include "tests/sim/wrap.h"
#include "util/process.h"

#define EPOCH (INT64_C(1700000000) * SECOND)
#define MOST_FILES 1024

static struct host *owners[MOST_FILES];
static struct {
    MDB_env *env;
    MDB_txn *txn;
} databases[MOST_HOSTS];

int64_t sim_wall(void)
{
    return EPOCH + (sim_now += MICROSECOND);
}

WRAP(int, clock_gettime, clockid_t clock, struct timespec *time)
{
    *time = clock_to_timespec(sim_wall() - (clock == CLOCK_REALTIME ? 0 : EPOCH));
    return 0;
}

WRAP(ssize_t, getrandom, void *buffer, size_t size, unsigned flags)
{
    for (size_t i = 0; i < size; i++)
        ((unsigned char *)buffer)[i] = random_below(256);
    return (ssize_t)size;
}

WRAP(int, gethostname, char *name, size_t size)
{
    snprintf(name, size, "%s", thread_host()->name);
    return 0;
}

WRAP(uid_t, geteuid, void)
{
    return 0;
}

WRAP(pid_t, getpid, void)
{
    return thread_host() ? (pid_t)thread_host()->crashes + 1 : REAL(getpid)();
}

/* It is only asked whether an earlier daemon still runs. */
WRAP(int, kill, pid_t pid, int signal)
{
    if (!thread_host())
        return REAL(kill)(pid, signal);
    errno = ESRCH;
    return pid == getpid() ? 0 : -1;
}

WRAP(int, process_read, pid_t pid, struct process *process)
{
    thread_switch();
    *process = (struct process){.parent = kernel_parent_of(pid)};
    return 0;
}

__attribute__((format(printf, 2, 3))) void __wrap_log_at(enum log_level, const char *, ...);
WRAP(void, log_at, enum log_level level, const char *format, ...)
{
    char text[256];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    REQUIRE(level != LEVEL_ERROR, "6 (state)", "the daemon logs an error: %s", text);
    thread_host()->conflicts_logged += !!strstr(text, "conflict at ");
    event("log: %s", text);
    REQUIRE(!strstr(text, "conflict at w"), "7 (conflict)", "nobody else writes there: %s", text);
}

WRAP(int, fstatvfs64, int fd, struct statvfs *st)
{
    const uint64_t blocks = 1U << 24;

    *st = (struct statvfs){.f_bsize = 4096,
                           .f_frsize = 4096,
                           .f_blocks = blocks,
                           .f_bfree = blocks,
                           .f_bavail = blocks};
    return 0;
}

/* The kernel has used its own clock. */
static void set_mtime(int fd)
{
    futimens(fd, (struct timespec[2]){{.tv_nsec = UTIME_OMIT}, clock_to_timespec(sim_wall())});
}

WRAP(int, openat64, int dir, const char *path, int flags, mode_t mode)
{
    if (flags & O_CREAT)
        crash_point(RARE_crash_at_body);
    int fd = REAL(openat64)(dir, path, flags, mode);
    if (fd < 0)
        return fd;
    REQUIRE(fd < MOST_FILES, "8 (progress)", "descriptors leak");
    owners[fd] = thread_host();
    if (flags & O_CREAT) {
        set_mtime(fd);
        crash_point(RARE_crash_at_body);
    }
    return fd;
}

WRAP(int, memfd_create, const char *name, unsigned flags)
{
    int fd = REAL(memfd_create)(name, flags);

    REQUIRE(fd >= 0 && fd < MOST_FILES, "8 (progress)", "descriptors leak");
    owners[fd] = thread_host();
    return fd;
}

WRAP(int, open64, const char *path, int flags, mode_t mode)
{
    return openat(AT_FDCWD, path, flags, mode);
}

WRAP(int, close, int fd)
{
    if (fd >= 0 && fd < MOST_FILES)
        owners[fd] = NULL;
    return REAL(close)(fd);
}

WRAP(int, closedir, DIR *dir)
{
    owners[dirfd(dir)] = NULL;
    return REAL(closedir)(dir);
}

#define CHANGE_BODY(fd, call)                                                                      \
    ({                                                                                             \
        crash_point(RARE_crash_at_body);                                                           \
        __auto_type result = (call);                                                               \
        if (result >= 0)                                                                           \
            set_mtime(fd);                                                                         \
        crash_point(RARE_crash_at_body);                                                           \
        result;                                                                                    \
    })

WRAP(ssize_t, pwrite64, int fd, const void *bytes, size_t size, off_t offset)
{
    return CHANGE_BODY(fd, REAL(pwrite64)(fd, bytes, size, offset));
}

WRAP(int, ftruncate64, int fd, off_t size)
{
    return CHANGE_BODY(fd, REAL(ftruncate64)(fd, size));
}

WRAP(int, fallocate64, int fd, int mode, off_t offset, off_t size)
{
    return CHANGE_BODY(fd, REAL(fallocate64)(fd, mode, offset, size));
}

WRAP(ssize_t, pread64, int fd, void *buffer, size_t size, off_t offset)
{
    thread_switch();
    return REAL(pread64)(fd, buffer, size, offset);
}

WRAP(int, unlinkat, int dir, const char *path, int flags)
{
    crash_point(RARE_crash_at_unlink);
    int rc = REAL(unlinkat)(dir, path, flags);
    crash_point(RARE_crash_at_unlink);
    return rc;
}

WRAP(int, renameat, int dir, const char *from, int new_dir, const char *to)
{
    crash_point(RARE_crash_at_unlink);
    int rc = REAL(renameat)(dir, from, new_dir, to);
    crash_point(RARE_crash_at_unlink);
    return rc;
}

WRAP(int, mdb_txn_begin, MDB_env *env, MDB_txn *parent, unsigned flags, MDB_txn **txn)
{
    int rc = REAL(mdb_txn_begin)(env, parent, flags, txn);

    databases[thread_host()->index].env = env;
    databases[thread_host()->index].txn = rc ? NULL : *txn;
    return rc;
}

WRAP(int, mdb_txn_commit, MDB_txn *txn)
{
    crash_point(RARE_crash_at_commit);
    databases[thread_host()->index].txn = NULL;
    int rc = REAL(mdb_txn_commit)(txn);
    crash_point(RARE_crash_at_commit);
    return rc;
}

WRAP(void, mdb_txn_abort, MDB_txn *txn)
{
    databases[thread_host()->index].txn = NULL;
    REAL(mdb_txn_abort)(txn);
}

WRAP(void, mdb_env_close, MDB_env *env)
{
    databases[thread_host()->index].env = NULL;
    REAL(mdb_env_close)(env);
}

void crash_point(enum rare kind)
{
    struct host *host = thread_host();

    thread_switch();
    if (!host || setup.calm || !host->fuse || --host->fuse)
        return;
    event("CRASH");
    NOTE(crash);
    tally->rare[kind]++;
    if (!host->stage)
        NOTE(crash_in_recovery);
    if (databases[host->index].txn)
        mdb_txn_abort(databases[host->index].txn);
    if (databases[host->index].env)
        mdb_env_close(databases[host->index].env);
    for (int fd = 0; fd < MOST_FILES; fd++)
        if (owners[fd] == host)
            close(fd);
    host->stage = NULL;
    host->crashes++;
    host->barriers = host->waiting = host->releases = 0;
    host->over_quota = false;
    thread_wake(host);
    threads_kill(host);
}
