/* A stage: one state and one origin, with the fetcher and the flusher between them. This header is
 * for the daemon's life and its control socket; stage/ops/ops.h has the filesystem's calls. The
 * daemon owns the stage, which lasts until the process ends. Each call takes the stage's lock (see
 * stage/core/core.h) itself.
 *
 * All calls are safe from any thread. Paths are relative to the mount's root, which is "". In JSON
 * they are escaped with text_json(), and ages are seconds.
 */
#pragma once

#include <jansson.h>

#include "cache/cache.h"
#include "stage/core/core.h"

struct stage;
struct barrier;
struct task;

/* Opens a new state, or takes over a dead daemon's and goes on with its flush. Starts threads, so
 * call it after any fork, and with a umask of 0. Does not wait for the origin, but for one stat of
 * its root in a new state. A damaged or newer namespace is refused and left as it is. */
int stage_open(const struct stage_config *config, struct stage **result, struct why *why);

/* Stops all changes to the state for good, without waiting for the origin; threads that are stuck
 * there end with the process. Returns whether anything is unflushed, or may still be written. If
 * not, the state's files (with any `local` ones) may be removed. No call may follow. */
bool stage_close(struct stage *stage);

/* Whether the kernel may still write to a body without the daemon, even after its end. */
bool stage_outlived(struct stage *stage);

/* What an unmount would have to flush. */
struct stage_amount stage_unflushed(struct stage *stage);

/* {"cache": {"used", "limit", "unflushed", "entries", "metadata"},
 *  "pending": {"entries", "bytes", "oldest"}, "local": {"entries", "bytes"},
 *  "flushing": N, "fetching": N, "tasks": N,
 *  "failed": [{"path", "error", "age"}], "stuck": [{"path", "operation", "age"}],
 *  "conflicts": [{"path", "error"}], "withheld": [{"path", "error"}],
 *  "counts": {"failed", "stuck", "conflicts", "withheld"},   (the lists stop at 100)
 *  "sent": traffic_json(), "lock": {"taken", "seconds"}} */
json_t *stage_status(struct stage *stage);

/* [{"path", "change", "rule", "bytes", "age", "reason", "open"}], oldest first; `local` files too.
 * "change" is create, write, rename, remove or attributes; "reason" says why it waits; "open" is
 * whether a writer has it. */
json_t *stage_pending(struct stage *stage);

/* A barrier that flushes what has changed by now at and below `path`, `hold` files too. */
struct barrier *stage_sync(struct stage *stage, const char *path, enum barrier_scope scope);

/* Waits up to `timeout` (or FOREVER), and returns whether the barrier has ended. `left` and `total`
 * may be NULL. */
bool barrier_wait(struct barrier *barrier, int64_t timeout, struct stage_amount *left,
                  struct stage_amount *total);

/* Frees the barrier, ended or not; flushes that it began go on. Returns
 * {"ok": bool, "failures": [{"path", "error", "conflict": bool}] (up to 100), "failed": N,
 *  "kept": {"entries", "bytes"}, "passing": whether it gave up on an error that may pass}.
 * What had not ended counts as failed. A conflict makes it not ok,
 * though nothing is kept for it. */
json_t *barrier_finish(struct barrier *barrier);

/* A task is the process tree below `pid`, which must be a child subreaper. From now on it sees the
 * origin afresh. `inherited` holds the inode numbers (st_ino) of the mount's files that it has open
 * for writing already. */
struct task *stage_task_begin(struct stage *stage, pid_t pid, const uint64_t *inherited,
                              size_t count);
/* The task of that process sees the origin afresh again. */
void stage_task_renew(struct stage *stage, pid_t pid);
/* Frees the task, and returns the barrier over what it changed. */
struct barrier *stage_task_end(struct task *task);

/* For a user of root's shared mount: as the calls above, but they cover that user's changes only,
 * and name no others. The figures of the cache and of the traffic remain the whole mount's. */
json_t *stage_status_for(struct stage *stage, uid_t user);
json_t *stage_pending_for(struct stage *stage, uid_t user);
struct barrier *stage_sync_for(struct stage *stage, uid_t user, const char *path);
struct task *stage_task_begin_for(struct stage *stage, uid_t user, pid_t pid,
                                  const uint64_t *inherited, size_t count);

/* Fetches all of a file that has just been looked up in the mount. Blocks. */
int stage_prefetch(struct stage *stage, const char *path, uint64_t *bytes, struct why *why);
/* Drops the clean bodies at and below `path`, but for pinned and open ones. */
int stage_evict(struct stage *stage, const char *path, struct stage_amount *dropped);
/* Drops about so many bytes of the clean ones, least recently used first. */
void stage_shrink(struct stage *stage, uint64_t bytes);

/* Checks that the namespace agrees with itself and with the bodies. Returns an array of strings,
 * one per fault. LMDB trusts its file, so a damaged one may crash the caller: use a child process.
 */
json_t *stage_verify(struct stage *stage);

/* For a stage that has a journal (struct stage_journal). */

/* Removes the files that are never to leave the node. */
void stage_remove_local(struct stage *stage);
/* Writes what has changed since the last call; the first time, everything. Of such files it has no
 * bytes. -E2BIG if the bodies are more than `most` bytes. `left` may be NULL. After an error, or
 * when the stream is no longer wanted, end the journal; the next call then is a first one. */
int stage_write_changes(struct stage *stage, const struct cache_stream *stream, uint64_t most,
                        struct stage_amount *left);
void stage_end_journal(struct stage *stage);
/* Makes a new state from all that was so written. An error of the stream's may set `why`. */
int stage_restore(const char *state, const char *data, const struct cache_stream *stream,
                  struct why *why);

/* One unflushed name, for stage_export. */
struct stage_file {
    const char *path;
    struct stat st;
    const char *target; /* of a symlink */
    int fd;             /* a regular file's body, or -1 if it has none; not the callee's to close */
    uint64_t absent;    /* bytes that only the origin has, which read as zeros here */
    bool lost;          /* its unflushed body is missing */
};

/* Calls `each` for every unflushed or `local` name that exists, with no lock held, parents first.
 * Stops at its first error. Asks nothing of the origin. */
int stage_export(struct stage *stage, int (*each)(void *context, const struct stage_file *file),
                 void *context);
