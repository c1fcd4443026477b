/* In each task's own process, between Slurm's fork and its exec: entering the mount, and putting
 * the watcher (cli/slurm_task.c) above the task.
 */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <linux/magic.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/vfs.h>

#include <slurm/slurm.h>

#include "spank/spank.h"
#include "util/cleanup.h"
#include "util/job_record.h"

#define START_PAUSE_US 20000
#define MOST_MESSAGES 65536

/* From the first hook to the second. `failure` is what could not be done, with `error`. */
static struct {
    char *record;
    int record_fd;
    char directory[PATH_MAX];
    const char *failure;
    int error;
} task = {.record_fd = -1};

bool may_cover(const char *path, const struct stat *st, uid_t user)
{
    return !faccessat(AT_FDCWD, path, W_OK | X_OK, AT_EACCESS) &&
           (!user || !(st->st_mode & S_ISVTX) || st->st_uid == user);
}

static bool failed(const char *what)
{
    task.failure = what;
    task.error = errno;
    return false;
}

static const char *job_variable(spank_t spank, const char *name)
{
    size_t length = strlen(name);
    char **environment = NULL;

    spank_get_item(spank, S_JOB_ENV, &environment);
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, name, length) && (*environment)[length] == '=')
            return *environment + length + 1;
    return NULL;
}

/* A mount first delivers what earlier jobs have left, and the origin may hang. That is the job's
 * time, not the prolog's. Slurm still blocks the signals that would end the task. */
static bool await_start(void)
{
    auto_close int fd = openat(task.record_fd, RECORD_STARTING, O_RDONLY | O_CLOEXEC);
    sigset_t pending;

    for (;; usleep(START_PAUSE_US)) {
        struct flock lock = {.l_type = F_RDLCK};
        if (fcntl(fd, F_GETLK, &lock) < 0 || lock.l_type == F_UNLCK)
            return !faccessat(task.record_fd, RECORD_MOUNT, F_OK, AT_SYMLINK_NOFOLLOW);
        sigpending(&pending);
        if (sigismember(&pending, SIGTERM) || sigismember(&pending, SIGINT))
            return false;
    }
}

/* The user controls both paths, so they are opened with the user's ids, checked, and then used
 * through the descriptors. */
static bool open_ends(uid_t user, int *from, int *to)
{
    auto_words struct words name = {0};
    struct statfs filesystem;
    struct stat st;

    *from = openat(task.record_fd, RECORD_MOUNT, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (*from < 0 || fstatfs(*from, &filesystem) < 0)
        return failed("its daemon does not answer");
    errno = ENOTCONN;
    if (filesystem.f_type != FUSE_SUPER_MAGIC)
        return failed("its daemon has ended");
    *to = open(task.directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (*to < 0 || fstat(*to, &st) < 0)
        return failed("the directory cannot be opened");
    words_add(&name, "/proc/self/fd/%d", *to);
    errno = EPERM;
    return may_cover(name.items[0], &st, user) || failed("the directory is not yours to cover");
}

static bool open_as_user(spank_t spank, int *from, int *to)
{
    uid_t user;
    gid_t group, own = getegid(), *groups;
    int count;

    errno = EINVAL;
    if (spank_get_item(spank, S_JOB_UID, &user) || spank_get_item(spank, S_JOB_GID, &group) ||
        spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &groups, &count))
        return failed("Slurm does not name the job's user");
    /* Slurm sets the groups again after this hook. */
    bool ok = !setgroups(count, groups) && !setegid(group) && !seteuid(user)
                  ? open_ends(user, from, to)
                  : failed("the user's ids cannot be taken");
    return !seteuid(0) && !setegid(own) && ok;
}

/* As a slave, the namespace still sees what an automounter mounts later. */
static void enter_mount(spank_t spank)
{
    auto_words struct words ends = {0};
    auto_close int from = -1, to = -1;

    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0) {
        failed("no mount namespace can be made");
    } else if (open_as_user(spank, &from, &to)) {
        words_add(&ends, "/proc/self/fd/%d", from);
        words_add(&ends, "/proc/self/fd/%d", to);
        if (mount(ends.items[0], ends.items[1], NULL, MS_BIND, NULL) < 0)
            failed("it cannot be bound there");
    }
}

/* Slurm enters the task's directory after this hook, and so through the mount. */
int slurm_spank_task_init_privileged(spank_t spank, int ac, char **av)
{
    auto_words struct words job = {0};
    uint32_t id;

    if (spank_get_item(spank, S_JOB_ID, &id))
        return 0;
    words_add(&job, "%u", id);
    task.record = record_path(job.items[0]);
    task.record_fd = task.record ? open(task.record, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    if (task.record_fd < 0)
        return 0;
    /* proctrack/linuxproc signals nothing that is named slurmstepd. */
    prctl(PR_SET_NAME, "stagefs-task");
    if (await_start() &&
        readlinkat(task.record_fd, RECORD_DIRECTORY, task.directory, PATH_MAX - 1) > 0 &&
        !job_variable(spank, JOB_LAST_STEP_VARIABLE))
        enter_mount(spank);
    return 0;
}

static void show_messages(void)
{
    auto_close int fd = openat(task.record_fd, RECORD_MESSAGES, O_RDONLY | O_CLOEXEC);
    auto_free char *text = must(malloc(MOST_MESSAGES));
    ssize_t size = read(fd, text, MOST_MESSAGES);

    dprintf(STDERR_FILENO, "%.*s", size > 0 ? (int)size : 0, text);
}

/* On the origin itself the task would miss what the job, or an earlier one, has left unflushed. */
static _Noreturn void refuse_task(void)
{
    const char *node = getenv("SLURMD_NODENAME");

    if (task.failure) {
        dprintf(STDERR_FILENO, "stagefs: cannot enter the mount of %s on %s, since %s: %s\n",
                task.directory, node, task.failure, strerror(task.error));
    } else {
        show_messages();
        dprintf(STDERR_FILENO,
                "stagefs: the job has no mount on %s, so it does not run there; mend the cause "
                "(above, or in slurmd's log), or leave --stagefs out\n",
                node);
    }
    _exit(EXIT_FAILURE);
}

/* So that every node can tell the user what became of its files after the job's end. */
static void name_output(spank_t spank)
{
    char path[PATH_MAX] = "";
    struct stat st;

    if (!fstat(STDERR_FILENO, &st) && S_ISREG(st.st_mode) &&
        readlink("/proc/self/fd/2", path, sizeof path - 1) > 0)
        spank_setenv(spank, JOB_OUTPUT_VARIABLE, path, 1);
    else
        spank_unsetenv(spank, JOB_OUTPUT_VARIABLE);
}

static _Noreturn void be_watcher(spank_t spank, struct line line, const char *role, pid_t child,
                                 int gate)
{
    static const char *const kept[] = {"PATH",         "SLURM_CONF",          "SLURM_CONF_SERVER",
                                       "SLURM_JOB_ID", "SLURM_JOB_NUM_NODES", JOB_OUTPUT_VARIABLE};
    struct words words = {0}, environment = {0};

    for (size_t i = 0; i < COUNT(kept); i++) {
        const char *value = job_variable(spank, kept[i]) ?: getenv(kept[i]);
        if (value)
            words_add(&environment, "%s=%s", kept[i], value);
    }
    words_add(&words, JOB_PROGRAM);
    words_add(&words, "watch");
    words_add(&words, "--role=%s", role);
    words_add(&words, "--pid=%d", child);
    words_add(&words, "--gate=%d", dup(gate));
    words_add(&words, "--srun=%s", line_setting(line, "srun"));
    words_add(&words, "--stall-timeout=%s", line_setting(line, "stall-timeout"));
    words_add(&words, "%s", task.record);
    program_exec(line, &words, environment.items);
}

/* Returns in the child, once the watcher has opened the gate. Slurm goes on to make that the task,
 * and takes its status from the watcher. */
static void split(spank_t spank, struct line line, const char *role)
{
    sigset_t all, original;
    int gate[2];
    char go;

    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &original);
    pid_t child = pipe2(gate, O_CLOEXEC) < 0 ? -1 : fork();
    if (child < 0) {
        failed("no process can be started");
        refuse_task();
    }
    if (child)
        be_watcher(spank, line, role, child, gate[1]);
    close(gate[1]);
    if (read(gate[0], &go, 1) != 1)
        _exit(EXIT_FAILURE);
    close(gate[0]);
    sigprocmask(SIG_SETMASK, &original, NULL);
}

int slurm_spank_task_init(spank_t spank, int ac, char **av)
{
    bool last = job_variable(spank, JOB_LAST_STEP_VARIABLE), mounted = *task.directory;
    uint32_t step = 0;

    /* Without a mount, this node holds nothing of the job's. */
    if (!mounted &&
        (last || (task.record_fd < 0 && !job_variable(spank, "SLURM_SPANK_" ASKED_DIRECTORY))))
        return 0;
    if (!mounted || task.failure)
        refuse_task();
    spank_get_item(spank, S_JOB_STEPID, &step);
    bool script = step == SLURM_BATCH_SCRIPT || step == SLURM_INTERACTIVE_STEP;
    if (script && job_variable(spank, "SLURM_HET_SIZE")) {
        dprintf(STDERR_FILENO, "stagefs: a heterogeneous job cannot have --stagefs\n");
        _exit(EXIT_FAILURE);
    }
    if (script) {
        show_messages();
        name_output(spank);
    }
    spank_setenv(spank, "STAGEFS_MOUNT", task.directory, 1);
    split(spank, (struct line){ac, av}, last ? "last" : script ? "script" : "task");
    return 0;
}
