/* Preloaded, it adds $CTIME_SHIFT seconds to every ctime, so that no test waits for one to age. */
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int statx(int dirfd, const char *path, int flags, unsigned mask, struct statx *buf)
{
    int rc = (int)syscall(SYS_statx, dirfd, path, flags, mask, buf);

    if (!rc)
        buf->stx_ctime.tv_sec += strtol(getenv("CTIME_SHIFT") ?: "0", NULL, 10);
    return rc;
}
