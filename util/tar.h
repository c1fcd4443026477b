/* Writes plain tar archives (pax where a member needs it) through libarchive. One thread at a
 * time uses an archive.
 */
#pragma once

#include <stddef.h>
#include <sys/stat.h>

#include "util/log.h"

struct tar;

/* Loads libarchive; fails with a remedy if it is missing or the build has none. */
int tar_available(struct why *why);

/* Writes to `fd`, which stays the caller's. */
int tar_open(int fd, struct tar **tar);
/* Begins a member. `target` is a symlink's; a regular file's st_size bytes must follow. */
int tar_add(struct tar *tar, const char *path, const struct stat *st, const char *target);
int tar_write(struct tar *tar, const void *bytes, size_t size);
/* Ends the archive and frees it, also after an error. */
int tar_close(struct tar *tar);
