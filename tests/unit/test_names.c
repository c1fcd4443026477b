/* The walks through some of an entry's links, or of a directory's names, against walks through all.
 */
#include <stdio.h>
#include <string.h>

#include "tests/unit/scratch_cache.h"

#define FIRST_FILE 10
#define FILES 3
#define DIRS 2
#define NAMES 200

static unsigned kind_of(const struct link *link)
{
    return !link->there ? LINK_ONLY_HERE : !link->here ? LINK_ONLY_THERE : LINK_BOTH;
}

static void compare_links(struct cache *cache, uint64_t ino, unsigned kinds)
{
    struct link some = {0};
    uint32_t count = 0;

    for (struct link all = {0}; link_next(cache, ino, &all);) {
        if (!(kinds & kind_of(&all)))
            continue;
        count++;
        assert_true(link_next_of(cache, ino, kinds, &some));
        assert_int_equal(some.place.dir, all.place.dir);
        assert_string_equal(some.place.name, all.place.name);
        assert_int_equal(kind_of(&some), kind_of(&all));
    }
    assert_false(link_next_of(cache, ino, kinds, &some));
    assert_int_equal(links_count(cache, ino, kinds), count);
}

static void compare_slots(struct cache *cache, uint64_t dir)
{
    struct place some = {dir};
    struct slot slot, found;

    for (struct place all = {dir}; slot_next(cache, &all, &slot);) {
        if (slot.here == slot.there)
            continue;
        assert_true(slot_next_pending(cache, &some, &found));
        assert_string_equal(some.name, all.name);
        assert_memory_equal(&found, &slot, sizeof slot);
    }
    assert_false(slot_next_pending(cache, &some, &found));
}

static struct place numbered_place(int number)
{
    struct place place = {ROOT + number % DIRS};

    snprintf(place.name, sizeof place.name, "%s%d", number % 3 ? "n" : "\xc3\xa9", number);
    return place;
}

static void set_both(struct cache *cache, const struct place *place, uint64_t ino)
{
    slot_set(cache, place, HERE, ino);
    slot_set(cache, place, THERE, ino);
}

static void they_agree_while_names_come_and_go(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    unsigned seed = 1;

    for (int step = 1; step <= 6000; step++) {
        struct place place = numbered_place(rand_r(&seed) % (DIRS * NAMES));
        uint64_t ino = FIRST_FILE + rand_r(&seed) % FILES;

        if (rand_r(&seed) % 50)
            set_both(cache, &place, ino);
        else
            slot_set(cache, &place, rand_r(&seed) % 2 ? HERE : THERE, step % 2 ? ino : 0);
        compare_links(cache, ino, 1 + rand_r(&seed) % LINKS_ALL);
        compare_slots(cache, place.dir);
        for (int i = 0; step % 2000 == 0 && i < DIRS * NAMES; i++) {
            place = numbered_place(i);
            set_both(cache, &place, 0);
            cache_checkpoint(cache);
        }
        cache_checkpoint(cache);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {SCRATCH_TEST(they_agree_while_names_come_and_go)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
