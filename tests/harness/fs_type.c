/* Preloaded, it makes every filesystem say that its type is FS_TYPE, and logs to the file FS_CALLS
 * the calls that give a file a name. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

static void note(const char *call, const char *from, const char *to)
{
    int fd = open(getenv("FS_CALLS"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);

    dprintf(fd, "%s %s %s\n", call, from, to);
    close(fd);
}

int fstatfs64(int fildes, struct statfs64 *buf)
{
    int rc = (int)syscall(SYS_fstatfs, fildes, buf);

    buf->f_type = strtol(getenv("FS_TYPE") ?: "0", NULL, 0);
    return rc;
}

int renameat2(int oldfd, const char *old, int newfd, const char *new, unsigned flags)
{
    note("rename", old, new);
    return (int)syscall(SYS_renameat2, oldfd, old, newfd, new, flags);
}

int renameat(int oldfd, const char *old, int newfd, const char *new)
{
    return renameat2(oldfd, old, newfd, new, 0);
}

int linkat(int fromfd, const char *from, int tofd, const char *to, int flags)
{
    note("link", from, to);
    return (int)syscall(SYS_linkat, fromfd, from, tofd, to, flags);
}
