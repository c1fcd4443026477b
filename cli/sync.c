/* stagefs sync */

#include "cli/commands.h"
#include "cli/flush.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

static bool sync_path(const char *path, int64_t deadline, bool persist)
{
    json_auto_t *outcome = NULL;
    struct mount mount;
    struct why why;

    if (mounts_find(path, &mount, &why) < 0)
        return !fail(&why);
    auto_close int control = control_connect(mount.state, &why);
    if (control < 0)
        return !fail(&why);
    int64_t left = deadline == FOREVER ? FOREVER : deadline - clock_now();
    json_t *request = flush_request("sync", left > 0 ? left : 0);
    json_object_set_new(request, "path", text_json(mount.path));
    json_object_set_new(request, "persist", json_boolean(persist));
    int rc = flush_await(control, request, NULL, &outcome, &why);
    return flush_report(rc, outcome, mount.state, &why);
}

int command_sync(int argc, char **argv)
{
    int64_t timeout = FOREVER;
    bool persist = false;
    const struct flag flags[] = {
        FLAG_DURATION("timeout", &timeout, "Stop waiting after this long; the flush goes on"),
        FLAG_SWITCH("persist", &persist, "Wait out an outage of the origin, until --timeout"),
        {0}};
    const struct usage usage = {
        "sync [options] PATH...",
        "Flushes everything at and below each PATH, and returns once it is durable at the origin.",
        flags, 1, ANY_NUMBER};
    char **paths = options_parse(&usage, argc, argv);
    int64_t deadline = clock_after(clock_now(), timeout);
    bool ok = true;

    for (; *paths; paths++)
        ok &= sync_path(*paths, deadline, persist);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
