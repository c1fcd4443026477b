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
    struct kept *first, *end;
    struct audience audience;
    struct output output;
    struct map contents; /* the first record that has each */
};

struct run {
    struct merge *merge;
    struct part *parts;
    size_t count;
    uint64_t done, total;
    bool incomplete;
};

uint32_t merge_author(const struct origin *origin)
{
    return origin_user && origin->can & ORIGIN_OWNERS ? origin_user->uid : geteuid();
}

static bool has_bytes(const struct kept *kept)
{
    return S_ISREG(kept->record->mode) && kept->record->size;
}

static void advance(struct run *run, const char *doing, const struct kept *kept)
{
    run->done += kept->record->kind == RECORD_FILE;
    if (run->merge->progress && kept->record->kind == RECORD_FILE)
        run->merge->progress(run->merge->context, doing, run->done, run->total);
}

/* A merge counts once its part 0 is there, so whoever may read any part must be able to read that.
 */
static void divide(struct run *run)
{
    struct merge *merge = run->merge;

    array_each (kept, merge->kept, merge->count) {
        if (!run->count ||
            memcmp(&run->parts[run->count - 1].audience, &kept->audience, sizeof kept->audience))
            PUSH(run->parts, run->count) = (struct part){kept, .audience = kept->audience};
        run->parts[run->count - 1].end = kept + 1;
        run->total += kept->record->kind == RECORD_FILE;
    }
    if (run->count == 1 || (run->count && run->parts->audience.readers == ALL_READERS))
        return;
    const struct part empty = {.audience = {ALL_READERS, own(merge->batch)->gid}};
    PUSH(run->parts, run->count) = empty;
    run->parts[run->count - 1] = TAKE_AS(run->parts[0], empty);
}

static char *member_path(const struct kept *kept)
{
    return kept->leads ? must(strdup(kept->directory))
                       : path_join(kept->directory, kept->record->name);
}

static const struct kept *first_with_content(const struct part *part, const struct kept *kept)
{
    const struct kept *first = map_get(&part->contents, ref_hash(kept->record->content)).pointer;

    return first && !ref_compare(first->record->content, kept->record->content) ? first : NULL;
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

static int write_record(struct run *run, struct part *part, struct kept *kept, void **bytes)
{
    struct record *record = kept->record;
    const struct kept *first = has_bytes(kept) ? first_with_content(part, kept) : NULL;
    auto_free char *path = member_path(kept), *link = first ? member_path(first) : NULL;
    int rc =
        has_bytes(kept) && !first && !kept->is_ordinary ? load_packed(run->merge, kept, bytes) : 0;

    if (rc < 0)
        return rc;
    advance(run, "writing", kept);
    if (first)
        record->sum = first->record->sum;
    else if (has_bytes(kept) && !*bytes)
        give_up(record);
    else if (has_bytes(kept))
        map_put(&part->contents, ref_hash(record->content))->pointer = kept;
    writer_index(&part->output.writer, record);
    if (record->kind != RECORD_FILE && !kept->leads)
        return 0;
    /* Plain tar would link copies that are no links, or a name to itself. */
    if (first && (!(record->flags & RECORD_LINKED) || !strcmp(link, path)))
        return 0;
    return writer_member(&part->output.writer, path, record, *bytes, link)
               ?: output_drain(&part->output);
}

/* Ordinary files are loaded many at a time, since each takes several requests. */
static int write_some(struct run *run, struct part *part, struct kept **next)
{
    struct kept *files[LOAD_FILES], *end = *next;
    void *bytes[LOAD_FILES] = {0};
    size_t count = 0, used = 0;
    int rc = 0;

    for (uint64_t size = 0; end < part->end && count < LOAD_FILES && size < LOAD_BYTES; end++)
        if (end->is_ordinary && has_bytes(end)) {
            files[count++] = end;
            size += end->record->size;
        }
    if (count)
        run->merge->load(run->merge->context, files, count, bytes);
    for (; *next < end; ++*next) {
        auto_free void *own_bytes = used < count && files[used] == *next ? bytes[used++] : NULL;

        rc = rc ?: write_record(run, part, *next, &own_bytes);
    }
    return rc;
}

static int write_part(struct run *run, struct part *part)
{
    const struct merge *merge = run->merge;
    const struct footer footer = {.id = merge->batch->overlay.archive.footer.id,
                                  .part = part - run->parts,
                                  .parts = run->count,
                                  .depth = merge->batch->snapshot->depth + 1,
                                  .withdrawals = merge->withdrawals};
    int rc = output_open(&part->output, merge->own, part->audience, &footer);

    for (struct kept *next = part->first; next < part->end && !rc;)
        rc = write_some(run, part, &next);
    return rc ?: writer_finish(&part->output.writer, footer, merge->includes, merge->include_count);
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

/* Reads all of it back from the origin. */
static int verify_part(struct run *run, struct part *part)
{
    struct snapshot *alone = snapshot_empty(run->merge->own->store, run->merge->own->top);
    struct archive *archive = archive_new(alone->store, part->output.at, &part->output.st);
    size_t count = 0;

    PUSH(alone->all, alone->count) = archive;
    int rc = archive_open(archive) ?: count_records(archive, &count);
    if (rc == 0 && count != part->output.writer.count)
        rc = archive_fault(archive, "lacks records");
    for (const struct kept *kept = part->first; kept < part->end && !rc; kept++) {
        const struct record *record = kept->record;
        const struct pack_entry entry = {.st.version.size = record->size,
                                         .content = record->content,
                                         .sum = record->sum,
                                         .author = author_of(archive)};

        if (has_bytes(kept) && first_with_content(part, kept) == kept)
            rc = content_read(alone, &entry, 0, record->size, discard, NULL);
        advance(run, "verifying", kept);
    }
    snapshot_unref(alone);
    return rc;
}

static int write_all(struct run *run)
{
    struct merge *merge = run->merge;
    bool counts = false;
    int rc = 0;

    for (size_t i = run->count; i-- && !rc;)
        rc = write_part(run, &run->parts[i]);
    run->done = 0;
    for (size_t i = run->count; i-- && !rc;)
        rc = output_send(&run->parts[i].output) ?: verify_part(run, &run->parts[i]);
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
    while (run.count)
        map_clear(&run.parts[--run.count].contents);
    free(run.parts);
    merge_clear(merge);
    return rc == -EBADMSG ? -EIO : rc ?: run.incomplete;
}

static int merge_packs(struct pack_view *view, struct merge *counts)
{
    struct origin *origin = view->store->origin;
    uint32_t author = merge_author(origin);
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
    struct snapshot *own_packs =
        snapshot_of_author(snapshot, merge_author(snapshot->store->origin));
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

    return rc > 0 ? pack_merge(view) : rc;
}
