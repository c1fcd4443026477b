/* stagefs bench: one workload, directly and through stagefs. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "bench/bench.h"
#include "cli/commands.h"
#include "cli/settings.h"
#include "util/cleanup.h"
#include "util/text.h"

enum {
    DEFAULT_TASKS = 1000,
    DEFAULT_WORKERS = 8
};

/* The mount options go on to `stagefs mount` as they were typed, so this copy of their table keeps
 * each one's text. */
static struct {
    struct flag flags[TRIAL_MOST_OPTIONS];
    const char *texts[TRIAL_MOST_OPTIONS];
    bool switches[TRIAL_MOST_OPTIONS];
} typed;

static void copy_flags(const struct flag *mount_flags)
{
    for (size_t i = 0; mount_flags[i].name && i < TRIAL_MOST_OPTIONS - 1; i++) {
        struct flag *flag = &typed.flags[i];

        *flag = mount_flags[i];
        if (flag->kind == KIND_SWITCH) {
            flag->on = &typed.switches[i];
        } else {
            flag->kind = flag->kind == KIND_LINES ? KIND_LINES : KIND_TEXT;
            flag->text = &typed.texts[i];
        }
    }
}

/* Checks the typed options into the settings, and returns the end of `words`. */
static const char **pass_on(const struct usage *usage, const struct flag *mount_flags,
                            const char **words)
{
    struct why why;

    for (size_t i = 0; typed.flags[i].name; i++) {
        const char *name = typed.flags[i].name, *text = typed.switches[i] ? "yes" : typed.texts[i];

        if (text && options_set(mount_flags, name, text, &why) < 0)
            usage_error(usage, "%s", why.text);
        if (text)
            *words++ = text_format("--%s=%s", name, text);
    }
    return words;
}

static void check(const struct usage *usage, const struct trial_config *config)
{
    struct why why;

    if (!config->workers || config->workers > STORM_MOST_WORKERS)
        usage_error(usage, "--workers takes a number from 1 to %d", STORM_MOST_WORKERS);
    if (config->no_meter && (config->latency || config->origin_ops))
        usage_error(usage, "--latency and --origin-ops need the meter; leave out --no-meter");
    if (config->job && (config->command || config->seed))
        usage_error(usage, "--job brings its own command and inputs; leave out CMD and --seed");
    if (config->second && !config->command && !config->job)
        usage_error(usage, "the storm cannot run twice in one tree; give --second a --job or CMD");
    if (config->pack &&
        (*config->pack == '/' || path_within(config->pack, "..") || strstr(config->pack, "/..")))
        usage_error(usage, "--pack takes a path inside the inputs, such as data");
    if (trees_check_patterns(config->ignore, &why) < 0)
        usage_error(usage, "--ignore: %s", why.text);
}

static const char *job_name(unsigned index)
{
    const char *name = TRIAL_JOBS;

    while (index--)
        name = strchr(name, '|') + 1;
    return must(strndup(name, strcspn(name, "|")));
}

static int show(json_t *result, bool json)
{
    if (json) {
        json_dumpf(result, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
    } else {
        trial_print(result);
    }
    fflush(stdout);
    if (json_is_true(json_object_get(result, "untouched")))
        log_warning("the command never touched the directory that it was started in, so these "
                    "figures say nothing; only what it does there is staged: use relative paths");
    if (json_is_true(json_object_get(json_object_get(result, "trees"), "same")))
        return EXIT_SUCCESS;
    log_error("the runs left different trees; --ignore leaves out files that hold times or process "
              "ids, and --keep keeps both trees");
    return EXIT_FAILURE;
}

int command_bench(int argc, char **argv)
{
    static struct trial_config config = {.workers = DEFAULT_WORKERS};
    const struct flag *mount_flags;
    const struct settings *settings = settings_load(&mount_flags);
    unsigned job = UINT_MAX;
    bool json = false;
    /* clang-format off */
    const struct flag flags[] = {
        FLAG_CHOICE("job", TRIAL_JOBS, &job, "Run an everyday job instead of the storm"),
        FLAG_SWITCH("second", &config.second, "Measure a second run, as with --input-cache"),
        FLAG_NUMBER("tasks", &config.tasks, "Tasks in the storm (1000), or in CMD, for rates"),
        FLAG_NUMBER("workers", &config.workers, "The storm's tasks at once (8)"),
        FLAG_TEXT("seed", "DIR", &config.seed, "Inputs to copy into the scratch directory"),
        FLAG_TEXT("pack", "PATH", &config.pack, "Pack this directory of the inputs for the mount"),
        FLAG_TEXT("ignore", "PATTERN,...", &config.ignore, "Names to leave out of the comparison"),
        FLAG_DURATION("latency", &config.latency, "Delay every request to DIR by this (0)"),
        FLAG_NUMBER("origin-ops", &config.origin_ops, "Let DIR serve N requests a second"),
        FLAG_SWITCH("no-meter", &config.no_meter, "Use DIR itself: exact times, but no counts"),
        FLAG_SWITCH("keep", &config.keep, "Keep the scratch directory"),
        FLAG_SWITCH("json", &json, "Print the result as JSON"),
        {0}};
    /* clang-format on */
    const struct usage usage = {
        "bench [options] DIR [-- CMD...]",
        "Runs CMD, a --job, or a storm of Swift-like tasks, in a scratch directory in DIR:\n"
        "directly, and then through stagefs. Checks that both leave the same tree, and compares\n"
        "their times and requests. The storm uses the swift profile unless rules are given.",
        flags,
        1,
        ANY_NUMBER,
        &config.command,
        typed.flags};

    copy_flags(mount_flags);
    char **operands = options_parse(&usage, argc, argv);
    if (operands[1])
        usage_error(&usage, "unexpected argument '%s'; a command goes after --", operands[1]);
    config.directory = operands[0];
    config.job = job == UINT_MAX ? NULL : job_name(job);
    check(&usage, &config);

    const char **end = pass_on(&usage, mount_flags, config.mount_options);
    bool storm = !config.command && !config.job;
    if (storm && !settings->profile && !settings->rules && !settings->rule_lines)
        *end = "--profile=swift";
    if (storm && !config.tasks)
        config.tasks = DEFAULT_TASKS;

    json_auto_t *result = NULL;
    struct why why;
    return trial_run(&config, &result, &why) < 0 ? fail(&why) : show(result, json);
}
