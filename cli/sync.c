/* stagefs sync */

#include "cli/commands.h"
#include "cli/flush.h"
#include "cli/inquiry.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "util/cleanup.h"
#include "util/clock.h"

static bool sync_mount(const json_t *mount, int64_t deadline, bool persist)
{
    auto_free char *state = message_text(mount, "state");
    json_auto_t *outcome = NULL;
    struct why why;
    auto_close int control = control_connect(state, &why);

    if (control < 0)
        return !fail(&why);
    int64_t left = deadline == FOREVER ? FOREVER : deadline - clock_now();
    json_t *request = flush_request("sync", left > 0 ? left : 0);
    json_object_set(request, "path", json_object_get(mount, "path"));
    json_object_set_new(request, "persist", json_boolean(persist));
    int rc = flush_await(control, request, NULL, &outcome, &why);
    return flush_report(rc, outcome, state, &why);
}

static bool sync_path(const char *path, int64_t deadline, bool persist)
{
    json_auto_t *mounts = NULL;
    struct why why;
    bool ok = true;

    if (inquiry_path(path, true, &mounts, &why) < 0)
        return !fail(&why);
    for (size_t i = 0; i < json_array_size(mounts); i++)
        ok &= sync_mount(json_array_get(mounts, i), deadline, persist);
    return ok;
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
