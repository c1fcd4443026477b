/* What the kernel holds of the namespace: references, leases on attributes, and listings. */
#include <sys/param.h>

#include "stage/inode/internal.h"
#include "util/units.h"

#define GIVEN_UP 2 /* in place of the hash of a listing, which is odd */

/* Sent from a thread of its own, since the kernel may first wait for a request to be answered. */
struct notice {
    struct job job;
    struct inodes *inodes;
    struct place place;
    bool miss;
};

static uint32_t link_count(struct inodes *inodes, const struct entry *entry)
{
    int64_t unseen = entry->seen.nlink;

    if (!entry->names)
        return 0;
    if (S_ISDIR(entry->mode))
        return entry->flags & ENTRY_LISTED || !unseen ? 2 + entry->subdirs : 1;
    if (!unseen || (unseen == 1 && entry->names == 1))
        return entry->names;
    unseen -= links_count(inodes->cache, entry->ino, LINKS_THERE);
    /* Below 0, another node has removed names that have not been looked up again. */
    if (unseen < 0 && (entry->checked == LONG_AGO || origin_can(inodes->core, ORIGIN_DISCARD)))
        return entry->names;
    return MAX(entry->names + unseen, 1);
}

void entry_stat(struct inodes *inodes, const struct entry *entry, struct stat *st)
{
    bool device = S_ISCHR(entry->mode) || S_ISBLK(entry->mode);
    uint64_t size = device ? 0 : entry->size, occupied = size;
    const struct open_file *file = open_file_find(inodes, entry->ino);

    /* Bytes that are not fetched count, or programs would take the file for a hole. */
    if (entry->flags & ENTRY_BODY && entry_complete(inodes->cache, entry))
        occupied = entry->stored + (file ? MIN(file->unmeasured, size) : 0);
    else
        occupied -= sparse_bytes(inodes->cache, entry);
    *st = (struct stat){.st_ino = entry->ino,
                        .st_mode = entry->mode,
                        .st_nlink = link_count(inodes, entry),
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

static bool may_be_there(struct inodes *inodes, uint64_t ino)
{
    struct entry entry;

    return entry_get(inodes->cache, ino, &entry) &&
           (entry.seen.mode || entry_may_reappear(&entry) || entry_is_there(inodes->cache, ino));
}

/* Drops the expired leases, and with `revoked` those on what the origin has, which it lists. The
 * others are then set aside, so that the next task need not look at them again. */
static size_t prune_leases(struct inodes *inodes, int64_t now, uint64_t *revoked)
{
    struct map old = TAKE_AS(inodes->leases, (struct map){0});
    size_t count = 0;

    map_each (slot, &old) {
        if ((int64_t)slot->number < now)
            continue;
        if (revoked && may_be_there(inodes, slot->key))
            revoked[count++] = slot->key;
        else
            map_put(revoked ? &inodes->own_leases : &inodes->leases, slot->key)->number =
                slot->number;
    }
    map_clear(&old);
    inodes->leases_pruned = inodes->leases.count;
    return count;
}

void entry_name_there(struct inodes *inodes, uint64_t ino, const struct place *place)
{
    const uint64_t until = map_get(&inodes->own_leases, ino).number;

    slot_set(inodes->cache, place, THERE, ino);
    map_remove(&inodes->own_leases, ino);
    if (until > map_get(&inodes->leases, ino).number)
        map_put(&inodes->leases, ino)->number = until;
}

static int64_t lease_end(struct inodes *inodes, const struct entry *entry, const struct rule *rule,
                         int64_t now)
{
    int64_t ttl = rule_ttl(inodes->core, rule);
    bool follows = entry_follows_origin(inodes, entry);

    if (entry->flags & ENTRY_DETACHED)
        return 0;
    if (rule->ttl == FOREVER)
        return FOREVER;
    /* The kernel's cache serves all processes, so it may hold only what suits every task. */
    if (follows && entry->checked < task_latest_start(inodes->core) &&
        entry_concerns_tasks(entry, rule))
        return 0;
    /* Short of FOREVER, which no task revokes. */
    return ttl == FOREVER ? FOREVER - 1 : (follows ? entry->checked : now) + ttl;
}

/* Where any rule says ttl=forever, the kernel keeps the targets of all symlinks, and cuts them to
 * their size. Those under other rules are then looked up at each use, in place of being read. */
static void describe_symlink(struct inodes *inodes, const struct entry *entry,
                             const struct rule *rule, struct found *found)
{
    size_t size;

    if (!rules_use_forever(inodes->core->config.rules))
        return;
    auto_free char *target = blob_get(inodes->cache, BLOB_TARGET, entry->ino, &size);
    found->st.st_size = target ? (off_t)size : found->st.st_size;
    found->name_lease = rule->ttl == FOREVER ? found->name_lease : 0;
}

void kernel_describe(struct inodes *inodes, const struct entry *entry, const struct rule *rule,
                     struct found *found)
{
    int64_t now = clock_now(), until = lease_end(inodes, entry, rule, now);

    entry_stat(inodes, entry, &found->st);
    found->lease = until > now ? MIN(until - now, LONGEST_LEASE) : 0;
    /* One name of a file may go at the origin while its attributes stay good through another. */
    found->name_lease = entry->seen.nlink > 1 && !S_ISDIR(entry->mode) ? 0 : found->lease;
    if (S_ISLNK(entry->mode))
        describe_symlink(inodes, entry, rule, found);
    if (!found->lease || until == FOREVER || entry->ino == ROOT)
        return;
    if (inodes->leases.count > 2 * inodes->leases_pruned + 4096)
        prune_leases(inodes, now, NULL);
    /* The kernel counts from the reply, and in ticks. */
    map_put(&inodes->leases, entry->ino)->number = now + found->lease + SECOND;
}

void kernel_revoke(struct inodes *inodes)
{
    core_lock(inodes->core);
    struct kernel kernel = inodes->kernel;
    auto_free uint64_t *revoked = must(calloc(inodes->leases.count + 1, sizeof *revoked));
    size_t count = prune_leases(inodes, clock_now(), revoked);
    core_unlock(inodes->core);
    for (size_t i = 0; i < count; i++)
        kernel.drop_attributes(kernel.context, revoked[i]);
}

void kernel_refer(struct inodes *inodes, uint64_t ino)
{
    map_put(&inodes->references, ino)->number++;
}

bool kernel_knows(const struct inodes *inodes, uint64_t ino)
{
    return map_get(&inodes->references, ino).key;
}

bool kernel_has_read(const struct inodes *inodes, uint64_t ino)
{
    return map_get(&inodes->read, ino).key;
}

void kernel_connect(struct inodes *inodes, const struct kernel *kernel)
{
    inodes->kernel = *kernel;
}

unsigned kernel_notices(const struct inodes *inodes)
{
    return inodes->notices;
}

static void deliver(struct job *job)
{
    auto_free struct notice *notice = CONTAINER(job, struct notice, job);
    struct inodes *inodes = notice->inodes;
    const struct kernel *kernel = &inodes->kernel;

    kernel->drop_name(kernel->context, notice->place.dir, notice->place.name);
    LOCKED(inodes->core);
    if (notice->miss && !--map_put(&inodes->misses.revoking, notice->place.dir)->number)
        map_remove(&inodes->misses.revoking, notice->place.dir);
    if (!--inodes->notices)
        core_signal_progress(inodes->core);
}

static void notify(struct inodes *inodes, const struct place *place, bool miss)
{
    if (!inodes->kernel.drop_name || (place->dir != ROOT && !kernel_knows(inodes, place->dir)))
        return;
    struct notice *notice = NEW(struct notice);
    *notice = (struct notice){{deliver}, inodes, *place, miss};
    if (miss)
        map_put(&inodes->misses.revoking, place->dir)->number++;
    inodes->notices++;
    core_after_commit(inodes->core, LANE_NOTICE, &notice->job);
}

void kernel_drop_name(struct inodes *inodes, const struct place *place)
{
    notify(inodes, place, false);
}

void kernel_drop_miss(struct inodes *inodes, const struct place *place)
{
    notify(inodes, place, true);
}

/* Handles share the kernel's copy, offsets and all, so it cannot be renewed under them. A directory
 * that changes is served by the daemon from then on. */
enum listing_use kernel_use_listing(struct inodes *inodes, uint64_t dir, uint64_t hash)
{
    struct map_slot *slot = map_put(&inodes->listings, dir);
    uint64_t before = slot->number;

    hash = hash ? hash | 1 : GIVEN_UP;
    slot->number = !before || before == hash ? hash : GIVEN_UP;
    return slot->number == GIVEN_UP ? LISTING_LEFT : before ? LISTING_USED : LISTING_FILLED;
}

bool kernel_listing_given_up(const struct inodes *inodes, uint64_t dir)
{
    return map_get(&inodes->listings, dir).number == GIVEN_UP;
}

void kernel_drop_attributes(struct inodes *inodes, uint64_t ino)
{
    if (inodes->kernel.drop_attributes && kernel_knows(inodes, ino))
        inodes->kernel.drop_attributes(inodes->kernel.context, ino);
}
