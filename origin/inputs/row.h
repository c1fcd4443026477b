/* The rows of a manifest, as people and spreadsheets save them. The text is cut up in place, and
 * rows point into it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/log.h"

#define ROW_NO_SIZE UINT64_MAX

struct row {
    char *path;         /* relative, with no empty, "." or ".." name */
    const char *source; /* an absolute path, or an http(s), dav(s) or s3 URL */
    const char *sha256; /* 64 lower-case digits, or NULL */
    uint64_t size;
    uint32_t line;
};

enum column {
    COLUMN_PATH,
    COLUMN_SOURCE,
    COLUMN_SIZE,
    COLUMN_SHA256,
    COLUMN_COUNT
};

/* Start with just `next` set, to a text that ends with a NUL. */
struct row_reader {
    char *next;
    uint32_t line;
    char separator;
    size_t header_size;          /* how many columns the header has; 0 without one */
    size_t column[COLUMN_COUNT]; /* under a header: where each is, from 1; 0 if it is absent */
};

/* Returns 1 with a row, 0 at the end, or -EINVAL; the fault is then on reader->line. */
int row_read(struct row_reader *reader, struct row *row, struct why *why);
