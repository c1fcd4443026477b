/* stagefs umount */
#include <errno.h>

#include "cli/commands.h"
#include "cli/flush.h"
#include "cli/recover.h"
#include "cli/settings.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "util/cleanup.h"

#define FORCE_TIMEOUT (10 * SECOND)
/* A process that has just ended, or a `status` that is just running, holds the mount briefly. */
#define BUSY_TRIES 5
#define BUSY_PAUSE_US 50000

static int detach(const struct mount *mount, bool lazy, struct why *why)
{
    for (int tries = 1;; tries++) {
        int rc = mountpoint_detach(mount->mountpoint, mount->state, lazy, why);
        if (rc != -EBUSY || tries == BUSY_TRIES)
            return rc;
        usleep(BUSY_PAUSE_US);
    }
}

static int umount_dead(const struct mount *mount, int64_t timeout, struct launch launch)
{
    struct why why;

    if (detach(mount, true, &why) < 0)
        return fail(&why);
    struct settings *settings = settings_load(NULL);
    settings->state = mount->state;
    return recover_state(settings, launch, timeout) ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int umount_live(const struct mount *mount, int connection, int64_t timeout, bool force,
                       struct launch launch)
{
    json_auto_t *held = NULL, *flushed = NULL, *outcome = NULL;
    int64_t deadline = clock_after(clock_now(), timeout);
    auto_close int control = connection;
    struct why why;
    int rc = flush_await(control, flush_request("hold", timeout), NULL, &held, &why);

    if (!rc && !force) {
        json_t *request = flush_request("sync", timeout);
        json_object_set_new(request, "persist", json_boolean(launch.persist));
        rc = flush_await(control, request, NULL, &flushed, &why);
    }
    if (!force && !flush_report(rc, flushed, mount->state, &why)) {
        log_error("%s is still mounted; run this again, or give --force to leave what is "
                  "unflushed in the state",
                  mount->mountpoint);
        return EXIT_FAILURE;
    }
    if (!rc && launch.rescue)
        recover_announce(mount->state);
    if (detach(mount, force, &why) < 0)
        return fail(&why);
    int64_t left = deadline == FOREVER ? FOREVER : deadline - clock_now();
    if (!rc)
        rc = flush_stop(TAKE_FD(control), left > 0 ? left : 0, NULL, &outcome, &why);
    bool ok = flush_report(rc, outcome, mount->state, &why);
    left = deadline == FOREVER ? FOREVER : deadline - clock_now();
    if (outcome_wants_rescue(outcome) && umount_dead(mount, left > 0 ? left : 0, launch))
        return EXIT_FAILURE;
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

int command_umount(int argc, char **argv)
{
    int64_t timeout = FOREVER;
    struct launch launch = {0};
    bool force = false;
    const struct flag flags[] = {
        FLAG_DURATION("timeout", &timeout, "Give the flush this long (for ever; 10s with --force)"),
        FLAG_SWITCH("force", &force, "Unmount even if in use, and leave the rest in the state"),
        FLAG_SWITCH("persist", &launch.persist,
                    "Wait out an outage of the origin, until --timeout"),
        FLAG_SWITCH("rescue", &launch.rescue, "As --force, but leave the rest in a rescue archive"),
        {0}};
    const struct usage usage = {
        "umount [options] MOUNTPOINT",
        "Flushes everything, then unmounts. If that fails the mount stays. The mount of a dead\n"
        "daemon is cleared, and its flush finished.",
        flags, 1, 1};
    const char *path = options_parse(&usage, argc, argv)[0];
    struct mount mount;
    struct why why;

    if (mounts_find(path, &mount, &why) < 0)
        return fail(&why);
    if (!mount.top) {
        auto_free char *quoted = advice_quote(mount.mountpoint);
        log_error("%s is not a mount point; did you mean 'stagefs umount %s'?", path, quoted);
        return EXIT_FAILURE;
    }
    force |= launch.rescue;
    if (force && timeout == FOREVER)
        timeout = FORCE_TIMEOUT;
    int control = control_connect(mount.state, &why);
    if (control >= 0)
        return umount_live(&mount, control, timeout, force, launch);
    if (control == -ECONNREFUSED || (control == -ENOENT && mountpoint_dead(&mount)))
        return umount_dead(&mount, timeout, launch);
    return fail(&why);
}
