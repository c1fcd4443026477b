#include "util/descriptors.h"

#include <dirent.h>
#include <fcntl.h>

#include "util/cleanup.h"

void descriptors_each(void (*each)(void *context, int fd), void *context)
{
    DIR *directory = opendir("/proc/self/fd");

    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (*entry->d_name != '.' && fd != dirfd(directory))
            each(context, fd);
    }
    closedir(directory);
}

static void close_other(void *keep, int fd)
{
    if (fd > STDERR_FILENO && fd != *(int *)keep)
        close(fd);
}

void descriptors_close_all(int keep)
{
    descriptors_each(close_other, &keep);
}

void descriptors_silence(bool all)
{
    auto_close int null = open("/dev/null", O_RDWR | O_CLOEXEC);

    for (int fd = 0; null >= 0 && fd <= (all ? STDERR_FILENO : STDOUT_FILENO); fd++)
        dup2(null, fd);
}
