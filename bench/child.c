#include "bench/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "util/cleanup.h"
#include "util/log.h"

enum {
    CANNOT_RUN = 127
};

static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
static volatile sig_atomic_t interrupted, workload;

static void on_ending(int number)
{
    int saved = errno;

    if (workload)
        kill(-workload, interrupted ? SIGKILL : SIGTERM);
    interrupted = true;
    errno = saved;
}

static void handle_endings(void (*handler)(int))
{
    for (size_t i = 0; i < COUNT(endings); i++)
        if (signal(endings[i], handler) == SIG_IGN)
            signal(endings[i], SIG_IGN);
}

void child_catch_signals(void)
{
    handle_endings(on_ending);
}

bool child_interrupted(void)
{
    return interrupted;
}

static pid_t start(int output)
{
    fflush(NULL);

    pid_t pid = fork();
    if (pid < 0)
        log_error("cannot start a process: %m");
    if (!pid) {
        auto_close int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);

        handle_endings(SIG_DFL);
        setsid();
        dup2(nothing, STDIN_FILENO);
        dup2(output, STDOUT_FILENO);
    }
    return pid;
}

static int reap(pid_t pid)
{
    int status;

    if (pid < 0 || TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0)
        return CANNOT_RUN;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int child_workload(int (*body)(const void *context), const void *context)
{
    pid_t pid = start(STDERR_FILENO);

    if (!pid)
        _exit(interrupted ? EXIT_FAILURE : body(context));
    if (pid > 0) {
        /* Until it is reaped, its number cannot go to a stranger's group. */
        workload = pid;
        if (interrupted)
            kill(pid, SIGTERM);
        TEMP_FAILURE_RETRY(waitid(P_PID, pid, &(siginfo_t){0}, WEXITED | WNOWAIT));
        kill(-pid, SIGKILL);
        workload = 0;
    }
    return reap(pid);
}

int child_program(const char *const *argv, json_t **output)
{
    auto_close int printed = output ? memfd_create("output", MFD_CLOEXEC) : -1;
    pid_t pid = start(output ? printed : STDERR_FILENO);

    if (!pid) {
        auto_free char *self = strcmp(*argv, "stagefs") ? NULL : realpath("/proc/self/exe", NULL);

        execvp(self ? self : *argv, (char *const *)argv);
        log_error("cannot run %s: %m", *argv);
        _exit(CANNOT_RUN);
    }

    int status = reap(pid);
    if (output)
        *output = lseek(printed, 0, SEEK_SET) < 0 ? NULL : json_loadfd(printed, 0, NULL);
    return status;
}
