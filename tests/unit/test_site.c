#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/site.h"
#include "util/text.h"

static int note(void *context, const char *name, const char *value, struct why *why)
{
    if (!strcmp(name, "unknown"))
        return why_set(why, -EINVAL, "no such option");
    fprintf(context, "<%s|%s>", name, value ? value : "-");
    return 0;
}

/* What the reader found in `text`, or its message. */
static char *read_text(const char *text, size_t size)
{
    auto_close int fd = memfd_create("site", 0);
    auto_free char *path = text_format("/proc/self/fd/%d", fd), *found = NULL;
    struct why why;
    size_t length;

    assert_int_equal(file_write_at(fd, text, size, 0), 0);
    setenv("STAGEFS_CONFIG", path, 1);
    FILE *notes = open_memstream(&found, &length);
    int rc = site_read(note, notes, &why);
    fclose(notes);
    return rc < 0 ? text_format("%s", why.text) : TAKE(found);
}

static void every_spelling_reads_the_same(void **state)
{
    static const char *const files[] = {
        "cache-size = 4G\nlog = /a b#c\nallow-other\n",
        "\xef\xbb\xbf# site\r\n\r\ncache-size=4G \r\nlog=/a b#c\r\nallow-other",
        "cache-size = 4G\rlog = /a b#c\rallow-other\r",
        "\tCache_Size:\t4G # a quarter\n; note\nLOG: \"/a b#c\" # quoted\nallow_other # too\n",
        "--cache-size 4G\n--log='/a b#c'\n--allow-other\n\n\n",
    };

    for (size_t i = 0; i < COUNT(files); i++) {
        auto_free char *found = read_text(files[i], strlen(files[i]));
        assert_string_equal(found, "<cache-size|4G><log|/a b#c><allow-other|->");
    }
}

static void a_fault_is_named_with_its_line(void **state)
{
    static const char *const cases[][2] = {
        {"ttl = 1s\r\n\r\nunknown = 1\r\n", ":3: no such option"},
        {"[mount]\n", ":1: write one option a line"},
        {"ttl,1s\n", ":1: write one option a line"},
        {"\nttl = # later\n", ":2: ttl has no value"},
        {"log = \"/a\n", ":1: put the whole value between"},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        auto_free char *message = read_text(cases[i][0], strlen(cases[i][0]));
        assert_non_null(strstr(message, cases[i][1]));
    }
    auto_free char *wide = read_text("\xff\xfet\0t\0l\0", 8);
    assert_non_null(strstr(wide, "save it as UTF-8"));
}

static void a_named_file_must_exist_and_be_small(void **state)
{
    struct why why;

    setenv("STAGEFS_CONFIG", "/proc/self/missing", 1);
    assert_int_equal(site_read(note, NULL, &why), -ENOENT);
    setenv("STAGEFS_CONFIG", "/dev/zero", 1);
    assert_int_equal(site_read(note, NULL, &why), -EFBIG);
    setenv("STAGEFS_CONFIG", "", 1);
    assert_int_equal(site_read(note, NULL, &why), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_reads_the_same),
        cmocka_unit_test(a_fault_is_named_with_its_line),
        cmocka_unit_test(a_named_file_must_exist_and_be_small),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
