/* stagefs run */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "cli/commands.h"
#include "cli/directory.h"
#include "cli/flush.h"
#include "cli/keeper.h"
#include "cli/recover.h"
#include "cli/salvage.h"
#include "cli/settings.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "daemon/host/host.h"
#include "daemon/mounts/mounts.h"
#include "daemon/proxy/proxy.h"
#include "util/cleanup.h"
#include "util/tar.h"
#include "util/text.h"

/* Slurm's SIGKILL comes 30 s after its SIGTERM. This leaves time for the flush and the rescue. */
#define DEFAULT_GRACE (15 * SECOND)
#define FLUSH_BEFORE_RESCUE (5 * SECOND)
/* After SIGTERM, a flush that lasts longer than this says what a kill would cost. */
#define WARN_AFTER (2 * SECOND)
#define PENDING_TIMEOUT (3 * SECOND)

static struct {
    struct settings *settings;
    char **command;
    int64_t grace, timeout;
    const char *rescue;
    bool apart, real_owners;

    char *mountpoint, *mount_path, *directory;
    struct launched daemon;
    struct proxy *proxy; /* NULL without a user namespace */
    int control;
    int64_t terminated; /* when SIGTERM came, or 0 */
    int64_t hurried;    /* since when the last flush has had to fear a kill, or 0 */
    bool warned, announced;
} run = {.grace = DEFAULT_GRACE, .timeout = FOREVER, .apart = true};

/* A job can do without the proxy, unless it has asked for it. */
static int check_proxy(int rc, struct why *why)
{
    if (rc < 0 && run.real_owners)
        return why_set(why, rc, "cannot give --real-owners: %s; use --namespace=no", why->text);
    if (rc < 0)
        log_info("the command cannot name other users or groups: %s", why->text);
    return 0;
}

static int enter_mount(void *context, struct why *why)
{
    int rc = run.apart ? device_bind_apart(run.mount_path, run.mountpoint, why) : 0;

    if (!rc && run.proxy)
        rc = check_proxy(proxy_attach(run.proxy, why), why);
    setenv("STAGEFS_MOUNT", run.mountpoint, 1);
    if (rc || !run.directory || !path_within(run.directory + 1, run.mountpoint + 1))
        return rc;
    return directory_enter(run.directory, why);
}

/* The daemon's unflushed changes; NULL if it does not answer. */
static json_t *ask_pending(void)
{
    auto_close int control = control_connect(run.daemon.state, NULL);
    json_auto_t *reply = NULL;

    if (control < 0)
        return NULL;
    control_set_timeout(control, PENDING_TIMEOUT);
    control_call(control, json_pack("{ss}", "request", "pending"), NULL, &reply, NULL);
    return json_incref(json_object_get(reply, "pending"));
}

/* The paths of those changes that are to leave the node. */
static json_t *choose_files(const json_t *pending, bool open_only)
{
    json_t *chosen = must(json_array()), *change;
    size_t index;

    json_array_foreach(pending, index, change)
    {
        auto_free char *rule = message_text(change, "rule");
        if (!(rule && !strcmp(rule, "local")) &&
            (!open_only || json_is_true(json_object_get(change, "open"))))
            json_array_append(chosen, change);
    }
    return chosen;
}

static void name_files(const json_t *files, const char *what)
{
    const size_t count = json_array_size(files);

    for (size_t i = 0; i < count && i < MOST_NAMED; i++) {
        auto_free char *path = message_text(json_array_get(files, i), "path");
        log_warning("%s %s", path, what);
    }
    if (count > MOST_NAMED)
        log_warning("and %zu more", count - MOST_NAMED);
}

static void name_cut_off(const json_t *pending)
{
    json_auto_t *files = choose_files(pending, true);

    if (json_array_size(files) > MOST_NAMED)
        log_warning("%zu files may be incomplete; check them before you use them",
                    json_array_size(files));
    name_files(files, "was cut off: it was open for writing when the job was killed");
}

static void warn_of_kill(void)
{
    json_auto_t *pending = ask_pending(), *files = choose_files(pending, false);

    if (json_array_size(files))
        log_warning("changes not flushed yet: %zu; if the job is killed now, then %s",
                    json_array_size(files), advice_recover(run.daemon.state).text);
    name_files(files, "is not flushed yet");
}

/* Tells the daemon that the job is being ended from outside. */
static void announce_end(void)
{
    if (!TAKE_AS(run.announced, true))
        recover_announce(run.daemon.state);
}

/* Lets the command and its descendants save their work, for as long as the grace lasts. */
static void terminate(void)
{
    json_auto_t *at_signal = ask_pending();

    run.terminated = clock_now();
    announce_end();
    keeper_signal(SIGTERM);
    for (;;) {
        enum keeper_event event = keeper_wait(clock_after(run.terminated, run.grace));
        if (event == KEEPER_ENDED)
            keeper_signal(SIGTERM);
        if (event == KEEPER_EMPTY && WIFSIGNALED(keeper_status()))
            name_cut_off(at_signal);
        if (event == KEEPER_DEADLINE) {
            json_auto_t *at_kill = ask_pending();
            keeper_kill();
            log_warning("the command was killed at the end of its --grace");
            name_cut_off(at_kill);
        }
        if (event == KEEPER_EMPTY || event == KEEPER_DEADLINE)
            return;
    }
}

/* Called while the last flush goes on. */
static void watch_signals(void)
{
    if ((keeper_got(SIGTERM) || keeper_dismissed()) && !run.hurried) {
        run.hurried = clock_now();
        announce_end();
    }
    int64_t hurry = run.hurried ? clock_now() - run.hurried : 0;

    if (hurry > WARN_AFTER && !TAKE_AS(run.warned, true))
        warn_of_kill();
    if (keeper_got(SIGINT) || (run.rescue && run.timeout == FOREVER && hurry > FLUSH_BEFORE_RESCUE))
        shutdown(run.control, SHUT_WR);
}

static void rescue(void)
{
    auto_state struct state *state = NULL;
    struct why why;
    auto_free char *archive = text_format("%s/stagefs-%s-%lld-%d.tar", run.rescue, advice_host(),
                                          (long long)(clock_wall() / SECOND), getpid());

    if (access(run.daemon.state, F_OK) < 0)
        return;
    if (state_open(run.daemon.state, false, &state, &why) < 0 ||
        salvage_to_archive(state, archive, &why) < 0)
        log_error("the rescue failed: %s", why.text);
    else
        log_error("what could not be flushed is saved in %s; extract it in the origin with tar",
                  archive);
}

/* Goes on with the state that the daemon has left. */
static bool recover(int64_t timeout)
{
    const bool hurried = run.hurried || keeper_dismissed();
    const struct launch launch = {.persist = hurried && !run.rescue, .rescue = hurried};

    run.settings->state = run.daemon.state;
    keeper_unguard();
    return recover_state(run.settings, launch, timeout);
}

/* Returns whether everything reached the origin. */
static bool finish(void)
{
    const int64_t deadline = clock_after(clock_now(), run.timeout);
    json_auto_t *outcome = NULL;
    struct why why;

    run.hurried = run.terminated ? clock_now() : 0;
    int rc = flush_stop(run.control, run.timeout, watch_signals, &outcome, &why);
    bool ok;
    if (rc == -EPIPE) {
        log_warning("the daemon has died; finishing its flush");
        ok = recover(run.timeout);
    } else {
        ok = flush_report(rc, outcome, run.daemon.state, &why);
    }
    if (outcome_wants_rescue(outcome)) {
        int64_t left = deadline - clock_now();
        if (deadline == FOREVER)
            left = run.rescue ? FLUSH_BEFORE_RESCUE : FOREVER;
        ok &= recover(left > 0 && !keeper_got(SIGINT) ? left : 0);
    }
    if (!ok && run.rescue && !json_is_false(json_object_get(outcome, "unflushed")))
        rescue();
    return ok;
}

/* A rescue that cannot work should be known before the job, not after it. */
static int check_rescue(struct why *why)
{
    if (!run.rescue)
        return 0;
    if ((mkdir(run.rescue, 0777) < 0 && errno != EEXIST) || access(run.rescue, W_OK | X_OK) < 0)
        return why_set(why, -errno,
                       "cannot use %s: %m; give --rescue a directory that you may write",
                       run.rescue);
    return tar_available(why);
}

static int start(struct why *why)
{
    int rc = check_rescue(why);

    if (rc < 0)
        return rc;
    /* One that fails is reported, and is no reason for this job to fail. */
    recover_dead_states(run.settings, run.timeout, &(unsigned){0});
    if (run.apart && device_probe_apart(why) < 0) {
        log_info("the mount is visible to the whole node: %s", why->text);
        run.apart = false;
    }
    if (run.apart && !device_privileged())
        rc = check_proxy(proxy_start(run.real_owners, &run.proxy, why), why);
    if (rc < 0)
        return rc;
    run.directory = directory_current();
    rc = launch_background(run.settings, &(struct launch){ROLE_RUN, .apart = run.apart},
                           &run.daemon, why);
    if (rc < 0)
        return rc;
    state_reserve(run.daemon.state);
    run.mount_path = path_join(run.daemon.state, LAUNCH_BIND_SOURCE);
    rc = path_resolve(run.settings->mountpoint, &run.mountpoint);
    if (rc < 0)
        return why_set(why, rc, "cannot find %s: %s", run.settings->mountpoint, strerror(-rc));
    run.control = control_connect(run.daemon.state, why);
    if (run.control < 0)
        return run.control;
    rc = keeper_spawn(run.command, enter_mount, NULL, why);
    /* From now on only the command's namespace shows the mount. This descriptor keeps it alive past
     * that namespace's end, which would drop the kernel's last requests. */
    if (!rc && run.apart && open(run.mount_path, O_PATH | O_CLOEXEC) >= 0)
        mountpoint_detach(run.mount_path, run.daemon.state, true, NULL);
    return rc;
}

int command_run(int argc, char **argv)
{
    const struct flag flags[] = {
        FLAG_DURATION("grace", &run.grace, "How long the command may go on after SIGTERM (15s)"),
        FLAG_DURATION("timeout", &run.timeout, "Give the last flush this long"),
        FLAG_TEXT("rescue", "DIR", &run.rescue, "Save what cannot be flushed there, as a tar"),
        FLAG_SWITCH("namespace", &run.apart, "With =no, show the mount to the whole node"),
        FLAG_SWITCH("real-owners", &run.real_owners, "Show other users and groups; slows stat"),
        {0}};
    struct usage usage = {
        "run [options] ORIGIN MOUNTPOINT -- COMMAND...",
        "Mounts, runs the command, flushes and unmounts. Exits with the command's status, or with\n"
        "75 if that succeeded but its files could not be flushed. Each run has its own state and\n"
        "mount namespace, so many can use one path on one node.",
        flags,
        2,
        2,
        &run.command};
    struct why why;

    run.settings = settings_load(&usage.more);
    char **operands = options_parse(&usage, argc, argv);
    if (!run.command)
        usage_error(&usage, "the command is missing");
    run.settings->origin = operands[0];
    run.settings->mountpoint = operands[1];
    log_set_level(run.settings->log_level);
    if (run.settings->user && account_become(TAKE(run.settings->user), false, &why) < 0)
        return fail(&why);

    keeper_split();
    if (start(&why) < 0)
        return fail(&why);
    if (keeper_wait(FOREVER) == KEEPER_TERM)
        terminate();
    keeper_rejoin();
    if (run.proxy && proxy_lost_groups(run.proxy))
        log_warning("a program could not keep a file's group, which it saw as nogroup; give "
                    "--real-owners or --namespace=no");
    keeper_exit(finish());
}
