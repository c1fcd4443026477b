#include "cli/archives.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/inquiry.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "origin/rescue/rescue.h"
#include "util/cleanup.h"
#include "util/text.h"

#define ROW "  %-10s "

int archives_origin(const char *path, char **origin, struct why *why)
{
    auto_free char *resolved = NULL;
    struct mount mount;

    if (strstr(path, "://") || !strcmp(path, "null:"))
        return why_set(why, -EOPNOTSUPP,
                       "only a directory can hold rescue archives; for a dead mount of a URL, give "
                       "--state DIR or --all on its node");
    int rc = path_resolve(path, &resolved);
    if (rc < 0)
        return why_set(why, rc, "cannot find %s: %s", path, strerror(-rc));
    if ((rc = mountpoint_clear(resolved, why)) < 0)
        return rc;
    if (mounts_holding(resolved, &mount))
        return why_set(why, -EBUSY,
                       "%s is in a stagefs mount, which hides its origin's rescue archives; run "
                       "this outside that mount, or on another host",
                       resolved);
    *origin = TAKE(resolved);
    return 0;
}

static bool describe_user(const char *origin, uid_t uid, json_t *descriptions)
{
    auto_rescue_dir struct rescue_dir *dir = rescue_dir_open(origin, uid, NULL);
    json_auto_t *names = NULL;
    struct why why;
    bool ok = true;

    if (dir && rescue_list(dir, false, &names, &why) < 0)
        return !fail(&why);
    for (size_t i = 0; i < json_array_size(names); i++) {
        auto_free char *name = text_unescape(json_string_value(json_array_get(names, i)));
        json_t *description;
        int rc = rescue_describe(dir, name, &description, &why);
        if (rc) {
            ok &= rc == -ENOENT || !fail(&why);
            continue;
        }
        json_object_set_new(description, "origin", text_json(origin));
        json_object_set_new(description, "uid", json_integer(uid));
        json_array_append_new(descriptions, description);
    }
    return ok;
}

static int is_rescue_directory(const struct dirent *entry)
{
    return !strncmp(entry->d_name, RESCUE_PREFIX, strlen(RESCUE_PREFIX));
}

bool archives_describe(const char *path, json_t *descriptions)
{
    auto_free struct dirent **found = NULL;
    auto_free char *origin = NULL;
    struct mount mount;
    bool ok = true;

    if (path_resolve(path, &origin) < 0 || mounts_holding(origin, &mount))
        return true;
    if (geteuid())
        return describe_user(origin, geteuid(), descriptions);
    int count = scandir(origin, &found, is_rescue_directory, versionsort);
    for (int i = 0; i < count; i++) {
        auto_free struct dirent *entry = found[i];
        char *end;
        unsigned long uid = strtoul(entry->d_name + strlen(RESCUE_PREFIX), &end, 10);
        ok &= *end || describe_user(origin, (uid_t)uid, descriptions);
    }
    return ok;
}

void archives_print(const json_t *description)
{
    auto_free char *archive = reply_text(description, "archive");
    auto_free char *host = reply_text(description, "host");
    auto_free char *origin = message_text(description, "origin");
    auto_free char *advice = text_escape(advice_deliver(origin).text);

    printf("%s\n" ROW "%s ago on %s, by uid %.0f\n", archive, "rescued",
           reply_age(description, "age").text, host, reply_number(description, "uid"));
    printf(ROW "%s\n", "pending", outcome_describe(description).text);
    printf(ROW "%s\n", "next",
           json_is_true(json_object_get(description, "delivering")) ? "they are being delivered"
                                                                    : advice);
}
