#include "stage/flush/refusal.h"

#include <string.h>
#include <sys/param.h>

/* It holds once so many entries have failed in a row; or, for a user, so many directories. */
#define LEAST_FAILED 8
#define LEAST_PAUSE SECOND /* between probes, however eager an entry is */
#define STALE_AFTER (5 * MOST_BACKOFF)
/* Others' failures may have nothing to do with an entry. It is tried all the same when it has
 * backed off this often, and again at each doubling. */
#define MOST_PASSED 64

struct refusal {
    struct map failed; /* up to LEAST_FAILED */
    struct map passed; /* the entries that wait for it to end */
    int error;
    char *text;
    uint64_t least; /* the size of the smallest file that found no room, or 0 */
    int64_t holds_since, failed_at, tried_at, next_probe;
    unsigned probes;
    struct map dirs; /* of a user's: ino -> struct refusal */
};

/* What of a step decides which others it is like. */
struct attempt {
    uint64_t kind, dir, size;
};

static struct attempt attempt_of(struct flusher *flusher, uint64_t ino, enum step_kind kind,
                                 uint64_t dir, bool replaces)
{
    const uint64_t uid = dirty_uid(dirty_find(flusher, ino));
    struct entry entry = {0};

    entry_load(flusher->inodes, ino, &entry);
    return (struct attempt){(uid + 1) << 24 | replaces << 23 | kind << 16 | (entry.mode & S_IFMT),
                            dir ?: ROOT, kind == STEP_PUT && S_ISREG(entry.mode) ? entry.size : 0};
}

static struct attempt attempt_of_op(const struct flush_op *op)
{
    const struct intent *intent = &op->intent;

    return attempt_of(op->flusher, op->ino, intent->kind, intent->to.dir ?: intent->from.dir,
                      intent->replaced);
}

/* That of the directory, and that of the user. Either may be NULL. */
static void find_both(const struct flusher *flusher, const struct attempt *attempt,
                      struct refusal *both[2])
{
    both[1] = map_get(&flusher->refusals, attempt->kind).pointer;
    both[0] = both[1] ? map_get(&both[1]->dirs, attempt->dir).pointer : NULL;
}

static bool holds(const struct refusal *refusal)
{
    return refusal && refusal->failed.count == LEAST_FAILED &&
           clock_now() - refusal->failed_at < STALE_AFTER;
}

static void reset(struct refusal *refusal)
{
    map_clear(&refusal->failed);
    map_clear(&refusal->passed);
    free(refusal->text);
    *refusal = (struct refusal){.dirs = refusal->dirs};
}

static void free_all(struct map *refusals)
{
    map_each (slot, refusals) {
        auto_free struct refusal *refusal = slot->pointer;

        reset(refusal);
        free_all(&refusal->dirs);
    }
    map_clear(refusals);
}

void refusals_forget(struct flusher *flusher)
{
    free_all(&flusher->refusals);
}

static bool lacks_room(int error)
{
    return error == -EDQUOT || error == -ENOSPC || error == -EFBIG;
}

/* Whether the error says something about entries that have not been tried. */
static bool covers_others(int error)
{
    return !failure_lasts(error) || lacks_room(error) || error == -EROFS || error == -EACCES ||
           error == -EPERM;
}

static bool gets_own_attempt(const struct dirty_entry *dirty, const struct dirty_entry *asker)
{
    const struct failure *failure = dirty->failure;
    const bool own = failure && !failure->inherited;

    if (dirty->spill || MAX(dirty->barrier_seq, asker->barrier_seq) > (own ? failure->seq : 0))
        return true;
    if (failure && failure->insists)
        return true;
    /* A barrier gives up only on an attempt that was made. */
    if (dirty_in_barrier(dirty) || dirty_in_barrier(asker))
        return !own || clock_now() - failure->tried > BARRIER_PATIENCE;
    return own && failure->attempts >= MOST_PASSED && powerof2(failure->attempts);
}

static bool stops(const struct refusal *refusal, const struct dirty_entry *dirty, uint64_t size)
{
    const struct failure *failure = dirty->failure;
    const int64_t now = clock_now();

    if (!holds(refusal) || size < refusal->least)
        return false;
    if (!(failure && failure->tried) && !covers_others(refusal->error))
        return false;
    /* It is new or has changed, or somebody waits for it. */
    bool eager = !failure || now < failure->due || dirty_in_barrier(dirty);
    return now < (eager ? refusal->tried_at + LEAST_PAUSE : refusal->next_probe);
}

static bool stop(struct flusher *flusher, struct dirty_entry *dirty,
                 const struct dirty_entry *asker, struct attempt attempt)
{
    struct refusal *both[2];

    find_both(flusher, &attempt, both);
    /* Each directory may have a quota and permissions of its own, so it is tried once. */
    if (!both[0] || gets_own_attempt(dirty, asker))
        return false;
    for (int i = 0; i < 2; i++)
        if (stops(both[i], dirty, attempt.size)) {
            map_put(&both[i]->passed, dirty->ino)->number = 1;
            dirty_pass_over(flusher, dirty, both[0]->error, both[0]->text, both[i]->failed_at);
            return true;
        }
    return false;
}

bool refusal_stops_step(struct flusher *flusher, struct dirty_entry *dirty,
                        const struct dirty_entry *asker, const struct step *step)
{
    return flusher->refusals.count &&
           stop(flusher, dirty, asker,
                attempt_of(flusher, step->ino, step->kind, step->to.dir ?: step->from.dir,
                           step->to.name[0] && slot_get(flusher->cache, &step->to).there));
}

bool refusal_stops_op(struct flusher *flusher, struct dirty_entry *dirty)
{
    return stop(flusher, dirty, dirty, attempt_of_op(dirty->op));
}

void refusal_op_began(const struct flush_op *op)
{
    struct refusal *both[2];

    if (!op->flusher->refusals.count)
        return;
    const struct attempt attempt = attempt_of_op(op);
    const int64_t now = clock_now();
    find_both(op->flusher, &attempt, both);
    for (int i = 0; both[0] && i < 2; i++) {
        struct refusal *refusal = both[i];

        if (!holds(refusal) || attempt.size < refusal->least)
            continue;
        refusal->tried_at = now;
        if (now < refusal->next_probe)
            continue;
        refusal->next_probe = now + backoff_after(LEAST_PAUSE, ++refusal->probes, MOST_BACKOFF);
        /* There may be room by now for some that are smaller. */
        refusal->least = refusal->least ? attempt.size : 0;
    }
}

static struct refusal *ensure(struct map *refusals, uint64_t key)
{
    struct map_slot *slot = map_put(refusals, key);

    return slot->pointer = slot->pointer ?: NEW(struct refusal);
}

/* Returns whether it holds from now on. */
static bool count_failure(struct refusal *refusal, uint64_t key, uint64_t size, int error,
                          const char *text)
{
    const int64_t now = clock_now();

    if (now - refusal->failed_at >= STALE_AFTER)
        reset(refusal);
    bool smaller = !refusal->text || !lacks_room(refusal->error) || size < refusal->least;
    refusal->least = !lacks_room(error) ? 0 : smaller ? size : refusal->least;
    refusal->error = error;
    free(refusal->text);
    refusal->text = must(strdup(text));
    refusal->failed_at = now;
    if (holds(refusal))
        return false;
    map_put(&refusal->failed, key)->number = 1;
    refusal->holds_since = refusal->tried_at = now;
    refusal->next_probe = now + LEAST_PAUSE;
    return holds(refusal);
}

bool refusal_op_failed(const struct flush_op *op, const char *text)
{
    struct flusher *flusher = op->flusher;
    const struct attempt attempt = attempt_of_op(op);
    struct refusal *user = ensure(&flusher->refusals, attempt.kind),
                   *dir = ensure(&user->dirs, attempt.dir);
    const bool known =
        (holds(dir) && dir->error == op->error) || (holds(user) && user->error == op->error);
    const bool here = count_failure(dir, op->ino, attempt.size, op->error, text),
               elsewhere = count_failure(user, attempt.dir, attempt.size, op->error, text);

    if (!elsewhere && (known || !here))
        return known;
    auto_free char *path = entry_path_any(flusher->cache, attempt.dir);
    log_at(failure_level(flusher, dirty_find(flusher, op->ino), op->error),
           "cannot flush more changes in %s%s: %s; they are kept on this node, and one at a time "
           "will be tried again; 'stagefs pending' lists them",
           *path ? path : ".", elsewhere ? " and other directories" : "", text);
    return true;
}

/* A refusal that has barely begun would begin again, each time with all that it has passed over. */
static void end(struct flusher *flusher, struct refusal *refusal)
{
    if (clock_now() - refusal->holds_since >= LEAST_PAUSE)
        map_each (slot, &refusal->passed) {
            struct dirty_entry *dirty = dirty_find(flusher, slot->key);

            if (dirty && dirty->state == DIRTY_RETRY)
                dirty_queue_now(flusher, dirty);
        }
    reset(refusal);
}

void refusal_op_succeeded(const struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    struct refusal *both[2];

    if (!flusher->refusals.count)
        return;
    const struct attempt attempt = attempt_of_op(op);
    find_both(flusher, &attempt, both);
    /* That a small file fits says nothing of larger ones. */
    if (both[0] && attempt.size >= both[0]->least) {
        end(flusher, both[0]);
        map_remove(&both[1]->dirs, attempt.dir);
        free(both[0]);
    }
    if (both[1] && attempt.size >= both[1]->least)
        end(flusher, both[1]);
}
