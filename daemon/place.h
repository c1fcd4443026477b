/* Where a state goes when the user does not say, and how much it may hold there. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Unlike /dev/shm, neither a logout nor a job's private /dev/shm takes this away. */
#define PLACE_SITE_ROOT "/run/stagefs"
#define PLACE_FALLBACK_ROOT "/dev/shm"

/* The directory for a user's states, which may not exist yet: stagefs-UID in `root`. For NULL that
 * is /run/stagefs if the site has made it writable, and otherwise /dev/shm. The caller frees it. */
char *place_home(const char *root, uid_t uid);

/* Whether a reboot empties `path`, or the nearest directory above it that exists. */
bool place_in_memory(const char *path);

/* The tightest memory limit of the caller's cgroup and those above it, or UINT64_MAX. */
uint64_t place_memory_limit(void);

/* The default --cache-size for bodies in `data`, which need not exist yet. */
uint64_t place_cache_size(const char *data);
