/* Freeing a mount point. The daemon, its janitor and a command may all try at once, and one unmount
 * too many would take away the filesystem underneath, so they take turns.
 */
#pragma once

#include <stdbool.h>

#include "daemon/mounts.h"

/* Unmounts the mount of `state`, if that is what a resolved `mountpoint` shows. */
int point_detach(const char *mountpoint, const char *state, bool lazy, struct why *why);

/* Takes away the mounts of a state whose lock the caller has just taken. They are dead, but would
 * pass for the caller's. */
void point_disown(const char *state);

bool point_dead(const struct mount *mount);

/* Takes away the dead mounts that hold a resolved path. */
int point_clear(const char *path, struct why *why);

/* Starts the janitor: a process that clears the mount point if the caller dies. Call it with one
 * thread. */
void point_watch(const char *mountpoint);
