#include "stage/flush/step.h"

#include "util/digest.h"

enum outcome step_failed(struct flush_op *op, int rc)
{
    op->error = rc;
    return rc == ORIGIN_PUT_FIRST ? OUTCOME_UNDONE : op->again ? OUTCOME_UNCERTAIN : OUTCOME_FAILED;
}

enum outcome step_uncertain(struct flush_op *op, int rc)
{
    op->error = rc;
    return OUTCOME_UNCERTAIN;
}

enum outcome step_refused(struct flush_op *op, int rc)
{
    op->error = rc;
    if (rc == ORIGIN_PUT_FIRST)
        return OUTCOME_UNDONE;
    return origin_lasting(rc) ? OUTCOME_FAILED : OUTCOME_UNCERTAIN;
}

enum outcome step_check_source(struct origin *origin, struct flush_op *op)
{
    const struct version *seen = &op->intent.seen, *found = &op->st.version;

    op->foreign = !step_checks(origin);
    if (op->foreign)
        return OUTCOME_DONE;
    int rc = origin->ops->stat(origin, op->claim.from, &op->st);
    if (rc)
        return rc == -ENOENT ? OUTCOME_VANISHED : step_failed(op, rc);
    if (!step_same_type(op, &op->st))
        return OUTCOME_CHANGED;
    op->foreign = S_ISDIR(found->mode) ? !version_same_id(seen, found) : !version_same(seen, found);
    return OUTCOME_DONE;
}

struct origin_attrs step_changed_attrs(const struct flush_op *op)
{
    const uint32_t taken = op->intent.taken;
    struct origin_attrs attrs = op->attrs;

    attrs.set &= ORIGIN_SET_MTIME | ORIGIN_SET_ACLS;
    attrs.set |= (taken & ENTRY_NEW_MODE ? ORIGIN_SET_MODE : 0) |
                 (taken & ENTRY_NEW_OWNER ? ORIGIN_SET_OWNER : 0);
    if (taken & ENTRY_NEW_XATTRS && op->flusher->core->config.xattrs && !op->keep_xattrs)
        attrs.set |= ORIGIN_SET_XATTRS;
    return attrs;
}

void step_record(struct flush_op *op, enum progress progress)
{
    op->intent.published = progress;
    op_record(op);
}

int step_has_digest(struct origin *origin, uint64_t expected, const char *path,
                    const struct version *version)
{
    if (!expected || !step_checks(origin) || !S_ISREG(version->mode) || !version->size)
        return 0;
    auto_free struct digest *digest = NEW(struct digest);
    int rc = origin->ops->read(origin, path, version, 0, version->size, digest_add, digest);

    /* What is gone cannot be destroyed, and what cannot be read has only its version. */
    if (rc == -ENOENT || rc == -EACCES)
        return 0;
    return rc ?: digest_end(digest) == expected ? 0 : -ESTALE;
}

int step_check_digest(struct origin *origin, const struct flush_op *op, const char *path,
                      const struct version *version)
{
    return step_has_digest(origin, op->digest, path, version);
}

void copied_free(struct copied *list)
{
    while (list) {
        auto_free struct copied *first = list;

        copied_free(first->children);
        list = first->next;
    }
}
