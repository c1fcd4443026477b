/* filter.c chooses the calls, proxy.c receives them, and calls.c makes them. */
#pragma once

#include <linux/seccomp.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

#include "daemon/proxy/proxy.h"

/* In memory that the run's processes and the proxy share. Only `lost_groups` ever changes. */
struct proxy {
    bool stats;
    int socket;     /* carries the filter's listener to the proxy */
    gid_t overflow; /* what a group without a number shows as */
    dev_t proc;
    atomic_uint lost_groups;
};

enum trap_kind {
    TRAP_CHOWN,
    TRAP_SET_ACL,
    TRAP_GET_ACL,
    TRAP_GROUPS,
    TRAP_STAT,
    TRAP_STATX,
};

#define ABSENT (-1)

/* A system call, and the positions of its arguments. */
struct trap {
    int number;
    enum trap_kind kind;
    int fd, path, flags; /* these say which file, and each may be ABSENT */
    int rest;            /* the first of the others */
    bool no_follow;
};

const struct trap *trap_find(int number);

/* Returns the listener. */
int filter_install(bool stats, struct why *why);

/* A call whose caller waits. */
struct trapped {
    struct proxy *proxy;
    int listener;
    struct seccomp_notif notice;
};

/* The kernel is to make the call as if there were no filter. */
#define TRAPPED_PASS INT64_MIN

/* Returns the call's result, a negative errno, or TRAPPED_PASS. */
int64_t trapped_make(const struct trapped *call);
