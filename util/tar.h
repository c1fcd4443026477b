/* Writes and reads plain tar archives (pax where needed) through libarchive. One thread at a
 * time uses an archive.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

#include "util/log.h"

struct tar;

/* Loads libarchive; fails with a remedy if it is missing or the build has none. */
int tar_available(struct why *why);

#define TAR_STAMP_SIZE 1024

/* The format number in an archive's first bytes, or 0 if stagefs has not written it. */
unsigned tar_format(const char head[TAR_STAMP_SIZE]);

/* Writes to `fd`, which stays the caller's. */
int tar_open(int fd, struct tar **tar);
/* The same for an archive of format 2, whose index has the exact times. If it is `terse`, members
 * get an extended header only where a name or number needs one. */
int tar_open_indexed(int fd, bool terse, struct tar **tar);
/* Begins a member. `target` is a symlink's, or makes a regular file a hard link to that member;
 * otherwise its st_size bytes must follow. */
int tar_add(struct tar *tar, const char *path, const struct stat *st, const char *target);
int tar_write(struct tar *tar, const void *bytes, size_t size);
/* Where the next byte of tar_write() will lie, counted from the archive's start; within
 * `each`, where the member's first does. */
uint64_t tar_offset(struct tar *tar);
/* Ends the archive and frees it, also after an error. */
int tar_close(struct tar *tar);

struct tar_member {
    const char *path; /* as stored: it may be absolute, or hold ".." */
    struct stat st;
    const char *target; /* of a symlink */
    bool hard_link, sparse;
};

typedef int tar_member_fn(void *context, struct tar *tar, const struct tar_member *member);

/* Calls `each` for every member of the file `fd`, and stops at its first error. `why` is filled
 * only for the archive's own faults. One of a newer format version is refused. */
int tar_each(int fd, tar_member_fn *each, void *context, struct why *why);
/* The same for `size` bytes that `read` gives, with no check of the format. */
typedef int tar_read_fn(void *context, void *buffer, size_t size, uint64_t offset);
int tar_each_of(tar_read_fn *read, uint64_t size, tar_member_fn *each, void *context,
                struct why *why);
/* Within `each`: the member's next bytes; 0 at their end. */
ssize_t tar_read(struct tar *tar, void *buffer, size_t size);
