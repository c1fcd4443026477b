#include "tests/unit/dir_fixture.h"

static int note_version(void *noted, const struct version *version)
{
    *(struct version *)noted = *version;
    return 0;
}

static int count_name(void *count, const char *name, uint32_t type, const struct origin_stat *found)
{
    ((int *)count)[S_ISDIR(type)]++;
    return 0;
}

static json_int_t changes(void)
{
    json_t *json = traffic_json(origin->traffic);
    json_int_t count = json_integer_value(json_object_get(json, "changes"));

    json_decref(json);
    return count;
}

static void a_file_costs_three_changes_and_an_empty_one_one(void **state)
{
    struct origin_put put = put_of("f", "data"), marker = put_of("m", "");
    struct version announced;

    put.publishing = note_version;
    put.context = &announced;
    OK(CALL(put, &put, &st));
    assert_holds("f", "data");
    assert_reported("f");
    assert_int_equal(st.version.mtime, MTIME);
    assert_true(version_same_object(&announced, &st.version));
    assert_int_equal(changes(), 3);

    marker.attrs.set &= ~ORIGIN_SET_MTIME;
    OK(CALL(put, &marker, &st));
    assert_reported("m");
    assert_int_equal(changes(), 4);
    assert_int_equal(CALL(put, &marker, &st), -ESTALE);
}

static int read_and_meddle(void *text, void *buffer, size_t size, uint64_t offset)
{
    write_file("f", "theirs, later");
    return read_text(text, buffer, size, offset);
}

static void only_the_version_that_was_seen_is_replaced(void **state)
{
    struct origin_put put = put_of("f", "ours");

    write_file("f", "theirs");
    assert_int_equal(CALL(put, &put, &st), -ESTALE);

    struct version seen = version_of("f");
    put.replaces = &seen;
    put.source.read = read_and_meddle;
    assert_int_equal(CALL(put, &put, &st), -ESTALE);
    assert_holds("f", "theirs, later");
    assert_false(exists(".tmp") || put.litter);

    seen = version_of("f");
    put.source.read = read_text;
    write_file(".tmp", "left by an earlier try");
    OK(CALL(put, &put, &st));
    assert_holds("f", "ours");
    OK(unlink("f"));
    OK(CALL(put, &put, &st));
    assert_holds("f", "ours");
}

static int fail_to_read(void *text, void *buffer, size_t size, uint64_t offset)
{
    return -EBADMSG;
}

static int refuse_version(void *context, const struct version *version)
{
    return -ECANCELED;
}

static void a_failed_put_leaves_nothing(void **state)
{
    struct origin_put put = put_of("f", "data"), orphan = put_of("gone/f", "data");

    put.source.read = fail_to_read;
    assert_int_equal(CALL(put, &put, &st), -EBADMSG);
    put.source.read = read_text;
    put.publishing = refuse_version;
    assert_int_equal(CALL(put, &put, &st), -ECANCELED);
    assert_int_equal(CALL(put, &orphan, &st), -ENOENT);
    assert_false(exists("f") || exists(".tmp") || put.litter || orphan.litter);
}

static void no_call_follows_a_symlink(void **state)
{
    struct origin_put put = put_of("d/new", "data");
    struct origin_append append = {"l", attrs_of(S_IFREG | 0644), source_of("more")};
    struct origin_attrs file = attrs_of(S_IFREG | 0600), directory = attrs_of(S_IFDIR | 0700);
    char buffer[8];
    int names[2] = {0};
    struct stat outside;

    write_file("../outside/f", "private");
    OK(symlink("../outside", "d"));
    OK(symlink("../outside/f", "l"));
    assert_int_equal(CALL(stat, "d/f", &st), -ENOENT);
    assert_int_equal(CALL(list, "d", count_name, names), -ENOENT);
    assert_int_equal(CALL(put, &put, &st), -ENOENT);
    assert_int_equal(CALL(mkdir, "d/new", &directory, &st), -ENOENT);
    assert_int_equal(CALL(remove, "d/f", S_IFREG, NULL), -ENOENT);
    assert_int_equal(CALL(rename, "d/f", "f", S_IFREG, NULL, &st), -ENOENT);
    assert_int_equal(CALL(read, "l", NULL, 0, 7, collect, buffer), -ESTALE);
    assert_int_equal(CALL(append, &append, &st), -ESTALE);
    assert_int_equal(CALL(patch, "l", 0, &append.source, &file, &st), -ESTALE);
    assert_int_equal(CALL(setattr, "l", &file, &st), -ESTALE);
    assert_int_equal(CALL(stat, "../outside/f", &st), -EINVAL);

    file.mode = S_IFLNK | 0600;
    OK(CALL(setattr, "l", &file, &st));
    assert_int_equal(st.version.mtime, MTIME);
    OK(stat("../outside/f", &outside));
    assert_int_equal(outside.st_mode, S_IFREG | 0644);
    assert_int_not_equal(clock_from_timespec(outside.st_mtim), MTIME);
    assert_holds("../outside/f", "private");
}

static int collect_and_meddle(void *buffer, const void *bytes, size_t size, uint64_t offset)
{
    write_file("f", "another version");
    return 0;
}

static void a_read_gives_one_version(void **state)
{
    char buffer[16] = "..";

    write_file("f", "0123456789");
    OK(mkfifo("fifo", 0644));
    struct version seen = version_of("f");
    OK(CALL(read, "f", &seen, 2, 5, collect, buffer));
    assert_string_equal(buffer, "..23456");
    assert_int_equal(CALL(read, "f", NULL, 8, 5, collect, buffer), -ESTALE);
    assert_int_equal(CALL(read, "f", &seen, 0, 5, collect_and_meddle, buffer), -ESTALE);
    assert_int_equal(CALL(read, "fifo", &seen, 0, 5, collect, buffer), -ESTALE);
    assert_int_equal(CALL(read, "none", &seen, 0, 5, collect, buffer), -ENOENT);
}

static void links_and_special_files(void **state)
{
    struct origin_put symbolic = {"s", ".tmp", attrs_of(S_IFLNK | 0777), .target = "some/where"};
    struct origin_put fifo = {"p", ".tmp", attrs_of(S_IFIFO | 0640)};
    struct origin_put hard = {"b", ".tmp", .link = "a"};
    auto_free char *target = NULL;

    OK(CALL(put, &symbolic, &st));
    assert_reported("s");
    OK(CALL(readlink, "s", &target));
    assert_string_equal(target, "some/where");
    OK(CALL(put, &fifo, &st));
    assert_int_equal(version_of("p").mode, S_IFIFO | 0640);

    write_file("a", "one file");
    OK(CALL(put, &hard, &st));
    assert_reported("a");
    struct version seen = st.version;
    hard.replaces = &seen;
    hard.path = "s";
    seen = version_of("s");
    OK(CALL(put, &hard, &st));
    assert_holds("s", "one file");
    OK(CALL(rename, "a", "b", S_IFREG, NULL, &st));
    assert_false(exists("a") || exists(".tmp"));
    assert_int_equal(st.version.nlink, 2);
}

static void directories(void **state)
{
    struct origin_attrs attrs = attrs_of(S_IFDIR | 02750);
    int names[2] = {0};
    char name[300];

    OK(CALL(mkdir, "d", &attrs, &st));
    assert_reported("d");
    assert_int_equal(st.version.mode, attrs.mode);
    assert_int_equal(CALL(mkdir, "d", &attrs, &st), -EEXIST);
    OK(CALL(mkdir, "d/sub", &attrs, &st));
    for (int i = 0; i < 600; i++) {
        snprintf(name, sizeof name, "d/%0255d", i);
        write_file(name, "");
    }
    OK(CALL(rename, "d", "e", S_IFDIR, NULL, &st));
    assert_reported("e");
    OK(CALL(list, "e", count_name, names));
    assert_int_equal(names[0], 600);
    assert_int_equal(names[1], 1);
    assert_int_equal(CALL(remove, "e", S_IFDIR, NULL), -ENOTEMPTY);
    assert_int_equal(CALL(remove, "e", S_IFREG, NULL), -ESTALE);
    OK(CALL(remove, "e/sub", S_IFDIR, NULL));
    assert_false(exists("e/sub"));
}

static int read_letters(void *context, void *buffer, size_t size, uint64_t offset)
{
    memset(buffer, 'x', size);
    return 0;
}

static bool one_stretch(void *context, uint64_t offset, uint64_t *start, uint64_t *end)
{
    *start = 64 << 20;
    *end = *start + (3 << 20) + 5;
    return offset < *end;
}

static void holes_stay_holes(void **state)
{
    struct origin_put put = put_of("f", "");
    struct stat made;
    char edge[2];

    put.source = (struct origin_source){1 << 30, read_letters, one_stretch};
    OK(CALL(put, &put, &st));
    auto_close int fd = open("f", O_RDONLY);
    OK(fstat(fd, &made));
    assert_int_equal(made.st_size, 1 << 30);
    assert_in_range(made.st_blocks * 512, 1, 8 << 20);
    assert_int_equal(file_read_at(fd, edge, 2, (67 << 20) + 4), 2);
    assert_memory_equal(edge, "x", 2);
    assert_int_equal(st.version.mtime, MTIME);
}

static void become_ordinary(void)
{
    if (!geteuid())
        OK(seteuid(NOBODY));
}

static void appends_and_patches_reach_read_only_files(void **state)
{
    become_ordinary();
    struct version before;
    struct origin_append append = {
        "log", attrs_of(S_IFREG | 0444), source_of("one\n"), 0, note_version, &before};
    struct origin_source patch = source_of("on");

    OK(CALL(append, &append, &st));
    append.source = source_of("one\ntwo\n");
    append.from = 4;
    OK(CALL(append, &append, &st));
    assert_int_equal(before.size, 4);
    assert_holds("log", "one\ntwo\n");
    assert_reported("log");
    assert_int_equal(st.version.mode, S_IFREG | 0444);

    OK(CALL(patch, "log", 5, &patch, &append.attrs, &st));
    assert_holds("log", "on");
    assert_reported("log");
    assert_int_equal(st.version.mtime, MTIME);
    assert_int_equal(CALL(patch, "none", 0, &patch, &append.attrs, &st), -ENOENT);
}

static void set_id_bits_need_their_owner(void **state)
{
    become_ordinary();
    struct origin_put put = put_of("own", "program");

    put.attrs.mode = S_IFREG | 04755;
    OK(CALL(put, &put, &st));
    assert_int_equal(version_of("own").mode, S_IFREG | 04755);
    put.path = "another's";
    put.attrs.uid = 1;
    OK(CALL(put, &put, &st));
    assert_int_equal(version_of("another's").mode, S_IFREG | 0755);
}

static void a_replacement_keeps_the_acl_and_can_keep_xattrs(void **state)
{
    /* Version 2, then tag, permissions and id: user::rw- user:1:r-- group::--- mask::r-- other::---
     */
    static const char acl[] = "\2\0\0\0"
                              "\1\0\6\0\377\377\377\377\2\0\4\0\1\0\0\0\4\0\0\0\377\377\377\377"
                              "\20\0\4\0\377\377\377\377\40\0\0\0\377\377\377\377";
    struct origin_put put = put_of("f", "new");
    struct origin_xattrs xattrs;
    char found[100];

    become_ordinary();
    write_file("f", "old");
    if (setxattr("f", "system.posix_acl_access", acl, sizeof acl - 1, 0) ||
        setxattr("f", "user.kept", "value", 5, 0))
        skip();
    struct version seen = version_of("f");
    put.attrs = attrs_of(S_IFREG | 0640);
    put.replaces = &seen;
    put.keep_xattrs = true;
    put.earlier = "f";
    OK(CALL(put, &put, &st));
    assert_int_equal(getxattr("f", "system.posix_acl_access", found, sizeof found), sizeof acl - 1);
    assert_memory_equal(found, acl, sizeof acl - 1);
    OK(CALL(xattrs, "f", &xattrs));
    auto_free char *bytes = xattrs.bytes;
    assert_int_equal(xattrs.size, sizeof "user.kept" + 4 + 5);

    put = put_of("read-only", "data");
    put.attrs = attrs_of(S_IFREG | 0400);
    put.attrs.set |= ORIGIN_SET_XATTRS;
    put.attrs.xattrs = (struct origin_xattrs){bytes, xattrs.size};
    OK(CALL(put, &put, &st));
    assert_int_equal(getxattr("read-only", "user.kept", found, sizeof found), 5);
    put.attrs.xattrs.size = 0;
    OK(CALL(setattr, "read-only", &put.attrs, &st));
    assert_int_equal(getxattr("read-only", "user.kept", found, sizeof found), -1);
    assert_int_equal(version_of("read-only").mode, S_IFREG | 0400);
}

static void a_bad_origin_is_explained(void **state)
{
    const struct origin_options options = {0};
    struct origin *other;
    struct why why;

    write_file("f", "");
    assert_int_equal(origin_open("none", &options, &other, &why), -ENOENT);
    assert_non_null(strstr(why.text, "create the directory"));
    assert_int_equal(origin_open("f", &options, &other, &why), -ENOTDIR);
    become_ordinary();
    OK(mkdir("closed", 0300));
    assert_int_equal(origin_open("closed", &options, &other, &why), -EACCES);
    OK(rmdir("closed"));
}

static void the_null_origin_takes_all_and_holds_nothing(void **state)
{
    struct origin_put put = put_of("f", "data");

    origin_close(origin);
    OK(origin_open("null:", &(struct origin_options){0}, &origin, NULL));
    OK(CALL(put, &put, &st));
    assert_int_equal(st.version.size, 4);
    assert_int_equal(changes(), 1);
    assert_int_equal(CALL(stat, "f", &st), -ENOENT);
    assert_true(S_ISDIR(version_of("").mode));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_file_costs_three_changes_and_an_empty_one_one),
        TEST(only_the_version_that_was_seen_is_replaced),
        TEST(a_failed_put_leaves_nothing),
        TEST(no_call_follows_a_symlink),
        TEST(a_read_gives_one_version),
        TEST(links_and_special_files),
        TEST(directories),
        TEST(holes_stay_holes),
        TEST(appends_and_patches_reach_read_only_files),
        TEST(set_id_bits_need_their_owner),
        TEST(a_replacement_keeps_the_acl_and_can_keep_xattrs),
        TEST(a_bad_origin_is_explained),
        TEST(the_null_origin_takes_all_and_holds_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
