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

/* Writes to `fd`, which stays the caller's. */
int tar_open(int fd, struct tar **tar);
/* Begins a member. `target` is a symlink's; a regular file's st_size bytes must follow. */
int tar_add(struct tar *tar, const char *path, const struct stat *st, const char *target);
int tar_write(struct tar *tar, const void *bytes, size_t size);
/* Where the next byte of tar_write() will lie, counted from the archive's start. */
uint64_t tar_offset(struct tar *tar);
/* Ends the archive and frees it, also after an error. */
int tar_close(struct tar *tar);

struct tar_member {
    const char *path; /* as stored: it may be absolute, or hold ".." */
    struct stat st;
    const char *target; /* of a symlink */
    bool hard_link;
};

typedef int tar_member_fn(void *context, struct tar *tar, const struct tar_member *member);

/* Calls `each` for every member of the file `fd`, and stops at its first error. `why` is filled
 * only for the archive's own faults. One of a newer format version is refused. */
int tar_each(int fd, tar_member_fn *each, void *context, struct why *why);
/* Within `each`: the member's next bytes; 0 at their end. */
ssize_t tar_read(struct tar *tar, void *buffer, size_t size);
