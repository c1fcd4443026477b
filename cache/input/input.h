/* The input cache: fetched ranges that outlive a mount, in a directory that a user's mounts share.
 * It knows nothing of origins: a key is any text that stands for the same bytes for ever.
 *
 * Whoever opens the cache or a copy owns it. Any thread may use the cache, with no lock held; a
 * copy is for one thread at a time. Threads and mounts keep out of each other's way by locks on the
 * files, which end with their process, and nobody waits long for one whose holder is stopped.
 *
 * Nothing is synced. Each block has a checksum instead, and one that fails it is a miss. No fault
 * of the cache's disk reaches a reader.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/log.h"

struct input_cache;

/* Uses this user's own directory in `top`, and makes both if need be. -ENOENT and -ENOTDIR say that
 * `top` is no place for one. Starts no thread. */
int input_cache_open(const char *top, uint64_t limit, struct input_cache **opened, struct why *why);
void input_cache_close(struct input_cache *cache);

/* Drops about so many bytes, least recently used first. */
void input_cache_shrink(struct input_cache *cache, uint64_t bytes);

/* {"path", "used", "limit", "hits", "misses", "bytes_served"}. `used` is that of all mounts. */
json_t *input_cache_json(struct input_cache *cache);

/* What the cache has of one key's bytes. It is not evicted while it is open. */
struct input_copy;

/* `make` allows a new, empty one. NULL if there is none to be had. */
struct input_copy *input_copy_open(struct input_cache *cache, const char *key, uint64_t size,
                                   bool make);
void input_copy_close(struct input_copy *copy);

bool input_copy_empty(const struct input_copy *copy);
bool input_copy_complete(const struct input_copy *copy);

typedef int input_sink_fn(void *context, const void *bytes, size_t size, uint64_t offset);

/* Where missing bytes come from. An error of either call ends the read, unchanged. */
struct input_source {
    /* What it gives is kept only if it returns 0. */
    int (*fetch)(void *context, uint64_t offset, uint64_t size, input_sink_fn *sink, void *to);
    /* Comes before the first cached byte is given out. */
    int (*admit)(void *context);
    void *context;
};

/* Gives the range to `sink` in order. What is missing is fetched in whole blocks and, unless the
 * copy is damaged, by one call; or awaited, if another reader is fetching it. */
int input_copy_read(struct input_copy *copy, uint64_t offset, uint64_t size,
                    const struct input_source *source, input_sink_fn *sink, void *context);
