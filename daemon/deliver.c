/* Starting recoveries, also from the rescue archives whose changes a mount has to show. */
#include <errno.h>
#include <string.h>

#include "daemon/control/control.h"
#include "daemon/host/host.h"
#include "daemon/keeping.h"
#include "util/cleanup.h"
#include "util/text.h"

#define TELL_EVERY (5 * SECOND)

int launch_recovery(const struct settings *given, struct launch launch, struct launched *launched,
                    struct why *why)
{
    struct settings settings = SETTINGS_DEFAULT;

    settings.origin = launch.archive ? given->origin : NULL;
    settings.state = launch.archive ? NULL : given->state;
    settings.state_root = given->state_root;
    settings.remote = given->remote;
    settings.remote.input_cache = NULL;
    settings.remote.mountpoint = NULL;
    settings.input_cache = given->input_cache;
    settings.input_cache_size = given->input_cache_size;
    settings.log_level = given->log_level;
    settings.log = launch.log;
    launch.role = ROLE_RECOVER;
    return launch_background(&settings, &launch, launched, why);
}

static void tell_progress(const json_t *progress)
{
    static int64_t told;
    const json_t *left = json_object_get(progress, "left");

    if (clock_now() - (told = told ?: clock_now()) < TELL_EVERY || !message_number(left, "entries"))
        return;
    told = clock_now();
    log_warning("the mount starts once the rest is delivered: %s", outcome_describe(left).text);
}

static int deliver(const struct daemon *daemon, const char *name, struct why *why)
{
    struct settings settings = daemon->settings;
    json_auto_t *outcome = NULL;
    struct launched launched;

    settings.origin = daemon->origin->name;
    settings.remote.inputs = NULL;
    int rc = launch_recovery(&settings, (struct launch){.archive = name, .timeout = FOREVER},
                             &launched, why);
    if (rc)
        return rc == -EALREADY ? 0 : rc;
    auto_close int launch_socket = launched.launch_socket;
    auto_free char *path = rescue_path(daemon->rescue_dir, name);
    auto_free char *quoted = advice_quote(daemon->origin->name);
    auto_close int control = control_connect(launched.state, why);
    rc = control < 0 ? control
                     : control_call(control, json_pack("{ss}", "request", "stop"), tell_progress,
                                    &outcome, why);
    if (rc)
        return why_set(why, rc, "cannot deliver %s: %s", path, why->text);
    outcome_report(outcome);
    if (json_is_true(json_object_get(outcome, "unflushed")))
        return why_set(
            why, -EIO,
            "not mounted, since the changes in %s would be missing; to go on without "
            "them, save them with 'stagefs recover --copy-to DIR %s', and remove that file",
            path, quoted);
    return 0;
}

int daemon_deliver_archives(struct daemon *daemon, struct why *why)
{
    json_auto_t *names = NULL;
    int rc = daemon->rescue_dir ? rescue_list(daemon->rescue_dir, true, &names, why) : 0;

    /* Neither another user nor a brief outage may keep a job from running. */
    if (rc && rc != -EACCES)
        log_error("%s", why->text);
    for (size_t i = 0; i < json_array_size(names); i++) {
        auto_free char *name = text_unescape(json_string_value(json_array_get(names, i)));
        if ((rc = deliver(daemon, name, why)))
            return rc;
    }
    return 0;
}

/* The origin itself is opened only with what the archive says of its inputs. */
static int open_directory(struct daemon *daemon, struct why *why)
{
    const struct settings *settings = &daemon->settings;

    daemon->early_traffic = traffic_new();
    traffic_limit(daemon->early_traffic, settings->remote.max_ops, settings->remote.max_bandwidth);
    daemon->rescue_dir = rescue_dir_open(settings->origin, geteuid(), daemon->early_traffic);
    return daemon->rescue_dir ? 0
                              : why_set(why, -errno,
                                        "cannot open the origin %s: %m; check that it "
                                        "can be reached",
                                        settings->origin);
}

static int restore(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;
    int rc = daemon->home ? 0 : home_open(settings->state_root, &daemon->home, why);

    if (rc)
        return rc;
    auto_free char *path = text_format("%s/rescue-XXXXXX", daemon->home);
    if (!mkdtemp(path) || rmdir(path) < 0)
        return why_set(why, -errno, "cannot make a state in %s: %m", daemon->home);
    if ((rc = state_open(path, true, &daemon->state, why)))
        return rc;
    settings->state = daemon->state->path;
    daemon->restored = true;
    return daemon_rescue_restore(daemon, why);
}

int daemon_restore_archive(struct daemon *daemon, const char *name, struct why *why)
{
    return account_drop_admin(why)
               ?: open_directory(daemon, why)
               ?: daemon_rescue_take(daemon, name, why) ?: restore(daemon, why);
}

int archive_copy_state(const struct settings *settings, const char *name, struct state **state,
                       struct why *why)
{
    struct daemon reader = {.settings = *settings};
    int rc = open_directory(&reader, why) ?: daemon_rescue_peek(&reader, name, why) ?: restore(&reader, why);

    if (rc && reader.state)
        state_remove(reader.state);
    if (!rc)
        *state = TAKE(reader.state);
    if (!rc && (rc = rescue_met_damage(reader.rescue->archive)))
        log_error("%s is damaged, so the copy may lack files, or have wrong bytes; check it, and "
                  "keep the archive",
                  reader.rescue->path);
    state_close(reader.state);
    daemon_rescue_free(&reader);
    rescue_dir_close(reader.rescue_dir);
    traffic_free(reader.early_traffic);
    free(reader.home);
    return rc;
}

int daemon_replace_rescued(struct daemon *daemon, struct why *why)
{
    auto_free char *name = state_rescued(daemon->state->path);
    auto_free char *origin = message_text(daemon->state->identity, "origin");
    const bool recovery = daemon->launch.role == ROLE_RECOVER;
    int rc = 0;

    if (!name || !origin || (!recovery && strcmp(origin, daemon->origin->name) != 0))
        return 0;
    if (recovery) {
        daemon->settings.origin = TAKE(origin);
        rc = open_directory(daemon, why);
    } else if (!daemon->rescue_dir) {
        rc = why_set(why, -EIO, "cannot look for rescue archives in %s", origin);
    }
    /* Its daemon may have been killed just before. */
    rc = rc ?: rescue_publish(daemon->rescue_dir, name, why);
    if (!rc)
        rc =
            recovery ? daemon_rescue_take(daemon, name, why) : daemon_deliver_archives(daemon, why);
    if (rc && rc != -EALREADY)
        return rc;
    daemon_remove_state(daemon);
    state_close(TAKE(daemon->state));
    if (!recovery)
        return state_open(daemon->settings.state, true, &daemon->state, why);
    return rc ?: restore(daemon, why);
}
