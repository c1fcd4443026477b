/* The gate of a metered directory: every request is counted there, waits for its turn under the
 * rate cap, and then for the latency. It has no lock, and is safe from any thread.
 *
 * The cap belongs to the directory, not to the mount: all of one user's gates on one directory draw
 * from one clock in shared memory, as clients draw on one server.
 */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "origin/origin.h"
#include "util/log.h"

struct gate;

/* `directory` is a descriptor. `max_ops` is per second; 0 is unlimited. */
int gate_open(int directory, int64_t latency, uint64_t max_ops, struct gate **gate,
              struct why *why);
void gate_close(struct gate *gate);

const char *gate_kind_name(enum traffic_kind kind);

/* `path` is for the trace, and may be NULL. */
void gate_pass(struct gate *gate, enum traffic_kind kind, const char *path);
/* `kind` is read or write. */
void gate_add_bytes(struct gate *gate, enum traffic_kind kind, uint64_t size);

/* {"total", "changes", "bytes_read", "bytes_written", "by_kind": {"mkdir": N, ...}} */
json_t *gate_json(struct gate *gate);
