/* Makes a trapped call in its caller's stead. Whatever is in doubt is passed back to the kernel,
 * which also knows the right error for a bad path or address.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <linux/openat2.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/xattr.h>

#include "daemon/mounts/mounts.h"
#include "daemon/proxy/internal.h"
#include "util/cleanup.h"
#include "util/text.h"

#define RESOLVE_TRIES 8
#define OWN_DESCRIPTORS "/proc/self/fd/"

static int64_t result_of(int64_t rc)
{
    return rc < 0 ? -errno : rc;
}

static struct iovec remote(uint64_t address, size_t size)
{
    return (struct iovec){(void *)(uintptr_t)address, size}; // NOLINT(performance-no-int-to-ptr)
}

/* Returns how much could be read. */
static size_t copy_in(const struct trapped *call, uint64_t address, void *buffer, size_t size)
{
    struct iovec ours = {buffer, size}, theirs = remote(address, size);
    ssize_t n = process_vm_readv((pid_t)call->notice.pid, &ours, 1, &theirs, 1, 0);

    return n < 0 ? 0 : n;
}

static bool copy_text(const struct trapped *call, uint64_t address, char *text, size_t room)
{
    return memchr(text, 0, copy_in(call, address, text, room));
}

/* Otherwise its pid may be another process's by now. */
static bool still_waits(const struct trapped *call)
{
    return !ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->notice.id);
}

static int64_t copy_out(const struct trapped *call, uint64_t address, void *buffer, size_t size,
                        int64_t result)
{
    struct iovec ours = {buffer, size}, theirs = remote(address, size);

    return still_waits(call) && process_vm_writev((pid_t)call->notice.pid, &ours, 1, &theirs, 1,
                                                  0) == (ssize_t)size
               ? result
               : TRAPPED_PASS;
}

/* The kernel gives EAGAIN if anything on the node was renamed during a lookup of "..". */
static int resolve(int at, const char *path, bool follow, uint64_t scope)
{
    struct open_how how = {.flags = O_PATH | O_CLOEXEC | (follow ? 0 : O_NOFOLLOW),
                           .resolve = scope | RESOLVE_NO_MAGICLINKS};
    int fd = -EAGAIN;

    for (int tries = 0; fd == -EAGAIN && tries < RESOLVE_TRIES; tries++)
        fd = (int)result_of(syscall(SYS_openat2, at, path, &how, sizeof how));
    return fd;
}

/* In the caller's mount namespace, where a path may lead to another file than in the proxy's. */
static int resolve_from_root(const struct trapped *call, const char *path, bool follow)
{
    auto_free char *link = text_format("/proc/%u/root", call->notice.pid);
    auto_close int root = open(link, O_PATH | O_CLOEXEC);

    return resolve(root, path, follow, RESOLVE_IN_ROOT);
}

/* Its device and inode number, without a request to its filesystem; zeros for a bad descriptor. */
static struct stat identify(int fd)
{
    struct statx st = {0};

    statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &st);
    return (struct stat){.st_dev = makedev(st.stx_dev_major, st.stx_dev_minor),
                         .st_ino = st.stx_ino};
}

static int resolve_from(const struct trapped *call, int at, const char *path, bool follow)
{
    auto_free char *link = at == AT_FDCWD ? text_format("/proc/%u/cwd", call->notice.pid)
                                          : text_format("/proc/%u/fd/%d", call->notice.pid, at);
    auto_close int start = open(link, O_PATH | O_CLOEXEC);

    if (start < 0 || !*path)
        return TAKE_FD(start);
    int fd = resolve(start, path, follow, RESOLVE_BENEATH);
    if (fd != -EXDEV)
        return fd;
    /* The path leaves its directory, so it needs the caller's root. */
    auto_free char *directory = path_of_link(link);
    auto_close int again = directory ? resolve_from_root(call, directory, true) : -1;
    struct stat first = identify(start), second = identify(again);
    if (again < 0 || first.st_dev != second.st_dev || first.st_ino != second.st_ino)
        return -ESTALE;
    auto_free char *whole = text_format("%s/%s", directory, path);
    return resolve_from_root(call, whole, follow);
}

/* Returns an O_PATH descriptor of the file that the call is about. */
static int open_subject(const struct trapped *call, const struct trap *trap)
{
    const __u64 *arguments = call->notice.data.args;
    int at = trap->fd == ABSENT ? AT_FDCWD : (int)arguments[trap->fd];
    int flags = trap->flags == ABSENT ? 0 : (int)arguments[trap->flags];
    int known = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH |
                (trap->kind == TRAP_CHOWN ? 0 : AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE);
    bool follow = !trap->no_follow && !(flags & AT_SYMLINK_NOFOLLOW);
    char path[PATH_MAX], *rest;

    if (trap->path == ABSENT)
        return at < 0 ? -EBADF : resolve_from(call, at, "", true);
    if (flags & ~known || !copy_text(call, arguments[trap->path], path, sizeof path) ||
        (!*path && !(flags & AT_EMPTY_PATH)))
        return -EINVAL;
    /* Libraries reach a directory's files this way where a call has no form with a descriptor. */
    if (!strncmp(path, OWN_DESCRIPTORS, strlen(OWN_DESCRIPTORS))) {
        const char *number = path + strlen(OWN_DESCRIPTORS);
        long fd = strtol(number, &rest, 10);
        if (rest > number && fd >= 0 && fd <= INT_MAX && (*rest ? *rest == '/' && rest[1] : follow))
            return resolve_from(call, (int)fd, rest + !!*rest, follow);
    }
    return *path == '/' ? resolve_from_root(call, path, follow)
                        : resolve_from(call, at, path, follow);
}

static int64_t change_owner(const struct trapped *call, int fd, uid_t uid, gid_t gid)
{
    int64_t rc = result_of(fchownat(fd, "", uid, gid, AT_EMPTY_PATH));

    if (rc == -EPERM && uid == getuid() && gid == call->proxy->overflow && !call->proxy->stats)
        call->proxy->lost_groups++;
    return rc;
}

/* `arguments` are the name, the value, its size and the flags. */
static int64_t use_acl(const struct trapped *call, int fd, const char *name, bool set,
                       const __u64 *arguments)
{
    auto_free char *path = text_format(OWN_DESCRIPTORS "%d", fd);
    size_t size = arguments[2];

    if (!size || size > XATTR_SIZE_MAX)
        return TRAPPED_PASS;
    auto_free char *value = must(malloc(size));
    if (set)
        return copy_in(call, arguments[1], value, size) == size && still_waits(call)
                   ? result_of(setxattr(path, name, value, size, (int)arguments[3]))
                   : TRAPPED_PASS;
    int64_t length = result_of(getxattr(path, name, value, size));
    return length < 0 ? length : copy_out(call, arguments[1], value, length, length);
}

/* Files of the user's other groups still show the overflow group, so that stays in the list: Perl's
 * -w, for one, compares the two. */
static int64_t list_groups(const struct trapped *call, int room, uint64_t address)
{
    int count = getgroups(0, NULL);
    auto_free gid_t *groups = must(calloc(count + 1, sizeof *groups));
    bool hidden = false, listed = false;

    count = getgroups(count, groups);
    for (int i = 0; i < count; i++) {
        hidden |= groups[i] != getgid();
        listed |= groups[i] == call->proxy->overflow;
    }
    if (!hidden)
        return TRAPPED_PASS;
    if (!listed && !call->proxy->stats)
        groups[count++] = call->proxy->overflow;
    if (room < count)
        return room ? -EINVAL : count;
    return copy_out(call, address, groups, count * sizeof *groups, count);
}

int64_t trapped_make(const struct trapped *call)
{
    const struct trap *trap = trap_find(call->notice.data.nr);
    const __u64 *rest = call->notice.data.args + trap->rest;
    bool acl = trap->kind == TRAP_SET_ACL || trap->kind == TRAP_GET_ACL;
    char name[XATTR_NAME_MAX + 1] = "";
    struct statx extended;
    struct stat st;

    if (trap->kind == TRAP_GROUPS)
        return list_groups(call, (int)rest[0], rest[1]);
    if (acl && (!copy_text(call, rest[0], name, sizeof name) ||
                (strcmp(name, "system.posix_acl_access") != 0 &&
                 strcmp(name, "system.posix_acl_default") != 0)))
        return TRAPPED_PASS;
    auto_close int fd = open_subject(call, trap);
    /* In /proc, "self" would be the proxy. */
    if (fd < 0 || identify(fd).st_dev == call->proxy->proc || !still_waits(call))
        return TRAPPED_PASS;
    if (acl)
        return use_acl(call, fd, name, trap->kind == TRAP_SET_ACL, rest);
    if (trap->kind == TRAP_CHOWN)
        return change_owner(call, fd, (uid_t)rest[0], (gid_t)rest[1]);
    if (trap->kind == TRAP_STAT)
        return fstat(fd, &st) < 0 ? TRAPPED_PASS : copy_out(call, rest[0], &st, sizeof st, 0);
    int flags = AT_EMPTY_PATH | ((int)call->notice.data.args[trap->flags] & AT_STATX_SYNC_TYPE);
    return statx(fd, "", flags, (unsigned)rest[0], &extended) < 0
               ? TRAPPED_PASS
               : copy_out(call, rest[1], &extended, sizeof extended, 0);
}
