/* Making ops of the intents that a dead daemon has left. */
#include "stage/flush/tree.h"

/* A tree is restored from its root down. */
static int restore_above(struct flusher *flusher, const struct intent *intent)
{
    struct entry dir;

    return intent->published == PROGRESS_MEMBER &&
                   entry_get(flusher->cache, intent->to.dir, &dir) && dir.flags & ENTRY_INTENT &&
                   !entry_is_there(flusher->cache, dir.ino)
               ? op_restore(flusher, dirty_ensure(flusher, &dir))
               : 0;
}

int op_restore(struct flusher *flusher, struct dirty_entry *dirty)
{
    struct entry entry;
    size_t size = 0;
    auto_free struct intent *intent = blob_get(flusher->cache, BLOB_INTENT, dirty->ino, &size);

    if (dirty->op)
        return 0;
    if (!intent || size != sizeof *intent || !intent->kind || intent->kind > STEP_OPEN_UP ||
        restore_above(flusher, intent) || !entry_get(flusher->cache, dirty->ino, &entry))
        return -EUCLEAN;
    struct flush_op *op = op_for_intent(flusher, &entry, intent);
    if (!op) {
        intent_withdraw(flusher->cache, &entry, intent);
        return 0;
    }
    if (intent_of_tree(intent))
        tree_restore(op);
    int rc = op_is_member(op) ? op_prepare_again(op, dirty) : 0;
    op_unload(op);
    if (!op_is_member(op))
        claim_take(flusher->fetcher, &op->claim);
    dirty_op_began(flusher, dirty, op);
    dirty_op_stopped(dirty, false);
    dirty_queue(flusher, dirty);
    return rc;
}
