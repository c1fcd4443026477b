/* The end of an op: what its outcome means for the cache, and for those who wait. */
#include <string.h>

#include "stage/flush/in_place.h"
#include "stage/flush/refusal.h"

#define LEFT_OPEN (10 * MILLISECOND)

static void complete_conflict(struct flusher *flusher, uint64_t ino, const struct place *place)
{
    struct entry entry;

    learn_gone(flusher->inodes, place);
    learn_unknown(flusher->inodes, place);
    if (slot_get(flusher->cache, place).here != ino || !entry_load(flusher->inodes, ino, &entry))
        return;
    if (entry.flags & ENTRY_EXCLUSIVE && !entry_has_children(flusher->cache, ino, HERE) &&
        !open_file_find(flusher->inodes, ino) && !entry.sent) {
        entry_unname(flusher->cache, &entry, place);
        entry_put(flusher->cache, &entry);
    } else {
        conflict_rename(flusher, ino, place);
    }
}

static void complete_changed(struct flusher *flusher, const struct flush_op *op)
{
    const struct place *from = &op->intent.from;
    enum step_kind kind = op->intent.kind;

    if (op->outcome == OUTCOME_CHANGED && !S_ISDIR(op->intent.type) &&
        (kind == STEP_REMOVE || kind == STEP_SETATTR))
        flush_conflict(flusher, op->ino, op->claim.from,
                       kind == STEP_REMOVE
                           ? "it has changed at the origin, so it was not removed there"
                           : "it has changed at the origin, so its attributes were not set there");
    learn_gone(flusher->inodes, from);
    if (op->outcome != OUTCOME_VANISHED)
        learn_unknown(flusher->inodes, from);
}

static bool paths_hold(struct flusher *flusher, const struct flush_op *op)
{
    auto_free char *to = op->claim.to ? place_path(flusher->cache, &op->intent.to, THERE) : NULL;

    return !op->claim.to || (to && !strcmp(to, op->claim.to));
}

/* A pipe or a socket that the origin cannot hold stays on the node, and so do all later ones. */
static bool refuses_type(const struct flush_op *op)
{
    return op->outcome == OUTCOME_FAILED && op->intent.kind == STEP_PUT &&
           (S_ISFIFO(op->intent.type) || S_ISSOCK(op->intent.type)) &&
           (op->error == -EPERM || op->error == -ENOSYS || op->error == -EOPNOTSUPP ||
            op->error == -EINVAL);
}

/* Turns outcomes that would repeat for ever into failures. */
static void judge(struct flusher *flusher, struct dirty_entry *dirty, struct flush_op *op,
                  const struct entry *entry)
{
    enum outcome *outcome = &op->outcome;
    bool of_root = *outcome == OUTCOME_NO_PARENT ? op->intent.to.dir == ROOT : entry->ino == ROOT;

    if (refuses_type(op) && !entry->seen.mode) {
        origin_cannot(flusher->core, ORIGIN_SPECIAL_FILES);
        *outcome = OUTCOME_UNDONE;
    }
    if (*outcome == OUTCOME_MERGED && entry->flags & ENTRY_EXCLUSIVE && !op->again)
        *outcome = OUTCOME_CONFLICT;
    if (*outcome <= OUTCOME_MERGED && !paths_hold(flusher, op))
        *outcome = OUTCOME_UNDONE;
    bool futile = *outcome > OUTCOME_MERGED && *outcome < OUTCOME_SPARED && op->error != -ECANCELED;
    if (dirty_count_step(dirty, futile) || (futile && of_root && *outcome != OUTCOME_UNDONE)) {
        op->error = of_root ? -ENOENT : -EIO;
        *outcome = OUTCOME_FAILED;
    }
}

static const char *explain(const struct flush_op *op)
{
    if (op->error == -ESTALE)
        return "the origin's copy, which has the parts that were not fetched, has changed or gone; "
               "remove the file, or save the rest with 'stagefs check'";
    return op->detail ? op->detail : strerror(-op->error);
}

static void complete_fetch(struct flusher *flusher, struct flush_op *op, struct entry *entry)
{
    if (op->outcome == OUTCOME_DONE && entry_complete(flusher->cache, entry)) {
        entry_body_is_only_copy(entry);
        entry_put(flusher->cache, entry);
    } else if (op->error == -ESTALE) {
        op->outcome = OUTCOME_UNDONE;
        learn_all_gone(flusher->inodes, entry->ino);
    }
}

/* Whether nothing is left of what the entry had changed when the op began. */
static bool all_flushed(struct flusher *flusher, const struct dirty_entry *dirty,
                        const struct flush_op *op)
{
    struct entry entry;

    if (!op->last || op->redo || op->intent.kind == STEP_OPEN_UP ||
        !entry_get(flusher->cache, op->ino, &entry))
        return false;
    uint32_t left = S_ISDIR(entry.mode) ? entry.flags & ENTRY_NEW_ATTRS : 0;
    return !(left & ~(dirty->times_again ? 0 : ENTRY_NEW_MTIME)) &&
           plan_names_agree(&flusher->planner, &entry) && !(entry.flags & ENTRY_SPILLED);
}

static void complete_step(struct flusher *flusher, struct dirty_entry *dirty, struct flush_op *op,
                          struct entry *entry)
{
    const struct intent *intent = &op->intent;

    if (op->outcome <= OUTCOME_MERGED) {
        struct applied applied = apply_step(op, entry);
        /* What it was opened for must get its turn before it is closed. */
        if (intent->kind == STEP_OPEN_UP)
            dirty_hold_until(dirty, clock_now() + LEFT_OPEN);
        if (applied.split)
            flush_bequeath(flusher, dirty, applied.split);
        if (applied.replaced)
            flush_review(flusher, applied.replaced);

        return;
    }
    if (op->outcome == OUTCOME_UNDONE && op->error == ORIGIN_PUT_FIRST) {
        entry_body_is_only_copy(entry);
        dirty_set_alone(dirty, true);
    }
    intent_withdraw(flusher->cache, entry, intent);
    if (op->outcome == OUTCOME_CONFLICT)
        complete_conflict(flusher, entry->ino, &intent->to);
    else if (op->outcome == OUTCOME_NO_PARENT)
        learn_all_gone(flusher->inodes, intent->to.dir);
    else if (op->outcome != OUTCOME_UNDONE && op->outcome != OUTCOME_FAILED)
        complete_changed(flusher, op);
}

/* Another node has changed the op's name at the same moment. */
static void complete_contested(const struct flush_op *op, struct entry *entry)
{
    struct flusher *flusher = op->flusher;

    entry->checked = LONG_AGO;
    entry_put(flusher->cache, entry);
    learn_unknown(flusher->inodes, &op->intent.to);
    kernel_drop_name(flusher->inodes, &op->intent.to);
    flush_conflict(flusher, op->ino, op->claim.to,
                   "another node wrote it at the same time; one version has the name, and the "
                   "other is beside it as NAME" CONFLICT_MARK "packed-ID");
}

static void take_outcome(struct flusher *flusher, struct dirty_entry *dirty, struct flush_op *op,
                         struct entry *entry)
{
    if (op->intent.kind == STEP_FETCH) {
        complete_fetch(flusher, op, entry);
        return;
    }
    judge(flusher, dirty, op, entry);
    if (op->outcome == OUTCOME_UNCERTAIN)
        return;
    claim_drop(flusher->fetcher, &op->claim);
    complete_step(flusher, dirty, op, entry);
    bool done = op->outcome <= OUTCOME_MERGED;
    if (done && op->digest_written)
        unsettled_note(flusher->cache, entry, op->digest_written);
    else if (done && op->intent.bytes.end && S_ISREG(entry->mode))
        unsettled_clear(flusher->cache, entry->ino);
    times_after(op);
    if (done && op->st.contested)
        complete_contested(op, entry);
    if (done && all_flushed(flusher, dirty, op))
        dirty_flushed(flusher, dirty, op->seq, op->transfer.began);
    in_place_complete(op, entry);
}

void flush_complete(struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    struct dirty_entry *dirty = dirty_find(flusher, op->ino);
    uint64_t ino = op->ino;
    struct entry entry;

    op_unload(op);
    bool exists = entry_load(flusher->inodes, ino, &entry);
    if (exists)
        take_outcome(flusher, dirty, op, &entry);
    dirty_op_stopped(dirty, op->outcome != OUTCOME_UNCERTAIN);
    if (op->outcome >= OUTCOME_FAILED) {
        dirty_fail(flusher, dirty, op->seq, op->error, explain(op),
                   refusal_op_failed(op, explain(op)) ? FAILURE_COMMON : FAILURE_OWN);
    } else {
        if (op->outcome <= OUTCOME_MERGED)
            refusal_op_succeeded(op);
        if (op->outcome != OUTCOME_UNDONE)
            dirty_clear_failure(dirty);
        if (op->outcome != OUTCOME_UNDONE)
            dirty_set_alone(dirty, false);
        if (op->outcome <= OUTCOME_MERGED && S_ISREG(op->intent.type))
            dirty_set_spill(dirty, false);
        waits_flushed(dirty, false);
    }
    if (!dirty->op)
        op_free(op);
    /* A file that was removed meanwhile need not keep its body until the removal is flushed. */
    if (exists && !entry.names)
        entry_reap(flusher->inodes, ino);
    flush_review(flusher, ino);
    claims_review(flusher->fetcher);
    space_review(flusher->space);
}
