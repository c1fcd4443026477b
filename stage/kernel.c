/* What the kernel holds of the namespace: references, and leases on attributes. */
#include <sys/param.h>

#include "stage/node.h"

#define LONGEST_LEASE (86400 * SECOND)

/* Sent from a thread of its own, since the kernel may first wait for a request to be answered. */
struct notice {
    struct job job;
    struct stage *stage;
    struct place place;
};

static uint32_t link_count(struct stage *stage, const struct entry *entry)
{
    int64_t unseen = entry->seen.nlink;

    if (!entry->names)
        return 0;
    if (S_ISDIR(entry->mode))
        return entry->flags & ENTRY_LISTED || !unseen ? 2 + entry->subdirs : 1;
    if (!unseen || (unseen == 1 && entry->names == 1))
        return entry->names;
    for (struct link link = {0}; link_next(stage->cache, entry->ino, &link);)
        unseen -= link.there;
    /* Below 0, another node has removed names that have not been looked up again. */
    if (unseen < 0 && (entry->checked == LONG_AGO || stage_can(stage, ORIGIN_DISCARD)))
        return entry->names;
    return MAX(entry->names + unseen, 1);
}

void entry_stat(struct stage *stage, const struct entry *entry, struct stat *st)
{
    bool device = S_ISCHR(entry->mode) || S_ISBLK(entry->mode);
    uint64_t size = device ? 0 : entry->size, occupied = size;
    struct node *node = node_find(stage, entry->ino);

    /* Bytes that are not fetched count, or programs would take the file for a hole. */
    if (entry->flags & ENTRY_BODY && entry_complete(stage->cache, entry))
        occupied = entry->stored + (node ? MIN(node->unmeasured, size) : 0);
    *st = (struct stat){.st_ino = entry->ino,
                        .st_mode = entry->mode,
                        .st_nlink = link_count(stage, entry),
                        .st_uid = entry->uid,
                        .st_gid = entry->gid,
                        .st_rdev = device ? entry->size : 0,
                        .st_size = (off_t)size,
                        .st_blksize = 128 * KIB,
                        .st_blocks = (blkcnt_t)howmany(occupied, 512),
                        .st_atim = clock_to_timespec(entry->atime),
                        .st_mtim = clock_to_timespec(entry->mtime),
                        .st_ctim = clock_to_timespec(entry->ctime)};
}

static bool may_be_there(struct stage *stage, uint64_t ino)
{
    struct entry entry;

    return entry_get(stage->cache, ino, &entry) &&
           (entry.seen.mode || entry.flags & (ENTRY_PACKED | ENTRY_LOST) ||
            entry_is_there(stage, ino));
}

/* Drops the expired leases, and with `revoked` those on what the origin has, which it lists. */
static size_t prune_leases(struct stage *stage, int64_t now, uint64_t *revoked)
{
    struct map old = TAKE_AS(stage->leases, (struct map){0});
    size_t count = 0;

    map_each (slot, &old) {
        if ((int64_t)slot->number < now)
            continue;
        if (revoked && may_be_there(stage, slot->key))
            revoked[count++] = slot->key;
        else
            map_put(&stage->leases, slot->key)->number = slot->number;
    }
    map_clear(&old);
    stage->leases_pruned = stage->leases.count;
    return count;
}

void kernel_describe(struct stage *stage, const struct entry *entry, int64_t until,
                     struct found *found)
{
    int64_t now = clock_now();

    entry_stat(stage, entry, &found->st);
    found->lease = until > now ? MIN(until - now, LONGEST_LEASE) : 0;
    /* One name of a file may go at the origin while its attributes stay good through another. */
    found->name_lease = entry->seen.nlink > 1 && !S_ISDIR(entry->mode) ? 0 : found->lease;
    if (!found->lease || until == FOREVER || entry->ino == ROOT)
        return;
    if (stage->leases.count > 2 * stage->leases_pruned + 4096)
        prune_leases(stage, now, NULL);
    /* The kernel counts from the reply, and in ticks. */
    map_put(&stage->leases, entry->ino)->number = now + found->lease + SECOND;
}

void kernel_revoke(struct stage *stage)
{
    stage_lock(stage);
    struct kernel kernel = stage->kernel;
    auto_free uint64_t *revoked = must(calloc(stage->leases.count + 1, sizeof *revoked));
    size_t count = prune_leases(stage, clock_now(), revoked);
    stage_unlock(stage);
    for (size_t i = 0; i < count; i++)
        kernel.drop_attributes(kernel.context, revoked[i]);
}

void kernel_refer(struct stage *stage, uint64_t ino)
{
    map_put(&stage->references, ino)->number++;
}

void op_forget(struct stage *stage, uint64_t ino, uint64_t references)
{
    stage_lock(stage);
    if (map_get(&stage->references, ino).number > references) {
        map_put(&stage->references, ino)->number -= references;
    } else {
        map_remove(&stage->references, ino);
        map_remove(&stage->leases, ino);
        entry_reap(stage, ino);
    }
    /* Nothing that a crash must keep has changed, so the next request's commit will do. */
    cache_checkpoint(stage->cache);
    pthread_mutex_unlock(&stage->lock);
}

static void deliver(struct job *job)
{
    auto_free struct notice *notice = CONTAINER(job, struct notice, job);
    struct stage *stage = notice->stage;
    const struct kernel *kernel = &stage->kernel;

    kernel->drop_name(kernel->context, notice->place.dir, notice->place.name);
    LOCKED(stage);
    if (!--stage->notices)
        pthread_cond_broadcast(&stage->progress);
}

void kernel_drop_name(struct stage *stage, const struct place *place)
{
    if (!stage->kernel.drop_name ||
        (place->dir != ROOT && !map_get(&stage->references, place->dir).key))
        return;
    struct notice *notice = NEW(struct notice);
    *notice = (struct notice){{deliver}, stage, *place};
    stage->notices++;
    stage_send(stage, LANE_NOTICE, &notice->job);
}

void kernel_drop_attributes(struct stage *stage, uint64_t ino)
{
    if (stage->kernel.drop_attributes && map_get(&stage->references, ino).key)
        stage->kernel.drop_attributes(stage->kernel.context, ino);
}
