#include "stage/flush/tree.h"

#include <string.h>
#include <sys/param.h>

/* Each file saves four requests, and the tree costs about as many. */
#define LEAST_FILES 4
/* All members are completed under the lock at once. */
#define MOST_MEMBERS 4096
#define MOST_VISITS (2 * MOST_MEMBERS)
#define MOST_LINGER (2 * SECOND)
/* A smaller tree trusts what is known of its name, as little is lost if that is taken. */
#define MOST_FILES_UNASKED 64

static struct tree *tree_new(struct flush_op *op)
{
    struct tree *tree = NEW(struct tree);

    tree->root = (struct member){op, tree};
    STAILQ_INIT(&tree->members);
    op->member = &tree->root;
    return tree;
}

static void tree_free(struct tree *tree)
{
    tree->root.op->member = NULL;
    map_clear(&tree->wanted);
    map_clear(&tree->names);
    free(tree->awaited);
    free(tree);
}

/* Whether the entry needs nothing but to be made, as one of the tree's user. */
static bool fits(const struct tree *tree, const struct dirty_entry *dirty, struct entry *entry)
{
    struct flusher *flusher = tree->root.op->flusher;
    const uint32_t unfit = ENTRY_INTENT | ENTRY_EXCLUSIVE | ENTRY_ARCHIVE;

    return dirty && !dirty->op && dirty->user == tree->root.op->user &&
           (dirty->kind == RULE_FLUSH || dirty->kind == RULE_HOLD ||
            (dirty->kind != RULE_PACK && dirty->kind != RULE_LOCAL &&
             entry_get(flusher->cache, dirty->ino, entry) && S_ISDIR(entry->mode))) &&
           entry_load(flusher->inodes, dirty->ino, entry) && entry->names == 1 &&
           !(entry->flags & unfit) && !entry_is_there(flusher->cache, entry->ino) &&
           (S_ISDIR(entry->mode) || S_ISLNK(entry->mode) ||
            (S_ISREG(entry->mode) && entry->size <= SHORT_OP_BYTES &&
             entry_complete(flusher->cache, entry)));
}

static bool comes_in_time(const struct tree *tree, const struct dirty_entry *dirty)
{
    return dirty->item.due <= tree->horizon ||
           (tree->horizon > URGENT_SYNC && space_pressure(tree->root.op->flusher->space));
}

struct survey {
    struct tree *tree;
    const struct dirty_entry *asker;
    unsigned visits, files;
};

static void survey_directory(struct survey *survey, uint64_t dir)
{
    struct tree *tree = survey->tree;
    struct flusher *flusher = tree->root.op->flusher;
    struct entry entry;
    struct slot slot;

    for (struct place place = {dir}; tree->awaited_count < MOST_MEMBERS &&
                                     survey->visits++ < MOST_VISITS &&
                                     slot_next(flusher->cache, &place, &slot);) {
        const struct dirty_entry *dirty = dirty_find(flusher, slot.here);
        if (!fits(tree, dirty, &entry))
            continue;
        map_put(&tree->wanted, entry.ino)->number = 1;
        tree->awaited[tree->awaited_count++] = entry.ino;
        survey->files += S_ISREG(entry.mode) && entry.size && comes_in_time(tree, dirty) &&
                         (dirty->state != DIRTY_IDLE || dirty == survey->asker);
        if (S_ISDIR(entry.mode))
            survey_directory(survey, entry.ino);
    }
}

static void heed_urgency(struct tree *tree, const struct dirty_entry *dirty)
{
    if (dirty_urgent(dirty))
        tree->horizon =
            MIN(tree->horizon, dirty->urgent_waits[URGENT_TASK] ? URGENT_TASK : URGENT_SYNC);
}

/* Files come due one by one after their directory, so in the background a tree waits a little. */
void tree_consider(struct flush_op *op, const struct dirty_entry *asker)
{
    struct flusher *flusher = op->flusher;
    const struct stage_config *config = &flusher->core->config;
    const struct dirty_entry *dirty = dirty_find(flusher, op->ino);
    const int64_t now = clock_now();
    struct entry dir;

    if (!origin_can(flusher->core, ORIGIN_TREES) || op->exclusive || dirty->failure ||
        dirty->futile_steps || !entry_get(flusher->cache, op->ino, &dir))
        return;
    struct survey survey = {tree_new(op), asker};
    struct tree *tree = survey.tree;
    tree->horizon = now + MIN(config->flush_delay / 4, MOST_LINGER);
    heed_urgency(tree, asker);
    heed_urgency(tree, dirty);
    tree->awaited = must(reallocarray(NULL, MOST_MEMBERS, sizeof *tree->awaited));
    survey_directory(&survey, op->ino);
    if (survey.files < LEAST_FILES) {
        tree_free(tree);
        return;
    }
    tree->known_free = survey.files < MOST_FILES_UNASKED && dir.checked > now - config->ttl;
    op->intent.published = PROGRESS_TREE;
    blob_put(flusher->cache, BLOB_INTENT, op->ino, &op->intent, sizeof op->intent);
}

static bool same_place(const struct place *a, const struct place *b)
{
    return a->dir == b->dir && !strcmp(a->name, b->name);
}

void tree_plan(struct flusher *flusher, const struct dirty_entry *dirty, struct step *step)
{
    const struct dirty_entry *top = dirty_find(flusher, step->ino);
    const struct tree *tree = top && top->op && top->op->member ? top->op->member->tree : NULL;
    struct step next = {STEP_NONE};
    struct place place;
    struct entry entry;

    if (!tree || tree->state != TREE_OPEN || !comes_in_time(tree, dirty))
        return;
    /* The highest entry on the way up that is not built yet is the one to take a step. */
    for (uint64_t ino = dirty->ino; link_find(flusher->cache, ino, HERE, &place); ino = place.dir) {
        const struct dirty_entry *each = dirty_find(flusher, ino);
        const struct flush_op *op = each ? each->op : NULL;

        if (op && (!op->member || op->member->tree != tree || !same_place(&op->intent.to, &place)))
            return;
        if (op == tree->root.op) {
            *step = next.kind ? next : *step;
            return;
        }
        if (op && each->state == DIRTY_RUNNING)
            next = (struct step){STEP_WAIT, ino};
        if (op)
            continue;
        if (!map_get(&tree->wanted, ino).key || !fits(tree, each, &entry) ||
            map_get(&tree->names, place_hash(&place)).key)
            return;
        next = (struct step){S_ISDIR(entry.mode) ? STEP_MKDIR : STEP_PUT, ino, .to = place,
                             .in_tree = true};
    }
}

static struct member *member_new(struct flush_op *op, struct member *parent)
{
    op->member = NEW(struct member);
    *op->member = (struct member){op, parent->tree, parent};
    return op->member;
}

void tree_join(struct flush_op *op)
{
    struct tree *tree = member_new(op, op_above(op->flusher, &op->intent)->member)->tree;

    map_put(&tree->names, place_hash(&op->intent.to))->number = 1;
    map_remove(&tree->wanted, op->ino);
    tree->running++;
}

/* The members of a root that has been completed are each a root now. */
void tree_restore(struct flush_op *op)
{
    const struct flush_op *above = op_above(op->flusher, &op->intent);

    op->transfer.began = LONG_AGO;
    op->digest_written = op->intent.replaces.stamp;
    if (!above) {
        tree_new(op)->state = TREE_CLOSED;
        return;
    }
    struct member *member = member_new(op, above->member);
    STAILQ_INSERT_TAIL(&member->tree->members, member, all);
}

void tree_hurry(const struct flush_op *op, const struct dirty_entry *dirty)
{
    if (op && op->member && op->member->tree->state != TREE_CLOSED)
        heed_urgency(op->member->tree, dirty);
}

static void member_ended(struct member *member)
{
    struct flush_op *op = member->op;
    struct flusher *flusher = op->flusher;
    struct dirty_entry *dirty = dirty_find(flusher, op->ino);
    struct tree *tree = member->tree;

    tree->running--;
    if (op->outcome != OUTCOME_DONE) {
        tree->spoiled |= op->outcome == OUTCOME_UNCERTAIN;
        op->outcome = op->outcome == OUTCOME_UNCERTAIN ? OUTCOME_FAILED : op->outcome;
        free(TAKE(op->member));
        flush_complete(op);
        return;
    }
    op_unload(op);
    member->parent->sync = op->sync.origin ? op->sync : member->parent->sync;
    op->intent.expected = op->st.version;
    op->intent.replaces.stamp = op->digest_written;
    blob_put(flusher->cache, BLOB_INTENT, op->ino, &op->intent, sizeof op->intent);
    STAILQ_INSERT_TAIL(&tree->members, member, all);
    dirty_op_stopped(dirty, false);
    waits_moved(dirty);
    tree_hurry(op, dirty);
}

/* The members that barriers wait for must hear of the failure. */
static void root_failed(struct tree *tree)
{
    struct flusher *flusher = tree->root.op->flusher;
    const struct member *member;

    tree->state = TREE_CLOSED;
    flush_complete(tree->root.op);
    STAILQ_FOREACH(member, &tree->members, all)
    {
        struct dirty_entry *dirty = dirty_find(flusher, member->op->ino);
        if (dirty->state == DIRTY_IDLE)
            dirty_queue(flusher, dirty);
    }
}

static void complete_tree(struct tree *tree)
{
    struct flush_op *root = tree->root.op;
    struct flusher *flusher = root->flusher;
    struct member *member = STAILQ_FIRST(&tree->members);

    tree_free(tree);
    flush_complete(root);
    while (member) {
        auto_free struct member *first = member;

        member = STAILQ_NEXT(member, all);
        first->op->member = NULL;
        dirty_op_began(flusher, dirty_find(flusher, first->op->ino), first->op);
        flush_complete(first->op);
        cache_checkpoint(flusher->cache);
    }
}

void tree_op_ended(struct flush_op *op)
{
    struct flusher *flusher = op->flusher;
    struct tree *tree = op->member->tree;

    if (op_is_member(op)) {
        member_ended(op->member);
    } else if (op->outcome == OUTCOME_UNCERTAIN) {
        root_failed(tree);
    } else if (tree->state == TREE_CLOSED || op->outcome != OUTCOME_DONE) {
        complete_tree(tree);
    } else {
        tree->state = TREE_OPEN;
        LIST_INSERT_HEAD(&flusher->trees, tree, all);
        op->claim.reserved = true;
        claims_review(flusher->fetcher);
        waits_moved(dirty_find(flusher, op->ino));
    }
}

/* While no member runs, all that can still join is in the queue. */
static bool awaits_more(struct tree *tree)
{
    for (; tree->awaited_count; tree->awaited_count--) {
        uint64_t ino = tree->awaited[tree->awaited_count - 1];
        const struct dirty_entry *dirty = dirty_find(tree->root.op->flusher, ino);

        if (dirty && dirty->state == DIRTY_QUEUED && comes_in_time(tree, dirty) &&
            map_get(&tree->wanted, ino).key)
            return true;
    }
    return false;
}

struct flush_op *tree_close_next(struct flusher *flusher)
{
    struct tree *tree;

    LIST_FOREACH (tree, &flusher->trees, all) {
        struct flush_op *root = tree->root.op;

        heed_urgency(tree, dirty_find(flusher, root->ino));
        /* Somebody else has the name, or nothing in it will be of use. */
        if (!root->claim.reserved || tree->spoiled)
            tree->horizon = 0;
        if (tree->running || awaits_more(tree))
            continue;
        LIST_REMOVE(tree, all);
        tree->state = TREE_CLOSED;
        root->claim.reserved = false;
        return root;
    }
    return NULL;
}
