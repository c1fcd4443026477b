#include "cli/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "util/site.h"

static struct settings settings;

/* clang-format off */
static const struct flag mount_flags[] = {
    FLAG_TEXT("state", "DIR", &settings.state,
              "Where names and unflushed files are kept (default: in memory)"),
    FLAG_TEXT("state-root", "DIR", &settings.state_root,
              "Where default states go (/run/stagefs if writable, or /dev/shm)"),
    FLAG_TEXT("data", "DIR", &settings.data,
              "Where file bodies are kept (default: in the state)"),
    FLAG_CAPACITY("cache-size", &settings.cache_size,
              "Limit for bodies (a quarter of their filesystem or memory limit)"),
    FLAG_TEXT("input-cache", "DIR", &settings.input_cache,
              "Keep fetched data here, for your later and other mounts (off)"),
    FLAG_CAPACITY("input-cache-size", &settings.input_cache_size,
              "Limit for that (a quarter of its filesystem or memory limit)"),
    FLAG_DURATION("flush-delay", &settings.flush_delay,
                  "How long a change stays on the node (5s)"),
    FLAG_DURATION("ttl", &settings.ttl, "How long a change at the origin may go unseen (3s)"),
    FLAG_TEXT("rules", "FILE", &settings.rules, "Rules for paths; they override the profile's"),
    FLAG_LINES("rule", "'PATTERN WORDS'", &settings.rule_lines,
               "One more rule, after those; may be repeated"),
    FLAG_LIST("profile", "NAME", &settings.profile,
              "Built-in rules, such as batch or swift; may be repeated"),
    FLAG_CHOICE("io", "auto|daemon|passthrough", &settings.io,
                "Who moves file data: the daemon or the kernel (auto)"),
    FLAG_CHOICE("fsync", "origin|local", &settings.fsync,
                "How far fsync takes a file (origin)"),
    FLAG_NUMBER("max-ops", &settings.remote.max_ops, "Calls to the origin per second (unlimited)"),
    FLAG_SIZE("max-bandwidth", &settings.remote.max_bandwidth,
              "Bytes to and from the origin per second (unlimited)"),
    FLAG_TEXT("inputs", "FILE", &settings.remote.inputs,
              "A manifest of inputs to show in the mount"),
    FLAG_TEXT("inputs-base", "DIR|URL", &settings.remote.inputs_base,
              "Where its relative names are, as for a checksum list"),
    FLAG_TEXT("ca-file", "FILE", &settings.remote.ca_file, "Certificates to trust for TLS"),
    FLAG_TEXT("token-file", "FILE", &settings.remote.token_file, "A bearer token for the origin"),
    FLAG_SWITCH("xattrs", &settings.xattrs, "Support extended attributes"),
    FLAG_SWITCH("allow-other", &settings.allow_other, "Let other users into the mount"),
    FLAG_TEXT("user", "NAME", &settings.user, "As root: run the daemon as this user"),
    FLAG_CHOICE("log-level", "error|warning|info|debug", &settings.log_level,
                "What the daemon logs (warning)"),
    FLAG_TEXT("log", "stderr|syslog|FILE", &settings.log,
              "Where it logs (syslog in the background, otherwise stderr)"),
    FLAG_TEXT("stats", "FILE", &settings.stats, "Save the counters at the end, as JSON (%h: host, %p: pid)"),
    FLAG_TEXT("trace", "FILE", &settings.trace, "Record spans in the Chrome trace format"),
    {0}};
/* clang-format on */

static bool takes_path(const char *name, const char *value)
{
    if (!strcmp(name, "inputs-base") && strstr(value, "://"))
        return false;
    for (const struct flag *flag = mount_flags; flag->name; flag++)
        if (!strcmp(flag->name, name) && flag->kind == KIND_TEXT)
            return flag->text == &settings.log ? log_sink_is_file(value)
                                               : strcmp(flag->argument, "NAME") != 0;
    return false;
}

static int set_default(void *context, const char *name, const char *value, struct why *why)
{
    /* It would be relative to wherever each user happens to stand. */
    if (value && *value != '/' && takes_path(name, value))
        return why_set(why, -EINVAL,
                       "%s needs an absolute path, not '%s'; nothing is expanded here", name,
                       value);
    return options_set(mount_flags, name, value, why);
}

struct settings *settings_load(const struct flag **flags)
{
    struct why why;

    settings = SETTINGS_DEFAULT;
    if (site_read(set_default, NULL, &why) < 0)
        exit(fail(&why));
    if (flags)
        *flags = mount_flags;
    return &settings;
}
