/* A stage whose changes are kept elsewhere too, so that another node can take it over. */
#include <string.h>

#include "stage/flush/flush.h"
#include "stage/ops/ops.h"
#include "stage/stage.h"
#include "util/cleanup.h"
#include "util/map.h"

/* Each pass is shorter than the last, as it has only what changed during that. */
#define MOST_PASSES 100

static void note(void *all, uint64_t ino)
{
    map_put(all, ino)->number = 1;
}

static bool stays_on_node(void *context, const struct entry *entry)
{
    const struct stage *stage = context;

    return rules_use(stage->core->config.rules, RULE_LOCAL) && !S_ISDIR(entry->mode) &&
           !(entry->flags & ENTRY_INTENT) && !entry_is_there(stage->cache, entry->ino) &&
           entry_rule(stage->core, entry).kind == RULE_LOCAL;
}

static void remove_if_local(struct stage *stage, uint64_t ino)
{
    struct entry entry;
    struct place place;

    if (!entry_load(stage->inodes, ino, &entry) || !stays_on_node(stage, &entry))
        return;
    while (link_find(stage->cache, ino, HERE, &place))
        entry_unname(stage->cache, &entry, &place);
    flush_changed(stage->flusher, NULL, &entry, NULL);
}

void stage_remove_local(struct stage *stage)
{
    struct map pending = {0};

    LOCKED(stage->core);
    flush_each(stage->flusher, note, &pending);
    map_each (slot, &pending) {
        remove_if_local(stage, slot->key);
        cache_checkpoint(stage->cache);
    }
    map_clear(&pending);
}

/* -EAGAIN if a call has changed a body while it was written. */
static int write_once(struct stage *stage, const struct cache_stream *stream, uint64_t most,
                      struct stage_amount *left)
{
    core_lock(stage->core);
    passthrough_look_all(stage->inodes);
    struct cache_changes *changes =
        cache_take_changes(stage->cache, &(struct cache_privacy){stays_on_node, stage});
    if (left)
        *left = flush_amount(stage->flusher, false);
    core_unlock(stage->core);
    int rc = cache_changes_size(changes) > most ? -E2BIG : cache_write_changes(changes, stream);
    core_lock(stage->core);
    rc = rc ?: cache_check_changes(changes);
    core_unlock(stage->core);
    cache_free_changes(changes);
    return rc;
}

int stage_write_changes(struct stage *stage, const struct cache_stream *stream, uint64_t most,
                        struct stage_amount *left)
{
    int rc = -EAGAIN;

    for (int pass = 0; rc == -EAGAIN && pass < MOST_PASSES; pass++)
        rc = write_once(stage, stream, most, left);
    return rc;
}

void stage_end_journal(struct stage *stage)
{
    LOCKED(stage->core);
    cache_end_journal(stage->cache);
}

int stage_restore(const char *state, const char *data, const struct cache_stream *stream,
                  struct why *why)
{
    struct cache *cache;
    int rc = cache_open(state, data, false, &cache, why);

    if (rc)
        return rc;
    *why->text = 0;
    rc = cache_restore(cache, stream);
    cache_close(cache);
    if (rc && !*why->text)
        why_set(why, rc, "cannot fill the state %s: %s", state, strerror(-rc));
    return rc;
}
