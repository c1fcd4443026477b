/* The NFS client's own count of RPCs. It covers all that this node does on that mount. */
#pragma once

#include <jansson.h>

/* {"READ": N, ...} for the mount that holds the resolved `path`, from the text of
 * /proc/self/mountstats, which is overwritten. NULL if that mount is not NFS. */
json_t *nfs_parse(char *mountstats, const char *path);
/* The same from the kernel. */
json_t *nfs_counts(const char *path);

/* {"total": N, "by_kind": {"READ": N, ...}}: the kinds that grew since `before`. */
json_t *nfs_growth(json_t *before, json_t *after);
