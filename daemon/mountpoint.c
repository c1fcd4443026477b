#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "daemon/internal.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/descriptors.h"

/* A dying daemon's descriptors close one by one. */
#define JANITOR_TRIES 20
#define JANITOR_PAUSE_US 10000

/* The lock lasts until the descriptor is closed. */
static int lock_directory(const char *state)
{
    int fd = open(state, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd >= 0)
        TEMP_FAILURE_RETRY(flock(fd, LOCK_EX));
    return fd;
}

static bool shows(const char *mountpoint, const char *state, struct mount *mount)
{
    return mounts_holding(mountpoint, mount) && mount->top && !strcmp(mount->state, state);
}

int mountpoint_detach(const char *mountpoint, const char *state, bool lazy, struct why *why)
{
    auto_close int lock = lock_directory(state);
    struct mount mount;

    return shows(mountpoint, state, &mount) ? device_unmount(mountpoint, lazy, why) : 0;
}

static void detach_stale(void *state, const struct mount *mount)
{
    struct why why;

    if (!strcmp(mount->state, state) && mountpoint_detach(mount->mountpoint, state, true, &why) < 0)
        log_warning("%s", why.text);
}

void mountpoint_detach_stale(const char *state)
{
    mounts_each(detach_stale, (void *)state);
}

bool mountpoint_dead(const struct mount *mount)
{
    pid_t holder = state_holder(mount->state);
    struct statx st;

    if (holder >= 0)
        return false;
    if (!statx(AT_FDCWD, mount->mountpoint, AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &st))
        return false;
    /* The kernel tells only the mount's owner; root has the lock to go by. */
    return errno == ENOTCONN || errno == ECONNABORTED || (errno == EACCES && holder == -ESRCH);
}

int mountpoint_clear(const char *path, struct why *why)
{
    for (struct mount mount, still; mounts_holding(path, &mount);) {
        auto_close int lock = lock_directory(mount.state);
        if (!shows(mount.mountpoint, mount.state, &still))
            continue;
        if (!mountpoint_dead(&still))
            break;
        int rc = device_unmount(mount.mountpoint, true, why);
        if (rc < 0)
            return rc;
    }
    return 0;
}

void janitor_start(const char *mountpoint)
{
    struct mount mount;
    int ends[2];
    char nothing;

    if (pipe2(ends, O_CLOEXEC) < 0)
        return;
    if (fork()) {
        close(ends[0]); /* The other end closes with the process. */
        return;
    }
    setsid();
    prctl(PR_SET_NAME, "stagefs-janitor");
    descriptors_close_all(ends[0]);
    descriptors_silence(true);
    if (TEMP_FAILURE_RETRY(read(ends[0], &nothing, 1)) < 0)
        _exit(EXIT_FAILURE);
    for (int i = 0; i < JANITOR_TRIES && mounts_holding(mountpoint, &mount) && mount.top; i++) {
        if (i)
            usleep(JANITOR_PAUSE_US);
        mountpoint_clear(mountpoint, NULL);
    }
    _exit(EXIT_SUCCESS);
}
