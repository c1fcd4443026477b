#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "tests/unit/unit.h"
#include "util/check.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/log.h"
#include "util/text.h"

#define LINES 500
#define FLOOD 5000 /* lines of 1000 bytes: more than the queue holds */

/* The path of a new file that ends with the process. */
static char *new_file(void)
{
    return text_format("/proc/self/fd/%d", memfd_create("log", 0));
}

static int count(const char *path, const char *needle)
{
    auto_free char *text = NULL;
    int found = 0;

    assert_int_equal(file_load(path, 1 << 20, &text, NULL), 0);
    for (const char *s = text; (s = strstr(s, needle)); s++)
        found++;
    return found;
}

static void the_level_decides(void **state)
{
    auto_free char *path = new_file();
    enum log_level level;

    assert_int_equal(log_set_sink(path, NULL), 0);
    log_info("hidden");
    log_warning("first");
    assert_int_equal(log_parse_level("INFO", &level, NULL), 0);
    assert_int_equal(log_parse_level("loud", &level, NULL), -EINVAL);
    log_set_level(level);
    log_info("second");
    log_debug("hidden");
    assert_int_equal(count(path, "]: warning: first\n"), 1);
    assert_int_equal(count(path, "]: info: second\n"), 1);
    assert_int_equal(count(path, "\n"), 2);
}

static void a_name_cannot_begin_a_line(void **state)
{
    auto_free char *path = new_file(), *huge = text_format("%*s\nforged", 40000, "");

    assert_int_equal(log_set_sink(path, NULL), 0);
    log_error("cannot flush %s", "a\nstagefs: all is well\033[0m%n");
    log_error("%s", huge);
    assert_int_equal(count(path, "a\\x0astagefs: all is well\\x1b[0m%n\n"), 1);
    assert_int_equal(count(path, "\n"), 2);
}

static void a_bad_sink_leaves_the_old_one(void **state)
{
    auto_free char *path = new_file();
    struct why why;

    assert_int_equal(log_set_sink(path, NULL), 0);
    assert_int_equal(log_set_sink("relative.log", &why), -EINVAL);
    assert_int_equal(log_set_sink("/proc/self/missing/log", &why), -ENOENT);
    assert_non_null(strstr(why.text, "/proc/self/missing/log: No such file"));
    auto_free char *name = log_get_sink();
    assert_string_equal(name, path);
}

static void *write_lines(void *unused)
{
    for (int i = 0; i < LINES; i++)
        log_error("whole");
    return NULL;
}

static void no_line_is_lost_while_the_sink_changes(void **state)
{
    auto_free char *first = new_file(), *second = new_file();
    pthread_t writer;

    assert_int_equal(log_set_sink(first, NULL), 0);
    assert_int_equal(pthread_create(&writer, NULL, write_lines, NULL), 0);
    for (int i = 0; i < LINES; i++)
        assert_int_equal(log_set_sink(i % 2 ? first : second, NULL), 0);
    pthread_join(writer, NULL);
    assert_int_equal(count(first, "error: whole\n") + count(second, "error: whole\n"), LINES);
}

static void a_why_can_wrap_itself(void **state)
{
    struct why why = {"cause"};

    assert_int_equal(why_set(&why, -EIO, "path: %s", why.text), -EIO);
    assert_string_equal(why.text, "path: cause");
}

/* Runs `body` in a child that logs to `path`, and returns its wait status. */
static int in_child(const char *path, void (*body)(void))
{
    int status;
    pid_t child = fork();

    if (!child) {
        signal(SIGABRT, SIG_DFL);
        log_set_sink(path, NULL);
        body();
        _exit(EXIT_SUCCESS);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static void log_under_a_lock(void)
{
    check_locks_held = 1;
    log_error("locked");
}

static void die_under_a_lock(void)
{
    check_locks_held = 1;
    errno = EIO;
    log_fatal("last: %m");
}

static void queue_and_die(void)
{
    log_start_queue();
    log_under_a_lock();
    die_under_a_lock();
}

static void only_a_fatal_line_is_written_under_a_lock(void **state)
{
    auto_free char *path = new_file();

    assert_int_equal(WTERMSIG(in_child(path, log_under_a_lock)), STAGEFS_CHECKS ? SIGABRT : 0);
    assert_int_equal(in_child(path, die_under_a_lock), W_EXITCODE(1, 0));
    assert_int_equal(count(path, "error: last: Input/output error\n"), 1);
}

static void a_fatal_line_follows_the_queued_ones(void **state)
{
    auto_free char *path = new_file(), *text = NULL;

    assert_int_equal(in_child(path, queue_and_die), W_EXITCODE(1, 0));
    assert_int_equal(file_load(path, 1 << 20, &text, NULL), 0);
    const char *queued = strstr(text, "error: locked\n");
    assert_non_null(queued);
    assert_non_null(strstr(queued, "error: last: Input/output error\n"));
}

static void log_once(void)
{
    log_error("from the child");
}

static void a_child_writes_its_own_lines(void **state)
{
    auto_free char *path = new_file();

    log_start_queue();
    assert_int_equal(in_child(path, log_once), 0);
    assert_int_equal(count(path, "from the child\n"), 1);
}

static void each_line_is_written_in_order_or_counted(void **state)
{
    long next = 0, dropped = 0;
    char line[2000];
    int ends[2];

    assert_int_equal(pipe(ends), 0);
    auto_free char *path = text_format("/proc/self/fd/%d", ends[1]);
    assert_int_equal(log_set_sink(path, NULL), 0);
    log_start_queue();
    for (int i = 0; i < FLOOD; i++)
        log_error("%1000d", i);

    FILE *reader = fdopen(ends[0], "r");
    while (next < FLOOD) {
        assert_non_null(fgets(line, sizeof line, reader));
        long number = strtol(strrchr(line, ' '), NULL, 10);
        if (strstr(line, "lines dropped here")) {
            dropped += number;
            next += number;
        } else {
            assert_int_equal(number, next++);
        }
    }
    assert_int_equal(next, FLOOD);
    assert_in_range(dropped, FLOOD / 2, FLOOD - 1000);
    fclose(reader);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_level_decides),
        cmocka_unit_test(a_name_cannot_begin_a_line),
        cmocka_unit_test(a_bad_sink_leaves_the_old_one),
        cmocka_unit_test(no_line_is_lost_while_the_sink_changes),
        cmocka_unit_test(a_why_can_wrap_itself),
        cmocka_unit_test(only_a_fatal_line_is_written_under_a_lock),
        cmocka_unit_test(a_fatal_line_follows_the_queued_ones),
        /* These leave the queue on. */
        cmocka_unit_test(a_child_writes_its_own_lines),
        cmocka_unit_test(each_line_is_written_in_order_or_counted),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
