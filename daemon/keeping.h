/* Keeping an archive up to date with the stage, for a recovery (rescue.c) or a mount (standby.c).
 * Before each step at the origin, what has changed in the state is added to the archive. So whoever
 * takes it next finds what a killed daemon would have left.
 */
#pragma once

#include "daemon/internal.h"

enum phase {
    PHASE_OPEN,    /* steps wait for their commit */
    PHASE_FAILED,  /* there can be no further commit, and so no further step */
    PHASE_WITHOUT, /* steps go on without */
    PHASE_ENDING,  /* no further step begins, and the last commit is due */
    PHASE_ENDED
};

/* The thread that commits alone uses the fields above the lock while it runs. */
struct rescue {
    struct rescue_archive *archive;
    char *path; /* NULL for a standby, which does not replace the state */
    struct stage_amount left;
    int64_t counted; /* when that was */
    struct why why;
    struct rescue_archive *outranked; /* the standby of the daemon before this one */
    atomic_bool cancelled;            /* what is being written is no longer wanted */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum phase phase;
    uint64_t begun, ended, wanted; /* commits */
    unsigned steps;                /* that wait for the next */
    bool stands_by;                /* standby.c's thread runs */
};

struct rescue *keeping_of(struct daemon *daemon);
void keeping_enter(struct rescue *rescue, enum phase phase);
/* The stage's journal.sync. */
void keeping_await_commit(void *context);

/* Makes `archive` a draft that holds the state. */
int keeping_begin(struct daemon *daemon);
/* -E2BIG if that would take more than `most` bytes of bodies. */
int keeping_commit(struct daemon *daemon, uint64_t most, bool count);
/* Commits once a step waits, or a beat has passed. Returns 1 instead in PHASE_ENDING. */
int keeping_serve(struct daemon *daemon, uint64_t most);
/* Begins PHASE_ENDING, and waits for its end, unless the origin hangs. */
void keeping_end(struct daemon *daemon);

/* standby.c: takes the standby that the state names, if any; and removes it. */
void standby_take(struct daemon *daemon);
void standby_remove(struct daemon *daemon, struct rescue_archive *archive);
