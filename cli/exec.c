/* stagefs exec */
#include "cli/exec.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "cli/commands.h"
#include "cli/demand.h"
#include "cli/directory.h"
#include "cli/flush.h"
#include "cli/keeper.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "util/cleanup.h"
#include "util/descriptors.h"
#include "util/text.h"

/* How long to wait for a mount that is going away, so as to make the next. */
#define HANDOVER_TIMEOUT (60 * SECOND)
#define HANDOVER_PAUSE_US 20000

struct task_request {
    const char *mount_path;
    int64_t timeout;
    char **command;  /* NULL: the task is the process that has started this one */
    char *directory; /* NULL if it has no path */
};

static const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

struct inheritance {
    dev_t device;
    json_t *inodes;
};

static void note_if_written(void *context, int fd)
{
    const struct inheritance *inheritance = context;
    int flags = fcntl(fd, F_GETFL);
    struct statx st;

    if (flags >= 0 && (flags & O_ACCMODE) != O_RDONLY &&
        !statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &st) &&
        makedev(st.stx_dev_major, st.stx_dev_minor) == inheritance->device)
        json_array_append_new(inheritance->inodes, json_integer((json_int_t)st.stx_ino));
}

/* Returns the task's connection; -EAGAIN if the mount is going away. */
static int begin(const struct task_request *task, const struct mount *mount, struct why *why)
{
    struct inheritance inheritance = {mount->device, must(json_array())};
    json_auto_t *reply = NULL;
    struct mount now;

    descriptors_each(note_if_written, &inheritance);
    json_auto_t *request = json_pack("{ss so sb}", "request", "begin", "inherited",
                                     inheritance.inodes, "parent", !task->command);
    auto_close int control = control_connect(mount->state, why);
    int rc = control < 0 ? control : control_call(control, TAKE(request), NULL, &reply, why);
    if (rc == -ENOENT && !(mounts_holding(mount->mountpoint, &now) && now.device == mount->device))
        return why_set(why, -EAGAIN, "%s has just been unmounted", mount->mountpoint);
    if (!rc && json_is_true(json_object_get(reply, "ending")))
        rc =
            why_set(why, -EAGAIN, "%s is being unmounted; mount it again first", mount->mountpoint);
    return rc ? rc : TAKE_FD(control);
}

static int find(const struct task_request *request, struct mount *mount, struct why *why)
{
    const char *named = request->mount_path ? request->mount_path : variable("STAGEFS_MOUNT");

    if (!request->mount_path && request->directory && mounts_holding(request->directory, mount))
        return 0;
    if (named)
        return mounts_find(named, mount, why) < 0 ? -ENODEV : 0;
    return why_set(why, -ENODEV, "%s is not in a stagefs mount",
                   request->directory ? request->directory : "the current directory");
}

/* Returns the task's connection; -ENODEV if there is no mount, and none was asked for. */
static int join(const struct task_request *request, struct mount *mount, struct why *why)
{
    const char *origin = variable("STAGEFS_ORIGIN");
    const char *point = request->mount_path ? request->mount_path : variable("STAGEFS_MOUNT");
    int64_t deadline = clock_now() + HANDOVER_TIMEOUT;
    int rc = find(request, mount, why);

    rc = rc ? rc : begin(request, mount, why);
    for (int tries = 0; rc < 0 && origin; tries++) {
        bool passing = rc == -EAGAIN || rc == -EBUSY || rc == -EPIPE || rc == -ECONNREFUSED;
        if (tries && (!passing || clock_now() > deadline))
            return rc == -ENODEV ? -EIO : rc;
        if (tries)
            usleep(HANDOVER_PAUSE_US);
        rc = demand_mount(origin, point, mount, why);
        rc = rc ? rc : begin(request, mount, why);
    }
    return rc;
}

static int run_bare(const struct task_request *request, const struct why *cause)
{
    const char *require = variable("STAGEFS_REQUIRE");

    if (require && strcmp(require, "0") != 0) {
        log_error("%s, and STAGEFS_REQUIRE is set; mount first, or set STAGEFS_ORIGIN to mount on "
                  "demand",
                  cause->text);
        return EXIT_FAILURE;
    }
    log_warning("%s; running %s without stagefs", cause->text,
                request->command ? request->command[0] : "the task");
    return EXIT_SUCCESS;
}

static int run_task(struct task_request *request)
{
    json_auto_t *outcome = NULL;
    struct mount mount = {0};
    struct why why;

    keeper_split();
    auto_free char *directory = request->directory = directory_current();
    int control = join(request, &mount, &why);
    if (control < 0 && (control != -ENODEV ? fail(&why) : run_bare(request, &why)))
        return EXIT_FAILURE;
    bool inside = control >= 0 && directory && path_within(directory + 1, mount.mountpoint + 1);
    if (keeper_spawn(request->command, inside ? directory_enter : NULL, directory, &why) < 0)
        return fail(&why);
    while (keeper_wait(FOREVER) == KEEPER_TERM)
        keeper_signal(SIGTERM);
    keeper_rejoin();
    if (control < 0)
        keeper_exit(true);
    /* A signal now ends only the wait: the daemon goes on with the flush. */
    keeper_unguard();
    int rc = flush_await(control, flush_request("end", request->timeout), NULL, &outcome, &why);
    keeper_exit(flush_report(rc, outcome, mount.state, &why));
}

/* It mounts nothing on demand, since the caller would stay in the directory below the mount. */
static int attach(struct task_request *request)
{
    auto_free char *directory = request->directory = directory_current();
    json_auto_t *outcome = NULL;
    struct mount mount = {0};
    struct why why;
    int control = find(request, &mount, &why) ?: begin(request, &mount, &why);

    if (control < 0 && (control != -ENODEV ? fail(&why) : run_bare(request, &why)))
        return EXIT_FAILURE;
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF)
        continue;
    if (control < 0)
        return EXIT_SUCCESS;
    int rc = flush_await(control, flush_request("end", request->timeout), NULL, &outcome, &why);
    return flush_report(rc, outcome, mount.state, &why) ? EXIT_SUCCESS : EXIT_UNFLUSHED;
}

int exec_alias(char *program, char **argv)
{
    argv[0] = program;
    return run_task(&(struct task_request){.timeout = FOREVER, .command = argv});
}

int command_exec(int argc, char **argv)
{
    struct task_request request = {.timeout = FOREVER};
    bool attached = false;
    const struct flag flags[] = {
        FLAG_TEXT("mount", "PATH", &request.mount_path,
                  "The mount (the current directory's, or $STAGEFS_MOUNT)"),
        FLAG_DURATION("timeout", &request.timeout, "Give the task's flush this long"),
        FLAG_SWITCH("attach", &attached, "No command: the caller is the task, until input ends"),
        {0}};
    const struct usage usage = {
        "exec [options] -- COMMAND...",
        "Runs a task with a fresh view of the origin, then flushes what it changed. Exits with "
        "the\n"
        "command's status, or with 75 if that succeeded but its files could not be flushed.\n"
        "With no mount it mounts on demand over $STAGEFS_ORIGIN, with $STAGEFS_PROFILE and\n"
        "$STAGEFS_RULES. Without that it warns and runs the command, unless STAGEFS_REQUIRE=1.",
        flags, .command = &request.command};

    options_parse(&usage, argc, argv);
    if (attached == !!request.command)
        usage_error(&usage, attached ? "--attach takes no command" : "the command is missing");
    return attached ? attach(&request) : run_task(&request);
}
