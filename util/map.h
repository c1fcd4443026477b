/* A hash table from non-zero 64-bit keys to non-zero words, at 16 bytes a slot: it holds a count
 * for every inode that the kernel knows. A zeroed map is empty. The owner locks it.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct map_slot {
    uint64_t key;
    union {
        uint64_t number;
        void *pointer;
    };
};

struct map {
    struct map_slot *slots;
    size_t count, capacity;
    uint64_t seed;
};

/* The key's slot, or a zeroed one. */
struct map_slot map_get(const struct map *map, uint64_t key);
/* The key's slot, added with a zero value if need be. Valid until the map next changes. */
struct map_slot *map_put(struct map *map, uint64_t key);
void map_remove(struct map *map, uint64_t key);
void map_clear(struct map *map);

/* The first used slot after `slot` (NULL: the first of all), or NULL. */
struct map_slot *map_next(const struct map *map, struct map_slot *slot);

/* The body must not add or remove keys. */
#define map_each(slot, map)                                                                        \
    for (struct map_slot * (slot) = map_next(map, NULL); (slot); (slot) = map_next(map, slot))
