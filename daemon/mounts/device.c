#include "daemon/mounts/mounts.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "util/cleanup.h"
#include "util/text.h"

int device_open(struct why *why)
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
    auto_close int fd = device_open(why);

    return fd < 0 ? fd : 0;
}

bool device_privileged(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct data[_LINUX_CAPABILITY_U32S_3];

    return !syscall(SYS_capget, &header, data) && data[0].effective & CAP_TO_MASK(CAP_SYS_ADMIN);
}

int device_mount(int device, const char *source, const char *mountpoint, bool allow_other,
                 bool kernel_checks, struct why *why)
{
    /* Checked and mounted through one descriptor, so that it cannot be swapped in between. */
    auto_close int fd = open(mountpoint, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    auto_free char *target = text_format("/proc/self/fd/%d", fd);
    auto_free char *options =
        text_format("fd=%d,rootmode=40000,user_id=%u,group_id=%u%s%s", device, getuid(), getgid(),
                    kernel_checks ? ",default_permissions" : "", allow_other ? ",allow_other" : "");
    int rc = fd < 0 ? -errno : device_may_cover(target);

    if (!rc && mount(source, target, "fuse.stagefs", MS_NOSUID | MS_NODEV, options) < 0)
        rc = -errno;
    return rc ? why_set(why, rc, "cannot mount on %s: %s", mountpoint, strerror(-rc)) : 0;
}

int device_may_cover(const char *mountpoint)
{
    struct stat st;

    if (!getuid())
        return 0;
    if (stat(mountpoint, &st) < 0 || access(mountpoint, W_OK | X_OK) < 0)
        return -errno;
    return st.st_mode & S_ISVTX && st.st_uid != getuid() ? -EPERM : 0;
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

int device_bind_apart(const char *from, const char *to, struct why *why)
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
    if (mount(from, to, NULL, MS_BIND | MS_REC, NULL) < 0)
        return why_set(why, -errno, "cannot mount on %s in a namespace: %m", to);
    return 0;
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
        _exit(device_bind_apart("/proc", "/proc", shared) < 0);
    int rc = succeeded(child) ? 0 : why_set(why, -EPERM, "%s", shared->text);
    munmap(shared, sizeof *shared);
    return rc;
}

int device_unmount(const char *mountpoint, bool lazy, struct why *why)
{
    char *argv[] = {"fusermount3", lazy ? "-uqz" : "-uq", "--", (char *)mountpoint, NULL};
    posix_spawn_file_actions_t quiet;
    pid_t child;

    if (!umount2(mountpoint, UMOUNT_NOFOLLOW | (lazy ? MNT_DETACH : 0)))
        return 0;
    int error = errno;
    if (error == EPERM) {
        posix_spawn_file_actions_init(&quiet);
        posix_spawn_file_actions_addopen(&quiet, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
        bool started = !posix_spawnp(&child, argv[0], &quiet, NULL, argv, environ);
        posix_spawn_file_actions_destroy(&quiet);
        if (started && succeeded(child))
            return 0;
        if (started && !lazy)
            error = EBUSY;
    }
    if (error == EBUSY)
        return why_set(why, -error,
                       "cannot unmount %s: it is in use; close its files and leave its directories "
                       "('fuser -m' shows who has not), or use --force",
                       mountpoint);
    return why_set(why, -error, "cannot unmount %s: %s; its owner can run 'fusermount3 -uz' on it",
                   mountpoint, strerror(error));
}
