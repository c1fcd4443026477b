/* A daemon's life: starting one, and freeing its mount point afterwards.
 *
 * A daemon's process owns its state, origin, rules, stage and session, and a private lock guards
 * what its threads share. Other processes reach it only through daemon/control/.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "daemon/mounts/mounts.h"
#include "daemon/state/state.h"

/* Starting a daemon: in this process, or in a child that lets go of all it inherited. */

enum role {
    ROLE_MOUNT,   /* serves until it is unmounted, stopped or signalled */
    ROLE_DEMAND,  /* also leaves once it has been unused for `linger` */
    ROLE_RUN,     /* has a state of its own, and serves until its launcher stops it or dies */
    ROLE_RECOVER, /* mounts nothing, takes its settings from the state, and ends as ROLE_RUN does */
};

struct launch {
    enum role role;
    int64_t linger;
    bool trust;          /* a state from before a reboot may be used */
    bool persist;        /* from the start, the last flush is to outlast an outage */
    bool no_credentials; /* those in the environment are not for another user's state */
    bool apart; /* mount on LAUNCH_BIND_SOURCE in the state, for the launcher to bind elsewhere */
    /* With `apart`, where only the owner and root reach the mount: the kernel admits any ids. */
    bool any_ids;

    /* For ROLE_RECOVER */
    bool rescue;         /* time is short, so it begins with a rescue archive if that helps */
    const char *archive; /* it has no state yet, and delivers this archive of the origin's */
    int64_t timeout;     /* how long to wait for another process that holds the archive */
    const char *log;
};

/* The name is part of the state's format. */
#define LAUNCH_BIND_SOURCE "door"

struct launched {
    char state[PATH_MAX];
    int launch_socket; /* for ROLE_RUN and ROLE_RECOVER, the daemon ends when this is closed */
};

/* Returns once the daemon serves. -EALREADY if a state to recover held nothing. */
int launch_background(const struct settings *settings, const struct launch *launch,
                      struct launched *launched, struct why *why);

/* The same as ROLE_RECOVER, with only those settings that a state does not record. */
int launch_recovery(const struct settings *given, struct launch launch, struct launched *launched,
                    struct why *why);

/* Makes a state from a rescue archive of settings->origin, to be inspected and then removed. Of
 * one that is damaged it has what could be read, which is logged, and the result is 1. */
int archive_copy_state(const struct settings *settings, const char *name, struct state **state,
                       struct why *why);

/* Becomes the daemon, and exits with its status. */
_Noreturn void launch_foreground(const struct settings *settings, const struct launch *launch);

/* Freeing a mount point. The daemon, its janitor and a command may all try at once, and one unmount
 * too many would take away the filesystem underneath, so they take turns.
 */

/* Unmounts the mount of `state`, if that is what a resolved `mountpoint` shows. */
int mountpoint_detach(const char *mountpoint, const char *state, bool lazy, struct why *why);

bool mountpoint_dead(const struct mount *mount);

/* Takes away the dead mounts that hold a resolved path. */
int mountpoint_clear(const char *path, struct why *why);
