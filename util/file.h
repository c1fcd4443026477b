/* Whole reads and writes. All return a negative errno on failure. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Returns the bytes read, which are fewer than `size` only at the end of the file. */
ssize_t file_read_at(int fd, void *buffer, size_t size, uint64_t offset);
int file_write_at(int fd, const void *buffer, size_t size, uint64_t offset);

/* Reads a file or pipe into a NUL-terminated buffer; -EFBIG past `limit` bytes. `size` may be
 * NULL. */
int file_load(const char *path, size_t limit, char **text, size_t *size);

/* Removes a tree without following symlinks or crossing mounts. A missing one is no error. */
int file_remove_tree(const char *path);
