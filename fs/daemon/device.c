#include "fs/daemon/device.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "util/cleanup.h"
#include "util/text.h"

static int open_device(struct why *why)
{
    int fd = open("/dev/fuse", O_RDWR | O_CLOEXEC), error = errno;

    if (fd >= 0)
        return fd;
    return why_set(why, -error, "cannot open /dev/fuse: %s; %s", strerror(error),
                   error == EACCES
                       ? "ask an administrator to make it readable and writable (mode 0666)"
                       : "ask an administrator to run 'modprobe fuse', or start the container "
                         "with --device /dev/fuse");
}

int device_check(struct why *why)
{
    auto_close int fd = open_device(why);

    return fd < 0 ? fd : 0;
}

bool device_privileged(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct data[_LINUX_CAPABILITY_U32S_3];

    return !syscall(SYS_capget, &header, data) && data[0].effective & CAP_TO_MASK(CAP_SYS_ADMIN);
}

int device_mount(const char *source, const char *mountpoint, bool allow_other, struct why *why)
{
    auto_close int fd = open_device(why);

    if (fd < 0)
        return fd;
    auto_free char *options =
        text_format("fd=%d,rootmode=40000,user_id=%u,group_id=%u,default_permissions%s", fd,
                    getuid(), getgid(), allow_other ? ",allow_other" : "");
    if (mount(source, mountpoint, "fuse.stagefs", MS_NOSUID | MS_NODEV, options) < 0)
        return why_set(why, -errno, "cannot mount on %s: %s", mountpoint, strerror(errno));
    return TAKE_FD(fd);
}

static int write_line(const char *path, const char *line)
{
    auto_close int fd = open(path, O_WRONLY | O_CLOEXEC);

    return fd < 0 || write(fd, line, strlen(line)) < 0 ? -errno : 0;
}

static int enter_user_namespace(void)
{
    auto_free char *uids = text_format("%u %u 1", getuid(), getuid());
    auto_free char *gids = text_format("%u %u 1", getgid(), getgid());
    int rc = unshare(CLONE_NEWUSER) < 0 ? -errno : write_line("/proc/self/setgroups", "deny");

    if (!rc)
        rc = write_line("/proc/self/uid_map", uids);
    return rc ? rc : write_line("/proc/self/gid_map", gids);
}

int device_mount_apart(const char *source, const char *mountpoint, bool allow_other,
                       struct why *why)
{
    int rc = device_privileged() ? 0 : enter_user_namespace();

    /* As a slave, the namespace still sees what an automounter mounts later. */
    if (!rc && (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0))
        rc = -errno;
    if (rc < 0)
        return why_set(why, rc,
                       "cannot make a mount namespace: %s; an administrator can allow user "
                       "namespaces (sysctl user.max_user_namespaces)",
                       strerror(-rc));
    return device_mount(source, mountpoint, allow_other, why);
}

/* Returns whether the child exited with 0. */
static bool succeeded(pid_t child)
{
    int status;

    return child > 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && !status;
}

int device_probe_apart(struct why *why)
{
    struct why *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (shared == MAP_FAILED)
        abort();
    why_set(shared, 0, "cannot start a process; raise 'ulimit -u'");
    pid_t child = fork();
    if (!child)
        _exit(device_mount_apart("probe", "/proc", false, shared) < 0);
    int rc = succeeded(child) ? 0 : why_set(why, -EPERM, "%s", shared->text);
    munmap(shared, sizeof *shared);
    return rc;
}

int device_unmount(const char *mountpoint, struct why *why)
{
    char *argv[] = {"fusermount3", "-u", "-z", "-q", "--", (char *)mountpoint, NULL};
    pid_t child;

    if (!umount2(mountpoint, MNT_DETACH | UMOUNT_NOFOLLOW))
        return 0;
    int error = errno;
    if (error == EPERM && !posix_spawnp(&child, argv[0], NULL, NULL, argv, environ) &&
        succeeded(child))
        return 0;
    return why_set(why, -error, "cannot unmount %s: %s; its owner can run 'fusermount3 -uz' on it",
                   mountpoint, strerror(error));
}
