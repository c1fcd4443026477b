/* Waits alone: which news lets an entry leave which wait, and what its owner is told. */
#include "stage/flush/internal.h"
#include "tests/unit/unit.h"

struct watcher {
    struct wait wait;
    int ends, failures, conflicts;
    struct dirty_entry *heir;
};

static struct watcher *watcher_of(struct wait *wait)
{
    return CONTAINER(wait, struct watcher, wait);
}

static void on_ended(struct wait *wait)
{
    watcher_of(wait)->ends++;
}

static void on_failed(struct wait *wait, struct dirty_entry *dirty, const struct failure *failure)
{
    watcher_of(wait)->failures++;
    wait_remove(wait, dirty);
}

static void on_conflict(struct wait *wait, uint64_t ino, const char *path, const char *text)
{
    watcher_of(wait)->conflicts++;
}

static void on_inherit(struct wait *wait, struct dirty_entry *heir)
{
    watcher_of(wait)->heir = heir;
}

static struct watcher watcher(enum wait_until until, enum urgency urgency, uint64_t seq)
{
    static const struct wait_owner owner = {on_ended, on_failed, on_conflict, on_inherit};

    return (struct watcher){{&owner, until, urgency, seq}};
}

static void it_ends_once_with_its_last_entry(void **state)
{
    struct watcher w = watcher(UNTIL_FLUSHED, NOT_URGENT, 5);
    struct dirty_entry a = {0}, b = {0};

    wait_add(&w.wait, &a, 10);
    wait_add(&w.wait, &b, 20);
    assert_int_equal(wait_remove(&w.wait, &a), 10);
    assert_true(!w.ends && w.wait.left.entries == 1 && w.wait.left.bytes == 20);
    assert_false(wait_has(&w.wait, &a));
    assert_ptr_equal(wait_first(&w.wait), &b);
    waits_flushed(&b, true);
    waits_flushed(&b, true);
    assert_int_equal(w.ends, 1);
    assert_null(wait_first(&w.wait));
}

static void a_flush_passes_only_the_waits_from_before_what_is_left(void **state)
{
    struct watcher early = watcher(UNTIL_FLUSHED, NOT_URGENT, 5),
                   late = watcher(UNTIL_FLUSHED, NOT_URGENT, 6),
                   step = watcher(UNTIL_MOVED, NOT_URGENT, 0);
    struct dirty_entry dirty = {.seq = 6};

    wait_add(&early.wait, &dirty, 0);
    wait_add(&late.wait, &dirty, 0);
    wait_add(&step.wait, &dirty, 0);
    waits_flushed(&dirty, false);
    assert_true(early.ends && !late.ends && !step.ends);
    waits_moved(&dirty);
    assert_true(!late.ends && step.ends);
    waits_flushed(&dirty, true);
    assert_true(late.ends);
}

static void an_entry_is_urgent_until_the_last_urgent_wait_is_cancelled(void **state)
{
    struct watcher task = watcher(UNTIL_FLUSHED, URGENT_TASK, 1),
                   sync = watcher(UNTIL_FLUSHED, URGENT_SYNC, 2);
    struct dirty_entry dirty = {0};

    wait_add(&task.wait, &dirty, 1);
    wait_add(&sync.wait, &dirty, 1);
    wait_cancel(&task.wait);
    assert_true(dirty_urgent(&dirty));
    wait_cancel(&sync.wait);
    assert_false(dirty_urgent(&dirty));
    assert_true(!task.ends && !sync.ends && !sync.wait.left.entries && !sync.wait.left.bytes);
}

static void news_reaches_every_owner_that_wants_it(void **state)
{
    static const struct wait_owner deaf = {on_ended};
    struct watcher all[] = {watcher(UNTIL_FLUSHED, NOT_URGENT, 1),
                            watcher(UNTIL_FLUSHED, NOT_URGENT, 2),
                            {{&deaf, UNTIL_FLUSHED}}};
    struct dirty_entry dirty = {0}, heir = {0};

    for (size_t i = 0; i < COUNT(all); i++)
        wait_add(&all[i].wait, &dirty, 0);
    waits_conflict(&dirty, dirty.ino, "path", "text");
    waits_bequeath(&dirty, &heir);
    waits_failed(&dirty, &(struct failure){-EIO});
    for (size_t i = 0; i < 2; i++)
        assert_true(all[i].conflicts == 1 && all[i].heir == &heir && all[i].failures == 1 &&
                    all[i].ends == 1);
    assert_true(wait_has(&all[2].wait, &dirty));
    wait_cancel(&all[2].wait);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_ends_once_with_its_last_entry),
        cmocka_unit_test(a_flush_passes_only_the_waits_from_before_what_is_left),
        cmocka_unit_test(an_entry_is_urgent_until_the_last_urgent_wait_is_cancelled),
        cmocka_unit_test(news_reaches_every_owner_that_wants_it),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
