/* A call costs what it touches. Work is counted in searches of the namespace and of maps, beside a
 * small pile of something else and one ten times as large.
 */
#include "tests/unit/rig.h"
#include "util/map.h"
#include "util/text.h"

static uint64_t searches;

int real_cursor_get(void *cursor, void *key, void *value, int how) __asm__("__real_mdb_cursor_get");
int wrap_cursor_get(void *cursor, void *key, void *value, int how) __asm__("__wrap_mdb_cursor_get");
struct map_slot real_map_get(const struct map *map, uint64_t key) __asm__("__real_map_get");
struct map_slot wrap_map_get(const struct map *map, uint64_t key) __asm__("__wrap_map_get");
void *real_map_next(const struct map *map, void *slot) __asm__("__real_map_next");
void *wrap_map_next(const struct map *map, void *slot) __asm__("__wrap_map_next");

int wrap_cursor_get(void *cursor, void *key, void *value, int how)
{
    searches++;
    return real_cursor_get(cursor, key, value, how);
}

struct map_slot wrap_map_get(const struct map *map, uint64_t key)
{
    searches++;
    return real_map_get(map, key);
}

void *wrap_map_next(const struct map *map, void *slot)
{
    searches++;
    return real_map_next(map, slot);
}

static uint64_t cost_of(void (*work)(void))
{
    uint64_t before = searches;

    work();
    return searches - before;
}

static const char *path_in(const char *dir, int number)
{
    static char *path;

    free(path);
    return path = path_join(dir, numbered(number));
}

/* The first call at each size may prepare for later ones. */
static void assert_flat(void (*add)(int number), int small, void (*call)(void))
{
    uint64_t costs[2];

    for (int round = 0, count = 0; round < 2; round++) {
        while (count < (round ? 10 * small : small))
            add(count++);
        call();
        costs[round] = cost_of(call);
    }
    assert_in_range(costs[1], 1, costs[0] * 3 / 2);
}

static void flush_all(void)
{
    assert_true(sync_all().ok);
    assert_unflushed(0);
}

/* The small pile is made in the directory "s", and the large one in "l". */
static void assert_flushes_in_proportion(void (*make)(const char *dir, int count), int small,
                                         unsigned most_growth)
{
    here_mkdir("s");
    make("s", small);
    uint64_t cost = cost_of(flush_all);
    here_mkdir("l");
    make("l", 10 * small);
    assert_in_range(cost_of(flush_all) / 10, 1, cost * most_growth);
}

/* Links */

static void make_links(const char *dir, int count)
{
    auto_free char *file = path_join(dir, "file");

    here_write(file, "x");
    for (int i = 0; i < count; i++)
        here_link(file, path_in(dir, i));
}

static void links_are_flushed_in_proportion(void **state)
{
    start("other hold");
    assert_flushes_in_proportion(make_links, 20, 2);
    assert_int_equal(there_version("l/file")->nlink, 201);
}

static void add_flushed_link(int number)
{
    here_link("file", numbered(number));
    flush_all();
}

static void link_and_remove(void)
{
    here_link("file", "z");
    assert_true(here_stat("z").st_nlink > 20);
    here_remove("z");
}

static void a_link_costs_the_same_beside_many(void **state)
{
    start("other hold");
    here_write("file", "x");
    assert_flat(add_flushed_link, 20, link_and_remove);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(links_are_flushed_in_proportion),
        RIG_TEST(a_link_costs_the_same_beside_many),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
