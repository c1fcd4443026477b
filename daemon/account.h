/* Root acting as another user. Capabilities belong to threads, so call these with only one. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "util/log.h"

/* Takes the ids and groups of a user, by name or number, for good. With `keep_admin` the process
 * keeps CAP_SYS_ADMIN, which mounting and passthrough need, and nothing else. */
int account_become(const char *user, bool keep_admin, struct why *why);

/* If the caller is root, becomes the owner of `path`. */
int account_become_owner(const char *path, struct why *why);

/* Gives up what account_become() kept. */
int account_drop_admin(struct why *why);
