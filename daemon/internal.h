/* The daemon. start.c sets it up; run.c, on the main thread, waits for its end and carries that
 * out; server.c gives each control connection a thread, on which answers.c runs.
 *
 * `lock` guards the fields below it. It also guards the limits in `settings`.
 */
#pragma once

#include <jansson.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "daemon/daemon.h"
#include "daemon/state/state.h"
#include "fs/fs.h"
#include "stage/stage.h"

/* How often a wait for a barrier reports its progress, and looks for a reason to give up. */
#define DAEMON_TICK (200 * MILLISECOND)

struct daemon {
    struct settings settings; /* with absolute paths */
    struct launch launch;
    char *home;       /* NULL if there is none to be had */
    char *mount_path; /* where it is mounted: the mount point, unless launch.apart */
    dev_t device;     /* of that mount, or 0 */
    struct state *state;
    struct origin *origin;
    struct rules *rules;
    struct stage *stage;
    struct session *session; /* NULL under ROLE_RECOVER */
    int listener, launch_socket, stats;
    int signals; /* a signalfd */
    int wake;    /* an eventfd: the main thread should look at the fields below */
    int64_t started;
    bool signalled, told_of_outage; /* the main thread's own */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    unsigned tasks;
    int64_t last_task; /* when it ended */
    bool stop;         /* asked to, or the kernel has ended the session */
    bool persist;      /* nobody is there to try again, so the last flush outlasts an outage */
    bool ending;       /* the last flush has begun; no task may */
    bool closing;      /* it is over; a barrier that has not ended gives up */
    unsigned owed;     /* barriers whose outcome is not sent yet */
    int64_t deadline;  /* of the last flush */
    struct stage_amount left, total;
    json_t *unreported; /* an outcome: the conflicts that no client has been told of */
    json_t *outcome;    /* of the last flush, once the state is let go */
    unsigned waiters;   /* connections that want the outcome */
};

/* On failure nothing stays mounted, and the process must exit. */
int daemon_start(struct daemon *daemon, struct why *why);

/* Returns the exit status. The process must then end without waiting for its threads. */
int daemon_run(struct daemon *daemon);

/* Begins the daemon's end, and gives the last flush at most `timeout` from now. */
void daemon_stop(struct daemon *daemon, int64_t timeout);

/* Makes the last flush go on through errors that may pass, until its deadline if it has one. */
void daemon_persist(struct daemon *daemon);

/* Starts to flush the closed files, since a kill may follow. */
void daemon_flush_closed(struct daemon *daemon);

struct outage_rounds {
    json_t *(*flush)(void *context, const char *path);   /* one barrier's outcome */
    bool (*go_on)(void *context, const json_t *outcome); /* after an error that may pass */
};

/* Flushes `path` for as long as the caller wants to go on, and returns the last outcome. */
json_t *outage_outlast(const char *path, const struct outage_rounds *rounds, void *context);

/* For a state that holds nothing unflushed. */
void daemon_remove_state(struct daemon *daemon);

json_t *daemon_status(struct daemon *daemon);

/* Adds the host, the state and the mount point to a message, and returns it. */
json_t *daemon_add_identity(const struct daemon *daemon, json_t *message);

/* Starts answering on `listener`. */
int server_start(struct daemon *daemon, struct why *why);

struct connection {
    struct daemon *daemon;
    int fd;
    pid_t pid;
    struct task *task;
    bool waiter, owed;
};

/* Returns the reply to one request. */
json_t *answer(struct connection *connection, const json_t *request);
/* Until this follows a barrier's reply, the daemon does not exit. */
void answer_sent(struct connection *connection);
/* Lets go of what a closed connection held. */
void answer_hangup(struct connection *connection);

/* Takes away the mounts of a state whose lock the caller has just taken. They are dead, but would
 * pass for the caller's. */
void mountpoint_detach_stale(const char *state);

/* Starts the janitor: a process that clears the mount point if the caller dies. Call it with one
 * thread. */
void janitor_start(const char *mountpoint);
