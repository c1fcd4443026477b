/* stagefs rules: says what applies to a path, and from which line. */
#include "rules/rules.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/commands.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/text.h"

static int load(const char *file, const char *lines, struct rules **rules, struct why *why)
{
    auto_free char *loaded = NULL;
    size_t size = 0;
    int rc = 0;

    if (file && (rc = rules_read(file, &loaded, &size, why)) == 0)
        rc = rules_add(rules, file, loaded, size, why);
    if (rc == 0 && lines)
        rc = rules_add(rules, "--rule", lines, strlen(lines), why);
    if (rc == 0)
        rules_warn(*rules);
    return rc;
}

static bool ends_in_slash(const char *path)
{
    return *path && path[strlen(path) - 1] == '/';
}

/* `given` is read from the root of a mount that need not exist. */
static json_t *explain_here(const struct rules *rules, const char *given, struct why *why)
{
    auto_free char *path = path_clean(given);

    if (path)
        return rules_explain(rules, path, ends_in_slash(given));
    why_set(why, -EINVAL, "%s: write the path from the mount's root, without '..'", given);
    return NULL;
}

static json_t *explain_mounted(const char *given, struct why *why)
{
    json_auto_t *reply = NULL;
    struct mount mount;
    struct stat st;

    int rc = mounts_find(given, &mount, why);
    if (rc == -ENODEV)
        why_set(why, rc, "%s is not in a stagefs mount; give --rules or --profile to try rules out",
                given);
    if (rc < 0)
        return NULL;
    bool directory = ends_in_slash(given) || (stat(given, &st) == 0 && S_ISDIR(st.st_mode));
    json_t *request = json_pack("{ss so sb}", "request", "rules", "path", text_json(mount.path),
                                "directory", directory);
    if (control_ask(mount.state, request, &reply, why) < 0)
        return NULL;
    return json_incref(json_object_get(reply, "words"));
}

static void print_row(const json_t *row)
{
    const json_t *word;
    size_t i;

    puts(json_string_value(json_object_get(row, "path")));
    json_array_foreach(json_object_get(row, "words"), i, word)
    {
        auto_free char *text = message_text(word, "text");

        printf("  %-12s ", json_string_value(json_object_get(word, "word")));
        if (!text) {
            puts("the default");
            continue;
        }
        for (char *c = text; *c; c++)
            if ((unsigned char)*c < ' ')
                *c = ' ';
        printf("%s:%d: %s\n", json_string_value(json_object_get(word, "source")),
               (int)message_number(word, "line"), text);
    }
}

static int explain(const struct rules *rules, char **paths, bool json)
{
    json_auto_t *rows = json_array();
    int status = EXIT_SUCCESS;
    struct why why = {"the daemon's answer has no rules"};

    for (; *paths; paths++) {
        json_t *words = rules ? explain_here(rules, *paths, &why) : explain_mounted(*paths, &why);
        if (!words) {
            status = fail(&why);
            continue;
        }
        json_t *row = json_pack("{so so}", "path", text_json(*paths), "words", words);
        if (!json)
            print_row(row);
        json_array_append_new(rows, row);
    }
    if (json) {
        json_dumpf(rows, stdout, JSON_INDENT(2));
        putchar('\n');
    }
    return status;
}

int command_rules(int argc, char **argv)
{
    const char *file = NULL, *lines = NULL, *profile = NULL;
    auto_free char *text = NULL;
    bool json = false;
    const struct flag flags[] = {
        FLAG_TEXT("rules", "FILE", &file, "Try this rules file; with no PATH, only check it"),
        FLAG_LINES("rule", "'PATTERN WORDS'", &lines, "Try this rule too; may be repeated"),
        FLAG_LIST("profile", "NAME", &profile, "Try this profile; alone, print it"),
        FLAG_SWITCH("json", &json, "Print JSON"),
        {0}};
    const struct usage usage = {
        "rules [options] PATH...",
        "Says which rules apply to each PATH in a mount, and from which line. With --rules,\n"
        "--rule or --profile no mount is needed: PATH is then read from the mount's root, and a\n"
        "final slash makes it a directory.",
        flags, 0, ANY_NUMBER};
    char **paths = options_parse(&usage, argc, argv);
    struct rules *rules = NULL;
    struct why why;

    if (!*paths && !file && !lines && !profile)
        usage_error(&usage, "rules needs a PATH, --rules, --rule or --profile");
    int rc = rules_add_profiles(&rules, profile, &text, &why) ?: load(file, lines, &rules, &why);
    int status = rc < 0 ? fail(&why) : explain(rules, paths, json);
    if (!status && !*paths && !file && !lines && !json)
        fputs(text, stdout);
    rules_free(rules);
    return status;
}
