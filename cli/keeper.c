#include "cli/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "cli/commands.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

/* What the keeper gets when the first process dies. */
#define SIGORPHAN SIGRTMAX

enum {
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNAL_BASE = 128
};

static struct {
    sigset_t taken, original;
    struct sigaction on_child;
    pid_t group, command;
    int status;
    bool ended, told, dismissed;
} keeper;

static _Noreturn void end_like(int status)
{
    sigset_t all;

    if (WIFEXITED(status))
        _exit(WEXITSTATUS(status));
    prctl(PR_SET_DUMPABLE, 0); /* A core of ours would replace the command's. */
    signal(WTERMSIG(status), SIG_DFL);
    sigfillset(&all);
    sigdelset(&all, WTERMSIG(status));
    sigprocmask(SIG_SETMASK, &all, NULL);
    raise(WTERMSIG(status));
    _exit(EXIT_SIGNAL_BASE + WTERMSIG(status));
}

/* A terminal signals the whole process group, and so has reached the command already. */
static bool from_terminal(const siginfo_t *info)
{
    return info->si_code == SI_KERNEL && (info->si_signo == SIGINT || info->si_signo == SIGQUIT);
}

static void signal_children(int number)
{
    auto_free char *path = text_format("/proc/self/task/%d/children", getpid()), *list = NULL;

    if (file_load(path, 16 * MIB, &list, NULL) < 0)
        return;
    char *at = list;
    for (long child; (child = strtol(at, &at, 10)) > 0;)
        kill((pid_t)child, number);
}

static _Noreturn void relay(pid_t child)
{
    siginfo_t info;
    int status;

    for (;;) {
        if (sigwaitinfo(&keeper.taken, &info) < 0)
            continue;
        if (info.si_signo != SIGCHLD && !from_terminal(&info))
            kill(child, info.si_signo);
        else if (waitpid(child, &status, WNOHANG) == child)
            end_like(status);
    }
}

void keeper_split(void)
{
    static const int taken[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGUSR1,
                                SIGUSR2, SIGALRM, SIGXCPU, SIGCHLD};
    pid_t first = getpid();

    sigemptyset(&keeper.taken);
    for (size_t i = 0; i < COUNT(taken); i++)
        sigaddset(&keeper.taken, taken[i]);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &keeper.on_child);
    sigprocmask(SIG_BLOCK, &keeper.taken, &keeper.original);
    pid_t child = fork();
    if (child > 0)
        relay(child);
    if (child < 0) {
        log_error("cannot start a process: %m; raise 'ulimit -u'");
        exit(EXIT_FAILURE);
    }
    prctl(PR_SET_PDEATHSIG, SIGORPHAN);
    if (getppid() != first)
        _exit(EXIT_FAILURE);
    sigaddset(&keeper.taken, SIGORPHAN);
    keeper.group = getpgrp();
    keeper_unguard();
}

static _Noreturn void be_command(char **command, int (*prepare)(void *, struct why *),
                                 void *context, pid_t parent)
{
    struct why why;

    sigaction(SIGCHLD, &keeper.on_child, NULL);
    keeper_unguard();
    if (prepare && prepare(context, &why) < 0) {
        log_error("%s", why.text);
        _exit(EXIT_FAILURE);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    execvp(command[0], command);
    log_error("cannot run %s: %m", command[0]);
    _exit(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

/* Out of the group, the keeper survives its SIGKILL and does not pass its signals on twice. It
 * stays in the session only for a terminal's sake: there the command's end would orphan a batch
 * job's group anew, and the kernel hangs up such a group if one of its processes is stopped. */
static void leave_group(void)
{
    auto_close int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);

    if (terminal < 0)
        setsid();
    else
        setpgid(0, 0);
}

int keeper_spawn(char **command, int (*prepare)(void *, struct why *), void *context,
                 struct why *why)
{
    sigset_t guarded = keeper.taken;
    pid_t self = getpid();
    int ends[2];
    char nothing;

    /* Neither a terminal nor a closed pipe may stop the keeper for writing a message. */
    sigaddset(&guarded, SIGTTOU);
    sigaddset(&guarded, SIGPIPE);
    sigprocmask(SIG_BLOCK, &guarded, NULL);
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return why_set(why, -errno, "cannot run %s: %m", command[0]);
    keeper.command = fork();
    if (!keeper.command)
        be_command(command, prepare, context, self);
    int error = errno;
    leave_group();
    close(ends[1]);
    (void)!TEMP_FAILURE_RETRY(read(ends[0], &nothing, 1));
    close(ends[0]);
    if (keeper.command < 0)
        return why_set(why, -error, "cannot run %s: %s; raise 'ulimit -u'", command[0],
                       strerror(error));
    return 0;
}

static pid_t reap(int options)
{
    int status;
    pid_t child = waitpid(-1, &status, options);

    if (child == keeper.command && !keeper.ended) {
        keeper.ended = true;
        keeper.status = status;
    }
    return child;
}

static void note_signal(int number)
{
    keeper.dismissed |= number == SIGTERM || number == SIGHUP || number == SIGORPHAN;
}

enum keeper_event keeper_wait(int64_t deadline)
{
    for (;;) {
        pid_t child;
        while ((child = reap(WNOHANG)) > 0)
            ;
        if (keeper.ended && !keeper.told) {
            keeper.told = true;
            return KEEPER_ENDED;
        }
        if (child < 0)
            return KEEPER_EMPTY;
        int64_t left = deadline - clock_now();
        if (left <= 0)
            return KEEPER_DEADLINE;
        struct timespec span = clock_to_timespec(left);
        int number = sigtimedwait(&keeper.taken, NULL, deadline == FOREVER ? NULL : &span);
        note_signal(number);
        if (number == SIGTERM)
            return KEEPER_TERM;
        if (number == SIGORPHAN)
            keeper_kill();
        else if (number > 0 && number != SIGCHLD)
            keeper_signal(number);
    }
}

void keeper_signal(int number)
{
    if (keeper.ended)
        signal_children(number);
    else
        kill(keeper.command, number);
}

void keeper_kill(void)
{
    /* The children of each one that dies become ours. */
    do {
        if (!keeper.ended)
            kill(keeper.command, SIGKILL);
        signal_children(SIGKILL);
    } while (reap(0) > 0);
}

int keeper_status(void)
{
    return keeper.status;
}

void keeper_rejoin(void)
{
    bool orphaned = false;

    for (int number; (number = sigtimedwait(&keeper.taken, NULL, &(struct timespec){0})) > 0;) {
        orphaned |= number == SIGORPHAN;
        note_signal(number);
    }
    /* A SIGKILL of the group may have reached the command first. */
    if (orphaned || (WIFSIGNALED(keeper.status) && WTERMSIG(keeper.status) == SIGKILL))
        keeper_kill();
    setpgid(0, keeper.group);
}

bool keeper_got(int number)
{
    sigset_t one;

    sigemptyset(&one);
    sigaddset(&one, number);
    return sigtimedwait(&one, NULL, &(struct timespec){0}) == number;
}

bool keeper_dismissed(void)
{
    keeper.dismissed |= keeper_got(SIGHUP) || keeper_got(SIGORPHAN);
    return keeper.dismissed;
}

void keeper_unguard(void)
{
    sigprocmask(SIG_SETMASK, &keeper.original, NULL);
}

void keeper_exit_as(int status, bool flushed)
{
    if (!flushed && !status)
        _exit(EXIT_UNFLUSHED);
    end_like(status);
}

void keeper_exit(bool flushed)
{
    keeper_exit_as(keeper.status, flushed);
}
