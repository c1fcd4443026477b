/* A state directory: private to its user, and locked by the one process that uses it.
 *
 *     identity         JSON: the format, what was mounted, by whom, and in which boot
 *     profile, rules   copies, so that a recovery follows the rules of the mount
 *     stagefs.lock     held by that process
 *     control          the control socket
 *     namespace.mdb    the stage's, as is bodies/ unless --data put that elsewhere
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

#include "daemon/settings.h"
#include "util/log.h"

#define STATE_FORMAT 1
/* It also tells a state from a directory of somebody's files. */
#define STATE_LOCK "stagefs.lock"

struct state {
    char *path;
    char *data;       /* the directory that holds bodies/ */
    json_t *identity; /* NULL until a new state is claimed */
    int lock;
    bool made; /* the directory is stagefs's own, and goes with the state */
};

/* Locks the state at a resolved path, with -EBUSY if it is in use. `create` allows a new one, in a
 * directory that is missing or empty. The lock is this process's alone: a fork does not share it.
 */
int state_open(const char *path, bool create, struct state **opened, struct why *why);
void state_close(struct state *state);

static inline void cleanup_state(struct state **state)
{
    state_close(*state);
}
#define auto_state __attribute__((cleanup(cleanup_state)))

/* Whether a stage has been opened in it. If not, it holds nothing of value. */
bool state_used(const struct state *state);
/* Fails if the node may have lost power since the state was written. */
int state_check_boot(const struct state *state, struct why *why);

/* Records who uses the state now. Refuses one that belongs to another origin. */
int state_claim(struct state *state, const struct settings *settings, const char *origin,
                struct why *why);
/* Fills in what state_claim() recorded. The strings last as long as the process. */
void state_recall(const struct state *state, struct settings *settings);

/* Reads the rules that `settings` name, and keeps a copy in the state. */
int state_keep_rules(const struct state *state, const struct settings *settings,
                     struct rules **rules, struct why *why);
/* Reads the copy. */
int state_rules(const struct state *state, struct rules **rules, struct why *why);

/* Removes a state that holds nothing unflushed. Files that are not stagefs's stay. */
void state_remove(struct state *state);

/* These two take no lock, and must not be called by the lock's holder. */
int state_identity(const char *path, json_t **identity, struct why *why);
/* The holder's pid (0 if in another pid namespace), -ESRCH if there is none, or another error if
 * the state cannot be seen from here. */
pid_t state_holder(const char *path);
