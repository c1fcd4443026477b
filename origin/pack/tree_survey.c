/* Walks the ordinary files of a top, and decides for each whether a pack can hold it as it is. */
#include <string.h>
#include <sys/param.h>

#include "origin/pack/tree.h"
#include "util/text.h"

#define HIDDEN_NAMES ".stagefs-"

static bool is_hidden(const struct ordinary *file)
{
    return !strncmp(path_name(file->path), HIDDEN_NAMES, strlen(HIDDEN_NAMES));
}

static int has_any(struct origin *origin, const char *path,
                   int (*get)(struct origin *, const char *, struct origin_xattrs *))
{
    struct origin_xattrs found = {0};
    int rc = get ? get(origin, path, &found) : 0;

    free(found.bytes);
    return rc == -EOPNOTSUPP ? 0 : rc ?: found.size > 0;
}

static const char *objection(const struct tree *tree, const struct ordinary *file)
{
    const struct version *version = &file->version;
    const uint32_t author = own(tree->merge.batch)->uid;
    auto_free char *path = tree_path(tree, file);

    if (!S_ISREG(version->mode) && !S_ISLNK(version->mode) && !S_ISDIR(version->mode))
        return "packs hold only files, symlinks and directories";
    if (busy_has(&tree->mounts, path))
        return "it is a mount point";
    if (S_ISREG(version->mode) && version->size > PACK_MEMBER_MOST)
        return "it is larger than 64 MiB";
    if (S_ISREG(version->mode) && busy_has(&tree->busy, path))
        return "it is open for writing";
    if (author && version->uid != author)
        return "it is another user's";
    return NULL;
}

static void examine(struct tree *tree, struct ordinary *file)
{
    struct origin *origin = tree->origin;
    auto_free char *path = tree_path(tree, file);
    struct origin_stat st;

    file->error = origin->ops->stat(origin, path, &st);
    if (file->error)
        return;
    file->version = st.version;
    if (is_hidden(file) || (file->left = objection(tree, file)))
        return;
    if (S_ISLNK(st.version.mode)) {
        file->error = origin->ops->readlink(origin, path, &file->target);
        file->sum = file->error ? 0 : content_sum(file->target, strlen(file->target));
        return;
    }
    int acls = origin->can & (ORIGIN_POSIX_ACLS | ORIGIN_OPAQUE_ACLS)
                   ? has_any(origin, path, origin->ops->acls)
                   : 0;
    int xattrs = origin->can & ORIGIN_XATTRS ? has_any(origin, path, origin->ops->xattrs) : 0;
    file->error = MIN(MIN(acls, xattrs), 0);
    file->sum = content_sum(NULL, 0);
    if (acls > 0)
        file->left = "it has an ACL";
    else if (xattrs > 0 && S_ISREG(st.version.mode))
        file->left = "it has extended attributes";
    file->stays = xattrs > 0;
}

struct listing {
    const char *path;
    struct ordinary **files;
    size_t count;
    bool has_packs;
};

static int add_name(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    struct listing *listing = context;

    if (pack_is_name(name) && (!type || S_ISREG(type))) {
        listing->has_packs = true;
        return 0;
    }
    struct ordinary *file = NEW(struct ordinary);
    file->path = path_join(listing->path, name);
    PUSH(listing->files, listing->count) = file;
    return 0;
}

static int by_path(const void *a, const void *b)
{
    return strcmp((*(struct ordinary *const *)a)->path, (*(struct ordinary *const *)b)->path);
}

static bool has_same_attrs(const struct version *a, const struct version *b)
{
    return a->mode == b->mode && a->uid == b->uid && a->gid == b->gid;
}

/* Time and size do not prove the bytes, so a file that is to go is read. */
static bool is_packed(struct tree *tree, struct ordinary *file, const struct pack_entry *entry)
{
    const struct version *packed = &entry->st.version;

    if (!has_same_attrs(packed, &file->version) || packed->mtime != file->version.mtime ||
        packed->size != file->version.size || entry->disputed)
        return false;
    if (S_ISREG(packed->mode) && !tree->options->remove)
        return true;
    /* A mount that renames the file knows the copy by its id. */
    if (tree->options->remove && file->version.id && packed->id != file->version.id)
        return false;
    if (S_ISREG(packed->mode))
        tree_load(tree, file);
    free(TAKE(file->bytes));
    return !TAKE_AS(file->error, 0) && file->sum == entry->sum;
}

static int adopt(struct tree *tree, struct ordinary *file)
{
    int rc =
        batch_adopt(tree->merge.batch, file->path, &file->version, file->target, &file->record);

    if (rc == -EISDIR || rc == -EPERM || rc == -EACCES) {
        *origin_detail()->text = 0;
        tree_leave(tree, file,
                   rc == -EISDIR ? "it hides a packed directory"
                                 : "another user's packs have its name or its directory");
        return 0;
    }
    if (rc < 0)
        return rc;
    map_put(&tree->by_record, file->record->self.number)->pointer = file;
    if (file->version.nlink < 2 || !file->version.id || !S_ISREG(file->version.mode))
        return 0;
    struct map_slot *slot = map_put(&tree->linked, file->version.id);
    struct ordinary *first = slot->pointer = slot->pointer ?: file;
    if (first != file && version_same(&first->version, &file->version)) {
        file->record->flags = first->record->flags = RECORD_LINKED;
        file->record->content = first->record->content;
    }
    return 0;
}

/* 1 if the batch has taken it. */
static int take_file(struct tree *tree, struct ordinary *file)
{
    struct pack_entry entry;
    int rc = pack_batch_lookup(tree->merge.batch, file->path, &entry);

    if (rc < 0 && rc != -ENOENT)
        return rc;
    if (rc == 0 && is_packed(tree, file, &entry))
        return 0;
    file->is_new = rc < 0;
    return adopt(tree, file) ?: !!file->record;
}

struct leftover {
    struct tree *tree;
    const struct ordinary *hidden;
};

/* A removal that was interrupted has left the file under a hidden name, and must be repeated. */
static int finish_removal(void *context, const char *name, const struct pack_entry *entry)
{
    const struct leftover *leftover = context;
    struct origin *origin = leftover->tree->origin;
    const struct version *version = &leftover->hidden->version;
    auto_free char *hidden = tree_path(leftover->tree, leftover->hidden);
    auto_free char *path = text_format("%.*s%s", (int)(path_name(hidden) - hidden), hidden, name);
    struct origin_stat st;

    if (version->id && version_same_object(version, &entry->st.version) &&
        origin->ops->stat(origin, path, &st) == -ENOENT)
        origin->ops->remove(origin, path, version->mode & S_IFMT, version);
    return 0;
}

/* Once the hidden part 0 of a merge has gone, its other parts can never come to count. */
static void remove_litter(struct tree *tree, const char *path)
{
    struct origin *origin = tree->origin;
    uint64_t id = output_merge_id(path_name(path));

    if (origin->ops->remove(origin, path, S_IFREG, NULL) < 0 || !id ||
        pack_view_refresh(tree->view, NULL, NULL) < 0)
        return;
    struct snapshot *snapshot = view_snapshot(tree->view);
    for (size_t i = 0; i < snapshot->count; i++)
        if (snapshot->all[i]->footer.id == id && snapshot_is_stray(snapshot, snapshot->all[i]) &&
            author_of(snapshot->all[i]) == own(tree->merge.batch)->uid)
            origin->ops->remove(origin, snapshot->all[i]->path, S_IFREG, NULL);
    snapshot_unref(snapshot);
    pack_view_refresh(tree->view, NULL, NULL);
}

static void tidy(struct tree *tree, const struct ordinary *directory, struct ordinary *file)
{
    auto_free char *path = tree_path(tree, file);

    file->left = "it is hidden";
    if (file->version.uid == own(tree->merge.batch)->uid &&
        output_is_litter(path_name(path), &(struct origin_stat){file->version}))
        remove_litter(tree, path);
    else if (tree->options->remove)
        pack_list(tree->view, directory->path, finish_removal, &(struct leftover){tree, file});
}

static int survey(struct tree *tree, struct ordinary *directory, bool open_to_all);

/* `open_to_all`: everyone may list the directories on the way. */
static int take(struct tree *tree, const struct ordinary *directory, struct ordinary *file,
                bool open_to_all)
{
    const struct version *version = &file->version;
    auto_free char *path = tree_path(tree, file);

    PUSH(tree->files, tree->count) = file;
    tree_progress(tree, "looking", tree->count, 0);
    if (file->error) {
        if (file->error != -ENOENT)
            tree_fail(tree, "examine", path, file->error);
        file->left = "it cannot be examined";
        return 0;
    }
    if (is_hidden(file)) {
        tidy(tree, directory, file);
        return 0;
    }
    open_to_all &= readers_of(version->mode, 0, 0) == ALL_READERS;
    if (!file->left && !open_to_all && version->uid != own(tree->merge.batch)->uid)
        file->left = "its owner could not read a pack of root's that holds it";
    if (!file->left)
        return S_ISDIR(version->mode) ? survey(tree, file, open_to_all) : take_file(tree, file);
    tree_leave(tree, file, file->left);
    return 0;
}

/* The mtime of a directory moves when packed files are removed from it, so it counts only if the
 * directory has something new. 1 if the batch has taken it. */
static int take_directory(struct tree *tree, struct ordinary *directory)
{
    struct pack_entry entry;
    int rc = pack_batch_lookup(tree->merge.batch, directory->path, &entry);

    if (rc < 0 && rc != -ENOENT)
        return rc;
    /* An interrupted run may have made it writable, to remove what it holds. */
    if (rc == 0 && tree->options->remove &&
        directory->version.mode == (entry.st.version.mode | S_IWUSR))
        directory->version.mode = entry.st.version.mode;
    if (rc == 0 && !entry.implied && has_same_attrs(&entry.st.version, &directory->version))
        return 0;
    directory->is_new = rc < 0;
    return adopt(tree, directory) ?: !!directory->record;
}

static int survey(struct tree *tree, struct ordinary *directory, bool open_to_all)
{
    auto_free char *path = tree_path(tree, directory);
    struct listing listing = {directory->path};
    const bool is_top = !*directory->path;
    bool has_new = false;
    size_t taken = 0;
    int rc = tree->origin->ops->list(tree->origin, path, add_name, &listing);

    if (rc < 0 && !is_top) {
        if (rc != -ENOENT)
            tree_fail(tree, "list", path, rc);
        directory->left = "it cannot be listed";
        rc = 0;
    } else if (listing.has_packs && !is_top) {
        PUSH(tree->deeper, tree->deeper_count) = must(strdup(path));
        directory->left = "it has packs of its own";
    } else if (!is_top) {
        rc = take_directory(tree, directory);
        rc = MIN(rc, 0);
    }
    if (rc == 0 && !directory->left && listing.count) {
        qsort(listing.files, listing.count, sizeof(void *), by_path);
        tree_for_each(tree, listing.files, listing.count, examine);
        for (; taken < listing.count && rc >= 0; has_new |= rc > 0)
            rc = take(tree, directory, listing.files[taken++], open_to_all);
    }
    for (; taken < listing.count; taken++) {
        listing.files[taken]->left = "it was not reached";
        PUSH(tree->files, tree->count) = listing.files[taken];
    }
    free(listing.files);
    if (rc >= 0 && has_new && !is_top && !directory->record)
        rc = adopt(tree, directory);
    return rc < 0 ? rc : directory->is_new;
}

int tree_survey(struct tree *tree)
{
    int rc = survey(tree, &(struct ordinary){(char *)""}, true);

    tree->merge.may_widen = true;
    for (size_t i = 0; i < tree->count; i++)
        if (tree->files[i]->left && !S_ISREG(tree->files[i]->version.mode))
            tree->merge.may_widen = false;
    return MIN(rc, 0);
}
