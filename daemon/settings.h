/* How a mount is set up: the mount options, after site defaults. The strings are the caller's, and
 * NULL where unset.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "fs/session.h"
#include "util/clock.h"
#include "util/log.h"

enum fsync_mode {
    FSYNC_ORIGIN,
    FSYNC_LOCAL
};

struct settings {
    const char *origin, *mountpoint;
    const char *state, *state_root, *data;
    uint64_t cache_size; /* 0: by the space that there is */
    int64_t flush_delay, ttl;
    const char *rules, *profile;
    enum io_mode io;
    enum fsync_mode fsync;
    struct origin_options remote;
    bool allow_other, xattrs;
    const char *user;
    enum log_level log_level;
    const char *log, *stats, *trace;
};

#define SETTINGS_DEFAULT                                                                           \
    ((struct settings){.flush_delay = 5 * SECOND, .ttl = 3 * SECOND, .log_level = LEVEL_WARNING})
