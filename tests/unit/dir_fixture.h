/* What the tests of the directory origin share. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "origin/kinds/kinds.h"
#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"

#define CALL(op, ...) origin->ops->op(origin, __VA_ARGS__)
#define OK(call) assert_int_equal(call, 0)
#define MTIME INT64_C(1234567890123456789)
#define NOBODY 65534

/* The tests run in the origin's directory, which has "../outside" beside it. */
static char top[32];
static struct origin *origin;
static struct origin_stat st;

static inline int setup(void **state)
{
    snprintf(top, sizeof top, "/tmp/stagefs-dir-XXXXXX");
    umask(0);
    if (!mkdtemp(top) || chmod(top, 0755) || chdir(top) || mkdir("outside", 0777) ||
        mkdir("origin", 0777) || chdir("origin"))
        return -1;
    return origin_open(".", &(struct origin_options){0}, &origin, NULL);
}

static inline int teardown(void **state)
{
    origin_close(origin);
    return seteuid(getuid()) || chdir("/") || file_remove_tree(top);
}

static inline void write_file(const char *path, const char *text)
{
    auto_close int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);

    OK(file_write_at(fd, text, strlen(text), 0));
}

static inline void assert_holds(const char *path, const char *expected)
{
    auto_free char *text = NULL;

    OK(file_load(path, 1000, &text, NULL));
    assert_string_equal(text, expected);
}

static inline bool exists(const char *path)
{
    return faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW) == 0;
}

static inline struct version version_of(const char *path)
{
    struct origin_stat now;

    OK(CALL(stat, path, &now));
    return now.version;
}

static inline void assert_reported(const char *path)
{
    struct version now = version_of(path);

    assert_memory_equal(&now, &st.version, sizeof now);
}

static inline int read_text(void *text, void *buffer, size_t size, uint64_t offset)
{
    memcpy(buffer, (char *)text + offset, size);
    return 0;
}

static inline struct origin_source source_of(const char *text)
{
    return (struct origin_source){strlen(text), read_text, NULL, (void *)text};
}

static inline struct origin_attrs attrs_of(uint32_t mode)
{
    return (struct origin_attrs){ORIGIN_SET_MODE | ORIGIN_SET_OWNER | ORIGIN_SET_MTIME, mode,
                                 geteuid(), getegid(), MTIME};
}

static inline struct origin_put put_of(const char *path, const char *text)
{
    return (struct origin_put){path, ".tmp", attrs_of(S_IFREG | 0644), source_of(text)};
}

static inline int collect(void *buffer, const void *bytes, size_t size, uint64_t offset)
{
    memcpy((char *)buffer + offset, bytes, size);
    return 0;
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)
