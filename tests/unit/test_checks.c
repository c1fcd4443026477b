/* The checks of test builds: each can fail, and a failure aborts. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "stage/core/core.h"
#include "tests/unit/scratch_cache.h"
#include "util/check.h"

static void assert_fault(struct cache *cache, struct entry entry, const char *part)
{
    const char *fault = entry_fault(cache, &entry);

    if (part ? !fault || !strstr(fault, part) : !!fault)
        fail_msg("flags %#x give '%s', not '%s'", entry.flags, fault ? fault : "",
                 part ? part : "");
}

static void flags_must_agree_with_each_other_and_the_type(void **state)
{
    static const struct {
        uint32_t mode, bad, good;
        const char *fault;
    } cases[] = {
        {S_IFREG, ENTRY_REWRITTEN, ENTRY_REWRITTEN | ENTRY_DIRTY, "not dirty"},
        {S_IFREG, ENTRY_PASSED | ENTRY_BODY, ENTRY_PASSED | ENTRY_BODY | ENTRY_WRITING, "not open"},
        {S_IFREG, ENTRY_PASSED | ENTRY_WRITING, ENTRY_WRITING, "not open"},
        {S_IFREG, ENTRY_MAPPED, ENTRY_MAPPED | ENTRY_PASSED | ENTRY_BODY | ENTRY_WRITING, "mapped"},
        {S_IFREG, ENTRY_PINNED, ENTRY_PINNED | ENTRY_BODY, "pinned"},
        {S_IFREG, ENTRY_PACKED | ENTRY_NEW_MODE, ENTRY_PACKED, "changed since"},
        {S_IFREG, ENTRY_UNSTATED | ENTRY_BODY, ENTRY_UNSTATED, "never examined"},
        {S_IFREG, ENTRY_UNSTATED | ENTRY_DIRTY, ENTRY_DIRTY, "never examined"},
        {S_IFLNK, ENTRY_BODY, ENTRY_DIRTY, "no file"},
        {S_IFREG, ENTRY_LISTED, 0, "directory"},
        {S_IFDIR, ENTRY_DIRTY, ENTRY_LISTED, "directory"},
    };
    struct cache *cache = ((struct scratch *)*state)->cache;

    blob_put(cache, BLOB_PACK, 2, "x", 1);
    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_fault(cache, (struct entry){2, cases[i].bad, cases[i].mode}, cases[i].fault);
        assert_fault(cache, (struct entry){2, cases[i].good, cases[i].mode}, NULL);
    }
}

static void an_entry_must_agree_with_its_names(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;
    struct place place = place_of(ROOT, "f");

    slot_set(cache, &place, THERE, 2);
    assert_fault(cache, (struct entry){2, .names = 1}, "number of its names");
    slot_set(cache, &place, HERE, 2);
    assert_fault(cache, (struct entry){2}, "number of its names");
    assert_fault(cache, (struct entry){2, .names = 1}, NULL);
    assert_fault(cache, (struct entry){2, ENTRY_DETACHED, .names = 1}, "detached");
    assert_fault(cache, (struct entry){ROOT, .names = 1}, NULL);
}

static void an_entry_must_agree_with_its_blobs_and_gaps(void **state)
{
    struct cache *cache = ((struct scratch *)*state)->cache;

    blob_put(cache, BLOB_INTENT, 3, "x", 1);
    blob_put(cache, BLOB_WITHHELD, 4, "x", 1);
    gap_add(cache, 5, (struct range){0, 1});
    assert_fault(cache, (struct entry){2, ENTRY_INTENT}, "intent");
    assert_fault(cache, (struct entry){3}, "intent");
    assert_fault(cache, (struct entry){3, ENTRY_INTENT}, NULL);
    assert_fault(cache, (struct entry){2, ENTRY_WITHHELD}, "withhold");
    assert_fault(cache, (struct entry){4}, "withhold");
    assert_fault(cache, (struct entry){4, ENTRY_WITHHELD}, NULL);
    assert_fault(cache, (struct entry){2, ENTRY_PACKED, S_IFREG}, "no archive");
    assert_fault(cache, (struct entry){2, ENTRY_FROM_PACK, S_IFREG}, "no archive");
    assert_fault(cache, (struct entry){2, .stored = 1}, "no body");
    assert_fault(cache, (struct entry){5}, "no body");
    assert_fault(cache, (struct entry){5, ENTRY_BODY, S_IFREG, .stored = 1}, NULL);
}

/* Runs `work` in a child. A build without checks must let it pass. */
static void assert_aborts(void (*work)(struct cache *), struct scratch *scratch, const char *part)
{
    auto_free char *path = path_join(scratch->path, "stderr");
    auto_free char *said = NULL;
    int status;

    cache_close(TAKE(scratch->cache));
    pid_t child = fork();
    if (!child) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        if (!freopen(path, "w", stderr) || setvbuf(stderr, NULL, _IONBF, 0) ||
            cache_open(scratch->path, scratch->path, false, &scratch->cache, NULL))
            _exit(1);
        work(scratch->cache);
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(file_load(path, 65536, &said, NULL), 0);
    if (STAGEFS_CHECKS)
        assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT && strstr(said, part));
    else
        assert_int_equal(status, 0);
}

static void commit_faulty_entry(struct cache *cache)
{
    cache_check_commits(cache);
    entry_put(cache, &(struct entry){2, ENTRY_PINNED, S_IFREG});
    cache_commit(cache);
}

static void work_under_the_lock(struct cache *cache)
{
    struct core *core = core_new(&(struct stage_config){0}, cache);

    core_unlock(core_lock(core));
    CHECK_UNLOCKED("harmless work");
    core_lock(core);
    CHECK_UNLOCKED("slow work");
}

static void the_commit_of_a_faulty_entry_aborts(void **state)
{
    assert_aborts(commit_faulty_entry, *state, "is committed, and it is pinned");
}

static void slow_work_under_the_lock_aborts(void **state)
{
    assert_aborts(work_under_the_lock, *state, "slow work runs under the stage's lock");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(flags_must_agree_with_each_other_and_the_type),
        SCRATCH_TEST(an_entry_must_agree_with_its_names),
        SCRATCH_TEST(an_entry_must_agree_with_its_blobs_and_gaps),
        SCRATCH_TEST(the_commit_of_a_faulty_entry_aborts),
        SCRATCH_TEST(slow_work_under_the_lock_aborts),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
