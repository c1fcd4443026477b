/* The packed form of extended attributes. */
#include <string.h>

#include "origin/origin.h"
#include "tests/unit/unit.h"
#include "util/cleanup.h"

static const struct xattr samples[] = {{"user.ab", "x\0y", 3}, {"user.a", "", 0}, {"z", "last", 4}};

static struct origin_xattrs packed(size_t count)
{
    struct origin_xattrs all = {0};

    for (size_t i = 0; i < count; i++)
        xattr_append(&all, &samples[i]);
    return all;
}

static void the_stored_form_is_name_size_and_value(void **state)
{
    struct origin_xattrs all = packed(1);
    auto_free char *bytes = all.bytes;

    assert_int_equal(all.size, 8 + 4 + 3);
    assert_memory_equal(bytes, "user.ab", 8);
    assert_memory_equal(bytes + 8, &(uint32_t){3}, 4);
    assert_memory_equal(bytes + 12, "x\0y", 3);
}

static void each_is_found_by_its_whole_name(void **state)
{
    struct origin_xattrs all = packed(COUNT(samples));
    struct xattr found = {0};

    assert_false(xattr_find(&all, "user.", &found));
    assert_false(xattr_find(&(struct origin_xattrs){0}, "z", &found));
    assert_null(found.name);
    for (size_t i = 0; i < COUNT(samples); i++) {
        assert_true(xattr_find(&all, samples[i].name, &found));
        assert_int_equal(found.size, samples[i].size);
        assert_memory_equal(found.value, samples[i].value, found.size);
    }
    free(all.bytes);
}

static void a_cut_list_gives_only_its_whole_records(void **state)
{
    struct origin_xattrs all = packed(COUNT(samples));

    for (size_t size = 1; size <= all.size; size++) {
        auto_free char *bytes = memcpy(must(malloc(size)), all.bytes, size);
        size_t count = 0;
        for (struct xattr each = {0}; xattr_next(&(struct origin_xattrs){bytes, size}, &each);)
            assert_string_equal(each.name, samples[count++].name);
        assert_int_equal(count, (size >= 15) + (size >= 26) + (size >= 36));
    }
    free(all.bytes);
}

static void a_size_past_the_end_ends_the_list(void **state)
{
    char bytes[] = "a\0\xff\xff\xff\xffvalue";

    assert_false(xattr_next(&(struct origin_xattrs){bytes, sizeof bytes}, &(struct xattr){0}));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_stored_form_is_name_size_and_value),
        cmocka_unit_test(each_is_found_by_its_whole_name),
        cmocka_unit_test(a_cut_list_gives_only_its_whole_records),
        cmocka_unit_test(a_size_past_the_end_ends_the_list),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
