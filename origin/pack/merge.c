/* Writes what a merge has planned, verifies it, publishes it, and only then removes the packs that
 * it replaces. A kill at any point leaves packs that show the same files.
 */
#include "origin/pack/merge.h"

#include <string.h>
#include <sys/param.h>

#include "util/text.h"
#include "util/units.h"

#define LOAD_FILES 256
#define LOAD_BYTES (32 * MIB)
#define ROUNDS_MOST 5

struct part {
    struct audience audience;
    struct output output;
};

struct run {
    struct merge *merge;
    struct part *parts;
    size_t count;
    uint64_t written, verified; /* files */
    bool incomplete;

    /* Of the part that is being written */
    struct part *part;
    struct kept waiting[LOAD_FILES];
    size_t waiting_count;
    uint64_t waiting_size;
    struct map linked;   /* the first name of each content that has several */
    struct sorter files; /* in the order in which they lie */
};

static bool has_bytes(const struct kept *kept)
{
    return S_ISREG(kept->record->mode) && kept->record->size;
}

static void advance(const struct run *run, const char *doing, uint64_t done)
{
    if (run->merge->progress)
        run->merge->progress(run->merge->context, doing, done, run->merge->files);
}

/* A merge counts once its part 0 is there, so whoever may read any part must be able to read that.
 */
static void divide(struct run *run)
{
    const struct merge *merge = run->merge;

    if (!merge->audience_count ||
        (merge->audience_count > 1 && merge->audiences->readers != ALL_READERS))
        PUSH(run->parts, run->count) = (struct part){{ALL_READERS, own(merge->batch)->gid}};
    array_each (audience, merge->audiences, merge->audience_count)
        PUSH(run->parts, run->count) = (struct part){*audience};
}

static char *member_path(const struct kept *kept)
{
    return kept->leads ? must(strdup(kept->directory))
                       : path_join(kept->directory, kept->record->name);
}

/* Its name is its whole path. */
static const struct record *first_link(const struct run *run, const struct record *record)
{
    const struct record *first = map_get(&run->linked, ref_hash(record->content)).pointer;

    return record->flags & RECORD_LINKED && first && !ref_compare(first->content, record->content)
               ? first
               : NULL;
}

static void remember_link(struct run *run, struct record record, const char *path)
{
    struct map_slot *slot = map_put(&run->linked, ref_hash(record.content));

    record.name = path;
    slot->pointer = slot->pointer ?: record_copy(&record);
}

static void give_up(struct record *record)
{
    *record = (struct record){record->parent, record->name, .kind = RECORD_REMOVAL,
                              .self = record->self, .replaces = record->replaces};
}

static int load_packed(const struct merge *merge, struct kept *kept, void **bytes)
{
    int rc = content_load(merge->own, kept->record, own(merge->batch)->uid, bytes);
    auto_free char *path = member_path(kept);

    if (rc != -ESTALE)
        return rc;
    rc = content_was_dropped(merge->own, own(merge->batch)->uid, kept->record->content);
    if (!rc)
        log_warning("%s is dropped: the pack that held its bytes is missing", path);
    return MIN(rc, 0);
}

static int write_record(struct run *run, struct kept *kept, void **bytes)
{
    struct writer *writer = &run->part->output.writer;
    struct record *record = kept->record;
    const struct record *first = has_bytes(kept) ? first_link(run, record) : NULL;
    auto_free char *path = member_path(kept);
    int rc =
        has_bytes(kept) && !first && !kept->is_ordinary ? load_packed(run->merge, kept, bytes) : 0;

    if (rc < 0)
        return rc;
    const bool is_file = record->kind == RECORD_FILE;
    if (first)
        record->sum = first->sum;
    else if (has_bytes(kept) && !*bytes)
        give_up(record);
    else if (has_bytes(kept) && record->flags & RECORD_LINKED)
        remember_link(run, *record, path);
    writer_index(writer, record);
    if (is_file) {
        struct record noted = *record;

        noted.parent = ++run->written;
        advance(run, "writing", run->written);
        rc = sorter_add(&run->files, &noted);
    }
    /* Plain tar would link a name to itself. */
    if (rc || (record->kind != RECORD_FILE && !kept->leads) ||
        (first && !strcmp(first->name, path)))
        return rc;
    return writer_member(writer, path, record, *bytes, first ? first->name : NULL);
}

static void drop_waiting(struct run *run)
{
    while (run->waiting_count)
        free(run->waiting[--run->waiting_count].record);
    run->waiting_size = 0;
}

/* Ordinary files are loaded many at a time, since each takes several requests. */
static int write_waiting(struct run *run)
{
    struct kept *files[LOAD_FILES];
    void *bytes[LOAD_FILES] = {0};
    size_t count = 0, used = 0;
    int rc = 0;

    for (size_t i = 0; i < run->waiting_count; i++)
        if (run->waiting[i].is_ordinary && has_bytes(&run->waiting[i]))
            files[count++] = &run->waiting[i];
    if (count)
        run->merge->load(run->merge->context, files, count, bytes);
    for (struct kept *kept = run->waiting; kept < run->waiting + run->waiting_count; kept++) {
        auto_free void *own_bytes = used < count && files[used] == kept ? bytes[used++] : NULL;

        rc = rc ?: write_record(run, kept, &own_bytes);
    }
    drop_waiting(run);
    return rc;
}

static int discard(void *context, const void *bytes, size_t size, uint64_t offset)
{
    return 0;
}

static int count_records(struct archive *archive, size_t *count)
{
    __attribute__((cleanup(cursor_close))) struct cursor cursor = {0};
    int rc = cursor_seek(&cursor, archive, 0, "");

    for (; rc > 0; rc = cursor_next(&cursor))
        ++*count;
    return rc;
}

struct verifying {
    struct run *run;
    const struct snapshot *alone;
};

static int verify_file(void *context, const struct record *record)
{
    const struct verifying *verifying = context;
    const struct pack_entry entry = {.st.version.size = record->size,
                                     .content = record->content,
                                     .sum = record->sum,
                                     .author = author_of(verifying->alone->all[0])};

    advance(verifying->run, "verifying", ++verifying->run->verified);
    return S_ISREG(record->mode)
               ? content_read(verifying->alone, &entry, 0, record->size, discard, NULL)
               : 0;
}

/* Reads all of it back from the origin. */
static int verify_part(struct run *run)
{
    const struct output *output = &run->part->output;
    struct snapshot *alone = snapshot_empty(run->merge->own->store, run->merge->own->top);
    struct archive *archive = archive_new(alone->store, output->at, &output->st);
    size_t count = 0;

    PUSH(alone->all, alone->count) = archive;
    int rc = archive_open(archive) ?: count_records(archive, &count);
    if (rc == 0 && count != output->writer.count)
        rc = archive_fault(archive, "lacks records");
    rc = rc ?: sorter_each(&run->files, verify_file, &(struct verifying){run, alone});
    snapshot_unref(alone);
    return rc;
}

static struct footer footer_of(const struct run *run)
{
    const struct merge *merge = run->merge;

    return (struct footer){.id = merge->batch->overlay.archive.footer.id,
                           .part = run->part - run->parts,
                           .parts = run->count,
                           .depth = merge->batch->snapshot->depth + 1,
                           .withdrawals = merge->withdrawals};
}

static void clear_part(struct run *run)
{
    drop_waiting(run);
    map_each (slot, &run->linked)
        free(slot->pointer);
    map_clear(&run->linked);
    sorter_clear(&run->files);
}

static int end_part(struct run *run)
{
    struct output *output = &run->part->output;
    int rc = write_waiting(run)
                 ?: writer_finish(&output->writer, footer_of(run), run->merge->includes,
                                  run->merge->include_count)
                 ?: output_send(output) ?: verify_part(run);

    clear_part(run);
    return rc;
}

static int next_part(struct run *run)
{
    int rc = run->part ? end_part(run) : 0;

    if (rc < 0)
        return rc;
    run->part = (run->part ?: run->parts + run->count) - 1;
    const struct footer footer = footer_of(run);
    return output_open(&run->part->output, run->merge->own, run->part->audience, &footer);
}

static int take_record(void *context, const struct kept *kept)
{
    struct run *run = context;
    int rc = !run->part || memcmp(&run->part->audience, &kept->audience, sizeof kept->audience)
                 ? next_part(run)
                 : 0;

    if (rc < 0)
        return rc;
    run->waiting[run->waiting_count] = *kept;
    run->waiting[run->waiting_count++].record = record_copy(kept->record);
    run->waiting_size += kept->is_ordinary ? kept->record->size : 0;
    return run->waiting_count < LOAD_FILES && run->waiting_size < LOAD_BYTES ? 0
                                                                             : write_waiting(run);
}

static int write_all(struct run *run)
{
    struct merge *merge = run->merge;
    bool counts = false;
    int rc = merge_each(merge, take_record, run);

    if (rc == 0 && run->part != run->parts)
        rc = next_part(run);
    rc = rc ?: end_part(run);
    clear_part(run);
    if (rc == 0 && merge->publishing)
        rc = merge->publishing(merge->context);
    for (size_t i = run->count; i-- && !rc;) {
        /* A rename that fails may have happened. If not, the next run tidies up. */
        counts = !i;
        rc = output_publish(&run->parts[i].output);
    }
    /* At some origins part 0 gets its name as it is sent, and others may have built on it since. */
    counts |= run->parts->output.may_be_named && rc != -EBADMSG;
    for (size_t i = 0; i < run->count; i++)
        output_close(&run->parts[i].output, counts);
    merge->written += rc ? 0 : run->count;
    return rc;
}

/* 1 if a pack that has come meanwhile needs bytes that only the replaced ones have. */
static int needs_replaced_bytes(const struct snapshot *own_packs, struct archive *archive)
{
    __attribute__((cleanup(cursor_close))) struct cursor cursor = {0};
    int rc = cursor_seek(&cursor, archive, 0, "");

    for (; rc > 0; rc = cursor_next(&cursor)) {
        struct row found;

        if (!record_borrows(&cursor.record, archive))
            continue;
        rc = content_find(own_packs, author_of(archive), cursor.record.content, &found);
        free(found.record);
        if (rc < 0 && rc != -ESTALE)
            return rc;
        if (rc == 0 && snapshot_covers(own_packs, found.archive))
            return 1;
    }
    return rc;
}

static bool has_replaced(const struct snapshot *own_packs)
{
    for (size_t i = 0; i < own_packs->count; i++)
        if (snapshot_covers(own_packs, own_packs->all[i]))
            return true;
    return false;
}

static int replaced_are_needed(const struct snapshot *own_packs)
{
    const size_t count = has_replaced(own_packs) ? own_packs->active_count : 0;
    int rc = 0;

    for (size_t i = 0; i < count && !rc; i++)
        if (!own_packs->active[i]->footer.include_count)
            rc = needs_replaced_bytes(own_packs, own_packs->active[i]);
    return rc;
}

/* Of two merges that have run at once, one may show again what the other has withdrawn. */
static bool merges_disagree(const struct snapshot *own_packs)
{
    for (size_t i = 1; i < own_packs->merged_count; i++)
        if (own_packs->merged[i]->footer.withdrawals != own_packs->merged[0]->footer.withdrawals)
            return true;
    return false;
}

static int remove_replaced(void *context, struct snapshot *snapshot)
{
    struct run *run = context;
    struct merge *merge = run->merge;
    struct origin *origin = snapshot->store->origin;
    struct snapshot *own_packs = snapshot_of_author(snapshot, own(merge->batch)->uid);
    const struct archive ours = {.footer.include_count = merge->include_count,
                                 .includes = merge->includes};
    auto_free struct archive **order = snapshot_removal_order(own_packs);
    int rc = own_packs->fault ? why_set(origin_detail(), -EIO, "%s", own_packs->fault) : 0;

    rc = rc ?: replaced_are_needed(own_packs);
    run->incomplete = rc > 0 || merges_disagree(own_packs);
    for (size_t i = 0; i < own_packs->count && !rc; i++)
        if (archive_includes(&ours, order[i]->footer.id) && snapshot_covers(own_packs, order[i])) {
            rc = origin->ops->remove(origin, order[i]->path, S_IFREG, NULL);
            merge->removed += rc == 0;
            rc = rc == -ENOENT ? 0 : rc;
        }
    snapshot_unref(own_packs);
    return MIN(rc, 0);
}

/* 1 if the packs must be merged once more before the replaced ones can go. */
static int merge_once(struct merge *merge)
{
    struct pack_view *view = merge->batch->view;
    struct run run = {merge};
    int rc = merge_plan(merge);

    if (rc == 0 && merge->needed) {
        divide(&run);
        rc = write_all(&run)
                 ?: pack_view_refresh(view, NULL, NULL)
                 ?: view_run(view, remove_replaced, &run)
                 ?: pack_view_refresh(view, NULL, NULL);
    }
    free(run.parts);
    merge_clear(merge);
    return rc == -EBADMSG ? -EIO : rc ?: run.incomplete;
}

static int merge_packs(struct pack_view *view, struct merge *counts)
{
    struct origin *origin = view->store->origin;
    uint32_t author = own_author(origin);
    int rc = 1;

    for (unsigned round = 0; round < ROUNDS_MOST && (rc > 0 || rc == PACK_GONE); round++) {
        struct merge merge = {.progress = counts->progress, .context = counts->context};

        rc = pack_view_refresh(view, NULL, NULL)
                 ?: batch_gather(view, author, origin_user ? origin_user->gid : getegid(),
                                 &merge.batch);
        if (merge.batch)
            rc = merge_once(&merge);
        pack_batch_free(merge.batch);
        counts->written += merge.written;
        counts->removed += merge.removed;
    }
    if (rc > 0 || rc == PACK_GONE)
        return why_set(origin_detail(), -EBUSY, "the packs keep changing; try again later");
    return rc;
}

int merge_run(struct merge *merge)
{
    int rc = merge_once(merge);

    return rc > 0 ? merge_packs(merge->batch->view, merge) : rc;
}

int pack_merge(struct pack_view *view)
{
    return merge_packs(view, &(struct merge){0});
}

static int is_unsettled(void *context, struct snapshot *snapshot)
{
    const bool withdrawals = *(const bool *)context;

    if (!withdrawals && !has_replaced(snapshot))
        return 0;
    struct snapshot *own_packs = snapshot_of_author(snapshot, own_author(snapshot->store->origin));
    int rc = withdrawals && merges_disagree(own_packs);

    for (size_t i = 0; i < own_packs->count && withdrawals && !rc; i++) {
        const struct footer *footer = &own_packs->all[i]->footer;

        rc = footer->withdrawals && (!footer->include_count || has_replaced(own_packs));
    }
    rc = rc ?: replaced_are_needed(own_packs);
    snapshot_unref(own_packs);
    return rc;
}

int pack_settle(struct pack_view *view, bool withdrawals)
{
    int rc = view_run(view, is_unsettled, &withdrawals);

    return rc > 0 ? pack_merge(view) ?: 1 : rc;
}
