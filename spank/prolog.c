/* The prolog and the epilog, as root. stagefs bounds the time of both. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "spank/spank.h"
#include "util/cleanup.h"
#include "util/job_record.h"

/* The messages go to slurmd's log through a file: a pipe could be kept open by a hung process. */
static void run_logged(struct line line, const struct words *words)
{
    int fd = memfd_create("stagefs", MFD_CLOEXEC);
    FILE *messages = fd < 0 ? NULL : fdopen(fd, "r");
    char text[2048];

    program_run(line, words, messages ? fd : STDERR_FILENO);
    if (!messages)
        return;
    for (rewind(messages); fgets(text, sizeof text, messages);)
        slurm_error("job %s: %.*s", getenv("SLURM_JOB_ID"), (int)strcspn(text, "\n"), text);
    fclose(messages);
}

static void end_mount(struct line line, const char *record, const char *timeout)
{
    auto_words struct words words = {0};

    if (!record || access(record, F_OK) < 0)
        return;
    words_add(&words, JOB_PROGRAM);
    words_add(&words, "epilog");
    words_add(&words, "--timeout=%s", timeout);
    words_add(&words, "%s", record);
    run_logged(line, &words);
}

int slurm_spank_job_prolog(spank_t spank, int ac, char **av)
{
    const struct line line = {ac, av};
    const char *directory = getenv("SPANK_" ASKED_DIRECTORY);
    const char *rules = getenv("SPANK_" ASKED_RULES), *profile = getenv("SPANK_" ASKED_PROFILE);
    auto_free char *record = record_path(getenv("SLURM_JOB_ID"));
    auto_words struct words words = {0};
    uid_t user;

    /* That of an earlier run of this job, whose epilog was lost with its slurmd. */
    end_mount(line, record, "1s");
    if (!directory || !record || spank_get_item(spank, S_JOB_UID, &user))
        return 0;
    words_add(&words, JOB_PROGRAM);
    words_add(&words, "prolog");
    words_add(&words, "%s", record);
    words_add(&words, "%u", user);
    words_add(&words, "%s", directory);
    line_add_options(line, &words);
    if (rules)
        words_add(&words, "--rules=%s", rules);
    if (profile)
        words_add(&words, "--profile=%s", profile);
    run_logged(line, &words);
    return 0;
}

int slurm_spank_job_epilog(spank_t spank, int ac, char **av)
{
    const struct line line = {ac, av};
    auto_free char *record = record_path(getenv("SLURM_JOB_ID"));

    end_mount(line, record, line_setting(line, "epilog-timeout"));
    return 0;
}
