/* What a step that has happened means for its entry. The names here may have changed in any way
 * since it began; only the names there, which the op has claimed, are as it left them.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/op.h"

/* One of an object's links has gone, which also moves its ctime. */
static void unlinked(struct entry *entry)
{
    entry->seen.nlink -= entry->seen.nlink > 1;
    entry->seen.stamp = 0;
}

/* Gives `to` to the entry there. Returns the entry that had it, if another. */
static uint64_t take_name_there(struct flusher *flusher, const struct entry *entry,
                                const struct place *to)
{
    uint64_t holder = slot_get(flusher->cache, to).there;
    struct entry old;

    entry_name_there(flusher->inodes, entry->ino, to);
    if (holder == entry->ino || !entry_get(flusher->cache, holder, &old))
        return 0;
    unlinked(&old);
    entry_put(flusher->cache, &old);
    return holder;
}

static void drop_name_there(struct flusher *flusher, const struct entry *entry,
                            const struct place *from)
{
    if (slot_get(flusher->cache, from).there == entry->ino)
        slot_set(flusher->cache, from, THERE, 0);
    place_forget_answer(flusher->inodes, from);
}

/* The entry is a new object at `to`. Its other names there still lead to the old one, which lives
 * on as an entry without a name here, until they are replaced or removed. */
static uint64_t split(struct flusher *flusher, const struct entry *entry, const struct place *to)
{
    struct entry old = {0};

    for (struct link link = {0}; link_next_of(flusher->cache, entry->ino, LINKS_THERE, &link);) {
        if (link.place.dir == to->dir && !strcmp(link.place.name, to->name))
            continue;
        if (!old.ino) {
            old = entry_new(flusher->inodes, entry->mode, entry->uid, entry->gid);
            entry_born_as_old_copy(&old, entry);
            if (slot_get(flusher->cache, to).there == entry->ino)
                unlinked(&old);
            entry_put(flusher->cache, &old);
            patches_set(flusher->cache, old.ino, patches_of(flusher->cache, entry->ino));
        }
        entry_name_there(flusher->inodes, old.ino, &link.place);
    }
    patches_set(flusher->cache, entry->ino, (struct patches){0});
    return old.ino;
}

/* Only a file's owner may choose its mtime. The origin gives anybody else's change the present. */
static bool mtime_refused(const struct flush_op *op)
{
    uid_t uid = op->user ? op->user->uid : op->flusher->core->owner;

    return op->attrs.set & ORIGIN_SET_MTIME && S_ISREG(op->intent.type) && uid &&
           uid != op->st.version.uid && origin_can(op->flusher->core, ORIGIN_OWNERS);
}

static void adopt_mtime(struct flusher *flusher, struct entry *entry)
{
    if (entry->flags & (ENTRY_DIRTY | ENTRY_NEW_MTIME) || origin_can(flusher->core, ORIGIN_DISCARD))
        return;
    entry->mtime = entry->seen.mtime;
    open_file_adopt_mtime(flusher->inodes, entry->ino, entry->mtime);
}

static void take_version(struct flusher *flusher, struct entry *entry, const struct flush_op *op)
{
    entry->seen = op->st.version;
    entry->checked = op->transfer.began;
    entry->sent = MIN(entry->sent, op->intent.bytes.end);
    if (op->intent.published == PROGRESS_IN_PLACE && op->redo)
        entry->sent = MIN(entry->sent, op->intent.sent);
    if (!(op->attrs.set & ORIGIN_SET_MTIME) ||
        (op->intent.published == PROGRESS_IN_PLACE && mtime_refused(op)))
        adopt_mtime(flusher, entry);
}

/* After a step that keeps the bytes. What others did to mode and owner is left to be found. */
static void take_identity(struct entry *entry, const struct flush_op *op)
{
    const struct version *now = &op->st.version;

    if (op->foreign) {
        entry->checked = LONG_AGO;
        if (op->shared)
            entry_diverged(entry);
        return;
    }
    struct version kept = {now->id,    now->size,        now->mtime,      now->stamp,
                           now->nlink, entry->seen.mode, entry->seen.uid, entry->seen.gid};
    entry->seen = version_renewed(&entry->seen, kept, entry->names);
}

/* Names that were links of one file may now lead to several. */
static void allow_for_copies(struct cache *cache, struct entry *entry, uint32_t copy_links)
{
    if (!S_ISDIR(entry->mode) && links_count(cache, entry->ino, LINKS_THERE) > copy_links) {
        entry->seen.id = VERSION_ANY_ID;
        entry->seen.stamp = 0;
    }
}

/* Makes the entries below a directory that was moved as a copy stand for their copies. */
static void follow_copies(struct flusher *flusher, uint64_t dir, const struct copied *list)
{
    for (const struct copied *item = list; item; item = item->next) {
        const struct version *copy = &item->version;
        struct place place = place_of(dir, item->name);
        struct entry entry;

        if (!entry_load(flusher->inodes, slot_get(flusher->cache, &place).there, &entry) ||
            (entry.mode ^ copy->mode) & S_IFMT)
            continue;
        follow_copies(flusher, entry.ino, item->children);
        if (!entry.seen.mode)
            continue;
        entry.seen.id = copy->id;
        if (version_copy_of(&entry.seen, copy)) {
            entry.seen.mtime = copy->mtime;
            entry.seen.stamp = copy->stamp;
            entry.seen.nlink = copy->nlink;
        }
        allow_for_copies(flusher->cache, &entry, copy->nlink);
        entry_put(flusher->cache, &entry);
    }
}

static void apply_copy(struct entry *entry, struct flush_op *op)
{
    take_identity(entry, op);
    entry->seen.id = op->intent.expected.id;
    allow_for_copies(op->flusher->cache, entry, 1);
    follow_copies(op->flusher, entry->ino, op->copied);
    copied_free(TAKE(op->copied));
}

static void apply_directory(struct entry *dir, const struct flush_op *op)
{
    const struct version *now = &op->st.version;
    bool same_user = !origin_can(op->flusher->core, ORIGIN_OWNERS) ||
                     now->uid == (op->user ? op->user->uid : geteuid());
    bool ours = op->outcome == OUTCOME_DONE || (op->again && same_user);

    dir->checked = dir->used = op->transfer.began;
    entry_dir_made_there(dir);
    if (op->outcome == OUTCOME_MERGED) {
        entry_dir_found_there(dir);
        if (same_user)
            entry_attrs_changed(dir, op->intent.taken);
        else
            entry_changes_need_no_step(dir, ENTRY_CHANGES);
    }
    if (!ours) {
        entry_xattrs_outdated(dir);
        learn_attributes(dir, &op->st);
        return;
    }
    dir->seen = *now;
    if (op->outcome == OUTCOME_MERGED)
        entry_attrs_changed(
            dir, (now->mode != dir->mode ? ENTRY_NEW_MODE : 0) |
                     (now->uid != dir->uid || now->gid != dir->gid ? ENTRY_NEW_OWNER : 0));
    else if ((dir->mode & S_IRWXU) != S_IRWXU)
        entry_attrs_changed(dir, ENTRY_NEW_MODE);
}

static void apply_append(struct entry *entry, const struct flush_op *op, bool kept)
{
    const struct intent *intent = &op->intent;
    bool apart = intent->expected.size != intent->bytes.start ||
                 op->st.version.size != intent->bytes.end ||
                 (kept && !version_same_id(&entry->seen, &op->st.version));

    entry_log_appended(entry, !kept);
    if (kept && (!version_same_id(&entry->seen, &op->st.version) ||
                 intent->expected.size < intent->bytes.start))
        entry_log_shed(entry);
    if (apart)
        entry_diverged(entry);
}

/* `st` is the piece's, and becomes that of the file which it has made. */
static void count_piece(const struct entry *entry, struct flush_op *op)
{
    struct patches patches = patches_of(op->flusher->cache, entry->ino);

    patches.count++;
    patches.bytes = (patches.bytes ?: entry->seen.size) + op->st.version.size;
    patches_set(op->flusher->cache, entry->ino, patches);
    op->st.version.size = op->intent.bytes.end;
}

static void apply_attributes(struct entry *entry, const struct flush_op *op)
{
    const struct origin_attrs *attrs = &op->attrs;
    const struct version *now = &op->st.version;

    take_identity(entry, op);
    if (attrs->set & ORIGIN_SET_MODE)
        entry->seen.mode = op->foreign ? attrs->mode : now->mode;
    if (attrs->set & ORIGIN_SET_OWNER && !op->foreign) {
        entry->seen.uid = now->uid;
        entry->seen.gid = now->gid;
    }
    if (!op->foreign && mtime_refused(op))
        adopt_mtime(op->flusher, entry);
    if (op->intent.kind == STEP_OPEN_UP && entry->mode != attrs->mode)
        entry_attrs_changed(entry, ENTRY_NEW_MODE);
}

struct applied apply_step(struct flush_op *op, struct entry *entry)
{
    struct flusher *flusher = op->flusher;
    const struct intent *intent = &op->intent;
    bool kept = intent->to.dir && slot_get(flusher->cache, &intent->to).there == entry->ino;
    bool redo = op->redo && intent->kind != STEP_LINK;
    uint32_t content = S_ISREG(entry->mode) ? ENTRY_DIRTY : ENTRY_NEW_ATTRS & ~ENTRY_NEW_XATTRS;
    struct applied applied = {0};

    intent_end(flusher->cache, entry, redo ? intent->taken | content : 0);
    if ((intent->kind == STEP_PUT && intent->published != PROGRESS_IN_PLACE) ||
        (intent->kind == STEP_APPEND && !kept))
        applied.split = split(flusher, entry, &intent->to);
    if (intent->kind == STEP_MOVE || intent->kind == STEP_REMOVE)
        drop_name_there(flusher, entry, &intent->from);
    if (intent->to.dir) {
        applied.replaced = take_name_there(flusher, entry, &intent->to);
        if (!name_hidden(intent->to.name))
            entry_published(entry);
    }
    switch (intent->kind) {
    case STEP_MKDIR:
        apply_directory(entry, op);
        break;
    case STEP_PUT:
        entry_copy_written(entry, name_hidden(intent->to.name));
        take_version(flusher, entry, op);
        break;
    case STEP_APPEND:
        apply_append(entry, op, kept);
        take_version(flusher, entry, op);
        break;
    case STEP_PATCH:
        if (!origin_can(flusher->core, ORIGIN_PATCH))
            count_piece(entry, op);
        take_version(flusher, entry, op);
        break;
    case STEP_REMOVE:
        patches_set(flusher->cache, entry->ino, (struct patches){0});
        unlinked(entry);
        break;
    case STEP_SETATTR:
    case STEP_OPEN_UP:
        apply_attributes(entry, op);
        break;
    default:
        if (intent->published == PROGRESS_COPIED)
            apply_copy(entry, op);
        else
            take_identity(entry, op);
    }
    if (op->attrs.umasked && op->outcome == OUTCOME_DONE)
        acls_mode_inherited(flusher->inodes, entry, op->st.version.mode);
    if (origin_can(flusher->core, ORIGIN_DISCARD))
        entry_log_agrees(entry);
    if (!entry_is_there(flusher->cache, entry->ino)) {
        entry_copy_gone(entry);
        entry->sent = 0;
    }
    entry_put(flusher->cache, entry);
    return applied;
}
