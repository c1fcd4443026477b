/* Steps that the origin refuses alike back off as one. */
#include "tests/unit/rig.h"
#include "util/text.h"

#define FILES 100
#define MINUTE (60 * SECOND)
#define PROBES 25 /* in ten minutes, at most */

static void write_files(const char *dir, int count, const char *text)
{
    for (int i = 0; i < count; i++) {
        auto_free char *path = path_join(dir, numbered(i));
        here_write(path, text);
    }
}

static unsigned puts_during(int64_t span)
{
    unsigned before = there_count("put");

    run_for(span);
    return there_count("put") - before;
}

/* The files in "d" have been refused for a while. */
static void start_refused(int error)
{
    there_mkdir("d");
    there_mkdir("other");
    there_write("d/old", "old");
    start("");
    write_files("d", FILES, "large");
    there_refuse("put d/n", error, ALWAYS);
    assert_in_range(puts_during(PAST_DELAY + 5 * MINUTE), 8, 32 + PROBES);
}

static void assert_probes(int error)
{
    start_refused(error);
    assert_in_range(puts_during(10 * MINUTE), 5, PROBES);
    there_mend();
    run_for(2 * MINUTE);
    assert_unflushed(0);
}

static void a_full_quota_is_probed(void **state)
{
    assert_probes(-EDQUOT);
}

static void a_denial_is_probed(void **state)
{
    assert_probes(-EACCES);
}

static void an_outage_is_probed(void **state)
{
    assert_probes(-EIO);
}

static void many_directories_are_probed_as_one(void **state)
{
    for (int i = 0; i < FILES; i++)
        there_mkdir(numbered(i));
    there_mkdir("other");
    start("");
    for (int i = 0; i < FILES; i++) {
        auto_free char *path = path_join(numbered(i), "f");
        here_write(path, "x");
    }
    there_refuse("put n", -EDQUOT, ALWAYS);
    assert_in_range(puts_during(PAST_DELAY + 5 * MINUTE), FILES, FILES + PROBES);
    assert_in_range(puts_during(10 * MINUTE), 5, PROBES);
    write_files("other", 20, "x");
    run_for(PAST_DELAY);
    assert_unflushed(FILES);
    there_mend();
    run_for(2 * MINUTE);
    assert_unflushed(0);
}

static void a_barrier_tries_each_file_at_once(void **state)
{
    start_refused(-EDQUOT);
    unsigned before = there_count("put");
    struct barrier *barrier = sync_of("");
    finish_all();
    assert_true(ended(barrier));
    assert_int_equal(verdict_of(barrier).failed, FILES);
    assert_int_equal(there_count("put") - before, FILES);
    assert_in_range(puts_during(10 * MINUTE), 5, PROBES);
    there_mend();
    barrier = task_end_of("d/n050");
    finish_all();
    assert_true(verdict_of(barrier).ok);
}

static void a_barrier_tries_what_it_waits_for(void **state)
{
    start("");
    for (int i = 0; i < FILES; i++)
        here_mkdir(numbered(i));
    here_write("n099/f", "x");
    there_refuse("mkdir", -EDQUOT, ALWAYS);
    run_for(PAST_DELAY + 5 * MINUTE);
    assert_in_range(there_count("mkdir"), 8, 32 + PROBES);
    there_mend();
    struct barrier *barrier = task_end_of("n099/f");
    finish_all();
    assert_true(verdict_of(barrier).ok);
}

static void a_barrier_probes_an_outage_and_ends_with_an_attempt_for_each_file(void **state)
{
    start_refused(-EIO);
    unsigned before = there_count("put");
    assert_int_equal(sync_all().failed, FILES);
    assert_in_range(there_count("put") - before, 2 * FILES - 15, 2 * FILES + 15);
}

static void a_barrier_outlasts_a_short_outage(void **state)
{
    start_refused(-EIO);
    struct barrier *barrier = sync_of("");
    run_for(3 * SECOND);
    there_mend();
    run_for(3 * SECOND);
    assert_true(verdict_of(barrier).ok);
}

static void other_directories_and_smaller_files_keep_their_time(void **state)
{
    start_refused(-EDQUOT);
    write_files("other", 20, "larger still");
    here_write("d/small1", "x");
    here_write("d/small2", "x");
    assert_in_range(puts_during(PAST_DELAY), 22, 22 + 5);
    assert_unflushed(FILES);
}

static void a_smaller_file_is_found_once_it_fits(void **state)
{
    start_refused(-EDQUOT);
    there_refuse("put d/small", -EDQUOT, 3);
    here_write("d/small", "x");
    run_for(PAST_DELAY + 10 * MINUTE);
    assert_there("d/small", "x");
}

static void a_removal_still_frees_quota(void **state)
{
    start_refused(-EDQUOT);
    assert_int_equal(sync_all().failed, FILES);
    here_remove("d/old");
    run_for(PAST_DELAY);
    assert_not_there("d/old");
}

static void bad_names_hold_up_no_other_file(void **state)
{
    start("");
    write_files("", FILES, "x");
    here_write("good", "x");
    there_refuse("put n", -EINVAL, ALWAYS);
    run_for(PAST_DELAY);
    assert_there("good", "x");
    run_for(5 * MINUTE);
    assert_in_range(puts_during(10 * MINUTE), 5, PROBES);
}

static void no_file_is_passed_over_for_ever(void **state)
{
    start("");
    write_files("", 3 * FILES, "x");
    here_write("good", "x");
    there_refuse("put n", -EACCES, ALWAYS);
    run_for(PAST_DELAY + 70 * MINUTE);
    assert_there("good", "x");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_full_quota_is_probed),
        RIG_TEST(a_denial_is_probed),
        RIG_TEST(an_outage_is_probed),
        RIG_TEST(many_directories_are_probed_as_one),
        RIG_TEST(a_barrier_tries_each_file_at_once),
        RIG_TEST(a_barrier_tries_what_it_waits_for),
        RIG_TEST(a_barrier_probes_an_outage_and_ends_with_an_attempt_for_each_file),
        RIG_TEST(a_barrier_outlasts_a_short_outage),
        RIG_TEST(other_directories_and_smaller_files_keep_their_time),
        RIG_TEST(a_smaller_file_is_found_once_it_fits),
        RIG_TEST(a_removal_still_frees_quota),
        RIG_TEST(bad_names_hold_up_no_other_file),
        RIG_TEST(no_file_is_passed_over_for_ever),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
