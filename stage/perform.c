/* Doing one step at the origin. With `again`, an earlier attempt may have got anywhere, so each
 * step first finds out how far. Nothing here touches the cache.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"

static bool checks(const struct origin *origin)
{
    return !(origin->can & ORIGIN_DISCARD);
}

/* For an error after which nothing has changed. */
static enum outcome failed(struct flight *flight, int rc)
{
    flight->error = rc;
    return flight->again ? OUTCOME_UNCERTAIN : OUTCOME_FAILED;
}

/* For the error of a change. */
static enum outcome refused(struct flight *flight, int rc)
{
    flight->error = rc;
    return origin_lasting(rc) ? OUTCOME_FAILED : OUTCOME_UNCERTAIN;
}

static bool same_type(const struct flight *flight, const struct origin_stat *st)
{
    return (st->version.mode & S_IFMT) == flight->intent.type;
}

static enum outcome make_directory(struct origin *origin, struct flight *flight)
{
    int rc = origin->ops->mkdir(origin, flight->to, &flight->attrs, &flight->st);

    if (rc != -EEXIST)
        return !rc ? OUTCOME_DONE : rc == -ENOENT ? OUTCOME_NO_PARENT : refused(flight, rc);
    rc = origin->ops->stat(origin, flight->to, &flight->st);
    if (rc)
        return rc == -ENOENT ? OUTCOME_UNDONE : failed(flight, rc);
    return same_type(flight, &flight->st) ? OUTCOME_MERGED : OUTCOME_CONFLICT;
}

static int publishing(void *context, const struct version *version)
{
    struct flight *flight = context;
    int rc = flight->snapshot ? snapshot_error(flight->snapshot) : 0;

    if (rc)
        return rc;
    flight->intent.published = true;
    if (version) {
        flight->intent.expected = *version;
        flight->intent.expected.mode = flight->intent.type;
    }
    flight_record(flight);
    return 0;
}

static bool is_ours(const struct origin *origin, const struct flight *flight)
{
    const struct intent *intent = &flight->intent;
    const struct version *found = &flight->st.version;

    if (!same_type(flight, &flight->st) ||
        (intent->replaced && version_same(&intent->replaces, found)))
        return false;
    if (intent->kind == STEP_LINK)
        return version_same_object(&intent->seen, found);
    if (intent->expected.mode)
        return version_same_object(&intent->expected, found);
    if (!S_ISREG(intent->type))
        return true;
    return found->size == intent->bytes.end &&
           (!found->size || !(origin->can & ORIGIN_MTIMES) ||
            !(flight->attrs.set & ORIGIN_SET_MTIME) ||
            found->mtime / SECOND == intent->expected.mtime / SECOND);
}

static enum outcome probe_put(struct origin *origin, struct flight *flight)
{
    int rc = origin->ops->remove(origin, flight->temporary, flight->intent.type);

    if ((!rc || rc == -ENOENT) && origin->ops->abandon)
        rc = origin->ops->abandon(origin, flight->to, flight->temporary);
    /* A refusal means little if there is nothing to remove. */
    if (rc && rc != -ENOENT && origin_lasting(rc) &&
        origin->ops->stat(origin, flight->temporary, &flight->st) == -ENOENT)
        rc = 0;
    if (rc && rc != -ENOENT)
        return failed(flight, rc);
    if (!flight->intent.published || !checks(origin))
        return OUTCOME_UNDONE;
    rc = origin->ops->stat(origin, flight->to, &flight->st);
    if (rc && rc != -ENOENT)
        return failed(flight, rc);
    flight->redo = true;
    return !rc && is_ours(origin, flight) ? OUTCOME_DONE : OUTCOME_UNDONE;
}

/* Looks at `from`. Returns OUTCOME_DONE if it is there, and sets `foreign` if it has changed. */
static enum outcome check_source(struct origin *origin, struct flight *flight)
{
    const struct version *seen = &flight->intent.seen, *found = &flight->st.version;

    flight->foreign = !checks(origin);
    if (flight->foreign)
        return OUTCOME_DONE;
    int rc = origin->ops->stat(origin, flight->from, &flight->st);
    if (rc)
        return rc == -ENOENT ? OUTCOME_VANISHED : failed(flight, rc);
    if (!same_type(flight, &flight->st))
        return OUTCOME_CHANGED;
    flight->foreign = S_ISDIR(found->mode) ? seen->id != found->id : !version_same(seen, found);
    return OUTCOME_DONE;
}

/* The source may be gone or unreadable, and the bytes must not wait for that. */
static int copy_xattrs(struct origin *origin, struct flight *flight)
{
    int rc = origin->ops->xattrs(origin, flight->source, &flight->attrs.xattrs);

    if (!rc && flight->attrs.xattrs.size)
        flight->attrs.set |= ORIGIN_SET_XATTRS;
    return rc && !failure_lasts(rc) ? rc : 0;
}

static enum outcome put(struct origin *origin, struct flight *flight)
{
    const struct intent *intent = &flight->intent;
    struct origin_put request = {.path = flight->to,
                                 .temporary = flight->temporary,
                                 .target = flight->target,
                                 .replaces = intent->replaced ? &intent->replaces : NULL,
                                 .keep_xattrs = flight->keep_xattrs,
                                 .publishing = publishing,
                                 .context = flight};

    if (flight->again)
        return probe_put(origin, flight);
    if (intent->kind == STEP_LINK) {
        enum outcome source = check_source(origin, flight);
        if (source != OUTCOME_DONE)
            return source;
        request.link = flight->from;
    }
    int rc = flight->copy_xattrs && flight->source ? copy_xattrs(origin, flight) : 0;
    if (rc)
        return failed(flight, rc);
    request.attrs = flight->attrs;
    if (flight->snapshot)
        request.source = snapshot_source(flight->snapshot, &flight->transfer, false, 0);
    rc = origin->ops->put(origin, &request, &flight->st);
    int own = rc && flight->snapshot ? snapshot_error(flight->snapshot) : 0;
    flight->error = own ? own : rc;
    if (!rc || request.litter) {
        flight->error = rc && !origin_lasting(rc) ? -EIO : rc;
        return rc ? OUTCOME_UNCERTAIN : OUTCOME_DONE;
    }
    if (own && !intent->published)
        return own == -ECANCELED ? OUTCOME_UNDONE : OUTCOME_FAILED;
    flight->error = rc;
    if (rc == -ESTALE || rc == -EEXIST || rc == -EISDIR || rc == -ENOTEMPTY)
        return OUTCOME_CONFLICT;
    if (rc == -ENOENT)
        return OUTCOME_NO_PARENT;
    return intent->published ? refused(flight, rc) : OUTCOME_FAILED;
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

static enum outcome probe_append(struct origin *origin, struct flight *flight)
{
    struct intent *intent = &flight->intent;
    uint64_t start = intent->bytes.start, offset = intent->expected.size;
    struct comparison c = {snapshot_source(flight->snapshot, &flight->transfer, false, 0),
                           start - offset, start, start};

    if (!intent->published || !checks(origin))
        return OUTCOME_UNDONE;
    int rc = origin->ops->stat(origin, flight->to, &flight->st);
    uint64_t size = flight->st.version.size;
    if (rc && rc != -ENOENT)
        return failed(flight, rc);
    if (rc || flight->st.version.id != intent->expected.id || size < offset || c.batch.size < start)
        return OUTCOME_UNDONE;
    uint64_t length = MIN(size - offset, c.batch.size - start);
    if (length && (rc = origin->ops->read(origin, flight->to, NULL, offset, length, compare, &c)))
        return failed(flight, rc);
    /* A cut line can be completed only while nothing follows it. */
    bool exact = c.same == intent->bytes.end || c.same - c.shift == size;
    intent->bytes.end = exact ? c.same : c.lines;
    flight->redo = true;
    return OUTCOME_DONE;
}

static enum outcome append(struct origin *origin, struct flight *flight)
{
    if (flight->again)
        return probe_append(origin, flight);
    struct origin_append request = {flight->to,
                                    flight->attrs,
                                    snapshot_source(flight->snapshot, &flight->transfer, false, 0),
                                    flight->intent.bytes.start,
                                    publishing,
                                    flight};
    int rc = flight->error = origin->ops->append(origin, &request, &flight->st);
    if (!rc || flight->intent.published)
        return rc ? OUTCOME_UNCERTAIN : OUTCOME_DONE;
    if (rc == -ESTALE || rc == -EISDIR)
        return OUTCOME_CONFLICT;
    return rc == -ENOENT ? OUTCOME_NO_PARENT : rc == -ECANCELED ? OUTCOME_UNDONE : OUTCOME_FAILED;
}

/* Nobody else sees a spilled copy, and a patch may be repeated. */
static enum outcome patch(struct origin *origin, struct flight *flight)
{
    if (flight->again)
        return OUTCOME_UNDONE;
    uint64_t keep = flight->intent.sent;
    struct origin_source source = snapshot_source(flight->snapshot, &flight->transfer, true, keep);
    int rc = origin->ops->patch(origin, flight->from, keep, &source, &flight->attrs, &flight->st);
    if (rc == -ENOENT || rc == -ECANCELED)
        return rc == -ENOENT ? OUTCOME_VANISHED : OUTCOME_UNDONE;
    return rc ? failed(flight, rc) : OUTCOME_DONE;
}

static enum outcome rename_now(struct origin *origin, struct flight *flight)
{
    flight->intent.published = true;
    flight_record(flight);
    int rc =
        origin->ops->rename(origin, flight->from, flight->to, flight->intent.type, &flight->st);
    if (rc == -ENOTEMPTY || rc == -EEXIST || rc == -EISDIR || rc == -ENOTDIR)
        return OUTCOME_CONFLICT;
    if (rc == -ESTALE)
        return OUTCOME_UNDONE;
    if (rc != -ENOENT)
        return rc ? refused(flight, rc) : OUTCOME_DONE;
    enum outcome source = check_source(origin, flight);
    return source == OUTCOME_DONE ? OUTCOME_NO_PARENT : source;
}

static enum outcome probe_move(struct origin *origin, struct flight *flight)
{
    const struct intent *intent = &flight->intent;
    struct origin_stat target;

    if (!intent->published || !checks(origin))
        return OUTCOME_UNDONE;
    int rc = origin->ops->stat(origin, flight->to, &target);
    if (rc && rc != -ENOENT)
        return failed(flight, rc);
    enum outcome source = check_source(origin, flight);
    if (source == OUTCOME_UNCERTAIN)
        return source;
    bool arrived = !rc && same_type(flight, &target) &&
                   !(intent->replaced && version_same(&intent->replaces, &target.version));
    if (!arrived)
        return OUTCOME_UNDONE;
    /* Without ids a rename is a copy and a removal, and may be half done. */
    if (!intent->seen.id && source == OUTCOME_DONE)
        return S_ISDIR(intent->type) ||
                       (!flight->foreign && target.version.size == intent->seen.size)
                   ? rename_now(origin, flight)
                   : OUTCOME_UNDONE;
    if (source == OUTCOME_DONE && target.version.id != intent->seen.id)
        return OUTCOME_UNDONE;
    flight->st = target;
    flight->foreign = !S_ISDIR(intent->type) &&
                      (intent->seen.id ? !version_same_object(&intent->seen, &target.version)
                                       : intent->seen.size != target.version.size);
    return OUTCOME_DONE;
}

static enum outcome move(struct origin *origin, struct flight *flight)
{
    const struct intent *intent = &flight->intent;
    struct origin_stat target;

    if (flight->again)
        return probe_move(origin, flight);
    enum outcome source = check_source(origin, flight);
    if (source != OUTCOME_DONE)
        return source;
    int rc = checks(origin) && !name_hidden(intent->to.name)
                 ? origin->ops->stat(origin, flight->to, &target)
                 : -ENOENT;
    if (rc && rc != -ENOENT)
        return failed(flight, rc);
    /* A real filesystem's rename itself refuses a directory that holds anything. */
    bool known = !rc && (S_ISDIR(intent->type) ? S_ISDIR(target.version.mode) && target.version.id
                                               : intent->replaced && version_same(&intent->replaces,
                                                                                  &target.version));
    if (!rc && !known)
        return OUTCOME_CONFLICT;
    /* A rename between two links of one file does nothing. */
    if (!rc && target.version.id && target.version.id == flight->st.version.id) {
        rc = origin->ops->remove(origin, flight->from, intent->type);
        flight->st.version.stamp = 0;
        flight->st.version.nlink--;
        return rc && rc != -ENOENT ? failed(flight, rc) : OUTCOME_DONE;
    }
    return rename_now(origin, flight);
}

static enum outcome remove_name(struct origin *origin, struct flight *flight)
{
    if (!S_ISDIR(flight->intent.type) && !name_hidden(flight->intent.from.name) && checks(origin)) {
        enum outcome source = check_source(origin, flight);
        if (source != OUTCOME_DONE || flight->foreign)
            return source == OUTCOME_DONE ? OUTCOME_CHANGED : source;
    }
    int rc = origin->ops->remove(origin, flight->from, flight->intent.type);
    if (rc == -ENOTEMPTY || rc == -EEXIST)
        return OUTCOME_SPARED;
    if (rc == -ESTALE)
        return OUTCOME_CHANGED;
    return !rc || rc == -ENOENT ? OUTCOME_DONE : refused(flight, rc);
}

static enum outcome set_attributes(struct origin *origin, struct flight *flight)
{
    const struct version *seen = &flight->intent.seen, *found = &flight->st.version;
    enum outcome source = check_source(origin, flight);

    if (source != OUTCOME_DONE)
        return source;
    /* An earlier attempt may itself have changed the mtime and the stamp. */
    if (flight->again && checks(origin) && seen->id == found->id && seen->size == found->size &&
        (found->mtime == seen->mtime || flight->intent.taken & ENTRY_NEW_MTIME))
        flight->foreign = false;
    if (flight->foreign && checks(origin) && !flight->shared)
        return OUTCOME_CHANGED;
    int rc = origin->ops->setattr(origin, flight->from, &flight->attrs, &flight->st);
    if (rc == -ENOENT || rc == -ESTALE)
        return rc == -ENOENT ? OUTCOME_VANISHED : OUTCOME_CHANGED;
    return !rc ? OUTCOME_DONE : refused(flight, rc);
}

void perform(struct origin *origin, struct flight *flight)
{
    static enum outcome (*const steps[])(struct origin *, struct flight *) = {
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

    flight->foreign = flight->redo = false;
    flight->outcome = steps[flight->intent.kind](origin, flight);
}
