#include "util/map.h"

#include "util/cleanup.h"

#define SCATTER UINT64_C(0x9e3779b97f4a7c15)

static size_t home(const struct map *map, uint64_t key)
{
    uint64_t hash = (key ^ map->seed) * SCATTER;

    return ((hash ^ hash >> 32) * SCATTER) >> 32 & (map->capacity - 1);
}

static struct map_slot *probe(const struct map *map, uint64_t key)
{
    size_t at = home(map, key);

    while (map->slots[at].key && map->slots[at].key != key)
        at = (at + 1) & (map->capacity - 1);
    return &map->slots[at];
}

/* Keys that come in the order of one table's slots would pile up in another that placed them alike.
 * So each table has a seed of its own, from the `key` that has caused it. */
static void resize(struct map *map, size_t capacity, uint64_t key)
{
    struct map old = *map;

    map->seed = (map->seed + key + capacity) * SCATTER;
    map->capacity = capacity;
    map->slots = must(calloc(capacity, sizeof *map->slots));
    map_each (slot, &old)
        *probe(map, slot->key) = *slot;
    free(old.slots);
}

struct map_slot map_get(const struct map *map, uint64_t key)
{
    return map->count ? *probe(map, key) : (struct map_slot){0};
}

struct map_slot *map_put(struct map *map, uint64_t key)
{
    if (4 * map->count >= 3 * map->capacity)
        resize(map, map->capacity ? 2 * map->capacity : 16, key);
    struct map_slot *slot = probe(map, key);
    map->count += !slot->key;
    slot->key = key;
    return slot;
}

void map_remove(struct map *map, uint64_t key)
{
    if (!map_get(map, key).key)
        return;
    size_t mask = map->capacity - 1, hole = probe(map, key) - map->slots;
    /* Pull later keys of the run back, unless that would put one before its home. */
    for (size_t at = (hole + 1) & mask; map->slots[at].key; at = (at + 1) & mask)
        if (((at - home(map, map->slots[at].key)) & mask) >= ((at - hole) & mask)) {
            map->slots[hole] = map->slots[at];
            hole = at;
        }
    map->slots[hole] = (struct map_slot){0};
    if (--map->count < map->capacity / 16 && map->capacity > 256)
        resize(map, map->capacity / 4, key);
}

void map_clear(struct map *map)
{
    free(map->slots);
    *map = (struct map){0};
}

struct map_slot *map_next(const struct map *map, struct map_slot *slot)
{
    for (size_t at = slot ? (size_t)(slot - map->slots) + 1 : 0; at < map->capacity; at++)
        if (map->slots[at].key)
            return &map->slots[at];
    return NULL;
}
