/* Barriers: what each covers, when it ends, and what it says. */
#include "tests/unit/rig.h"

static void with_nothing_pending_it_has_ended(void **state)
{
    start("");
    struct barrier *barrier = sync_of("");
    assert_true(ended(barrier));
    assert_true(verdict_of(barrier).ok);
}

static void it_ends_with_its_last_entry(void **state)
{
    struct stage_amount left, total;

    start("");
    here_write("a", "one");
    here_write("b", "three");
    struct barrier *barrier = sync_of("");
    here_write("later", "x");
    finish("write a");
    assert_false(barrier_wait(barrier, 0, &left, &total));
    assert_true(left.entries == 1 && left.bytes == 5 && total.entries == 2 && total.bytes == 8);
    finish("write b");
    assert_true(verdict_of(barrier).ok);
    assert_int_equal(started(""), 0);
    assert_unflushed(1);
}

static void a_sync_covers_only_its_path(void **state)
{
    there_mkdir("d");
    start("");
    here_write("d/f", "in");
    here_write("dd", "out");
    struct barrier *barrier = sync_of("d");
    finish_all();
    assert_true(verdict_of(barrier).ok);
    assert_there("d/f", "in");
    assert_not_there("dd");
}

static void a_sync_of_closed_files_has_open_ones_go_at_their_close(void **state)
{
    start("");
    struct handle *handle = here_open("f", O_WRONLY | O_CREAT);
    here_pwrite(handle, "one", 0);
    assert_true(verdict_of(stage_sync(stage, "", BARRIER_CLOSED)).ok);
    assert_int_equal(started(""), 0);
    here_close(handle);
    finish("write f");
    assert_there("f", "one");
}

static void a_busy_writer_cannot_hold_it_up(void **state)
{
    start("");
    struct handle *handle = here_open("f", O_WRONLY | O_CREAT);
    here_pwrite(handle, "one", 0);
    struct barrier *barrier = sync_of("");
    here_pwrite(handle, " two", AT_END);
    finish("write f");
    assert_true(verdict_of(barrier).ok);
    assert_there("f", "one");
    assert_unflushed(1);
}

static void barriers_share_an_op(void **state)
{
    start("");
    here_write("f", "one");
    struct barrier *first = sync_of(""), *second = task_end_of("f");
    assert_false(ended(first) || ended(second));
    finish("write f");
    assert_true(verdict_of(first).ok);
    assert_true(verdict_of(second).ok);
    assert_int_equal(started(""), 0);
}

static void an_op_from_before_a_change_serves_only_earlier_barriers(void **state)
{
    start("");
    struct handle *handle = here_open("f", O_WRONLY | O_CREAT);
    here_pwrite(handle, "one", 0);
    struct barrier *first = sync_of("");
    here_pwrite(handle, " two", AT_END);
    struct barrier *second = sync_of("");
    finish("write f");
    assert_true(verdict_of(first).ok);
    assert_false(ended(second));
    finish("write f");
    assert_true(verdict_of(second).ok);
    assert_there("f", "one two");
}

static void a_lasting_error_fails_it_at_once_and_loses_nothing(void **state)
{
    start("");
    here_write("bad", "one");
    here_write("good", "two");
    there_refuse("put bad", -EDQUOT, 1);
    struct barrier *barrier = sync_of("");
    finish("write bad");
    assert_false(ended(barrier));
    finish("write good");
    assert_true(ended(barrier));
    struct verdict verdict = verdict_of(barrier);
    assert_true(!verdict.ok && !verdict.passing && verdict.failed == 1 && verdict.kept == 1);
    assert_string_equal(verdict.path, "bad");
    assert_string_equal(verdict.error, "Disk quota exceeded");
    run_for(SECOND);
    assert_there("bad", "one");
}

static void an_attempt_from_before_it_does_not_count(void **state)
{
    start("");
    here_write("f", "one");
    there_refuse("put f", -EDQUOT, 1);
    pass_time(PAST_DELAY);
    struct barrier *barrier = sync_of("");
    finish("write f");
    assert_false(ended(barrier));
    finish("write f");
    assert_true(verdict_of(barrier).ok);
}

static void it_cuts_a_back_off_short(void **state)
{
    start("");
    here_write("f", "one");
    there_refuse("put f", -EDQUOT, ALWAYS);
    run_for(5 * DELAY);
    there_mend();
    struct barrier *barrier = sync_of("");
    finish("write f");
    assert_true(verdict_of(barrier).ok);
}

/* The file has been failing for long, and the barrier's patience starts with the barrier. */
static void it_bears_passing_errors_for_ten_seconds(void **state)
{
    start("");
    here_write("f", "one");
    there_refuse("put f", -EIO, ALWAYS);
    run_for(2 * DELAY);
    struct barrier *barrier = sync_of("");
    run_for(10 * SECOND);
    assert_false(ended(barrier));
    run_for(SECOND);
    assert_true(ended(barrier));
    struct verdict verdict = verdict_of(barrier);
    assert_true(!verdict.ok && verdict.passing && verdict.kept == 1);
}

static void a_conflict_is_kept_until_one_has_named_it(void **state)
{
    start("");
    here_write("f", "ours");
    uint64_t ino = here_stat("f").st_ino;
    there_write("f", "theirs");
    run_for(PAST_DELAY);
    assert_int_equal(CALL(op_fsync, ino), -EIO);
    struct verdict verdict = sync_all();
    assert_true(!verdict.ok && verdict.conflict && verdict.failed == 1 && !verdict.kept);
    assert_string_equal(verdict.path, "f");
    assert_true(sync_all().ok);
}

static void an_abandoned_one_fails_and_its_flushes_go_on(void **state)
{
    start("");
    here_mkdir("d");
    here_write("d/f", "one");
    struct verdict verdict = verdict_of(task_end_of("d/f"));
    assert_true(!verdict.ok && !verdict.passing && verdict.kept);
    assert_string_equal(verdict.error, "the origin has not taken it yet");
    finish_all();
    assert_there("d/f", "one");
}

static void an_fsync_parks_and_gives_the_error(void **state)
{
    start("");
    here_write("f", "one");
    uint64_t ino = here_stat("f").st_ino;
    struct test_call call = call_new();
    there_refuse("put f", -ENOSPC, 1);
    assert_int_equal(op_fsync(stage, &call.call, ino), PARKED);
    assert_false(resumed(&call));
    finish("write f");
    assert_true(resumed(&call));
    assert_int_equal(op_fsync(stage, &call.call, ino), -ENOSPC);
    assert_int_equal(CALL(op_fsync, ino), 0);
    assert_there("f", "one");
}

static void it_covers_the_directories_above_every_link(void **state)
{
    there_mkdir("a");
    there_mkdir("b");
    start("");
    here_write("a/f", "one");
    here_link("a/f", "b/f");
    assert_true(sync_all().ok);
    here_rename("a", "c");
    here_rename("b", "d");
    uint64_t ino = here_stat("c/f").st_ino;
    assert_int_equal(CALL(op_fsync, ino), 0);
    assert_there("c/f", "one");
    assert_there("d/f", "one");
}

static void a_sync_of_a_path_covers_a_file_removed_in_its_first_flush(void **state)
{
    there_mkdir("d");
    start("");
    here_write("d/f", "one");
    there_lose_reply("put d/f");
    pass_time(PAST_DELAY);
    finish("write d/f");
    here_remove("d/f");
    assert_there("d/f", "one");
    struct barrier *barrier = sync_of("d");
    assert_false(ended(barrier));
    finish_all();
    assert_true(verdict_of(barrier).ok);
    assert_not_there("d/f");
}

static void a_local_link_is_not_left_unflushed(void **state)
{
    start("*.tmp local");
    here_write("f", "one");
    here_link("f", "f.tmp");
    assert_true(sync_all().ok);
    assert_there("f", "one");
    assert_unflushed(0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(with_nothing_pending_it_has_ended),
        RIG_TEST(it_ends_with_its_last_entry),
        RIG_TEST(a_sync_covers_only_its_path),
        RIG_TEST(a_sync_of_closed_files_has_open_ones_go_at_their_close),
        RIG_TEST(a_busy_writer_cannot_hold_it_up),
        RIG_TEST(barriers_share_an_op),
        RIG_TEST(an_op_from_before_a_change_serves_only_earlier_barriers),
        RIG_TEST(a_lasting_error_fails_it_at_once_and_loses_nothing),
        RIG_TEST(an_attempt_from_before_it_does_not_count),
        RIG_TEST(it_cuts_a_back_off_short),
        RIG_TEST(it_bears_passing_errors_for_ten_seconds),
        RIG_TEST(a_conflict_is_kept_until_one_has_named_it),
        RIG_TEST(an_abandoned_one_fails_and_its_flushes_go_on),
        RIG_TEST(an_fsync_parks_and_gives_the_error),
        RIG_TEST(it_covers_the_directories_above_every_link),
        RIG_TEST(a_sync_of_a_path_covers_a_file_removed_in_its_first_flush),
        RIG_TEST(a_local_link_is_not_left_unflushed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
