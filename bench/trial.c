#include "bench/bench.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "bench/advice.h"
#include "bench/child.h"
#include "bench/nfs.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/setting.h"
#include "util/text.h"

#define RUN(...) child_program((const char *const[]){__VA_ARGS__, NULL}, NULL)

/* The storm's run directory lies one level below the mount, as the swift profile expects. */
#define STORM_RUN "storm"
/* They hold times and inode numbers. */
#define CLONE_VARIES "/tree/.git/index,/tree/.git/logs"
/* A mount, and its input cache, take more care over a file that has changed more recently. */
#define SETTLING_US 2100000

struct trial {
    const struct trial_config *config;
    char *scratch, *direct, *staged;
    /* With a meter, both runs see their tree at `work`, so paths that they record agree. */
    char *local, *work, *origin;
    char *sources;       /* what a job reads off the origin */
    const char *view;    /* where the workload runs now */
    const char *metered; /* the meter's mount point, while it is mounted */
    bool mounted;
};

static int make_temporary(const char *parent, char **path, struct why *why)
{
    auto_free char *resolved = realpath(parent, NULL);
    auto_free char *name = resolved ? text_format("%s/stagefs-bench-XXXXXX", resolved) : NULL;

    if (!name || !mkdtemp(name))
        return why_set(why, -errno,
                       "cannot make a scratch directory in %s: %m; give a directory that you can "
                       "write to",
                       parent);
    *path = TAKE(name);
    return 0;
}

static int make_directory(const char *parent, const char *name, char **path, struct why *why)
{
    *path = path_join(parent, name);
    return mkdir(*path, 0777) < 0 ? why_set(why, -errno, "cannot make %s: %m", *path) : 0;
}

static bool is_storm(const struct trial_config *config)
{
    return !config->command && !config->job;
}

static int job_step(const struct trial *trial, const char *step)
{
    if (!chdir(trial->view))
        execlp("sh", "sh", "-c", jobs_script, "jobs.sh", step, trial->config->job, trial->sources,
               NULL);
    log_error("cannot run the job %s: %m", trial->config->job);
    return EXIT_FAILURE;
}

static int prepare_step(const void *trial)
{
    return job_step(trial, "prepare");
}

/* Makes the job's sources, and the seed of both trees. */
static int prepare_job(struct trial *trial, char **seed, struct why *why)
{
    int rc = make_directory(trial->local, "sources", &trial->sources, why)
                 ?: make_directory(trial->local, "seed", seed, why);

    trial->view = *seed;
    if (!rc && child_workload(prepare_step, trial))
        return why_set(why, -EIO, "cannot prepare the job %s", trial->config->job);
    return rc;
}

static int fill(const struct trial *trial, const char *seed, const char *tree, struct why *why)
{
    if (seed) {
        auto_free char *resolved = realpath(seed, NULL);
        if (!resolved)
            return why_set(why, -errno, "cannot read the seed %s: %m", seed);
        if (path_within(trial->scratch + 1, resolved + 1))
            return why_set(why, -EINVAL,
                           "the seed %s holds the scratch directory, so it would be copied into "
                           "itself; give a directory that has only the inputs",
                           seed);
        auto_free char *contents = text_format("%s/.", resolved);
        if (RUN("cp", "-dR", "--preserve=mode,timestamps", "--", contents, tree) ||
            chmod(tree, S_IRWXU) < 0)
            return why_set(why, -EIO, "cannot copy the seed %s; give a directory of inputs", seed);
    }
    auto_free char *run = path_join(tree, STORM_RUN);
    return is_storm(trial->config) ? storm_prepare(run, why) : 0;
}

static int lay_out(struct trial *trial, struct why *why)
{
    const char *temporary = getenv("TMPDIR");
    auto_free char *made = NULL;
    int rc;

    if ((rc = make_temporary(trial->config->directory, &trial->scratch, why)) < 0 ||
        (rc = make_temporary(temporary && *temporary ? temporary : "/tmp", &trial->local, why)) <
            0 ||
        (rc = make_directory(trial->scratch, "direct", &trial->direct, why)) < 0 ||
        (rc = make_directory(trial->scratch, "staged", &trial->staged, why)) < 0 ||
        (rc = make_directory(trial->local, "work", &trial->work, why)) < 0 ||
        (rc = make_directory(trial->local, "origin", &trial->origin, why)) < 0 ||
        (trial->config->job && (rc = prepare_job(trial, &made, why)) < 0))
        return rc;
    const char *seed = made ?: trial->config->seed;
    rc = fill(trial, seed, trial->direct, why) ?: fill(trial, seed, trial->staged, why);
    auto_free char *packed = path_join(trial->staged, trial->config->pack ?: "");
    if (!rc && trial->config->pack && RUN("stagefs", "pack", "--remove", packed))
        rc = why_set(why, -EIO, "cannot pack %s; give a directory of the inputs",
                     trial->config->pack);
    if (!rc && (made || trial->config->second))
        usleep(SETTLING_US);
    return rc;
}

static int start_meter(struct trial *trial, const char *tree, const char *point, struct why *why)
{
    auto_free char *latency = text_format("%" PRId64 "us", trial->config->latency / MICROSECOND);
    auto_free char *ops = text_format("%" PRIu64, trial->config->origin_ops);

    if (RUN("stagefs", "meter", "--latency", latency, "--max-ops", ops, "--by-directory", tree,
            point))
        return why_set(why, -EIO, "cannot meter %s", tree);
    trial->metered = point;
    return 0;
}

static int start_stagefs(struct trial *trial, const char *origin, struct why *why)
{
    const char *argv[TRIAL_MOST_OPTIONS + 5] = {"stagefs", "mount", origin, trial->work};

    memcpy(argv + 4, trial->config->mount_options, sizeof trial->config->mount_options);
    if (child_program(argv, NULL))
        return why_set(why, -EIO, "cannot mount stagefs over %s", trial->staged);
    trial->mounted = true;
    return 0;
}

static int stop_stagefs(struct trial *trial)
{
    if (!TAKE_AS(trial->mounted, false) || !RUN("stagefs", "umount", trial->work))
        return 0;
    RUN("stagefs", "umount", "--force", "--timeout=1s", trial->work);
    return -EIO;
}

/* Returns the meter's counts, or NULL. */
static json_t *stop_meter(struct trial *trial)
{
    if (!trial->metered)
        return NULL;

    auto_free char *path = path_join(trial->metered, METER_COUNTS);
    json_t *counts = json_load_file(path, 0, NULL);
    struct why why;

    if (device_unmount(TAKE(trial->metered), true, &why) < 0)
        log_warning("%s", why.text);
    return counts;
}

static int workload(const void *context)
{
    const struct trial *trial = context;
    const struct trial_config *config = trial->config;
    struct why why;

    if (config->job)
        return job_step(trial, "run");
    if (config->command) {
        /* "./job.sh" means the seed's copy if there is one, and otherwise the caller's. */
        auto_free char *callers =
            strchr(*config->command, '/') ? realpath(*config->command, NULL) : NULL;

        if (!chdir(trial->view) && !setenv("PWD", trial->view, true)) {
            execvp(*config->command, config->command);
            if (errno == ENOENT && callers)
                execvp(callers, config->command);
        }
        log_error("cannot run %s: %m", *config->command);
        return EXIT_FAILURE;
    }
    auto_free char *run = path_join(trial->view, STORM_RUN);
    if (!storm_run(run, config->tasks, config->workers, &why))
        return EXIT_SUCCESS;
    log_error("%s", why.text);
    return EXIT_FAILURE;
}

static double seconds_since(int64_t began)
{
    return (double)(clock_now() - began) / SECOND;
}

static int drain(struct trial *trial, int64_t began, json_t *run, struct why *why)
{
    json_auto_t *status = NULL;

    child_program((const char *const[]){"stagefs", "status", "--json", trial->work, NULL}, &status);
    json_object_set(run, "io", json_object_get(status, "io"));
    json_object_set(run, "absorbed", json_object_get(status, "absorbed"));
    json_object_set(run, "untouched", json_object_get(status, "untouched"));
    if (stop_stagefs(trial) < 0)
        return why_set(why, -EIO, "stagefs could not flush everything to %s", trial->staged);
    json_object_set_new(run, "seconds_flushed", json_real(seconds_since(began)));
    return 0;
}

static int measure(struct trial *trial, bool staged, json_t *run, struct why *why)
{
    const struct trial_config *config = trial->config;
    const char *tree = staged ? trial->staged : trial->direct;
    const char *origin = config->no_meter ? tree : staged ? trial->origin : trial->work;
    json_auto_t *rpcs = nfs_counts(tree);
    int rc;

    if ((!config->no_meter && (rc = start_meter(trial, tree, origin, why)) < 0) ||
        (staged && (rc = start_stagefs(trial, origin, why)) < 0))
        return rc;

    int64_t began = clock_now();
    trial->view = staged ? trial->work : origin;
    int status = child_workload(workload, trial);
    double seconds = seconds_since(began);

    if (child_interrupted())
        return why_set(why, -EINTR, "interrupted");
    if (status)
        return why_set(why, -EIO, "the workload ended with status %d when run %s", status,
                       staged ? "through stagefs"
                              : "directly; it starts in an empty directory, which --seed fills");
    json_object_set_new(run, "seconds", json_real(seconds));
    json_object_set_new(run, "seconds_flushed", json_real(seconds));
    if (config->tasks)
        json_object_set_new(run, "tasks_per_second", json_real((double)config->tasks / seconds));
    if (staged && (rc = drain(trial, began, run, why)) < 0)
        return rc;
    json_object_set_new(run, "requests", stop_meter(trial));
    if (rpcs) {
        json_auto_t *after = nfs_counts(tree);
        json_object_set_new(run, "rpcs", nfs_growth(rpcs, after));
    }
    return 0;
}

static int take_run(struct trial *trial, bool staged, json_t *run, struct why *why)
{
    json_auto_t *first = must(json_object());
    int rc = trial->config->second ? measure(trial, staged, first, why) : 0;

    return rc ?: measure(trial, staged, run, why);
}

static json_t *words_json(const char *const *words)
{
    json_t *array = words ? json_array() : json_null();

    for (; words && *words; words++)
        json_array_append_new(array, text_json(*words));
    return array;
}

static json_t *describe(const struct trial_config *config)
{
    return must(json_pack(
        "{sssisososs?sbsososfsIsos{}s{}}", "format", "stagefs-bench", "version", 1, "directory",
        text_json(config->directory), "command", words_json((const char *const *)config->command),
        "job", config->job, "second", config->second, "tasks",
        config->tasks ? json_integer((json_int_t)config->tasks) : json_null(), "workers",
        is_storm(config) ? json_integer((json_int_t)config->workers) : json_null(), "latency",
        (double)config->latency / SECOND, "origin_ops", (json_int_t)config->origin_ops,
        "mount_options", words_json(config->mount_options), "direct", "staged"));
}

static double total_of(const json_t *result, const char *run)
{
    const json_t *requests = json_object_get(json_object_get(result, run), "requests");

    return json_number_value(json_object_get(requests, "total"));
}

static void conclude(const struct trial *trial, json_t *result)
{
    const json_t *staged = json_object_get(result, "staged");
    const json_t *requests = json_object_get(staged, "requests");

    setting_describe(result, trial->scratch);
    json_object_set_new(result, "untouched",
                        json_boolean(json_is_true(json_object_get(staged, "untouched"))));
    if (!requests)
        return;
    if (total_of(result, "direct"))
        json_object_set_new(result, "share_saved",
                            json_real(1 - total_of(result, "staged") / total_of(result, "direct")));
    json_object_set_new(result, "advice", advice_for(json_object_get(requests, "directories")));
}

/* Packed files are compared as files. What cannot be unpacked shows as a difference. */
static void unpack_tree(const char *tree)
{
    json_auto_t *unused = NULL;

    child_program((const char *const[]){"stagefs", "unpack", "--remove", tree, NULL}, &unused);
}

static json_t *compare(const struct trial *trial)
{
    const struct trial_config *config = trial->config;
    auto_free char *ignore =
        text_format("%s,%s", config->job ? CLONE_VARIES : "", config->ignore ?: "");

    if (HAVE_ARCHIVE) {
        unpack_tree(trial->direct);
        unpack_tree(trial->staged);
    }
    return trees_compare(&(struct trees_config){
        trial->direct, trial->staged, config->no_meter ? trial->direct : trial->work, trial->work,
        ignore, is_storm(config) ? "/" STORM_RUN "/info/**" : NULL});
}

static void clear_away(struct trial *trial)
{
    stop_stagefs(trial);
    json_decref(stop_meter(trial));
    if (trial->local)
        file_remove_tree(trial->local);
    if (trial->scratch && trial->config->keep) {
        log_warning("both trees stay in %s", trial->scratch);
    } else if (trial->scratch && file_remove_tree(trial->scratch) < 0) {
        RUN("chmod", "-R", "u+rwX", trial->scratch);
        int rc = file_remove_tree(trial->scratch);
        if (rc < 0)
            log_warning("cannot remove %s: %s", trial->scratch, strerror(-rc));
    }

    char *paths[] = {trial->scratch, trial->direct, trial->staged, trial->local,
                     trial->work,    trial->origin, trial->sources};
    for (size_t i = 0; i < COUNT(paths); i++)
        free(paths[i]);
}

int trial_run(const struct trial_config *config, json_t **result, struct why *why)
{
    struct trial trial = {config};
    json_auto_t *found = describe(config);
    int rc;

    child_catch_signals();
    if (!(rc = lay_out(&trial, why)) &&
        !(rc = take_run(&trial, false, json_object_get(found, "direct"), why)) &&
        !(rc = take_run(&trial, true, json_object_get(found, "staged"), why))) {
        json_object_set_new(found, "trees", compare(&trial));
        conclude(&trial, found);
        if (config->keep)
            json_object_set_new(found, "kept", text_json(trial.scratch));
        *result = TAKE(found);
    }
    clear_away(&trial);
    return rc;
}
