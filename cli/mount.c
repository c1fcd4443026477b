/* stagefs mount */
#include <string.h>

#include "cli/commands.h"
#include "cli/settings.h"
#include "daemon/daemon.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"

/* Slurm numbers the steps that last as long as their job (batch, extern, interactive) from here. */
#define FIRST_JOB_LONG_STEP 0xfffffff0

static bool in_short_step(void)
{
    const char *step = getenv("SLURM_STEP_ID");

    return step && *step && strtoull(step, NULL, 10) < FIRST_JOB_LONG_STEP;
}

static void warn_if_left_underneath(const char *directory, const char *state)
{
    struct mount mount;

    if (directory && mounts_holding(directory, &mount) && !strcmp(mount.state, state))
        log_warning("your current directory is underneath the new mount; to enter the mount, run: "
                    "cd \"$PWD\"");
}

int command_mount(int argc, char **argv)
{
    bool foreground = false, this_step = false;
    const struct flag flags[] = {
        {"foreground", KIND_SWITCH, {.on = &foreground}, NULL, "Stay in front", 'f'},
        FLAG_SWITCH("this-step", &this_step, "Mount in an srun step, for that step alone"),
        {0}};
    struct usage usage = {
        "mount [options] ORIGIN MOUNTPOINT",
        "Shows ORIGIN at MOUNTPOINT, which may be the same directory, and returns once the mount\n"
        "serves. ORIGIN is a directory, http(s)://..., dav(s)://..., s3://BUCKET/PREFIX or null:.",
        flags, 2, 2};
    struct settings *settings = settings_load(&usage.more);
    char **operands = options_parse(&usage, argc, argv);
    const struct launch launch = {ROLE_MOUNT};
    struct launched launched;
    struct why why;

    settings->origin = operands[0];
    settings->mountpoint = operands[1];
    if (foreground)
        launch_foreground(settings, &launch);
    if (in_short_step() && !this_step) {
        log_error("Slurm would kill this mount at the end of the srun step; mount in the batch "
                  "script instead, or use 'srun stagefs run ...', or give --this-step if no "
                  "later step needs it");
        return EXIT_FAILURE;
    }
    auto_free char *directory = getcwd(NULL, 0);
    if (launch_background(settings, &launch, &launched, &why) < 0)
        return fail(&why);
    warn_if_left_underneath(directory, launched.state);
    return EXIT_SUCCESS;
}
