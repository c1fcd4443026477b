/* Gathering a batch. */
#include "stage/flush/pack.h"

#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "stage/flush/order.h"

#define MOST_FILE_SIZE MIB
#define MOST_BYTES (64 * MIB)
#define MOST_STEPS 4096 /* all are prepared under the lock at once, and completed so too */

struct candidate {
    uint64_t ino, seq;
    bool awaited;
};

static const struct place *place_of_step(const struct step *step)
{
    return step->to.dir ? &step->to : &step->from;
}

/* The top directory of the name's `pack` rule, or 0. */
static uint64_t top_of(struct flusher *flusher, const struct entry *entry,
                       const struct place *place)
{
    struct rule rule = link_rule(flusher->core, entry, place);
    auto_free char *path = rule.kind == RULE_PACK && *place->name && !name_hidden(place->name)
                               ? place_path_any(flusher->cache, place, HERE)
                               : NULL;

    if (!path || rule.top > strlen(path))
        return 0;
    path[rule.top] = 0;
    return entry_at(flusher->cache, path) ?: ROOT;
}

static bool has_acls(struct cache *cache, const struct entry *entry)
{
    struct acls acls = acls_of(cache, entry);

    free(acls.posix.bytes);
    return acls.posix.size;
}

/* A file that is flushed again and again while it is open would leave a copy in each archive. */
static bool is_small(struct cache *cache, const struct entry *entry)
{
    return entry->size <= MOST_FILE_SIZE && !(entry->flags & ENTRY_WRITING && entry->seen.mode) &&
           !has_acls(cache, entry);
}

static uint64_t top_for(struct flusher *flusher, const struct step *step)
{
    const struct origin *origin = flusher->core->config.origin;
    const struct dirty_entry *dirty = dirty_find(flusher, step->ino);
    const enum step_kind kind = step->kind;
    struct entry entry;

    if (!origin->ops->batch || step->in_tree || (dirty && (dirty->alone || dirty->times_only)) ||
        !(kind == STEP_MKDIR || kind == STEP_PUT || kind == STEP_MOVE || kind == STEP_LINK ||
          kind == STEP_REMOVE || kind == STEP_SETATTR) ||
        !place_of_step(step)->dir || !entry_load(flusher->inodes, step->ino, &entry) ||
        !(S_ISREG(entry.mode) || S_ISDIR(entry.mode) || S_ISLNK(entry.mode)) ||
        entry.flags & (ENTRY_EXCLUSIVE | ENTRY_SPILLED) ||
        (kind == STEP_PUT && !is_small(flusher->cache, &entry)) ||
        (kind == STEP_MKDIR && has_acls(flusher->cache, &entry)))
        return 0;
    uint64_t top = top_of(flusher, &entry, place_of_step(step));
    return top && step->from.dir && step->to.dir && !top_of(flusher, &entry, &step->from) ? 0 : top;
}

bool pack_takes(struct flusher *flusher, const struct step *step)
{
    return top_for(flusher, step);
}

/* What release 200f509 has packed is older than any step, and must arrive first. */
static struct dirty_entry *old_archive(struct flusher *flusher)
{
    struct entry entry;

    if (!flusher->has_archives)
        return NULL;
    map_each (slot, &flusher->dirty)
        if (entry_get(flusher->cache, slot->key, &entry) && packed_into(&entry))
            return slot->pointer;
    flusher->has_archives = false;
    return NULL;
}

struct dirty_entry *pack_in_the_way(struct flusher *flusher, const struct step *step)
{
    const struct batch *batch;

    if (flusher->gathering)
        return NULL;
    const uint64_t top = top_for(flusher, step);
    LIST_FOREACH (batch, &flusher->batches, all)
        if (batch->top == top && batch->user == dirty_find(flusher, step->ino)->user)
            return dirty_find(flusher, batch->steps[0].op->ino);
    return step->kind == STEP_MKDIR ? NULL : old_archive(flusher);
}

static struct batch *batch_new(struct flusher *flusher, uint64_t top,
                               const struct origin_user *user)
{
    struct batch *batch = NEW(struct batch);

    *batch = (struct batch){flusher, top, user};
    return batch;
}

static struct batched *add(struct batch *batch, struct flush_op *op)
{
    if (powerof2(batch->count))
        batch->steps = must(reallocarray(batch->steps, 2 * batch->count + 1, sizeof *batch->steps));
    batch->steps[batch->count] = (struct batched){op, batch->count};
    op->batch = batch;
    dirty_op_began(batch->flusher, dirty_find(batch->flusher, op->ino), op);
    return &batch->steps[batch->count++];
}

static int by_need(const void *a, const void *b)
{
    const struct candidate *one = a, *other = b;

    if (one->awaited != other->awaited)
        return other->awaited - one->awaited;
    return (one->seq > other->seq) - (one->seq < other->seq);
}

static void find_candidates(struct batch *batch)
{
    const struct dirty_list *all = &batch->flusher->by_rule[RULE_PACK];
    const int64_t now = clock_now();
    const struct dirty_entry *dirty;
    size_t count = 0;

    TAILQ_FOREACH (dirty, all, of_rule)
        count++;
    batch->candidates = must(reallocarray(NULL, count + 1, sizeof *batch->candidates));
    TAILQ_FOREACH (dirty, all, of_rule) {
        if (!dirty->op && dirty->user == batch->user && dirty->state != DIRTY_IDLE &&
            dirty->not_before <= now)
            batch->candidates[batch->candidate_count++] = (struct candidate){
                dirty->ino, dirty->order ? dirty->order->seq : dirty->seq, dirty_in_barrier(dirty)};
    }
    qsort(batch->candidates, batch->candidate_count, sizeof *batch->candidates, by_need);
}

static bool moves_directory(struct flusher *flusher, const struct step *step)
{
    struct entry entry;

    return step->kind == STEP_MOVE && entry_get(flusher->cache, step->ino, &entry) &&
           S_ISDIR(entry.mode);
}

/* All that the step concerns; some are 0. Claims would be too slow to compare so many. */
static void keys_of(struct flusher *flusher, const struct step *step, uint64_t keys[4])
{
    keys[0] = 2 * step->ino;
    keys[1] = step->to.dir ? 2 * slot_get(flusher->cache, &step->to).there : 0;
    keys[2] = step->to.dir ? place_hash(&step->to) : 0;
    keys[3] = step->from.dir ? place_hash(&step->from) : 0;
}

/* What the origin keeps refusing must not take other steps down with it. */
static bool is_refused(const struct dirty_entry *dirty)
{
    return dirty && dirty->failure && !dirty->failure->inherited &&
           origin_lasting(dirty->failure->error);
}

static bool is_gate(const struct flusher *flusher, uint64_t ino)
{
    const struct dirty_entry *dirty = dirty_find(flusher, ino);

    return dirty && dirty->order && dirty->order->gate;
}

static int64_t time_of(struct flusher *flusher, uint64_t ino)
{
    struct entry dir;

    return entry_get(flusher->cache, ino, &dir) ? dir.mtime : 0;
}

/* Whether the entry has just one name here, and the step leaves it that one there. */
static bool is_only_name(struct cache *cache, const struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    const uint64_t ends = place_hash(intent->to.dir ? &intent->to : &intent->from);

    for (struct link link = {0}; link_next(cache, op->ino, &link);)
        if (link.here && place_hash(&link.place) != ends)
            return false;
    return intent->kind != STEP_REMOVE;
}

void pack_join(struct flush_op *op, const struct step *step)
{
    struct flusher *flusher = op->flusher;
    const struct intent *intent = &op->intent;
    uint64_t keys[4];

    if (!flusher->gathering) {
        struct entry entry = {0};
        entry_get(flusher->cache, op->ino, &entry);
        flusher->gathering =
            batch_new(flusher, top_of(flusher, &entry, place_of_step(step)), op->user);
        flusher->gathering->moves_directories = moves_directory(flusher, step);
        flusher->gathering->refused = is_refused(dirty_find(flusher, op->ino));
    }
    struct batch *batch = flusher->gathering;
    struct batched *added = add(batch, op);
    added->ordered = is_gate(flusher, op->ino) || is_gate(flusher, intent->replaced);
    if (intent->kind == STEP_MOVE || intent->kind == STEP_REMOVE)
        added->parent_times[0] = time_of(flusher, intent->from.dir);
    if (intent->to.dir && intent->replaced != op->ino)
        added->parent_times[1] = time_of(flusher, intent->to.dir);
    op->completes = op->last && is_only_name(flusher->cache, op);
    batch->bytes += intent->bytes.end;
    keys_of(flusher, step, keys);
    for (size_t i = 0; i < COUNT(keys); i++)
        if (keys[i])
            map_put(&batch->busy, keys[i])->number = 1;
    if (batch->moves_directories)
        claim_take(flusher->fetcher, &op->claim);
}

static bool may_join(struct batch *batch, const struct step *step)
{
    struct flusher *flusher = batch->flusher;
    const struct dirty_entry *actor = dirty_find(flusher, step->ino);
    uint64_t keys[4];

    if (top_for(flusher, step) != batch->top || (actor && actor->op) ||
        (actor ? actor->user : user_stored(flusher, step->ino)) != batch->user ||
        moves_directory(flusher, step) != batch->moves_directories ||
        is_refused(actor) != batch->refused)
        return false;
    keys_of(flusher, step, keys);
    for (size_t i = 0; i < COUNT(keys); i++)
        if (keys[i] && map_get(&batch->busy, keys[i]).key)
            return false;
    return true;
}

/* Each file's snapshot has a descriptor. */
static size_t most_steps(void)
{
    struct rlimit files;

    return getrlimit(RLIMIT_NOFILE, &files) ? 1 : MIN(MOST_STEPS, files.rlim_cur / 4);
}

static bool is_full(const struct batch *batch)
{
    const uint64_t most_bytes = space_limit(batch->flusher->space) / 4;

    return batch->count >= batch->most_steps || batch->bytes > MIN(MOST_BYTES, most_bytes);
}

static int rank_of(const struct batched *step)
{
    const struct intent *intent = &step->op->intent;

    if (!intent->to.dir && S_ISDIR(intent->type))
        return 2;
    return step->ordered || !intent->to.dir;
}

/* New names come first, a directory's together and after itself. What waits for them follows, in
 * its own order. A directory is removed, or has its attributes set, after all that is in it. */
static int by_turn(const void *a, const void *b)
{
    const struct batched *one = a, *other = b;
    const int rank = rank_of(one);

    if (rank != rank_of(other))
        return rank - rank_of(other);
    if (rank)
        return rank == 2 ? strcmp(other->op->claim.from, one->op->claim.from)
                         : (one->number > other->number) - (one->number < other->number);
    const char *path = one->op->claim.to, *other_path = other->op->claim.to;
    const size_t size = path_name(path) - path, other_size = path_name(other_path) - other_path;
    int order = memcmp(path, other_path, size < other_size ? size : other_size);
    return order
               ?: size != other_size ? (size > other_size) - (size < other_size)
                                     : strcmp(path, other_path);
}

/* Returns the op that stands for it on its thread. */
static struct flush_op *seal(struct batch *batch)
{
    qsort(batch->steps, batch->count, sizeof *batch->steps, by_turn);
    for (size_t i = 0; i < batch->count; i++)
        claim_take(batch->flusher->fetcher, &batch->steps[i].op->claim);
    LIST_INSERT_HEAD(&batch->flusher->batches, batch, all);
    return batch->steps[0].op;
}

struct dirty_entry *pack_next(struct flusher *flusher, struct step *step)
{
    struct batch *batch = flusher->gathering;

    if (!batch->candidates) {
        batch->most_steps = most_steps();
        find_candidates(batch);
    }
    /* One whose last step was its directory's gets another turn. */
    batch->next += batch->count == batch->count_at_turn;
    for (; batch->next < batch->candidate_count && !is_full(batch); batch->next++) {
        struct dirty_entry *dirty = dirty_find(flusher, batch->candidates[batch->next].ino);
        if (!dirty || dirty->op)
            continue;
        *step = plan(&flusher->planner, dirty->ino);
        batch->count_at_turn = batch->count;
        step->batched = true;
        if (step->kind && may_join(batch, step))
            return dirty;
    }
    return NULL;
}

struct flush_op *pack_close(struct flusher *flusher)
{
    struct batch *batch = TAKE(flusher->gathering);

    free(TAKE(batch->candidates));
    map_clear(&batch->busy);
    return seal(batch);
}

/* The op needs no bytes, so preparing it cannot fail. */
static void add_again(struct batch *batch, const struct dirty_entry *dirty)
{
    op_prepare_again(dirty->op, dirty);
    add(batch, dirty->op);
}

struct flush_op *pack_again(struct flusher *flusher, struct dirty_entry *first)
{
    const struct intent *intent = &first->op->intent;
    const struct flush_op *op;
    struct entry entry = {0};

    entry_get(flusher->cache, first->ino, &entry);
    struct batch *batch =
        batch_new(flusher, top_of(flusher, &entry, intent->to.dir ? &intent->to : &intent->from),
                  first->op->user);
    batch->again = true;
    add_again(batch, first);
    LIST_FOREACH (op, &flusher->ops, all)
        if (op_is_batched(op) && !op->batch && op->user == batch->user)
            add_again(batch, dirty_find(flusher, op->ino));
    return seal(batch);
}
