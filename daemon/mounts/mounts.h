/* The kernel's side of a mount: finding it in the mount table, making it and removing it. The
 * kernel owns the mounts, and results are the caller's. There is no lock.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "util/log.h"

/* The stagefs mounts in the caller's mount table. A mount's source is its state directory, which
 * is how a path leads to a daemon. Nothing here sends a request to a mount's root, so it works on
 * dead and hung ones.
 */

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

/* The right to mount: the FUSE device, and mount namespaces. */

/* Returns a descriptor of the FUSE device. */
int device_open(struct why *why);
/* Whether this user can open it. */
int device_check(struct why *why);

/* Whether this process may mount by itself, without fusermount3. */
bool device_privileged(void);

/* Whether the caller may mount here by fusermount3's rule: root, or a user who may write there. */
int device_may_cover(const char *mountpoint);

/* Mounts `device` by the caller's own privilege, under that same rule. */
int device_mount(int device, const char *source, const char *mountpoint, bool allow_other,
                 bool kernel_checks, struct why *why);

/* Moves the caller, which has one thread, to a mount namespace of its own, in which `to` shows what
 * `from` does. Without privilege that takes a user namespace, in which only the caller's uid and
 * gid have names. There is no way back, even from a failure. */
int device_bind_apart(const char *from, const char *to, struct why *why);

/* Whether device_bind_apart() would work; tried in a child process. */
int device_probe_apart(struct why *why);

/* Unmounts, through fusermount3 if need be. Unless `lazy`, a mount in use gives -EBUSY. */
int device_unmount(const char *mountpoint, bool lazy, struct why *why);
