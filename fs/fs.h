/* FUSE requests, and nothing else. A session is the mount, and the threads that answer the kernel
 * from a stage. The daemon owns it, and lends it the stage. It has no lock: what changes in it is
 * atomic, so its calls are safe from any thread.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "stage/stage.h"

enum io_mode {
    IO_AUTO,
    IO_DAEMON,
    IO_PASSTHROUGH
};

struct session_config {
    const char *mountpoint;
    const char *source; /* the mount table's first column; the type is fuse.stagefs */
    const char *data;   /* the directory that holds the bodies */
    enum io_mode io;    /* IO_PASSTHROUGH fails, with the reason, where it cannot be had */
    bool allow_other;
    /* A /dev/fuse descriptor that the caller has mounted itself (with default_permissions, unless
     * the stage checks access), or -1. Unmounting is then the caller's too. */
    int device;
    /* Called once, from a session thread, when the kernel has ended the session. */
    void (*ended)(void *context);
    void *context;
};

struct session;

/* Mounts, and returns once requests are served. A process has one session.
 * Installs no signal handler. */
int session_start(const struct session_config *config, struct stage *stage, struct session **result,
                  struct why *why);

/* {"io": "daemon" or "passthrough", "io_reason": "...", "open_files": N,
 *  "absorbed": {"total": N, "by_kind": {"lookup": N, ...}}}: the requests that were served. */
json_t *session_status(struct session *session);
/* The number of requests served so far. */
uint64_t session_requests(struct session *session);

/* The mode that a mount by this process, with its bodies in `data`, would get; `reason` says why.
 */
enum io_mode session_io_mode(enum io_mode wanted, const char *data, struct why *reason);
