/* The steps that send bytes, and links, which are made like files. */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/in_place.h"
#include "stage/flush/step.h"

#define LOOK_SHARED SECOND

static int announce(struct flush_op *op, const struct version *version, enum progress progress)
{
    struct intent *intent = &op->intent;
    int rc = op->snapshot ? snapshot_error(op->snapshot) : 0;

    if (!rc && intent->replaced && intent->kind != STEP_APPEND)
        rc = step_check_digest(op->flusher->core->config.origin, op, op->claim.to,
                               progress == PROGRESS_IN_PLACE ? version : &intent->replaces);
    if (rc)
        return rc;
    if (version) {
        intent->expected = *version;
        intent->expected.mode = intent->type;
    }
    if (version && progress == PROGRESS_PUBLISHED && intent->kind == STEP_PUT) {
        bool unsettled = op->snapshot && version_unsettled(op->flusher->core, &intent->expected,
                                                           clock_wall(), true);
        intent->expected.nlink = 0;
        intent->expected.stamp = unsettled ? snapshot_digest(op->snapshot) : 0;
    }
    step_record(op, progress);
    return 0;
}

static int publishing(void *op, const struct version *version)
{
    return announce(op, version, PROGRESS_PUBLISHED);
}

static int rewriting(void *op, const struct version *version)
{
    return announce(op, version, PROGRESS_IN_PLACE);
}

static bool is_ours(const struct origin *origin, const struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    const struct version *found = &op->st.version;

    if (!step_same_type(op, &op->st) ||
        (intent->replaced && version_same(&intent->replaces, found)))
        return false;
    if (intent->kind == STEP_LINK)
        return version_same_object(&intent->seen, found);
    if (intent->expected.mode)
        return version_same_object(&intent->expected, found);
    if (!S_ISREG(intent->type))
        return true;
    return found->size == intent->bytes.end &&
           (!found->size || !(origin->can & ORIGIN_MTIMES) || !(op->attrs.set & ORIGIN_SET_MTIME) ||
            found->mtime / SECOND == intent->expected.mtime / SECOND);
}

static enum outcome probe_put(struct origin *origin, struct flush_op *op)
{
    int rc = origin->ops->remove(origin, op->temporary, op->intent.type, NULL);

    if ((!rc || rc == -ENOENT) && origin->ops->abandon)
        rc = origin->ops->abandon(origin, op->claim.to, op->temporary);
    /* A refusal means little if there is nothing to remove. */
    if (rc && rc != -ENOENT && origin_lasting(rc) &&
        origin->ops->stat(origin, op->temporary, &op->st) == -ENOENT)
        rc = 0;
    if (rc && rc != -ENOENT)
        return step_failed(op, rc);
    if (!op->intent.published || !step_checks(origin))
        return OUTCOME_UNDONE;
    rc = origin->ops->stat(origin, op->claim.to, &op->st);
    if (rc && rc != -ENOENT)
        return step_failed(op, rc);
    op->redo = true;
    if (rc || !is_ours(origin, op))
        return OUTCOME_UNDONE;
    rc = op->snapshot
             ? origin_compare(origin, op->claim.to, &op->st.version,
                              snapshot_source(op->snapshot, false, 0))
             : step_has_digest(origin, intent_digest(&op->intent), op->claim.to, &op->st.version);
    if (rc == -ESTALE || rc == -ENOENT)
        return OUTCOME_UNDONE;
    return !rc || origin_lasting(rc) ? OUTCOME_DONE : step_failed(op, rc);
}

/* A write that has failed may have left zeros. */
static int compare_or_zeros(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct origin_source *body = context;
    auto_free char *ours = must(malloc(size + 1));
    const char *found = bytes;
    int rc = body->read(body->context, ours, size, offset);

    for (size_t i = 0; !rc && i < size; i++)
        rc = found[i] && found[i] != ours[i] ? -ESTALE : 0;
    return rc;
}

/* A rewrite first cuts the copy to the bytes that it keeps, so all that follows those is ours.
 * -ESTALE if it is not. */
static int check_rewritten_tail(struct origin *origin, struct flush_op *op)
{
    const struct version *found = &op->st.version;
    const uint64_t keep = MIN(op->intent.sent, op->intent.expected.size);

    if (!op->again || !op->snapshot || version_same_object(&op->intent.expected, found))
        return 0;
    if (found->size < keep || found->size > op->intent.bytes.end)
        return -ESTALE;
    struct origin_source body = snapshot_source(op->snapshot, false, 0);
    const uint64_t from = MIN(op->intent.sent, found->size);
    int rc = from == found->size ? 0
                                 : origin->ops->read(origin, op->claim.to, found, from,
                                                     found->size - from, compare_or_zeros, &body);
    return rc == -EACCES || rc == -ECANCELED ? 0 : rc;
}

/* However much of it was written, the copy is ours, and is written again. One that another writer
 * has changed is left to the next attempt, whose version check finds the conflict. */
static enum outcome probe_rewrite(struct origin *origin, struct flush_op *op)
{
    int rc = origin->ops->stat(origin, op->claim.to, &op->st);

    if (!rc)
        rc = op->st.version.id == op->intent.expected.id ? check_rewritten_tail(origin, op)
                                                         : -ESTALE;
    if (rc && rc != -ENOENT && rc != -ESTALE)
        return step_uncertain(op, rc);
    op->redo = true;
    return rc ? OUTCOME_UNDONE : OUTCOME_DONE;
}

/* The part of a source that lies after the end of the origin's copy. */
struct growth {
    struct origin_source all;
    uint64_t start;
};

static int read_growth(void *context, void *buffer, size_t size, uint64_t offset)
{
    const struct growth *growth = context;

    return growth->all.read(growth->all.context, buffer, size, offset);
}

static bool find_growth(void *context, uint64_t offset, uint64_t *start, uint64_t *end)
{
    const struct growth *growth = context;

    return growth->all.data(growth->all.context, MAX(offset, growth->start), start, end);
}

/* Changes the entry's copy in place, and only in what has changed here. */
static int rewrite(struct origin *origin, struct flush_op *op, struct origin_put request)
{
    const struct intent *intent = &op->intent;
    struct growth growth = {snapshot_source(op->snapshot, true, intent->sent),
                            intent->taken & ENTRY_REWRITTEN ? 0 : intent->sent};

    request.source = (struct origin_source){growth.all.size, read_growth, find_growth, &growth};
    request.publishing = rewriting;
    request.attrs = step_changed_attrs(op);
    *origin_detail()->text = 0;
    return origin->ops->rewrite(origin, &request, intent->sent, &op->st);
}

/* Another node may send the same bytes again meanwhile, so a new version gets one more look. */
static int compare_bytes(struct origin *origin, struct flush_op *op)
{
    struct version first = op->st.version;
    int rc = origin_compare(origin, op->claim.to, &first, snapshot_source(op->snapshot, false, 0));

    if (rc != -ESTALE || first.size != op->intent.bytes.end)
        return rc;
    rc = origin->ops->stat(origin, op->claim.to, &op->st);
    if (rc || version_same(&first, &op->st.version) || !step_same_type(op, &op->st))
        return rc ?: -ESTALE;
    return origin_compare(origin, op->claim.to, &op->st.version,
                          snapshot_source(op->snapshot, false, 0));
}

/* The name holds what this node has not seen. If that is just what it was to hold, it will do. */
static enum outcome adopt_if_equal(struct origin *origin, struct flush_op *op)
{
    auto_free char *target = NULL;

    if (op->exclusive || op->intent.kind != STEP_PUT || !(op->snapshot || op->target))
        return OUTCOME_CONFLICT;
    int rc = origin->ops->stat(origin, op->claim.to, &op->st);
    if (rc == -ENOENT)
        return OUTCOME_UNDONE;
    if (!rc && (!step_same_type(op, &op->st) || op->st.fixed))
        return OUTCOME_CONFLICT;
    /* It is as if the other node had opened ours, and written what the next look will find. */
    if (!rc && op->opens_any && !op->intent.bytes.end)
        op->st.version.size = 0;
    else if (!rc && op->snapshot)
        rc = compare_bytes(origin, op);
    else if (!rc)
        rc = origin->ops->readlink(origin, op->claim.to, &target)
                 ?: strcmp(target, op->target) ? -ESTALE
                                               : 0;
    if (rc == -ESTALE || rc == -ENOENT || origin_lasting(rc))
        return OUTCOME_CONFLICT;
    op->error = rc;
    return !rc ? OUTCOME_DONE : rc == -ECANCELED ? OUTCOME_UNDONE : OUTCOME_FAILED;
}

/* The source may be gone or unreadable, and the bytes must not wait for that. */
static int copy_xattrs(struct origin *origin, struct flush_op *op)
{
    int rc = origin->ops->xattrs(origin, op->claim.source, &op->attrs.xattrs);

    if (!rc && op->attrs.xattrs.size)
        op->attrs.set |= ORIGIN_SET_XATTRS;
    return rc && !failure_lasts(rc) ? rc : 0;
}

static enum outcome conclude_put(struct origin *origin, struct flush_op *op, int rc, bool litter)
{
    const struct intent *intent = &op->intent;
    int own = rc && op->snapshot ? snapshot_error(op->snapshot) : 0;

    op->error = own ? own : rc;
    if (rc && intent->published == PROGRESS_IN_PLACE)
        return own == -ECANCELED ? probe_rewrite(origin, op) : OUTCOME_UNCERTAIN;
    if (!rc || litter) {
        op->error = rc && !origin_lasting(rc) ? -EIO : rc;
        return rc ? OUTCOME_UNCERTAIN : OUTCOME_DONE;
    }
    if (own && !intent->published)
        return own == -ECANCELED ? OUTCOME_UNDONE : OUTCOME_FAILED;
    op->error = rc;
    if (rc == -ESTALE || rc == -EEXIST || rc == -EISDIR || rc == -ENOTEMPTY)
        return own ? OUTCOME_CONFLICT : adopt_if_equal(origin, op);
    if (rc == -ENOENT)
        return OUTCOME_NO_PARENT;
    return intent->published || rc == ORIGIN_PUT_FIRST ? step_refused(op, rc) : OUTCOME_FAILED;
}

/* How old a look at a new file's directory may be. */
static int64_t oldest_look(struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    const int64_t lately = clock_now() - LOOK_SHARED;

    LOCKED(flusher->core);
    if (place_rule(flusher->core, &op->intent.to, false).private)
        return 1;
    const int64_t changed = dirty_find(flusher, op->ino)->since;
    return MAX(changed, lately);
}

static enum outcome put_whole(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    struct origin_put request = {.path = op->claim.to,
                                 .temporary = op->temporary,
                                 .target = op->target,
                                 .replaces = intent->replaced ? &intent->replaces : NULL,
                                 .keep_xattrs = op->keep_xattrs,
                                 .keep_owner = origin->ops->rewrite && op->snapshot &&
                                               intent->replaced == op->ino,
                                 .earlier = op->earlier,
                                 .publishing = publishing,
                                 .context = op};

    if (op->again)
        return (intent->published == PROGRESS_IN_PLACE ? probe_rewrite : probe_put)(origin, op);
    if (intent->kind == STEP_LINK) {
        enum outcome source = step_check_source(origin, op);
        if (source != OUTCOME_DONE)
            return source;
        request.link = op->claim.from;
    }
    int rc = op->copy_xattrs && op->claim.source ? copy_xattrs(origin, op) : 0;
    if (rc)
        return step_failed(op, rc);
    request.attrs = op->attrs;
    request.since = origin->can & ORIGIN_HARD_LINKS ? 0 : oldest_look(op);
    if (op->snapshot)
        request.source = snapshot_source(op->snapshot, false, 0);
    if (request.keep_owner && op->in_place && op->in_place->same_inode) {
        rc = rewrite(origin, op, request);
        if (intent->published || (rc != -ENOENT && rc != -EACCES && rc != -EPERM && rc != -ETXTBSY))
            return conclude_put(origin, op, rc, false);
    }
    rc = origin->ops->put(origin, &request, &op->st);
    if (rc == -EXDEV && request.link && !request.litter && origin->ops->copy)
        return step_copy(origin, op);
    if ((rc == -EACCES || rc == -EPERM) && request.keep_owner && !request.litter)
        rc = rewrite(origin, op, request);
    return conclude_put(origin, op, rc, request.litter);
}

enum outcome step_put(struct origin *origin, struct flush_op *op)
{
    struct in_place *in_place = op->in_place;
    enum outcome outcome;

    if (!in_place)
        return put_whole(origin, op);
    if (op->again)
        return in_place_probe(origin, op);
    if (in_place->kind && in_place_edit(origin, op, &outcome)) {
        bool read_all = in_place->unproven || !op->intent.sent;
        in_place->prefix = read_all ? snapshot_tally(op->snapshot) : 0;
        return outcome;
    }
    outcome = op->error ? conclude_put(origin, op, op->error, false) : put_whole(origin, op);
    in_place->kind = EDIT_NONE;
    in_place->prefix = op->intent.published == PROGRESS_IN_PLACE ? 0 : snapshot_tally(op->snapshot);
    return base_check(origin, op, outcome);
}

/* How much of a batch the origin has. */
struct comparison {
    struct origin_source batch;
    uint64_t shift;       /* from the origin's offsets to the body's */
    uint64_t same, lines; /* in the body: the end of what matches, and of its last whole line */
};

static int compare(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct comparison *c = context;
    uint64_t at = offset + c->shift;
    auto_free char *ours = must(malloc(size + 1));

    int rc = c->batch.read(c->batch.context, ours, size, at);
    for (uint64_t i = c->same - at;
         !rc && at <= c->same && i < size && ours[i] == ((const char *)bytes)[i]; i++) {
        c->same++;
        c->lines = ours[i] == '\n' ? c->same : c->lines;
    }
    return rc;
}

static int expect_end(void *context, const struct version *before)
{
    const struct version *found = context;

    return before->id == found->id && before->size == found->size ? 0 : -ESTALE;
}

/* Sends the rest of a batch that was cut in a line, if under the lock nothing follows it yet. The
 * intent stays true, as the batch is still in one piece. */
static int complete_batch(struct origin *origin, struct flush_op *op, const struct comparison *c)
{
    struct version found = op->st.version;
    struct origin_append request = {op->claim.to, op->attrs, c->batch, c->same, expect_end, &found};

    return origin->ops->append(origin, &request, &op->st);
}

static enum outcome probe_append(struct origin *origin, struct flush_op *op)
{
    struct intent *intent = &op->intent;
    uint64_t start = intent->bytes.start, offset = intent->expected.size;
    struct comparison c = {snapshot_source(op->snapshot, false, 0), start - offset, start, start};

    if (!intent->published || !step_checks(origin))
        return OUTCOME_UNDONE;
    int rc = origin->ops->stat(origin, op->claim.to, &op->st);
    uint64_t size = op->st.version.size;
    if (rc && rc != -ENOENT)
        return step_failed(op, rc);
    if (rc || op->st.version.id != intent->expected.id || size < offset || c.batch.size < start)
        return OUTCOME_UNDONE;
    uint64_t length = MIN(size - offset, c.batch.size - start);
    if (length && (rc = origin->ops->read(origin, op->claim.to, NULL, offset, length, compare, &c)))
        return step_failed(op, rc);
    if (c.same > c.lines && c.same < c.batch.size && c.same - c.shift == size && !op->removed) {
        rc = complete_batch(origin, op, &c);
        if (rc && rc != -ESTALE)
            return step_failed(op, rc);
        c.same = rc ? c.lines : c.batch.size;
    }
    intent->bytes.end = c.same == c.batch.size ? c.same : c.lines;
    op->redo = true;
    return OUTCOME_DONE;
}

enum outcome step_append(struct origin *origin, struct flush_op *op)
{
    if (op->again)
        return probe_append(origin, op);
    struct origin_append request = {op->claim.to,
                                    op->attrs,
                                    snapshot_source(op->snapshot, false, 0),
                                    op->intent.bytes.start,
                                    publishing,
                                    op,
                                    op->alone};
    int rc = op->error = origin->ops->append(origin, &request, &op->st);
    if (!rc || op->intent.published)
        return rc ? OUTCOME_UNCERTAIN : OUTCOME_DONE;
    if (rc == -ESTALE || rc == -EISDIR)
        return OUTCOME_CONFLICT;
    return rc == -ENOENT ? OUTCOME_NO_PARENT : rc == -ECANCELED ? OUTCOME_UNDONE : OUTCOME_FAILED;
}

static struct pieces pieces_of(struct flush_op *op)
{
    struct core *core = op->flusher->core;

    LOCKED(core);
    return (struct pieces){core->pieces, op->claim.from, patches_of(core->cache, op->ino).count};
}

/* The body has gaps, so the kernel has not written to it unseen, and its flags can be trusted. */
static enum outcome add_piece(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    const struct pieces pieces = pieces_of(op);

    if (op->again) {
        op->error = pieces_undo(origin, &pieces);
        return op->error ? OUTCOME_UNCERTAIN : OUTCOME_UNDONE;
    }
    struct growth growth = {snapshot_source(op->snapshot, true, intent->sent),
                            intent->taken & ENTRY_REWRITTEN ? 0 : intent->sent};
    const struct origin_source source = {growth.all.size, read_growth, find_growth, &growth};
    op->error = pieces_add(origin, &pieces, intent->sent, &source, &op->attrs, &op->st);
    return !op->error ? OUTCOME_DONE : op->error == -ENOENT ? OUTCOME_VANISHED : OUTCOME_UNCERTAIN;
}

int op_remove_pieces(struct origin *origin, struct flush_op *op)
{
    if (op->intent.kind != STEP_REMOVE || !name_hidden(op->intent.from.name))
        return 0;
    const struct pieces pieces = pieces_of(op);
    return pieces.count ? pieces_remove(origin, &pieces) : 0;
}

/* Nobody else sees a spilled copy, and a patch may be repeated. */
enum outcome step_patch(struct origin *origin, struct flush_op *op)
{
    if (!(origin->can & ORIGIN_PATCH))
        return add_piece(origin, op);
    if (op->again)
        return OUTCOME_UNDONE;
    uint64_t keep = op->intent.sent;
    struct origin_source source = snapshot_source(op->snapshot, true, keep);
    int rc = origin->ops->patch(origin, op->claim.from, keep, &source, &op->attrs, &op->st);
    if (rc == -ENOENT || rc == -ECANCELED)
        return rc == -ENOENT ? OUTCOME_VANISHED : OUTCOME_UNDONE;
    return rc ? step_failed(op, rc) : OUTCOME_DONE;
}
