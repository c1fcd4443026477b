/* A file that was changed without being fetched needs the origin's copy, its base, for the rest. If
 * another writer has changed that in place, as by extending it too, it still serves for our version
 * provided that all which is cached of it is as it was.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/in_place.h"
#include "stage/flush/step.h"

struct base_reader {
    struct origin *origin;
    struct flush_op *op;
    struct version version;
    struct origin_source body;
    bool differs;
};

static int compare(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct base_reader *reader = context;
    auto_free char *ours = must(malloc(size + 1));
    int rc = reader->body.read(reader->body.context, ours, size, offset);

    reader->differs = !rc && memcmp(ours, bytes, size);
    return reader->differs ? -ESTALE : rc;
}

/* Compares what the body has of the range. */
static int compare_range(struct base_reader *reader, struct range range)
{
    int rc = 0;

    while (!rc && range.start < range.end) {
        struct range gap = snapshot_gap(reader->op->snapshot, range.start);
        uint64_t end = MIN(gap.start, range.end);

        if (end > range.start)
            rc = reader->origin->ops->read(reader->origin, reader->op->claim.source,
                                           &reader->version, range.start, end - range.start,
                                           compare, reader);
        range.start = gap.end;
    }
    return rc;
}

/* Compares the ranges that have changed here, or those that have not. */
static int compare_all(struct base_reader *reader, bool changed)
{
    const struct in_place *in_place = reader->op->in_place;
    const struct range *ranges = in_place->ranges;
    int rc = 0;

    for (size_t i = 0; !rc && i < in_place->range_count; i++)
        rc = compare_range(reader,
                           changed ? ranges[i]
                                   : (struct range){i ? ranges[i - 1].end : 0, ranges[i].start});
    return rc;
}

/* Returns 1 if the copy is lost, and otherwise 0 or an error. */
static int find_base(struct base_reader *reader)
{
    struct flush_op *op = reader->op;
    const struct version *was = snapshot_base(op->snapshot), *now = &op->st.version;
    int rc = op->claim.source ? reader->origin->ops->stat(reader->origin, op->claim.source, &op->st)
                              : -ENOENT;

    if (rc == -ENOENT ||
        (!rc && (!S_ISREG(now->mode) || !version_same_id(was, now) || now->size < op->intent.sent ||
                 snapshot_gap(op->snapshot, now->size).start < op->intent.bytes.end)))
        return 1;
    reader->version = now->size > was->size ? version_growing(*now) : *now;
    rc = rc ?: compare_all(reader, false);
    return reader->differs ? 1 : rc;
}

enum outcome base_check(struct origin *origin, struct flush_op *op, enum outcome outcome)
{
    struct in_place *in_place = op->in_place;
    const struct version *was = snapshot_base(op->snapshot);

    if (!was || !in_place->listed || !origin->ops->edit ||
        (outcome != OUTCOME_CONFLICT &&
         (outcome != OUTCOME_FAILED || snapshot_error(op->snapshot) != -ESTALE)))
        return outcome;
    const bool own_name = op->claim.source && !strcmp(op->claim.source, op->claim.to);
    if (outcome == OUTCOME_CONFLICT && !own_name)
        return outcome;
    struct base_reader reader = {origin, op, .body = snapshot_source(op->snapshot, false, 0)};
    int rc = find_base(&reader);
    if (rc > 0) {
        in_place->base = BASE_LOST;
        return step_failed(op, -ESTALE);
    }
    if (!rc && own_name && op->st.version.size == op->intent.bytes.end) {
        rc = compare_all(&reader, true);
        if (!rc)
            return OUTCOME_DONE;
        rc = reader.differs ? 0 : rc;
    }
    if (rc == -ESTALE || rc == -ENOENT || rc == -ECANCELED)
        return OUTCOME_UNDONE;
    if (rc)
        return step_failed(op, rc);
    in_place->base = BASE_CHANGED;
    in_place->base_path = must(strdup(op->claim.source));
    in_place->base_version = reader.version;
    return own_name ? OUTCOME_CONFLICT : OUTCOME_UNDONE;
}
