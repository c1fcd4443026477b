#include "util/process.h"

#include <signal.h>
#include <stdint.h>
#include <string.h>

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

int process_read(pid_t pid, struct process *process)
{
    const uint64_t harmless = SIGNAL(SIGCHLD) | SIGNAL(SIGCONT) | SIGNAL(SIGURG) |
                              SIGNAL(SIGWINCH) | SIGNAL(SIGSTOP) | SIGNAL(SIGTSTP) |
                              SIGNAL(SIGTTIN) | SIGNAL(SIGTTOU);
    /* Reading "stat" would wait for an execve() to end. */
    auto_free char *path = text_format("/proc/%d/status", pid);
    auto_free char *status = NULL;

    CHECK_UNLOCKED("a read of /proc");
    int rc = file_load(path, 1 << 20, &status, NULL);
    if (rc < 0)
        return rc;
    uint64_t pending = field(status, "\nSigPnd:", 16) | field(status, "\nShdPnd:", 16);
    uint64_t handled = field(status, "\nSigBlk:", 16) | field(status, "\nSigIgn:", 16) |
                       field(status, "\nSigCgt:", 16);
    *process =
        (struct process){(pid_t)field(status, "\nPPid:", 10), pending & ~handled & ~harmless};
    return 0;
}
