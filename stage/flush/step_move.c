/* The steps that move a name, also where the origin can only copy. */
#include <string.h>

#include "stage/flush/step.h"

static int list_copied(struct origin *origin, const char *path, struct copied **list)
{
    struct origin_xattrs names = {0};
    int rc = origin_names(origin, path, &names);
    auto_free char *bytes = names.bytes;

    for (struct xattr each = {0}; !rc && bytes && xattr_next(&names, &each);) {
        auto_free char *child = path_join(path, each.name);
        size_t size = strlen(each.name) + 1;
        struct origin_stat st;

        if ((rc = origin->ops->stat(origin, child, &st))) {
            rc = rc == -ENOENT ? 0 : rc;
            continue;
        }
        struct copied *item = must(malloc(sizeof *item + size));
        *item = (struct copied){*list, .version = st.version};
        memcpy(item->name, each.name, size);
        *list = item;
        if (S_ISDIR(st.version.mode))
            rc = list_copied(origin, child, &item->children);
    }
    return rc == -ENOENT || origin_lasting(rc) ? 0 : rc;
}

/* The copy has its name, and `st` is its stat. */
static enum outcome finish_copy(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    const struct version *seen = &intent->seen, *copy = &intent->expected;
    int rc = intent->kind == STEP_LINK
                 ? 0
                 : origin->ops->remove_copied(origin, op->claim.from, op->claim.to,
                                              (int64_t)copy->stamp);

    if (!rc && S_ISDIR(intent->type))
        rc = list_copied(origin, op->claim.to, &op->copied);
    if (rc) {
        copied_free(TAKE(op->copied));
        return step_uncertain(op, rc);
    }
    const bool same =
        origin->can & ORIGIN_MTIMES ? version_copy_of(seen, copy) : seen->size == copy->size;
    op->foreign = !S_ISDIR(intent->type) &&
                  (op->foreign || !same || !version_same_object(copy, &op->st.version));
    return OUTCOME_DONE;
}

enum outcome step_copy(struct origin *origin, struct flush_op *op)
{
    struct intent *intent = &op->intent;
    const struct version *replaces = intent->replaced ? &intent->replaces : NULL;
    int64_t began = 0;

    step_record(op, PROGRESS_COPYING);
    int rc = origin->ops->copy(origin, op->claim.from, op->temporary, &began, &op->st);
    const bool copied = !rc;
    if (copied) {
        intent->expected = op->st.version;
        intent->expected.stamp = (uint64_t)began;
        step_record(op, PROGRESS_COPIED);
        rc = origin->ops->rename(origin, op->temporary, op->claim.to, intent->type, replaces,
                                 &op->st);
    }
    if (!rc)
        return finish_copy(origin, op);

    const bool taken = copied && (rc == -EEXIST || rc == -ENOTEMPTY);
    const bool moved = rc == -ENOENT || rc == -ESTALE;
    struct why detail = *origin_detail();
    if ((copied && !taken && !moved && !origin_lasting(rc)) ||
        origin->ops->abandon(origin, op->claim.to, op->temporary))
        return step_uncertain(op, rc);
    *origin_detail() = detail;
    op->error = rc;
    return taken ? OUTCOME_CONFLICT : moved ? OUTCOME_UNDONE : OUTCOME_FAILED;
}

/* -ESTALE if `st` is not of the copy. Without ids, that takes its bytes. The original goes only
 * once the copy has its name. */
static int recognize_copy(struct origin *origin, const struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    const struct version *found = &op->st.version;
    struct origin_stat source;

    if (found->id != intent->expected.id || !step_same_type(op, &op->st))
        return -ESTALE;
    if (found->id || S_ISDIR(intent->type))
        return 0;
    int rc = origin->ops->stat(origin, op->claim.from, &source);
    if (rc)
        return rc == -ENOENT ? 0 : rc;
    if (!S_ISREG(intent->type))
        return intent->replaced && version_same(&intent->replaces, found) ? -ESTALE : 0;
    return origin_compare_files(origin, op->claim.to, found, op->claim.from, &source.version);
}

enum outcome step_probe_copy(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    int rc = origin->ops->abandon(origin, op->claim.to, op->temporary);

    if (!rc && intent->published == PROGRESS_COPYING)
        return OUTCOME_UNDONE;
    rc = rc ?: origin->ops->stat(origin, op->claim.to, &op->st) ?: recognize_copy(origin, op);
    if (rc && rc != -ENOENT && rc != -ESTALE)
        return step_uncertain(op, rc);
    return rc ? OUTCOME_UNDONE : finish_copy(origin, op);
}

/* The target's name already leads to the file, or to the same bytes. */
static enum outcome drop_source(struct origin *origin, struct flush_op *op,
                                const struct origin_stat *target)
{
    const struct version source = op->st.version;
    int rc = origin->ops->remove(origin, op->claim.from, op->intent.type, &source);

    if (rc && rc != -ENOENT && rc != -ESTALE)
        return step_uncertain(op, rc);
    op->st = *target;
    if (source.id && source.id == target->version.id) {
        op->st.version.stamp = 0;
        op->st.version.nlink -= op->st.version.nlink > 1;
    }
    return OUTCOME_DONE;
}

/* Equal bytes are no conflict, unless taking them would part the file from its other links. */
static enum outcome meet_target(struct origin *origin, struct flush_op *op)
{
    struct origin_stat target;

    if (op->exclusive || op->foreign || !S_ISREG(op->intent.type) ||
        (!name_hidden(op->intent.from.name) && op->st.version.nlink > 1))
        return OUTCOME_CONFLICT;
    int rc = origin->ops->stat(origin, op->claim.to, &target);
    if (!rc && (!step_same_type(op, &target) || target.fixed))
        return OUTCOME_CONFLICT;
    rc = rc
             ?: origin_compare_files(origin, op->claim.to, &target.version, op->claim.from,
                                     &op->st.version);
    if (rc == -ESTALE || origin_lasting(rc))
        return OUTCOME_CONFLICT;
    return !rc             ? drop_source(origin, op, &target)
           : rc == -ENOENT ? OUTCOME_UNDONE
                           : step_failed(op, rc);
}

/* `st` is the source's stat. */
static enum outcome rename_now(struct origin *origin, struct flush_op *op,
                               const struct version *replaces)
{
    step_record(op, PROGRESS_PUBLISHED);
    int rc = origin->ops->rename(origin, op->claim.from, op->claim.to, op->intent.type, replaces,
                                 &op->st);
    if (rc == -EXDEV && origin->ops->copy)
        return step_copy(origin, op);
    if (rc == -ENOTEMPTY || rc == -EEXIST || rc == -EISDIR || rc == -ENOTDIR)
        return meet_target(origin, op);
    if (rc == -ESTALE)
        return OUTCOME_UNDONE;
    if (rc != -ENOENT)
        return !rc ? OUTCOME_DONE : op->again ? step_failed(op, rc) : step_refused(op, rc);
    enum outcome source = step_check_source(origin, op);
    return source == OUTCOME_DONE ? OUTCOME_NO_PARENT : source;
}

/* What has the new name may also be another node's file of the same size. */
static enum outcome finish_half_move(struct origin *origin, struct flush_op *op,
                                     const struct version *target)
{
    const struct intent *intent = &op->intent;

    if (!S_ISDIR(intent->type) && (op->foreign || target->size != intent->seen.size))
        return OUTCOME_UNDONE;
    int rc = S_ISREG(intent->type) ? origin_compare_files(origin, op->claim.to, target,
                                                          op->claim.from, &op->st.version)
                                   : 0;
    if (rc == -ESTALE || rc == -ENOENT)
        return OUTCOME_UNDONE;
    return !rc || origin_lasting(rc) ? rename_now(origin, op, target) : step_failed(op, rc);
}

static enum outcome probe_move(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    struct origin_stat target;

    if (!intent->published || !step_checks(origin))
        return OUTCOME_UNDONE;
    /* Without ids, a file's rename takes several requests, and may have left what a put does. */
    if (!intent->seen.id && S_ISREG(intent->type) && origin->ops->abandon)
        origin->ops->abandon(origin, op->claim.to, op->temporary);
    int rc = origin->ops->stat(origin, op->claim.to, &target);
    if (rc && rc != -ENOENT)
        return step_failed(op, rc);
    enum outcome source = step_check_source(origin, op);
    if (source == OUTCOME_UNCERTAIN)
        return source;
    bool arrived = !rc && step_same_type(op, &target) &&
                   !(intent->replaced && version_same(&intent->replaces, &target.version));
    if (!arrived)
        return OUTCOME_UNDONE;
    /* Without ids a rename is a copy and a removal, and may be half done. What has a hidden name
     * is ours, whatever another node has put under the old one since. */
    bool in_steps =
        !intent->seen.id || (S_ISDIR(intent->type) && intent->seen.id == VERSION_ANY_ID);
    if (in_steps && source == OUTCOME_DONE && !(op->foreign && name_hidden(intent->to.name)))
        return finish_half_move(origin, op, &target.version);
    /* A name is claimed with a link, and the old one is then removed. */
    bool linked = source == OUTCOME_DONE && target.version.id && !S_ISDIR(intent->type) &&
                  version_same_object(&target.version, &op->st.version);
    if (linked && drop_source(origin, op, &target) != OUTCOME_DONE)
        return OUTCOME_UNCERTAIN;
    if (!linked && source == OUTCOME_DONE && target.version.id != intent->seen.id)
        return OUTCOME_UNDONE;
    if (!linked)
        op->st = target;
    op->foreign = !S_ISDIR(intent->type) &&
                  (intent->seen.id ? !version_same_object(&intent->seen, &target.version)
                                   : intent->seen.size != target.version.size);
    return OUTCOME_DONE;
}

enum outcome step_move(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    struct origin_stat target;

    if (op->again)
        return probe_move(origin, op);
    enum outcome source = step_check_source(origin, op);
    if (source != OUTCOME_DONE)
        return source;
    /* What is moved aside for its readers is later removed without a check. */
    if (op->removed && op->foreign && step_checks(origin) && !S_ISDIR(intent->type))
        return OUTCOME_CHANGED;
    int rc = intent->replaced ? step_check_digest(origin, op, op->claim.to, &intent->replaces)
             : op->removed    ? step_check_digest(origin, op, op->claim.from, &intent->seen)
                              : 0;
    if (rc == -ESTALE)
        return intent->replaced ? meet_target(origin, op) : OUTCOME_CHANGED;
    /* Without ids a directory moves in many steps, and would merge with one that is there. */
    if (!rc && S_ISDIR(intent->type) && !intent->seen.id && step_checks(origin) &&
        !name_hidden(intent->to.name))
        rc = origin->ops->stat(origin, op->claim.to, &target) ?: -EEXIST;
    if (rc && rc != -ENOENT)
        return rc == -EEXIST ? OUTCOME_CONFLICT : step_failed(op, rc);
    return rename_now(origin, op, intent->replaced ? &intent->replaces : NULL);
}
