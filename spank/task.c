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
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <slurm/slurm.h>

#include "spank/spank.h"
#include "util/cleanup.h"
#include "util/job_record.h"

/* glibc has these from 2.36. */
#ifndef OPEN_TREE_CLONE
#include <linux/mount.h>
#endif

#define START_PAUSE_US 20000
#define MOST_MESSAGES 65536

/* From the first hook to the second. `failure` is what could not be done, with `error`. */
static struct {
    char *record;
    int record_fd;
    char directory[PATH_MAX];
    const char *failure;
    int error;
    bool waited; /* for the mount to start */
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
        task.waited = true;
        sigpending(&pending);
        if (sigismember(&pending, SIGTERM) || sigismember(&pending, SIGINT))
            return false;
    }
}

/* The user controls the paths of the mount and the directory. So both are opened with the user's
 * ids, checked, and then used through their descriptors. */
static bool open_mount(uid_t user, int *fd)
{
    auto_words struct words name = {0};
    struct statfs filesystem;

    words_add(&name, "%s/" RECORD_MOUNT, task.record);
    *fd = open(name.items[0], O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (*fd < 0 || fstatfs(*fd, &filesystem) < 0)
        return failed("its daemon does not answer");
    errno = ENOTCONN;
    return filesystem.f_type == FUSE_SUPER_MAGIC || failed("its daemon has ended");
}

static bool open_directory(uid_t user, int *fd)
{
    auto_words struct words name = {0};
    struct stat st;

    *fd = open(task.directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (*fd < 0 || fstat(*fd, &st) < 0)
        return failed("the directory cannot be opened");
    words_add(&name, "/proc/self/fd/%d", *fd);
    errno = EPERM;
    return may_cover(name.items[0], &st, user) || failed("the directory is not yours to cover");
}

static bool open_as_user(spank_t spank, bool (*opener)(uid_t user, int *fd), int *fd)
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
                  ? opener(user, fd)
                  : failed("the user's ids cannot be taken");
    return ((!seteuid(0) && !setegid(own)) || failed("root's ids cannot be taken again")) && ok;
}

/* A copy that can be attached in any namespace, or -1. */
static int copy_mount(spank_t spank)
{
    auto_close int fd = -1;

    if (!open_as_user(spank, open_mount, &fd))
        return -1;
    int copy = (int)syscall(SYS_open_tree, fd, "", OPEN_TREE_CLONE | O_CLOEXEC | AT_EMPTY_PATH);
    if (copy < 0)
        failed("the kernel does not copy it");
    return copy;
}

/* job_container/tmpfs has put the task in a namespace that may be older than the mount. slurmstepd
 * is still in the node's. */
static int copy_nodes_mount(spank_t spank)
{
    auto_words struct words name = {0};

    words_add(&name, "/proc/%d/ns/mnt", getppid());
    auto_close int own = open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC);
    auto_close int nodes = open(name.items[0], O_RDONLY | O_CLOEXEC);
    if (own < 0 || setns(nodes, CLONE_NEWNS) < 0)
        return -1;
    task.failure = NULL;
    auto_close int copy = copy_mount(spank);
    return !setns(own, CLONE_NEWNS) || failed("the job's namespace is lost") ? TAKE_FD(copy) : -1;
}

/* As a slave, the namespace still sees what an automounter mounts later. */
static void enter_mount(spank_t spank)
{
    auto_close int copy = copy_mount(spank), directory = -1;

    if (copy < 0 && (copy = copy_nodes_mount(spank)) < 0)
        return;
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0)
        failed("no mount namespace can be made");
    else if (open_as_user(spank, open_directory, &directory) &&
             syscall(SYS_move_mount, copy, "", directory, "",
                     MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH) < 0)
        failed("it cannot be attached there");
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
    int local_id = 0;
    spank_get_item(spank, S_TASK_ID, &local_id);
    if (script || (task.waited && !local_id))
        show_messages();
    if (script)
        name_output(spank);
    spank_setenv(spank, "STAGEFS_MOUNT", task.directory, 1);
    split(spank, (struct line){ac, av}, last ? "last" : script ? "script" : "task");
    return 0;
}
