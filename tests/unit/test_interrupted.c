/* Steps that meet another step, another node, a lost reply or a crash. */
#include "tests/unit/rig.h"

#define LARGE (3 * MIB) /* too large to fetch whole */
#define HIDDEN ".stagefs"

static const struct change old_mtime = {CHANGE_MTIME, .mtime = 12345 * SECOND};

static void two_steps_do_not_take_both_links_of_a_file(void **state)
{
    there_write("a", "only copy");
    there_link("a", "b");
    start("");
    here_stat("b");
    here_write("new", "one");
    here_rename("new", "a");
    pass_time(PAST_DELAY);
    assert_int_equal(started("write a"), 1);
    here_rename("b", "a");
    assert_true(sync_all().ok);
    assert_there("a", "only copy");
    assert_not_there("b");
}

static void a_removed_open_file_is_not_moved_aside_once_another_node_has_changed_it(void **state)
{
    there_fill("f", 'x', LARGE);
    start("");
    struct handle *handle = here_open("f", O_RDONLY);
    here_remove("f");
    there_write("f", "theirs");
    run_for(PAST_DELAY);
    here_close(handle);
    run_for(PAST_DELAY);
    assert_there("f", "theirs");
}

static void after_a_crash_a_marker_does_not_wait_for_a_local_link(void **state)
{
    start("*.tmp local\ndone marker");
    here_write("f", "one");
    assert_true(sync_all().ok);
    here_link("f", "f.tmp");
    here_write("done", "ok");
    crash();
    run_for(PAST_DELAY);
    assert_there("done", "ok");
}

static void after_a_crash_a_marker_does_not_wait_for_a_file_moved_under_hold(void **state)
{
    start("*.held hold\ndone marker");
    here_write("f", "one");
    here_write("done", "ok");
    there_refuse("put f", -EACCES, ALWAYS);
    crash();
    finish_all();
    assert_not_there("done");
    here_rename("f", "f.held");
    run_for(PAST_DELAY);
    assert_there("done", "ok");
    assert_not_there("f.held");
}

static void a_set_mtime_outlasts_a_fetch_and_a_crash_during_its_flush(void **state)
{
    char byte;

    there_fill("f", 'x', LARGE);
    start("");
    struct handle *handle = here_open("f", O_RDWR);
    here_change("f", old_mtime);
    assert_int_equal(CALL(op_read, handle, &byte, 1, LARGE - 1), 1);
    verdict_of(sync_of(""));
    assert_int_equal(started("setattr f"), 1);
    crash();
    assert_true(sync_all().ok);
    assert_int_equal(there_version("f")->mtime, old_mtime.mtime);
}

static void a_fetch_waits_for_a_step_on_another_link(void **state)
{
    char byte = 0;

    there_fill("a", 'x', LARGE);
    there_link("a", "b");
    start("");
    struct handle *handle = here_open("a", O_RDONLY);
    here_rename("b", "c");
    there_lose_reply("rename b");
    pass_time(PAST_DELAY);
    finish("rename c");
    assert_int_equal(CALL(op_read, handle, &byte, 1, LARGE - 1), 1);
    assert_int_equal(byte, 'x');
}

static void a_setattr_that_has_happened_and_is_then_refused_is_no_conflict(void **state)
{
    there_write("f", "one");
    start("");
    here_change("f", old_mtime);
    there_lose_reply("setattr f");
    pass_time(PAST_DELAY);
    finish("setattr f");
    there_refuse("setattr f", -EACCES, 1);
    run_for(DELAY);
    assert_true(sync_all().ok);
    assert_int_equal(there_count("setattr f"), 3);
}

static void a_half_done_rename_that_is_then_refused_is_no_conflict(void **state)
{
    there_reset(false);
    there_write("f", "one");
    start("");
    here_rename("f", "g");
    there_refuse("rename f", -EIO, 1);
    there_refuse("rename f", -EACCES, 1);
    pass_time(PAST_DELAY);
    finish("rename g");
    there_write("g", "one"); /* the copy, without the removal */
    run_for(DELAY);
    assert_true(sync_all().ok);
    assert_there("g", "one");
    assert_not_there("f");
}

static void a_hidden_copy_is_claimed_though_its_old_name_is_in_use_again(void **state)
{
    there_reset(false);
    there_fill("f", 'x', LARGE);
    start("");
    here_open("f", O_RDONLY);
    here_remove("f");
    there_lose_reply("rename f");
    pass_time(PAST_DELAY);
    finish("rename");
    assert_non_null(there_find(HIDDEN));
    there_write("f", "theirs");
    crash();
    run_for(PAST_DELAY);
    assert_null(there_find(HIDDEN));
    assert_there("f", "theirs");
}

static void a_repeated_removal_that_finds_nothing_lowers_the_link_count(void **state)
{
    there_write("a", "one");
    there_link("a", "b");
    start("");
    assert_int_equal(here_stat("a").st_nlink, 2);
    here_remove("b");
    there_lose_reply("remove b");
    assert_true(sync_all().ok);
    assert_int_equal(here_stat("a").st_nlink, 1);
}

static void an_open_file_that_a_rename_has_replaced_can_spill(void **state)
{
    char byte = 0;

    start("");
    struct handle *handle = here_open("f", O_RDWR | O_CREAT);
    here_write("g", "one");
    here_rename("g", "f");
    here_append_many(handle, 'x', 2 * CACHE_SIZE);
    assert_int_equal(CALL(op_read, handle, &byte, 1, 0), 1);
    assert_int_equal(byte, 'x');
    here_close(handle);
    assert_true(sync_all().ok);
    assert_there("f", "one");
    assert_null(there_find(HIDDEN));
}

static void a_file_does_not_inherit_its_own_failure_from_a_removal(void **state)
{
    there_write("a", "old");
    start("");
    here_write("f", "new");
    here_remove("a");
    here_mkdir("a");
    here_rename("f", "a/f");
    there_refuse("put", -EDQUOT, ALWAYS);
    assert_false(sync_all().ok);
    assert_there("a", "old");
    there_mend();
    run_for(2 * PAST_DELAY);
    assert_there("a/f", "new");
}

static void an_interrupted_put_does_not_take_anothers_file_of_its_size(void **state)
{
    there_reset(false);
    start("");
    here_write("f", "ours");
    there_lose_reply("put f");
    pass_time(PAST_DELAY);
    finish("write f");
    struct version put = *there_version("f");
    there_write("f", "them");
    there_set_mtime("f", put.mtime);
    assert_true(sync_all().conflict);
    assert_there("f", "them");
    assert_there(there_find("f.conflict-"), "ours");
}

static void an_interrupted_rename_does_not_take_anothers_file_of_its_size(void **state)
{
    there_reset(false);
    there_write("f", "ours");
    start("");
    here_rename("f", "g");
    there_refuse("rename f", -EIO, 1);
    pass_time(PAST_DELAY);
    finish("rename g");
    there_write("g", "them");
    assert_true(sync_all().conflict);
    assert_there("g", "them");
    assert_there(there_find("g.conflict-"), "ours");
}

static void a_rename_onto_equal_bytes_is_no_conflict(void **state)
{
    there_write("f", "same");
    start("");
    here_rename("f", "g");
    there_write("g", "same");
    assert_true(sync_all().ok);
    assert_there("g", "same");
    assert_not_there("f");
}

static void a_fetch_does_not_move_the_mtime_that_a_crash_leaves(void **state)
{
    char byte;

    there_fill("f", 'x', LARGE);
    start("");
    struct handle *handle = here_open("f", O_RDWR);
    here_pwrite(handle, "one", 0);
    here_change("f", old_mtime);
    assert_int_equal(CALL(op_read, handle, &byte, 1, LARGE - 1), 1);
    crash();
    assert_int_equal(clock_from_timespec(here_stat("f").st_mtim), old_mtime.mtime);
}

static void a_removal_waits_for_the_checkpoint_of_a_later_task(void **state)
{
    there_write("c1", "one");
    start("");
    there_refuse("put", -EDQUOT, ALWAYS);
    task_begin();
    here_write("c2", "two");
    here_remove("c1");
    struct barrier *barrier = task_end();
    run_for(SECOND);
    assert_false(verdict_of(barrier).ok);
    here_write("c3", "three");
    here_remove("c2");
    run_for(2 * PAST_DELAY);
    assert_there("c1", "one");
    there_mend();
    run_for(2 * PAST_DELAY);
    assert_there("c3", "three");
    assert_not_there("c1");
}

static void the_removal_of_a_spilled_file_waits_for_earlier_files(void **state)
{
    there_write("a", "old");
    start("");
    struct handle *handle = here_open("a", O_WRONLY | O_TRUNC);
    here_append_many(handle, 'x', LARGE);
    finish_all();
    assert_non_null(there_find(HIDDEN));
    there_refuse("put b", -EDQUOT, ALWAYS);
    here_write("b", "new");
    here_remove("a");
    here_close(handle);
    run_for(2 * PAST_DELAY);
    assert_there("a", "old");
    there_mend();
    run_for(2 * PAST_DELAY);
    assert_not_there("a");
}

static void after_a_crash_a_removal_waits_for_a_file_that_is_opened_again(void **state)
{
    there_write("a", "old");
    start("");
    there_refuse("put b", -EDQUOT, ALWAYS);
    here_write("b", "new");
    here_remove("a");
    crash();
    here_open("b", O_WRONLY);
    run_for(PAST_DELAY);
    assert_there("a", "old");
}

static void a_read_only_file_that_has_spilled_moves_to_another_directory(void **state)
{
    there_mkdir("d");
    start("");
    struct handle *handle = here_open("f", O_WRONLY | O_CREAT);
    here_append_many(handle, 'x', LARGE);
    finish_all();
    assert_non_null(there_find(HIDDEN));
    here_change("f", (struct change){CHANGE_MODE, 0444});
    here_rename("f", "d/f");
    here_close(handle);
    struct barrier *barrier = sync_of("");
    run_for(SECOND);
    assert_true(verdict_of(barrier).ok);
    assert_int_equal(there_version("d/f")->mode, S_IFREG | 0444);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(two_steps_do_not_take_both_links_of_a_file),
        RIG_TEST(a_removed_open_file_is_not_moved_aside_once_another_node_has_changed_it),
        RIG_TEST(after_a_crash_a_marker_does_not_wait_for_a_local_link),
        RIG_TEST(after_a_crash_a_marker_does_not_wait_for_a_file_moved_under_hold),
        RIG_TEST(a_set_mtime_outlasts_a_fetch_and_a_crash_during_its_flush),
        RIG_TEST(a_fetch_waits_for_a_step_on_another_link),
        RIG_TEST(a_setattr_that_has_happened_and_is_then_refused_is_no_conflict),
        RIG_TEST(a_half_done_rename_that_is_then_refused_is_no_conflict),
        RIG_TEST(a_hidden_copy_is_claimed_though_its_old_name_is_in_use_again),
        RIG_TEST(a_repeated_removal_that_finds_nothing_lowers_the_link_count),
        RIG_TEST(an_open_file_that_a_rename_has_replaced_can_spill),
        RIG_TEST(a_file_does_not_inherit_its_own_failure_from_a_removal),
        RIG_TEST(an_interrupted_put_does_not_take_anothers_file_of_its_size),
        RIG_TEST(an_interrupted_rename_does_not_take_anothers_file_of_its_size),
        RIG_TEST(a_rename_onto_equal_bytes_is_no_conflict),
        RIG_TEST(a_fetch_does_not_move_the_mtime_that_a_crash_leaves),
        RIG_TEST(a_removal_waits_for_the_checkpoint_of_a_later_task),
        RIG_TEST(the_removal_of_a_spilled_file_waits_for_earlier_files),
        RIG_TEST(after_a_crash_a_removal_waits_for_a_file_that_is_opened_again),
        RIG_TEST(a_read_only_file_that_has_spilled_moves_to_another_directory),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
