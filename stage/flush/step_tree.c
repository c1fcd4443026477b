/* A tree's work at the origin: making its hidden directory, building each member, and giving it its
 * name. If another node has taken that, the members are moved into its directory one by one.
 */
#include "stage/flush/step.h"
#include "stage/flush/tree.h"

/* Nobody looks there, so its name need be durable only before the tree is published. */
static int make_hidden(struct origin *origin, struct flush_op *op)
{
    struct origin_put put = {op->temporary, .attrs = op->attrs, .target = op->target,
                             .unseen = true};

    if (op->snapshot)
        put.source = snapshot_source(op->snapshot, false, 0);
    op->sync = (struct origin_sync){op->temporary};
    origin_sync_later = &op->sync;
    int rc = S_ISDIR(op->intent.type)
                 ? origin->ops->mkdir(origin, op->temporary, &op->attrs, &op->st)
                 : origin->ops->put(origin, &put, &op->st);
    origin_sync_later = NULL;
    return rc;
}

static enum outcome build_member(struct origin *origin, struct flush_op *op)
{
    int rc = make_hidden(origin, op), own = op->snapshot ? snapshot_error(op->snapshot) : 0;

    if (!rc && !own)
        return OUTCOME_DONE;
    struct why detail = *origin_detail();
    int gone =
        origin_lasting(rc) ? 0 : origin->ops->remove(origin, op->temporary, op->intent.type, NULL);
    *origin_detail() = detail;
    op->error = own ?: origin_lasting(rc) || !failure_lasts(rc) ? rc : -EAGAIN;
    if (gone && gone != -ENOENT)
        return step_uncertain(op, own == -ECANCELED ? gone : op->error);
    /* The hidden path is longer than its own. */
    return own == -ECANCELED || failure_lasts(rc) != origin_lasting(rc) || rc == -ENAMETOOLONG
               ? OUTCOME_UNDONE
               : OUTCOME_FAILED;
}

static enum outcome start(struct origin *origin, struct flush_op *op)
{
    int rc =
        op->member->tree->known_free ? -ENOENT : origin->ops->stat(origin, op->claim.to, &op->st);

    if (!rc)
        return step_same_type(op, &op->st) ? OUTCOME_MERGED : OUTCOME_CONFLICT;
    if (rc != -ENOENT)
        return step_failed(op, rc);
    rc = make_hidden(origin, op);
    if (rc == -ENOENT)
        return OUTCOME_NO_PARENT;
    return rc ? step_refused(op, rc) : OUTCOME_DONE;
}

/* Finds out what has the member's name. An id may have been given again, so that of a directory
 * proves nothing. */
static int look_at(struct origin *origin, struct member *member)
{
    struct flush_op *op = member->op;
    const struct version *built = &op->intent.expected;
    int rc = origin->ops->stat(origin, op->claim.to, &op->st);

    if (rc || !step_same_type(op, &op->st))
        return rc == -ENOENT ? 0 : rc;
    if (S_ISDIR(op->intent.type)) {
        member->arrival = ARRIVAL_MERGED;
        return 0;
    }
    rc = !version_same_object(built, &op->st.version)
             ? -ESTALE
             : step_has_digest(origin, op->intent.replaces.stamp, op->claim.to, &op->st.version);
    member->arrival = rc ? ARRIVAL_NONE : ARRIVAL_WHOLE;
    return rc == -ESTALE ? 0 : rc;
}

/* What is refused here is sent again by itself, and so meets the refusal with its own name. */
static int move_in(struct origin *origin, struct member *member)
{
    struct flush_op *op = member->op;

    if (member->parent && member->parent->arrival != ARRIVAL_MERGED) {
        member->arrival = member->parent->arrival;
        return 0;
    }
    int rc =
        origin->ops->rename(origin, op->temporary, op->claim.to, op->intent.type, NULL, &op->st);
    if (!rc)
        member->arrival = ARRIVAL_WHOLE;
    else if (rc == -EEXIST || rc == -ENOTEMPTY)
        rc = S_ISDIR(op->intent.type) ? look_at(origin, member) : 0;
    return failure_lasts(rc) ? 0 : rc;
}

/* A rename to its own name syncs the directory, which the interrupted one may not have done. */
static int probe(struct origin *origin, struct member *member)
{
    struct flush_op *op = member->op;
    struct member *parent = member->parent;

    op->again = true;
    if (parent && (!parent->arrival || !op->intent.expected.mode))
        return 0;
    int rc = look_at(origin, member);
    if (rc || !member->arrival || (parent && TAKE_AS(parent->synced, true)))
        return rc;
    return origin->ops->rename(origin, op->claim.to, op->claim.to, op->intent.type, NULL,
                               &(struct origin_stat){0});
}

static int sync_member(struct origin *origin, struct member *member)
{
    return origin_sync_now(&member->sync);
}

static int forget(struct origin *origin, struct member *member)
{
    member->arrival = ARRIVAL_NONE;
    member->synced = false;
    return 0;
}

static int conclude(struct origin *origin, struct member *member)
{
    static const enum outcome outcomes[] = {[ARRIVAL_NONE] = OUTCOME_UNDONE,
                                            [ARRIVAL_WHOLE] = OUTCOME_DONE,
                                            [ARRIVAL_MERGED] = OUTCOME_MERGED};

    member->op->outcome = outcomes[member->arrival];
    return 0;
}

static int for_all(struct origin *origin, struct tree *tree,
                   int (*visit)(struct origin *, struct member *))
{
    int rc = visit(origin, &tree->root);

    for (struct member *member = STAILQ_FIRST(&tree->members); member && !rc;
         member = STAILQ_NEXT(member, all))
        rc = visit(origin, member);
    return rc;
}

static int publish(struct origin *origin, struct tree *tree)
{
    int rc = for_all(origin, tree, sync_member);

    if (rc)
        return rc;
    step_record(tree->root.op, PROGRESS_TREE_NAMED);
    return for_all(origin, tree, move_in);
}

enum outcome step_tree(struct origin *origin, struct flush_op *op)
{
    struct tree *tree = op->member->tree;

    if (op_is_member(op))
        return build_member(origin, op);
    if (tree->state == TREE_STARTING)
        return start(origin, op);

    const bool again = op->again;
    for_all(origin, tree, forget);
    int rc = again || tree->spoiled ? 0 : publish(origin, tree);
    if (!rc && tree->root.arrival != ARRIVAL_WHOLE)
        rc = origin->ops->abandon(origin, op->claim.to, op->temporary);
    if (!rc && again && op->intent.published != PROGRESS_TREE)
        rc = for_all(origin, tree, probe);
    if (rc)
        return step_uncertain(op, rc);
    for_all(origin, tree, conclude);
    return op->outcome;
}
