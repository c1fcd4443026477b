/* In sbatch, salloc and srun: the options, and the barrier before a step. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "spank/spank.h"
#include "util/cleanup.h"
#include "util/job_record.h"

SPANK_PLUGIN(stagefs, 1)

enum {
    DIRECTORY,
    RULES,
    PROFILE,
    OPTION_COUNT
};

static int take_option(int which, const char *value, int remote);

static struct spank_option options[OPTION_COUNT] = {
    {"stagefs", "DIR", "Keep the job's files in DIR (the current directory) on its nodes.", 2,
     DIRECTORY, take_option},
    {"stagefs-rules", "FILE", "Rules for that mount; see stagefs-rules(5).", 1, RULES, take_option},
    {"stagefs-profile", "NAME", "Built-in rules for that mount.", 1, PROFILE, take_option}};
static const char *const variables[OPTION_COUNT] = {ASKED_DIRECTORY, ASKED_RULES, ASKED_PROFILE};
static char *given[OPTION_COUNT];

static int take_option(int which, const char *value, int remote)
{
    free(given[which]);
    given[which] = must(strdup(value && *value ? value : which == DIRECTORY ? "." : ""));
    return 0;
}

int slurm_spank_init(spank_t spank, int ac, char **av)
{
    for (int i = 0; i < OPTION_COUNT; i++)
        spank_option_register(spank, &options[i]);
    return 0;
}

/* Slurm ignores an error that an `optional` plugin returns. */
#define refuse(...) (slurm_error(__VA_ARGS__), exit(EXIT_FAILURE))

static void make_absolute(int which)
{
    char *path = realpath(given[which], NULL);

    if (!path)
        refuse("--%s: cannot find %s: %s", options[which].name, given[which], strerror(errno));
    free(TAKE_AS(given[which], path));
}

/* The node checks again; here the user hears of it before the job has waited in the queue. */
static void check_request(struct line line)
{
    auto_words struct words words = {0};
    struct stat st;

    make_absolute(DIRECTORY);
    const char *directory = given[DIRECTORY];
    if (stat(directory, &st) < 0 || !S_ISDIR(st.st_mode) || !may_cover(directory, &st, getuid()))
        refuse("--stagefs: cannot mount on %s; name a directory that you may write to, and that "
               "is yours if it has the sticky bit",
               directory);
    if (!given[RULES] && !given[PROFILE])
        return;
    words_add(&words, "stagefs");
    words_add(&words, "rules");
    if (given[RULES]) {
        make_absolute(RULES);
        words_add(&words, "--rules=%s", given[RULES]);
    }
    if (given[PROFILE])
        words_add(&words, "--profile=%s", given[PROFILE]);
    if (program_run(line, &words, STDERR_FILENO))
        exit(EXIT_FAILURE);
}

/* Slurm would hand the options as they were typed to each job that this one submits, in whatever
 * directory. And a new job must not inherit what the one around it has asked for. */
static void forget_request(spank_t spank, bool new_job)
{
    for (int i = 0; i < OPTION_COUNT; i++) {
        auto_words struct words names = {0};
        words_add(&names, "_SLURM_SPANK_OPTION_stagefs_%s", options[i].name);
        for (char *dash; (dash = strchr(names.items[0], '-'));)
            *dash = '_';
        words_add(&names, "SLURM_SPANK_%s", variables[i]);
        unsetenv(names.items[0]);
        spank_job_control_unsetenv(spank, names.items[0]);
        if (new_job) {
            unsetenv(names.items[1]);
            spank_job_control_unsetenv(spank, variables[i]);
        }
    }
}

static void join_job(void)
{
    const char *covered = getenv("SLURM_SPANK_" ASKED_DIRECTORY);

    if (!covered)
        refuse("--stagefs is for a whole job, and this one has begun without it; give it to "
               "sbatch or salloc, or use 'srun stagefs run . . -- COMMAND'");
    make_absolute(DIRECTORY);
    size_t length = strlen(covered);
    if (strncmp(given[DIRECTORY], covered, length) || !strchr("/", given[DIRECTORY][length]))
        refuse("--stagefs: this job's mount is on %s, and a step cannot have another", covered);
}

/* Without PrologFlags=Alloc a node's prolog runs at its first step, and knows only what that step's
 * srun passes. srun forgets what it has inherited. */
static void pass_request(spank_t spank, bool step)
{
    for (int i = 0; i < OPTION_COUNT; i++) {
        auto_words struct words inherited = {0};
        words_add(&inherited, "SLURM_SPANK_%s", variables[i]);
        const char *value = step ? getenv(inherited.items[0]) : given[i];
        if (value && spank_job_control_setenv(spank, variables[i], value, 1))
            refuse("--%s: Slurm cannot pass it to the job", options[i].name);
        /* For an srun among the tasks of one that makes its own job. */
        if (value && !step)
            setenv(inherited.items[0], value, 1);
    }
}

/* Tells the mount, if the caller runs in one. */
static int tell_mount(struct line line, const char *event)
{
    auto_free char *record = record_path(getenv("SLURM_JOB_ID"));
    auto_words struct words words = {0};

    if (!record || access(record, F_OK) < 0)
        return EXIT_SUCCESS;
    words_add(&words, JOB_PROGRAM);
    words_add(&words, "%s", event);
    words_add(&words, "--stall-timeout=%s", line_setting(line, "stall-timeout"));
    words_add(&words, "%s", record);
    return program_run(line, &words, STDERR_FILENO);
}

int slurm_spank_init_post_opt(spank_t spank, int ac, char **av)
{
    const struct line line = {ac, av};
    bool step = spank_context() == S_CTX_LOCAL && getenv("SLURM_JOB_ID");

    if (spank_remote(spank))
        return 0;
    int status = tell_mount(line, "launch");
    if (status)
        exit(status);
    forget_request(spank, !step);
    if (!given[DIRECTORY] && (given[RULES] || given[PROFILE]))
        refuse("--%s needs --stagefs", options[given[RULES] ? RULES : PROFILE].name);
    if (given[DIRECTORY] && step)
        join_job();
    else if (given[DIRECTORY])
        check_request(line);
    pass_request(spank, step);
    return 0;
}

/* Also after sbatch, which may have waited for its job. */
int slurm_spank_exit(spank_t spank, int ac, char **av)
{
    if (spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR)
        tell_mount((struct line){ac, av}, "return");
    return 0;
}
