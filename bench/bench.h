/* Measuring: the meter, the storm, trials and the report. No mount depends on any of it.
 *
 * Configurations stay the caller's, and results become the caller's. Only the meter has threads,
 * and it guards its own state; call the rest from one thread.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/log.h"

/* The meter: a FUSE mount that passes every request on to a directory, through a throttle. One
 * process serves one mount.
 *
 * It behaves like a network filesystem's client: names and attributes are kept for a moment, misses
 * never, every open drops the file's cached pages, and every write goes through. Locks are passed
 * on, so they hold across mounts of one directory. Locks, closes and the fsync of a directory are
 * neither counted nor delayed. There are no extended attributes and no rename flags.
 */

/* Reading this name in the mount's root gives the counts so far, as JSON (COUNTS below). It is not
 * listed, and reading it is not counted. */
#define METER_COUNTS ".meter"

/* COUNTS is {"total", "changes", "bytes_read", "bytes_written", "peak_rate", "by_kind": {"mkdir":
 * N,
 * ...}}, and with `by_directory` has "directories" (bench/census.h). */

struct meter_config {
    const char *directory, *mountpoint;
    int64_t latency, cache;
    uint64_t max_ops;
    bool by_directory;
    const char *mount_options; /* more for libfuse, or NULL */
    const char *referee;       /* an absolute path, or NULL */
};

/* Mounts. Starts no thread, so it may precede a fork. `config` must outlive the mount. */
int meter_mount(const struct meter_config *config, struct why *why);

/* Serves until the mount is removed or a signal ends it, unmounts, and returns the counts. Unless
 * `foreground`, the calling process exits with 0 and a detached child goes on. */
json_t *meter_serve(bool foreground);

/* The storm: the system calls of Swift/K tasks, without the cost of starting their programs.
 *
 * A run directory holds shared/in/0 to 9. Task N leaves shared/out/tN, info/X/tN-info and
 * status/X/_tN-success. Two storms of one size leave the same tree, but for the times in the info
 * files, which have a fixed width.
 */

#define STORM_MOST_WORKERS 1024

/* Makes the run directory and its inputs. */
int storm_prepare(const char *run, struct why *why);

/* Forks the workers and waits for them. A worker logs the call that failed. */
int storm_run(const char *run, uint64_t tasks, unsigned workers, struct why *why);

/* Compares what two runs left: names, types, modes, bytes and symlink targets. */

struct trees_config {
    const char *direct, *staged;
    /* Where each run saw its tree. Absolute symlinks into it are compared without that prefix. */
    const char *direct_view, *staged_view;
    /* Patterns with gitignore's meaning, separated by commas, or NULL: names to leave out, with all
     * below them, and files to compare by size alone. */
    const char *ignore, *size_only;
};

/* Refuses a list with a malformed pattern. */
int trees_check_patterns(const char *list, struct why *why);

/* {"same": bool, "entries": N, "different": N, "differences": [{"path", "what"}] (the first 20)}
 * What cannot be read counts as a difference. */
json_t *trees_compare(const struct trees_config *config);

/* A trial: one workload, run directly in a scratch directory and then through stagefs.
 *
 * The scratch directory, in the directory under test, holds the trees `direct` and `staged`. Mount
 * points are in a local temporary directory, because root may not mount on a network filesystem.
 */

#define TRIAL_MOST_OPTIONS 64
#define TRIAL_JOBS "results|untar|clone|scan|import"

struct trial_config {
    const char *directory;
    char **command;  /* or NULL */
    const char *job; /* one of TRIAL_JOBS, or NULL; with neither, the storm runs */
    bool second;     /* each run is measured after one that is not, in another mount */
    uint64_t tasks, workers;
    const char *seed, *ignore; /* may be NULL */
    const char *pack;          /* a directory of the inputs to pack for the mount, or NULL */
    int64_t latency;
    uint64_t origin_ops;
    bool no_meter, keep;
    const char *mount_options[TRIAL_MOST_OPTIONS + 1]; /* words for `stagefs mount`, then NULL */
};

/* The result, which trees that differ do not prevent:
 * {"format": "stagefs-bench", "version": 1, "directory", "command" or "job" (both null for the
 *  storm), "second", "tasks", "workers", "latency", "origin_ops", "mount_options", "direct": RUN,
 *  "staged": RUN, "trees": trees_compare(), "kept": the scratch directory, if it stays,
 * "untouched", "advice" (bench/advice.h) and "share_saved" with a meter, and util/setting.h's}
 * RUN is {"seconds", "seconds_flushed", "tasks_per_second" (if "tasks" is known), "requests":
 * COUNTS (with a meter), "rpcs": {"total", "by_kind"} (on NFS)}; "staged" has "io" and "absorbed"
 * too.
 */
int trial_run(const struct trial_config *config, json_t **result, struct why *why);

/* Prints the two runs side by side. */
void trial_print(json_t *result);

/* bench/jobs.sh, and bench/report/ as a zip archive that Python can run. The build makes them with
 * embed.py. */

extern const char jobs_script[];
extern const unsigned char report_zip[];
extern const size_t report_zip_size;
