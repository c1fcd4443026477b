/* From an object to its names: the links of a file, and where renames have left a directory. */
#include <string.h>

#include "origin/pack/view.h"

#define DEPTH_MOST (PATH_MAX / 2)

static int by_target(const void *left, const void *right)
{
    const struct record *a = ((const struct row *)left)->record;
    const struct record *b = ((const struct row *)right)->record;

    return a->offset != b->offset ? (a->offset < b->offset ? -1 : 1) : strcmp(a->extra, b->extra);
}

int aliases_find(const struct walk *walk, uint64_t object, struct group *found)
{
    auto_group aliases = {0};
    int rc = scan_key(walk->snapshot, walk->overlay, object, ALIAS_NAME, &aliases);

    if (aliases.count)
        qsort(aliases.rows, aliases.count, sizeof *aliases.rows, by_target);
    for (size_t i = 0; i < aliases.count && !rc; i++) {
        const struct record *alias = aliases.rows[i].record;
        auto_group named = {0};
        struct record unused;

        if (i && !by_target(&aliases.rows[i - 1], &aliases.rows[i]))
            continue;
        rc = scan_key(walk->snapshot, walk->overlay, alias->offset, alias->extra, &named);
        group_settle(walk->snapshot, &named, NULL);
        for (struct row *row = named.rows; row < named.rows + named.count; row++)
            if (row->live && row->record->object == object && record_alias(row->record, &unused)) {
                PUSH(found->rows, found->count) = *row;
                row->record = NULL;
            }
    }
    return rc;
}

/* Of the renames that its owner has made, the one that came after most others. */
static const struct record *last_rename(const struct group *found, const uint32_t *owner)
{
    const struct record *last = NULL;

    for (const struct row *row = found->rows; row < found->rows + found->count; row++) {
        const struct record *record = row->record;

        if (record->kind == RECORD_DIRECTORY &&
            (!owner || owner_of(record, row->archive) == *owner) &&
            (!last || record->moves > last->moves ||
             (record->moves == last->moves && ref_compare(record->self, last->self) > 0)))
            last = record;
    }
    return last;
}

/* 1 if the way up from `parent` leads to `id`. */
static int lies_below(const struct walk *walk, uint64_t parent, uint64_t id)
{
    for (unsigned depth = 0; depth < DEPTH_MOST && parent != TOP_ID && parent != id; depth++) {
        auto_group found = {0};
        int rc = aliases_find(walk, parent, &found);

        if (rc < 0 || !found.count)
            return rc;
        parent = (last_rename(&found, NULL) ?: found.rows->record)->parent;
    }
    return parent == id;
}

int aliases_place(const struct walk *walk, const struct row *row, struct placement *placement)
{
    const struct record *record = row->record;
    uint32_t owner = record->kind == RECORD_ANCHOR ? record->uid : owner_of(record, row->archive);
    auto_group found = {0};
    bool anchored_elsewhere = false;

    *placement = (struct placement){0};
    if (!walk->snapshot->moved && !(walk->overlay && walk->overlay->archive.footer.moved))
        return 0;
    int rc = aliases_find(walk, record->object, &found);
    const struct record *last = last_rename(&found, &owner);
    if (rc < 0 || !last)
        return rc;
    for (const struct row *other = found.rows; other < found.rows + found.count; other++)
        anchored_elsewhere |= other->record->kind == RECORD_ANCHOR &&
                              key_compare(last->parent, last->name, other->record);
    rc = anchored_elsewhere ? lies_below(walk, last->parent, record->object) : 0;
    *placement =
        (struct placement){!!key_compare(last->parent, last->name, record), rc > 0, last->moves};
    return rc < 0 ? rc : 0;
}
