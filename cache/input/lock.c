/* Locks between mounts. The kernel's own wait has no time limit, so these poll. */
#include <errno.h>
#include <fcntl.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cache/input/internal.h"

#define FIRST_PAUSE_US 50
#define LONGEST_PAUSE_US 10000

int range_lock(int fd, int type, uint64_t start, uint64_t length)
{
    struct flock lock = {.l_type = (short)type, .l_start = (off_t)start, .l_len = (off_t)length};

    return fcntl(fd, F_OFD_SETLK, &lock) < 0 ? -errno : 0;
}

int range_await(int fd, uint64_t start, uint64_t length)
{
    int64_t deadline = 0;
    blkcnt_t blocks = -1;

    for (unsigned pause = FIRST_PAUSE_US;; pause = MIN(pause + pause / 4, LONGEST_PAUSE_US)) {
        int rc = range_lock(fd, F_WRLCK, start, length);
        struct stat st;

        if (rc != -EAGAIN || fstat(fd, &st) < 0)
            return rc;
        if (st.st_blocks != blocks)
            deadline = clock_now() + PATIENCE;
        else if (clock_now() > deadline)
            return rc;
        blocks = st.st_blocks;
        usleep(pause);
    }
}
