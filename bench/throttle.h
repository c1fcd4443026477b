/* The throttle of a metered directory: every request is counted there, waits for its turn under the
 * rate cap, and then for the latency. It has its own lock, and is safe from any thread.
 *
 * The cap belongs to the directory, not to the mount: all of one user's throttles on one directory
 * draw from one clock in shared memory, as clients draw on one server.
 */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "origin/origin.h"
#include "util/log.h"

struct throttle;

/* `directory` is a descriptor. `max_ops` is per second; 0 is unlimited. */
int throttle_open(int directory, int64_t latency, uint64_t max_ops, struct throttle **throttle,
                  struct why *why);
void throttle_close(struct throttle *throttle);

const char *throttle_kind_name(enum traffic_kind kind);

/* `path` is for the trace, and may be NULL. */
void throttle_pass(struct throttle *throttle, enum traffic_kind kind, const char *path);
/* `kind` is read or write. */
void throttle_add_bytes(struct throttle *throttle, enum traffic_kind kind, uint64_t size);

/* {"total", "changes", "bytes_read", "bytes_written", "peak_rate", "by_kind": {"mkdir": N, ...}} */
json_t *throttle_json(struct throttle *throttle);
