/* A user's home for states on this node (place_home): the default states, and a symlink to each
 * state that was put elsewhere, so that all can be found again. Results are the caller's to free.
 */
#pragma once

#include "util/log.h"

/* Makes the caller's home in `root` (NULL: the default) if need be, and checks that it is private.
 */
int home_open(const char *root, char **opened, struct why *why);

/* The path in `home` that stands for one origin on one mount point. */
char *home_path(const char *home, const char *origin, const char *mountpoint);

/* The file that those who mount there on demand lock. */
char *home_lock_path(const char *home, const char *mountpoint);

void home_remember(const char *home, const char *state);
void home_forget(const char *home, const char *state);

/* The caller's states; for root, everyone's. Sorted and NULL-terminated; the caller frees each
 * path and the array. */
char **home_states(const char *root);
