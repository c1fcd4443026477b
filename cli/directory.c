#include "cli/directory.h"

#include <errno.h>

#include "fs/daemon/mounts.h"
#include "util/cleanup.h"

char *directory_current(void)
{
    char *path = getcwd(NULL, 0);
    const char *remembered = getenv("PWD");

    if (!path && remembered && *remembered == '/')
        path_resolve(remembered, &path);
    return path;
}

int directory_enter(void *path, struct why *why)
{
    if (chdir(path) < 0)
        return why_set(why, -errno, "cannot enter %s through the mount: %m", (char *)path);
    return 0;
}
