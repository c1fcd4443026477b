/* Names, looked up from the directory (slots) or from the entry (links), and paths. */
#include <string.h>

#include "cache/store.h"
#include "util/cleanup.h"

/* Only a damaged namespace, with a loop in it, goes deeper. */
#define MOST_DEPTH 65536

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

static void update_link(struct cache *cache, uint64_t ino, const struct place *place,
                        const struct slot *slot)
{
    unsigned char sides = (slot->here == ino) << HERE | (slot->there == ino) << THERE;
    struct key key;

    invariant_note(cache, ino);
    if (ino && sides)
        store_put(cache, TABLE_LINKS, link_key(&key, ino, place), &sides, sizeof sides);
    else if (ino)
        store_delete(cache, TABLE_LINKS, link_key(&key, ino, place));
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

bool link_find(struct cache *cache, uint64_t ino, enum side side, struct place *place)
{
    for (struct link link = {0}; link_next(cache, ino, &link);)
        if (side == HERE ? link.here : link.there) {
            *place = link.place;
            return true;
        }
    return false;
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
