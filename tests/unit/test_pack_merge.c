/* Merges change nothing that a view shows, whatever happens beside them. */
#include "tests/unit/packs_rig.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

#define A (&nodes[0])
#define B (&nodes[1])
#define MERGER (&nodes[2])

static void merge(void)
{
    auto_free char *before = must(strdup(shown()));

    assert_int_equal(pack_merge(MERGER->view), 0);
    assert_string_equal(shown(), before);
}

static uint64_t pack_count(void)
{
    assert_int_equal(pack_view_refresh(MERGER->view, NULL, NULL), 0);
    return pack_view_counts(MERGER->view).packs;
}

/* The permissions that the packs with that text in them have between them; -1 if none has it. */
static int exposure(const char *text)
{
    auto_free char *pattern = path_join(rig_top, "*.tar");
    glob_t found = {0};
    int mode = -1;

    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        auto_free char *bytes = NULL;
        struct stat st;
        size_t size;

        assert_int_equal(file_load(found.gl_pathv[i], 1 << 20, &bytes, &size), 0);
        assert_int_equal(stat(found.gl_pathv[i], &st), 0);
        if (memmem(bytes, size, text, strlen(text)))
            mode = (mode < 0 ? 0 : mode) | (st.st_mode & ACCESSPERMS);
    }
    globfree(&found);
    return mode;
}

static void what_is_dead_is_dropped(void **state)
{
    node_commit(A, "mkdir d, put d/f first-bytes, put removed-name x, mkdir removed-directory, "
                   "put removed-directory/f x, put g kept-bytes");
    node_commit(B, "put d/f second-bytes, rm removed-name, mv g d/g, ln d/g h, mv d e, "
                   "rm removed-directory/f, rm removed-directory");
    merge();
    assert_int_equal(pack_count(), 1);
    assert_int_equal(exposure("kept-bytes"), 0644);
    assert_int_equal(exposure("first-bytes"), -1);
    assert_int_equal(exposure("removed-"), -1);

    uint64_t generation = pack_view_counts(MERGER->view).generation;
    merge();
    assert_int_equal(pack_view_counts(MERGER->view).generation, generation);
}

static void private_files_get_packs_of_their_own(void **state)
{
    node_commit(A, "mkdir d, put d/hidden-name x, put f secret, put g shared, put h public");
    node_commit(A, "chmod d 700, chmod f 600, chmod g 640");
    merge();
    assert_int_equal(pack_count(), 3);
    assert_int_equal(exposure("secret"), 0600);
    assert_int_equal(exposure("hidden-name"), 0600);
    assert_int_equal(exposure("shared"), 0640);
    assert_int_equal(exposure("public"), 0644);

    node_commit(B, "chmod f 644");
    assert_int_equal(exposure("secret"), 0644);
}

static void a_reader_finds_its_version_again(void **state)
{
    struct pack_entry before, after, dropped;

    node_commit(A, "put f kept, put g dropped");
    /* So many that the first is no longer held open. */
    for (int i = 0; i < 20; i++)
        node_commit(A, "put other x");
    assert_int_equal(pack_view_refresh(B->view, NULL, NULL), 0);
    assert_int_equal(pack_lookup(B->view, "f", &before) ?: pack_lookup(B->view, "g", &dropped), 0);
    assert_int_equal(pack_lookup(B->view, "other", &after), 0);
    node_commit(A, "mv f moved, rm g");
    merge();

    auto_free char *text = node_read(B, &before);
    assert_string_equal(text, "kept");
    assert_int_equal(pack_lookup(B->view, "moved", &after), 0);
    assert_memory_equal(&before.st.version, &after.st.version, sizeof after.st.version);
    assert_null(node_read(B, &dropped));
}

static void a_pack_that_is_put_again_brings_nothing_back(void **state)
{
    auto_free char *first = must(strdup(node_commit(A, "put f x, put g y")));
    auto_free char *copy = path_join(rig_top, "copy");

    assert_int_equal(link(first, copy), 0);
    node_commit(A, "rm f");
    merge();
    node_commit(A, "put h z");
    merge();
    assert_int_equal(rename(copy, first), 0);
    assert_string_equal(shown(), "g=y h=z");
    merge();
    assert_int_equal(pack_count(), 1);
}

/* Moves the packs that match out of sight, or back. */
static void move_packs(const char *pattern, const char *from, const char *to)
{
    auto_free char *whole = text_format("%s/%s%s", rig_top, from, pattern);
    glob_t found = {0};

    assert_int_equal(glob(whole, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        auto_free char *moved =
            text_format("%s/%s%s", rig_top, to, path_name(found.gl_pathv[i]) + strlen(from));
        assert_int_equal(*to ? link(found.gl_pathv[i], moved) : rename(found.gl_pathv[i], moved),
                         0);
    }
    globfree(&found);
}

static void merges_that_overlap_agree(void **state)
{
    auto_free char *first = must(strdup(node_commit(A, "put f one, put g one")));
    auto_free char *copy = path_join(rig_top, "copy");

    node_begin(B);
    assert_int_equal(link(first, copy), 0);
    node_commit(A, "put f two");
    node_commit(A, "rm f, put g two");
    merge();
    move_packs("*.tar", "", "away-");
    auto_free char *pattern = path_join(rig_top, "stagefs-*");
    glob_t merged = {0};
    glob(pattern, 0, NULL, &merged);
    assert_int_equal(unlink(merged.gl_pathv[0]) || rename(copy, first), 0);
    globfree(&merged);

    node_change(B, "put h one");
    node_publish(B);
    merge();
    assert_string_equal(shown(), "f=one g=one h=one");
    move_packs("*.tar", "away-", "");
    assert_string_equal(shown(), "g=two h=one");
    merge();
}

static void a_late_merge_does_not_undo_a_withdrawal(void **state)
{
    node_commit(A, "put f secret");
    node_commit(A, "put g public");
    merge();
    auto_free char *pattern = path_join(rig_top, "stagefs-*");
    glob_t first = {0};
    node_commit(A, "put h x");
    move_packs("*.tar", "", "before-");
    merge();
    glob(pattern, 0, NULL, &first);
    move_packs("stagefs-*.tar", "", "late-");
    assert_int_equal(unlink(first.gl_pathv[0]), 0);
    globfree(&first);
    move_packs("*.tar", "before-", "");

    node_begin(A);
    node_change(A, "chmod f 600");
    pack_batch_withdraws(A->batch);
    node_publish(A);
    assert_int_equal(pack_settle(A->view, true), 1);
    move_packs("*.tar", "late-", "");
    assert_int_equal(exposure("secret"), 0644);
    assert_int_equal(pack_view_refresh(A->view, NULL, NULL) ?: pack_settle(A->view, true), 1);
    assert_int_equal(exposure("secret"), 0600);
}

static void late_packs_lose_nothing(void **state)
{
    static const char *const races[][4] = {
        {"put f 0", "put f a", "put f b", "f!=b f=a"},
        {"put f 0", "rm f", "put f b", "f=b"},
        {"put f 0", "put x a", "mv f g", "g=0 x=a"},
        {"put f 0", "mv f g", "chmod f 444", "f=0 g=0"},
        {"put f 0, put x a", "rm f", "mv f g", "x=a"},
        {"put f 0", "put f a", "ln f g", "f=a"},
        {"put f 0", "put f a", "chmod f 444", "f=a"},
        {"mkdir d", "rm d", "put d/f b", "d/ d/f=b"},
        {"mkdir d", "put d/f a", "rm d", "d/ d/f=a"},
        {"mkdir d, put d/f 0", "put x a", "rm d/f, rm d", "x=a"},
        {"mkdir d", "mv d e", "put d/f b", "e/ e/f=b"},
        {"mkdir a, mkdir b, put a/f 0", "mv a b/a", "mv b a/b", "a/ a/b/ a/f=0"},
    };

    for (size_t i = 0; i < COUNT(races); i++) {
        node_commit(A, races[i][0]);
        node_begin(B);
        node_commit(A, races[i][1]);
        node_change(B, races[i][2]);
        merge();
        node_publish(B);
        assert_string_equal(shown(), races[i][3]);
        merge();
        packs_teardown(state);
        packs_setup(state);
    }
}

static unsigned seed;

static unsigned below(unsigned count)
{
    return rand_r(&seed) % count;
}

static char *random_path(void)
{
    char *path = text_format("%c/%c/%c", 'a' + below(3), 'a' + below(3), 'a' + below(2));

    path[1 + 2 * (below(5) / 2)] = 0;
    return path;
}

/* Makes one change to the packs and to the plain directory `model`. */
static void change_both(struct node *node, const char *model)
{
    auto_free char *path = random_path(), *other = random_path();
    auto_free char *plain = path_join(model, path), *plain_other = path_join(model, other);
    auto_free char *change = NULL;
    struct stat st, there = {0};
    bool exists = lstat(plain, &st) == 0, works;

    lstat(plain_other, &there);
    switch (below(5)) {
    case 0:
        change = text_format("mkdir %s", path);
        works = mkdir(plain, 0755) == 0;
        break;
    case 1:
        change = text_format("rm %s", path);
        works = remove(plain) == 0;
        break;
    case 2:
        if (!exists || !strcmp(path, other) || (S_ISDIR(st.st_mode) && there.st_mode))
            return;
        change = text_format("mv %s %s", path, other);
        works = rename(plain, plain_other) == 0;
        break;
    default:
        change = text_format("put %s %u", path, seed);
        FILE *file = fopen(plain, "w");
        works = file && fprintf(file, "%u", seed) > 0 && fclose(file) == 0;
    }
    if (works != !node_try(node, change))
        fail_msg("%s", change);
}

static void describe(FILE *out, const char *top)
{
    auto_free char *pattern = path_join(top, "{?,?/?,?/?/?,?/?/?/?,?/?/?/?/?,?/?/?/?/?/?}");
    glob_t found = {0};

    glob(pattern, GLOB_BRACE | GLOB_MARK, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        auto_free char *text = NULL;

        file_load(found.gl_pathv[i], 100, &text, NULL);
        fprintf(out, " %s%s%s", found.gl_pathv[i] + strlen(top) + 1, text ? "=" : "", text ?: "");
    }
    globfree(&found);
}

static void assert_shows(const char *top)
{
    auto_free char *text = NULL;
    size_t size;
    FILE *out = must(open_memstream(&text, &size));

    describe(out, top);
    fclose(out);
    sort_words(text);
    assert_string_equal(text + !!size, shown());
}

static void random_histories_match_a_plain_directory(void **state)
{
    for (unsigned history = 1; history <= 12; history++) {
        auto_free char *model = path_join(rig_top, "model"), *into = path_join(rig_top, "into");

        seed = history;
        mkdir(model, 0755);
        for (int round = 0; round < 20; round++) {
            struct node *node = &nodes[below(2)];

            node_begin(node);
            for (unsigned i = below(12); i--;)
                change_both(node, model);
            if (!below(5))
                merge();
            node_publish(node);
            assert_shows(model);
        }
        assert_int_equal(unpack((char *[]){rig_top, NULL}, &(struct unpack_options){into}).failed,
                         0);
        assert_shows(into);
        packs_teardown(state);
        packs_setup(state);
    }
}

static bool try_random_change(struct node *node, char *text, size_t size)
{
    auto_free char *path = random_path(), *other = random_path(), *file = path_join(path, "f");
    const unsigned kind = below(7);
    struct pack_entry entry;

    snprintf(text, size, "=%u.", seed);
    auto_free char *change = kind < 1   ? text_format("put %s %s", file, text + 1)
                             : kind < 3 ? text_format("mv %s %s", path, other)
                             : kind < 5 ? text_format("rm %s", path)
                             : kind < 6 ? text_format("chmod %s 755", path)
                                        : text_format("mkdir %s", path);
    if (kind < 1 && pack_batch_lookup(node->batch, file, &entry) == 0)
        return false;
    return node_try(node, change) == 0 && kind < 1;
}

/* Nodes that are behind each other make new files, and move and remove directories. */
static void random_races_keep_every_new_file(void **state)
{
    const unsigned histories = strtoul(getenv("HISTORIES") ?: "20", NULL, 10);

    for (unsigned history = 1; history <= histories; history++) {
        char made[NODES][200][16];
        size_t count[NODES] = {0}, published[NODES] = {0};

        seed = history;
        node_commit(A, "mkdir a, mkdir b, mkdir c, mkdir a/a, mkdir b/b");
        for (int round = 0; round < 20; round++) {
            const unsigned who = below(NODES);

            if (nodes[who].batch)
                node_publish(&nodes[who]);
            published[who] = count[who];
            node_begin(&nodes[who]);
            for (int i = 0; i < 8; i++)
                count[who] += try_random_change(&nodes[who], made[who][count[who]], sizeof **made);
            if (!below(4))
                merge();
            const char *all = shown();
            for (size_t node = 0; node < NODES; node++)
                for (size_t i = 0; i < published[node]; i++) {
                    const char *text = made[node][i], *first = strstr(all, text);

                    if (!first || strstr(first + 1, text))
                        fail_msg("history %u, round %d: not one %s in %s", history, round, text,
                                 all);
                }
        }
        packs_teardown(state);
        packs_setup(state);
    }
}

static void unpack_restores_both_rivals(void **state)
{
    auto_free char *pattern = path_join(rig_top, "*");
    glob_t found = {0};

    node_begin(B);
    node_commit(A, "put f a");
    node_change(B, "put f b");
    node_publish(B);
    struct unpack_counts counts =
        unpack((char *[]){rig_top, NULL}, &(struct unpack_options){.remove = true});
    assert_int_equal(counts.restored, 2);
    glob(pattern, 0, NULL, &found);
    assert_int_equal(found.gl_pathc, 2);
    for (size_t i = 0; i < 2; i++) {
        auto_free char *text = NULL;

        assert_int_equal(file_load(found.gl_pathv[i], 10, &text, NULL), 0);
        assert_string_equal(text, i ? "b" : "a");
    }
    globfree(&found);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, packs_setup, packs_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(what_is_dead_is_dropped),          TEST(private_files_get_packs_of_their_own),
        TEST(a_reader_finds_its_version_again), TEST(a_pack_that_is_put_again_brings_nothing_back),
        TEST(merges_that_overlap_agree),        TEST(a_late_merge_does_not_undo_a_withdrawal),
        TEST(late_packs_lose_nothing),          TEST(random_histories_match_a_plain_directory),
        TEST(random_races_keep_every_new_file), TEST(unpack_restores_both_rivals),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
