#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/tar.h"

#define LONG "a-name-that-does-not-fit-in-the-hundred-bytes-of-a-header"

static const char *const names[] = {"plain", "caf\u00e9", "\xff\n", LONG LONG LONG};
static const struct stat file = {
    .st_mode = S_IFREG | 0640, .st_uid = 3000000, .st_mtim = {1700000000, 123456789}};

/* Each member holds its own name. */
static int check_member(void *context, struct tar *tar, const struct tar_member *member)
{
    const char *name = names[(*(size_t *)context)++];
    char bytes[256] = "";

    assert_string_equal(member->path, name);
    assert_int_equal(member->st.st_mode, file.st_mode);
    assert_int_equal(member->st.st_uid, file.st_uid);
    assert_int_equal(member->st.st_mtim.tv_nsec, file.st_mtim.tv_nsec);
    assert_int_equal(tar_read(tar, bytes, sizeof bytes), strlen(name));
    assert_string_equal(bytes, name);
    return 0;
}

static void members_read_back_in_order_and_by_offset(void **state)
{
    auto_close int fd = memfd_create("tar", 0);
    uint64_t offsets[COUNT(names)];
    struct tar *tar = NULL;
    size_t count = 0;

    assert_int_equal(tar_open(fd, &tar), 0);
    for (size_t i = 0; i < COUNT(names); i++) {
        struct stat st = file;
        st.st_size = strlen(names[i]);
        assert_int_equal(tar_add(tar, names[i], &st, NULL), 0);
        offsets[i] = tar_offset(tar);
        assert_int_equal(tar_write(tar, names[i], st.st_size), 0);
    }
    assert_int_equal(tar_close(tar), 0);

    for (size_t i = 0; i < COUNT(names); i++) {
        char bytes[256] = "";
        assert_true(file_read_at(fd, bytes, strlen(names[i]), offsets[i]) > 0);
        assert_string_equal(bytes, names[i]);
    }
    lseek(fd, 0, SEEK_SET);
    assert_int_equal(tar_each(fd, check_member, &count, NULL), 0);
    assert_int_equal(count, COUNT(names));
}

static void a_late_write_error_is_returned(void **state)
{
    auto_close int fd = memfd_create("tar", MFD_ALLOW_SEALING);
    struct tar *tar = NULL;

    assert_int_equal(tar_open(fd, &tar), 0);
    assert_int_equal(fcntl(fd, F_ADD_SEALS, F_SEAL_GROW), 0);
    tar_add(tar, "f", &file, NULL);
    assert_int_equal(tar_close(tar), -EPERM);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(members_read_back_in_order_and_by_offset),
        cmocka_unit_test(a_late_write_error_is_returned),
    };

    /* Meson reads 77 as a skip. */
    return HAVE_ARCHIVE ? cmocka_run_group_tests(tests, NULL, NULL) : 77;
}
