/* Only their owners can change other users' packs. So a change is refused if it would close
 * something that such a pack goes on showing to others, or take from the pack the right by which
 * its records count.
 */
#include <sys/stat.h>

#include "origin/pack/batch.h"

enum harm {
    HARM_NONE,
    HARM_STICKY, /* it may no longer replace what is another's in the directory */
    HARM_WRITE,  /* nor change any name there */
    HARM_ALL,    /* nor below it; or it lets others read what is closed to them */
};

struct closing {
    struct map harms; /* by archive */
    bool below;       /* of the directory that is closed */
    const struct walk *walk;
    const struct archive *harmed;
};

/* Where something lies: below the first `depth` steps of a walk, with rights of its own. */
struct position {
    const struct walk *walk;
    size_t depth;
    struct rights rights;
};

static uint32_t readers_at(const struct position *at, const struct archive *archive)
{
    uint32_t readers = readers_of(at->rights.mode, at->rights.gid, archive->st.version.gid);

    for (const struct step *step = at->walk->steps + 1; step < at->walk->steps + at->depth; step++)
        readers &= readers_of(step->rights.mode, step->rights.gid, archive->st.version.gid);
    return readers;
}

static bool exposes(const struct archive *archive, const struct position *before,
                    const struct position *after)
{
    return archive->st.version.mode & readers_at(before, archive) & ~readers_at(after, archive);
}

static bool reaches(const struct position *at, const struct archive *archive)
{
    for (size_t i = 1; i < at->depth; i++)
        if (!rights_grant(&at->walk->steps[i].rights, archive, S_IXOTH))
            return false;
    return rights_grant(&at->rights, archive, S_IXOTH);
}

static enum harm harm_to(const struct archive *archive, const struct position *before,
                         const struct position *after)
{
    if (exposes(archive, before, after))
        return HARM_ALL;
    if (!author_of(archive) || !reaches(before, archive))
        return HARM_NONE;
    if (!reaches(after, archive))
        return HARM_ALL;
    if (!rights_grant(&before->rights, archive, S_IWOTH))
        return HARM_NONE;
    if (!rights_grant(&after->rights, archive, S_IWOTH))
        return HARM_WRITE;
    return after->rights.mode & ~before->rights.mode & S_ISVTX ? HARM_STICKY : HARM_NONE;
}

static bool replaces_anothers(const struct group *group, const struct row *row)
{
    array_each (old, group->rows, group->count)
        if (!ref_compare(old->record->self, row->record->replaces) &&
            author_of(old->archive) != author_of(row->archive))
            return true;
    return false;
}

static int find_harmed(void *context, struct group *group)
{
    struct closing *closing = context;

    array_each (row, group->rows, group->count) {
        const enum harm harm = map_get(&closing->harms, (uintptr_t)row->archive).number;
        const enum harm enough = closing->below                  ? HARM_ALL
                                 : replaces_anothers(group, row) ? HARM_STICKY
                                                                 : HARM_WRITE;

        if (harm >= enough && row->record->kind != RECORD_ANCHOR && *row->record->name != '/' &&
            walk_allows(closing->walk, row->archive)) {
            closing->harmed = row->archive;
            return 1;
        }
    }
    return 0;
}

static int search(struct closing *closing, struct walk *walk);

static int search_item(void *context, struct walk *walk, const struct group *group,
                       const struct item *item)
{
    struct closing *closing = context;

    if (!record_is_directory(&item->record))
        return 0;
    closing->below = true;
    int rc = walk_enter(walk, group, item) ?: search(closing, walk);
    walk_leave(walk);
    return rc;
}

static int search(struct closing *closing, struct walk *walk)
{
    const struct range names = {walk->steps[walk->depth - 1].id, "", RANGE_PREFIX};

    return scan(walk->snapshot, NULL, names, find_harmed, closing)
               ?: walk_list(walk, search_item, closing);
}

static int check_directory(struct spot *spot, const struct position *after, uint32_t user,
                           struct closing *closing)
{
    const struct snapshot *snapshot = spot->walk.snapshot;
    int rc = walk_enter(&spot->walk, &spot->group, spot->item);
    const struct position before = {&spot->walk, spot->walk.depth - 1, directory_of(spot)->rights};

    for (size_t i = 0; i < snapshot->count && !rc; i++) {
        const struct archive *archive = snapshot->all[i];
        enum harm harm = author_of(archive) == user ? HARM_NONE : harm_to(archive, &before, after);

        /* Its owner would miss files in a directory that is still open to them. */
        if (archive->unreadable && harm == HARM_WRITE)
            closing->harmed = archive;
        else if (harm && !archive->unreadable)
            map_put(&closing->harms, (uintptr_t)archive)->number = harm;
    }
    if (!rc && !closing->harmed && closing->harms.count)
        rc = search(closing, &spot->walk);
    walk_leave(&spot->walk);
    map_clear(&closing->harms);
    return rc;
}

static void check_file(const struct spot *spot, const struct position *after, uint32_t user,
                       struct closing *closing)
{
    const struct record *shown = &spot->item->record;
    const struct position before = {
        &spot->walk, spot->walk.depth, {shown->mode, shown->uid, shown->gid}};

    array_each (row, spot->group.rows, spot->group.count)
        if (author_of(row->archive) != user && S_ISREG(row->record->mode) &&
            row->record->object == shown->object && exposes(row->archive, &before, after))
            closing->harmed = row->archive;
}

int spot_may_close(struct spot *spot, const struct spot *to, const struct record *record,
                   uint32_t user)
{
    const struct position after = {
        &to->walk, to->walk.depth, {record->mode, record->uid, record->gid}};
    struct closing closing = {.walk = &spot->walk};
    int rc = 0;

    if (!(spot->walk.snapshot->store->origin->can & ORIGIN_OWNERS) ||
        !snapshot_has_others(spot->walk.snapshot, user))
        return 0;
    if (record_is_directory(record))
        rc = check_directory(spot, &after, user, &closing);
    else
        check_file(spot, &after, user, &closing);
    if (!closing.harmed)
        return rc;
    return why_set(origin_detail(), -EPERM,
                   "it cannot be closed, as the pack %s of uid %u %s files of it; undo the change, "
                   "and make it on a copy",
                   closing.harmed->path, author_of(closing.harmed),
                   closing.harmed->unreadable ? "may hold" : "holds");
}

struct question {
    const char *path;
    const struct version *version;
    uint32_t user;
};

static int ask(void *context, struct snapshot *snapshot)
{
    const struct question *question = context;
    auto_spot spot = {question->path, {snapshot}};
    int rc = walk_path(&spot.walk, spot.path, &spot.group, &spot.item);

    if (rc < 0 || !spot.item)
        return rc ?: -ENOENT;
    struct record record = spot.item->record;
    record.mode = question->version->mode;
    record.uid = question->version->uid;
    record.gid = question->version->gid;
    return spot_may_close(&spot, &spot, &record, question->user);
}

int pack_may_close(struct pack_view *view, const char *path, const struct version *version)
{
    return view_run(view, ask, &(struct question){path, version, own_author(view->store->origin)});
}
