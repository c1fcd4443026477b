#include "util/tar.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define BLOCK 512

/* Every archive opens with a pax global header that holds this comment. Any tar skips it;
 * libarchive can neither write nor show one. */
#define STAMP "comment=stagefs-format-"

unsigned tar_format(const char head[TAR_STAMP_SIZE])
{
    char comment[BLOCK + 1] = "";

    memcpy(comment, head + BLOCK, BLOCK);
    const char *stamp = head[156] == 'g' ? strstr(comment, STAMP) : NULL;
    unsigned long format = stamp ? strtoul(stamp + strlen(STAMP), NULL, 10) : 0;
    return MIN(format, UINT_MAX);
}

#if HAVE_ARCHIVE

#include <archive.h>
#include <archive_entry.h>
#include <locale.h>
#include <pthread.h>
#include <stdio.h>

#include "util/check.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/lazy.h"

/* clang-format off */
#define ARCHIVE_CALLS(X) \
    X(archive_errno) X(archive_error_string) X(archive_free) X(archive_filter_bytes) \
    X(archive_entry_new) X(archive_entry_free) X(archive_entry_copy_stat) X(archive_entry_stat) \
    X(archive_entry_copy_pathname) X(archive_entry_pathname) X(archive_entry_hardlink) \
    X(archive_entry_copy_symlink) X(archive_entry_symlink) \
    X(archive_write_new) X(archive_write_set_format_pax) X(archive_write_set_bytes_per_block) \
    X(archive_write_set_bytes_in_last_block) X(archive_write_open_fd) X(archive_write_header) \
    X(archive_write_data) X(archive_write_close) X(archive_entry_unset_atime) \
    X(archive_entry_unset_ctime) X(archive_read_new) X(archive_read_support_format_tar) \
    X(archive_read_open_fd) X(archive_read_next_header) X(archive_read_data) \
    X(archive_read_open) X(archive_entry_sparse_count) X(archive_entry_copy_hardlink) \
    X(archive_write_set_format_pax_restricted)
/* clang-format on */

#define BUFFER (2048 * BLOCK)

static struct {
    ARCHIVE_CALLS(LAZY_POINTER)
} lib;
static int load_result;
static struct why load_why;
static locale_t utf8;

struct tar {
    struct archive *archive;
    int error; /* the first; an archive that has had one is not whole */
    bool reading;
};

static void load(void)
{
    load_result = lazy_load("libarchive.so.13", (const char *[]){ARCHIVE_CALLS(LAZY_NAME) NULL},
                            &lib, &load_why);
    utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
}

int tar_available(struct why *why)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    return load_result < 0 ? why_set(why, load_result, "%s", load_why.text) : 0;
}

static int failure(struct archive *archive)
{
    int error = lib.archive_errno(archive);

    return error > 0 ? -error : -EIO;
}

static int note(struct tar *tar, bool failed)
{
    if (failed && !tar->error)
        tar->error = failure(tar->archive);
    return tar->error;
}

static int write_stamp(int fd, bool indexed)
{
    /* A record begins with its own length. */
    const char *record = indexed ? "28 " STAMP "2\n" : "28 " STAMP "1\n";
    char blocks[2 * BLOCK] = "pax_global_header";
    unsigned sum = 0;

    snprintf(blocks + 100, BLOCK - 100, "0000644 0000000 0000000 %011zo %011o %8sg", strlen(record),
             0, "");
    memcpy(blocks + 257, "ustar\00000", sizeof "ustar\00000");
    for (size_t i = 0; i < BLOCK; i++)
        sum += (unsigned char)blocks[i];
    snprintf(blocks + 148, 8, "%06o", sum);
    memcpy(blocks + BLOCK, record, strlen(record) + 1);
    for (size_t done = 0; done < sizeof blocks;) {
        ssize_t n = TEMP_FAILURE_RETRY(write(fd, blocks + done, sizeof blocks - done));
        if (n < 0)
            return -errno;
        done += n;
    }
    return 0;
}

static int open_format(int fd, bool indexed, bool terse, struct tar **tar)
{
    CHECK_UNLOCKED("building a tar");
    int rc = tar_available(NULL);

    if (rc == 0)
        rc = write_stamp(fd, indexed);
    if (rc < 0)
        return rc;
    struct tar *made = NEW(struct tar);
    made->archive = must(lib.archive_write_new());
    if (terse)
        lib.archive_write_set_format_pax_restricted(made->archive);
    else
        lib.archive_write_set_format_pax(made->archive);
    lib.archive_write_set_bytes_per_block(made->archive, BUFFER);
    lib.archive_write_set_bytes_in_last_block(made->archive, BLOCK);
    if (note(made, lib.archive_write_open_fd(made->archive, fd) != ARCHIVE_OK) < 0)
        return tar_close(made);
    *tar = made;
    return 0;
}

int tar_open(int fd, struct tar **tar)
{
    return open_format(fd, false, false, tar);
}

int tar_open_indexed(int fd, bool terse, struct tar **tar)
{
    return open_format(fd, true, terse, tar);
}

int tar_add(struct tar *tar, const char *path, const struct stat *st, const char *target)
{
    struct archive_entry *entry = must(lib.archive_entry_new());

    lib.archive_entry_copy_stat(entry, st);
    lib.archive_entry_unset_atime(entry);
    lib.archive_entry_unset_ctime(entry);
    lib.archive_entry_copy_pathname(entry, path);
    if (S_ISLNK(st->st_mode))
        lib.archive_entry_copy_symlink(entry, target);
    else if (target && S_ISREG(st->st_mode))
        lib.archive_entry_copy_hardlink(entry, target);
    /* A name that is not valid in the locale is kept as bytes, with a warning here and from tar. */
    locale_t before = uselocale(utf8);
    int result = lib.archive_write_header(tar->archive, entry);
    uselocale(before);
    lib.archive_entry_free(entry);
    return note(tar, result < ARCHIVE_WARN);
}

int tar_write(struct tar *tar, const void *bytes, size_t size)
{
    CHECK_UNLOCKED("building a tar");
    return note(tar, size && lib.archive_write_data(tar->archive, bytes, size) != (ssize_t)size);
}

uint64_t tar_offset(struct tar *tar)
{
    return (tar->reading ? 0 : TAR_STAMP_SIZE) + lib.archive_filter_bytes(tar->archive, 0);
}

int tar_close(struct tar *tar)
{
    if (!tar)
        return 0;
    int rc = note(tar, lib.archive_write_close(tar->archive) != ARCHIVE_OK);
    lib.archive_free(tar->archive);
    free(tar);
    return rc;
}

static int check_stamp(int fd, struct why *why)
{
    char head[TAR_STAMP_SIZE] = "";
    ssize_t n = file_read_at(fd, head, sizeof head, 0);

    if (n < 0)
        return why_set(why, (int)n, "%s", strerror((int)-n));
    if (tar_format(head) > 1)
        return why_set(why, -EPROTO, "its format is newer than this program; use a newer stagefs");
    return 0;
}

static struct tar new_reader(void)
{
    struct tar tar = {must(lib.archive_read_new()), .reading = true};

    lib.archive_read_support_format_tar(tar.archive);
    return tar;
}

/* Frees the archive. */
static int read_members(struct tar *tar, tar_member_fn *each, void *context, struct why *why)
{
    int rc = 0;

    while (rc == 0 && !tar->error) {
        struct archive_entry *entry;
        /* In the C locale a name that is not ASCII gives a warning, and its bytes unchanged. */
        int result = lib.archive_read_next_header(tar->archive, &entry);
        if (result == ARCHIVE_EOF || note(tar, result != ARCHIVE_OK && result != ARCHIVE_WARN) < 0)
            break;
        struct tar_member member = {
            .path = lib.archive_entry_pathname(entry) ?: "",
            .st = *lib.archive_entry_stat(entry),
            .target = lib.archive_entry_symlink(entry) ?: "",
            .hard_link = lib.archive_entry_hardlink(entry),
            .sparse = lib.archive_entry_sparse_count(entry),
        };
        rc = each(context, tar, &member);
    }
    if (tar->error)
        rc = why_set(why, tar->error, "%s",
                     lib.archive_error_string(tar->archive) ?: "the archive is damaged");
    lib.archive_free(tar->archive);
    return rc;
}

int tar_each(int fd, tar_member_fn *each, void *context, struct why *why)
{
    int rc = tar_available(why) ?: check_stamp(fd, why);

    if (rc < 0)
        return rc;
    struct tar tar = new_reader();
    note(&tar, lib.archive_read_open_fd(tar.archive, fd, BUFFER) != ARCHIVE_OK);
    return read_members(&tar, each, context, why);
}

struct feed {
    tar_read_fn *read;
    void *context;
    uint64_t offset, size;
    int error;
    char buffer[128 * BLOCK];
};

static la_ssize_t feed_next(struct archive *archive, void *context, const void **bytes)
{
    struct feed *feed = context;
    size_t size = MIN(sizeof feed->buffer, feed->size - feed->offset);

    feed->error = feed->error ?: feed->read(feed->context, feed->buffer, size, feed->offset);
    feed->offset += size;
    *bytes = feed->buffer;
    return feed->error ? ARCHIVE_FATAL : (la_ssize_t)size;
}

int tar_each_of(tar_read_fn *read, uint64_t size, tar_member_fn *each, void *context,
                struct why *why)
{
    struct why fault = {""};
    int rc = tar_available(why);

    if (rc < 0)
        return rc;
    auto_free struct feed *feed = NEW(struct feed);
    struct tar tar = new_reader();
    feed->read = read;
    feed->context = context;
    feed->size = size;
    note(&tar, lib.archive_read_open(tar.archive, feed, NULL, feed_next, NULL) != ARCHIVE_OK);
    rc = read_members(&tar, each, context, &fault);
    return feed->error ?: *fault.text ? why_set(why, rc, "%s", fault.text) : rc;
}

ssize_t tar_read(struct tar *tar, void *buffer, size_t size)
{
    ssize_t n = lib.archive_read_data(tar->archive, buffer, size);

    return n < 0 ? note(tar, true) : n;
}

#else

int tar_available(struct why *why)
{
    return why_set(why, -EOPNOTSUPP,
                   "this stagefs was built without libarchive; build it with -Darchive=enabled");
}

int tar_open(int fd, struct tar **tar)
{
    return tar_available(NULL);
}

int tar_open_indexed(int fd, bool terse, struct tar **tar)
{
    return tar_available(NULL);
}

int tar_each_of(tar_read_fn *read, uint64_t size, tar_member_fn *each, void *context,
                struct why *why)
{
    return tar_available(why);
}

int tar_add(struct tar *tar, const char *path, const struct stat *st, const char *target)
{
    return tar_available(NULL);
}

int tar_write(struct tar *tar, const void *bytes, size_t size)
{
    return tar_available(NULL);
}

uint64_t tar_offset(struct tar *tar)
{
    return 0;
}

int tar_close(struct tar *tar)
{
    return 0;
}

int tar_each(int fd, tar_member_fn *each, void *context, struct why *why)
{
    return tar_available(why);
}

ssize_t tar_read(struct tar *tar, void *buffer, size_t size)
{
    return tar_available(NULL);
}

#endif
