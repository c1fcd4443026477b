#include "util/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>

#include "util/check.h"
#include "util/cleanup.h"

ssize_t file_read_at(int fd, void *buffer, size_t size, uint64_t offset)
{
    size_t done = 0;

    CHECK_UNLOCKED("a file read");
    while (done < size) {
        ssize_t n = TEMP_FAILURE_RETRY(
            pread(fd, (char *)buffer + done, size - done, (off_t)(offset + done)));
        if (n < 0)
            return -errno;
        if (!n)
            break;
        done += n;
    }
    return (ssize_t)done;
}

int file_write_at(int fd, const void *buffer, size_t size, uint64_t offset)
{
    CHECK_UNLOCKED("a file write");
    for (size_t done = 0; done < size;) {
        ssize_t n = TEMP_FAILURE_RETRY(
            pwrite(fd, (const char *)buffer + done, size - done, (off_t)(offset + done)));
        if (n <= 0)
            return n ? -errno : -EIO;
        done += n;
    }
    return 0;
}

int file_load(const char *path, size_t limit, char **text, size_t *size)
{
    auto_close int fd = open(path, O_RDONLY | O_CLOEXEC);
    auto_free char *buffer = NULL;
    size_t used = 0, room = 0;

    if (fd < 0)
        return -errno;
    for (ssize_t n = 1; n; used += n) {
        if (used > limit)
            return -EFBIG;
        if (used == room) {
            room = room ? 2 * room : 4096;
            buffer = must(realloc(buffer, room + 1));
        }
        n = TEMP_FAILURE_RETRY(read(fd, buffer + used, room - used));
        if (n < 0)
            return -errno;
    }
    buffer[used] = 0;
    if (size)
        *size = used;
    *text = TAKE(buffer);
    return 0;
}

static int remove_one(const char *path, const struct stat *st, int kind, struct FTW *walk)
{
    return remove(path) < 0 && errno != ENOENT ? -1 : 0;
}

int file_remove_tree(const char *path)
{
    int rc = nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);

    return rc < 0 && errno != ENOENT ? -errno : 0;
}
