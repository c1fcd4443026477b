/* stagefs recover */
#include "cli/recover.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "cli/archives.h"
#include "cli/commands.h"
#include "cli/flush.h"
#include "cli/salvage.h"
#include "cli/settings.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "daemon/state/state.h"
#include "origin/rescue/rescue.h"
#include "util/cleanup.h"
#include "util/process.h"
#include "util/text.h"

#define ANSWER_TIMEOUT (10 * SECOND)

static volatile sig_atomic_t interruptible = -1;

static void give_up(int number)
{
    shutdown(interruptible, SHUT_WR);
}

bool recover_state(const struct settings *settings, struct launch launch, int64_t timeout)
{
    json_auto_t *outcome = NULL;
    struct launched launched;
    struct why why;

    launch.timeout = timeout;
    int rc = launch_recovery(settings, launch, &launched, &why);
    if (rc < 0 && launch.log)
        log_set_sink(launch.log, NULL);
    if (rc < 0)
        return rc == -EALREADY || !fail(&why);
    auto_close int launch_socket = launched.launch_socket;
    int control = control_connect(launched.state, &why);
    /* Such a daemon would go on for ever without us. */
    interruptible = control;
    sighandler_t before = launch.persist ? signal(SIGINT, give_up) : SIG_ERR;
    rc = control < 0 ? control : flush_stop(control, timeout, NULL, &outcome, &why);
    if (before != SIG_ERR)
        signal(SIGINT, before);
    return flush_report(rc, outcome, launched.state, &why);
}

void recover_announce(const char *state)
{
    auto_close int control = control_connect(state, NULL);
    json_auto_t *reply = NULL;

    if (control < 0)
        return;
    control_set_timeout(control, ANSWER_TIMEOUT);
    control_call(control, json_pack("{sssb}", "request", "hurry", "rescue", true), NULL, &reply,
                 NULL);
}

/* A daemon that was just killed holds its lock until its last thread has gone. */
static bool is_dead(const char *state)
{
    pid_t holder = state_holder(state);
    struct process process;

    return holder > 0 && !process_read(holder, &process) ? process.dying
                                                         : state_holder(state) == -ESRCH;
}

static bool same_origin(const char *a, const char *b)
{
    size_t length = strlen(a);

    while (length > 1 && a[length - 1] == '/')
        length--;
    return !strncmp(a, b, length) && !b[length + strspn(b + length, "/")];
}

static bool is_own_state_of(const char *state, const char *origin)
{
    json_auto_t *identity = NULL;
    struct stat st;

    if (lstat(state, &st) < 0 || st.st_uid != geteuid() || state_identity(state, &identity, NULL))
        return false;
    auto_free char *its = message_text(identity, "origin");
    return same_origin(origin, its);
}

bool recover_dead_states(const struct settings *given, int64_t timeout, unsigned *count)
{
    auto_free char *resolved = NULL, *home = NULL;
    struct settings settings = *given;
    bool ok = true;

    /* A dead state is the only place that has what was written to it. */
    if (!strcmp(given->origin, "null:") ||
        (!strstr(given->origin, "://") && path_resolve(given->origin, &resolved) < 0))
        return true;
    const char *origin = resolved ?: given->origin;
    /* Jobs that start together must all wait for the one that finds the state. */
    auto_free char *key = text_format("recover %s", origin);
    auto_free char *file =
        home_open(given->state_root, &home, NULL) ? NULL : home_lock_path(home, key);
    auto_close int lock = file ? open(file, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600) : -1;
    if (lock >= 0)
        TEMP_FAILURE_RETRY(flock(lock, LOCK_EX));
    auto_free char **paths = home_states(given->state_root);
    settings.remote.inputs = NULL;
    for (size_t i = 0; paths[i]; i++) {
        auto_free char *path = paths[i];
        if (!is_own_state_of(path, origin) || !is_dead(path) || state_reserved(path))
            continue;
        log_warning("finishing the flush of an earlier job, from the state %s", path);
        settings.state = path;
        ok &= recover_state(&settings, (struct launch){0}, timeout);
        ++*count;
    }
    return ok;
}

static int list_archives(const char *origin, bool tidy, json_t **names, struct why *why)
{
    auto_rescue_dir struct rescue_dir *dir = rescue_dir_open(origin, geteuid(), NULL);

    return dir ? rescue_list(dir, tidy, names, why)
               : why_set(why, -errno, "cannot open the origin %s: %m; check the path", origin);
}

static bool deliver_origin(const struct settings *settings, struct launch launch, int64_t timeout)
{
    json_auto_t *names = NULL;
    unsigned found = 0;
    struct why why;
    bool states_ok = recover_dead_states(settings, timeout, &found), ok = true;

    if (list_archives(settings->origin, true, &names, &why) < 0)
        return !fail(&why);
    if (!found && !json_array_size(names))
        log_warning("you have no rescue archive in %s, and no dead state of it on this node",
                    settings->origin);
    /* A later job's changes may build on an earlier one's. */
    for (size_t i = 0; ok && i < json_array_size(names); i++) {
        auto_free char *name = text_unescape(json_string_value(json_array_get(names, i)));
        launch.archive = name;
        ok = recover_state(settings, launch, timeout);
    }
    return ok && states_ok;
}

/* The newest goes first, since a copy replaces nothing. */
static bool copy_origin(const struct settings *settings, const char *directory)
{
    json_auto_t *names = NULL;
    struct why why;
    bool ok = true;

    if (list_archives(settings->origin, false, &names, &why) < 0)
        return !fail(&why);
    if (!json_array_size(names))
        log_error("you have no rescue archive in %s", settings->origin);
    for (size_t i = json_array_size(names); i--;) {
        auto_free char *name = text_unescape(json_string_value(json_array_get(names, i)));
        auto_state struct state *state = NULL;
        int damaged = archive_copy_state(settings, name, &state, &why);
        ok &= !damaged;
        if (damaged < 0 || salvage_to_directory(state, directory, &why) < 0)
            ok = !fail(&why);
        if (state)
            state_remove(state);
    }
    return ok && json_array_size(names);
}

static bool recover_origin(struct settings settings, struct launch launch, int64_t timeout,
                           const char *copy_to)
{
    auto_free char *origin = NULL;
    struct why why;

    if (archives_origin(settings.origin, &origin, &why) < 0)
        return !fail(&why);
    settings.origin = origin;
    return copy_to ? copy_origin(&settings, copy_to) : deliver_origin(&settings, launch, timeout);
}

int command_recover(int argc, char **argv)
{
    struct settings *settings = settings_load(NULL);
    const char *state = NULL, *copy_to = NULL;
    int64_t timeout = FOREVER;
    struct launch launch = {0};
    bool all = false, ok = true;
    const struct flag flags[] = {
        FLAG_TEXT("state", "DIR", &state, "The state to recover"),
        FLAG_SWITCH("all", &all, "Recover all your dead states; for root, everyone's"),
        FLAG_TEXT("copy-to", "DIR", &copy_to, "Only copy the files of ORIGIN's archives there"),
        FLAG_DURATION("timeout", &timeout, "Give each state this long"),
        FLAG_SWITCH("trust", &launch.trust, "Flush a state that was written before a reboot"),
        FLAG_SWITCH("rescue", &launch.rescue, "Time is short: begin with a rescue archive"),
        FLAG_SWITCH("persist", &launch.persist,
                    "Wait out an outage of the origin, until --timeout"),
        FLAG_NUMBER("max-ops", &settings->remote.max_ops, "As for a mount"),
        FLAG_SIZE("max-bandwidth", &settings->remote.max_bandwidth, "As for a mount"),
        FLAG_TEXT("log", "stderr|syslog|FILE", &launch.log, "As for a mount"),
        FLAG_TEXT("state-root", "DIR", &settings->state_root, "Also look for states here"),
        FLAG_TEXT("input-cache", "DIR", &settings->input_cache, "As for a mount"),
        FLAG_CAPACITY("input-cache-size", &settings->input_cache_size, "As for a mount"),
        FLAG_TEXT("ca-file", "FILE", &settings->remote.ca_file, "Instead of the mount's"),
        FLAG_TEXT("token-file", "FILE", &settings->remote.token_file, "Instead of the mount's"),
        FLAG_CHOICE("log-level", "error|warning|info|debug", &settings->log_level,
                    "What to log (warning)"),
        {0}};
    const struct usage usage = {
        "recover [options] ORIGIN | --state DIR | --all",
        "Finishes the flush of a dead mount without mounting, then removes its state. With "
        "ORIGIN,\n"
        "it delivers your rescue archives there, from any host, and your dead states of it.",
        flags, 0, 1};

    settings->origin = options_parse(&usage, argc, argv)[0];
    if (all + (state != NULL) + (settings->origin != NULL) != 1)
        usage_error(&usage, "give either --state DIR or --all, or an ORIGIN");
    if (copy_to && !settings->origin)
        usage_error(&usage, "--copy-to needs an ORIGIN; for a state, use 'stagefs check'");
    settings->state = state;
    launch.no_credentials = all;
    if (settings->origin)
        return recover_origin(*settings, launch, timeout, copy_to) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (state)
        return recover_state(settings, launch, timeout) ? EXIT_SUCCESS : EXIT_FAILURE;
    auto_free char **paths = home_states(settings->state_root);
    for (size_t i = 0; paths[i]; i++) {
        auto_free char *path = paths[i];
        settings->state = path;
        if (is_dead(path))
            ok &= recover_state(settings, launch, timeout);
    }
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
