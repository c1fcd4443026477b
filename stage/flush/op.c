/* Preparing a step at the origin. An op claims its paths, so that no other op and no query
 * works on them meanwhile, and takes over the entry's record of the changes that it carries. Its
 * intent is committed before its thread starts.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush/in_place.h"

/* A leading zero marks a name that may hold the only copy of a file, which others must not take for
 * litter. */
struct place hidden_place(struct flusher *flusher, uint64_t dir, uint64_t number, bool keeps)
{
    struct place place = {dir};

    snprintf(place.name, sizeof place.name, HIDDEN_PREFIX "%016" PRIx64 "-%s%" PRIx64 ".tmp",
             cache_identity(flusher->cache), keeps ? "0" : "", number);
    return place;
}

struct flush_op *op_new(struct flusher *flusher, uint64_t ino, enum step_kind kind)
{
    struct flush_op *op = NEW(struct flush_op);

    op->flusher = flusher;
    op->claim.ino = op->ino = ino;
    op->intent.kind = kind;
    op->user = dirty_find(flusher, ino)->user;
    LIST_INSERT_HEAD(&flusher->ops, op, all);
    return op;
}

void op_unload(struct flush_op *op)
{
    if (op->file)
        open_file_release(TAKE(op->file));
    snapshot_release(TAKE(op->snapshot));
    free(TAKE(op->claim.source));
    free(TAKE(op->target));
    free(TAKE(op->attrs.xattrs.bytes));
    free(TAKE(op->attrs.acls.bytes));
    op->earlier = NULL;
}

void op_free(struct flush_op *op)
{
    op_unload(op);
    LIST_REMOVE(op, all);
    claim_drop(op->flusher->fetcher, &op->claim);
    free(op->claim.from);
    free(op->claim.to);
    free(op->temporary);
    free(op->detail);
    copied_free(op->copied);
    in_place_free(op->in_place);
    free(op);
}

void op_keep_detail(struct flush_op *op)
{
    const char *text = origin_detail()->text;

    free(op->detail);
    op->detail = *text && op->outcome >= OUTCOME_FAILED ? must(strdup(text)) : NULL;
}

void op_record(struct flush_op *op)
{
    LOCKED(op->flusher->core);
    blob_put(op->flusher->cache, BLOB_INTENT, op->ino, &op->intent, sizeof op->intent);
}

void intent_end(struct cache *cache, struct entry *entry, uint32_t returned)
{
    if (S_ISREG(entry->mode)) {
        changes_end(cache, entry, returned & ENTRY_REWRITTEN);
        blob_delete(cache, BLOB_PROGRESS, entry->ino);
    }
    entry_intent_ended(entry, returned);
    blob_delete(cache, BLOB_INTENT, entry->ino);
}

void intent_withdraw(struct cache *cache, struct entry *entry, const struct intent *intent)
{
    intent_end(cache, entry, intent->taken);
    entry->sent = MIN(entry->sent, intent->sent);
    /* A link that was removed again, or some of the extended attributes, may have moved the ctime
     * and left no other trace. */
    if (intent->kind == STEP_LINK ||
        (intent->kind == STEP_SETATTR && intent->taken & ENTRY_NEW_XATTRS))
        entry->seen.stamp = 0;
    entry_put(cache, entry);
}

struct flush_op *op_above(const struct flusher *flusher, const struct intent *intent)
{
    const struct dirty_entry *dir =
        intent->published == PROGRESS_MEMBER ? dirty_find(flusher, intent->to.dir) : NULL;

    return dir && dir->op && dir->op->member ? dir->op : NULL;
}

/* The directory of a batched step may be one that its batch makes. */
static char *path_in_batch(struct cache *cache, const struct place *place)
{
    size_t size = 0;
    char *path = place_path(cache, place, THERE);
    auto_free struct intent *above = path ? NULL : blob_get(cache, BLOB_INTENT, place->dir, &size);

    if (size != sizeof *above || above->kind != STEP_MKDIR || above->published != PROGRESS_BATCHED)
        return path;
    auto_free char *dir = path_in_batch(cache, &above->to);
    return dir ? path_join(dir, place->name) : NULL;
}

static void find_target(struct flusher *flusher, struct flush_op *op)
{
    const struct intent *intent = &op->intent;
    const struct flush_op *above = op_above(flusher, intent);

    if (op_is_batched(op)) {
        op->claim.to = path_in_batch(flusher->cache, &intent->to);
        return;
    }
    if (above) {
        op->claim.to = path_join(above->claim.to, intent->to.name);
        op->temporary = path_join(above->temporary, intent->to.name);
        return;
    }
    struct place hidden = hidden_place(flusher, intent->to.dir, intent->temporary, false);
    if (intent_in_subdir(intent)) {
        auto_free char *both = path_join(intent->from.name, hidden.name);
        hidden = place_of(hidden.dir, both);
    }
    op->claim.to = place_path(flusher->cache, &intent->to, THERE);
    op->temporary = place_path(flusher->cache, &hidden, THERE);
}

struct flush_op *op_for_intent(struct flusher *flusher, const struct entry *entry,
                               const struct intent *intent)
{
    enum step_kind kind = intent->kind;
    struct flush_op *op = op_new(flusher, entry->ino, kind);

    op->intent = *intent;
    op->claim.replaced = intent->replaced;
    if (intent->from.dir)
        op->claim.from = place_path(flusher->cache, &intent->from, THERE);
    else if (entry->ino == ROOT)
        op->claim.from = must(strdup(""));
    if (intent->to.dir)
        find_target(flusher, op);
    /* A step below has planned with the default ACL that there was when it began. */
    bool affects_below =
        (entry->mode & S_IRWXU) != S_IRWXU || (entry->flags | intent->taken) & ENTRY_NEW_ACLS;
    op->claim.below =
        S_ISDIR(intent->type) && kind != STEP_OPEN_UP && (kind != STEP_SETATTR || affects_below);
    op->claim.below &= !op_is_batched(op) || kind == STEP_MOVE;
    if ((intent->from.dir && !op->claim.from) || (intent->to.dir && !op->claim.to)) {
        op_free(op);
        return NULL;
    }
    return op;
}

/* Whether a new name in the directory may get an ACL from it. */
static bool passes_acls_on(const struct flusher *flusher, uint64_t ino)
{
    struct cache *cache = flusher->cache;
    const struct dirty_entry *dirty = dirty_find(flusher, ino);
    const struct intent *step = dirty && dirty->op ? &dirty->op->intent : NULL;
    struct entry dir;
    struct acls acls = entry_get(cache, ino, &dir) ? acls_of(cache, &dir) : (struct acls){0};

    free(acls.posix.bytes);
    /* The origin may still have a default ACL that was removed here. */
    return acls.inherited || !acls.stored || dir.flags & ENTRY_NEW_ACLS ||
           (step && step->kind == STEP_SETATTR && step->taken & ENTRY_NEW_ACLS);
}

static void load_acls(struct flusher *flusher, struct flush_op *op, const struct entry *entry)
{
    const struct intent *intent = &op->intent;
    bool makes =
        intent->kind == STEP_MKDIR || intent->kind == STEP_PUT || intent->kind == STEP_APPEND;
    bool is_new = makes && !entry->seen.mode;

    if (makes && !is_new)
        op->earlier = intent->replaced == entry->ino ? op->claim.to : op->claim.source;
    if (S_ISLNK(entry->mode) ||
        !origin_can(flusher->core, ORIGIN_POSIX_ACLS | ORIGIN_OPAQUE_ACLS) ||
        !(is_new || intent->taken & ENTRY_NEW_ACLS))
        return;
    struct acls acls = acls_of(flusher->cache, entry);
    op->attrs.acls = acls.posix;
    op->attrs.umasked = is_new ? acls.umasked : 0;
    if (origin_can(flusher->core, ORIGIN_POSIX_ACLS) &&
        (acls.posix.size || intent->taken & ENTRY_NEW_ACLS ||
         passes_acls_on(flusher, intent->to.dir)))
        op->attrs.set |= ORIGIN_SET_ACLS;
}

/* The digest of what the step replaces, removes or changes, where that is unsettled. */
static uint64_t digest_at_stake(struct flusher *flusher, const struct intent *intent, uint64_t ino)
{
    bool own = intent->kind == STEP_REMOVE || intent->kind == STEP_SETATTR;
    uint64_t digest = 0;
    struct entry entry;

    if (entry_get(flusher->cache, own ? ino : intent->replaced, &entry) &&
        !(entry.flags & ENTRY_SPILLED))
        unsettled_find(flusher->cache, &entry, &digest);
    return intent->kind == STEP_APPEND ? 0 : digest;
}

static void load_attrs(struct flusher *flusher, struct flush_op *op, const struct entry *entry,
                       enum rule_kind rule)
{
    struct origin_attrs *attrs = &op->attrs;
    enum step_kind kind = op->intent.kind;
    bool own_mtime = rule != RULE_LOG && rule != RULE_MARKER && kind != STEP_APPEND;

    *attrs = (struct origin_attrs){ORIGIN_SET_MODE | ORIGIN_SET_OWNER,
                                   entry->mode,
                                   entry->uid,
                                   entry->gid,
                                   entry->mtime,
                                   entry->size};
    if (kind == STEP_SETATTR) {
        attrs->set = op->intent.taken & ENTRY_NEW_ATTRS & ~ENTRY_NEW_ACLS;
        attrs->set |= attrs->set & ORIGIN_SET_OWNER ? ORIGIN_SET_MODE : 0;
    } else if (kind == STEP_OPEN_UP) {
        attrs->set = ORIGIN_SET_MODE;
        attrs->mode = entry->seen.mode | S_IRWXU;
    } else if (kind == STEP_MKDIR) {
        attrs->mode |= S_IRWXU;
    } else if (own_mtime) {
        attrs->set |= ORIGIN_SET_MTIME;
    }
    load_acls(flusher, op, entry);
    op->digest = digest_at_stake(flusher, &op->intent, entry->ino);
    op->exclusive = entry->flags & ENTRY_EXCLUSIVE;
    const struct rule own = entry_rule(flusher->core, entry);
    op->opens_any = !op->exclusive && !entry->size && S_ISREG(entry->mode) &&
                    rule_locks_at_origin(flusher->core, &own);
    op->removed = !entry->names;
    op->alone = kind == STEP_APPEND && !op->intent.replaced && own.private;
    op->shared = entry->flags & ENTRY_APPENDED;
    if (S_ISLNK(entry->mode))
        op->target = blob_get(flusher->cache, BLOB_TARGET, entry->ino, NULL);
    if (!(entry->flags & ENTRY_XATTRS_KNOWN)) {
        op->keep_xattrs = op->intent.replaced == entry->ino;
    } else if (flusher->core->config.xattrs && origin_can(flusher->core, ORIGIN_XATTRS) &&
               kind != STEP_OPEN_UP) {
        attrs->xattrs.bytes =
            blob_get(flusher->cache, BLOB_XATTRS, entry->ino, &attrs->xattrs.size);
        if (kind != STEP_SETATTR && (attrs->xattrs.size || kind == STEP_PATCH))
            attrs->set |= ORIGIN_SET_XATTRS;
    }
}

static bool sends_bytes(const struct intent *intent)
{
    return S_ISREG(intent->type) &&
           (intent->kind == STEP_PUT || intent->kind == STEP_APPEND || intent->kind == STEP_PATCH);
}

/* A version that no stat can match stands for one that this node has not seen. */
static struct version version_seen(const struct entry *entry)
{
    struct version seen = entry->seen;

    seen.mtime = entry->flags & ENTRY_DIVERGED ? INT64_MIN : seen.mtime;
    return seen;
}

/* The origin's last copy is about to go: a body that somebody still uses must stay. */
static void keep_body(struct flusher *flusher, struct entry *entry)
{
    if (S_ISREG(entry->mode) && links_count(flusher->cache, entry->ino, LINKS_THERE) == 1 &&
        (entry->names || open_file_find(flusher->inodes, entry->ino)))
        entry_body_is_only_copy(entry);
}

/* Fixes which bytes go. Returns 1 if there are none to send yet. */
static int load_bytes(struct flusher *flusher, struct dirty_entry *dirty, struct flush_op *op,
                      struct entry *entry, bool lines)
{
    struct intent *intent = &op->intent;
    bool appends = intent->kind == STEP_APPEND, kept = intent->replaced == entry->ino;

    op->file = open_file_hold(flusher->inodes, entry);
    open_file_begin_flush(op->file, entry);
    lines = lines && open_info(flusher->inodes, entry->ino).writers;
    intent->bytes = (struct range){0, entry->size};
    intent->taken = entry->flags & ENTRY_CHANGES;
    if (appends) {
        intent->bytes.start =
            kept || !entry_is_there(flusher->cache, entry->ino) ? MIN(entry->sent, entry->size) : 0;
        if (lines)
            intent->bytes.end = contents_last_line_end(op->file, intent->bytes);
        intent->taken &= ENTRY_NEW_MTIME | (intent->bytes.end == entry->size ? ENTRY_DIRTY : 0) |
                         (kept ? 0 : ENTRY_NEW_ATTRS);
        if (intent->bytes.start == intent->bytes.end && (kept || lines)) {
            entry_changes_need_no_step(entry, kept ? intent->taken : 0);
            entry_put(flusher->cache, entry);
            return 1;
        }
    }
    bool firm = intent->kind != STEP_PUT || dirty_urgent(dirty) || dirty->spill ||
                dirty_overdue(dirty) || !LIST_EMPTY(&dirty->waits[UNTIL_MOVED]);
    return snapshot_take(flusher, entry, intent->bytes.end, firm, &op->snapshot);
}

/* What was never fetched comes from the origin's copy, which may have another name. */
static void find_source(struct flusher *flusher, struct flush_op *op, const struct entry *entry)
{
    op->copy_xattrs = flusher->core->config.xattrs && origin_can(flusher->core, ORIGIN_XATTRS) &&
                      !(entry->flags & ENTRY_XATTRS_KNOWN) && op->intent.kind == STEP_PUT &&
                      op->intent.replaced != entry->ino;
    bool has_acls = origin_can(flusher->core, ORIGIN_POSIX_ACLS | ORIGIN_OPAQUE_ACLS) &&
                    entry->seen.mode && op->intent.kind == STEP_PUT &&
                    op->intent.replaced != entry->ino;
    if (!op->copy_xattrs && !has_acls && entry_complete(flusher->cache, entry))
        return;
    struct source source = source_of(flusher->core, entry);
    op->claim.source = source.path;
    op->copy_xattrs &= !source.member;
}

static void commit_intent(struct flusher *flusher, struct flush_op *op, struct entry *entry)
{
    struct intent *intent = &op->intent;
    struct entry other;

    if (intent->kind == STEP_MKDIR || intent->kind == STEP_SETATTR ||
        (intent->kind == STEP_PUT && !S_ISREG(entry->mode)))
        intent->taken =
            entry->flags & ENTRY_CHANGES & (intent->kind == STEP_SETATTR ? ENTRY_NEW_ATTRS : ~0U);
    intent->seen = version_seen(entry);
    /* What is open at the origin itself is that file, whoever has written to it. */
    if (open_info(flusher->inodes, entry->ino).direct &&
        (intent->kind == STEP_REMOVE || intent->kind == STEP_SETATTR)) {
        intent->seen = version_growing(intent->seen);
        intent->seen.size = 0;
    }
    intent->sent = entry->sent;
    intent->expected.mtime = entry->mtime;
    if (intent->kind == STEP_SETATTR && dirty_find(flusher, entry->ino)->times_only)
        intent->expected.size = entry->sent;
    if (intent->replaced && entry_get(flusher->cache, intent->replaced, &other)) {
        intent->replaces = version_seen(&other);
        if (other.ino != entry->ino) {
            keep_body(flusher, &other);
            entry_put(flusher->cache, &other);
        }
    }
    if (intent->kind == STEP_REMOVE)
        keep_body(flusher, entry);
    if (sends_bytes(intent))
        entry->sent = intent->bytes.end;
    entry_intent_began(entry, intent->taken);
    op->last = !(entry->flags & ENTRY_CHANGES);
    entry_put(flusher->cache, entry);
    blob_put(flusher->cache, BLOB_INTENT, entry->ino, intent, sizeof *intent);
}

struct flush_op *op_prepare(struct flusher *flusher, struct dirty_entry *dirty,
                            const struct step *step, bool lines, uint64_t *blocker)
{
    struct intent intent = {.kind = step->kind, .from = step->from, .to = step->to};
    struct entry entry;

    entry_load(flusher->inodes, step->ino, &entry);
    intent.type = entry.mode & S_IFMT;
    intent.published = step->in_tree   ? PROGRESS_MEMBER
                       : step->batched ? PROGRESS_BATCHED
                                       : PROGRESS_NONE;
    if (intent.to.dir) {
        if (!intent.to.name[0])
            intent.to =
                hidden_place(flusher, intent.to.dir, cache_new_number(flusher->cache), true);
        intent.temporary = cache_new_number(flusher->cache);
        intent.replaced = slot_get(flusher->cache, &intent.to).there;
    }
    struct flush_op *op = op_for_intent(flusher, &entry, &intent);
    if (op && sends_bytes(&intent))
        find_source(flusher, op, &entry);
    const struct claim *other =
        op && !step->in_tree ? claim_blocker(flusher->fetcher, &op->claim) : NULL;
    int rc = !op ? -EUCLEAN : other ? 1 : 0;
    if (!rc && sends_bytes(&intent))
        rc = load_bytes(flusher, dirty, op, &entry, lines);
    if (rc) {
        if (op)
            op_free(op);
        if (rc < 0)
            dirty_refuse(flusher, dirty, rc);
        else if (!other && (!lines || !(entry.flags & ENTRY_DIRTY)))
            dirty_queue(flusher, dirty);
        else if (!other)
            dirty_idle(flusher, dirty);
        *blocker = other ? other->ino : 0;
        return NULL;
    }
    if (sends_bytes(&intent))
        in_place_prepare(op, &entry);
    if (step->kind != STEP_FETCH)
        commit_intent(flusher, op, &entry);
    load_attrs(flusher, op, &entry, dirty->kind);
    return op;
}

/* Whether only the bytes can tell an interrupted put's file from another node's, and are at hand.
 */
static bool known_by_bytes(struct cache *cache, const struct intent *intent,
                           const struct entry *entry)
{
    return intent->kind == STEP_PUT && S_ISREG(intent->type) && intent->published &&
           intent->published != PROGRESS_BATCHED && !intent->expected.mode && entry->size &&
           entry->size == intent->bytes.end &&
           (entry->flags & (ENTRY_BODY | ENTRY_DIRTY)) == ENTRY_BODY &&
           entry_complete(cache, entry);
}

int op_prepare_again(struct flush_op *op, const struct dirty_entry *dirty)
{
    struct flusher *flusher = op->flusher;
    struct entry entry;

    entry_load(flusher->inodes, op->ino, &entry);
    op->again = true;
    op->last = false;
    if (op->intent.kind == STEP_APPEND || known_by_bytes(flusher->cache, &op->intent, &entry)) {
        int rc = snapshot_take(flusher, &entry, MIN(op->intent.bytes.end, entry.size), true,
                               &op->snapshot);
        if (rc)
            return rc;
        op->file = open_file_hold(flusher->inodes, &entry);
    }
    load_attrs(flusher, op, &entry, dirty->kind);
    return in_place_restore(op, &entry);
}
