#include "cli/directory.h"

#include <errno.h>
#include <unistd.h>

#include "daemon/mounts/mounts.h"

/* $PWD is no guide: a launcher that is not a shell leaves it as it was. */
char *directory_current(void)
{
    char *path = getcwd(NULL, 0);

    return path ? path : path_of_link("/proc/self/cwd");
}

int directory_enter(void *path, struct why *why)
{
    if (chdir(path) < 0)
        return why_set(why, -errno, "cannot enter %s through the mount: %m", (char *)path);
    return 0;
}
