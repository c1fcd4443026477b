/* A Slurm job's prolog and epilog. Whatever may touch the origin runs in a process of its own,
 * which outlives them if it must, so that no origin can drain the node or hold it.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "cli/commands.h"
#include "cli/flush.h"
#include "cli/record.h"
#include "cli/recover.h"
#include "cli/settings.h"
#include "cli/slurm.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "daemon/host/host.h"
#include "util/cleanup.h"
#include "util/descriptors.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define LOCK_TIMEOUT (5 * SECOND)
#define LONGEST_WAIT (3600 * SECOND)

/* As fork(). The child leaves the hook's process group, which Slurm kills. The parent reads the end
 * of `*link` once the child has closed its own. */
static pid_t fork_apart(int *link)
{
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();

    if (child < 0)
        log_fatal("cannot start a process: %m");
    *link = ends[!child];
    close(ends[!!child]);
    if (!child) {
        setsid();
        descriptors_close_all(*link);
        descriptors_silence(true);
    }
    return child;
}

static bool await_close(int link, int64_t timeout)
{
    timeout = timeout < LONGEST_WAIT ? timeout : LONGEST_WAIT;
    return poll(&(struct pollfd){link, POLLIN}, 1, (int)(timeout / MILLISECOND)) > 0;
}

static int make_file(int record, const char *name, uid_t owner)
{
    auto_close int fd = openat(record, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    return fd < 0 || fchown(fd, owner, -1) < 0 ? -errno : 0;
}

static int make_record(const char *path, uid_t user, const char *directory)
{
    static const char *const notes[] = {RECORD_MESSAGES, RECORD_OUTPUT, RECORD_FAILED,
                                        RECORD_CONFLICTS};

    umask(022);
    if ((mkdir(JOB_RECORDS, 0711) < 0 && errno != EEXIST) || mkdir(path, 0711) < 0)
        return -errno;
    auto_close int record = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    int rc = symlinkat(directory, record, RECORD_DIRECTORY) < 0 ? -errno : 0;
    for (size_t i = 0; !rc && i < COUNT(notes); i++)
        rc = make_file(record, notes[i], user);
    return rc ?: make_file(record, RECORD_STARTING, 0);
}

static int open_in(const char *record, const char *name, int flags)
{
    auto_free char *path = path_join(record, name);

    return open(path, flags | O_CLOEXEC);
}

/* What the user's earlier jobs have left on this node. A failure is reported, and is no reason for
 * this job to fail. */
static void finish_earlier_jobs(const struct settings *settings)
{
    pid_t child = fork();
    struct why why;

    if (child > 0)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    else if (!child && account_become(settings->user, false, &why) < 0)
        _exit(fail(&why));
    else if (!child)
        _exit(!recover_dead_states(settings, FOREVER, &(unsigned){0}));
}

/* `argv` holds the mount's options. The job's tasks wait for this, and show its messages. */
static int start_mount(const char *record, const char *user, const char *directory, int argc,
                       char **argv)
{
    struct usage usage = {"mount [options]", "The options in plugstack.conf."};
    struct settings *settings = settings_load(&usage.more);
    auto_close int fd = open(record, O_PATH | O_DIRECTORY | O_CLOEXEC);
    struct launched launched;
    struct why why;

    options_parse(&usage, argc, argv);
    settings->origin = settings->mountpoint = directory;
    settings->user = user;
    finish_earlier_jobs(settings);
    if (launch_background(settings, &(struct launch){ROLE_MOUNT, .apart = true, .any_ids = true},
                          &launched, &why) < 0)
        return fail(&why);
    auto_free char *mount_path = path_join(launched.state, LAUNCH_BIND_SOURCE);
    if (!symlinkat(launched.state, fd, RECORD_STATE) && !symlinkat(mount_path, fd, RECORD_MOUNT))
        return EXIT_SUCCESS;
    log_error("cannot write in %s: %m", record);
    mountpoint_detach(mount_path, launched.state, true, NULL);
    return EXIT_FAILURE;
}

/* RECORD UID DIRECTORY [MOUNT_OPTION...] */
int slurm_prolog(int argc, char **argv)
{
    int link;

    if (argc < 4 || *argv[3] != '/')
        log_fatal("--stagefs needs an absolute path");
    const char *record = argv[1], *user = argv[2], *directory = argv[3];
    int rc = make_record(record, strtoul(user, NULL, 10), directory);
    if (rc < 0)
        log_fatal("cannot make %s: %s", record, strerror(-rc));
    if (fork_apart(&link))
        return await_close(link, LOCK_TIMEOUT) ? EXIT_SUCCESS : EXIT_FAILURE;
    dup2(open_in(record, RECORD_MESSAGES, O_WRONLY | O_APPEND), STDERR_FILENO);
    if (fcntl(open_in(record, RECORD_STARTING, O_WRONLY), F_SETLK,
              &(struct flock){.l_type = F_WRLCK}) < 0)
        log_fatal("cannot take a lock in %s: %m", record);
    close(link);
    argv[3] = "mount";
    return start_mount(record, user, directory, argc - 3, argv + 3);
}

/* NULL if there is no mount. One that is still starting finds the name taken, and ends itself. */
static char *take_state(const char *record)
{
    auto_free char *path = path_join(record, RECORD_STATE);

    return symlink("ended", path) < 0 ? record_link(record, RECORD_STATE) : NULL;
}

struct ending {
    uid_t user;
    char *state, *mount_path, *output, *failed;
};

/* Finishes what the daemon has left, at its pace. `status` is NULL if it was dead. */
static bool recover(const char *state, const json_t *status)
{
    const json_t *sent = json_object_get(status, "sent");
    struct settings *settings = settings_load(NULL);

    settings->state = state;
    if (sent) {
        settings->remote.max_ops = message_number(sent, "max_ops");
        settings->remote.max_bandwidth = message_number(sent, "max_bandwidth");
    }
    return recover_state(settings, (struct launch){.persist = true, .rescue = true}, FOREVER);
}

/* Returns whether everything has arrived. */
static bool end_mount(const struct ending *ending)
{
    /* Without it the unmount would drop the kernel's last requests. */
    auto_close int keep = open(ending->mount_path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    auto_free char *user = text_format("%u", ending->user);
    json_auto_t *held = NULL, *status = NULL, *outcome = NULL;
    struct why why, other;
    int control = control_connect(ending->state, &why);
    int rc =
        control < 0 ? control : flush_await(control, flush_request("hold", 0), NULL, &held, &why);

    if (mountpoint_detach(ending->mount_path, ending->state, true, &other) < 0)
        log_warning("%s", other.text);
    if (account_become(user, false, &other) < 0)
        return !fail(&other);
    auto_close int reserved = state_reserve(ending->state);
    recover_announce(ending->state);
    rc = rc ?: flush_await(control, flush_request("status", FOREVER), NULL, &status, &why);
    rc = rc ?: flush_stop(control, FOREVER, NULL, &outcome, &why);
    if (rc == -ECONNREFUSED || rc == -EPIPE)
        return recover(ending->state, status);
    bool ok = flush_report(rc, outcome, ending->state, &why);
    return (!outcome_wants_rescue(outcome) || recover(ending->state, status)) && ok;
}

/* The output lies at the origin, which may hang, so it is opened last. */
static void end_and_tell(const struct ending *ending)
{
    auto_free char *messages = NULL;

    dup2(memfd_create("messages", MFD_CLOEXEC), STDERR_FILENO);
    bool arrived = end_mount(ending);
    if (arrived && ending->failed)
        log_warning("after the job's end, all its files from %s have arrived", advice_host());
    if (!arrived)
        log_error("the job has ended, and not all its files from %s have arrived", advice_host());
    if (!ending->output || geteuid() != ending->user)
        return;
    off_t size = lseek(STDERR_FILENO, 0, SEEK_END);
    messages = must(calloc(size + 1, 1));
    if (file_read_at(STDERR_FILENO, messages, size, 0) > 0) {
        auto_close int fd = open(ending->output, O_WRONLY | O_APPEND | O_NONBLOCK | O_CLOEXEC);
        dprintf(fd, "%s", messages);
    }
}

int slurm_epilog(int argc, char **argv)
{
    int64_t timeout = 0;
    const struct flag flags[] = {FLAG_DURATION("timeout", &timeout, "Wait this long"), {0}};
    const struct usage usage = {"epilog [options] RECORD", "For the Slurm plugin.", flags, 1, 1};
    const char *record = options_parse(&usage, argc, argv)[0];
    auto_free char *note = path_join(record, RECORD_OUTPUT);
    struct stat st;
    int link;

    auto_free char *state = stat(note, &st) < 0 ? NULL : take_state(record);
    auto_free char *output = record_note(record, RECORD_OUTPUT);
    auto_free char *failed = record_note(record, RECORD_FAILED);
    file_remove_tree(record);
    if (!state)
        return EXIT_SUCCESS;
    auto_free char *mount_path = path_join(state, LAUNCH_BIND_SOURCE);
    if (!fork_apart(&link))
        end_and_tell(&(struct ending){st.st_uid, state, mount_path, output, failed});
    else if (!await_close(link, timeout))
        log_warning("the flush of %s has taken %s, and goes on in the background", state,
                    units_duration(timeout).text);
    else if (!access(state, F_OK))
        log_warning("%s keeps what could not be flushed; see 'stagefs list'", state);
    return EXIT_SUCCESS;
}
