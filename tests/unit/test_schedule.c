/* The scheduler: when each op starts, and how many at once. */
#include "tests/unit/rig.h"

#define BACKGROUND_OPS 32

static void write_many(int count)
{
    for (int i = 0; i < count; i++)
        here_write(numbered(i), "x");
}

static void a_file_waits_for_its_delay(void **state)
{
    start("");
    here_write("f", "one");
    pass_time(DELAY - 1);
    assert_int_equal(started(""), 0);
    pass_time(PAST_DELAY - DELAY);
    finish("write f");
    assert_there("f", "one");
    assert_unflushed(0);
}

static void a_change_restarts_the_delay(void **state)
{
    start("");
    here_write("f", "one");
    run_for(DELAY - SECOND);
    here_write("f", "two");
    run_for(DELAY - 1);
    assert_not_there("f");
    run_for(PAST_DELAY - DELAY);
    assert_there("f", "two");
    assert_int_equal(there_count("put"), 1);
}

static void the_delay_begins_at_the_close(void **state)
{
    start("");
    struct handle *handle = here_open("f", O_WRONLY | O_CREAT);
    here_pwrite(handle, "one", 0);
    run_for(2 * DELAY);
    here_close(handle);
    run_for(DELAY - 1);
    assert_not_there("f");
    run_for(PAST_DELAY - DELAY);
    assert_there("f", "one");
}

static void a_file_that_is_removed_in_time_costs_nothing(void **state)
{
    start("");
    here_write("f", "one");
    here_remove("f");
    unsigned requests = there_count("");
    run_for(PAST_DELAY);
    assert_int_equal(there_count(""), requests);
    assert_unflushed(0);
}

static void held_files_wait_for_a_barrier_and_local_ones_stay(void **state)
{
    start("h hold\nl local");
    here_write("h", "held");
    here_write("l", "local");
    run_for(10 * DELAY);
    assert_not_there("h");
    assert_true(sync_all().ok);
    assert_there("h", "held");
    assert_not_there("l");
}

static void tasks_come_before_syncs_and_those_before_the_rest(void **state)
{
    start("");
    write_many(BACKGROUND_OPS + 1);
    for (int i = 0; i < 2 * PAST_DELAY / SECOND && !started(""); i++)
        pass_time(SECOND / 2);
    assert_int_equal(started(""), BACKGROUND_OPS);
    here_write("sync", "x");
    here_write("task", "x");
    struct barrier *sync = sync_of("sync"), *task = task_end_of("task");
    assert_int_equal(started("write task"), 1);
    finish("write task");
    assert_int_equal(started("write sync"), 0);
    finish("write n000");
    assert_int_equal(started("write sync"), 1);
    assert_int_equal(started("write n032"), 0);
    finish("write sync");
    assert_int_equal(started("write n032"), 1);
    assert_true(verdict_of(sync).ok);
    assert_true(verdict_of(task).ok);
}

static void background_ops_are_limited(void **state)
{
    start("");
    write_many(100);
    struct barrier *barrier = sync_of("");
    assert_int_equal(started(""), BACKGROUND_OPS);
    assert_int_equal(started("write n031"), 1);
    finish("");
    assert_int_equal(started(""), BACKGROUND_OPS);
    assert_int_equal(started("write n032"), 1);
    /* Ops that take long let a few more start, but leave room for tasks. */
    pass_time(DELAY);
    assert_int_equal(started(""), 48);
    finish_all();
    assert_true(verdict_of(barrier).ok);
}

static void tasks_get_all_the_threads_and_no_more(void **state)
{
    struct barrier *barriers[MOST_FLUSH_THREADS + 5];

    start("");
    write_many(COUNT(barriers));
    for (size_t i = 0; i < COUNT(barriers); i++)
        barriers[i] = task_end_of(numbered((int)i));
    assert_int_equal(started(""), MOST_FLUSH_THREADS);
    finish_all();
    for (size_t i = 0; i < COUNT(barriers); i++)
        assert_true(verdict_of(barriers[i]).ok);
}

/* Each pause lies between half of its back-off and all of it. */
static void assert_backs_off(int error, int64_t first)
{
    start("");
    here_write("f", "one");
    there_refuse("put f", error, ALWAYS);
    pass_time(PAST_DELAY);
    for (int attempt = 0; attempt < 14; attempt++) {
        int64_t backoff = first << attempt < 60 * SECOND ? first << attempt : 60 * SECOND;
        finish("write f");
        pass_time(backoff / 2 - 1);
        assert_int_equal(started(""), 0);
        pass_time(backoff / 2 + 1);
    }
    there_mend();
    finish("write f");
    assert_there("f", "one");
}

static void a_passing_error_backs_off_from_a_tenth_of_a_second(void **state)
{
    assert_backs_off(-EIO, SECOND / 10);
}

static void a_lasting_error_backs_off_from_a_second(void **state)
{
    assert_backs_off(-EDQUOT, SECOND);
}

static void pressure_waives_the_delay_while_it_lasts(void **state)
{
    start("");
    here_write("small", "one");
    struct handle *handle = here_open("large", O_WRONLY | O_CREAT);
    here_append_many(handle, 'x', CACHE_SIZE / 2);
    assert_int_equal(started(""), 0);
    here_append_many(handle, 'x', CACHE_SIZE / 8 * 3);
    assert_int_equal(started("write small"), 1);
    here_close(handle);
    finish_all();
    assert_unflushed(0);
    here_write("later", "two");
    assert_int_equal(started(""), 0);
}

static void a_file_waits_for_its_parents(void **state)
{
    start("");
    here_mkdir("d");
    here_mkdir("d/e");
    here_write("d/e/f", "one");
    struct barrier *barrier = task_end_of("d/e/f");
    assert_int_equal(started(""), 1);
    finish("mkdir d");
    assert_int_equal(started("write"), 0);
    finish("mkdir d/e");
    finish("write d/e/f");
    finish_all();
    assert_true(verdict_of(barrier).ok);
    assert_there("d/e/f", "one");
}

static void a_file_inherits_the_failure_of_its_parent(void **state)
{
    start("");
    here_mkdir("d");
    here_write("d/f", "one");
    there_refuse("mkdir d", -EACCES, ALWAYS);
    struct barrier *barrier = task_end_of("d/f");
    finish_all();
    assert_true(ended(barrier));
    struct verdict verdict = verdict_of(barrier);
    assert_string_equal(verdict.path, "d/f");
    assert_string_equal(verdict.error, "waits for d: Permission denied");
    assert_int_equal(there_count("put"), 0);
    there_mend();
    run_for(DELAY);
    assert_there("d/f", "one");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_file_waits_for_its_delay),
        RIG_TEST(a_change_restarts_the_delay),
        RIG_TEST(the_delay_begins_at_the_close),
        RIG_TEST(a_file_that_is_removed_in_time_costs_nothing),
        RIG_TEST(held_files_wait_for_a_barrier_and_local_ones_stay),
        RIG_TEST(tasks_come_before_syncs_and_those_before_the_rest),
        RIG_TEST(background_ops_are_limited),
        RIG_TEST(tasks_get_all_the_threads_and_no_more),
        RIG_TEST(a_passing_error_backs_off_from_a_tenth_of_a_second),
        RIG_TEST(a_lasting_error_backs_off_from_a_second),
        RIG_TEST(pressure_waives_the_delay_while_it_lasts),
        RIG_TEST(a_file_waits_for_its_parents),
        RIG_TEST(a_file_inherits_the_failure_of_its_parent),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
