/* What views make of the packs that batches write. */
#include "tests/unit/packs_rig.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/tar.h"
#include "util/text.h"

#define A (&nodes[0])
#define B (&nodes[1])

static struct version version_of(const char *path)
{
    struct pack_entry entry;

    assert_int_equal(pack_view_refresh(A->view, NULL, NULL), 0);
    assert_int_equal(pack_lookup(A->view, path, &entry), 0);
    return entry.st.version;
}

static void changes_last(void **state)
{
    node_commit(A, "mkdir d, put d/f one, put g two, symlink l d/f, put empty");
    assert_string_equal(shown(), "d/ d/f=one empty= g=two l->d/f");
    struct version before = version_of("d/f");
    node_commit(B, "mv d e, rm empty, put g three, mkdir d, put d/new x, chmod e/f 444");
    assert_string_equal(shown(), "d/ d/new=x e/ e/f=one g=three l->d/f");
    struct version after = version_of("e/f");
    assert_true(version_same(&before, &after));
    assert_int_equal(after.mode, S_IFREG | 0444);

    node_begin(A);
    assert_int_equal(node_try(A, "rm e"), -ENOTEMPTY);
    assert_int_equal(node_try(A, "mv e e/x"), -EINVAL);
    assert_int_equal(node_try(A, "mv g d"), -EEXIST);
    assert_int_equal(node_try(A, "put no/f x"), -ENOENT);
    assert_int_equal(node_try(A, "put ../f x"), -EINVAL);
    assert_int_equal(pack_batch_remove(A->batch, "g", &before), -ESTALE);
    assert_int_equal(pack_view_remove_empty(A->view), -ENOTEMPTY);
    node_change(A, "rm e/f, rm e, rm d/new, rm d, rm g, rm l");
    node_publish(A);
    assert_int_equal(pack_view_remove_empty(A->view), 0);
    assert_int_equal(pack_view_counts(A->view).packs, 0);
}

static void links_share_attributes(void **state)
{
    node_commit(A, "mkdir d, put f x");
    node_commit(A, "ln f d/g, ln f h");
    node_commit(B, "chmod h 400");
    assert_int_equal(version_of("f").nlink, 3);
    assert_int_equal(version_of("d/g").mode, S_IFREG | 0400);
    assert_int_equal(version_of("d/g").id, version_of("f").id);
    node_commit(B, "rm f");
    assert_int_equal(version_of("h").nlink, 2);
}

static void race(const char *start, const char *ours, const char *theirs, const char *outcome)
{
    node_commit(A, start);
    node_begin(A);
    node_begin(B);
    node_change(A, ours);
    node_change(B, theirs);
    node_publish(B);
    node_publish(A);
    assert_string_equal(shown(), outcome);
}

static void races_lose_nothing(void **state)
{
    static const char *const races[][4] = {
        {"put x 0", "put f a", "put f b", "f!=b f=a x=0"},
        {"put f 0", "put f a", "put f b", "f!=b f=a"},
        {"put f 0", "put f same", "put f same", "f=same"},
        {"put f 0", "rm f", "put f b", "f=b"},
        {"put f 0", "mv f g", "put f b", "f=b g=0"},
        {"put x 0", "mkdir d, put d/a a", "mkdir d, put d/b b", "d/ d/a=a d/b=b x=0"},
        {"put x 0", "put d a", "mkdir d, put d/b b", "d!=a d/ d/b=b x=0"},
        {"mkdir d, mkdir d/e", "rm d/e, rm d", "put d/e/f b", "d/ d/e/ d/e/f=b"},
        {"mkdir d", "mv d e", "put d/f b, chmod d 750", "e/ e/f=b"},
        {"mkdir a, mkdir b, put a/f 0", "mv a b/a", "mv b a/b", "a/ a/b/ a/f=0"},
        {"mkdir a, mkdir b, put a/f 0, put b/f 1", "mv a c", "mv b c", "c!/ c!/f=1 c/ c/f=0"},
    };

    for (size_t i = 0; i < COUNT(races); i++) {
        race(races[i][0], races[i][1], races[i][2], races[i][3]);
        packs_teardown(state);
        packs_setup(state);
    }
}

static int find_rival(void *context, const char *name, const struct pack_entry *entry)
{
    if (entry->conflict)
        *(char **)context = text_format("mv %s rival", name);
    return 0;
}

static void a_rival_never_takes_over(void **state)
{
    race("put f 0", "put f a", "put f b", "f!=b f=a");
    node_commit(A, "rm f");
    assert_string_equal(shown(), "f!=b");
}

static void a_rival_of_a_long_name_can_be_renamed(void **state)
{
    auto_free char *ours = text_format("put %0255d a", 1), *theirs = text_format("put %0255d b", 1);
    auto_free char *both = text_format("%0230d!=b %0255d=a", 0, 1), *move = NULL;
    auto_free char *after = text_format("%0255d=a rival=b", 1);

    node_begin(B);
    node_commit(A, ours);
    node_change(B, theirs);
    node_publish(B);
    assert_int_equal(pack_list(B->view, "", find_rival, &move), 0);
    assert_string_equal(shown(), both);
    node_commit(A, move);
    assert_string_equal(shown(), after);
}

static void private_files_make_a_private_pack(void **state)
{
    struct stat st;

    stat(node_commit(A, "mkdir d, put d/f x"), &st);
    assert_int_equal(st.st_mode, S_IFREG | 0644);
    stat(node_commit(A, "mkdir e, chmod e 750, put e/f x"), &st);
    assert_int_equal(st.st_mode, S_IFREG | 0640);
    auto_free char *private = strdup(node_commit(A, "chmod d 700, put d/g secret"));
    stat(private, &st);
    assert_int_equal(st.st_mode, S_IFREG | 0600);

    stat(node_commit(A, "mv d/g g"), &st);
    assert_int_equal(st.st_mode, S_IFREG | 0600);
}

static void users_cannot_forge(void **state)
{
    if (geteuid())
        skip();
    chmod(rig_top, 01777);
    A->uid = 1001;
    B->uid = 1002;
    node_commit(A, "mkdir d, put d/f mine, put g mine, mkdir open, chmod open 777");
    node_commit(A, "mkdir closed, chmod closed 700");
    node_begin(B);
    assert_int_equal(node_try(B, "put d/f theirs"), -EACCES);
    assert_int_equal(node_try(B, "rm g"), -EPERM);
    node_change(B, "put open/f guest");
    node_publish(B);

    B->uid = 0;
    assert_int_equal(chown(node_commit(B, "put d/f forged, put d/new forged, rm g, mv d loot, "
                                          "put h x, chmod h 4755"),
                           1002, -1),
                     0);
    assert_string_equal(shown(),
                        "closed/ d/ d/f=mine g=mine h=x loot/ loot/f=forged loot/new=forged open/ "
                        "open/f=guest");
    assert_int_equal(version_of("h").uid, 1002);
    assert_int_equal(version_of("h").mode, S_IFREG | 0755);
    node_begin(A);
    assert_int_equal(node_try(A, "chmod open 755"), -EPERM);
    assert_int_equal(node_try(A, "mv open closed/open"), -EPERM);
    node_change(A, "chmod open 1777, mv open d/open");
    node_publish(A);
    assert_int_equal(version_of("d/open/f").uid, 1002);

    node_commit(A, "mkdir brief, chmod brief 777, mkdir closed/inner, chmod closed/inner 777");
    node_commit(A, "chmod brief 755");
    B->uid = 1002;
    node_begin(B);
    assert_int_equal(node_try(B, "put brief/f x"), -EACCES);
    assert_int_equal(node_try(B, "put closed/inner/f x"), -EACCES);
}

static const struct origin_ops *sound_ops;

static int flaky_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    static unsigned calls;

    return calls++ % 4 < 2 ? -ETIMEDOUT : sound_ops->stat(origin, path, st);
}

static void a_failed_refresh_keeps_the_packs_that_it_has_read(void **state)
{
    struct origin_ops flaky = *(sound_ops = rig_origin->ops);
    unsigned tries = 0;

    for (int i = 0; i < 10; i++)
        node_commit(A, "put f x");
    flaky.stat = flaky_stat;
    rig_origin->ops = &flaky;
    while (pack_view_refresh(B->view, NULL, NULL) && tries < 20)
        tries++;
    rig_origin->ops = sound_ops;
    assert_int_equal(pack_view_counts(B->view).packs, 10);
}

static void assert_fault_names(const char *pack)
{
    assert_non_null(strstr(shown(), "error"));
    assert_non_null(strstr(origin_detail()->text, path_name(pack)));
}

static void no_damage_goes_unseen(void **state)
{
    node_commit(A, "put f old");
    const char *pack = node_commit(A, "mkdir d, put d/g more, put f new");
    auto_free char *whole = NULL;
    auto_close int fd = open(pack, O_RDWR);
    size_t size, noticed = 0;

    assert_int_equal(file_load(pack, 1 << 20, &whole, &size), 0);
    for (size_t at = 0; at < size; at++) {
        if (!whole[at] && at % 61)
            continue;
        file_write_at(fd, &(char){whole[at] ^ 0x10}, 1, at);
        if (strcmp(shown(), "d/ d/g=more f=new")) {
            assert_fault_names(pack);
            noticed++;
        }
        file_write_at(fd, &whole[at], 1, at);
    }
    assert_true(noticed > 100);
    while (size) {
        assert_int_equal(ftruncate(fd, size -= 256), 0);
        assert_fault_names(pack);
    }
}

static char *write_format_1(const char *stamp, const char *path, const char *text)
{
    char *pack = text_format("%s/stagefs-old-%s.tar", rig_top, stamp);
    auto_close int fd = open(pack, O_WRONLY | O_CREAT, 0644);
    struct tar *tar;

    assert_int_equal(tar_open(fd, &tar), 0);
    tar_add(tar, path, &(struct stat){.st_mode = S_IFREG | 0644, .st_size = strlen(text)}, NULL);
    tar_write(tar, text, strlen(text));
    assert_int_equal(tar_close(tar), 0);
    return pack;
}

static void format_1_keeps_its_order_by_clock(void **state)
{
    free(write_format_1("20250101T000001.000000000", "d/f", "second"));
    free(write_format_1("20250101T000000.999999999", "d/f", "first"));
    auto_free char *other = write_format_1("20240101T000000.000000000", "./d/g", "only");
    assert_string_equal(shown(), "d/ d/f=second d/g=only");
    /* Its budget has no room for their indexes. */
    node_commit(B, "rm d/f, mv d e");
    assert_string_equal(shown(), "e/ e/g=only");

    struct stat st;
    assert_int_equal(stat(other, &st) || truncate(other, st.st_size - 1024), 0);
    assert_fault_names(other);
    unlink(other);
    auto_free char *escaping = write_format_1("1", "../f", "x");
    assert_fault_names(escaping);
}

#define MANY 20000

static void *read_some(void *context)
{
    for (unsigned i = 0; i < MANY; i += 97) {
        auto_free char *path = text_format("%u/%u", i / 500, i);
        struct pack_entry entry;
        auto_free char *text = pack_lookup(A->view, path, &entry) ? NULL : node_read(A, &entry);

        if (!text || strcmp(text, path) || pack_view_refresh(A->view, NULL, NULL))
            return context;
    }
    return NULL;
}

static void a_large_index_is_searched(void **state)
{
    pthread_t threads[4];

    node_begin(B);
    for (unsigned i = 0; i < MANY; i++) {
        auto_free char *change = text_format("put %u/%u %u/%u", i / 500, i, i / 500, i);
        auto_free char *directory = text_format("mkdir %u", i / 500);

        if (i % 500 == 0)
            node_change(B, directory);
        node_change(B, change);
    }
    node_publish(B);
    uint64_t before = traffic_total(rig_origin->traffic);
    assert_int_equal(version_of("17/8765").size, 7);
    assert_in_range(traffic_total(rig_origin->traffic) - before, 1, 16);

    pack_store_limit(A->store, 300000);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_create(&threads[i], NULL, read_some, state);
    for (size_t i = 0; i < COUNT(threads); i++) {
        void *failed;
        pthread_join(threads[i], &failed);
        assert_null(failed);
    }
}

/* More records than a writer keeps in memory, in an order that is not the index's. */
static void a_large_merge_is_sorted_in_a_file(void **state)
{
    for (unsigned i = 0; i < 2 * MANY; i++) {
        auto_free char *change = text_format("put %u/%u %u/%u", i / 500, i, i / 500, i);
        auto_free char *directory = text_format("mkdir %u", i / 500);

        if (i % (MANY / 2) == 0)
            node_begin(A);
        if (i % 500 == 0)
            node_change(A, directory);
        node_change(A, change);
        if ((i + 1) % (MANY / 2) == 0)
            node_publish(A);
    }
    setenv("TMPDIR", "/nonexistent", 1);
    assert_int_equal(pack_merge(A->view), -ENOENT);
    assert_non_null(strstr(origin_detail()->text, "set TMPDIR"));
    setenv("TMPDIR", rig_top, 1);
    assert_int_equal(pack_merge(A->view), 0);
    unsetenv("TMPDIR");
    assert_int_equal(pack_view_counts(A->view).packs, 1);
    assert_null(read_some(state));
}

static int compare_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    assert_memory_equal((char *)context + offset, bytes, size);
    return 0;
}

static void parts_of_a_large_file_are_checked(void **state)
{
    const size_t size = (3 << 20) + 5;
    auto_free char *bytes = must(malloc(size));
    const struct origin_attrs attrs = {.mode = S_IFREG | 0644};
    struct pack_entry entry;

    for (size_t i = 0; i < size; i++)
        bytes[i] = i * i >> 7;
    node_begin(B);
    assert_int_equal(pack_batch_put(B->batch, "f", &attrs, bytes, size, NULL, &entry), 0);
    auto_close int fd = open(node_publish(B), O_WRONLY);
    assert_int_equal(pack_read(B->view, &entry, 70001, size - 70001, compare_bytes, bytes), 0);
    file_write_at(fd, "damage", 6, 2 << 20);
    assert_int_equal(pack_read(B->view, &entry, 5, 1 << 20, compare_bytes, bytes), 0);
    assert_int_equal(pack_read(B->view, &entry, 0, size, compare_bytes, bytes), -EIO);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, packs_setup, packs_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(changes_last),
        TEST(links_share_attributes),
        TEST(races_lose_nothing),
        TEST(a_rival_never_takes_over),
        TEST(a_rival_of_a_long_name_can_be_renamed),
        TEST(private_files_make_a_private_pack),
        TEST(users_cannot_forge),
        TEST(a_failed_refresh_keeps_the_packs_that_it_has_read),
        TEST(no_damage_goes_unseen),
        TEST(format_1_keeps_its_order_by_clock),
        TEST(a_large_index_is_searched),
        TEST(a_large_merge_is_sorted_in_a_file),
        TEST(parts_of_a_large_file_are_checked),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
