/* Starting a daemon: in this process, or in a child that lets go of all it inherited. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "daemon/settings.h"

enum role {
    ROLE_MOUNT,   /* serves until it is unmounted, stopped or signalled */
    ROLE_DEMAND,  /* also leaves once it has been unused for `linger` */
    ROLE_RUN,     /* has a state of its own, and serves until its launcher stops it or dies */
    ROLE_RECOVER, /* mounts nothing, takes its settings from the state, and ends as ROLE_RUN does */
};

struct launch {
    enum role role;
    int64_t linger;
    bool trust; /* a state from before a reboot may be used */
    bool apart; /* mount on LAUNCH_DOOR in the state, for the launcher to bind elsewhere */
};

#define LAUNCH_DOOR "door"

struct launched {
    char state[PATH_MAX];
    int leash; /* for ROLE_RUN and ROLE_RECOVER, the daemon ends when this is closed */
};

/* Returns once the daemon serves. -EALREADY if a state to recover held nothing. */
int launch_background(const struct settings *settings, const struct launch *launch,
                      struct launched *launched, struct why *why);

/* Becomes the daemon, and exits with its status. */
_Noreturn void launch_foreground(const struct settings *settings, const struct launch *launch);

/* Calls `each` for every open descriptor. It may close that one. */
void launch_each_descriptor(void (*each)(void *context, int fd), void *context);
/* Closes all but the standard streams and `keep`. */
void launch_close_all(int keep);
/* Points the standard streams at /dev/null; stderr only if `all`. */
void launch_silence(bool all);
