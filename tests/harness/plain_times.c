/* For LD_PRELOAD: statx gives no birth time, and the mtime as the ctime. A copy of a file can then
 * pass for the file. */
#include <dlfcn.h>
#include <sys/stat.h>

int statx(int fd, const char *path, int flags, unsigned mask, struct statx *buf)
{
    __typeof__(statx) *real = (__typeof__(statx) *)dlsym(RTLD_NEXT, "statx");
    int rc = real(fd, path, flags, mask, buf);

    if (!rc) {
        buf->stx_mask &= ~STATX_BTIME;
        buf->stx_ctime = buf->stx_mtime;
    }
    return rc;
}
