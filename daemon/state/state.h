/* State directories: the settings that they record, their files, where they are found, and how to
 * read one that no daemon serves.
 *
 * The caller of state_open() owns the state, and holds STATE_LOCK against other processes until it
 * closes it. No lock guards it between threads: only a daemon's main thread changes it.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "fs/fs.h"
#include "stage/stage.h"
#include "util/clock.h"
#include "util/log.h"

/* How a mount is set up: the mount options, after site defaults. The strings are the caller's, and
 * NULL where unset.
 */

enum fsync_mode {
    FSYNC_ORIGIN,
    FSYNC_LOCAL
};

struct settings {
    const char *origin, *mountpoint;
    const char *state, *state_root, *data;
    uint64_t cache_size; /* 0: by the space that there is */
    const char *input_cache;
    uint64_t input_cache_size; /* 0: likewise */
    int64_t flush_delay, ttl;
    const char *rules, *rule_lines, *profile;
    enum io_mode io;
    enum fsync_mode fsync;
    struct origin_options remote;
    bool allow_other, xattrs;
    const char *user;
    const char *job; /* the batch job that starts it */
    enum log_level log_level;
    const char *log, *stats, *trace;
};

#define SETTINGS_DEFAULT                                                                           \
    ((struct settings){.flush_delay = 5 * SECOND, .ttl = 3 * SECOND, .log_level = LEVEL_WARNING})

/* A state directory: private to its user, and locked by the one process that uses it.
 *
 *     identity         JSON: the format, what was mounted, by whom, and in which boot
 *     profile, rules   copies, so that a recovery follows the rules of the mount
 *     rule-lines       the same for --rule
 *     stagefs.lock     held by that process
 *     rescued          a symlink: the name of the rescue archive that has taken its changes over
 *     standby          a symlink: the name of one that has an older copy of them
 *     control          the control socket
 *     namespace.mdb    the stage's, as is bodies/ unless --data put that elsewhere
 */

#define STATE_FORMAT 1
/* It also tells a state from a directory of somebody's files. */
#define STATE_LOCK "stagefs.lock"
#define STATE_RESCUED "rescued"
#define STATE_STANDBY "standby"
#define STATE_DRAFT "draft" /* the next version of one of the others */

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
/* Records the device number of a mount of it, by which that mount's writers can be found later. */
void state_note_device(struct state *state, dev_t device);
/* Fills in what state_claim() recorded. The strings last as long as the process. */
void state_recall(const struct state *state, struct settings *settings);

/* Reads the rules that `settings` name, and keeps a copy in the state. */
int state_keep_rules(const struct state *state, const struct settings *settings,
                     struct rules **rules, struct why *why);
/* Reads the copy. */
int state_rules(const struct state *state, struct rules **rules, struct why *why);

/* Removes a state that holds nothing unflushed. Files that are not stagefs's stay. */
void state_remove(struct state *state);

/* The name of the archive that holds the changes of the state at `path`, for the caller to free; or
 * NULL. Such a state is flushed only by the daemon that has marked it. */
char *state_rescued(const char *path);
int state_set_rescued(const struct state *state, const char *archive, struct why *why);
/* The same for an archive that the state outranks. Setting NULL forgets it. */
char *state_standby(const char *path);
int state_set_standby(const struct state *state, const char *archive, struct why *why);
/* What a recovery needs besides the stage's files; and claiming a new state with that. */
int state_describe(const struct state *state, json_t **description, struct why *why);
int state_imitate(struct state *state, const json_t *description, const char *origin,
                  struct why *why);

/* Until the descriptor that it returns is closed, the caller will recover the state if it dies. */
int state_reserve(const char *path);
bool state_reserved(const char *path);

/* These two take no lock, and must not be called by the lock's holder. */
int state_identity(const char *path, json_t **identity, struct why *why);
/* The holder's pid (0 if in another pid namespace), -ESRCH if there is none, or another error if
 * the state cannot be seen from here. */
pid_t state_holder(const char *path);

/* A user's home for states on this node (storage_home): the default states, and a symlink to each
 * state that was put elsewhere, so that all can be found again. Results are the caller's to free.
 */

/* Makes the caller's home in `root` (NULL: the default) if need be, and checks that it is private.
 */
int home_open(const char *root, char **opened, struct why *why);

/* The path in `home` that stands for one origin on one mount point. */
char *home_path(const char *home, const char *origin, const char *mountpoint);

/* The file that those who mount there on demand lock. */
char *home_lock_path(const char *home, const char *mountpoint);

void home_remember(const char *home, const char *state);
void home_forget(const char *home, const char *state);

/* The caller's states; for root, everyone's. Sorted and NULL-terminated; the caller frees each
 * path and the array. */
char **home_states(const char *root);

/* Looking into a state that no daemon serves. LMDB trusts its file, so a damaged one may crash its
 * reader: the reader is a child process. The caller has one thread.
 */

typedef json_t *inspect_fn(struct stage *stage, void *context);

/* Opens the stage for reading only, and stores the object that `look` returns. */
int inspect_state(const struct state *state, inspect_fn *look, void *context, json_t **result,
                  struct why *why);

/* The same for a state that the caller has not locked, as its owner. */
int inspect_path(const char *path, inspect_fn *look, void *context, json_t **result,
                 struct why *why);

/* What keeps a daemon from taking a used state over, as an array of strings. */
int inspect_faults(const struct state *state, json_t **faults, struct why *why);
/* Fails unless a used state is whole, so that a daemon may take it over. */
int inspect_sound(const struct state *state, struct why *why);
