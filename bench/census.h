/* The meter's counts for each directory. One process has one census, which has its own lock. */
#pragma once

#include "origin/origin.h"

/* A request about `path`, which counts for the directory that holds it. `to` is a rename's. */
void census_request(enum traffic_kind kind, const char *path, const char *to);
/* `kind` is read or write. */
void census_bytes(enum traffic_kind kind, const char *path, uint64_t size);

/* The costliest directories, each with all that is below it:
 * [{"path", "total", "created", "opened", "removed", "named", "bytes_read", "bytes_written"}] */
json_t *census_json(void);
