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
#include "origin/rescue/rescue.h"
#include "stage/stage.h"

/* How often a wait for a barrier reports its progress, and looks for a reason to give up. */
#define DAEMON_TICK (200 * MILLISECOND)

struct handover {
    bool asked; /* a client has said that time is short, and will start the recovery itself */
    int64_t next_probe; /* 0 until time is short */
    enum {
        PROBE_NONE,
        PROBE_RUNNING,
        PROBE_PASSED,
        PROBE_FAILED
    } probe; /* of whether an archive can be made */
};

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
    struct session *session;       /* NULL under ROLE_RECOVER */
    struct rescue_dir *rescue_dir; /* NULL where the origin can hold no archive */
    struct rescue *rescue;         /* NULL unless it has, or may get, an archive */
    bool restored;                 /* the state was made from that archive */
    struct traffic *early_traffic; /* for reading it, before the origin is open */
    int listener, launch_socket, stats;
    int signals; /* a signalfd */
    int wake;    /* an eventfd: the main thread should look at the fields below */
    int64_t started;
    bool signalled, told_of_outage, handing_over; /* the main thread's own */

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
    struct handover handover;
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

/* handover.c. Whether the last flush, with so much left, should give way to a rescue. It waits
 * briefly for the origin only at the `last_chance`. */
bool handover_due(struct daemon *daemon, struct stage_amount left, bool last_chance);
/* Turns this process, which has let go of its state, into that recovery. Returns if it cannot. */
void handover_exec(struct daemon *daemon);

/* standby.c: the job has been told to end, so much that is unflushed needs an archive now. */
void daemon_stand_by(struct daemon *daemon);

/* deliver.c. Returns once the user's archives at the origin are delivered. Call it with one thread.
 */
int daemon_deliver_archives(struct daemon *daemon, struct why *why);
/* Takes an archive of `settings.origin`, and makes the daemon's state from it. */
int daemon_restore_archive(struct daemon *daemon, const char *name, struct why *why);
/* If an archive has taken over the changes of the daemon's state, that state is out of date. A
 * mount gets an empty one, and a recovery one from the archive. */
int daemon_replace_rescued(struct daemon *daemon, struct why *why);

/* rescue.c, in the order of a recovery's life. The first are for an archive that exists. */

/* -EALREADY if it has been delivered. */
int daemon_rescue_take(struct daemon *daemon, const char *name, struct why *why);
/* Instead, for one that is only read; and the end of that. */
int daemon_rescue_peek(struct daemon *daemon, const char *name, struct why *why);
void daemon_rescue_free(struct daemon *daemon);
/* Fills a new state from it. */
int daemon_rescue_restore(struct daemon *daemon, struct why *why);
void daemon_rescue_configure(struct daemon *daemon, struct stage_config *config);
/* Makes the archive, if one is wanted. The stage's flushes wait for this call. */
int daemon_rescue_start(struct daemon *daemon, struct why *why);
/* Whether the archive can no longer be written, so that no flush will begin. */
bool daemon_rescue_failed(struct daemon *daemon);
/* Brings the archive up to date, or removes it if nothing is left. */
void daemon_rescue_settle(struct daemon *daemon);
/* That of the archive that holds the state's changes, or NULL. */
const char *daemon_rescue_path(const struct daemon *daemon);
/* Whether an archive would make so much safe sooner than a flush. */
bool daemon_rescue_helps(struct stage_amount left);

/* For a state that holds nothing unflushed, or whose changes an archive holds. */
void daemon_remove_state(struct daemon *daemon);

json_t *daemon_status(struct daemon *daemon, uid_t user);

/* Adds the host, the state and the mount point to a message, and returns it. */
json_t *daemon_add_identity(const struct daemon *daemon, json_t *message);

/* Starts answering on `listener`. */
int server_start(struct daemon *daemon, struct why *why);

struct connection {
    struct daemon *daemon;
    int fd;
    pid_t pid;
    uid_t user; /* on a shared mount, the one to whose files it keeps; otherwise ALL_USERS */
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
