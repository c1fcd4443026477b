#include "cli/inquiry.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "fs/daemon/control.h"
#include "fs/daemon/mounts.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

#define PATIENCE_SECONDS 20

static json_t *describe(const char *mountpoint, const char *state, const char *path)
{
    return must(json_pack("{so so so}", "mountpoint", text_json(mountpoint), "state",
                          text_json(state), "path", text_json(path)));
}

static void add_mount(void *by_state, const struct mount *mount)
{
    auto_free char *key = text_escape(mount->state);
    bool foreign = access(mount->state, X_OK) < 0 && errno == EACCES;

    if (!foreign && !json_object_get(by_state, key))
        json_object_set_new(by_state, key, describe(mount->mountpoint, mount->state, ""));
}

json_t *inquiry_all(void)
{
    json_auto_t *by_state = must(json_object());
    json_t *mounts = must(json_array()), *mount;
    const char *state;

    mounts_each(add_mount, by_state);
    json_object_foreach(by_state, state, mount) json_array_append(mounts, mount);
    return mounts;
}

int inquiry_mounts(const char *path, json_t **mounts, struct why *why)
{
    struct mount mount;
    int rc = mounts_find(path ? path : ".", &mount, why);

    if (!rc)
        *mounts =
            must(json_pack("[o]", describe(mount.mountpoint, mount.state, path ? mount.path : "")));
    if (!rc || path)
        return rc;
    json_auto_t *all = inquiry_all();
    if (!json_array_size(all))
        return why_set(why, -ENODEV,
                       "you have no stagefs mount on this node; 'stagefs list' also shows the "
                       "states of dead ones");
    *mounts = TAKE(all);
    return 0;
}

static int ask(const char *state, json_t *request, json_t **reply, struct why *why)
{
    const struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    auto_close int fd = control_connect(state, why);

    if (fd < 0) {
        json_decref(request);
        return fd;
    }
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    int rc = control_call(fd, request, NULL, reply, why);
    if (rc == -EAGAIN)
        why_set(why, rc, "the daemon has not answered for %ds; see whether it is stopped or frozen",
                PATIENCE_SECONDS);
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
