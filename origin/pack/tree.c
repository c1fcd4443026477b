/* `stagefs pack`: surveys a top, merges its ordinary files into its packs, and removes those that
 * the packs are then seen to hold.
 */
#include "origin/pack/tree.h"

#include <string.h>
#include <sys/param.h>

#include "origin/pack/owner.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define BUDGET (64 * MIB)
#define TRIES_MOST 5
#define REMOVED_AT_ONCE 1024
#define SHARED_WAIT (40 * SECOND) /* Linux sends what it has cached after 30 to 35 */
#define BUSY_SHARE 4              /* how much longer than a look at /proc took its result is used */

static void report_progress(void *context, const char *doing, uint64_t done, uint64_t total)
{
    tree_progress(context, doing, done, total);
}

static void load(void *context, struct kept *const *kept, size_t count, void **bytes)
{
    struct tree *tree = context;
    auto_free struct ordinary **files = must(calloc(count, sizeof(void *)));

    for (size_t i = 0; i < count; i++)
        files[i] = map_get(&tree->by_record, kept[i]->record->self.number).pointer;
    tree_for_each(tree, files, count, tree_load);
    for (size_t i = 0; i < count; i++) {
        bytes[i] = TAKE(files[i]->bytes);
        kept[i]->record->sum = files[i]->sum;
    }
}

static void see_whether_gone(struct tree *tree, struct ordinary *file)
{
    auto_free char *path = tree_path(tree, file);
    struct origin_stat st;

    if (file->record && (file->is_new || !S_ISDIR(file->version.mode)) &&
        tree->origin->ops->stat(tree->origin, path, &st) == -ENOENT)
        file->error = -ENOENT;
}

struct retraction {
    const struct tree *tree;
    struct pack_batch *batch;
    struct audience audience;
};

static int retract(void *context, const struct kept *kept)
{
    struct retraction *retraction = context;
    const struct record *record = kept->record;
    const struct ordinary *file =
        kept->is_ordinary ? map_get(&retraction->tree->by_record, record->self.number).pointer
                          : NULL;

    if (!file || file->error != -ENOENT)
        return 0;
    if (kept->audience.readers != ALL_READERS)
        retraction->audience.readers = 0;
    batch_add(retraction->batch,
              (struct record){record->parent, record->name, .kind = RECORD_REMOVAL}, record->self);
    return 0;
}

/* What has been removed or renamed since it was read must not come back. A pack that says so goes
 * ahead of the merge: once that is published, another run may be the one that removes them. */
static int retract_gone(void *context)
{
    struct tree *tree = context;
    struct output output = {0};
    struct pack_batch *batch = NULL;
    const struct version *ours = own(tree->merge.batch);
    bool any = false;

    if (!(tree->origin->can & ORIGIN_PATCH))
        return 0;
    tree_for_each(tree, tree->files, tree->count, see_whether_gone);
    for (size_t i = 0; i < tree->count; i++)
        any |= tree->files[i]->record && tree->files[i]->error == -ENOENT;
    int rc = any ? batch_gather(tree->view, ours->uid, ours->gid, &batch) : 0;
    if (!batch)
        return rc;
    struct retraction retraction = {tree, batch, {ALL_READERS, ours->gid}};
    struct footer footer = batch->overlay.archive.footer;
    footer.depth = tree->merge.batch->snapshot->depth + 2;
    rc = merge_each(&tree->merge, retract, &retraction)
             ?: output_open(&output, batch->snapshot, retraction.audience, &footer);
    map_each (slot, &batch->overlay.directories) {
        const struct shelf *shelf = slot->pointer;

        for (size_t i = 0; i < shelf->count; i++)
            writer_index(&output.writer, shelf->records[i]);
    }
    rc = rc ?: writer_finish(&output.writer, footer, NULL, 0);
    rc = rc ?: output_send(&output) ?: output_publish(&output);
    output_close(&output, rc == 0);
    pack_batch_free(batch);
    return rc;
}

static void count_packed(struct tree *tree)
{
    for (size_t i = 0; i < tree->count; i++) {
        struct ordinary *file = tree->files[i];
        auto_free char *path = tree_path(tree, file);

        if (file->left || S_ISDIR(file->version.mode))
            continue;
        if (file->error == -ESTALE)
            tree_leave(tree, file, "it has changed meanwhile");
        else if (file->error && file->error != -ENOENT)
            tree_fail(tree, "read", path, file->error);
        else if (!file->error && !file->record)
            tree->counts->present++;
        if (!file->error && file->record) {
            tree->counts->packed++;
            tree->counts->bytes += file->version.size;
        }
    }
}

static int discard(void *context, const void *bytes, size_t size, uint64_t offset)
{
    return 0;
}

/* The merge has verified what it wrote. 1 if the packs show something else under that name. */
static int check_packed(struct tree *tree, const struct ordinary *file)
{
    struct pack_entry entry;
    int rc = pack_lookup(tree->view, file->path, &entry);

    if (rc < 0)
        return rc == -ENOENT ? 1 : rc;
    if ((entry.st.version.mode ^ file->version.mode) & S_IFMT)
        return 1;
    if (S_ISDIR(file->version.mode))
        return 0;
    if (entry.sum != file->sum || entry.st.version.size != file->version.size)
        return 1;
    if (file->target || (tree->merge.written && entry.author == own(tree->merge.batch)->uid))
        return 0;
    return pack_read(tree->view, &entry, 0, entry.st.version.size, discard, NULL);
}

static const char *find_user(const struct tree *tree, const char *path)
{
    struct traffic *traffic = tree->origin->traffic;
    auto_free char *whole = path_join(tree->options->directory, path);
    const int64_t began = traffic_begin(traffic, TRAFFIC_open);
    const char *cause = busy_ask_file(whole);

    traffic_end(traffic, TRAFFIC_open, began, path);
    return cause;
}

static void remove_file(struct tree *tree, struct ordinary *file)
{
    auto_free char *path = tree_path(tree, file);
    const uint32_t type = file->version.mode & S_IFMT;

    if (S_ISREG(type) && tree->options->directory && (file->left = find_user(tree, path)))
        return;
    /* The removal of its other names moves its ctime. */
    if (file->version.nlink > 1)
        file->version.stamp = 0;
    file->error =
        tree->origin->ops->remove(tree->origin, path, type, S_ISDIR(type) ? NULL : &file->version);
}

static bool may_go(struct tree *tree, struct ordinary *file)
{
    auto_free char *path = tree_path(tree, file);

    if (file->left || file->error || file->stays)
        return false;
    int rc = check_packed(tree, file);
    if (rc < 0)
        tree_fail(tree, "verify the packed copy of", path, rc);
    else if (rc > 0)
        tree_leave(tree, file, "a mount has changed its packed copy meanwhile");
    else if ((rc = busy_has(&tree->busy, path)) && !S_ISDIR(file->version.mode))
        tree_leave(tree, file, "it is open for writing");
    return rc == 0;
}

static void remove_files(struct tree *tree, struct ordinary **files, size_t count)
{
    size_t going = 0;

    if (tree->options->directory && clock_now() >= tree->busy_until) {
        int64_t began = clock_now();

        busy_clear(&tree->busy);
        busy_find_users(&tree->busy, tree->options->directory);
        tree->busy_until = clock_now() + BUSY_SHARE * (clock_now() - began);
    }
    for (size_t i = 0; i < count; i++)
        if (!S_ISDIR(files[i]->version.mode) && may_go(tree, files[i]))
            files[going++] = files[i];
    tree_for_each(tree, files, going, remove_file);
    for (size_t i = 0; i < going; i++) {
        auto_free char *path = tree_path(tree, files[i]);

        tree->counts->removed += !files[i]->error && !files[i]->left;
        if (files[i]->left)
            tree_leave(tree, files[i], files[i]->left);
        else if (files[i]->error == -ESTALE)
            tree_leave(tree, files[i], "it has changed meanwhile");
        else if (files[i]->error && files[i]->error != -ENOENT)
            tree_fail(tree, "remove", path, files[i]->error);
    }
}

static bool is_read_only(const struct ordinary *file)
{
    return S_ISDIR(file->version.mode) && !(file->version.mode & S_IWUSR) && !file->left;
}

static void set_attrs(struct tree *tree, const struct ordinary *directory, unsigned set,
                      uint32_t mode)
{
    const struct origin_attrs attrs = {set, mode, .mtime = directory->version.mtime};
    auto_free char *path = tree_path(tree, directory);
    struct origin_stat st;
    int rc = set ? tree->origin->ops->setattr(tree->origin, path, &attrs, &st) : 0;

    if (rc < 0 && rc != -ENOENT)
        tree_fail(tree, "set the attributes of", path, rc);
}

/* One that stays gets back its mode, and the time that the removals have moved. */
static void remove_directory(struct tree *tree, struct ordinary *directory)
{
    const bool retime = tree->origin->can & ORIGIN_MTIMES && tree->counts->removed;
    auto_free char *path = tree_path(tree, directory);

    if (directory->left)
        return;
    const unsigned set =
        (is_read_only(directory) ? ORIGIN_SET_MODE : 0) | (retime ? ORIGIN_SET_MTIME : 0);
    if (may_go(tree, directory)) {
        remove_file(tree, directory);
        if (!directory->error || directory->error == -ENOENT)
            return;
        if (directory->error != -ENOTEMPTY)
            tree_fail(tree, "remove", path, directory->error);
    }
    set_attrs(tree, directory, set, directory->version.mode);
}

/* A file that another host is writing shows only by changing, and its removal then sees that. */
static void wait_for_writers(const struct tree *tree)
{
    const struct pack_tree_options *options = tree->options;
    const int64_t now = clock_wall();
    int64_t wait = options->wait, latest = 0;

    if (wait < 0)
        wait = options->directory && busy_is_shared(options->directory) ? SHARED_WAIT : 0;
    for (size_t i = 0; i < tree->count; i++)
        if (S_ISREG(tree->files[i]->version.mode) && !tree->files[i]->left)
            latest = MAX(latest, MIN(tree->files[i]->version.mtime, now));
    const int64_t rest = wait - (now - latest);
    for (int64_t done = 0; done < rest; done += SECOND) {
        const struct timespec pause = clock_to_timespec(MIN(rest - done, SECOND));

        tree_progress(tree, "waiting for writers, seconds", done / SECOND, rest / SECOND + 1);
        nanosleep(&pause, NULL);
    }
}

static void remove_packed(struct tree *tree)
{
    wait_for_writers(tree);
    for (size_t i = 0; i < tree->count; i++)
        if (is_read_only(tree->files[i]))
            set_attrs(tree, tree->files[i], ORIGIN_SET_MODE,
                      tree->files[i]->version.mode | S_IWUSR);
    for (size_t done = 0, count; done < tree->count; done += count) {
        struct ordinary *some[REMOVED_AT_ONCE];

        count = MIN(REMOVED_AT_ONCE, tree->count - done);
        memcpy(some, tree->files + done, count * sizeof(void *));
        remove_files(tree, some, count);
        tree_progress(tree, "removing", done + count, tree->count);
    }
    for (size_t i = tree->count; i--;)
        if (S_ISDIR(tree->files[i]->version.mode))
            remove_directory(tree, tree->files[i]);
}

static void tree_clear(struct tree *tree)
{
    while (tree->count) {
        auto_free struct ordinary *file = tree->files[--tree->count];

        free(file->path);
        free(file->target);
    }
    while (tree->deeper_count)
        free(tree->deeper[--tree->deeper_count]);
    free(tree->files);
    free(tree->deeper);
    map_clear(&tree->by_record);
    map_clear(&tree->linked);
    busy_clear(&tree->busy);
    busy_clear(&tree->mounts);
    pack_batch_free(tree->merge.batch);
    pack_view_free(tree->view);
}

static int pack_top(struct tree *tree)
{
    struct origin_stat top;
    int rc = tree->origin->ops->stat(tree->origin, tree->top, &top)
                 ?: pack_view_refresh(tree->view, NULL, NULL);

    if (rc < 0)
        return rc;
    if (tree->options->directory) {
        busy_find_users(&tree->busy, tree->options->directory);
        busy_find_mounts(&tree->mounts, tree->options->directory);
    }
    tree->merge = (struct merge){
        .load = load, .publishing = retract_gone, .progress = report_progress, .context = tree};
    rc = batch_gather(tree->view, own_author(tree->origin),
                      top.version.mode & S_ISGID ? top.version.gid : getegid(), &tree->merge.batch)
             ?: tree_survey(tree)
             ?: merge_run(&tree->merge);
    tree->counts->merged += tree->merge.removed;
    if (rc < 0)
        return rc;
    count_packed(tree);
    struct snapshot *snapshot = view_snapshot(tree->view);
    snapshot_mention_strays(snapshot);
    tree->counts->packs += snapshot->count;
    snapshot_unref(snapshot);
    if (tree->options->remove)
        remove_packed(tree);
    return 0;
}

static void pack_below(struct pack_store *store, const char *top,
                       const struct pack_tree_options *options, struct pack_tree_counts *counts)
{
    const struct pack_tree_counts before = *counts;

    for (int rc = PACK_GONE, tries = 1; rc == PACK_GONE && tries <= TRIES_MOST; tries++) {
        struct tree tree = {options, counts, store->origin, pack_view_new(store, top), top};

        *counts = before;
        rc = pack_top(&tree);
        if (rc == PACK_GONE && tries == TRIES_MOST)
            rc = why_set(origin_detail(), -EIO, "its packs keep changing; try again later");
        if (rc < 0 && rc != PACK_GONE)
            tree_fail(&tree, "pack", top, rc);
        for (size_t i = 0; i < tree.deeper_count && rc != PACK_GONE; i++)
            pack_below(store, tree.deeper[i], options, counts);
        tree_clear(&tree);
    }
}

struct pack_tree_counts pack_tree(struct origin *origin, const struct pack_tree_options *options)
{
    struct pack_store *store = pack_store_new(origin, BUDGET, false);
    struct pack_tree_counts counts = {0};
    struct origin_stat top;
    int rc = origin->ops->stat(origin, "", &top) ?: owner_enter(top.version.uid);

    if (rc < 0)
        tree_fail(&(struct tree){options, &counts, origin}, "pack", "", rc);
    else
        pack_below(store, "", options, &counts);
    owner_leave();
    pack_store_free(store);
    return counts;
}
