/* The end of an op: each outcome, and changes that come while it runs. */
#include <string.h>

#include "tests/unit/rig.h"

static const struct change private = {CHANGE_MODE, S_IFREG | 0600};

static void assert_conflict(const char *path, const char *error)
{
    struct verdict verdict = sync_all();

    assert_true(verdict.failed == 1 && verdict.conflict);
    assert_string_equal(verdict.path, path);
    assert_non_null(strstr(verdict.error, error));
    assert_unflushed(0);
}

static void done_leaves_a_clean_copy(void **state)
{
    start("");
    here_write("f", "one");
    assert_true(sync_all().ok);
    assert_string_equal(here_text("f"), "one");
    assert_int_equal(there_count("read"), 0);
    here_write("f", "two");
    assert_true(sync_all().ok);
    assert_there("f", "two");
}

static void a_directory_merges_with_another_nodes(void **state)
{
    start("");
    here_mkdir("d");
    here_write("d/ours", "one");
    there_mkdir("d");
    there_write("d/theirs", "two");
    assert_true(sync_all().ok);
    assert_there("d/ours", "one");
    assert_string_equal(here_text("d/theirs"), "two");
}

static void an_overwrite_undoes_a_background_flush(void **state)
{
    start("");
    here_write("f", "one");
    pass_time(PAST_DELAY);
    here_write("f", "two");
    finish("write f");
    assert_not_there("f");
    json_auto_t *status = stage_status(stage);
    assert_int_equal(json_array_size(json_object_get(status, "failed")), 0);
    run_for(PAST_DELAY);
    assert_there("f", "two");
}

static void steps_that_are_always_undone_become_a_failure(void **state)
{
    there_write("f", "one");
    start("");
    here_rename("f", "g");
    there_refuse("rename f", -ESTALE, ALWAYS);
    struct verdict verdict = sync_all();
    assert_true(!verdict.ok && verdict.kept == 1);
    there_mend();
    assert_true(sync_all().ok);
    assert_there("g", "one");
}

static void a_conflict_keeps_both_versions(void **state)
{
    there_write("f", "old");
    start("");
    here_write("f", "ours");
    there_write("f", "theirs");
    assert_conflict("f", "ours is beside it");
    assert_there("f", "theirs");
    assert_non_null(there_find("conflict"));
    assert_there(there_find("conflict"), "ours");
    assert_string_equal(here_text("f"), "theirs");
}

static void a_changed_file_is_not_removed(void **state)
{
    there_write("f", "old");
    start("");
    here_remove("f");
    there_write("f", "theirs");
    assert_conflict("f", "not removed");
    assert_string_equal(here_text("f"), "theirs");
}

static void a_changed_file_keeps_its_attributes(void **state)
{
    there_write("f", "old");
    start("");
    here_change("f", private);
    there_write("f", "theirs");
    assert_conflict("f", "attributes were not set");
    assert_int_equal(there_version("f")->mode, S_IFREG | 0644);
}

static void a_vanished_file_needs_no_removal(void **state)
{
    there_write("f", "old");
    start("");
    here_remove("f");
    there_remove("f");
    assert_true(sync_all().ok);
    assert_int_equal(there_count("remove"), 1); /* which is also the look */
    assert_unflushed(0);
}

static void a_missing_parent_is_made_again(void **state)
{
    there_mkdir("d");
    start("");
    here_write("d/f", "one");
    there_remove("d");
    assert_true(sync_all().ok);
    assert_there("d/f", "one");
}

static void a_directory_with_others_files_is_spared(void **state)
{
    there_mkdir("d");
    start("");
    here_remove("d");
    there_write("d/theirs", "one");
    sync_all();
    assert_unflushed(0);
    assert_string_equal(here_text("d/theirs"), "one");
}

static void a_failed_step_hands_its_changes_back(void **state)
{
    there_write("f", "one");
    start("");
    here_change("f", private);
    there_refuse("setattr f", -EPERM, 1);
    assert_false(sync_all().ok);
    assert_unflushed(1);
    assert_true(sync_all().ok);
    assert_int_equal(there_version("f")->mode, private.mode);
}

static void an_uncertain_put_is_no_conflict_with_itself(void **state)
{
    start("");
    here_write("f", "one");
    there_lose_reply("put f");
    assert_true(sync_all().ok);
    assert_there("f", "one");
    assert_null(there_find("conflict"));
}

static void an_uncertain_rename_is_repeated_only_if_it_did_not_happen(void **state)
{
    there_write("a", "one");
    there_write("b", "two");
    start("");
    here_rename("a", "c");
    here_rename("b", "d");
    there_lose_reply("rename a");
    there_refuse("rename b", -EIO, 1);
    assert_true(sync_all().ok);
    assert_int_equal(there_count("rename a"), 1);
    assert_int_equal(there_count("rename b"), 2);
    assert_there("c", "one");
    assert_there("d", "two");
}

static void changes_during_an_op_follow_it(void **state)
{
    start("");
    here_write("f", "one");
    pass_time(PAST_DELAY);
    here_rename("f", "g");
    here_change("g", private);
    finish("write f");
    assert_unflushed(1);
    run_for(PAST_DELAY);
    assert_not_there("f");
    assert_there("g", "one");
    assert_int_equal(there_version("g")->mode, private.mode);
    assert_int_equal(there_count("put"), 1);
}

static void a_firm_snapshot_parks_an_overwrite_until_the_old_bytes_are_saved(void **state)
{
    start("");
    struct handle *handle = here_open("f", O_WRONLY | O_CREAT);
    here_pwrite(handle, "one", 0);
    struct barrier *barrier = sync_of("");
    struct test_call call = call_new();
    assert_int_equal(op_write(stage, &call.call, handle, "two", 3, 0), PARKED);
    assert_true(resumed(&call));
    assert_int_equal(op_write(stage, &call.call, handle, "two", 3, 0), 3);
    finish("write f");
    assert_true(verdict_of(barrier).ok);
    assert_there("f", "one");
    assert_true(sync_all().ok);
    assert_there("f", "two");
}

/* Packs */

static int take_text(void *text, const void *bytes, size_t size, uint64_t offset)
{
    memcpy((char *)text + offset, bytes, size);
    return 0;
}

/* NULL stands for no such member. */
static void assert_packed(const char *path, const char *text)
{
    struct origin *origin = stage->core->config.origin;
    struct origin_stat st;
    char found[64] = "";

    assert_null(there_find(path));
    assert_int_equal(origin->ops->stat(origin, path, &st), text ? 0 : -ENOENT);
    if (!text)
        return;
    assert_int_equal(
        origin->ops->read(origin, path, &st.version, 0, st.version.size, take_text, found), 0);
    assert_string_equal(found, text);
}

/* Leaves one batch started that has both members. */
static void begin_pack(void)
{
    there_mkdir("p");
    start("p/** pack");
    here_write("p/a", "first member");
    here_write("p/b", "second member");
    pass_time(PAST_DELAY);
    assert_int_equal(started(""), 1);
    assert_int_equal(started("pack"), 1);
}

static void end_pack(void)
{
    finish("pack");
    assert_true(sync_all().ok);
    assert_unflushed(0);
}

static void a_barrier_over_a_member_waits_for_the_archive(void **state)
{
    begin_pack();
    struct barrier *barrier = task_end_of("p/b");
    assert_false(ended(barrier));
    finish("pack");
    assert_true(verdict_of(barrier).ok);
    assert_packed("p/a", "first member");
    assert_packed("p/b", "second member");
    assert_int_equal(there_count("put"), 1);
}

static void change_member(void)
{
    here_write("p/b", "changed member");
}

static void move_member(void)
{
    here_rename("p/b", "p/renamed");
}

static void remove_member(void)
{
    here_remove("p/b");
}

static void a_member_that_changes_goes_into_a_later_archive(void **state)
{
    begin_pack();
    change_member();
    finish("pack");
    assert_packed("p/a", "first member");
    assert_packed("p/b", NULL);
    assert_true(sync_all().ok);
    assert_packed("p/b", "changed member");
}

static void a_member_that_changes_once_it_is_written_goes_again(void **state)
{
    begin_pack();
    at_end_of_archive(change_member);
    finish("pack");
    assert_packed("p/b", "second member");
    assert_true(sync_all().ok);
    assert_packed("p/b", "changed member");
}

static void a_member_that_moves_once_it_is_written_is_renamed(void **state)
{
    begin_pack();
    at_end_of_archive(move_member);
    end_pack();
    assert_packed("p/b", NULL);
    assert_packed("p/renamed", "second member");
}

static void a_member_that_is_removed_once_it_is_written_goes(void **state)
{
    begin_pack();
    at_end_of_archive(remove_member);
    end_pack();
    assert_packed("p/a", "first member");
    assert_packed("p/b", NULL);
}

static void a_member_that_is_moved_out_goes_as_a_file(void **state)
{
    begin_pack();
    here_rename("p/a", "a");
    end_pack();
    assert_there("a", "first member");
    assert_packed("p/a", NULL);
    assert_packed("p/b", "second member");
}

static void steps_that_come_during_a_batch_share_the_next(void **state)
{
    begin_pack();
    here_write("p/c", "third member");
    struct barrier *one = task_end_of("p/c");
    here_write("p/d", "fourth member");
    struct barrier *other = task_end_of("p/d");
    assert_int_equal(started(""), 1);
    finish("pack");
    finish("pack");
    assert_int_equal(started(""), 0);
    assert_true(verdict_of(one).ok);
    assert_true(verdict_of(other).ok);
    assert_packed("p/d", "fourth member");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(done_leaves_a_clean_copy),
        RIG_TEST(a_directory_merges_with_another_nodes),
        RIG_TEST(an_overwrite_undoes_a_background_flush),
        RIG_TEST(steps_that_are_always_undone_become_a_failure),
        RIG_TEST(a_conflict_keeps_both_versions),
        RIG_TEST(a_changed_file_is_not_removed),
        RIG_TEST(a_changed_file_keeps_its_attributes),
        RIG_TEST(a_vanished_file_needs_no_removal),
        RIG_TEST(a_missing_parent_is_made_again),
        RIG_TEST(a_directory_with_others_files_is_spared),
        RIG_TEST(a_failed_step_hands_its_changes_back),
        RIG_TEST(an_uncertain_put_is_no_conflict_with_itself),
        RIG_TEST(an_uncertain_rename_is_repeated_only_if_it_did_not_happen),
        RIG_TEST(changes_during_an_op_follow_it),
        RIG_TEST(a_firm_snapshot_parks_an_overwrite_until_the_old_bytes_are_saved),
        RIG_TEST(a_barrier_over_a_member_waits_for_the_archive),
        RIG_TEST(a_member_that_changes_goes_into_a_later_archive),
        RIG_TEST(a_member_that_changes_once_it_is_written_goes_again),
        RIG_TEST(a_member_that_moves_once_it_is_written_is_renamed),
        RIG_TEST(a_member_that_is_removed_once_it_is_written_goes),
        RIG_TEST(a_member_that_is_moved_out_goes_as_a_file),
        RIG_TEST(steps_that_come_during_a_batch_share_the_next),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
