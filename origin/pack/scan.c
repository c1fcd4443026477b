/* Reads the indexes of many packs as one, and tells which records have been replaced. */
#include <string.h>
#include <sys/stat.h>

#include "origin/pack/view.h"

void group_clear(struct group *group)
{
    while (group->count)
        free(group->rows[--group->count].record);
    free(group->rows);
    free(group->items);
    *group = (struct group){0};
}

static size_t shelf_seek(const struct shelf *shelf, const char *name)
{
    size_t low = 0, high = shelf->count;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (strcmp(name, shelf->records[middle]->name) > 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct record *shelve(struct overlay *overlay, const struct record *record)
{
    struct map_slot *slot = map_put(&overlay->directories, record->parent ?: UINT64_MAX);
    struct shelf *shelf = slot->pointer = slot->pointer ?: NEW(struct shelf);
    size_t at = shelf_seek(shelf, record->name);

    PUSH(shelf->records, shelf->count) = NULL;
    memmove(shelf->records + at + 1, shelf->records + at, (shelf->count - 1 - at) * sizeof(void *));
    return shelf->records[at] = record_copy(record);
}

struct record *overlay_add(struct overlay *overlay, const struct record *record)
{
    struct record alias;

    overlay->archive.footer.moved |= !!record->moves;
    if (record_alias(record, &alias))
        shelve(overlay, &alias);
    return shelve(overlay, record);
}

void overlay_clear(struct overlay *overlay)
{
    map_each (slot, &overlay->directories) {
        struct shelf *shelf = slot->pointer;

        while (shelf->count)
            free(shelf->records[--shelf->count]);
        free(shelf->records);
        free(shelf);
    }
    map_clear(&overlay->directories);
    steps_forget(&overlay->steps);
}

/* An index, or the overlay's records of the range. */
struct input {
    struct cursor cursor;
    struct record **next, **end;
    struct record **sorted;
};

struct inputs {
    struct range range;
    struct input **heap; /* the least key first */
    size_t count;
};

static void input_free(struct input *input)
{
    cursor_close(&input->cursor);
    free(input->sorted);
    free(input);
}

static void inputs_clear(struct inputs *inputs)
{
    while (inputs->count)
        input_free(inputs->heap[--inputs->count]);
    free(inputs->heap);
}

static bool in_range(const struct range *range, const struct record *record)
{
    if (range->kind == RANGE_ALL)
        return true;
    return record->parent == range->parent &&
           !strncmp(record->name, range->name, strlen(range->name) + (range->kind == RANGE_KEY));
}

static bool is_before(const struct input *a, const struct input *b)
{
    return key_compare(a->cursor.record.parent, a->cursor.record.name, &b->cursor.record) < 0;
}

static void sift_down(struct inputs *inputs, size_t at)
{
    struct input **heap = inputs->heap;

    for (size_t child; (child = 2 * at + 1) < inputs->count; at = child) {
        child += child + 1 < inputs->count && is_before(heap[child + 1], heap[child]);
        if (!is_before(heap[child], heap[at]))
            return;
        heap[child] = TAKE_AS(heap[at], heap[child]);
    }
}

static int input_next(struct input *input)
{
    if (!input->next)
        return cursor_next(&input->cursor);
    if (input->next == input->end)
        return 0;
    input->cursor.record = **input->next++;
    return 1;
}

static int inputs_add(struct inputs *inputs, struct input *input, int rc)
{
    if (rc > 0 && in_range(&inputs->range, &input->cursor.record))
        PUSH(inputs->heap, inputs->count) = input;
    else
        input_free(input);
    return rc < 0 ? rc : 0;
}

static int by_key(const void *left, const void *right)
{
    const struct record *a = *(struct record *const *)left, *b = *(struct record *const *)right;

    return key_compare(a->parent, a->name, b);
}

static void add_overlay(struct inputs *inputs, struct overlay *overlay)
{
    struct input *input = NEW(struct input);
    size_t count = 0;

    if (inputs->range.kind == RANGE_ALL) {
        map_each (slot, &overlay->directories) {
            const struct shelf *shelf = slot->pointer;

            for (size_t i = 0; i < shelf->count; i++)
                PUSH(input->sorted, count) = shelf->records[i];
        }
        if (count) {
            qsort(input->sorted, count, sizeof(void *), by_key);
            input->next = input->sorted;
            input->end = input->sorted + count;
        }
    } else {
        const struct shelf *shelf =
            map_get(&overlay->directories, inputs->range.parent ?: UINT64_MAX).pointer;

        if (shelf) {
            input->next = shelf->records + shelf_seek(shelf, inputs->range.name);
            input->end = shelf->records + shelf->count;
        }
    }
    input->cursor.archive = &overlay->archive;
    inputs_add(inputs, input, input->next ? input_next(input) : 0);
}

static int take_group(struct inputs *inputs, struct group *group)
{
    do {
        struct input *first = inputs->heap[0];

        PUSH(group->rows, group->count) =
            (struct row){record_copy(&first->cursor.record), first->cursor.archive, .showing = -1};
        int rc = input_next(first);
        if (rc < 0)
            return rc;
        if (!rc || !in_range(&inputs->range, &first->cursor.record)) {
            input_free(first);
            inputs->heap[0] = inputs->heap[--inputs->count];
        }
        sift_down(inputs, 0);
    } while (inputs->count && !key_compare(group->rows->record->parent, group->rows->record->name,
                                           &inputs->heap[0]->cursor.record));
    return 0;
}

int scan(const struct snapshot *snapshot, struct overlay *overlay, struct range range,
         group_fn *each, void *context)
{
    __attribute__((cleanup(inputs_clear))) struct inputs inputs = {range};
    uint64_t hash = archive_key_hash(range.parent, range.kind == RANGE_KEY ? range.name : NULL);
    int rc = 0;

    for (size_t i = 0; i < snapshot->active_count && !rc; i++) {
        if (range.kind != RANGE_ALL && !archive_may_have(snapshot->active[i], hash))
            continue;
        struct input *input = NEW(struct input);
        rc = inputs_add(&inputs, input,
                        cursor_seek(&input->cursor, snapshot->active[i], range.parent, range.name));
    }
    if (overlay)
        add_overlay(&inputs, overlay);
    for (size_t i = inputs.count / 2; i--;)
        sift_down(&inputs, i);
    while (!rc && inputs.count) {
        auto_group group = {0};

        rc = take_group(&inputs, &group) ?: each(context, &group);
    }
    return rc;
}

static int keep_group(void *context, struct group *group)
{
    *(struct group *)context = TAKE_AS(*group, (struct group){0});
    return 0;
}

int scan_key(const struct snapshot *snapshot, struct overlay *overlay, uint64_t parent,
             const char *name, struct group *group)
{
    return scan(snapshot, overlay, (struct range){parent, name, RANGE_KEY}, keep_group, group);
}

uint32_t owner_of(const struct record *record, const struct archive *archive)
{
    bool by_root = !author_of(archive) && archive->store->origin->can & ORIGIN_OWNERS;

    return by_root ? record->uid : author_of(archive);
}

/* Copies of one record lie together, a removal first. */
static int by_self(const void *left, const void *right)
{
    const struct row *a = left, *b = right;
    uint32_t ours = author_of(a->archive), theirs = author_of(b->archive);

    return ref_compare(a->record->self, b->record->self)
               ?: (ours > theirs) - (ours < theirs)
               ?: (b->record->kind == RECORD_REMOVAL) - (a->record->kind == RECORD_REMOVAL);
}

static bool may_replace(const struct rights *sticky, const struct row *row, const struct row *old)
{
    uint32_t author = author_of(row->archive);

    return !sticky || !author || author == sticky->uid ||
           author == owner_of(old->record, old->archive);
}

static void apply_replacement(struct group *group, const struct row *row,
                              const struct rights *sticky)
{
    size_t low = 0, high = group->count;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (ref_compare(row->record->replaces, group->rows[middle].record->self) > 0)
            low = middle + 1;
        else
            high = middle;
    }
    for (struct row *old = group->rows + low;
         old < group->rows + group->count && !ref_compare(row->record->replaces, old->record->self);
         old++)
        old->live &= !may_replace(sticky, row, old);
}

/* A merge that has read the record's pack and left the record out had seen it replaced. */
static bool was_dropped(const struct snapshot *snapshot, const struct row *copies, size_t count)
{
    for (size_t i = 0; i < snapshot->merged_count; i++) {
        const struct archive *merged = snapshot->merged[i];
        bool dropped = author_of(merged) == author_of(copies->archive) &&
                       archive_includes(merged, copies->record->self.pack);

        for (size_t j = 0; j < count && dropped; j++)
            dropped = copies[j].archive->footer.id != merged->footer.id;
        if (dropped)
            return true;
    }
    return false;
}

static bool is_later(const struct record *a, const struct record *b)
{
    if ((a->flags ^ b->flags) & RECORD_IMPLIED)
        return b->flags & RECORD_IMPLIED;
    return a->written != b->written ? a->written > b->written : ref_compare(a->self, b->self) > 0;
}

/* Of the files in packs of format 1 the latest counts, and likewise of their directories. */
static void apply_clocks(struct group *group, const struct rights *sticky, unsigned kind)
{
    const struct row *latest = NULL;

    for (int pass = 0; pass < 2; pass++)
        array_each (row, group->rows, group->count) {
            if (!row->live || !(row->record->flags & RECORD_BY_CLOCK) || row->record->kind != kind)
                continue;
            if (!pass && (!latest || is_later(row->record, latest->record)))
                latest = row;
            if (pass && latest && row != latest &&
                (kind == RECORD_FILE ? may_replace(sticky, latest, row)
                                     : author_of(latest->archive) == author_of(row->archive)))
                row->live = false;
        }
}

void group_settle(const struct snapshot *snapshot, struct group *group, const struct rights *sticky)
{
    struct row *rows = group->rows;

    if (group->count > 1)
        qsort(rows, group->count, sizeof *rows, by_self);
    for (size_t i = 0, end; i < group->count; i = end) {
        for (end = i + 1; end < group->count &&
                          !ref_compare(rows[i].record->self, rows[end].record->self) &&
                          author_of(rows[i].archive) == author_of(rows[end].archive);)
            rows[end++].live = false;
        rows[i].live =
            rows[i].record->kind < RECORD_REMOVAL && !was_dropped(snapshot, rows + i, end - i);
    }
    apply_clocks(group, sticky, RECORD_FILE);
    apply_clocks(group, sticky, RECORD_DIRECTORY);
    for (size_t i = 0; i < group->count; i++)
        if (rows[i].record->replaces.pack)
            apply_replacement(group, &rows[i], sticky);
}
