/* A trial: one workload, run directly in a scratch directory and then through stagefs.
 *
 * The scratch directory, in the directory under test, holds the trees `direct` and `staged`. Mount
 * points are in a local temporary directory, because root may not mount on a network filesystem.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "util/log.h"

#define TRIAL_MOST_OPTIONS 64

struct trial_config {
    const char *directory;
    char **command; /* NULL for the storm */
    uint64_t tasks, workers;
    const char *seed, *ignore; /* may be NULL */
    int64_t latency;
    uint64_t origin_ops;
    bool no_meter, keep;
    const char *mount_options[TRIAL_MOST_OPTIONS + 1]; /* words for `stagefs mount`, then NULL */
};

/* The result, which trees that differ do not prevent:
 * {"format": "stagefs-bench", "version": 1, "directory", "command" (null for the storm), "tasks",
 *  "workers", "latency", "origin_ops", "mount_options", "direct": RUN, "staged": RUN,
 *  "trees": trees_compare(), "kept": the scratch directory, if it stays}
 * RUN is {"seconds", "seconds_flushed", "tasks_per_second" (if "tasks" is known), "requests":
 * gate_json() (with a meter), "rpcs": nfs_growth() (on NFS)}; "staged" has "io" and "absorbed" too.
 */
int trial_run(const struct trial_config *config, json_t **result, struct why *why);

/* Prints the two runs side by side. */
void trial_print(json_t *result);
