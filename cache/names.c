/* Names, looked up from the directory (slots) or from the entry (links), and paths. */
#include <string.h>

#include "cache/store.h"
#include "cache/subsets.h"
#include "util/cleanup.h"

/* Only a damaged namespace, with a loop in it, goes deeper. */
#define MOST_DEPTH 65536
/* A walk that passes over more links, or names of a directory, makes subsets of them. */
#define MOST_LINKS_PASSED 16
#define MOST_SLOTS_PASSED 64
#define SLOT_PENDING 1 /* a directory's only subset */

struct place place_of(uint64_t dir, const char *name)
{
    struct place place = {.dir = dir};

    memcpy(place.name, name, strnlen(name, NAME_MAX));
    return place;
}

static const struct key *slot_key(struct key *key, const struct place *place)
{
    key_start(key, place->dir);
    key_add_name(key, place->name);
    return key;
}

static const struct key *link_key(struct key *key, uint64_t ino, const struct place *place)
{
    key_start(key, ino);
    key_add(key, place->dir);
    key_add_name(key, place->name);
    return key;
}

static void take_name(struct place *place, const MDB_val *key, size_t numbers)
{
    size_t skip = numbers * sizeof(uint64_t), size = key->mv_size - skip;

    if (key->mv_size <= skip || size > NAME_MAX)
        store_damaged("a name has an impossible length");
    memcpy(place->name, (const char *)key->mv_data + skip, size);
    place->name[size] = 0;
}

struct slot slot_get(struct cache *cache, const struct place *place)
{
    struct slot slot = {0};
    struct key key;

    store_read(cache, TABLE_SLOTS, slot_key(&key, place), &slot, sizeof slot);
    return slot;
}

static unsigned kind_of(bool here, bool there)
{
    return here && there ? LINK_BOTH : here ? LINK_ONLY_HERE : there ? LINK_ONLY_THERE : 0;
}

static void drop_subsets(struct map *all, uint64_t ino)
{
    subsets_free(map_get(all, ino).pointer);
    map_remove(all, ino);
}

static void update_link(struct cache *cache, uint64_t ino, const struct place *place,
                        const struct slot *slot)
{
    unsigned char sides = (slot->here == ino) << HERE | (slot->there == ino) << THERE;
    struct key key;

    if (!ino)
        return;
    invariant_note(cache, ino);
    if (sides)
        store_put(cache, TABLE_LINKS, link_key(&key, ino, place), &sides, sizeof sides);
    else
        store_delete(cache, TABLE_LINKS, link_key(&key, ino, place));
    struct subsets *links = map_get(&cache->many_links, ino).pointer;
    if (links)
        subsets_put(links, place->dir, place->name, kind_of(slot->here == ino, slot->there == ino));
    if (links && !subsets_count(links, LINKS_ALL))
        drop_subsets(&cache->many_links, ino);
    if (!sides)
        drop_subsets(&cache->many_slots, ino);
}

void slot_set(struct cache *cache, const struct place *place, enum side side, uint64_t ino)
{
    struct slot slot = slot_get(cache, place);
    uint64_t *holder = side == HERE ? &slot.here : &slot.there, old = *holder;
    struct key key;

    if (old == ino)
        return;
    *holder = ino;
    if (slot.here || slot.there)
        store_put(cache, TABLE_SLOTS, slot_key(&key, place), &slot, sizeof slot);
    else
        store_delete(cache, TABLE_SLOTS, slot_key(&key, place));
    update_link(cache, old, place, &slot);
    update_link(cache, ino, place, &slot);
    struct subsets *slots = map_get(&cache->many_slots, place->dir).pointer;
    if (slots)
        subsets_put(slots, place->dir, place->name, slot.here != slot.there ? SLOT_PENDING : 0);
}

bool slot_next(struct cache *cache, struct place *place, struct slot *slot)
{
    MDB_val found, value;
    struct key key;

    if (!store_after(cache, TABLE_SLOTS, slot_key(&key, place), sizeof(uint64_t), &found, &value))
        return false;
    if (value.mv_size != sizeof *slot)
        store_damaged("a name's record has the wrong size");
    take_name(place, &found, 1);
    memcpy(slot, value.mv_data, sizeof *slot);
    return true;
}

static const struct subsets *sort_slots(struct cache *cache, uint64_t dir)
{
    struct subsets *slots = NEW(struct subsets);
    struct slot slot;

    for (struct place place = {dir}; slot_next(cache, &place, &slot);)
        if (slot.here != slot.there)
            subsets_put(slots, dir, place.name, SLOT_PENDING);
    return map_put(&cache->many_slots, dir)->pointer = slots;
}

bool slot_next_pending(struct cache *cache, struct place *place, struct slot *slot)
{
    const struct subsets *slots = map_get(&cache->many_slots, place->dir).pointer;

    for (unsigned passed = 0; !slots && passed < MOST_SLOTS_PASSED; passed++) {
        if (!slot_next(cache, place, slot))
            return false;
        if (slot->here != slot->there)
            return true;
    }
    if (!subsets_next(slots ?: sort_slots(cache, place->dir), SLOT_PENDING, &place->dir,
                      place->name))
        return false;
    *slot = slot_get(cache, place);
    return true;
}

bool link_next(struct cache *cache, uint64_t ino, struct link *link)
{
    MDB_val found, value;
    struct key key;

    if (!store_after(cache, TABLE_LINKS, link_key(&key, ino, &link->place), sizeof ino, &found,
                     &value))
        return false;
    unsigned char sides = value.mv_size ? *(const unsigned char *)value.mv_data : 0;
    link->place.dir = key_number(&found, 1);
    take_name(&link->place, &found, 2);
    link->here = sides & 1 << HERE;
    link->there = sides & 1 << THERE;
    return true;
}

static const struct subsets *sort_links(struct cache *cache, uint64_t ino)
{
    struct subsets *links = NEW(struct subsets);

    for (struct link link = {0}; link_next(cache, ino, &link);)
        subsets_put(links, link.place.dir, link.place.name, kind_of(link.here, link.there));
    return map_put(&cache->many_links, ino)->pointer = links;
}

bool link_next_of(struct cache *cache, uint64_t ino, unsigned kinds, struct link *link)
{
    const struct subsets *links = map_get(&cache->many_links, ino).pointer;

    for (unsigned passed = 0; !links && passed < MOST_LINKS_PASSED; passed++) {
        if (!link_next(cache, ino, link))
            return false;
        if (kinds & kind_of(link->here, link->there))
            return true;
    }
    unsigned kind =
        subsets_next(links ?: sort_links(cache, ino), kinds, &link->place.dir, link->place.name);
    link->here = kind & LINKS_HERE;
    link->there = kind & LINKS_THERE;
    return kind;
}

uint32_t links_count(struct cache *cache, uint64_t ino, unsigned kinds)
{
    const struct subsets *links = map_get(&cache->many_links, ino).pointer;
    struct link link = {0};
    uint32_t count = 0;

    for (unsigned passed = 0; !links && passed < MOST_LINKS_PASSED; passed++) {
        if (!link_next(cache, ino, &link))
            return count;
        count += !!(kinds & kind_of(link.here, link.there));
    }
    return subsets_count(links ?: sort_links(cache, ino), kinds);
}

bool link_find(struct cache *cache, uint64_t ino, enum side side, struct place *place)
{
    struct first_link *first = &cache->memo.links[ino % MEMO_SIZE][side];

    if (first->ino != ino) {
        struct link link = {0};
        bool found = link_next_of(cache, ino, side == HERE ? LINKS_HERE : LINKS_THERE, &link);
        *first = (struct first_link){ino, found ? link.place : (struct place){0}};
    }
    if (!ino || !first->place.dir)
        return false;
    *place = first->place;
    return true;
}

void names_free(struct cache *cache)
{
    struct map *const both[] = {&cache->many_links, &cache->many_slots};

    for (size_t i = 0; i < COUNT(both); i++) {
        map_each (slot, both[i])
            subsets_free(slot->pointer);
        map_clear(both[i]);
    }
}

static char *build_path(struct cache *cache, struct place place, enum side side, bool strict)
{
    size_t room = 512, start = room - 1;
    auto_free char *text = must(malloc(room));

    text[start] = 0;
    for (int depth = 0; depth < MOST_DEPTH; depth++) {
        size_t size = strlen(place.name);
        if (start <= size) {
            text = must(realloc(text, 2 * room));
            memcpy(text + room + start, text + start, room - start);
            start += room;
            room *= 2;
        }
        start -= size;
        memcpy(text + start, place.name, size);
        if (place.dir == ROOT)
            return must(strdup(text + start));
        text[--start] = '/';
        uint64_t dir = place.dir;
        if (!link_find(cache, dir, side, &place) &&
            (strict || !link_find(cache, dir, side == HERE ? THERE : HERE, &place)))
            break;
    }
    return NULL;
}

char *place_path(struct cache *cache, const struct place *place, enum side side)
{
    return build_path(cache, *place, side, true);
}

char *place_path_any(struct cache *cache, const struct place *place, enum side side)
{
    char *path = build_path(cache, *place, side, false);

    return path ? path : must(strdup(place->name));
}

char *entry_path(struct cache *cache, uint64_t ino, enum side side)
{
    struct place place;

    if (ino == ROOT)
        return must(strdup(""));
    return link_find(cache, ino, side, &place) ? place_path(cache, &place, side) : NULL;
}

char *entry_path_any(struct cache *cache, uint64_t ino)
{
    struct place place;

    if (link_find(cache, ino, HERE, &place) || link_find(cache, ino, THERE, &place))
        return place_path_any(cache, &place, HERE);
    return must(strdup(ino == ROOT ? "" : "(removed)"));
}
