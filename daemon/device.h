/* The right to mount: the FUSE device, and mount namespaces. */
#pragma once

#include <stdbool.h>

#include "util/log.h"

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
                 struct why *why);

/* Moves the caller, which has one thread, to a mount namespace of its own, in which `to` shows what
 * `from` does. Without privilege that takes a user namespace, in which only the caller's uid and
 * gid have names. There is no way back, even from a failure. */
int device_bind_apart(const char *from, const char *to, struct why *why);

/* Whether device_bind_apart() would work; tried in a child process. */
int device_probe_apart(struct why *why);

/* Unmounts, through fusermount3 if need be. Unless `lazy`, a mount in use gives -EBUSY. */
int device_unmount(const char *mountpoint, bool lazy, struct why *why);
