/* A flusher's start. The intents of a dead daemon become ops that first find out how far they got.
 */
#include <inttypes.h>
#include <string.h>

#include "stage/flush/op.h"

static unsigned activity(void *context, uint64_t ino)
{
    const struct flusher *flusher = context;
    const struct dirty_entry *dirty = dirty_find(flusher, ino);
    struct open_info open = open_info(flusher->inodes, ino);

    return (open.opens || open.mapped ? ACTIVE_OPEN : 0) | (open.writers ? ACTIVE_WRITER : 0) |
           (dirty ? ACTIVE_PENDING : 0) | (dirty && dirty_urgent(dirty) ? ACTIVE_URGENT : 0);
}

struct flusher *flusher_new(struct core *core, struct inodes *inodes, struct space *space,
                            struct fetcher *fetcher)
{
    struct flusher *flusher = NEW(struct flusher);

    *flusher =
        (struct flusher){core, core->cache, inodes, space, fetcher, {core, activity, flusher}};
    gethostname(flusher->host, sizeof flusher->host - 1);
    flusher->host[strcspn(flusher->host, "./")] = 0;
    timer_init(core, &flusher->timer, schedule_on_time);
    TAILQ_INIT(&flusher->running);
    flusher->markers = rules_use(core->config.rules, RULE_MARKER);
    flusher->conflicts = json_array();
    return flusher;
}

static int adopt(struct flusher *flusher, const struct entry *entry, struct map *unflushed)
{
    struct dirty_entry *dirty = dirty_ensure(flusher, entry);

    dirty_set_rule(dirty, entry_rule(flusher->core, entry).kind);
    if (!flusher->core->config.origin)
        return 0;
    if (dirty->kind != RULE_HOLD)
        map_put(unflushed, entry->ino)->number = 1;
    marker_note(flusher, dirty, RECOVERED_TASK);
    dirty_queue(flusher, dirty);
    return entry->flags & ENTRY_INTENT ? op_restore(flusher, dirty) : 0;
}

int flusher_recover(struct flusher *flusher, struct why *why)
{
    struct map unflushed = {0};
    int rc = 0;

    for (struct entry entry = {0}; !rc && entry_next(flusher->cache, entry.ino, &entry);) {
        entry_load(flusher->inodes, entry.ino, &entry);
        if (flusher->core->config.origin)
            entry_take_over(flusher->inodes, &entry);
        if (plan_needed(flusher->cache, &entry))
            rc = adopt(flusher, &entry, &unflushed);
        else if (flusher->core->config.origin)
            flush_review(flusher, entry.ino);
        if (rc)
            why_set(why, rc,
                    "the record of entry %" PRIu64 "'s flush is damaged; run 'stagefs check' on %s",
                    entry.ino, flusher->core->config.state);
        cache_checkpoint(flusher->cache);
    }
    markers_release(flusher, RECOVERED_TASK, &unflushed);
    map_clear(&unflushed);
    for (uint64_t ino = 0; (ino = blob_next(flusher->cache, BLOB_CONFLICT, ino));) {
        const char *text;
        auto_free char *path = conflict_load(flusher->cache, ino, &text);
        conflict_show(flusher, path, text);
    }
    return rc;
}
