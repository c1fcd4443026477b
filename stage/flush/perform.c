/* Doing one step at the origin; and the steps that make directories, remove and set attributes. */
#include <stdio.h>
#include <string.h>

#include "stage/flush/step.h"
#include "stage/flush/tree.h"

#define DAY (SECOND * 3600 * 24)
#define TEMPORARY_ABANDONED (7 * DAY)
#define ONLY_COPY_ABANDONED (30 * DAY)

static enum outcome make_directory(struct origin *origin, struct flush_op *op)
{
    int rc = origin->ops->mkdir(origin, op->claim.to, &op->attrs, &op->st);

    /* A refusal does not say that an earlier attempt has not made it. */
    if (rc != -EEXIST && !(op->again && origin_lasting(rc)))
        return !rc ? OUTCOME_DONE : rc == -ENOENT ? OUTCOME_NO_PARENT : step_refused(op, rc);
    rc = origin->ops->stat(origin, op->claim.to, &op->st);
    if (rc)
        return rc == -ENOENT ? OUTCOME_UNDONE : step_failed(op, rc);
    return step_same_type(op, &op->st) ? OUTCOME_MERGED : OUTCOME_CONFLICT;
}

static int add_if_hidden(void *names, const char *name, uint32_t type, const struct origin_stat *st)
{
    if (!name_hidden(name))
        return -ENOTEMPTY;
    xattr_append(names, &(struct xattr){name, "", 0});
    return 0;
}

/* A number with a leading zero marks what may be a live node's only copy. That keeps its own mtime,
 * so only its ctime says when it was last used. */
static bool abandoned(const char *name, const struct origin_stat *st)
{
    char number[20];
    int end = 0;

    if (sscanf(name, HIDDEN_PREFIX "%*16[0-9a-f]-%19[0-9a-f].tmp%n", number, &end) != 1 || !end ||
        name[end] || st->ctime == ORIGIN_NO_TIME)
        return false;
    return *number == '0' ? st->ctime < clock_wall() - ONLY_COPY_ABANDONED
                          : st->version.mtime < clock_wall() - TEMPORARY_ABANDONED;
}

/* Empties a directory of what lost nodes have left. -ENOTEMPTY if anything else is in it. */
static int remove_abandoned(struct origin *origin, const char *directory)
{
    struct origin_xattrs names = {0};
    int rc = origin->ops->list(origin, directory, add_if_hidden, &names);
    auto_free char *bytes = names.bytes;
    bool kept = !bytes;

    for (struct xattr each = {0}; !rc && xattr_next(&names, &each);) {
        auto_free char *path = path_join(directory, each.name);
        struct origin_stat st;

        rc = origin->ops->stat(origin, path, &st);
        if (!rc && !abandoned(each.name, &st))
            kept = true;
        else if (!rc && S_ISDIR(st.version.mode) && origin->ops->copy)
            rc = origin->ops->abandon(origin, path, path);
        else if (!rc)
            rc = origin->ops->remove(origin, path, st.version.mode & S_IFMT, NULL);
        rc = rc == -ENOENT ? 0 : rc;
    }
    return origin_lasting(rc) || rc == -ESTALE || (!rc && kept) ? -ENOTEMPTY : rc;
}

static enum outcome remove_name(struct origin *origin, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    const char *path = op->claim.from;
    bool checked = !S_ISDIR(intent->type) && !name_hidden(intent->from.name) && step_checks(origin);
    int rc = checked ? step_check_digest(origin, op, path, &intent->seen) : 0;

    if (rc && rc != -ESTALE)
        return step_failed(op, rc);
    rc = rc ?: origin->ops->remove(origin, path, intent->type, checked ? &intent->seen : NULL);
    if (rc == -ENOTEMPTY || rc == -EEXIST)
        rc = remove_abandoned(origin, path) ?: origin->ops->remove(origin, path, S_IFDIR, NULL);
    if (rc == -ENOTEMPTY || rc == -EEXIST)
        return OUTCOME_SPARED;
    if (rc == -ESTALE)
        return OUTCOME_CHANGED;
    if (rc == -ENOENT && checked && !op->again)
        return OUTCOME_VANISHED;
    return !rc || rc == -ENOENT ? OUTCOME_DONE : step_refused(op, rc);
}

/* Nothing is lost without it, so a refusal is no failure. */
static enum outcome set_directory_time(struct origin *origin, struct flush_op *op)
{
    const int64_t latest = (int64_t)op->intent.expected.size;

    if (latest) {
        enum outcome source = step_check_source(origin, op);
        if (source != OUTCOME_DONE)
            return source;
        /* An earlier attempt may have set it. */
        op->foreign |= op->st.version.mtime > latest &&
                       !(op->again && op->st.version.mtime <= op->intent.expected.mtime);
        if (op->foreign)
            return OUTCOME_DONE;
    }
    int rc = origin->ops->setattr(origin, op->claim.from, &op->attrs, &op->st);
    if (rc == -ENOENT || rc == -ESTALE)
        return rc == -ENOENT ? OUTCOME_VANISHED : OUTCOME_CHANGED;
    op->foreign = rc || !step_checks(origin) || op->st.version.id != op->intent.seen.id;
    return !rc || origin_lasting(rc) ? OUTCOME_DONE : step_failed(op, rc);
}

static enum outcome set_attributes(struct origin *origin, struct flush_op *op)
{
    const struct version *seen = &op->intent.seen, *found = &op->st.version;

    if (S_ISDIR(op->intent.type) && op->attrs.set == ORIGIN_SET_MTIME)
        return set_directory_time(origin, op);
    enum outcome source = step_check_source(origin, op);
    if (source != OUTCOME_DONE)
        return source;
    bool begun = op->again && op->foreign;
    /* An earlier attempt may itself have changed the mtime and the stamp. */
    if (op->again && step_checks(origin) && version_same_id(seen, found) &&
        seen->size == found->size &&
        (found->mtime == seen->mtime || op->intent.taken & ENTRY_NEW_MTIME))
        op->foreign = false;
    if (op->foreign && step_checks(origin) && !op->shared)
        return OUTCOME_CHANGED;
    int rc = op->shared ? 0 : step_check_digest(origin, op, op->claim.from, found);
    if (rc && rc != -ESTALE)
        return step_failed(op, rc);
    rc = rc ?: origin->ops->setattr(origin, op->claim.from, &op->attrs, &op->st);
    if (rc == -ENOENT || rc == -ESTALE)
        return rc == -ENOENT ? OUTCOME_VANISHED : OUTCOME_CHANGED;
    return !rc ? OUTCOME_DONE : begun ? step_failed(op, rc) : step_refused(op, rc);
}

int step_finish(struct origin *origin, const struct flush_op *op)
{
    const struct version *replaces = op->intent.replaced ? &op->intent.replaces : NULL;

    if (!origin->ops->finish)
        return 0;
    int rc = op->claim.from ? origin->ops->finish(origin, op->claim.from, NULL) : 0;
    return rc || !op->claim.to ? rc : origin->ops->finish(origin, op->claim.to, replaces);
}

void perform(struct origin *origin, struct flush_op *op)
{
    static enum outcome (*const steps[])(struct origin *, struct flush_op *) = {
        [STEP_MKDIR] = make_directory,   [STEP_PUT] = step_put,
        [STEP_APPEND] = step_append,     [STEP_PATCH] = step_patch,
        [STEP_MOVE] = step_move,         [STEP_LINK] = step_put,
        [STEP_REMOVE] = remove_name,     [STEP_SETATTR] = set_attributes,
        [STEP_OPEN_UP] = set_attributes,
    };

    op->foreign = op->redo = false;
    copied_free(TAKE(op->copied));
    int rc = op->again ? step_finish(origin, op) : 0;
    if (rc)
        op->outcome = step_failed(op, rc);
    else if (op->member)
        op->outcome = step_tree(origin, op);
    else if (op->intent.published >= PROGRESS_COPYING)
        op->outcome = step_probe_copy(origin, op);
    else
        op->outcome = steps[op->intent.kind](origin, op);
}
