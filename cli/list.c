/* stagefs list */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/settings.h"
#include "daemon/control/control.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/text.h"

/* A stopped daemon must not hide the others. */
#define ANSWER_TIMEOUT (5 * SECOND)

static json_t *count_unflushed(struct stage *stage, void *identity)
{
    return json_pack("{soso}", "unflushed", outcome_amount(stage_unflushed(stage)), "writers",
                     writers_inspect(stage, identity));
}

static json_t *ask_unflushed(const char *path)
{
    auto_close int control = control_connect(path, NULL);
    json_auto_t *status = NULL;

    if (control < 0)
        return NULL;
    control_set_timeout(control, ANSWER_TIMEOUT);
    if (control_call(control, json_pack("{ss}", "request", "status"), NULL, &status, NULL) < 0)
        return NULL;
    const json_t *pending = json_object_get(status, "pending");
    return outcome_amount((struct stage_amount){message_number(pending, "entries"),
                                                message_number(pending, "bytes")});
}

/* NULL for a state that has gone meanwhile. */
static json_t *describe(const char *path)
{
    static const char *const copied[] = {"origin", "mountpoint", "uid", "host"};
    json_auto_t *identity = NULL, *found = NULL;
    pid_t holder = state_holder(path);
    int rc = state_identity(path, &identity, NULL);

    if (holder < 0 && holder != -ESRCH)
        return NULL;
    if (holder < 0 && !rc)
        rc = inspect_path(path, count_unflushed, identity, &found, NULL);
    json_t *unflushed =
        holder >= 0 ? ask_unflushed(path) : json_incref(json_object_get(found, "unflushed"));
    json_t *row =
        must(json_pack("{so ss so? so?}", "state", text_json(path), "status",
                       holder >= 0              ? "live"
                       : !rc                    ? "dead"
                       : rc == -EPROTONOSUPPORT ? "newer"
                                                : "damaged",
                       "pid", holder > 0 ? json_integer(holder) : NULL, "unflushed", unflushed));
    for (size_t i = 0; i < COUNT(copied); i++)
        json_object_set(row, copied[i], json_object_get(identity, copied[i]) ?: json_null());
    json_object_set_new(row, "writers",
                        json_incref(json_object_get(found, "writers")) ?: json_array());
    return row;
}

/* Escaped again, since root reads what other users have written. */
static void print_field(const char *label, const json_t *row, const char *key)
{
    auto_free char *raw = message_text(row, key), *shown = text_escape(raw ? raw : "?");

    printf("%s%s\n", label, shown);
}

static void print_row(const json_t *row)
{
    const json_t *unflushed = json_object_get(row, "unflushed"), *writer;
    size_t index;

    printf("%-8s", json_string_value(json_object_get(row, "status")));
    print_field("", row, "mountpoint");
    print_field("        origin     ", row, "origin");
    print_field("        state      ", row, "state");
    if (message_number(row, "pid"))
        printf("        pid        %lld\n", (long long)message_number(row, "pid"));
    printf("        unflushed  %s\n",
           json_is_object(unflushed) ? outcome_describe(unflushed).text : "unknown");
    json_array_foreach(json_object_get(row, "writers"), index, writer)
    {
        auto_free char *shown = text_escape(writers_describe(writer).text);
        printf("        writer     %s; recover once it is closed\n", shown);
    }
}

int command_list(int argc, char **argv)
{
    struct settings *settings = settings_load(NULL);
    bool as_json = false, dead = false;
    const struct flag flags[] = {
        FLAG_SWITCH("json", &as_json, "Print a JSON array"),
        FLAG_TEXT("state-root", "DIR", &settings->state_root, "Also look for states here"),
        {0}};
    const struct usage usage = {
        "list [options]", "Shows your live and dead states on this node; for root, everyone's.",
        flags};
    json_auto_t *rows = must(json_array());

    options_parse(&usage, argc, argv);
    auto_free char **paths = home_states(settings->state_root);
    for (size_t i = 0; paths[i]; i++) {
        auto_free char *path = paths[i];
        json_t *row = describe(path);
        if (!row)
            continue;
        dead |= !strcmp(json_string_value(json_object_get(row, "status")), "dead");
        json_array_append_new(rows, row);
        if (!as_json)
            print_row(row);
    }
    if (as_json) {
        json_dumpf(rows, stdout, JSON_INDENT(2));
        putchar('\n');
    } else if (dead) {
        puts("To finish the flushes of the dead ones, run: stagefs recover --all");
    }
    return EXIT_SUCCESS;
}
