/* The meter: a FUSE mount that passes every request on to a directory, through a gate. One process
 * serves one mount.
 *
 * It behaves like a network filesystem's client: names and attributes are kept for a moment, misses
 * never, every open drops the file's cached pages, and every write goes through. Locks are passed
 * on, so they hold across mounts of one directory. Locks, closes and the fsync of a directory are
 * neither counted nor delayed. There are no extended attributes and no rename flags.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "util/log.h"

/* Reading this name in the mount's root gives the counts so far, as gate_json(). It is not listed,
 * and reading it is not counted. */
#define METER_COUNTS ".meter"

struct meter_config {
    const char *directory, *mountpoint;
    int64_t latency, cache;
    uint64_t max_ops;
    const char *mount_options; /* more for libfuse, or NULL */
    const char *referee;       /* an absolute path, or NULL */
};

/* Mounts. Starts no thread, so it may precede a fork. `config` must outlive the mount. */
int meter_mount(const struct meter_config *config, struct why *why);

/* Serves until the mount is removed or a signal ends it, unmounts, and returns the counts. Unless
 * `foreground`, the calling process exits with 0 and a detached child goes on. */
json_t *meter_serve(bool foreground);
