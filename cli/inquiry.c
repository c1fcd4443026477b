#include "cli/inquiry.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "cli/settings.h"
#include "daemon/control/control.h"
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

static json_t *describe_path(const char *path, struct why *why)
{
    auto_free char *resolved = NULL;
    struct mount mount;

    if (!mounts_find(path ? path : ".", &mount, why))
        return describe(mount.mountpoint, mount.state, path ? mount.path : "");
    if (!path || path_resolve(path, &resolved) < 0)
        return NULL;
    auto_free char *lock = path_join(resolved, STATE_LOCK);
    return access(lock, F_OK) < 0 ? NULL : describe_state(resolved);
}

int inquiry_mounts(const char *path, json_t **mounts, struct why *why)
{
    json_t *mount = describe_path(path, why);

    if (mount)
        *mounts = must(json_pack("[o]", mount));
    if (mount || path)
        return mount ? 0 : -ENODEV;
    json_auto_t *all = inquiry_all();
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
