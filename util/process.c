#include "util/process.h"

#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>

#include "util/check.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

#define SIGNAL(number) (UINT64_C(1) << ((number)-1))

static uint64_t field(const char *status, const char *label, int base)
{
    const char *at = strstr(status, label);

    return at ? strtoull(at + strlen(label), NULL, base) : 0;
}

/* Reading "stat" would wait for an execve() to end. */
static int load_status(pid_t pid, char **status)
{
    auto_free char *path = text_format("/proc/%d/status", pid);

    CHECK_UNLOCKED("a read of /proc");
    return file_load(path, 1 << 20, status, NULL);
}

int process_read(pid_t pid, struct process *process)
{
    const uint64_t harmless = SIGNAL(SIGCHLD) | SIGNAL(SIGCONT) | SIGNAL(SIGURG) |
                              SIGNAL(SIGWINCH) | SIGNAL(SIGSTOP) | SIGNAL(SIGTSTP) |
                              SIGNAL(SIGTTIN) | SIGNAL(SIGTTOU);
    auto_free char *status = NULL;

    int rc = load_status(pid, &status);
    if (rc < 0)
        return rc;
    uint64_t pending = field(status, "\nSigPnd:", 16) | field(status, "\nShdPnd:", 16);
    uint64_t handled = field(status, "\nSigBlk:", 16) | field(status, "\nSigIgn:", 16) |
                       field(status, "\nSigCgt:", 16);
    *process =
        (struct process){(pid_t)field(status, "\nPPid:", 10), pending & ~handled & ~harmless};
    return 0;
}

int process_groups(pid_t pid, gid_t **groups)
{
    auto_free char *status = NULL;
    int rc = load_status(pid, &status), count = 0;

    if (rc < 0)
        return rc;
    char *at = strstr(status, "\nGroups:"), *end;
    if (!at)
        return -EPROTO;
    at += strlen("\nGroups:");
    *strchrnul(at, '\n') = 0;
    *groups = must(calloc(strlen(at) / 2 + 1, sizeof **groups));
    for (; (*groups)[count] = strtoul(at, &end, 10), end > at; at = end)
        count++;
    return count;
}

static int stat_process(pid_t pid, struct stat *st)
{
    char path[32];

    snprintf(path, sizeof path, "/proc/%d", pid);
    return stat(path, st) < 0 ? -errno : 0;
}

pid_t process_own_parent(pid_t pid)
{
    struct process process = {0};
    struct stat child = {0}, parent = {0};
    int rc = process_read(pid, &process) ?: stat_process(pid, &child) ?: stat_process(process.parent, &parent);

    return rc ?: child.st_uid == parent.st_uid ? process.parent : -EPERM;
}
