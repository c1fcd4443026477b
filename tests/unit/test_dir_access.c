/* The directory origin's users, ACLs and held files. */
#include <sys/fsuid.h>

#include "origin/dir/nfs4_acl.h"
#include "tests/unit/dir_fixture.h"

#define ALICE 1 /* the named user of `acl` */
#define BOB 2
#define TEAM 50

/* Version 2, then tag, permissions and id: user::rw- user:1:rw- group::--- mask::rw- other::--- */
static const char acl[] = "\2\0\0\0"
                          "\1\0\6\0\377\377\377\377\2\0\6\0\1\0\0\0\4\0\0\0\377\377\377\377"
                          "\20\0\6\0\377\377\377\377\40\0\0\0\377\377\377\377";

static void act_as(uint32_t uid)
{
    static struct origin_user *user;

    if (geteuid())
        skip();
    user = user ?: must(malloc(sizeof *user + sizeof *user->groups));
    *user = (struct origin_user){uid, uid, 1};
    user->groups[0] = TEAM;
    origin_user = uid ? user : NULL;
}

static void give_acl(const char *path, const char *name)
{
    if (setxattr(path, name, acl, sizeof acl - 1, 0))
        skip();
}

static bool has_acl(const char *path, const char *name)
{
    struct origin_xattrs acls;

    OK(CALL(acls, path, &acls));
    auto_free char *bytes = acls.bytes;
    return bytes && xattr_find(&acls, name, &(struct xattr){0});
}

static int expect_daemon(void *context, const struct version *version)
{
    assert_int_equal(setfsuid(-1), 0);
    assert_int_equal(setfsgid(-1), getegid());
    assert_false(group_member(TEAM));
    return 0;
}

static int read_as_daemon(void *text, void *buffer, size_t size, uint64_t offset)
{
    return expect_daemon(NULL, NULL) ?: read_text(text, buffer, size, offset);
}

static int sink_as_daemon(void *context, const void *bytes, size_t size, uint64_t offset)
{
    return expect_daemon(NULL, NULL);
}

static int name_as_daemon(void *context, const char *name, uint32_t type,
                          const struct origin_stat *found)
{
    return expect_daemon(NULL, NULL);
}

static void calls_run_as_the_user_and_callbacks_as_the_daemon(void **state)
{
    struct origin_put put = put_of("team/f", "text");

    act_as(BOB);
    OK(mkdir("team", 0770) || chown("team", 0, TEAM) || mkdir("closed", 0750));
    put.attrs.set &= ~ORIGIN_SET_OWNER;
    put.temporary = "team/.tmp";
    put.source.read = read_as_daemon;
    put.publishing = expect_daemon;
    OK(CALL(put, &put, &st));
    assert_int_equal(st.version.uid, BOB);
    OK(CALL(read, "team/f", NULL, 0, 4, sink_as_daemon, NULL));
    OK(CALL(list, "team", name_as_daemon, NULL));
    assert_int_equal(CALL(stat, "closed/f", &st), -EACCES);
    assert_int_equal(CALL(access, "closed", X_OK), -EACCES);
    expect_daemon(NULL, NULL);
    act_as(0);
    assert_int_equal(CALL(stat, "closed/f", &st), -ENOENT);
}

static void acls_are_read_and_decide_access(void **state)
{
    write_file("f", "text");
    OK(mkdir("d", 0755));
    assert_false(has_acl("f", ACL_ACCESS));
    give_acl("f", ACL_ACCESS);
    give_acl("d", ACL_DEFAULT);
    assert_true(origin->can & ORIGIN_POSIX_ACLS);
    assert_false(origin->can & ORIGIN_OPAQUE_ACLS);
    assert_true(has_acl("d", ACL_DEFAULT));
    assert_false(has_acl("d", ACL_ACCESS));
    act_as(ALICE);
    OK(CALL(access, "f", R_OK | W_OK));
    act_as(BOB);
    assert_int_equal(CALL(access, "f", R_OK), -EACCES);
    assert_true(has_acl("f", ACL_ACCESS));
    act_as(0);
}

static void a_default_acl_outranks_the_umask(void **state)
{
    struct origin_put put = put_of("plain", "text");

    put.attrs.umasked = 022;
    OK(CALL(put, &put, &st));
    assert_int_equal(st.version.mode, S_IFREG | 0644);
    give_acl(".", ACL_DEFAULT);
    put.path = "shared";
    OK(CALL(put, &put, &st));
    assert_int_equal(st.version.mode, S_IFREG | 0660);
    assert_int_equal(umask(0), 0);
}

static int expect_closed(void *text, void *buffer, size_t size, uint64_t offset)
{
    struct stat now;

    OK(stat(".tmp", &now));
    assert_int_equal(now.st_mode & (S_IRWXG | S_IRWXO), 0);
    return read_text(text, buffer, size, offset);
}

static void given_acls_replace_inherited_ones_before_anybody_can_open(void **state)
{
    struct origin_put put = put_of("none", "text");
    struct origin_attrs attrs = attrs_of(S_IFDIR | 0750);

    give_acl(".", ACL_DEFAULT);
    put.source.read = expect_closed;
    put.attrs.set |= ORIGIN_SET_ACLS;
    OK(CALL(put, &put, &st));
    assert_int_equal(st.version.mode, S_IFREG | 0644);
    assert_false(has_acl("none", ACL_ACCESS));

    attrs.set |= ORIGIN_SET_ACLS;
    xattr_append(&attrs.acls, &(struct xattr){ACL_ACCESS, acl, sizeof acl - 1});
    OK(CALL(mkdir, "d", &attrs, &st));
    free(attrs.acls.bytes);
    assert_int_equal(st.version.mode, S_IFDIR | 0750);
    assert_true(has_acl("d", ACL_ACCESS));
    assert_false(has_acl("d", ACL_DEFAULT));
}

static void only_the_earlier_copy_passes_its_acl_on(void **state)
{
    struct origin_put put = put_of("spill", "text");

    write_file("f", "old");
    give_acl("f", ACL_ACCESS);
    put.source.read = expect_closed;
    put.earlier = "f";
    OK(CALL(put, &put, &st));
    assert_true(has_acl("spill", ACL_ACCESS));
    assert_int_equal(st.version.mode, S_IFREG | 0644);

    struct version seen = version_of("f");
    put = put_of("f", "other");
    put.replaces = &seen;
    OK(CALL(put, &put, &st));
    assert_false(has_acl("f", ACL_ACCESS));
}

static void a_held_file_outlives_its_name_and_may_grow(void **state)
{
    struct origin_file *file;
    char text[8] = "";

    write_file("f", "old");
    struct version seen = version_of("f"), growing = version_growing(seen);
    auto_close int writer = open("f", O_WRONLY);
    OK(CALL(hold, "f", &seen, &file));
    OK(rename("f", "g"));
    OK(origin->ops->read_held(file, &seen, 0, 3, collect, text));
    OK(file_write_at(writer, "er", 2, 3));
    OK(CALL(read, "g", &growing, 0, 3, collect, text));
    OK(unlink("g"));
    assert_int_equal(origin->ops->read_held(file, &seen, 0, 3, collect, text), -ESTALE);
    OK(origin->ops->read_held(file, &growing, 3, 2, collect, text));
    assert_string_equal(text, "older");
    OK(origin->ops->stat_held(file, &st));
    assert_int_equal(st.version.nlink, 0);
    origin->ops->let_go(file);
    write_file("f", "another");
    assert_int_equal(CALL(hold, "f", &seen, &file), -ESTALE);
}

#define ACE(type, flags, mask, who) "\0\0\0" type "\0\0\0" flags "\0\0\0" mask "\0\0\0" who
#define OWNER_RW ACE("\0", "\0", "\7", "\6OWNER@\0\0")
#define GROUP_R(flags) ACE("\0", flags, "\1", "\6GROUP@\0\0")
#define IS_MODE(text, mode) nfs4_acl_is_mode(text, sizeof(text) - 1, mode)

static void an_nfs4_acl_is_trivial_if_it_equals_the_mode(void **state)
{
    char open_to_all[] = "\0\0\0\2" OWNER_RW ACE("\0", "\0", "\1", "\11EVERYONE@\0\0\0");

    assert_true(IS_MODE("\0\0\0\2" OWNER_RW GROUP_R("\0"), 0640));
    assert_false(IS_MODE("\0\0\0\2" OWNER_RW GROUP_R("\0"), 0644));
    assert_false(IS_MODE("\0\0\0\2" OWNER_RW GROUP_R("\1"), 0640));
    assert_false(IS_MODE("\0\0\0\2" OWNER_RW ACE("\1", "\0", "\1", "\4anne"), 0600));
    assert_false(IS_MODE("\0\0\0\2" OWNER_RW ACE("\0", "\0", "\1", "\77cut"), 0600));
    assert_true(IS_MODE(open_to_all, 0644));
    nfs4_acl_limit(open_to_all, sizeof open_to_all - 1, 0600);
    assert_true(IS_MODE(open_to_all, 0600));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(calls_run_as_the_user_and_callbacks_as_the_daemon),
        TEST(acls_are_read_and_decide_access),
        TEST(a_default_acl_outranks_the_umask),
        TEST(given_acls_replace_inherited_ones_before_anybody_can_open),
        TEST(only_the_earlier_copy_passes_its_acl_on),
        TEST(a_held_file_outlives_its_name_and_may_grow),
        cmocka_unit_test(an_nfs4_acl_is_trivial_if_it_equals_the_mode),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
