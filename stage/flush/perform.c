/* Doing one step at the origin. With `again`, an earlier attempt may have got anywhere, so each
 * step first finds out how far. Nothing here touches the cache.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/op.h"

static bool checks(const struct origin *origin)
{
    return !(origin->can & ORIGIN_DISCARD);
}

/* For an error after which nothing has changed. */
static enum outcome failed(struct flush_op *op, int rc)
{
    op->error = rc;
    return op->again ? OUTCOME_UNCERTAIN : OUTCOME_FAILED;
}

/* For the error of a change. */
static enum outcome refused(struct flush_op *op, int rc)
{
    op->error = rc;
    return origin_lasting(rc) ? OUTCOME_FAILED : OUTCOME_UNCERTAIN;
}

static bool same_type(const struct flush_op *op, const struct origin_stat *st)
{
    return (st->version.mode & S_IFMT) == op->intent.type;
}

static enum outcome make_directory(struct origin *origin, struct flush_op *op)
{
    int rc = origin->ops->mkdir(origin, op->claim.to, &op->attrs, &op->st);

    if (rc != -EEXIST)
        return !rc ? OUTCOME_DONE : rc == -ENOENT ? OUTCOME_NO_PARENT : refused(op, rc);
    rc = origin->ops->stat(origin, op->claim.to, &op->st);
    if (rc)
        return rc == -ENOENT ? OUTCOME_UNDONE : failed(op, rc);
    return same_type(op, &op->st) ? OUTCOME_MERGED : OUTCOME_CONFLICT;
}

static int publishing(void *context, const struct version *version)
{
    struct flush_op *op = context;
    int rc = op->snapshot ? snapshot_error(op->snapshot) : 0;

    if (rc)
        return rc;
    op->intent.published = true;
    if (version) {
        op->intent.expected = *version;
        op->intent.expected.mode = op->intent.type;
    }
    op_record(op);
    return 0;
}

static bool is_ours(const struct origin *origin, const struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    const struct version *found = &op->st.version;

    if (!same_type(op, &op->st) || (intent->replaced && version_same(&intent->replaces, found)))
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
    int rc = origin->ops->remove(origin, op->temporary, op->intent.type);

    if ((!rc || rc == -ENOENT) && origin->ops->abandon)
        rc = origin->ops->abandon(origin, op->claim.to, op->temporary);
    /* A refusal means little if there is nothing to remove. */
    if (rc && rc != -ENOENT && origin_lasting(rc) &&
        origin->ops->stat(origin, op->temporary, &op->st) == -ENOENT)
        rc = 0;
    if (rc && rc != -ENOENT)
        return failed(op, rc);
    if (!op->intent.published || !checks(origin))
        return OUTCOME_UNDONE;
    rc = origin->ops->stat(origin, op->claim.to, &op->st);
    if (rc && rc != -ENOENT)
        return failed(op, rc);
    op->redo = true;
    return !rc && is_ours(origin, op) ? OUTCOME_DONE : OUTCOME_UNDONE;
}

/* Looks at `from`. Returns OUTCOME_DONE if it is there, and sets `foreign` if it has changed. */
static enum outcome check_source(struct origin *origin, struct flush_op *op)
{
    const struct version *seen = &op->intent.seen, *found = &op->st.version;

    op->foreign = !checks(origin);
    if (op->foreign)
        return OUTCOME_DONE;
    int rc = origin->ops->stat(origin, op->claim.from, &op->st);
    if (rc)
        return rc == -ENOENT ? OUTCOME_VANISHED : failed(op, rc);
    if (!same_type(op, &op->st))
        return OUTCOME_CHANGED;
    op->foreign = S_ISDIR(found->mode) ? seen->id != found->id : !version_same(seen, found);
    return OUTCOME_DONE;
}

/* The source may be gone or unreadable, and the bytes must not wait for that. */
static int copy_xattrs(struct origin *origin, struct flush_op *op)
{
    int rc = origin->ops->xattrs(origin, op->claim.source, &op->attrs.xattrs);

    if (!rc && op->attrs.xattrs.size)
        op->attrs.set |= ORIGIN_SET_XATTRS;
    return rc && !failure_lasts(rc) ? rc : 0;
}

static enum outcome put(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    struct origin_put request = {.path = op->claim.to,
                                 .temporary = op->temporary,
                                 .target = op->target,
                                 .replaces = intent->replaced ? &intent->replaces : NULL,
                                 .keep_xattrs = op->keep_xattrs,
                                 .earlier = op->earlier
                                                ?: intent->replaced == op->ino ? op->claim.to
                                                                               : NULL,
                                 .publishing = publishing,
                                 .context = op};

    if (op->again)
        return probe_put(origin, op);
    if (intent->kind == STEP_LINK) {
        enum outcome source = check_source(origin, op);
        if (source != OUTCOME_DONE)
            return source;
        request.link = op->claim.from;
    }
    int rc = op->copy_xattrs && op->claim.source ? copy_xattrs(origin, op) : 0;
    if (rc)
        return failed(op, rc);
    request.attrs = op->attrs;
    if (op->snapshot)
        request.source = snapshot_source(op->snapshot, false, 0);
    rc = origin->ops->put(origin, &request, &op->st);
    int own = rc && op->snapshot ? snapshot_error(op->snapshot) : 0;
    op->error = own ? own : rc;
    if (!rc || request.litter) {
        op->error = rc && !origin_lasting(rc) ? -EIO : rc;
        return rc ? OUTCOME_UNCERTAIN : OUTCOME_DONE;
    }
    if (own && !intent->published)
        return own == -ECANCELED ? OUTCOME_UNDONE : OUTCOME_FAILED;
    op->error = rc;
    if (rc == -ESTALE || rc == -EEXIST || rc == -EISDIR || rc == -ENOTEMPTY)
        return OUTCOME_CONFLICT;
    if (rc == -ENOENT)
        return OUTCOME_NO_PARENT;
    return intent->published ? refused(op, rc) : OUTCOME_FAILED;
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

static enum outcome probe_append(struct origin *origin, struct flush_op *op)
{
    struct intent *intent = &op->intent;
    uint64_t start = intent->bytes.start, offset = intent->expected.size;
    struct comparison c = {snapshot_source(op->snapshot, false, 0), start - offset, start, start};

    if (!intent->published || !checks(origin))
        return OUTCOME_UNDONE;
    int rc = origin->ops->stat(origin, op->claim.to, &op->st);
    uint64_t size = op->st.version.size;
    if (rc && rc != -ENOENT)
        return failed(op, rc);
    if (rc || op->st.version.id != intent->expected.id || size < offset || c.batch.size < start)
        return OUTCOME_UNDONE;
    uint64_t length = MIN(size - offset, c.batch.size - start);
    if (length && (rc = origin->ops->read(origin, op->claim.to, NULL, offset, length, compare, &c)))
        return failed(op, rc);
    /* A cut line can be completed only while nothing follows it. */
    bool exact = c.same == intent->bytes.end || c.same - c.shift == size;
    intent->bytes.end = exact ? c.same : c.lines;
    op->redo = true;
    return OUTCOME_DONE;
}

static enum outcome append(struct origin *origin, struct flush_op *op)
{
    if (op->again)
        return probe_append(origin, op);
    struct origin_append request = {
        op->claim.to,           op->attrs,  snapshot_source(op->snapshot, false, 0),
        op->intent.bytes.start, publishing, op};
    int rc = op->error = origin->ops->append(origin, &request, &op->st);
    if (!rc || op->intent.published)
        return rc ? OUTCOME_UNCERTAIN : OUTCOME_DONE;
    if (rc == -ESTALE || rc == -EISDIR)
        return OUTCOME_CONFLICT;
    return rc == -ENOENT ? OUTCOME_NO_PARENT : rc == -ECANCELED ? OUTCOME_UNDONE : OUTCOME_FAILED;
}

/* Nobody else sees a spilled copy, and a patch may be repeated. */
static enum outcome patch(struct origin *origin, struct flush_op *op)
{
    if (op->again)
        return OUTCOME_UNDONE;
    uint64_t keep = op->intent.sent;
    struct origin_source source = snapshot_source(op->snapshot, true, keep);
    int rc = origin->ops->patch(origin, op->claim.from, keep, &source, &op->attrs, &op->st);
    if (rc == -ENOENT || rc == -ECANCELED)
        return rc == -ENOENT ? OUTCOME_VANISHED : OUTCOME_UNDONE;
    return rc ? failed(op, rc) : OUTCOME_DONE;
}

static enum outcome rename_now(struct origin *origin, struct flush_op *op)
{
    op->intent.published = true;
    op_record(op);
    int rc = origin->ops->rename(origin, op->claim.from, op->claim.to, op->intent.type, &op->st);
    if (rc == -ENOTEMPTY || rc == -EEXIST || rc == -EISDIR || rc == -ENOTDIR)
        return OUTCOME_CONFLICT;
    if (rc == -ESTALE)
        return OUTCOME_UNDONE;
    if (rc != -ENOENT)
        return !rc ? OUTCOME_DONE : op->again ? failed(op, rc) : refused(op, rc);
    enum outcome source = check_source(origin, op);
    return source == OUTCOME_DONE ? OUTCOME_NO_PARENT : source;
}

static enum outcome probe_move(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    struct origin_stat target;

    if (!intent->published || !checks(origin))
        return OUTCOME_UNDONE;
    int rc = origin->ops->stat(origin, op->claim.to, &target);
    if (rc && rc != -ENOENT)
        return failed(op, rc);
    enum outcome source = check_source(origin, op);
    if (source == OUTCOME_UNCERTAIN)
        return source;
    bool arrived = !rc && same_type(op, &target) &&
                   !(intent->replaced && version_same(&intent->replaces, &target.version));
    if (!arrived)
        return OUTCOME_UNDONE;
    /* Without ids a rename is a copy and a removal, and may be half done. What has a hidden name
     * is ours, whatever another node has put under the old one since. */
    if (!intent->seen.id && source == OUTCOME_DONE &&
        !(op->foreign && name_hidden(intent->to.name)))
        return S_ISDIR(intent->type) || (!op->foreign && target.version.size == intent->seen.size)
                   ? rename_now(origin, op)
                   : OUTCOME_UNDONE;
    if (source == OUTCOME_DONE && target.version.id != intent->seen.id)
        return OUTCOME_UNDONE;
    op->st = target;
    op->foreign = !S_ISDIR(intent->type) &&
                  (intent->seen.id ? !version_same_object(&intent->seen, &target.version)
                                   : intent->seen.size != target.version.size);
    return OUTCOME_DONE;
}

static enum outcome move(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    struct origin_stat target;

    if (op->again)
        return probe_move(origin, op);
    enum outcome source = check_source(origin, op);
    if (source != OUTCOME_DONE)
        return source;
    /* What is moved aside for its readers is later removed without a check. */
    if (op->removed && op->foreign && checks(origin) && !S_ISDIR(intent->type))
        return OUTCOME_CHANGED;
    int rc = checks(origin) && !name_hidden(intent->to.name)
                 ? origin->ops->stat(origin, op->claim.to, &target)
                 : -ENOENT;
    if (rc && rc != -ENOENT)
        return failed(op, rc);
    /* A real filesystem's rename itself refuses a directory that holds anything. */
    bool known = !rc && (S_ISDIR(intent->type) ? S_ISDIR(target.version.mode) && target.version.id
                                               : intent->replaced && version_same(&intent->replaces,
                                                                                  &target.version));
    if (!rc && !known)
        return OUTCOME_CONFLICT;
    /* A rename between two links of one file does nothing. */
    if (!rc && target.version.id && target.version.id == op->st.version.id) {
        rc = origin->ops->remove(origin, op->claim.from, intent->type);
        op->st.version.stamp = 0;
        op->st.version.nlink--;
        return rc && rc != -ENOENT ? failed(op, rc) : OUTCOME_DONE;
    }
    return rename_now(origin, op);
}

static enum outcome remove_name(struct origin *origin, struct flush_op *op)
{
    if (!S_ISDIR(op->intent.type) && !name_hidden(op->intent.from.name) && checks(origin)) {
        enum outcome source = check_source(origin, op);
        if (source == OUTCOME_VANISHED && op->again)
            return OUTCOME_DONE;
        if (source != OUTCOME_DONE || op->foreign)
            return source == OUTCOME_DONE ? OUTCOME_CHANGED : source;
    }
    int rc = origin->ops->remove(origin, op->claim.from, op->intent.type);
    if (rc == -ENOTEMPTY || rc == -EEXIST)
        return OUTCOME_SPARED;
    if (rc == -ESTALE)
        return OUTCOME_CHANGED;
    return !rc || rc == -ENOENT ? OUTCOME_DONE : refused(op, rc);
}

static enum outcome set_attributes(struct origin *origin, struct flush_op *op)
{
    const struct version *seen = &op->intent.seen, *found = &op->st.version;
    enum outcome source = check_source(origin, op);

    if (source != OUTCOME_DONE)
        return source;
    bool begun = op->again && op->foreign;
    /* An earlier attempt may itself have changed the mtime and the stamp. */
    if (op->again && checks(origin) && seen->id == found->id && seen->size == found->size &&
        (found->mtime == seen->mtime || op->intent.taken & ENTRY_NEW_MTIME))
        op->foreign = false;
    if (op->foreign && checks(origin) && !op->shared)
        return OUTCOME_CHANGED;
    int rc = origin->ops->setattr(origin, op->claim.from, &op->attrs, &op->st);
    if (rc == -ENOENT || rc == -ESTALE)
        return rc == -ENOENT ? OUTCOME_VANISHED : OUTCOME_CHANGED;
    return !rc ? OUTCOME_DONE : begun ? failed(op, rc) : refused(op, rc);
}

void perform(struct origin *origin, struct flush_op *op)
{
    static enum outcome (*const steps[])(struct origin *, struct flush_op *) = {
        [STEP_MKDIR] = make_directory,
        [STEP_PUT] = put,
        [STEP_APPEND] = append,
        [STEP_PATCH] = patch,
        [STEP_MOVE] = move,
        [STEP_LINK] = put,
        [STEP_REMOVE] = remove_name,
        [STEP_SETATTR] = set_attributes,
        [STEP_OPEN_UP] = set_attributes,
    };

    op->foreign = op->redo = false;
    op->outcome = steps[op->intent.kind](origin, op);
}
