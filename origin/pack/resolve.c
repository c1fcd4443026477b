/* From the records of a key to the names that it shows. Every node that has the same packs comes to
 * the same result.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/pack/view.h"
#include "util/text.h"

#define CONFLICT_DIGITS 8
#define CONFLICT_STEM_MOST (NAME_MAX - (int)sizeof CONFLICT_SUFFIX + 1 - CONFLICT_DIGITS)
#define SEARCHED_MOST 1000

static struct step *here(const struct walk *walk)
{
    return &walk->steps[walk->depth - 1];
}

/* The group of an archive is one that its owner is in. */
bool rights_grant(const struct rights *rights, const struct archive *archive, uint32_t others_bit)
{
    return author_of(archive) == rights->uid || rights->mode & others_bit ||
           (rights->mode & others_bit << 3 && archive->st.version.gid == rights->gid);
}

/* Whoever has put a pack in the top may write there. */
bool walk_allows(const struct walk *walk, const struct archive *archive)
{
    if (walk->depth == 1 || !author_of(archive) || author_of(archive) == here(walk)->rights.uid)
        return true;
    for (size_t i = walk->depth; --i;)
        if (!rights_grant(&walk->steps[i].rights, archive, S_IXOTH))
            return false;
    return rights_grant(&here(walk)->rights, archive, S_IWOTH);
}

static void drop_forbidden(const struct walk *walk, struct group *group)
{
    size_t kept = 0;

    for (size_t i = 0; i < group->count; i++) {
        struct row row = group->rows[i];

        if (walk_allows(walk, row.archive)) {
            group->rows[kept++] = row;
            continue;
        }
        if (row.record->kind != RECORD_ANCHOR && archive_should_warn(row.archive))
            log_warning("the pack %s changes names in %s, where its owner may not write; those "
                        "changes are left out",
                        row.archive->path, here(walk)->path);
        free(row.record);
    }
    group->count = kept;
}

/* The attributes that the archive's owner could have given to a file, and no more readers than the
 * archive has where someone else decides who gets as far as this directory. */
static struct record vouched(const struct walk *walk, const struct row *row)
{
    const struct version *archive = &row->archive->st.version;
    bool has_owners = row->archive->store->origin->can & ORIGIN_OWNERS;
    struct record record = *row->record;

    record.mode &= S_IFMT | ALLPERMS;
    record.uid = owner_of(row->record, row->archive);
    if (!has_owners)
        record.gid = archive->gid;
    if (record.kind == RECORD_FILE && (archive->uid || !has_owners)) {
        if (record.uid != row->record->uid || !has_owners)
            record.mode &= ~S_ISUID;
        if (record.gid != archive->gid || !has_owners)
            record.mode &= ~S_ISGID;
    }
    if (here(walk)->author && here(walk)->author != archive->uid && !(archive->mode & S_IROTH))
        record.mode &= archive->mode & S_IRGRP ? ~S_IRWXO : ~(S_IRWXG | S_IRWXO);
    return record;
}

static bool welcomes(const struct record *directory, const struct archive *archive)
{
    return !author_of(archive) ||
           rights_grant(&(struct rights){directory->mode, directory->uid, directory->gid}, archive,
                        S_IWOTH);
}

/* Whether both can be shown as one. */
static bool agree(const struct item *item, const struct record *record,
                  const struct archive *archive)
{
    const struct record *shown = &item->record;

    if ((shown->mode ^ record->mode) & S_IFMT)
        return false;
    if (record->kind == RECORD_FILE)
        return shown->size == record->size && shown->sum == record->sum &&
               shown->uid == record->uid;
    return shown->object == record->object &&
           (shown->uid == record->uid || record->kind == RECORD_ANCHOR ||
            (shown->flags | record->flags) & RECORD_IMPLIED ||
            (welcomes(shown, archive) && welcomes(record, item->archive)));
}

/* Between users, only the origin's clock can be trusted. */
static bool is_earlier(const struct record *a, const struct archive *in_a, const struct item *b)
{
    if ((a->kind == RECORD_ANCHOR) != (b->record.kind == RECORD_ANCHOR))
        return a->kind != RECORD_ANCHOR;
    if (a->kind == RECORD_ANCHOR && a->object != b->record.object)
        return a->object < b->record.object;
    if (author_of(in_a) != author_of(b->archive) && in_a->st.ctime != b->archive->st.ctime)
        return in_a->st.ctime < b->archive->st.ctime;
    if (record_is_directory(a) != record_is_directory(&b->record))
        return record_is_directory(a);
    if (a->written != b->record.written)
        return a->written < b->record.written;
    return ref_compare(a->self, b->record.self) < 0;
}

/* A permission that either has taken away stays away. */
static void combine(struct item *item, const struct record *record, struct archive *archive)
{
    struct record *shown = &item->record;
    const struct record before = *shown;

    if (record->kind != shown->kind || record->flags & RECORD_IMPLIED)
        return;
    if (before.flags & RECORD_IMPLIED || is_earlier(record, archive, item)) {
        *shown = *record;
        item->archive = archive;
    }
    if (before.flags & RECORD_IMPLIED || before.uid != record->uid)
        return;
    shown->mode = (before.mode & record->mode) | ((before.mode | record->mode) & S_ISVTX);
    if (record_is_directory(record)) {
        shown->mtime = MAX(before.mtime, record->mtime);
        shown->moves = MAX(before.moves, record->moves);
    }
}

static bool is_on_the_way(const struct walk *walk, uint64_t id)
{
    for (size_t i = 0; i < walk->depth; i++)
        if (walk->steps[i].id == id)
            return true;
    return false;
}

/* 1 if a directory's record is where the directory is. */
static int is_in_place(struct walk *walk, const struct group *group, const struct row *row,
                       struct item *item)
{
    struct placement placement;

    if (is_on_the_way(walk, row->record->object))
        return 0;
    int rc = aliases_place(walk, row, &placement);
    if (rc < 0)
        return rc;
    if (placement.elsewhere)
        return 0;
    /* A record that is made from this one must outrank those of the other places. */
    if (placement.contested)
        item->record.moves = placement.moves + 1;
    if (row->record->kind == RECORD_DIRECTORY || placement.named)
        return 1;
    return ++walk->searched > SEARCHED_MOST ? 1 : walk_holds_something(walk, group, item);
}

/* Whether an earlier row has shown that the directory is not here. */
static bool is_ruled_out(const struct group *group, const struct row *row)
{
    for (const struct row *other = row; other-- > group->rows;)
        if (other->live && other->showing < 0 && other->record->kind == row->record->kind &&
            other->record->object == row->record->object &&
            other->record->uid == row->record->uid &&
            author_of(other->archive) == author_of(row->archive))
            return true;
    return false;
}

/* 1 for a rename, link or new attribute that has come too late: its node had not seen the file go,
 * and a merge has dropped the bytes. */
static int row_is_void(const struct snapshot *snapshot, const struct row *row)
{
    return record_borrows(row->record, row->archive)
               ? content_was_dropped(snapshot, author_of(row->archive), row->record->content)
               : 0;
}

static int show(struct walk *walk, struct group *group, struct row *row)
{
    struct item item = {vouched(walk, row), row->archive};
    int dropped = row_is_void(walk->snapshot, row);

    if (dropped)
        return MIN(dropped, 0);
    for (size_t i = 0; i < group->item_count; i++)
        if (agree(&group->items[i], &item.record, row->archive)) {
            combine(&group->items[i], &item.record, row->archive);
            row->showing = i;
            return 0;
        }
    snprintf(item.name, sizeof item.name, "%s", item.record.name);
    int rc = row->record->kind == RECORD_FILE ? 1
             : is_ruled_out(group, row)       ? 0
                                              : is_in_place(walk, group, row, &item);
    if (rc > 0) {
        row->showing = group->item_count;
        PUSH(group->items, group->item_count) = item;
    }
    return MIN(rc, 0);
}

static void name_rivals(struct group *group)
{
    struct item *first = group->items, *end = group->items + group->item_count;

    for (struct item *item = group->items; item < end; item++)
        if (is_earlier(&item->record, item->archive, first))
            first = item;
    first->disputed = true;
    for (struct item *item = group->items; item < end; item++) {
        const struct record *record = &item->record;
        uint64_t hash =
            directory_id(record->kind == RECORD_FILE ? record->sum : record->object, record->name,
                         (uint64_t)record->uid << 32 | (record->mode & S_IFMT));

        item->conflict = item != first;
        if (item->conflict)
            snprintf(item->name, sizeof item->name, "%.*s" CONFLICT_SUFFIX "%08" PRIx32,
                     CONFLICT_STEM_MOST, record->name, (uint32_t)(hash >> 32));
    }
}

static int resolve(struct walk *walk, struct group *group)
{
    const struct rights rights = here(walk)->rights;
    int rc = 0;

    drop_forbidden(walk, group);
    group_settle(walk->snapshot, group, rights.mode & S_ISVTX ? &rights : NULL);
    for (int anchors = 0; anchors < 2; anchors++)
        for (size_t i = 0; i < group->count && !rc; i++)
            if (group->rows[i].live && (group->rows[i].record->kind == RECORD_ANCHOR) == anchors)
                rc = show(walk, group, &group->rows[i]);
    if (group->item_count > 1)
        name_rivals(group);
    return rc;
}

/* Where a directory is an ordinary one too, that says who may write in it. */
static int heed_ordinary(struct snapshot *snapshot, struct step *step)
{
    struct pack_store *store = snapshot->store;
    uint64_t key = text_hash(0, step->path, strlen(step->path)) ?: 1;
    struct origin_stat st;

    pthread_mutex_lock(&store->lock);
    const struct rights *known = map_get(&snapshot->ordinary, key).pointer;
    pthread_mutex_unlock(&store->lock);
    if (!known) {
        int rc = store->origin->ops->stat(store->origin, step->path, &st);

        if (rc < 0 && rc != -ENOENT && rc != -EACCES)
            return rc;
        struct rights *rights = NEW(struct rights);
        if (rc == 0 && S_ISDIR(st.version.mode))
            *rights = (struct rights){st.version.mode, st.version.uid, st.version.gid};
        pthread_mutex_lock(&store->lock);
        struct map_slot *slot = map_put(&snapshot->ordinary, key);
        known = slot->pointer = slot->pointer ?: TAKE(rights);
        pthread_mutex_unlock(&store->lock);
        free(rights);
    }
    step->ordinary = known->mode;
    if (step->ordinary)
        step->rights = *known;
    return 0;
}

int walk_enter(struct walk *walk, const struct group *group, const struct item *item)
{
    const struct record *record = &item->record;
    struct step step = {record_copy(record),
                        path_join(here(walk)->path, item->name),
                        record->object,
                        author_of(item->archive),
                        {record->mode, record->uid, record->gid}};
    int rc = here(walk)->ordinary ? heed_ordinary(walk->snapshot, &step) : 0;

    array_each (row, group->rows, group->count)
        step.anchored |= walk->overlay && row->archive == &walk->overlay->archive && row->live &&
                         row->record->kind == RECORD_ANCHOR && row->record->object == step.id;
    PUSH(walk->steps, walk->depth) = step;
    return rc;
}

void walk_leave(struct walk *walk)
{
    free(here(walk)->record);
    free(here(walk)->path);
    walk->depth--;
}

void walk_clear(struct walk *walk)
{
    while (walk->depth)
        walk_leave(walk);
    free(TAKE(walk->steps));
}

struct listing {
    struct walk *walk;
    item_fn *each;
    void *context;
};

static int list_group(void *context, struct group *group)
{
    const struct listing *listing = context;

    if (*group->rows->record->name == '/')
        return 0;
    int rc = resolve(listing->walk, group);
    for (size_t i = 0; i < group->item_count && !rc; i++)
        rc = listing->each(listing->context, listing->walk, group, &group->items[i]);
    return rc;
}

int walk_list(struct walk *walk, item_fn *each, void *context)
{
    return scan(walk->snapshot, walk->overlay, (struct range){here(walk)->id, "", RANGE_PREFIX},
                list_group, &(struct listing){walk, each, context});
}

static int stop(void *context, struct walk *walk, const struct group *group,
                const struct item *item)
{
    return 1;
}

int walk_holds_something(struct walk *walk, const struct group *group, const struct item *item)
{
    int rc = walk_enter(walk, group, item) ?: walk_list(walk, stop, NULL);

    walk_leave(walk);
    return rc;
}

struct search {
    struct walk *walk;
    const char *name;
    struct group *group;
    const struct item **item;
};

static int search_group(void *context, struct group *group)
{
    const struct search *search = context;
    int rc = resolve(search->walk, group);

    for (size_t i = 0; i < group->item_count && !rc; i++)
        if (!strcmp(group->items[i].name, search->name)) {
            *search->item = &group->items[i];
            group_clear(search->group);
            *search->group = TAKE_AS(*group, (struct group){0});
            return 1;
        }
    return rc;
}

int walk_find(struct walk *walk, const char *name, struct group *group, const struct item **item)
{
    const int stem = (int)strlen(name) - (NAME_MAX - CONFLICT_STEM_MOST);

    *item = NULL;
    if (!name_is_valid(name))
        return strlen(name) > NAME_MAX ? -ENAMETOOLONG : -EINVAL;
    int rc = scan_key(walk->snapshot, walk->overlay, here(walk)->id, name, group)
                 ?: resolve(walk, group);
    for (size_t i = 0; i < group->item_count && !rc; i++)
        if (!group->items[i].conflict)
            *item = &group->items[i];
    if (rc || *item || stem < 1 || strncmp(name + stem, CONFLICT_SUFFIX, strlen(CONFLICT_SUFFIX)))
        return rc;
    auto_free char *start = must(strndup(name, stem));
    struct range range = {here(walk)->id, start,
                          stem < CONFLICT_STEM_MOST ? RANGE_KEY : RANGE_PREFIX};
    rc = scan(walk->snapshot, walk->overlay, range, search_group,
              &(struct search){walk, name, group, item});
    return MIN(rc, 0);
}

int walk_to(struct walk *walk, const char *path, size_t length)
{
    const struct snapshot *snapshot = walk->snapshot;
    auto_free char *copy = must(strndup(path, length));
    uint32_t writer = walk->overlay ? author_of(&walk->overlay->archive) : 0;
    bool by_guest = writer && snapshot_has_others(snapshot, writer);
    int rc = 0;

    walk_clear(walk);
    if (snapshot->fault)
        return why_set(origin_detail(), -EIO, "%s", snapshot->fault);
    PUSH(walk->steps, walk->depth) =
        (struct step){NULL, must(strdup(snapshot->top)), TOP_ID, .rights = snapshot->top_rights,
                      .ordinary = snapshot->guests || by_guest};
    for (char *rest = copy; !rc && rest && *rest;) {
        auto_group group = {0};
        const struct item *item;
        const char *name = strsep(&rest, "/");

        if (steps_recall(walk, name))
            continue;
        rc = walk_find(walk, name, &group, &item);
        if (rc == 0)
            rc = item && record_is_directory(&item->record) ? walk_enter(walk, &group, item)
                                                            : -ENOENT;
        if (rc == 0)
            steps_remember(walk);
    }
    return rc;
}

int walk_path(struct walk *walk, const char *path, struct group *group, const struct item **item)
{
    const char *name = path_name(path);

    *item = NULL;
    return walk_to(walk, path, name - path) ?: walk_find(walk, name, group, item);
}

static int count_links(const struct walk *walk, const struct item *item, uint32_t *count)
{
    auto_group found = {0};
    int rc = aliases_find(walk, item->record.object, &found);
    const struct record *previous = NULL;

    *count = 0;
    array_each (row, found.rows, found.count)
        if (row->record->kind == RECORD_FILE && row->record->sum == item->record.sum &&
            owner_of(row->record, row->archive) == item->record.uid) {
            *count += !previous || key_compare(previous->parent, previous->name, row->record);
            previous = row->record;
        }
    *count = MAX(*count, 1);
    return rc;
}

int walk_entry(const struct walk *walk, const struct item *item, struct pack_entry *entry)
{
    const struct record *record = &item->record;
    struct version version = {record->object, record->size, record->mtime, record->stamp, 1,
                              record->mode,   record->uid,  record->gid};
    int rc = record->flags & RECORD_LINKED ? count_links(walk, item, &version.nlink) : 0;

    if (rc == 0 && entry)
        *entry = (struct pack_entry){.st = {version, .ctime = record->written},
                                     .conflict = item->conflict,
                                     .disputed = item->disputed,
                                     .by_clock = record->flags & RECORD_BY_CLOCK,
                                     .implied = record->flags & RECORD_IMPLIED,
                                     .content = record->content,
                                     .sum = record->sum,
                                     .author = author_of(item->archive)};
    return rc;
}
