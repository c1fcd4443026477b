#include "cli/directory.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

#include "util/cleanup.h"

/* $PWD is no guide: a launcher that is not a shell leaves it as it was. */
char *directory_current(void)
{
    static const char mark[] = " (deleted)";
    char *path = getcwd(NULL, 0), link[PATH_MAX];

    if (path)
        return path;
    ssize_t length = readlink("/proc/self/cwd", link, sizeof link) - (ssize_t)strlen(mark);
    if (length <= 0 || memcmp(link + length, mark, strlen(mark)) != 0)
        return NULL;
    return must(strndup(link, length));
}

int directory_enter(void *path, struct why *why)
{
    if (chdir(path) < 0)
        return why_set(why, -errno, "cannot enter %s through the mount: %m", (char *)path);
    return 0;
}
