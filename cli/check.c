/* stagefs check */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/options.h"
#include "cli/salvage.h"
#include "daemon/control/control.h"
#include "daemon/host/host.h"
#include "daemon/mounts/mounts.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/text.h"
#include "util/units.h"

static json_t *list_pending(struct stage *stage, void *identity)
{
    return json_pack("{soso}", "list", stage_pending(stage), "writers",
                     writers_inspect(stage, identity));
}

/* A mount brings its own rules, but a recovery has only the state's. */
static json_t *list_faults(const struct state *state)
{
    struct rules *rules = NULL;
    json_t *faults = NULL;
    struct why why;

    if (inspect_faults(state, &faults, &why) < 0)
        return must(json_pack("[o]", text_json(why.text)));
    if (state_rules(state, &rules, &why) < 0)
        json_array_append_new(faults, text_json(why.text));
    rules_free(rules);
    return faults;
}

/* The files outside the state without which its origin cannot be opened. */
static json_t *list_missing(const struct state *state)
{
    static const char *const files[][3] = {
        {"inputs", "manifest", ""},
        {"ca_file", "certificates", ", or give recover a --ca-file"},
        {"token_file", "token", ", or give recover a --token-file"}};
    json_t *missing = must(json_array());

    for (size_t i = 0; i < COUNT(files); i++) {
        auto_free char *path = message_text(state->identity, files[i][0]);
        if (!path || !euidaccess(path, R_OK))
            continue;
        auto_free char *text =
            text_format("a recovery needs the mount's %s, %s: %s; put that back%s", files[i][1],
                        path, strerror(errno), files[i][2]);
        json_array_append_new(missing, text_json(text));
    }
    return missing;
}

static json_t *examine(const struct state *state)
{
    const bool used = state_used(state);
    json_t *faults = used ? list_faults(state) : must(json_array());
    json_t *unflushed = must(json_array()), *writers = must(json_array());
    json_auto_t *listed = NULL;
    struct why why;

    if (used && inspect_state(state, list_pending, state->identity, &listed, &why) < 0 &&
        !json_array_size(faults))
        json_array_append_new(faults, text_json(why.text));
    json_array_extend(unflushed, json_object_get(listed, "list"));
    json_array_extend(writers, json_object_get(listed, "writers"));
    bool rebooted = state->identity && state_check_boot(state, NULL) < 0;
    return must(json_pack("{so sO? sO? sb sb so so so so}", "state", text_json(state->path),
                          "origin", json_object_get(state->identity, "origin"), "mountpoint",
                          json_object_get(state->identity, "mountpoint"), "sound",
                          !json_array_size(faults), "rebooted", rebooted, "faults", faults,
                          "missing", used ? list_missing(state) : json_array(), "unflushed",
                          unflushed, "writers", writers));
}

static void print_text(const char *label, const json_t *text)
{
    auto_free char *raw = text_unescape(json_string_value(text) ?: "?"), *shown = text_escape(raw);

    printf("%s%s\n", label, shown);
}

static void print_report(const json_t *report)
{
    const json_t *unflushed = json_object_get(report, "unflushed"), *each;
    size_t index;

    print_text("state      ", json_object_get(report, "state"));
    print_text("origin     ", json_object_get(report, "origin"));
    printf("verdict    %s\n", json_is_true(json_object_get(report, "sound")) ? "sound" : "damaged");
    json_array_foreach(json_object_get(report, "faults"), index, each)
        print_text("fault      ", each);
    printf("unflushed  %zu\n", json_array_size(unflushed));
    json_array_foreach(unflushed, index, each)
    {
        printf("  %-10s %-7s %9s", json_string_value(json_object_get(each, "change")),
               json_string_value(json_object_get(each, "rule")),
               units_size(message_number(each, "bytes")).text);
        print_text("  ", json_object_get(each, "path"));
    }
}

static int check(const struct state *state, const char *copy_to, bool as_json)
{
    json_auto_t *report = examine(state);
    int status = EXIT_SUCCESS;
    struct why why;

    if (as_json) {
        json_dumpf(report, stdout, JSON_INDENT(2));
        putchar('\n');
    } else {
        print_report(report);
    }
    fflush(stdout);
    if (copy_to && state_used(state) && salvage_to_directory(state, copy_to, &why) < 0)
        status = fail(&why);
    const json_t *writers = json_object_get(report, "writers");
    writers_log(writers, LEVEL_WARNING);
    if (copy_to && json_array_size(writers)) {
        log_error("the copy may lack what is written from now on; copy again, to a new directory, "
                  "once those files are closed");
        status = EXIT_FAILURE;
    }
    const json_t *missing = json_object_get(report, "missing");
    for (size_t i = 0; i < json_array_size(missing); i++) {
        auto_free char *text = text_unescape(json_string_value(json_array_get(missing, i)));
        log_at(copy_to ? LEVEL_WARNING : LEVEL_ERROR, "%s", text);
        status = copy_to ? status : EXIT_FAILURE;
    }
    if (!json_is_true(json_object_get(report, "sound"))) {
        log_error("the state %s is damaged, and is left as it is%s", state->path,
                  copy_to ? "" : "; save its files with --copy-to DIR");
        return EXIT_FAILURE;
    }
    return state->identity && state_check_boot(state, &why) < 0 ? fail(&why) : status;
}

int command_check(int argc, char **argv)
{
    const char *given = NULL, *copy_to = NULL;
    bool as_json = false;
    const struct flag flags[] = {
        FLAG_TEXT("state", "DIR", &given, "The state of a mount that has ended"),
        FLAG_TEXT("copy-to", "DIR", &copy_to, "Copy the unflushed files there, replacing none"),
        FLAG_SWITCH("json", &as_json, "Print the findings as JSON"),
        {0}};
    const struct usage usage = {
        "check [options] --state DIR",
        "Verifies a state and lists what is unflushed. It changes nothing, and needs no origin.",
        flags};
    auto_state struct state *state = NULL;
    auto_free char *path = NULL;
    struct why why;

    options_parse(&usage, argc, argv);
    if (!given)
        usage_error(&usage, "--state is missing; 'stagefs list' shows the states");
    int rc = path_resolve(given, &path);
    if (rc < 0)
        why_set(&why, rc, "cannot find %s: %s", given, strerror(-rc));
    if (rc < 0 || account_become_owner(path, &why) < 0 || state_open(path, false, &state, &why) < 0)
        return fail(&why);
    return check(state, copy_to, as_json);
}
