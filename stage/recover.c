/* Taking over a state. Nothing of the dead daemon's is trusted about the origin or about open
 * files; its intents become flights that first find out how far they got.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <sys/param.h>

#include "stage/flush.h"

static void close_entry(struct stage *stage, struct entry *entry)
{
    struct range gap = {0};

    entry->checked = LONG_AGO;
    entry->used = 0;
    if (entry->flags & ENTRY_WRITING) {
        gap_remove(stage->cache, entry->ino, (struct range){entry->size, UINT64_MAX});
        /* A truncation may have been recorded and not made. */
        while (gap_next(stage->cache, entry->ino, gap.end, &gap))
            entry->sent = MAX(entry->sent, gap.end);
    }
    entry->flags &= ~(ENTRY_WRITING | ENTRY_PASSED | ENTRY_MAPPED | ENTRY_PINNED | ENTRY_LISTED);
    if ((entry->flags & (ENTRY_BODY | ENTRY_DIRTY | ENTRY_INTENT)) == ENTRY_BODY) {
        auto_close int fd = body_open(stage->cache, entry->ino, O_PATH);
        struct stat st;
        if (fd == -ENOENT || (fd >= 0 && !fstat(fd, &st) && (uint64_t)st.st_size != entry->size))
            body_drop(stage->cache, entry);
    }
    entry_put(stage->cache, entry);
}

static int adopt(struct stage *stage, const struct entry *entry, struct map *unflushed)
{
    struct pend *pend = pend_ensure(stage, entry);

    pend->kind = plan_rule(&stage->planner, entry).kind;
    if (!stage->origin)
        return 0;
    if (pend->kind != RULE_HOLD)
        map_put(unflushed, entry->ino)->number = 1;
    marker_note(stage, pend, RECOVERED_TASK);
    pend_queue(stage, pend);
    return entry->flags & ENTRY_INTENT ? flight_restore(stage, pend) : 0;
}

int recover(struct stage *stage, struct why *why)
{
    struct map unflushed = {0};
    int rc = 0;

    for (struct entry entry = {0}; !rc && entry_next(stage->cache, entry.ino, &entry);) {
        entry_load(stage, entry.ino, &entry);
        if (stage->origin)
            close_entry(stage, &entry);
        if (plan_needed(stage->cache, &entry))
            rc = adopt(stage, &entry, &unflushed);
        else if (stage->origin)
            pending_review(stage, entry.ino);
        if (rc)
            why_set(why, rc,
                    "the record of entry %" PRIu64 "'s flush is damaged; run 'stagefs check' on %s",
                    entry.ino, stage->config.state);
        cache_checkpoint(stage->cache);
    }
    markers_release(stage, RECOVERED_TASK, &unflushed);
    map_clear(&unflushed);
    for (uint64_t ino = 0; (ino = blob_next(stage->cache, BLOB_CONFLICT, ino));) {
        const char *text;
        auto_free char *path = conflict_load(stage, ino, &text);
        conflict_show(stage, path, text);
    }
    if (!rc && stage->origin) {
        cache_commit(stage->cache);
        body_sweep(stage->cache);
    }
    return rc;
}
