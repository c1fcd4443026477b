#include "cli/inquiry.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "cli/directory.h"
#include "cli/locate.h"
#include "cli/settings.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "daemon/mounts/mounts.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

#define TIMEOUT_SECONDS 20

static json_t *describe(const char *mountpoint, const char *state, const char *path)
{
    return must(json_pack("{so so so}", "mountpoint", text_json(mountpoint), "state",
                          text_json(state), "path", text_json(path)));
}

/* NULL for a state that is only just being made. */
static json_t *describe_state(const char *state)
{
    json_auto_t *identity = NULL;

    if (state_identity(state, &identity, NULL) < 0)
        return NULL;
    auto_free char *mountpoint = message_text(identity, "mountpoint");
    return describe(mountpoint ? mountpoint : "", state, "");
}

json_t *inquiry_all(void)
{
    auto_free char **states = home_states(settings_load(NULL)->state_root);
    json_t *mounts = must(json_array());

    for (char **state = states; *state; state++) {
        json_array_append_new(mounts, describe_state(*state));
        free(*state);
    }
    return mounts;
}

/* Asks nothing of what is mounted there. */
static bool has_door(const char *state)
{
    auto_free char *door = path_join(state, LAUNCH_BIND_SOURCE);
    auto_close int fd = open(door, O_PATH | O_CLOEXEC);

    return fd >= 0;
}

/* The mounts in other namespaces, such as a run's, that hold a resolved path. */
static void add_apart(json_t *mounts, const char *resolved)
{
    auto_free char **states = home_states(settings_load(NULL)->state_root);

    for (size_t i = 0; states[i]; i++) {
        auto_free char *state = states[i], *rescued = state_rescued(state);
        json_auto_t *identity = NULL;
        if (state_identity(state, &identity, NULL) < 0 || (rescued && state_holder(state) < 0))
            continue;
        auto_free char *mountpoint = message_text(identity, "mountpoint");
        auto_free char *origin = message_text(identity, "origin");
        const char *top = path_within(resolved, mountpoint) ? mountpoint : NULL;
        if (!top && path_within(resolved, origin) && has_door(state))
            top = origin;
        if (top && *top == '/') {
            const char *rest = resolved + strlen(top);
            json_array_append_new(mounts, describe(mountpoint, state, rest + (*rest == '/')));
        }
    }
}

static json_t *mounts_at(const char *resolved)
{
    json_t *mounts = must(json_array());
    struct mount mount;

    if (mounts_holding(resolved, &mount))
        json_array_append_new(mounts, describe(mount.mountpoint, mount.state, mount.path));
    else
        add_apart(mounts, resolved);
    return mounts;
}

static enum location judge(const char *resolved)
{
    json_auto_t *mounts = mounts_at(resolved);
    enum location found = json_array_size(mounts) ? LOCATION_TOP : LOCATION_OUTSIDE;

    for (size_t i = 0; i < json_array_size(mounts); i++)
        if (json_string_length(json_object_get(json_array_get(mounts, i), "path")))
            found = LOCATION_INSIDE;
    return found;
}

int inquiry_path(const char *path, bool patient, json_t **mounts, struct why *why)
{
    auto_free char *resolved = NULL;
    int rc = locate(path, judge, patient, &resolved);

    if (rc < 0)
        return why_set(why, rc, "cannot find %s: %s", path, strerror(-rc));
    json_auto_t *found = mounts_at(resolved);
    auto_free char *lock = path_join(resolved, STATE_LOCK);
    if (!json_array_size(found) && !access(lock, F_OK))
        json_array_append_new(found, describe_state(resolved));
    if (!json_array_size(found))
        return why_set(why, -ENODEV,
                       "%s is not in a stagefs mount; 'stagefs list' shows the mounts", resolved);
    *mounts = TAKE(found);
    return 0;
}

int inquiry_mounts(const char *path, json_t **mounts, struct why *why)
{
    auto_free char *directory = path ? NULL : directory_current();
    struct mount mount;

    if (path)
        return inquiry_path(path, false, mounts, why);
    json_auto_t *all = directory && *directory == '/' && mounts_holding(directory, &mount)
                           ? must(json_pack("[o]", describe(mount.mountpoint, mount.state, "")))
                           : inquiry_all();
    if (!json_array_size(all))
        return why_set(why, -ENODEV, "you have no stagefs mount on this node");
    *mounts = TAKE(all);
    return 0;
}

static int ask(const char *state, json_t *request, json_t **reply, struct why *why)
{
    const struct timeval timeout = {.tv_sec = TIMEOUT_SECONDS};
    auto_close int fd = control_connect(state, why);

    if (fd < 0) {
        json_decref(request);
        return fd;
    }
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    int rc = control_call(fd, request, NULL, reply, why);
    if (rc == -EAGAIN)
        why_set(why, rc, "the daemon has not answered for %ds; see whether it is stopped or frozen",
                TIMEOUT_SECONDS);
    return rc;
}

int inquiry_ask(const json_t *mount, json_t *request, json_t **reply, struct why *why)
{
    auto_free char *state = message_text(mount, "state");
    auto_free char *mountpoint = message_text(mount, "mountpoint");
    int rc = ask(state, request, reply, why);

    return rc < 0 ? why_set(why, rc, "%s: %s", mountpoint, why->text) : 0;
}

char *reply_text(const json_t *reply, const char *key)
{
    auto_free char *raw = message_text(reply, key);

    return text_escape(raw ? raw : "");
}

double reply_number(const json_t *reply, const char *path)
{
    auto_free char *copy = must(strdup(path));

    for (char *rest = copy; rest;)
        reply = json_object_get(reply, strsep(&rest, "."));
    return json_number_value(reply);
}

static int64_t clamp(double value)
{
    return value < 0 ? 0 : value > 0x1p62 ? INT64_C(1) << 62 : (int64_t)value;
}

struct units_text reply_size(const json_t *reply, const char *path)
{
    return units_size(clamp(reply_number(reply, path)));
}

struct units_text reply_age(const json_t *reply, const char *path)
{
    return units_duration(clamp(reply_number(reply, path) * SECOND));
}

void print_json(const json_t *value)
{
    json_dumpf(value, stdout, JSON_REAL_PRECISION(12));
    putchar('\n');
}
