/* The cache alone: what a commit keeps, its indexes, gaps, and namespaces that it must refuse. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <string.h>

#include "cache/store.h"
#include "tests/unit/scratch_cache.h"

static struct cache *reopen(struct scratch *scratch)
{
    cache_close(scratch->cache);
    assert_int_equal(cache_open(scratch->path, scratch->path, false, &scratch->cache, NULL), 0);
    return scratch->cache;
}

static void only_what_is_committed_stays(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    uint64_t kept = cache_new_number(cache), lost = cache_new_number(cache);
    struct entry entry;

    entry_put(cache, &(struct entry){kept, ENTRY_DIRTY, .stored = 4096});
    cache_commit(cache);
    entry_put(cache, &(struct entry){lost, .stored = 8192});
    cache = reopen(*state);
    assert_true(entry_get(cache, kept, &entry));
    assert_false(entry_get(cache, lost, &entry));
    assert_int_equal(cache_totals(cache)->entries, 1);
    assert_int_equal(cache_totals(cache)->dirty, 4096);
    assert_true(cache_new_number(cache) > lost);
}

static void the_map_grows(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    const uint64_t count = 50000;

    for (uint64_t i = 0; i < count; i++) {
        auto_free char *name = text_format("a name of some length, number %d", (int)i);
        struct place place = place_of(ROOT, name);
        entry_put(cache, &(struct entry){i + 2});
        slot_set(cache, &place, HERE, i + 2);
        cache_checkpoint(cache);
    }
    cache_commit(cache);
    assert_true(cache_totals(cache)->metadata > (4 << 20));
    assert_int_equal(cache_totals(reopen(*state))->entries, count);
}

static void a_name_has_two_sides(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    struct place old = place_of(ROOT, "old"), new = place_of(ROOT, "new"), file = place_of(2, "f");

    slot_set(cache, &old, THERE, 2);
    slot_set(cache, &new, HERE, 2);
    slot_set(cache, &file, HERE, 3);
    slot_set(cache, &file, THERE, 3);
    auto_free char *here = entry_path(cache, 3, HERE), *there = entry_path(cache, 3, THERE);
    assert_string_equal(here, "new/f");
    assert_string_equal(there, "old/f");
    slot_set(cache, &old, THERE, 0);
    assert_null(entry_path(cache, 3, THERE));
    slot_set(cache, &file, HERE, 4);
    assert_false(link_find(cache, 3, HERE, &old));
    assert_true(link_find(cache, 3, THERE, &old));
}

static void a_path_may_be_longer_than_path_max(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    struct place place = {0};

    memset(place.name, 'n', NAME_MAX);
    for (place.dir = ROOT; place.dir <= 40; place.dir++)
        slot_set(cache, &place, HERE, place.dir + 1);
    auto_free char *path = entry_path(cache, 41, HERE);
    assert_int_equal(strlen(path), 40 * (NAME_MAX + 1) - 1);
    assert_int_equal(strspn(path, "n/"), strlen(path));
}

static void gaps_agree_with_a_bitmap(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    bool expected[200] = {0};
    unsigned seed = 1;

    gap_add(cache, 4, (struct range){0, 500});
    gap_add(cache, 6, (struct range){0, 500});
    for (int round = 0; round < 3000; round++) {
        uint64_t start = rand_r(&seed) % 170, end = start + rand_r(&seed) % 30;
        bool add = rand_r(&seed) % 2, found[200] = {0};
        (add ? gap_add : gap_remove)(cache, 5, (struct range){start, end});
        memset(expected + start, add, end - start);
        for (struct range gap = {0}; gap_next(cache, 5, gap.end, &gap);) {
            assert_true(gap.start < gap.end && !(gap.start && found[gap.start - 1]));
            memset(found + gap.start, true, gap.end - gap.start);
        }
        assert_memory_equal(found, expected, sizeof found);
        cache_checkpoint(cache);
    }
}

static void clean_bodies_come_oldest_first(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    struct entry entry = {0};

    entry_put(cache, &(struct entry){2, ENTRY_BODY, .used = 10});
    entry_put(cache, &(struct entry){3, ENTRY_BODY | ENTRY_DIRTY, .used = 5});
    entry_put(cache, &(struct entry){4, ENTRY_BODY, .used = 20});
    entry_put(cache, &(struct entry){5, ENTRY_BODY | ENTRY_INTENT, .used = 5});
    entry_put(cache, &(struct entry){2, ENTRY_BODY, .used = 30});
    assert_true(entry_next_clean(cache, &entry) && entry.ino == 4);
    assert_true(entry_next_clean(cache, &entry) && entry.ino == 2);
    assert_false(entry_next_clean(cache, &entry));
}

static void a_dropped_body_stays_until_the_commit(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    struct entry entry = {2, ENTRY_BODY};

    close(body_create(cache, 2));
    entry_put(cache, &entry);
    cache_commit(cache);
    cache_remove_dropped(cache);
    entry_delete(cache, 2);
    auto_close int fd = body_open(cache, 2, O_RDONLY);
    assert_true(fd >= 0);
    cache_commit(cache);
    cache_remove_dropped(cache);
    assert_int_equal(body_open(cache, 2, O_RDONLY), -ENOENT);
}

static int files_in_bodies(const struct scratch *scratch)
{
    auto_free char *pattern = path_join(scratch->path, "bodies/*");
    glob_t found = {0};

    glob(pattern, 0, NULL, &found);
    int count = (int)found.gl_pathc;
    globfree(&found);
    return count;
}

static void a_body_made_again_outlasts_the_removal_of_its_old_file(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    struct entry entry = {cache_new_number(cache), ENTRY_BODY};

    for (int committed = 0; committed < 2; committed++) {
        auto_close int old = body_create(cache, entry.ino);
        char text[4] = "";
        assert_int_equal(file_write_at(old, "old", 3, 0), 0);
        entry.flags = ENTRY_BODY;
        body_drop(cache, &entry);
        entry_put(cache, &entry);
        if (committed)
            cache_commit(cache);
        auto_close int new = body_create(cache, entry.ino);
        assert_int_equal(file_write_at(new, "new", 3, 0), 0);
        assert_int_equal(files_in_bodies(*state), 2);
        cache_commit(cache);
        cache_remove_dropped(cache);
        assert_int_equal(files_in_bodies(*state), 1);
        auto_close int again = body_open(cache, entry.ino, O_RDONLY);
        assert_int_equal(file_read_at(again, text, 3, 0), 3);
        assert_string_equal(text, "new");
    }
}

static void a_newer_format_is_refused(void **state)
{
    struct scratch *scratch = *state;
    struct meta meta = {CACHE_FORMAT + 1};
    struct why why;
    struct key key;

    key_start(&key, 0);
    store_put(scratch->cache, TABLE_META, &key, &meta, sizeof meta);
    cache_commit(scratch->cache);
    cache_close(TAKE(scratch->cache));
    assert_int_equal(cache_open(scratch->path, scratch->path, false, &scratch->cache, &why),
                     -EPROTO);
    assert_non_null(strstr(why.text, "newer release"));
}

static void bodies_without_a_namespace_are_left_alone(void **state)
{
    struct scratch *scratch = *state;
    auto_free char *names = path_join(scratch->path, "namespace.mdb");
    auto_free char *body = path_join(scratch->path, "bodies/2");

    close(body_create(scratch->cache, 2));
    cache_close(TAKE(scratch->cache));
    unlink(names);
    assert_int_equal(cache_open(scratch->path, scratch->path, false, &scratch->cache, NULL),
                     -EUCLEAN);
    assert_int_equal(access(body, F_OK), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(only_what_is_committed_stays),
        SCRATCH_TEST(the_map_grows),
        SCRATCH_TEST(a_name_has_two_sides),
        SCRATCH_TEST(a_path_may_be_longer_than_path_max),
        SCRATCH_TEST(gaps_agree_with_a_bitmap),
        SCRATCH_TEST(clean_bodies_come_oldest_first),
        SCRATCH_TEST(a_dropped_body_stays_until_the_commit),
        SCRATCH_TEST(a_body_made_again_outlasts_the_removal_of_its_old_file),
        SCRATCH_TEST(a_newer_format_is_refused),
        SCRATCH_TEST(bodies_without_a_namespace_are_left_alone),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
