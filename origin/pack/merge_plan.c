/* What a merge keeps, who may read each record, and in which order the members lie. It looks at one
 * user's records alone, key by key, so it keeps even what no view shows at present.
 */
#include <string.h>

#include "origin/pack/merge.h"
#include "util/text.h"

#define PLACE_BITS 30

struct directory {
    uint32_t rank; /* by path */
    const struct record *record;
    uint32_t mode; /* what all of its records allow */
    bool holds_something;
    bool visiting;
    /* Once it has been visited. */
    char *path;
    struct audience audience; /* of its names */
    bool certain;             /* its mode is known, and so is that of each above it */
};

static int by_number(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

    return (a > b) - (a < b);
}

static void gather_includes(struct merge *merge)
{
    size_t kept = 0;

    for (size_t i = 0; i < merge->own->active_count; i++) {
        const struct archive *archive = merge->own->active[i];

        PUSH(merge->includes, merge->include_count) = archive->footer.id;
        for (size_t j = 0; j < archive->footer.include_count; j++)
            PUSH(merge->includes, merge->include_count) = archive->includes[j];
        merge->needed |= archive->footer.id != merge->own->active[0]->footer.id ||
                         archive->footer.format != PACK_FORMAT ||
                         (archive->footer.withdrawals && !archive->footer.include_count);
        merge->withdrawals += archive->footer.part ? 0 : archive->footer.withdrawals;
    }
    for (size_t i = 0; i < merge->own->count; i++)
        merge->needed |= snapshot_covers(merge->own, merge->own->all[i]);
    if (merge->include_count)
        qsort(merge->includes, merge->include_count, sizeof *merge->includes, by_number);
    for (size_t i = 0; i < merge->include_count; i++)
        if (!kept || merge->includes[kept - 1] != merge->includes[i])
            merge->includes[kept++] = merge->includes[i];
    merge->include_count = kept;
}

/* Whether a record replaces one that the merge will not take away. */
static bool reaches_outside(const struct merge *merge, const struct record *record)
{
    const uint64_t pack = record->replaces.pack;

    return pack && pack != merge->batch->overlay.archive.footer.id &&
           !(merge->include_count &&
             bsearch(&pack, merge->includes, merge->include_count, sizeof pack, by_number));
}

static struct directory *directory_with(struct merge *merge, uint64_t id)
{
    struct map_slot *slot = map_put(&merge->directories, id ?: UINT64_MAX);

    return slot->pointer = slot->pointer ?: NEW(struct directory);
}

static void note_directory(struct merge *merge, const struct record *record)
{
    struct directory *directory = directory_with(merge, record->object);
    const struct record *known = directory->record;

    if (known && known->kind == record->kind)
        directory->mode &= record->mode;
    else if (!known || record->kind == RECORD_DIRECTORY)
        directory->mode = record->mode;
    if (!known || (known->kind == record->kind ? record->moves > known->moves
                                               : record->kind == RECORD_DIRECTORY))
        directory->record = record;
}

/* One anchor stands for all of a directory's. It gets a new number, since a removal that is still
 * on its way may have seen only some of them. */
static bool is_spare_anchor(const struct group *group, const struct row *row)
{
    for (const struct row *other = row + 1; other < group->rows + group->count; other++)
        if (other->live && other->record->kind == RECORD_ANCHOR &&
            other->record->object == row->record->object) {
            other->record->mode &= row->record->mode;
            return true;
        }
    return false;
}

/* Gives the records of a key that stay, which remain the group's. For now, the audience of each is
 * that of the archive that it comes from. */
static struct kept *choose(struct merge *merge, struct group *group, size_t *count)
{
    struct pack_ref previous = {0};
    struct kept *kept = NULL;
    uint32_t readers = ALL_READERS;

    *count = 0;
    if (*group->rows->record->name == '/')
        return NULL;
    group_settle(merge->own, group, NULL);
    array_each (row, group->rows, group->count) {
        const struct version *source = &row->archive->st.version;
        const struct record *record = row->record;
        bool is_copy = !ref_compare(record->self, TAKE_AS(previous, record->self));
        bool is_new = row->archive == &merge->batch->overlay.archive;

        merge->needed |= is_new || (!row->live && !reaches_outside(merge, record));
        if (row->live ? record->kind == RECORD_ANCHOR && is_spare_anchor(group, row)
                      : is_copy || !reaches_outside(merge, record))
            continue;
        if (!row->live) {
            merge->needed |= record->kind != RECORD_REMOVAL;
            *row->record = (struct record){record->parent, record->name, .kind = RECORD_REMOVAL,
                                           .self = record->self, .replaces = record->replaces};
        }
        if (S_ISREG(record->mode))
            readers &= record->mode;
        PUSH(kept, *count) =
            (struct kept){row->record, NULL, {source->mode & ALL_READERS, source->gid}};
    }
    /* Records that are shown as one file have the permissions that all of them allow. */
    for (size_t i = 0; *count > 1 && i < *count; i++)
        if (S_ISREG(kept[i].record->mode)) {
            kept[i].audience.readers &= readers;
            kept[i].is_bound = true;
        }
    return kept;
}

static int find_directories(void *context, struct group *group)
{
    struct merge *merge = context;
    size_t count;
    auto_free struct kept *chosen = choose(merge, group, &count);

    array_each (kept, chosen, count) {
        directory_with(merge, kept->record->parent)->holds_something |=
            kept->record->kind <= RECORD_DIRECTORY;
        if (!record_is_directory(kept->record))
            continue;
        if (kept->record->kind == RECORD_ANCHOR)
            kept->record->self = batch_next_ref(merge->batch);
        kept->record = record_copy(kept->record);
        note_directory(merge, kept->record);
        PUSH(merge->kept, merge->count) = *kept;
    }
    return 0;
}

static void drop_idle_anchors(struct merge *merge)
{
    size_t kept = 0;

    for (bool changed = true; TAKE_AS(changed, false);)
        for (size_t i = 0; i < merge->count; i++) {
            const struct record *record = merge->kept[i].record;

            if (record->kind == RECORD_ANCHOR &&
                directory_with(merge, record->object)->holds_something)
                changed |= !TAKE_AS(directory_with(merge, record->parent)->holds_something, true);
        }
    for (size_t i = 0; i < merge->count; i++) {
        struct record *record = merge->kept[i].record;
        struct directory *directory =
            record->kind == RECORD_ANCHOR ? directory_with(merge, record->object) : NULL;

        if (!directory || directory->holds_something) {
            merge->kept[kept++] = merge->kept[i];
            continue;
        }
        directory->record = directory->record == record ? NULL : directory->record;
        free(record);
    }
    merge->count = kept;
}

static struct audience common(struct audience a, struct audience b)
{
    if (a.readers == ALL_READERS || b.readers == ALL_READERS)
        return a.readers == ALL_READERS ? b : a;
    return (struct audience){a.gid == b.gid ? a.readers & b.readers & S_IRGRP : 0, a.gid};
}

static struct audience audience_of(uint32_t mode, uint32_t gid)
{
    return (struct audience){readers_of(mode, gid, gid), gid};
}

static const struct directory *visit(struct merge *merge, uint64_t id, unsigned depth)
{
    static const struct directory top = {0, .path = (char *)"", {ALL_READERS}, true};
    static const struct directory unknown = {1, .path = (char *)"lost+found", {ALL_READERS}};
    struct directory *directory = map_get(&merge->directories, id).pointer;

    if (id == TOP_ID)
        return &top;
    if (directory && directory->path)
        return directory;
    if (!directory || !directory->record || directory->visiting || depth > PATH_MAX)
        return &unknown;
    directory->visiting = true;
    const struct record *record = directory->record;
    const struct directory *parent = visit(merge, record->parent, depth + 1);
    directory->path = path_join(parent->path, record->name);
    directory->audience = common(parent->audience, audience_of(directory->mode, record->gid));
    directory->certain =
        parent->certain && record->kind == RECORD_DIRECTORY && !(record->flags & RECORD_IMPLIED);
    return directory;
}

static struct audience choose_audience(struct merge *merge, const struct kept *kept)
{
    const struct snapshot *whole = merge->batch->snapshot;
    const bool shared = whole->guests || merge->own->count < whole->count;
    const struct record *record = kept->record;
    const struct directory *parent = visit(merge, record->parent, 0);
    const struct audience source = kept->audience;
    struct audience audience = parent->audience;

    if (S_ISREG(record->mode))
        audience = common(audience, audience_of(record->mode, record->gid));
    if (!merge->may_widen || !parent->certain || kept->is_bound || record->kind == RECORD_REMOVAL ||
        record->flags & RECORD_BY_CLOCK)
        audience = common(audience, audience_of(source.readers, source.gid));
    /* In another user's directory, the archive's group is what gives the right to write. */
    if (audience.readers != S_IRGRP)
        audience.gid = shared ? source.gid : own(merge->batch)->gid;
    if (!(merge->own->store->origin->can & ORIGIN_MODES))
        audience = (struct audience){source.readers, own(merge->batch)->gid};
    else if (record->kind != RECORD_ANCHOR)
        merge->needed |= audience.readers != source.readers;
    return audience;
}

/* A directory comes directly before all that is below it. */
static int compare_paths(const char *a, const char *b)
{
    if (a == b)
        return 0;
    for (; *a && *a == *b; a++)
        b++;
    return (*a == '/' ? 1
            : *a      ? (unsigned char)*a + 1
                      : 0) -
           (*b == '/' ? 1
            : *b      ? (unsigned char)*b + 1
                      : 0);
}

static int by_path(const void *left, const void *right)
{
    return compare_paths((*(struct directory *const *)left)->path,
                         (*(struct directory *const *)right)->path);
}

static void rank_directories(struct merge *merge)
{
    auto_free struct directory **all = NULL;
    size_t count = 0;

    map_each (slot, &merge->directories)
        if (visit(merge, slot->key, 0) == slot->pointer)
            PUSH(all, count) = slot->pointer;
    if (count)
        qsort(all, count, sizeof(void *), by_path);
    merge->by_path = must(calloc(count + 2, sizeof(void *)));
    merge->by_path[0] = visit(merge, TOP_ID, 0);
    merge->by_path[1] = visit(merge, 0, 0);
    for (size_t i = 0; i < count; i++) {
        all[i]->rank = i + 2;
        merge->by_path[i + 2] = all[i];
    }
}

/* More readers give a greater number, of 34 bits. */
static uint64_t audience_number(struct audience audience)
{
    return (uint64_t)(!!(audience.readers & S_IRGRP) << 1 | !!(audience.readers & S_IROTH)) << 32 |
           audience.gid;
}

static struct audience audience_with(uint64_t number)
{
    return (struct audience){(number >> 33 ? S_IRGRP : 0) | (number >> 32 & 1 ? S_IROTH : 0),
                             number};
}

static void note_audience(struct merge *merge, struct audience audience)
{
    const uint64_t number = audience_number(audience);
    size_t at = 0;

    while (at < merge->audience_count && audience_number(merge->audiences[at]) > number)
        at++;
    if (at < merge->audience_count && audience_number(merge->audiences[at]) == number)
        return;
    PUSH(merge->audiences, merge->audience_count) = audience;
    memmove(merge->audiences + at + 1, merge->audiences + at,
            (merge->audience_count - 1 - at) * sizeof audience);
    merge->audiences[at] = audience;
}

/* To be sorted as a member, a record has its place for a parent, and its parent for an offset. */
static int place(struct merge *merge, const struct kept *kept)
{
    struct record record = *kept->record;
    const struct audience audience = choose_audience(merge, kept);
    const bool leads =
        record.kind == RECORD_DIRECTORY && visit(merge, record.object, 0)->record == kept->record;
    const uint32_t rank = visit(merge, leads ? record.object : record.parent, 0)->rank;

    note_audience(merge, audience);
    merge->files += record.kind == RECORD_FILE;
    record.offset = record.parent;
    record.parent = audience_number(audience) << PLACE_BITS | rank << 1 | !leads;
    return sorter_add(&merge->members, &record);
}

static int place_files(void *context, struct group *group)
{
    size_t count;
    auto_free struct kept *chosen = choose(context, group, &count);
    int rc = 0;

    for (size_t i = 0; i < count && !rc; i++)
        rc = record_is_directory(chosen[i].record) ? 0 : place(context, &chosen[i]);
    return rc;
}

int merge_plan(struct merge *merge)
{
    const struct snapshot *whole = merge->batch->snapshot;
    const struct range all = {0, "", RANGE_ALL};

    if (whole->fault)
        return why_set(origin_detail(), -EIO, "%s", whole->fault);
    merge->own = snapshot_of_author(whole, own(merge->batch)->uid);
    merge->may_widen &= merge->own->count == whole->count;
    gather_includes(merge);
    int rc = scan(merge->own, &merge->batch->overlay, all, find_directories, merge);
    if (rc < 0)
        return rc;
    drop_idle_anchors(merge);
    rank_directories(merge);
    for (size_t i = 0; i < merge->count && !rc; i++)
        rc = place(merge, &merge->kept[i]);
    return rc ?: scan(merge->own, &merge->batch->overlay, all, place_files, merge);
}

struct giving {
    const struct merge *merge;
    kept_fn *each;
    void *context;
};

static int give(void *context, const struct record *placed)
{
    const struct giving *giving = context;
    const struct merge *merge = giving->merge;
    const uint32_t where = placed->parent & ((1U << PLACE_BITS) - 1);
    struct record record = *placed;

    record.parent = TAKE_AS(record.offset, 0);
    const struct kept kept = {
        &record, merge->by_path[where >> 1]->path, audience_with(placed->parent >> PLACE_BITS),
        record.self.pack == merge->batch->overlay.archive.footer.id, .leads = !(where & 1)};
    return giving->each(giving->context, &kept);
}

int merge_each(struct merge *merge, kept_fn *each, void *context)
{
    return sorter_each(&merge->members, give, &(struct giving){merge, each, context});
}

void merge_clear(struct merge *merge)
{
    map_each (slot, &merge->directories) {
        free(((struct directory *)slot->pointer)->path);
        free(slot->pointer);
    }
    map_clear(&merge->directories);
    while (merge->count)
        free(merge->kept[--merge->count].record);
    free(TAKE(merge->kept));
    free(TAKE(merge->by_path));
    sorter_clear(&merge->members);
    free(TAKE(merge->audiences));
    free(TAKE(merge->includes));
    merge->audience_count = merge->include_count = 0;
    snapshot_unref(TAKE(merge->own));
}
