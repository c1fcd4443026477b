/* Making ops of the intents that a dead daemon has left. */
#include <string.h>

#include "stage/flush/in_place.h"
#include "stage/flush/tree.h"

static bool name_ends(const struct place *place)
{
    return memchr(place->name, 0, sizeof place->name);
}

static bool intent_sound(const struct intent *intent, size_t size)
{
    return intent && size == sizeof *intent && intent->kind && intent->kind <= STEP_OPEN_UP &&
           name_ends(&intent->from) && name_ends(&intent->to);
}

bool flush_intent_sound(struct cache *cache, const struct entry *entry)
{
    size_t size = 0;
    auto_free struct intent *intent = blob_get(cache, BLOB_INTENT, entry->ino, &size);

    if (!(entry->flags & ENTRY_INTENT))
        return !intent;
    return intent_sound(intent, size) && in_place_record_sound(cache, entry->ino);
}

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
    if (!intent_sound(intent, size) || restore_above(flusher, intent) ||
        !entry_get(flusher->cache, dirty->ino, &entry))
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
