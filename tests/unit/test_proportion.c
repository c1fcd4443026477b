/* A call costs what it touches. Work is counted in searches of the namespace and of maps, beside a
 * small pile of something else and one ten times as large.
 */
#include <string.h>

#include "stage/flush/flush.h"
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

/* Depth */

static void make_chain(const char *dir, int count)
{
    auto_free char *path = must(strdup(dir));

    for (int i = 0; i < count; i++) {
        auto_free char *above = path, *file = path_join(above, "f");

        here_write(file, "x");
        here_mkdir(path = path_join(above, "d"));
    }
}

/* Each step has a path to walk, which is ten times as long; but no more steps are planned. */
static void a_chain_of_directories_is_flushed_in_proportion(void **state)
{
    start("");
    assert_flushes_in_proportion(make_chain, 6, 6);
}

/* Bystanders */

static void add_file(int number)
{
    here_write(path_in("pile", number), "x");
}

static void start_with_pile(const char *rules)
{
    start(rules);
    here_mkdir("pile");
    here_mkdir("home");
    here_mkdir("home/a");
    here_write("home/old", "x");
    flush_all();
}

static void rename_directory(void)
{
    here_rename("home/a", "home/b");
    here_rename("home/b", "home/a");
}

static void renaming_a_directory_costs_what_is_in_it(void **state)
{
    start_with_pile("/pile/** hold");
    assert_flat(add_file, 30, rename_directory);
}

static void await_success(struct barrier *barrier)
{
    finish_all();
    assert_true(verdict_of(barrier).ok);
}

static void sync_one_file(void)
{
    here_write("home/f", "x");
    await_success(sync_of("home/f"));
}

static void a_sync_costs_what_it_covers(void **state)
{
    start_with_pile("");
    assert_flat(add_file, 30, sync_one_file);
}

static void add_flushed_file(int number)
{
    add_file(number);
    flush_all();
}

static void sync_the_pile(void)
{
    here_write("pile/f", "x");
    await_success(sync_of("pile"));
}

static void a_sync_of_a_large_directory_costs_what_is_pending(void **state)
{
    start_with_pile("");
    for (int i = 0; i < 100; i++)
        add_flushed_file(200 + i);
    assert_flat(add_flushed_file, 10, sync_the_pile);
}

static void fsync_directory(void)
{
    static int number;

    here_mkdir(path_in("pile", 900 + number++));
    assert_int_equal(CALL(op_fsync, here_stat("pile").st_ino), 0);
    assert_non_null(there_version(path_in("pile", 899 + number)));
}

static void fsync_of_a_directory_costs_its_new_names(void **state)
{
    start_with_pile("");
    assert_flat(add_flushed_file, 20, fsync_directory);
}

static void remove_in_a_task(void)
{
    task_begin();
    here_write("home/new", "x");
    here_remove("home/old");
    await_success(task_end());
    task_begin();
    here_rename("home/new", "home/old");
    await_success(task_end());
}

static void a_task_and_its_removal_cost_its_own_files(void **state)
{
    start_with_pile("");
    assert_flat(add_file, 30, remove_in_a_task);
}

static void flush_before_unlock(void)
{
    struct test_call call = call_new();

    core_lock(stage->core);
    uint64_t mark = flush_mark(stage->flusher);
    core_unlock(stage->core);
    here_write("home/f", "x");
    core_lock(stage->core);
    assert_int_equal(flush_call_since(stage->flusher, &call.call, mark), PARKED);
    core_unlock(stage->core);
    await(&call);
    call_finish(stage, &call.call);
}

static void an_unlock_costs_what_has_changed_under_the_lock(void **state)
{
    start_with_pile("");
    assert_flat(add_file, 30, flush_before_unlock);
    assert_not_there("pile/n000");
}

/* A full cache */

static struct handle *writer;

/* Together, a few of these are larger than the cache. */
static void add_reader(int number)
{
    char byte;

    there_fill(numbered(number), 'x', CACHE_SIZE / 16);
    assert_int_equal(CALL(op_read, here_open(numbered(number), O_RDONLY), &byte, 1, 0), 1);
}

static void write_page(void)
{
    static const char page[4096];

    assert_int_equal(CALL(op_write, writer, page, sizeof page, AT_END), sizeof page);
}

static void a_write_to_a_full_cache_costs_the_same_beside_open_files(void **state)
{
    start("");
    writer = here_open("written", O_WRONLY | O_CREAT);
    assert_flat(add_reader, 20, write_page);
    assert_int_equal(there_count("put"), 0);
}

static void evict_one(void)
{
    struct stage_amount dropped;

    here_write("evicted", "x");
    flush_all();
    stage_evict(stage, "evicted", &dropped);
    assert_int_equal(dropped.entries, 1);
}

static void evicting_a_file_costs_the_same_beside_others(void **state)
{
    start_with_pile("");
    assert_flat(add_flushed_file, 20, evict_one);
}

/* Claims */

static uint64_t comparisons;

int real_strcmp(const char *a, const char *b) __asm__("__real_strcmp");
int wrap_strcmp(const char *a, const char *b) __asm__("__wrap_strcmp");

int wrap_strcmp(const char *a, const char *b)
{
    comparisons++;
    return real_strcmp(a, b);
}

static void a_flush_is_not_compared_with_unrelated_claims(void **state)
{
    static struct claim claims[1000];

    start("");
    core_lock(stage->core);
    for (size_t i = 0; i < COUNT(claims); i++) {
        claims[i] = (struct claim){.to = text_format("d/e/%zu", i)};
        claim_take(stage->fetcher, &claims[i]);
    }
    assert_ptr_equal(claim_blocker(stage->fetcher, &(struct claim){.from = "d/e/7"}), &claims[7]);
    assert_non_null(claim_blocker(stage->fetcher, &(struct claim){.from = "d", .below = true}));
    core_unlock(stage->core);
    comparisons = 0;
    here_write("f", "x");
    flush_all();
    assert_in_range(comparisons, 1, COUNT(claims) / 2);
    LOCKED(stage->core);
    for (size_t i = 0; i < COUNT(claims); i++) {
        claim_drop(stage->fetcher, &claims[i]);
        free(claims[i].to);
    }
}

/* Maps */

/* What the worst search has to pass. */
static size_t longest_run(const struct map *map)
{
    size_t longest = 0;

    for (size_t at = 0, run = 0; at < map->capacity; at++) {
        run = map->slots[at].key ? run + 1 : 0;
        longest = run > longest ? run : longest;
    }
    return longest;
}

static void a_map_is_copied_without_piling_up(void **state)
{
    struct map from = {0}, to = {0};

    for (uint64_t key = 1; key <= 90000; key++)
        map_put(&from, key)->number = key;
    map_each (slot, &from) {
        map_put(&to, slot->key)->number = slot->number;
        if (!(to.count % 4096))
            assert_in_range(longest_run(&to), 1, 1000);
    }
    map_clear(&from);
    map_clear(&to);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(links_are_flushed_in_proportion),
        RIG_TEST(a_link_costs_the_same_beside_many),
        RIG_TEST(a_chain_of_directories_is_flushed_in_proportion),
        RIG_TEST(renaming_a_directory_costs_what_is_in_it),
        RIG_TEST(a_sync_costs_what_it_covers),
        RIG_TEST(a_sync_of_a_large_directory_costs_what_is_pending),
        RIG_TEST(fsync_of_a_directory_costs_its_new_names),
        RIG_TEST(a_task_and_its_removal_cost_its_own_files),
        RIG_TEST(an_unlock_costs_what_has_changed_under_the_lock),
        RIG_TEST(a_write_to_a_full_cache_costs_the_same_beside_open_files),
        RIG_TEST(evicting_a_file_costs_the_same_beside_others),
        RIG_TEST(a_flush_is_not_compared_with_unrelated_claims),
        cmocka_unit_test(a_map_is_copied_without_piling_up),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
