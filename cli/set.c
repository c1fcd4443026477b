/* stagefs set: changes the limits and the logging of a live mount. */
#include <errno.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/inquiry.h"
#include "cli/options.h"
#include "fs/daemon/mounts.h"
#include "util/cleanup.h"
#include "util/text.h"

#define UNSET UINT64_MAX

/* The daemon has another current directory, and would wait for itself in its own mount. */
static int add_sink(json_t *request, const char *sink, const json_t *mount, struct why *why)
{
    auto_free char *resolved = NULL;
    struct mount holder;

    if (log_sink_is_file(sink)) {
        int rc = path_resolve(sink, &resolved);
        if (rc < 0)
            return why_set(why, rc, "cannot log to %s: %s", sink, strerror(-rc));
        json_auto_t *state = mounts_holding(resolved, &holder) ? text_json(holder.state) : NULL;
        if (json_equal(state, json_object_get(mount, "state")))
            return why_set(why, -EINVAL,
                           "cannot log to %s: it is in the mount; name a file outside it",
                           resolved);
    }
    return json_object_set_new(request, "log", text_json(resolved ? resolved : sink));
}

int command_set(int argc, char **argv)
{
    uint64_t max_ops = UNSET, max_bandwidth = UNSET;
    unsigned level = LEVEL_DEBUG + 1;
    const char *sink = NULL;
    const struct flag flags[] = {
        FLAG_NUMBER("max-ops", &max_ops, "Calls to the origin per second; 0 lifts the limit"),
        FLAG_SIZE("max-bandwidth", &max_bandwidth,
                  "Bytes to and from the origin per second; 0 lifts the limit"),
        FLAG_CHOICE("log-level", "error|warning|info|debug", &level, "What the daemon logs"),
        FLAG_TEXT("log", "stderr|syslog|FILE", &sink, "Where it logs; a FILE is opened anew"),
        {0}};
    const struct usage usage = {
        "set [options] MOUNTPOINT",
        "Changes the limits or the logging of a live mount, until it is unmounted.", flags, 1, 1};
    const char *path = options_parse(&usage, argc, argv)[0];
    json_auto_t *request = must(json_pack("{ss}", "request", "set")), *mounts = NULL, *reply = NULL;
    struct why why;

    if (max_ops != UNSET)
        json_object_set_new(request, "max_ops", json_integer((json_int_t)max_ops));
    if (max_bandwidth != UNSET)
        json_object_set_new(request, "max_bandwidth", json_integer((json_int_t)max_bandwidth));
    if (level <= LEVEL_DEBUG)
        json_object_set_new(request, "log_level", json_string(log_level_name(level)));
    if (!sink && json_object_size(request) == 1)
        usage_error(&usage,
                    "nothing to set: give --max-ops, --max-bandwidth, --log-level or --log");

    if (inquiry_mounts(path, &mounts, &why) < 0)
        return fail(&why);
    const json_t *mount = json_array_get(mounts, 0);
    if (sink && add_sink(request, sink, mount, &why) < 0)
        return fail(&why);
    return inquiry_ask(mount, TAKE(request), &reply, &why) < 0 ? fail(&why) : EXIT_SUCCESS;
}
