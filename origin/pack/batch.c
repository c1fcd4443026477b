/* Turns changes into records. Each call first finds all that it needs, which may fail, and only
 * then adds to the batch.
 */
#include "origin/pack/batch.h"

#include <string.h>
#include <sys/random.h>

#include "util/text.h"

struct change {
    struct pack_batch *batch;
    int (*run)(const struct change *change, struct spot *spot);
    const char *path, *from;
    const struct origin_attrs *attrs;
    const void *bytes;
    size_t size;
    const struct version *expected;
    struct pack_entry *entry;
    struct record **record;
    int (*give_name)(const struct change *change, struct spot *from, struct spot *to);
};

static bool holds_other_than(const struct spot *spot, const struct version *expected)
{
    return spot->item && (!expected || record_is_directory(&spot->item->record) ||
                          !version_same(expected, &spot->entry.st.version));
}

static struct record record_from(const struct pack_batch *batch, const struct origin_attrs *attrs)
{
    return (struct record){.kind = S_ISDIR(attrs->mode) ? RECORD_DIRECTORY : RECORD_FILE,
                           .mode = attrs->mode,
                           .uid = own(batch)->uid ?: attrs->uid,
                           .gid = attrs->gid,
                           .mtime = attrs->mtime};
}

static int put(const struct change *change, struct spot *spot)
{
    struct pack_batch *batch = change->batch;
    struct record record = record_from(batch, change->attrs);
    auto_free char *target = NULL;

    if (holds_other_than(spot, change->expected))
        return -ESTALE;
    if (S_ISLNK(record.mode)) {
        if (!change->size || change->size >= PATH_MAX || memchr(change->bytes, 0, change->size))
            return -EINVAL;
        record.extra = target = must(strndup(change->bytes, change->size));
        record.extra_size = change->size + 1;
    }
    record.size = change->size;
    record.sum = content_sum(change->bytes, change->size);
    record.object = record.stamp = ref_hash(batch_next_ref(batch));
    int rc = batch_store(batch, spot->path, &record, change->bytes);
    if (rc < 0)
        return rc;
    batch->readers &= spot_readers(batch, spot, &record);
    spot_replace(batch, spot, &record);
    return 0;
}

/* Every node chooses the same id, unless a directory that had this name has taken it elsewhere. */
static int choose_directory_id(const struct spot *spot, uint64_t *id)
{
    const struct walk *walk = &spot->walk;
    bool any_moved = walk->snapshot->moved || walk->overlay->archive.footer.moved;

    for (uint64_t tries = 0;; tries++) {
        auto_group found = {0};

        *id = directory_id(directory_of(spot)->id, path_name(spot->path), tries);
        int rc = any_moved ? aliases_find(walk, *id, &found) : 0;
        if (rc < 0 || (!found.count && *id > TOP_ID))
            return rc;
    }
}

static int make_directory(const struct change *change, struct spot *spot)
{
    struct pack_batch *batch = change->batch;
    struct record record = record_from(batch, change->attrs);

    if (spot->item)
        return -EEXIST;
    record.kind = RECORD_DIRECTORY;
    record.mode = S_IFDIR | (record.mode & ALLPERMS);
    int rc =
        choose_directory_id(spot, &record.object) ?: batch_store(batch, spot->path, &record, NULL);
    if (rc < 0)
        return rc;
    batch->readers &= spot_readers(batch, spot, &record);
    spot_replace(batch, spot, &record);
    return 0;
}

/* Finds the source of a link or rename. That may add to the batch, so `to` is found again. */
static int with_source(const struct change *change, struct spot *to)
{
    auto_spot from = {0};
    int rc =
        spot_claim(change->batch, change->from, &from) ?: spot_find(change->batch, to->path, to);

    if (rc < 0 || !from.item)
        return rc ?: -ENOENT;
    return path_within(to->path, from.path) ? -EINVAL : change->give_name(change, &from, to);
}

static int make_link(const struct change *change, struct spot *from, struct spot *to)
{
    struct pack_batch *batch = change->batch;
    struct record record = from->item->record;

    if (record_is_directory(&record) || !batch_owns(batch, &record))
        return -EPERM;
    if (holds_other_than(to, change->expected))
        return -ESTALE;
    int rc = spot_carry(batch, from->item->archive, to, &record)
                 ?: spot_carry(batch, from->item->archive, from, &record);
    if (rc < 0)
        return rc;
    batch->readers &= spot_readers(batch, to, &record) & spot_readers(batch, from, &record);
    record.flags |= RECORD_LINKED;
    if (!(from->item->record.flags & RECORD_LINKED))
        spot_replace(batch, from, &record);
    spot_replace(batch, to, &record);
    return 0;
}

static int move(const struct change *change, struct spot *from, struct spot *to)
{
    struct pack_batch *batch = change->batch;
    struct record record = from->item->record;

    if (holds_other_than(to, change->expected))
        return -EEXIST;
    int rc = spot_may_close(from, to, &record, own(batch)->uid);
    if (rc < 0)
        return rc;
    if (record_is_directory(&record))
        rc = batch_owns(batch, &record) ? spot_count_move(from, from->item, &record) : -EPERM;
    else
        rc = spot_carry(batch, from->item->archive, to, &record);
    if (rc < 0)
        return rc;
    batch->readers &= spot_readers(batch, to, &record) & spot_readers(batch, from, &record);
    spot_replace(batch, from, NULL);
    spot_replace(batch, to, &record);
    return 0;
}

static void apply_attrs(const struct pack_batch *batch, const struct origin_attrs *attrs,
                        struct record *record)
{
    if (record_is_directory(record))
        record->kind = RECORD_DIRECTORY;
    if (attrs->set & ORIGIN_SET_MODE && !S_ISLNK(record->mode))
        record->mode = (record->mode & S_IFMT) | (attrs->mode & ALLPERMS);
    if (attrs->set & ORIGIN_SET_MTIME)
        record->mtime = attrs->mtime;
    if (attrs->set & ORIGIN_SET_OWNER) {
        record->uid = own(batch)->uid ?: attrs->uid;
        record->gid = attrs->gid;
    }
}

static int set_attrs(const struct change *change, struct spot *spot)
{
    struct pack_batch *batch = change->batch;
    auto_group links = {0};

    if (!spot->item)
        return -ENOENT;
    const struct record *old = &spot->item->record;
    struct record record = *old;
    if (!batch_owns(batch, old))
        return record_is_directory(old) && change->attrs->set == ORIGIN_SET_MTIME ? 0 : -EPERM;
    apply_attrs(batch, change->attrs, &record);
    /* Its records would no longer count, as they are in packs of the former owner's. */
    if (record_is_directory(old) && record.uid != old->uid && old->uid &&
        snapshot_has_others(batch->snapshot, 0))
        return why_set(origin_detail(), -EPERM,
                       "a directory in a user's pack cannot be given away");
    int rc = change->attrs->set & (ORIGIN_SET_MODE | ORIGIN_SET_OWNER)
                 ? spot_may_close(spot, spot, &record, own(batch)->uid)
                 : 0;
    if (rc == 0 && old->flags & RECORD_LINKED)
        rc = aliases_find(&spot->walk, old->object, &links);
    rc = rc ?: spot_carry(batch, spot->item->archive, spot, &record);
    if (rc < 0)
        return rc;
    batch->readers &= spot_readers(batch, spot, old) | spot_readers(batch, spot, &record);
    array_each (row, links.rows, links.count) {
        struct record link = record;

        link.parent = row->record->parent;
        link.name = row->record->name;
        if (key_compare(link.parent, link.name, old) && row->record->sum == old->sum &&
            row->record->kind == RECORD_FILE && owner_of(row->record, row->archive) == old->uid)
            batch_add(batch, link, row->record->self);
    }
    spot_replace(batch, spot, &record);
    return 0;
}

static int remove_name(const struct change *change, struct spot *spot)
{
    if (!spot->item)
        return -ENOENT;
    const struct record *record = &spot->item->record;
    int rc = 0;
    if (record_is_directory(record))
        rc = spot_remove_directory(change->batch, spot);
    else if (change->expected && holds_other_than(spot, change->expected))
        rc = -ESTALE;
    else
        spot_replace(change->batch, spot, NULL);
    if (rc == 0)
        change->batch->readers &= spot_readers(change->batch, spot, record);
    return rc;
}

static int adopt(const struct change *change, struct spot *spot)
{
    struct pack_batch *batch = change->batch;
    const struct version *version = change->expected;
    const struct origin_attrs attrs = {ORIGIN_SET_MODE | ORIGIN_SET_MTIME | ORIGIN_SET_OWNER,
                                       version->mode, version->uid, version->gid, version->mtime};
    struct record record = record_from(batch, &attrs);
    int rc = 0;

    if (spot->item && record_is_directory(&spot->item->record)) {
        if (!S_ISDIR(version->mode))
            return -EISDIR;
        record = spot->item->record;
        if (!batch_owns(batch, &record) && !(record.flags & RECORD_IMPLIED))
            return -EPERM;
        apply_attrs(batch, &attrs, &record);
    } else if (S_ISDIR(version->mode)) {
        rc = choose_directory_id(spot, &record.object);
    } else {
        record.content = batch_next_ref(batch);
        record.object = version->id ?: ref_hash(record.content);
        record.stamp = version->id ? 0 : record.object;
        record.size = change->bytes ? strlen(change->bytes) : version->size;
        record.extra = change->bytes;
        record.extra_size = change->bytes ? record.size + 1 : 0;
        record.sum = content_sum(change->bytes, change->bytes ? record.size : 0);
    }
    if (rc == 0)
        *change->record = spot_replace(batch, spot, &record);
    return rc;
}

static int attempt(const struct change *change)
{
    auto_spot spot = {0};
    int rc = 0;

    if (change->run)
        rc = spot_claim(change->batch, change->path, &spot) ?: change->run(change, &spot);
    if (rc < 0 || !change->entry)
        return rc;
    rc = spot_find(change->batch, change->path, &spot) ?: spot.item ? 0 : -ENOENT;
    if (rc == 0)
        *change->entry = spot.entry;
    return rc;
}

/* Only when a pack has gone does a batch move on to the view's present packs. */
static int attempt_anew(void *context, struct snapshot *snapshot)
{
    const struct change *change = context;
    struct pack_batch *batch = change->batch;

    snapshot_unref(batch->snapshot);
    batch->snapshot = view_snapshot(batch->view);
    steps_forget(&batch->overlay.steps);
    return attempt(change);
}

static int perform_step(struct change *change)
{
    int rc = attempt(change);

    if (rc == PACK_GONE)
        return view_run(change->batch->view, attempt_anew, change);
    return rc == -EBADMSG ? -EIO : rc;
}

static int perform(struct change change)
{
    struct change lookup = {change.batch, NULL, change.path, .entry = TAKE(change.entry)};

    return (change.run ? perform_step(&change) : 0) ?: perform_step(&lookup);
}

int batch_gather(struct pack_view *view, uint32_t uid, uint32_t gid, struct pack_batch **batch)
{
    uint64_t id = 0;

    while (id <= TOP_ID)
        if (getrandom(&id, sizeof id, 0) < 0)
            return -errno;
    struct pack_batch *made = *batch = NEW(struct pack_batch);
    *made = (struct pack_batch){view, view_snapshot(view), .readers = ALL_READERS};
    made->overlay.archive = (struct archive){
        .store = view->store,
        .path = (char *)"that is being written",
        .st = {.version = {.mode = S_IFREG | 0644, .uid = uid, .gid = gid}, .ctime = INT64_MAX},
        .footer = {.id = id, .parts = 1}};
    return 0;
}

int pack_batch_new(struct pack_view *view, int fd, uint32_t uid, uint32_t gid,
                   struct pack_batch **batch)
{
    struct pack_batch *made = NULL;
    int rc = batch_gather(view, uid, gid, &made);

    if (made && (rc = writer_open(&made->writer, fd, false)) == 0)
        *batch = TAKE(made);
    pack_batch_free(made);
    return rc;
}

int pack_batch_lookup(struct pack_batch *batch, const char *path, struct pack_entry *entry)
{
    return perform((struct change){batch, NULL, path, .entry = entry});
}

int pack_batch_put(struct pack_batch *batch, const char *path, const struct origin_attrs *attrs,
                   const void *bytes, size_t size, const struct version *replaces,
                   struct pack_entry *entry)
{
    if (!S_ISREG(attrs->mode) && !S_ISLNK(attrs->mode))
        return -EOPNOTSUPP;
    if (size > PACK_MEMBER_MOST)
        return -EFBIG;
    return perform((struct change){batch, put, path, NULL, attrs, bytes, size, replaces, entry});
}

int pack_batch_mkdir(struct pack_batch *batch, const char *path, const struct origin_attrs *attrs,
                     struct pack_entry *entry)
{
    return perform((struct change){batch, make_directory, path, .attrs = attrs, .entry = entry});
}

int pack_batch_link(struct pack_batch *batch, const char *from, const char *to,
                    const struct version *replaces, struct pack_entry *entry)
{
    return perform((struct change){batch, with_source, to, from, .expected = replaces, entry,
                                   .give_name = make_link});
}

int pack_batch_rename(struct pack_batch *batch, const char *from, const char *to,
                      const struct version *replaces, struct pack_entry *entry)
{
    return perform((struct change){batch, with_source, to, from, .expected = replaces, entry,
                                   .give_name = move});
}

int pack_batch_setattr(struct pack_batch *batch, const char *path, const struct origin_attrs *attrs,
                       struct pack_entry *entry)
{
    return perform((struct change){batch, set_attrs, path, .attrs = attrs, .entry = entry});
}

int pack_batch_remove(struct pack_batch *batch, const char *path, const struct version *seen)
{
    return perform((struct change){batch, remove_name, path, .expected = seen});
}

int batch_adopt(struct pack_batch *batch, const char *path, const struct version *version,
                const char *target, struct record **record)
{
    return perform((struct change){batch, adopt, path, .bytes = target, .expected = version,
                                   .record = record});
}

void pack_batch_withdraws(struct pack_batch *batch)
{
    batch->overlay.archive.footer.withdrawals = 1;
}

int pack_batch_finish(struct pack_batch *batch, uint32_t *mode)
{
    struct footer footer = batch->overlay.archive.footer;

    footer.depth = batch->snapshot->depth + 1;
    *mode = S_IFREG | S_IRUSR | S_IWUSR | batch->readers;
    return writer_finish(&batch->writer, footer, NULL, 0);
}

void pack_batch_free(struct pack_batch *batch)
{
    if (!batch)
        return;
    writer_clear(&batch->writer);
    overlay_clear(&batch->overlay);
    snapshot_unref(batch->snapshot);
    free(batch);
}
