/* Removing the bodies that were dropped. Freeing a large one takes long, so the commit only hands
 * them over, and they go once the owner's lock is released.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

#include "cache/store.h"
#include "util/check.h"
#include "util/cleanup.h"

#define BEING_REMOVED UINT64_MAX

/* These two need `removals.lock`. */
static void enqueue(struct removals *removals, uint64_t name, uint64_t bytes)
{
    struct map_slot *slot = map_put(&removals->files, name);

    if (slot->number)
        return;
    slot->number = bytes + 1;
    removals->bytes += bytes;
    if (removals->count == removals->room) {
        removals->room = 2 * removals->room + 16;
        removals->queue = must(reallocarray(removals->queue, removals->room, sizeof name));
    }
    removals->queue[removals->count++] = name;
}

static void forget(struct removals *removals, uint64_t name, uint64_t bytes)
{
    map_remove(&removals->files, name);
    removals->bytes -= bytes;
}

void removals_init(struct removals *removals)
{
    pthread_mutex_init(&removals->lock, NULL);
    pthread_cond_init(&removals->removed, NULL);
}

void removals_free(struct removals *removals)
{
    map_clear(&removals->files);
    free(removals->queue);
}

void removals_commit(struct cache *cache)
{
    if (!cache->dropped.count)
        return;
    pthread_mutex_lock(&cache->removals.lock);
    map_each (slot, &cache->dropped)
        enqueue(&cache->removals, slot->key, slot->number - 1);
    pthread_mutex_unlock(&cache->removals.lock);
    map_clear(&cache->dropped);
}

void cache_remove_dropped(struct cache *cache)
{
    struct removals *removals = &cache->removals;

    if (!removals->count)
        return;
    CHECK_UNLOCKED("the removal of a body");
    pthread_mutex_lock(&removals->lock);
    while (removals->count) {
        uint64_t name = removals->queue[--removals->count];
        uint64_t state = map_get(&removals->files, name).number;
        if (!state || state == BEING_REMOVED)
            continue;
        map_put(&removals->files, name)->number = BEING_REMOVED;
        pthread_mutex_unlock(&removals->lock);
        unlinkat(cache->bodies, body_name(name).text, 0);
        pthread_mutex_lock(&removals->lock);
        forget(removals, name, state - 1);
        pthread_cond_broadcast(&removals->removed);
    }
    pthread_mutex_unlock(&removals->lock);
}

/* A file that is still to be removed gets a number that no entry has. */
static int vacate(struct cache *cache, uint64_t ino)
{
    struct removals *removals = &cache->removals;
    uint64_t state;
    int rc = 0;

    if (map_get(&cache->dropped, ino).key)
        cache_commit(cache);
    pthread_mutex_lock(&removals->lock);
    while ((state = map_get(&removals->files, ino).number) == BEING_REMOVED)
        pthread_cond_wait(&removals->removed, &removals->lock);
    if (state) {
        uint64_t name = cache_new_number(cache);
        if (renameat(cache->bodies, body_name(ino).text, cache->bodies, body_name(name).text) &&
            errno != ENOENT) {
            rc = -errno;
        } else {
            forget(removals, ino, state - 1);
            enqueue(removals, name, state - 1);
        }
    }
    pthread_mutex_unlock(&removals->lock);
    return rc;
}

void body_sweep(struct cache *cache)
{
    DIR *dir = fdopendir(openat(cache->bodies, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    struct entry entry;

    if (!dir)
        return;
    CHECK_UNLOCKED("the removal of a body");
    for (struct dirent *file; (file = readdir(dir));) {
        uint64_t ino = strtoull(file->d_name, NULL, 10);
        if (ino && !(entry_get(cache, ino, &entry) && entry.flags & ENTRY_BODY))
            unlinkat(cache->bodies, file->d_name, 0);
    }
    closedir(dir);
}

int body_create(struct cache *cache, uint64_t ino)
{
    int rc = vacate(cache, ino);

    return rc ? rc : body_open(cache, ino, O_RDWR | O_CREAT | O_TRUNC);
}
