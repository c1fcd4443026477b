/* stagefs recover */
#include "cli/recover.h"

#include <errno.h>

#include "cli/commands.h"
#include "cli/flush.h"
#include "cli/settings.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/process.h"

bool recover_state(const struct settings *given, struct launch launch, int64_t timeout)
{
    struct settings settings = SETTINGS_DEFAULT;
    json_auto_t *outcome = NULL;
    struct launched launched;
    struct why why;

    settings.state = given->state;
    settings.state_root = given->state_root;
    settings.remote = given->remote;
    settings.input_cache = given->input_cache;
    settings.input_cache_size = given->input_cache_size;
    settings.log_level = given->log_level;
    launch.role = ROLE_RECOVER;
    int rc = launch_background(&settings, &launch, &launched, &why);
    if (rc < 0)
        return rc == -EALREADY || !fail(&why);
    auto_close int launch_socket = launched.launch_socket;
    int control = control_connect(launched.state, &why);
    rc = control < 0 ? control : flush_stop(control, timeout, NULL, &outcome, &why);
    return flush_report(rc, outcome, launched.state, &why);
}

/* A daemon that was just killed holds its lock until its last thread has gone. */
static bool is_dead(const char *state)
{
    pid_t holder = state_holder(state);
    struct process process;

    return holder > 0 && !process_read(holder, &process) ? process.dying
                                                         : state_holder(state) == -ESRCH;
}

int command_recover(int argc, char **argv)
{
    struct settings *settings = settings_load(NULL);
    const char *state = NULL;
    int64_t timeout = FOREVER;
    bool all = false, trust = false, ok = true;
    const struct flag flags[] = {
        FLAG_TEXT("state", "DIR", &state, "The state to recover"),
        FLAG_SWITCH("all", &all, "Recover all your dead states; for root, everyone's"),
        FLAG_DURATION("timeout", &timeout, "Give each state this long"),
        FLAG_SWITCH("trust", &trust, "Flush a state that was written before a reboot"),
        FLAG_TEXT("state-root", "DIR", &settings->state_root, "Also look for states here"),
        FLAG_TEXT("input-cache", "DIR", &settings->input_cache, "As for a mount"),
        FLAG_SIZE("input-cache-size", &settings->input_cache_size, "As for a mount"),
        FLAG_TEXT("ca-file", "FILE", &settings->remote.ca_file, "Instead of the mount's"),
        FLAG_TEXT("token-file", "FILE", &settings->remote.token_file, "Instead of the mount's"),
        FLAG_CHOICE("log-level", "error|warning|info|debug", &settings->log_level,
                    "What to log (warning)"),
        {0}};
    const struct usage usage = {
        "recover [options] --state DIR | --all",
        "Finishes the flush of a dead mount without mounting, then removes its state.", flags};

    options_parse(&usage, argc, argv);
    if (all == (state != NULL))
        usage_error(&usage, "give either --state DIR or --all");
    settings->state = state;
    const struct launch launch = {.trust = trust, .no_credentials = all};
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
