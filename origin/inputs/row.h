/* From what a line of a list says to an input: where the file is, and where it appears. Also the
 * warnings about a list. One thread uses a `struct rows`, while the list is read.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "origin/inputs/checksum.h"
#include "util/log.h"

#define ROW_NO_SIZE UINT64_MAX

/* Its texts must last as long as the manifest, and may be changed. */
struct row {
    char *path;   /* NULL if the source gives the name */
    char *source; /* a URL, an absolute path, or a name below the base */
    uint64_t size;
    struct checksum checksum;
    bool listed; /* in a plain list, where a line may be a directory */
};

struct input {
    const char *name;
    const char
        *source; /* an absolute path, or an http(s), dav(s) or s3 URL; NULL for a directory */
    const struct algorithm *algorithm;
    const char *sum; /* in lower-case hexadecimal, or NULL */
    uint64_t size;   /* or ROW_NO_SIZE */
    uint32_t line;   /* that first names it */
    uint32_t parent, child, sibling;
    bool listed;
};

/* Each is logged once, with its first line. */
enum note {
    NOTE_UNCHECKED,
    NOTE_DAMAGED,
    NOTE_NAME,
    NOTE_SOURCE,
    NOTE_SIGNED,
    NOTE_COUNT
};

/* The names, sources and checksums that are not in the list's own text. */
struct texts;

void texts_free(struct texts *texts);

/* Start with the first two set. In the end, free `unnamed`, and take `texts`. */
struct rows {
    /* `path` is relative, with no empty, "." or ".." name. */
    int (*add)(void *context, char *path, const struct input *input, struct why *why);
    void *context;
    struct texts *texts;

    uint32_t line;                 /* that is being read, or has the fault */
    uint32_t top_line;             /* that lists the top directory itself, or 0 */
    const char *kind;              /* what the list seems to be, for messages */
    const char *given_base, *base; /* with no final slash; the second with no symlink either */
    /* Absolute paths without a name in the mount. Each one's depends on all the others. */
    struct input *unnamed;
    size_t unnamed_count, unnamed_room;
    struct {
        uint32_t line, count;
        char text[400];
    } notes[NOTE_COUNT];
};

int rows_set_base(struct rows *rows, const char *base, struct why *why);

int rows_add(struct rows *rows, const struct row *row, struct why *why);
/* The source is HOST/PATH, which ENA also serves by HTTPS. A base takes the host's place. */
int rows_add_ena(struct rows *rows, struct row *row, struct why *why);
/* The source is a name in the directory `id`, as gdc-client saves it. GDC's API serves BASE/ID. */
int rows_add_gdc(struct rows *rows, struct row *row, char *id, struct why *why);
/* After the last row. */
int rows_finish(struct rows *rows, struct why *why);

void rows_note(struct rows *rows, enum note note, const char *format, ...) PRINTF(3, 4);
/* `what` is a checksum, its algorithm or its column. */
void rows_unchecked(struct rows *rows, const char *what);
/* Returns -EINVAL. `expected` may be NULL. */
int rows_bad_checksum(const struct algorithm *expected, struct why *why);
/* Logs the notes. `name` is the list's. */
void rows_warn(const struct rows *rows, const char *name);
