/* The right to mount: the FUSE device, and mount namespaces. */
#pragma once

#include <stdbool.h>

#include "util/log.h"

/* Whether this user can open the FUSE device. */
int device_check(struct why *why);

/* Whether this process may mount by itself, without fusermount3. */
bool device_privileged(void);

/* Mounts in the caller's mount namespace, by its own privilege. Returns the FUSE descriptor. */
int device_mount(const char *source, const char *mountpoint, bool allow_other, struct why *why);

/* Moves the caller, which has one thread, to a mount namespace of its own and mounts there. Without
 * privilege that takes a user namespace, in which only the caller's uid and gid exist. There is no
 * way back, even from a failure: use a child process. */
int device_mount_apart(const char *source, const char *mountpoint, bool allow_other,
                       struct why *why);

/* Whether device_mount_apart() would work; tried in a child process. */
int device_probe_apart(struct why *why);

/* Detaches a mount lazily, through fusermount3 if need be. */
int device_unmount(const char *mountpoint, struct why *why);
