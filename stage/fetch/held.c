/* The origin's files that are held for open handles, so that those can go on reading whatever then
 * happens to the name. One is held from the first fetch that leaves gaps, until none is left, the
 * last handle closes, or a flush works on it: NFS would keep a removed file under another name.
 */
#include <string.h>

#include "stage/fetch/internal.h"

static void let_go(struct job *job)
{
    auto_free struct held *held = CONTAINER(job, struct held, job);

    held->origin->ops->let_go(held->file);
    free(held->path);
}

struct held *held_share(struct fetcher *fetcher, const struct entry *entry)
{
    struct held *held = map_get(&fetcher->held, entry->ino).pointer;

    if (!held)
        return NULL;
    /* A move across a boundary at the origin has made the entry stand for a copy. */
    if (held->id != entry->seen.id) {
        held_drop(fetcher, entry->ino);
        return NULL;
    }
    held->users++;
    return held;
}

void held_release(struct fetcher *fetcher, struct held *held)
{
    if (held && !--held->users)
        core_after_commit(fetcher->core, LANE_FETCH, &held->job);
}

int held_open(struct origin *origin, const struct source *source, struct held **result)
{
    struct origin_file *file;
    int rc = origin->ops->hold(origin, source->path, &source->version, &file);

    if (rc)
        return rc == -ENOENT ? -ESTALE : rc;
    *result = NEW(struct held);
    **result =
        (struct held){{let_go}, origin, file, must(strdup(source->path)), source->version.id, 1};
    return 0;
}

void held_review(struct fetcher *fetcher, const struct entry *entry, struct held *opened)
{
    if (entry_complete(fetcher->cache, entry)) {
        held_drop(fetcher, entry->ino);
    } else if (opened && opened->id == entry->seen.id && held_wanted(fetcher, entry->ino) &&
               fetch_would_hold(fetcher, entry)) {
        map_put(&fetcher->held, entry->ino)->pointer = opened;
        opened->users++;
    }
}

void held_drop(struct fetcher *fetcher, uint64_t ino)
{
    held_release(fetcher, map_get(&fetcher->held, ino).pointer);
    map_remove(&fetcher->held, ino);
}

bool fetch_would_hold(const struct fetcher *fetcher, const struct entry *entry)
{
    return fetcher->core->config.origin->ops->hold && source_is_plain(entry) &&
           !(entry->flags & (ENTRY_SPILLED | ENTRY_INTENT | ENTRY_FIXED)) &&
           !map_get(&fetcher->held, entry->ino).key;
}

bool held_wanted(const struct fetcher *fetcher, uint64_t ino)
{
    return open_info(fetcher->inodes, ino).opens || map_get(&fetcher->openers, ino).key;
}

void fetch_closed(struct fetcher *fetcher, uint64_t ino)
{
    if (map_get(&fetcher->held, ino).key && !held_wanted(fetcher, ino))
        held_drop(fetcher, ino);
}

void fetch_count_openers(struct fetcher *fetcher, uint64_t ino, int step)
{
    if (map_put(&fetcher->openers, ino)->number += step)
        return;
    map_remove(&fetcher->openers, ino);
    fetch_closed(fetcher, ino);
}
