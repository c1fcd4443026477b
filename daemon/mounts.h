/* The stagefs mounts in the caller's mount table. A mount's source is its state directory, which
 * is how a path leads to a daemon. Nothing here sends a request to a mount's root, so it works on
 * dead and hung ones.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "util/log.h"

#define MOUNT_TYPE "fuse.stagefs"

struct mount {
    char mountpoint[PATH_MAX];
    char state[PATH_MAX];
    char path[PATH_MAX]; /* what was asked for, relative to the filesystem's root */
    bool top;            /* what was asked for is the mount point itself */
    dev_t device;
};

/* Where a link in /proc leads, or NULL with errno. The kernel marks a name as deleted once a mount
 * has had it dropped, even if it exists; the mark is left off. */
char *path_of_link(const char *link);

/* An absolute path without symlinks, for the caller to free. Its end need not exist. */
int path_resolve(const char *path, char **resolved);

/* The mount that holds a resolved path. Returns false if that is no stagefs mount. */
bool mounts_holding(const char *resolved, struct mount *mount);

/* The same for a path as a user gave it. */
int mounts_find(const char *path, struct mount *mount, struct why *why);

/* Calls `each` for every stagefs mount, and returns their number. */
unsigned mounts_each(void (*each)(void *context, const struct mount *mount), void *context);
