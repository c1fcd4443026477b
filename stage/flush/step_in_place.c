/* Writing into a file that others can see, and finding out how far that got.
 *
 * Nothing at the origin says who has written what. So before each piece, the sums that the changed
 * ranges can have from then on are stored. A file with one of those holds only old bytes and ours.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/in_place.h"
#include "stage/flush/step.h"
#include "util/digest.h"

/* The sum of old bytes that lie in one page. */
struct old_part {
    uint64_t offset, sum;
};

struct editor {
    struct flush_op *op;
    struct in_place *in_place;
    struct origin_source body;
    struct old_part *old;
    size_t old_count, old_passed;
    bool started;
};

static uint64_t page_end(uint64_t offset, uint64_t limit)
{
    return MIN(limit, (offset / EDIT_PAGE + 1) * EDIT_PAGE);
}

static void store_record(struct flush_op *op)
{
    const struct progress_record *record = &op->in_place->record;

    LOCKED(op->flusher->core);
    op->intent.published = PROGRESS_IN_PLACE;
    blob_put(op->flusher->cache, BLOB_INTENT, op->ino, &op->intent, sizeof op->intent);
    blob_put(op->flusher->cache, BLOB_PROGRESS, op->ino, record,
             (const char *)&record->sums[record->count] - (const char *)record);
}

static int take_old_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct editor *editor = context;

    for (uint64_t at = offset, end; at < offset + size; at = end) {
        size_t count = editor->old_count++;

        end = page_end(at, offset + size);
        if (powerof2(count))
            editor->old = must(reallocarray(editor->old, 2 * count + 1, sizeof *editor->old));
        editor->old[count] =
            (struct old_part){at, digest_sum((const char *)bytes + (at - offset), end - at, at)};
        editor->in_place->record.sums[0] += editor->old[count].sum;
    }
    editor->op->transfer.progressed = clock_now();
    return 0;
}

/* Growth destroys nothing, so it is not worth reading a large file again. */
static int starting(void *context, const struct version *before)
{
    struct editor *editor = context;
    struct flush_op *op = editor->op;
    bool grows = !editor->old_count && editor->in_place->record.keep == before->size;
    int rc = snapshot_error(op->snapshot);

    if (!rc && op->intent.replaced && !(grows && before->size > FETCHED_BEFORE_CHANGE))
        rc = step_check_digest(op->flusher->core->config.origin, op, op->claim.to, before);
    if (rc && op->intent.replaced)
        return rc;
    op->intent.expected = *before;
    editor->started = true;
    store_record(op);
    return rc;
}

static int read_piece(void *context, void *buffer, size_t size, uint64_t offset)
{
    struct editor *editor = context;
    struct progress_record *record = &editor->in_place->record;
    int rc = editor->body.read(editor->body.context, buffer, size, offset);

    if (rc)
        return rc;
    uint64_t sum = record->sums[0] = record->sums[record->count - 1];
    record->count = 1;
    for (uint64_t at = offset, end; at < offset + size; at = end) {
        end = page_end(at, offset + size);
        sum += digest_sum((char *)buffer + (at - offset), end - at, at);
        while (editor->old_passed < editor->old_count &&
               editor->old[editor->old_passed].offset < end)
            sum -= editor->old[editor->old_passed++].sum;
        record->sums[record->count++] = sum;
    }
    record->start = offset;
    record->end = offset + size;
    record->pieces++;
    store_record(editor->op);
    return 0;
}

/* A hole in the body may lie over old bytes, but not past those that are kept. */
static bool find_change(void *context, uint64_t offset, uint64_t *start, uint64_t *end)
{
    const struct editor *editor = context;
    const struct in_place *in_place = editor->in_place;
    size_t low = 0, high = in_place->range_count - 1;

    while (low < high) {
        size_t middle = (low + high) / 2;
        if (in_place->ranges[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    offset = MAX(offset, in_place->ranges[low].start);
    if (offset >= in_place->record.keep)
        return offset < editor->body.size &&
               editor->body.data(editor->body.context, offset, start, end);
    *start = offset;
    *end = MIN(in_place->ranges[low].end, in_place->record.keep);
    return true;
}

/* Whether the body still begins with the bytes that the origin has. */
static bool prefix_holds(const struct editor *editor)
{
    const struct origin_source *body = &editor->body;
    const uint64_t size = editor->op->intent.sent;
    auto_free char *buffer = must(malloc(MIN(size + 1, TRAFFIC_PIECE_MAX)));

    for (uint64_t at = 0, start, end;
         at < size && body->data(body->context, at, &start, &end) && start < size;) {
        at = MIN(MIN(end, size), start + TRAFFIC_PIECE_MAX);
        if (body->read(body->context, buffer, at - start, start))
            return false;
    }
    return snapshot_tally(editor->op->snapshot) == editor->in_place->prefix;
}

/* A fetch fails if the version changes under it, so a reader would never get its turn beside a
 * writer that keeps syncing. */
static int await_fetch(void *context, struct call *call)
{
    const struct flush_op *op = context;

    LOCKED(op->flusher->core);
    struct fill *fill = TAKE_AS(call->ino, op->ino) ? NULL : fill_oldest(op->file);
    return fill ? call_park(op->flusher->core, call, &fill->waiters, clock_now() + SECOND) : 0;
}

/* Probing */

struct finding {
    uint64_t sum;
    struct origin_source body;
    bool compared; /* with the body, and no different so far */
    bool lossy;    /* writes have failed, so any of them may have left zeros */
};

static int examine(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct finding *finding = context;
    auto_free char *ours = must(malloc(size + 1));
    const char *found = bytes;

    finding->sum += digest_sum(bytes, size, offset);
    finding->compared = finding->compared && offset + size <= finding->body.size &&
                        !finding->body.read(finding->body.context, ours, size, offset);
    for (size_t i = 0; finding->compared && i < size; i++)
        finding->compared = found[i] == ours[i] || (finding->lossy && !found[i]);
    return 0;
}

/* Whether it has got no further than attributes that move the stamp. No sum covers what it was
 * about to cut off. */
static bool only_restamped(const struct flush_op *op)
{
    return op->intent.taken & (ENTRY_NEW_XATTRS | ENTRY_NEW_ACLS) && !op->in_place->record.pieces &&
           version_same_object(&op->intent.expected, &op->st.version);
}

static int examine_ranges(struct origin *origin, const struct flush_op *op, struct finding *finding)
{
    const struct version *found = &op->st.version;
    const uint64_t end = only_restamped(op) ? op->in_place->record.keep : found->size;
    int rc = 0;

    for (size_t i = 0; !rc && i < op->in_place->range_count; i++) {
        struct range range = op->in_place->ranges[i];
        range.end = MIN(range.end, end);
        if (range.start < range.end)
            rc = origin->ops->read(origin, op->claim.to, found, range.start,
                                   range.end - range.start, examine, finding);
    }
    return rc;
}

/* Whether the edit alone explains the file, given what its ranges hold. */
static bool explains(const struct flush_op *op, const struct finding *finding)
{
    const struct progress_record *record = &op->in_place->record;
    const struct version *before = &op->intent.expected, *found = &op->st.version;

    for (size_t i = record->pieces <= 1; i < record->count; i++)
        if (record->sums[i] == finding->sum)
            return true;
    if (finding->compared && found->size > before->size)
        return true;
    /* None of its bytes has arrived, so only its other requests can have made a new version. */
    return record->sums[0] == finding->sum &&
           (found->size != before->size || version_same_object(before, found) ||
            (!record->pieces && (found->mtime == record->mtime ||
                                 found->mtime == record->mtime - record->mtime % SECOND)));
}

/* Whether all of it had arrived before somebody else went on from its end. */
static bool was_continued(const struct flush_op *op, const struct finding *finding)
{
    const struct progress_record *record = &op->in_place->record;

    return record->end == op->intent.bytes.end && record->end > op->intent.expected.size &&
           record->sums[record->count - 1] == finding->sum;
}

/* A file that was only just created may lack its owner and its ACLs, so it is made again. If its id
 * was never stored, it is known by being empty and untouched; no bytes can be lost by that. */
static enum outcome remove_if_just_made(struct origin *origin, struct flush_op *op)
{
    const struct version *made = &op->intent.expected, *found = &op->st.version;
    int rc = 0;

    if (!found->size &&
        (made->mode ? made->id == found->id : found->stamp == (uint64_t)found->mtime))
        rc = origin->ops->remove(origin, op->claim.to, S_IFREG, found);
    if (!rc || rc == -ENOENT || rc == -ESTALE)
        return OUTCOME_UNDONE;
    op->error = op->error ?: rc;
    return OUTCOME_UNCERTAIN;
}

/* Where times are whole seconds, the version that is adopted needs a digest like any other. */
static int digest_if_unsettled(struct origin *origin, struct flush_op *op)
{
    const struct version *found = &op->st.version;

    if (found->size > FETCHED_BEFORE_CHANGE ||
        !version_unsettled(op->flusher->core, found, clock_wall(), true))
        return 0;
    auto_free struct digest *digest = NEW(struct digest);
    int rc = origin->ops->read(origin, op->claim.to, found, 0, found->size, digest_add, digest);
    op->in_place->digest = rc ? 0 : digest_end(digest);
    return rc;
}

/* Setting no attribute still syncs the file. Our version is over, and the entry will find that. */
static enum outcome adopt_continued(struct origin *origin, struct flush_op *op)
{
    op->error = origin->ops->setattr(origin, op->claim.to, &(struct origin_attrs){.mode = S_IFREG},
                                     &(struct origin_stat){0});
    op->st.version.size = op->intent.bytes.end;
    op->st.version.mtime = op->in_place->record.mtime;
    op->in_place->digest = 0;
    return op->error ? OUTCOME_UNCERTAIN : OUTCOME_DONE;
}

/* What is not ours is left to the next attempt, whose version check finds the conflict. */
static enum outcome probe(struct origin *origin, struct flush_op *op)
{
    const struct in_place *in_place = op->in_place;
    const struct version *before = &op->intent.expected;
    const struct version *found = &op->st.version;
    struct finding finding = {0, snapshot_source(op->snapshot, false, 0),
                              in_place->range_count == 1 && op->intent.sent == before->size,
                              !op->again};
    int rc = origin->ops->stat(origin, op->claim.to, &op->st);

    if (rc == -ENOENT || (!rc && !step_same_type(op, &op->st)))
        return OUTCOME_UNDONE;
    if (!rc && in_place->kind == EDIT_CREATE && (!found->size || !before->mode))
        return remove_if_just_made(origin, op);
    if (!rc && (found->id != before->id || found->size < in_place->record.keep))
        return OUTCOME_UNDONE;
    rc = rc ?: digest_if_unsettled(origin, op) ?: examine_ranges(origin, op, &finding);
    if (rc && rc != -EACCES) {
        op->error = op->error ?: rc == -ESTALE || rc == -ENOENT ? -EAGAIN : rc;
        return OUTCOME_UNCERTAIN;
    }
    if (found->size <= op->intent.bytes.end || only_restamped(op)) {
        /* What cannot be read has only its size to go by. */
        op->redo = rc || explains(op, &finding);
        return op->redo ? OUTCOME_DONE : OUTCOME_UNDONE;
    }
    return rc || op->error || !was_continued(op, &finding) ? OUTCOME_UNDONE
                                                           : adopt_continued(origin, op);
}

enum outcome in_place_probe(struct origin *origin, struct flush_op *op)
{
    op->error = 0;
    return probe(origin, op);
}

static enum outcome conclude_failure(struct origin *origin, struct flush_op *op, int rc)
{
    const struct why detail = *origin_detail();
    const int own = snapshot_error(op->snapshot);

    /* These two say that somebody else has come between, which is no failure. */
    op->error = own ? own : rc == -ESTALE || rc == -ENOENT ? 0 : rc;
    enum outcome outcome = probe(origin, op);
    if (op->error == rc)
        *origin_detail() = detail;
    if (outcome == OUTCOME_UNCERTAIN && op->error == -ECANCELED)
        op->error = -EIO;
    return outcome == OUTCOME_UNDONE && op->error && op->error != -ECANCELED ? OUTCOME_FAILED
                                                                             : outcome;
}

bool in_place_edit(struct origin *origin, struct flush_op *op, enum outcome *outcome)
{
    struct in_place *in_place = op->in_place;
    struct progress_record *record = &in_place->record;
    const bool creates = in_place->kind == EDIT_CREATE;
    struct editor editor = {op, in_place, snapshot_source(op->snapshot, false, 0)};

    op->error = 0;
    if (in_place->unproven && !prefix_holds(&editor))
        return false;
    *record = (struct progress_record){in_place->kind, 1, record->keep, op->attrs.mtime};
    struct origin_edit request = {op->claim.to,
                                  creates ? NULL : &op->intent.replaces,
                                  creates ? op->attrs : step_changed_attrs(op),
                                  {editor.body.size, read_piece, find_change, &editor},
                                  record->keep,
                                  in_place->sync_name,
                                  take_old_bytes,
                                  starting,
                                  &editor};
    if (creates)
        store_record(op);
    else if (snapshot_base(op->snapshot))
        call_blocking(await_fetch, op);
    int rc = origin->ops->edit(origin, &request, &op->st);
    free(editor.old);
    if (!rc || editor.started || (creates && rc != -ESTALE && rc != -ENOENT && rc != -EOPNOTSUPP)) {
        *outcome = rc ? conclude_failure(origin, op, rc) : OUTCOME_DONE;
        return true;
    }
    if (creates) {
        LOCKED(op->flusher->core);
        op->intent.published = PROGRESS_NONE;
        blob_put(op->flusher->cache, BLOB_INTENT, op->ino, &op->intent, sizeof op->intent);
        blob_delete(op->flusher->cache, BLOB_PROGRESS, op->ino);
    }
    /* A file that has gone is made again. */
    op->error = rc == -EOPNOTSUPP || (rc == -ENOENT && !creates) ? 0 : rc;
    *origin_detail()->text = op->error ? *origin_detail()->text : '\0';
    return false;
}
