/* Files that are read, changed and locked in place. A lock belongs to its descriptor. */
#include <fcntl.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"
#include "util/text.h"

struct direct {
    struct origin_direct base;
    struct dir *dir;
    int fd;
    char *path; /* that it was opened by, for the trace */
};

/* Makes a system call on the file as one request, and as origin_user. */
#define DIRECT_REQUEST(file, kind, call)                                                           \
    ({                                                                                             \
        auto_dir_name at_ = NO_DIR_NAME;                                                           \
        use(file, &at_) ?: REQUEST(&at_, kind, call);                                              \
    })

static struct direct *direct_of(struct origin_direct *file)
{
    return (struct direct *)file;
}

static int fd_of(struct origin_direct *file)
{
    return direct_of(file)->fd;
}

static struct traffic *traffic_of(struct origin_direct *file)
{
    return direct_of(file)->dir->origin.traffic;
}

static int use(struct origin_direct *file, struct dir_name *at)
{
    int rc = dir_user_begin();

    *at = (struct dir_name){direct_of(file)->dir, -1, .path = direct_of(file)->path,
                            .began_user = rc > 0};
    return rc < 0 ? rc : 0;
}

/* The caller has been let in already. So a file of ours that its mode keeps from us, as when a
 * program makes it read-only from the start, is opened up for the moment. */
static int open_again(const struct dir_name *at, int fd, int access)
{
    struct fd_path path = dir_fd_path(fd);
    struct origin_stat st;
    int other = REQUEST(at, TRAFFIC_open, open(path.text, access | O_CLOEXEC));

    if (other != -EACCES || dir_name_fstat(at, fd, FRESH, &st) || st.version.uid != dir_user_uid())
        return other;
    const uint32_t mode = st.version.mode;
    if (dir_set_mode(at, fd, mode | S_IRUSR | S_IWUSR, &st.version) < 0)
        return -EACCES;
    auto_close int opened = REQUEST(at, TRAFFIC_open, open(path.text, access | O_CLOEXEC));
    int rc = dir_set_mode(at, fd, mode, &st.version);
    return rc < 0 ? rc : TAKE_FD(opened);
}

static struct origin_direct *wrap(const struct origin_direct_ops *ops, const struct dir_name *at,
                                  int fd)
{
    struct direct *file = NEW(struct direct);

    *file = (struct direct){{ops}, at->dir, fd, must(strdup(at->path))};
    return &file->base;
}

static int direct_reopen(struct origin_direct *file, int access, struct origin_direct **other)
{
    auto_dir_name at = NO_DIR_NAME;
    int fd = use(file, &at) ?: open_again(&at, fd_of(file), access);

    if (fd < 0)
        return fd == DIR_BAD_HANDLE ? -ESTALE : fd;
    *other = wrap(file->ops, &at, fd);
    return 0;
}

static int direct_read(struct origin_direct *file, void *buffer, size_t size, uint64_t offset)
{
    traffic_bytes(traffic_of(file), TRAFFIC_read, size);
    return DIRECT_REQUEST(file, TRAFFIC_read, pread(fd_of(file), buffer, size, (off_t)offset));
}

static int direct_write(struct origin_direct *file, const void *bytes, size_t size, uint64_t offset)
{
    const struct iovec all = {(void *)bytes, size};
    bool append = offset == DIRECT_APPEND;

    traffic_bytes(traffic_of(file), TRAFFIC_write, size);
    return DIRECT_REQUEST(
        file, TRAFFIC_write,
        pwritev2(fd_of(file), &all, 1, append ? 0 : (off_t)offset, append ? RWF_APPEND : 0));
}

static int direct_resize(struct origin_direct *file, uint64_t size)
{
    return DIRECT_REQUEST(file, TRAFFIC_setattr, ftruncate(fd_of(file), (off_t)size));
}

static int direct_allocate(struct origin_direct *file, int mode, uint64_t offset, uint64_t size)
{
    return DIRECT_REQUEST(file, TRAFFIC_write,
                          fallocate(fd_of(file), mode, (off_t)offset, (off_t)size));
}

static int direct_sync(struct origin_direct *file)
{
    return DIRECT_REQUEST(file, TRAFFIC_fsync, fsync(fd_of(file)));
}

static int direct_stat(struct origin_direct *file, struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;

    return use(file, &at) ?: dir_name_fstat(&at, fd_of(file), FRESH, st);
}

/* The option, if any, with which the client keeps such locks to itself. */
static const char *local_locking(const struct mntent *mount, bool flock)
{
    const char *const options[] = {"localflock", "nolock", "local_lock=all",
                                   flock ? "local_lock=flock" : "local_lock=posix"};

    for (size_t i = 0; i < COUNT(options); i++)
        if (hasmntopt(mount, options[i]))
            return options[i];
    return NULL;
}

/* Goes by the last mount that holds the origin's path, but for those of stagefs over it. */
static const char *find_local_locking(const struct dir *dir, bool flock)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    const char *option = NULL;
    struct mntent mount;
    size_t longest = 0;
    char line[8192];

    while (table && getmntent_r(table, &mount, line, sizeof line)) {
        size_t length = strlen(mount.mnt_dir);
        if (length < longest || !path_within(dir->origin.name + 1, mount.mnt_dir + 1) ||
            !strcmp(mount.mnt_type, "fuse.stagefs"))
            continue;
        longest = length;
        option = local_locking(&mount, flock);
    }
    if (table)
        endmntent(table);
    return option;
}

static int check_locks_reach(struct dir *dir, bool flock)
{
    const char *option = dir->locks_reach[flock] ? NULL : find_local_locking(dir, flock);

    dir->locks_reach[flock] = !option;
    return option
               ? why_set(origin_detail(), -ENOLCK,
                         "the origin is mounted with '%s', so its locks stay on this host", option)
               : 0;
}

static int lock_result(int rc)
{
    if (dir_unsupported(rc))
        return why_set(origin_detail(), -ENOLCK,
                       "the origin has no file locks; on Lustre, mount it with -o flock");
    return rc == -EACCES ? -EAGAIN : rc == DIR_BAD_HANDLE ? -ESTALE : rc;
}

static struct flock region_of(const struct file_lock *lock)
{
    return (struct flock){
        .l_type = (short)lock->type,
        .l_whence = SEEK_SET,
        .l_start = (off_t)lock->start,
        .l_len = lock->last == LOCK_TO_END ? 0 : (off_t)(lock->last - lock->start + 1)};
}

static int direct_lock(struct origin_direct *file, const struct file_lock *lock, bool wait)
{
    int how = lock->type == F_UNLCK ? LOCK_UN : lock->type == F_RDLCK ? LOCK_SH : LOCK_EX;
    struct flock region = region_of(lock);
    auto_dir_name at = NO_DIR_NAME;
    int rc = check_locks_reach(direct_of(file)->dir, lock->flock) ?: use(file, &at);

    if (rc)
        return rc;
    int64_t began = traffic_begin(traffic_of(file), TRAFFIC_open);
    /* How long another holds a lock says nothing of how fast the origin answers. */
    if (wait)
        traffic_end(traffic_of(file), TRAFFIC_open, began, at.path);
    rc = lock->flock ? flock(fd_of(file), how | (wait ? 0 : LOCK_NB))
                     : fcntl(fd_of(file), wait ? F_OFD_SETLKW : F_OFD_SETLK, &region);
    if (!wait)
        traffic_end(traffic_of(file), TRAFFIC_open, began, at.path);
    return rc < 0 ? lock_result(dir_error(errno)) : 0;
}

static int direct_test(struct origin_direct *file, struct file_lock *lock)
{
    struct flock region = region_of(lock);
    int rc = check_locks_reach(direct_of(file)->dir, false)
                 ?: DIRECT_REQUEST(file, TRAFFIC_open, fcntl(fd_of(file), F_OFD_GETLK, &region));

    if (rc)
        return lock_result(rc);
    *lock = (struct file_lock){region.l_type, false, region.l_start,
                               region.l_len ? (uint64_t)region.l_start + region.l_len - 1
                                            : LOCK_TO_END};
    return 0;
}

static void direct_close(struct origin_direct *file)
{
    close(fd_of(file));
    free(direct_of(file)->path);
    free(file);
}

int dir_open_direct(struct origin *origin, const char *path, uint64_t id, int access,
                    struct origin_direct **file)
{
    static const struct origin_direct_ops ops = {
        direct_reopen, direct_read, direct_write, direct_resize, direct_allocate,
        direct_sync,   direct_stat, direct_lock,  direct_test,   direct_close};
    auto_dir_name at = NO_DIR_NAME;
    struct origin_stat st;
    int rc = dir_name_find(origin, path, &at);

    if (rc < 0)
        return rc;
    int opened = dir_name_open(&at, access, 0);
    auto_close int held = opened == -EACCES ? dir_name_hold(&at) : opened;
    rc = held < 0 ? held : dir_name_fstat(&at, held, CACHED, &st);
    if (rc < 0)
        return rc == DIR_BAD_HANDLE ? -ESTALE : rc;
    if (!S_ISREG(st.version.mode) || !version_same_id(&st.version, &(struct version){id}))
        return -ESTALE;
    int fd = opened == -EACCES ? open_again(&at, held, access) : TAKE_FD(held);
    if (fd < 0)
        return fd;
    *file = wrap(&ops, &at, fd);
    return 0;
}
