/* A stage whose changes are kept elsewhere too, so that another node can take it over. */
#include <string.h>

#include "stage/flush/flush.h"
#include "stage/ops/ops.h"
#include "stage/stage.h"
#include "util/cleanup.h"
#include "util/map.h"

static void note(void *all, uint64_t ino)
{
    map_put(all, ino)->number = 1;
}

static void remove_if_local(struct stage *stage, uint64_t ino)
{
    struct entry entry;
    struct place place;

    if (!entry_load(stage->inodes, ino, &entry) || S_ISDIR(entry.mode) ||
        entry.flags & ENTRY_INTENT || entry_is_there(stage->cache, ino) ||
        entry_rule(stage->core, &entry).kind != RULE_LOCAL)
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

int stage_write_changes(struct stage *stage, const struct cache_stream *stream,
                        struct stage_amount *left)
{
    core_lock(stage->core);
    struct cache_changes *changes = cache_take_changes(stage->cache);
    if (left)
        *left = flush_amount(stage->flusher, false);
    core_unlock(stage->core);
    return cache_write_changes(changes, stream);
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
