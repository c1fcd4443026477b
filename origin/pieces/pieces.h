/* Patches for a hidden file at an origin that cannot change one. Each is a piece: a hidden file
 * beside it, numbered from 1, with some ranges and their bytes. The file then reads as it was first
 * written, with its pieces laid over it in turn. The caller remembers how many there are.
 *
 * A table keeps, for each file that has been read, which piece has which bytes. The stage owns it.
 * Its own lock guards it, and is not held across a call to the origin.
 */
#pragma once

#include "origin/origin.h"

#define PIECES_MOST 0xffffff

struct pieces_table *pieces_table_new(void);

/* `path` ends in .stagefs-IDENTITY-0NUMBER.tmp. */
struct pieces {
    struct pieces_table *table;
    const char *path;
    uint64_t count;
};

/* As `patch` in origin.h, by writing one more piece; `st` is that piece's. After a failure, or if
 * the piece is not counted, call pieces_undo(). */
int pieces_add(struct origin *origin, const struct pieces *file, uint64_t keep,
               const struct origin_source *source, const struct origin_attrs *attrs,
               struct origin_stat *st);
int pieces_undo(struct origin *origin, const struct pieces *file);

/* As `read` with no version. Pieces that were counted since may be used too. */
int pieces_read(struct origin *origin, const struct pieces *file, uint64_t offset, uint64_t size,
                origin_sink_fn *sink, void *context);

/* Removes the pieces, and leaves the file. If it fails, repeat it. */
int pieces_remove(struct origin *origin, const struct pieces *file);
