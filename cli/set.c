/* stagefs set: changes the limits and the logging of a live mount. */
#include <string.h>

#include "cli/commands.h"
#include "cli/inquiry.h"
#include "cli/options.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/text.h"

#define UNSET UINT64_MAX

/* The daemon has another current directory. */
static int add_sink(json_t *request, const char *sink, struct why *why)
{
    auto_free char *resolved = NULL;
    int rc = log_sink_is_file(sink) ? path_resolve(sink, &resolved) : 0;

    if (rc < 0)
        return why_set(why, rc, "cannot log to %s: %s", sink, strerror(-rc));
    return json_object_set_new(request, "log", text_json(resolved ? resolved : sink));
}

static bool lowered(const json_t *request, const json_t *reply, const char *key)
{
    return json_object_get(request, key) && reply_number(request, key) != reply_number(reply, key);
}

static void tell_of_ceilings(const json_t *mount, const json_t *request, const json_t *reply)
{
    auto_free char *mountpoint = reply_text(mount, "mountpoint");

    if (lowered(request, reply, "max_ops"))
        log_warning("%s: --max-ops is lowered to the site's ceiling, %.0f", mountpoint,
                    reply_number(reply, "max_ops"));
    if (lowered(request, reply, "max_bandwidth"))
        log_warning("%s: --max-bandwidth is lowered to the site's ceiling, %s", mountpoint,
                    reply_size(reply, "max_bandwidth").text);
}

static int send_to_each(const json_t *mounts, json_t *request)
{
    int status = EXIT_SUCCESS;
    struct why why;

    for (size_t i = 0; i < json_array_size(mounts); i++) {
        json_auto_t *reply = NULL;
        if (inquiry_ask(json_array_get(mounts, i), json_incref(request), &reply, &why) < 0)
            status = fail(&why);
        else
            tell_of_ceilings(json_array_get(mounts, i), request, reply);
    }
    return status;
}

int command_set(int argc, char **argv)
{
    uint64_t max_ops = UNSET, max_bandwidth = UNSET;
    unsigned level = LEVEL_DEBUG + 1;
    const char *sink = NULL;
    bool all = false;
    const struct flag flags[] = {
        FLAG_NUMBER("max-ops", &max_ops, "Calls to the origin per second; 0 lifts the limit"),
        FLAG_SIZE("max-bandwidth", &max_bandwidth,
                  "Bytes to and from the origin per second; 0 lifts the limit"),
        FLAG_CHOICE("log-level", "error|warning|info|debug", &level, "What the daemon logs"),
        FLAG_TEXT("log", "stderr|syslog|FILE", &sink, "Where it logs; a FILE is opened anew"),
        FLAG_SWITCH("all", &all, "Change all your mounts on this node; for root, everyone's"),
        {0}};
    const struct usage usage = {
        "set [options] MOUNTPOINT | --all",
        "Changes the limits or the logging of a live mount, until it is unmounted.", flags, 0, 1};
    const char *path = options_parse(&usage, argc, argv)[0];
    json_auto_t *request = must(json_pack("{ss}", "request", "set"));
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
    if (all == (path != NULL))
        usage_error(&usage, "give either MOUNTPOINT or --all");

    json_auto_t *mounts = all ? inquiry_all() : NULL;
    if ((sink && add_sink(request, sink, &why) < 0) ||
        (!all && inquiry_mounts(path, &mounts, &why) < 0))
        return fail(&why);
    return send_to_each(mounts, request);
}
