#include <errno.h>

#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/units.h"

static void sizes_are_read(void **state)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"0", 0},
                 {"4097", 4097},
                 {"64M", 67108864},
                 {"64m", 67108864},
                 {"41 MiB", 42991616},
                 {".5k", 512},
                 {"1.5GiB", 1610612736},
                 {"2TB", 2199023255552},
                 {"4611686018427387903", 4611686018427387903}};

    for (size_t i = 0; i < COUNT(cases); i++) {
        uint64_t bytes = 1;
        assert_int_equal(units_parse_size(cases[i].text, &bytes), 0);
        assert_int_equal(bytes, cases[i].bytes);
    }
}

static void durations_are_read(void **state)
{
    static const struct {
        const char *text;
        int64_t ns;
    } cases[] = {{"0", 0},
                 {"3", 3000000000},
                 {"50us", 50000},
                 {"200ms", 200000000},
                 {"0.1s", 100000000},
                 {"2 min", 120000000000},
                 {"1h", 3600000000000},
                 {"1d", 86400000000000}};

    for (size_t i = 0; i < COUNT(cases); i++) {
        int64_t ns = 1;
        assert_int_equal(units_parse_duration(cases[i].text, &ns), 0);
        assert_int_equal(ns, cases[i].ns);
    }
}

static void other_text_is_refused_and_changes_nothing(void **state)
{
    static const char *const bad[] = {"",    "M",     "-1",   "+1",  " 1",  "1 ", "1e3", "0x10",
                                      "1,5", "1.2.3", "1m1s", "inf", "nan", ".",  "5x"};
    uint64_t bytes = 7;
    int64_t ns = 7;

    for (size_t i = 0; i < COUNT(bad); i++) {
        assert_int_equal(units_parse_size(bad[i], &bytes), -EINVAL);
        assert_int_equal(units_parse_duration(bad[i], &ns), -EINVAL);
    }
    assert_int_equal(units_parse_size("99999999999T", &bytes), -ERANGE);
    assert_int_equal(units_parse_duration("99999999d", &ns), -ERANGE);
    assert_int_equal(bytes, 7);
    assert_int_equal(ns, 7);
}

static void amounts_are_shown_in_their_nearest_unit(void **state)
{
    assert_string_equal(units_size(1023).text, "1023 B");
    assert_string_equal(units_size(1536).text, "1.5 KiB");
    assert_string_equal(units_size(MIB - 1).text, "1.0 MiB");
    assert_string_equal(units_size(10 * MIB - 1).text, "10 MiB");
    assert_string_equal(units_size(UINT64_MAX).text, "16 EiB");
    assert_string_equal(units_duration(200 * MILLISECOND).text, "200ms");
    assert_string_equal(units_duration(SECOND - 1).text, "1.0s");
    assert_string_equal(units_duration(90 * SECOND).text, "90s");
    assert_string_equal(units_duration(600 * SECOND).text, "10m");
    assert_string_equal(units_duration(9000 * SECOND).text, "2.5h");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_read),
        cmocka_unit_test(durations_are_read),
        cmocka_unit_test(other_text_is_refused_and_changes_nothing),
        cmocka_unit_test(amounts_are_shown_in_their_nearest_unit),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
