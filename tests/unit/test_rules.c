#include <errno.h>
#include <string.h>

#include "rules/rules.h"
#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

static void cleanup_rules(struct rules **rules)
{
    rules_free(*rules);
}

#define auto_rules __attribute__((cleanup(cleanup_rules))) struct rules

static struct rules *parse(const char *text)
{
    struct rules *rules = NULL;
    struct why why;

    if (rules_add(&rules, "file", text, strlen(text), &why) < 0)
        fail_msg("%s", why.text);
    return rules;
}

static bool matches(const char *pattern, const char *path, bool directory)
{
    auto_free char *text = text_format("%s local", pattern);
    auto_rules *rules = parse(text);

    return rules_match(rules, path, directory).kind == RULE_LOCAL;
}

static void patterns_mean_what_gitignore_says(void **state)
{
    static const struct {
        const char *pattern, *yes, *no;
    } cases[] = {
        {"f", "a/b/f", "f/a"},
        {"/f", "f", "a/f"},
        {"a/f", "a/f", "b/a/f"},
        {"*.o", "a/.o", "a.o/b"},
        {"a/*", "a/b", "a/b/c"},
        {"a/**", "a/b/c", "a"},
        {"**/f", "f", "af"},
        {"a/**/f", "a/f", "a/bf"},
        {"a/**/b/**/c", "a/b/x/b/y/c", "a/c/b"},
        {"a**b", "axb", "a/b"},
        {"?", "x", "xy"},
        {"a?b", "a.b", "a/b"},
        {"[a-c]x", "bx", "dx"},
        {"/a[!b]c", "adc", "a/c"},
        {"[]]", "]", "["},
        {"[[:digit:]]*", "7z", "z7"},
        {"\\*", "*", "a"},
        {"\\#a", "#a", "a"},
        {"a\\ b", "a b", "a"},
        {"\"a\\tb\\377\"", "a\tb\377", "atb"},
        {"'a \"b'", "a \"b", "a b"},
        {"F", "F", "f"},
    };

    for (size_t i = 0; i < COUNT(cases); i++)
        if (!matches(cases[i].pattern, cases[i].yes, false) ||
            matches(cases[i].pattern, cases[i].no, false))
            fail_msg("%s should match %s and not %s", cases[i].pattern, cases[i].yes, cases[i].no);
    assert_true(matches("d/", "a/d", true));
    assert_false(matches("d/", "a/d", false));
    assert_false(matches("d/", "d/f", false));
    assert_false(matches("**", "", true));
}

/* A matcher that tries every split would not end. */
static void many_wildcards_do_not_explode(void **state)
{
    char name[256] = "", path[4000] = "";

    memset(name, 'a', sizeof name - 1);
    for (size_t i = 0; i < sizeof path - 1; i++)
        path[i] = i % 2 ? '/' : 'a';
    assert_false(matches("*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*b", name, false));
    assert_false(matches("**/a/**/a/**/a/**/a/**/a/**/a/**/a/**/a/**/b", path, false));
}

static void the_last_line_decides_each_part(void **state)
{
    auto_rules *rules = parse("** hold private ttl=1h\n*.log log pin\na/* -private -ttl\n"
                              "a/x.log flush -pin ttl=forever\n");
    struct rule rule = rules_match(rules, "b/x.log", false);

    assert_true(rule.kind == RULE_LOG && rule.private && rule.pin && rule.ttl == 3600 * SECOND);
    rule = rules_match(rules, "a/y.log", false);
    assert_true(rule.kind == RULE_LOG && !rule.private && rule.pin && rule.ttl == RULE_NO_TTL);
    rule = rules_match(rules, "a/x.log", false);
    assert_true(rule.kind == RULE_FLUSH && !rule.private && !rule.pin && rule.ttl == FOREVER);
    rule = rules_match(NULL, "a", false);
    assert_true(rule.kind == RULE_FLUSH && !rule.private && !rule.pin && rule.ttl == RULE_NO_TTL);
    assert_true(rules_use(rules, RULE_LOG));
    assert_false(rules_use(rules, RULE_PACK));
}

static void a_pack_goes_in_the_last_directory_named_in_full(void **state)
{
    static const struct {
        const char *text, *path, *top;
    } cases[] = {
        {"out/** pack", "out/a/f", "out"},     {"a/b/*.dat pack", "a/b/f.dat", "a/b"},
        {"*/out/** pack", "r/out/f", "r/out"}, {"out/*/f pack", "out/a/f", "out"},
        {"a/**/out/* pack", "a/b/out/f", "a"}, {"*.dat pack", "a/f.dat", ""},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        auto_rules *rules = parse(cases[i].text);
        struct rule rule = rules_match(rules, cases[i].path, false);
        assert_int_equal(rule.kind, RULE_PACK);
        assert_int_equal(rule.top, strlen(cases[i].top));
    }
}

static void every_spelling_reads_the_same(void **state)
{
    static const char *const files[] = {
        "\"my logs/**\" log private\n*.tmp local ttl=5s\n",
        "\xef\xbb\xbf\"my logs/**\" log private\r\n\r\n*.tmp local ttl=5s",
        "\"my logs/**\" log private\r*.tmp local ttl=5s\r",
        "# logs\n\n \t\n  'my logs/**'\tLOG\tPrivate  # shared\n\t*.tmp\t\tLocal TTL=5S \n",
        "my\\ logs/** log, private\n*.tmp local,ttl=5000ms local\n",
    };

    for (size_t i = 0; i < COUNT(files); i++) {
        auto_rules *rules = parse(files[i]);
        struct rule log = rules_match(rules, "my logs/a", false);
        struct rule temporary = rules_match(rules, "a/b.tmp", false);
        assert_true(log.kind == RULE_LOG && log.private && log.ttl == RULE_NO_TTL);
        assert_true(temporary.kind == RULE_LOCAL && temporary.ttl == 5 * SECOND);
        assert_int_equal(rules_match(rules, "my", false).kind, RULE_FLUSH);
    }
}

static void a_bad_line_is_named_and_changes_nothing(void **state)
{
    static const struct {
        const char *line, *message;
    } cases[] = {
        {"a locl", "unknown word 'locl'; a line takes one of flush, hold, local, log, marker"},
        {"a hold log", "'log' contradicts 'hold'; a line takes one of"},
        {"a pin -pin", "'-pin' contradicts 'pin'"},
        {"a ttl=1s ttl=2s", "contradicts"},
        {"a ttl=soon", "no duration"},
        {"a ttl=-1s", "no duration"},
        {"a", "no word follows"},
        {"my logs/** log", "needs quotes"},
        {"rule .*input.txt DIRECT /gpfs/data", "a Swift CDM policy, not a rules file"},
        {"rule\tcluster1\t.*\tDEFAULT", "a Swift CDM policy"},
        {"property GATHER_LIMIT 1", "a Swift CDM policy"},
        {"a/**,hold", "put a blank before the words"},
        {"rule locl", "unknown word 'locl'"},
        {"\"a log", "never closed"},
        {"\u201ca b\u201d log", "typographic"},
        {"!a log", "cannot be negated"},
        {"a[ log", "never closed"},
        {"[[:nothing:]] log", "no character class"},
        {"./a log", "from the mount's root"},
        {"a//b log", "from the mount's root"},
        {"out\\logs\\** log", "write / between directories"},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        auto_rules *rules = parse("x hold");
        auto_free char *text = text_format("x local\r\n\r\n%s\r\n", cases[i].line);
        struct why why = {""};
        int rc = rules_add(&rules, "second", text, strlen(text), &why);
        if (rc != -EINVAL || strncmp(why.text, "second:3: ", 10) != 0 ||
            !strstr(why.text, cases[i].message))
            fail_msg("%s gave %d, '%s'", cases[i].line, rc, why.text);
        assert_int_equal(rules_match(rules, "x", false).kind, RULE_HOLD);
    }
}

static void only_text_up_to_the_limit_is_read(void **state)
{
    auto_free char *text = must(malloc(RULES_MAX_SIZE + 1));
    auto_rules *rules = NULL;
    struct why why;

    memset(text, '\n', RULES_MAX_SIZE + 1);
    assert_int_equal(rules_add(&rules, "f", text, RULES_MAX_SIZE + 1, &why), -EFBIG);
    assert_non_null(strstr(why.text, "at most 256 KiB"));
    assert_int_equal(rules_add(&rules, "f", "\xff\xfex\0 \0", 6, &why), -EINVAL);
    assert_non_null(strstr(why.text, "UTF-16"));
    assert_int_equal(rules_add(&rules, "f", text, RULES_MAX_SIZE, &why), 0);
}

static void paths_are_cleaned(void **state)
{
    auto_free char *plain = path_clean("/./a//..b/./c../"), *root = path_clean("./");

    assert_string_equal(plain, "a/..b/c..");
    assert_string_equal(root, "");
    assert_null(path_clean("a/../b"));
    assert_null(path_clean(".."));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(patterns_mean_what_gitignore_says),
        cmocka_unit_test(many_wildcards_do_not_explode),
        cmocka_unit_test(the_last_line_decides_each_part),
        cmocka_unit_test(a_pack_goes_in_the_last_directory_named_in_full),
        cmocka_unit_test(every_spelling_reads_the_same),
        cmocka_unit_test(a_bad_line_is_named_and_changes_nothing),
        cmocka_unit_test(only_text_up_to_the_limit_is_read),
        cmocka_unit_test(paths_are_cleaned),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
