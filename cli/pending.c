/* stagefs pending: what is unflushed, how old it is, and why it waits. */
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/inquiry.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "util/cleanup.h"
#include "util/text.h"

#define COLUMNS "%6s %8s  %-10s %-7s %-*s  %s\n"
/* A longer reason shifts its own row only. */
#define WIDEST_REASON 40

/* Adds the changes at and below the mount's "path", each with its "mountpoint". */
static int gather(const json_t *mount, json_t *changes, struct why *why)
{
    auto_free char *top = message_text(mount, "path");
    json_auto_t *reply = NULL;
    int rc = inquiry_ask(mount, json_pack("{ss}", "request", "pending"), &reply, why);
    const json_t *list = json_object_get(reply, "pending");

    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *change = json_array_get(list, i);
        auto_free char *path = message_text(change, "path");
        if (path && path_within(path, top)) {
            json_object_set(change, "mountpoint", json_object_get(mount, "mountpoint"));
            json_array_append(changes, change);
        }
    }
    return rc;
}

static int reason_width(const json_t *changes)
{
    size_t width = strlen("WHY");

    for (size_t i = 0; i < json_array_size(changes); i++) {
        size_t length = json_string_length(json_object_get(json_array_get(changes, i), "reason"));
        if (length > width && length <= WIDEST_REASON)
            width = length;
    }
    return (int)width;
}

static void print_table(const json_t *changes, bool full_paths)
{
    int width = reason_width(changes);

    if (json_array_size(changes))
        printf(COLUMNS, "AGE", "SIZE", "CHANGE", "RULE", width, "WHY", "PATH");
    for (size_t i = 0; i < json_array_size(changes); i++) {
        const json_t *row = json_array_get(changes, i);
        auto_free char *change = reply_text(row, "change"), *rule = reply_text(row, "rule");
        auto_free char *reason = reply_text(row, "reason"), *inside = reply_text(row, "path");
        auto_free char *mountpoint = reply_text(row, "mountpoint");
        auto_free char *path = path_join(full_paths ? mountpoint : "", inside);
        printf(COLUMNS, reply_age(row, "age").text, reply_size(row, "bytes").text, change, rule,
               width, reason, *path ? path : ".");
    }
}

int command_pending(int argc, char **argv)
{
    bool json = false;
    const struct flag flags[] = {FLAG_SWITCH("json", &json, "Print a JSON array"), {0}};
    const struct usage usage = {
        "pending [options] [PATH]",
        "Lists what is unflushed at and below PATH, oldest first, and why it waits. Without PATH\n"
        "it lists the mount that holds the current directory, or else all of yours on this node.",
        flags, 0, 1};
    const char *path = options_parse(&usage, argc, argv)[0];
    json_auto_t *mounts = NULL, *changes = must(json_array());
    int status = EXIT_SUCCESS;
    struct why why;

    if (inquiry_mounts(path, &mounts, &why) < 0)
        return fail(&why);
    for (size_t i = 0; i < json_array_size(mounts); i++)
        if (gather(json_array_get(mounts, i), changes, &why) < 0)
            status = fail(&why);
    /* An empty array would say that nothing is pending. */
    if (json && (status == EXIT_SUCCESS || json_array_size(changes)))
        print_json(changes);
    else if (!json)
        print_table(changes, json_array_size(mounts) > 1);
    return status;
}
