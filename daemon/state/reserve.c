/* A run's claim to finish its own state, which other runs then leave alone. */
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>

#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/text.h"

/* Not STATE_LOCK: a daemon that closed an inherited descriptor of that would lose its lock. */
static int lock(const char *path, int operation)
{
    auto_free char *file = path_join(path, "namespace.mdb");
    auto_close int fd = open(file, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);

    return fd < 0 || flock(fd, operation) < 0 ? -errno : TAKE_FD(fd);
}

int state_reserve(const char *path)
{
    return lock(path, LOCK_EX);
}

bool state_reserved(const char *path)
{
    auto_close int fd = lock(path, LOCK_SH | LOCK_NB);

    return fd == -EWOULDBLOCK;
}
