/* The records that a change of one name takes. */
#include <string.h>
#include <sys/param.h>

#include "origin/pack/batch.h"
#include "util/clock.h"
#include "util/text.h"

void spot_clear(struct spot *spot)
{
    walk_clear(&spot->walk);
    group_clear(&spot->group);
}

int spot_find(struct pack_batch *batch, const char *path, struct spot *spot)
{
    spot_clear(spot);
    *spot = (struct spot){path, {batch->snapshot, &batch->overlay}};
    int rc = walk_path(&spot->walk, path, &spot->group, &spot->item);
    return rc || !spot->item ? rc : walk_entry(&spot->walk, spot->item, &spot->entry);
}

uint32_t readers_of(uint32_t mode, uint32_t own_gid, uint32_t gid)
{
    uint32_t bits = S_ISDIR(mode) ? mode & mode << 2 & ALL_READERS : mode & ALL_READERS;

    return bits == ALL_READERS ? bits : own_gid == gid ? bits & S_IRGRP : 0;
}

uint32_t spot_readers(const struct pack_batch *batch, const struct spot *spot,
                      const struct record *record)
{
    uint32_t gid = own(batch)->gid;
    uint32_t readers = S_ISREG(record->mode) ? readers_of(record->mode, record->gid, gid) : ~0U;

    for (size_t i = 1; i < spot->walk.depth; i++) {
        const struct record *directory = spot->walk.steps[i].record;

        readers &= readers_of(directory->mode, directory->gid, gid);
    }
    return readers & ALL_READERS;
}

bool batch_owns(const struct pack_batch *batch, const struct record *record)
{
    return !own(batch)->uid || own(batch)->uid == record->uid;
}

/* What every view would leave out is refused. */
static int may_change(const struct pack_batch *batch, const struct spot *spot)
{
    const struct rights *rights = &directory_of(spot)->rights;

    if (!walk_allows(&spot->walk, &batch->overlay.archive))
        return why_set(origin_detail(), -EACCES,
                       "the packed directory %s is another user's, and not open to the group of "
                       "this user's packs",
                       directory_of(spot)->path);
    if (spot->item && rights->mode & S_ISVTX && own(batch)->uid != rights->uid &&
        !batch_owns(batch, &spot->item->record))
        return -EPERM;
    return batch->writer.error;
}

struct pack_ref batch_next_ref(struct pack_batch *batch)
{
    return (struct pack_ref){batch->overlay.archive.footer.id, ++batch->numbered};
}

struct record *batch_add(struct pack_batch *batch, struct record record, struct pack_ref replaces)
{
    record.self = batch_next_ref(batch);
    record.replaces = replaces;
    record.flags &= record.kind == RECORD_ANCHOR ? RECORD_IMPLIED : RECORD_LINKED;
    record.written = clock_wall();
    if (record_is_directory(&record))
        steps_forget(&batch->overlay.steps);
    struct record *added = overlay_add(&batch->overlay, &record);
    if (batch->writer.tar)
        writer_index(&batch->writer, added);
    return added;
}

static void add_removal(struct pack_batch *batch, const struct record *old)
{
    if (record_is_directory(old))
        steps_forget(&batch->overlay.steps);
    batch_add(batch, (struct record){old->parent, old->name, .kind = RECORD_REMOVAL}, old->self);
}

/* Another node may remove these directories without having seen what is put in them here. */
static void anchor(struct pack_batch *batch, const struct spot *spot)
{
    for (size_t i = 1; i < spot->walk.depth; i++) {
        struct record record = *spot->walk.steps[i].record;

        record.kind = RECORD_ANCHOR;
        if (!spot->walk.steps[i].anchored)
            batch_add(batch, record, (struct pack_ref){0});
    }
}

/* Those who may read the new record, but not an earlier one, must learn what that has replaced. */
static void repeat_replacements(struct pack_batch *batch, const struct group *group,
                                uint32_t readers)
{
    array_each (row, group->rows, group->count) {
        const uint32_t unaware = readers & ~row->archive->st.version.mode;

        if (!unaware || !row->record->replaces.pack)
            continue;
        array_each (old, group->rows, group->count)
            if (!old->live && unaware & old->archive->st.version.mode &&
                !ref_compare(old->record->self, row->record->replaces))
                add_removal(batch, old->record);
    }
}

struct record *spot_replace(struct pack_batch *batch, const struct spot *spot,
                            const struct record *made)
{
    const struct group *group = &spot->group;
    const int shown = spot->item ? spot->item - group->items : -1;
    struct pack_ref first = {0};

    array_each (row, group->rows, group->count) {
        const struct record *old = row->record;
        bool stays = old->kind == RECORD_ANCHOR &&
                     (row->showing < 0 ||
                      (made && made->kind == RECORD_DIRECTORY && old->object == made->object));
        bool overridden = old->flags & RECORD_BY_CLOCK && row->showing < 0;

        if (!(row->live || overridden) || stays || (row->showing >= 0 && row->showing != shown))
            continue;
        if (made && !first.pack && record_is_directory(old) == record_is_directory(made))
            first = old->self;
        else
            add_removal(batch, old);
    }
    if (!made)
        return NULL;
    repeat_replacements(batch, group, spot_readers(batch, spot, made));
    struct record record = *made;
    record.parent = directory_of(spot)->id;
    record.name = path_name(spot->path);
    anchor(batch, spot);
    return batch_add(batch, record, first);
}

static int find_live(void *context, struct group *group)
{
    group_settle(context, group, NULL);
    for (size_t i = 0; i < group->count; i++)
        if (group->rows[i].live)
            return 1;
    return 0;
}

int spot_remove_directory(struct pack_batch *batch, struct spot *spot)
{
    struct record record = spot->item->record;
    int rc = walk_holds_something(&spot->walk, &spot->group, spot->item);

    if (rc)
        return rc < 0 ? rc : -ENOTEMPTY;
    /* A directory that is shown elsewhere may yet fall back to a place in this one. */
    rc = scan(batch->snapshot, &batch->overlay, (struct range){record.object, "", RANGE_PREFIX},
              find_live, batch->snapshot);
    if (rc < 0)
        return rc;
    spot_replace(batch, spot, NULL);
    if (rc > 0) {
        record.kind = RECORD_ANCHOR;
        anchor(batch, spot);
        batch_add(batch, record, (struct pack_ref){0});
    }
    return 0;
}

int batch_store(struct pack_batch *batch, const char *path, struct record *record,
                const void *bytes)
{
    if (S_ISREG(record->mode))
        record->content = batch_next_ref(batch);
    return batch->writer.tar ? writer_member(&batch->writer, path, record, bytes, NULL) : 0;
}

int spot_carry(struct pack_batch *batch, const struct archive *from, const struct spot *to,
               struct record *record)
{
    const uint32_t needed = spot_readers(batch, to, record), author = author_of(from);
    auto_free void *bytes = NULL;
    struct row found;

    if (!S_ISREG(record->mode) || !record->size ||
        record->content.pack == batch->overlay.archive.footer.id)
        return 0;
    int rc = content_find(batch->snapshot, author, record->content, &found);
    if (!found.record)
        return rc;
    free(found.record);
    const struct version *holder = &found.archive->st.version;
    if (author == own(batch)->uid &&
        (!batch->writer.tar || !(needed & ~readers_of(holder->mode, holder->gid, own(batch)->gid))))
        return 0;
    if (!batch->writer.tar)
        return -EPERM;
    rc = content_load(batch->snapshot, record, author, &bytes)
             ?: batch_store(batch, to->path, record, bytes);
    batch->readers &= rc ? ~0U : needed;
    return rc;
}

int spot_count_move(const struct spot *spot, const struct item *item, struct record *record)
{
    struct placement placement;
    struct record copy = item->record;
    int rc = aliases_place(&spot->walk, &(struct row){&copy, item->archive}, &placement);

    record->kind = RECORD_DIRECTORY;
    record->moves = MAX(record->moves, placement.moves) + 1;
    return rc;
}

/* Before a disputed name changes, its rivals get records under the names that they are shown by.
 * Otherwise one of them would take its place. Gives 1 if the spot must be found again. */
static int separate_rivals(struct pack_batch *batch, const struct spot *spot)
{
    const struct group *group = &spot->group;
    int separated = 0;

    array_each (item, group->items, group->item_count) {
        struct record record = item->record;
        auto_free char *path = text_format("%.*s%s", (int)(path_name(spot->path) - spot->path),
                                           spot->path, item->name);
        struct spot rival = {path, spot->walk, *group, item};

        if (!item->conflict || (!batch_owns(batch, &record) && item != spot->item))
            continue;
        int rc = record_is_directory(&record) ? spot_count_move(spot, item, &record)
                                              : spot_carry(batch, item->archive, &rival, &record);
        if (rc < 0)
            return rc;
        batch->readers &= spot_readers(batch, spot, &record);
        array_each (row, group->rows, group->count)
            if (row->showing == item - group->items)
                add_removal(batch, row->record);
        rival.group.count = 0;
        spot_replace(batch, &rival, &record);
        separated = 1;
    }
    return separated;
}

int spot_claim(struct pack_batch *batch, const char *path, struct spot *spot)
{
    int rc = spot_find(batch, path, spot) ?: may_change(batch, spot) ?: separate_rivals(batch, spot);

    return rc > 0 ? spot_find(batch, path, spot) : rc;
}
