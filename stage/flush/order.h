/* The origin is never ahead of the job. A marker, and a removal, is a gate: it waits for the files
 * that were closed before it, by its task if it has one, and otherwise by its user.
 */
#pragma once

#include "stage/flush/internal.h"

/* What a dead daemon left counts as the work of one task. */
#define RECOVERED_TASK UINT64_MAX

/* What an ended task changed. Its gates share it. */
struct cohort {
    unsigned users;
    uint64_t seq;
    struct map changed;
    struct map_slot *passed; /* up to which its markers need look no more */
};

/* A dirty entry's place in the order of changes. */
struct order {
    struct dirty_entry *dirty;
    struct user_order *user;
    uint64_t seq;

    /* Of a file */
    bool listed;
    bool yields;              /* it needs a name that a removal frees, so no removal waits for it */
    bool archive;             /* it may hold the files of any task */
    bool outlasts_task;       /* that changed it */
    uint64_t reported;        /* when a barrier told of its failure, or 0 */
    uint64_t gated_at;        /* the latest gate that it has come to for its name, or 0 */
    TAILQ_ENTRY(order) files; /* among its user's that are reported, or the others */

    /* Of a gate */
    bool gate;
    bool renamed_over; /* so its successor replaces it without waiting */
    uint64_t closes_mark, task;
    struct cohort *cohort;
    uint64_t blocker; /* the file that it waited for when it was last looked at, or 0 */
};

/* order.c */

/* Records the entry's place after a call, which may be of a `task`; and after any other event. */
void order_note_call(struct flusher *flusher, struct dirty_entry *dirty, uint64_t task);
void order_note(struct flusher *flusher, struct dirty_entry *dirty);
/* The file has lost its last name before its flush. */
void order_file_removed(struct flusher *flusher, const struct dirty_entry *dirty);
void order_forget(struct flusher *flusher, struct dirty_entry *dirty);
/* A task has ended. Takes over the map of its changes. */
void order_end_task(struct flusher *flusher, uint64_t task, struct map *changed);
/* A barrier has told somebody that the file cannot be flushed. */
void order_failure_reported(struct flusher *flusher, struct dirty_entry *dirty);
/* Whether the file was changed before the gate. */
bool order_precedes(const struct dirty_entry *file, const struct dirty_entry *gate);
/* No removal waits for the file any more. */
void order_yield(struct dirty_entry *file);

/* Whether the gate is open. If not, *blocker is the file that it waits for; or NULL while it is
 * not known yet which files are closed, and `asker` is then reviewed once it is. */
bool order_gate_open(struct flusher *flusher, struct dirty_entry *gate, struct dirty_entry *asker,
                     struct dirty_entry **blocker);
/* The same for a `file` that takes the removed one's name, and so removes it by arriving. To rule
 * out a circle, it passes over files that are at this gate or a later one, or wait for a removal.
 */
bool order_may_replace(struct flusher *flusher, struct dirty_entry *gate, struct dirty_entry *file,
                       struct dirty_entry *asker, struct dirty_entry **blocker);
void order_awaits_removal(struct dirty_entry *file);
/* The first file that it is known to wait for, or 0. Changes nothing. */
uint64_t order_first_awaited(struct flusher *flusher, const struct dirty_entry *gate);
/* The barriers that want `asker` also want all that the gate waits for. */
void order_urge(struct flusher *flusher, const struct dirty_entry *gate, struct dirty_entry *asker);
/* An earlier removal that cannot pass later than this one, to wait for instead; or NULL. So the end
 * of a file's flush wakes one removal, and not all. */
struct dirty_entry *order_queue_behind(struct flusher *flusher, const struct dirty_entry *gate);
/* Forgets what the gate waited for, and returns whether there was anything. */
bool order_unblock(struct dirty_entry *gate);

/* marker.c */

/* As order_gate_open(). A marker that is withheld, or waits for its task's end, has no blocker. */
bool marker_ready(struct flusher *flusher, struct dirty_entry *dirty, struct dirty_entry **blocker);
/* The entry is in conflict. */
void markers_withhold(struct flusher *flusher, uint64_t ino, const char *path);
