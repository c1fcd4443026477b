/* Preloaded, it makes every filesystem keep whole seconds, as Lustre does. */
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int statx(int dirfd, const char *path, int flags, unsigned mask, struct statx *buf)
{
    int rc = (int)syscall(SYS_statx, dirfd, path, flags, mask, buf);

    if (!rc)
        buf->stx_mtime.tv_nsec = buf->stx_ctime.tv_nsec = buf->stx_btime.tv_nsec = 0;
    return rc;
}
