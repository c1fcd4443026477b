/* A batch from the inside. `stagefs pack` gathers records in one, and writes them through a merge.
 */
#pragma once

#include "origin/pack/view.h"
#include "origin/pack/writer.h"

#define ALL_READERS (S_IRGRP | S_IROTH)

struct pack_batch {
    struct pack_view *view;
    struct snapshot *snapshot;
    struct overlay overlay;
    struct writer writer; /* not open if the bytes come later */
    uint32_t numbered;
    uint32_t readers;
};

/* A name, and what it shows. */
struct spot {
    const char *path;
    struct walk walk;
    struct group group;
    const struct item *item;
    struct pack_entry entry;
};

#define auto_spot __attribute__((cleanup(spot_clear))) struct spot

static inline const struct step *directory_of(const struct spot *spot)
{
    return &spot->walk.steps[spot->walk.depth - 1];
}

static inline const struct version *own(const struct pack_batch *batch)
{
    return &batch->overlay.archive.st.version;
}

/* batch.c */

/* A batch that only gathers records. */
int batch_gather(struct pack_view *view, uint32_t uid, uint32_t gid, struct pack_batch **batch);
/* Adds an ordinary file or directory as it is, in place of whatever has its name, and gives the
 * record. That of a regular file has no sum yet. A directory keeps what it holds. */
int batch_adopt(struct pack_batch *batch, const char *path, const struct version *version,
                const char *target, struct record **record);

/* guests.c: -EPERM if other users' packs forbid that the spot's item becomes `record` at `to`. */
int spot_may_close(struct spot *spot, const struct spot *to, const struct record *record,
                   uint32_t user);

/* spot.c */

/* Which of S_IRGRP and S_IROTH an archive of group `gid` may have, if it holds a file with these
 * attributes, or the names of such a directory. */
uint32_t readers_of(uint32_t mode, uint32_t own_gid, uint32_t gid);

void spot_clear(struct spot *spot);
int spot_find(struct pack_batch *batch, const char *path, struct spot *spot);
/* Finds a name in order to change it. */
int spot_claim(struct pack_batch *batch, const char *path, struct spot *spot);
/* Gives a name the record `made`, or none, in place of all that it has shown or hidden. */
struct record *spot_replace(struct pack_batch *batch, const struct spot *spot,
                            const struct record *made);
/* A directory's own record tells no more than a listing of its parent. */
uint32_t spot_readers(const struct pack_batch *batch, const struct spot *spot,
                      const struct record *record);
/* Makes sure that whoever may read `record` at `to` can get at its bytes. */
int spot_carry(struct pack_batch *batch, const struct archive *from, const struct spot *to,
               struct record *record);
int spot_count_move(const struct spot *spot, const struct item *item, struct record *record);
int spot_remove_directory(struct pack_batch *batch, struct spot *spot);
int batch_store(struct pack_batch *batch, const char *path, struct record *record,
                const void *bytes);
struct record *batch_add(struct pack_batch *batch, struct record record, struct pack_ref replaces);
struct pack_ref batch_next_ref(struct pack_batch *batch);
bool batch_owns(const struct pack_batch *batch, const struct record *record);
