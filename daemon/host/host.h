/* What a daemon gets from its node: an account to run as, and storage for its state. Nothing is
 * kept here, so there is no lock.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "util/log.h"

/* Root acting as another user. Capabilities belong to threads, so call these with only one. */

/* Takes the ids and groups of a user, by name or number, for good. With `keep_admin` the process
 * keeps CAP_SYS_ADMIN, which mounting and passthrough need, and nothing else. */
int account_become(const char *user, bool keep_admin, struct why *why);

/* If the caller is root, becomes the owner of `path`. */
int account_become_owner(const char *path, struct why *why);

/* Whether either has made this process another user than it was started as. */
bool account_changed(void);

/* Gives up what account_become() kept. */
int account_drop_admin(struct why *why);

/* The id of the batch job that this process is part of, or NULL. */
const char *account_job(void);

/* Where a state goes when the user does not say, and how much it may hold there. */

/* Unlike /dev/shm, neither a logout nor a job's private /dev/shm takes this away. */
#define STORAGE_SITE_ROOT "/run/stagefs"
#define STORAGE_FALLBACK_ROOT "/dev/shm"

/* The directory for a user's states, which may not exist yet: stagefs-UID in `root`. For NULL that
 * is /run/stagefs if the site has made it writable, and otherwise /dev/shm. Where another user has
 * taken the name, it is stagefs-UID.N. The caller frees it. */
char *storage_home(const char *root, uid_t uid);

/* Whether `path` is a directory of that user's, and no symlink. */
bool storage_owned(const char *path, uid_t uid);

/* Of the filesystem of `path`, which need not exist yet: its device, and how many bytes it lacks of
 * the room that a mount should find at its start. */
dev_t storage_device(const char *path);
uint64_t storage_shortfall(const char *path);

/* Whether a reboot empties `path`, or the nearest directory above it that exists. */
bool storage_in_memory(const char *path);

/* The tightest memory limit of the caller's cgroup and those above it, or UINT64_MAX. */
uint64_t storage_memory_limit(void);

/* The default --cache-size for bodies in `data`, which need not exist yet. It keeps to the site's
 * ceiling. */
uint64_t storage_cache_size(const char *data);
