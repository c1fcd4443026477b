#include <string.h>

#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/text.h"

static void only_printable_text_passes(void **state)
{
    static const char *const cases[][2] = {
        {"out/r17 é：🙂.dat", "out/r17 é：🙂.dat"},
        {"a\nb\r\t\x7f", "a\\x0ab\\x0d\\x09\\x7f"},
        {"\033[2J", "\\x1b[2J"},
        {"\\x41", "\\x5cx41"},
        {"\xc2\x9b", "\\xc2\\x9b"},                   /* the one-character CSI */
        {"\xe2\x80\xa8", "\\xe2\\x80\\xa8"},          /* line separator */
        {"\xe2\x81\xa9", "\\xe2\\x81\\xa9"},          /* a change of direction */
        {"\xc0\x8a", "\\xc0\\x8a"},                   /* an overlong newline */
        {"\xed\xa0\x80", "\\xed\\xa0\\x80"},          /* a surrogate */
        {"\xf4\x90\x80\x80", "\\xf4\\x90\\x80\\x80"}, /* past Unicode */
        {"\xff\xe2\x82", "\\xff\\xe2\\x82"},          /* cut short */
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        auto_free char *escaped = text_escape(cases[i][0]);
        assert_string_equal(escaped, cases[i][1]);
    }
}

static void any_bytes_survive_json(void **state)
{
    static const unsigned char edges[] = {'\n', '\\', 'x',  '0',  'a',  0x80, 0x9f, 0xa0,
                                          0xbf, 0xc2, 0xe0, 0xed, 0xf0, 0xf4, 0xff, 0};

    for (unsigned n = 0; n < 1U << 16; n++) {
        const unsigned char raw[] = {edges[n & 15], edges[n >> 4 & 15], edges[n >> 8 & 15],
                                     edges[n >> 12], 0};
        json_auto_t *json = text_json((const char *)raw);
        assert_non_null(json);
        assert_null(strchr(json_string_value(json), '\n'));
        auto_free char *back = text_unescape(json_string_value(json));
        assert_string_equal(back, raw);
    }
}

static void the_hash_is_fnv1a(void **state)
{
    assert_int_equal(text_hash(0, "foobar", 6), UINT64_C(0x85944171f73967e8));
    assert_int_equal(text_hash(text_hash(0, "foo", 3), "bar", 3), UINT64_C(0x85944171f73967e8));
}

static void paths_are_compared_by_component(void **state)
{
    auto_free char *top = path_join("", "a"), *below = path_join("a", "b");
    auto_free char *same = path_join("a", "");

    assert_string_equal(top, "a");
    assert_string_equal(below, "a/b");
    assert_string_equal(same, "a");
    assert_true(path_within("a/b", "a") && path_within("a", "a") && path_within("a", ""));
    assert_false(path_within("ab", "a") || path_within("a", "a/b") || path_within("", "a"));
    assert_string_equal(path_name("a/b/c"), "c");
    assert_string_equal(path_name("c"), "c");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_printable_text_passes),
        cmocka_unit_test(any_bytes_survive_json),
        cmocka_unit_test(the_hash_is_fnv1a),
        cmocka_unit_test(paths_are_compared_by_component),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
