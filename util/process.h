/* What /proc says about another process. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct process {
    pid_t parent;
    bool dying; /* a signal is pending that will end it */
};

/* `pid` may be a thread's. Safe for one that is blocked on the caller, even inside execve(). */
int process_read(pid_t pid, struct process *process);

/* Its parent, if that runs as the same user; otherwise a negative errno. */
pid_t process_own_parent(pid_t pid);

/* Returns how many supplementary groups it has; *groups is the caller's to free. */
int process_groups(pid_t pid, gid_t **groups);
