/* A view follows the packs of its top from one snapshot to the next. */
#include "origin/pack/view.h"

#include <string.h>
#include <sys/stat.h>

#include "util/text.h"

#define TRIES_MOST 16

/* A listing of more names may take several requests. A merge between two of them can hide both the
 * new pack and the old ones, so such a listing is made twice. */
#define LISTED_AT_ONCE 64

struct names {
    char **packs;
    size_t count, listed;
    origin_name_fn *other;
    void *context;
};

static void names_clear(struct names *names)
{
    while (names->count)
        free(names->packs[--names->count]);
    free(TAKE(names->packs));
}

static int add_name(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    struct names *names = context;

    names->listed++;
    if (!pack_is_name(name))
        return names->other ? names->other(names->context, name, type, st) : 0;
    PUSH(names->packs, names->count) = must(strdup(name));
    return 0;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static void sort_names(struct names *names)
{
    size_t kept = 0;

    if (names->count)
        qsort(names->packs, names->count, sizeof *names->packs, by_name);
    for (size_t i = 0; i < names->count; i++)
        if (kept && !strcmp(names->packs[kept - 1], names->packs[i]))
            free(names->packs[i]);
        else
            names->packs[kept++] = names->packs[i];
    names->count = kept;
}

struct pack_view *pack_view_new(struct pack_store *store, const char *top)
{
    struct pack_view *view = NEW(struct pack_view);

    *view = (struct pack_view){store, snapshot_empty(store, top)};
    return view;
}

void pack_view_free(struct pack_view *view)
{
    if (!view)
        return;
    snapshot_unref(view->snapshot);
    snapshot_unref(view->partial);
    free(view);
}

struct snapshot *view_snapshot(struct pack_view *view)
{
    pthread_mutex_lock(&view->store->lock);
    struct snapshot *snapshot = view->snapshot;
    snapshot->refs++;
    pthread_mutex_unlock(&view->store->lock);
    return snapshot;
}

static bool has_names(const struct snapshot *snapshot, const struct names *names)
{
    for (size_t i = 0; i < snapshot->count && names->count == snapshot->count; i++)
        if (strcmp(path_name(snapshot->all[i]->path), names->packs[i]))
            return false;
    return names->count == snapshot->count;
}

/* Leaves `made` NULL if nothing has changed. */
static int load(const struct snapshot *old, struct snapshot **partial, struct names *names,
                struct snapshot **made)
{
    struct origin *origin = old->store->origin;

    for (unsigned tries = 0; tries < TRIES_MOST; tries++) {
        names_clear(names);
        names->listed = 0;
        int rc = origin->ops->list(origin, old->top, add_name, names);
        names->other = NULL;
        sort_names(names);
        if (rc == 0 && names->listed > LISTED_AT_ONCE && !has_names(old, names)) {
            rc = origin->ops->list(origin, old->top, add_name, names);
            sort_names(names);
        }
        if (rc == -ENOENT && old->count)
            *made = snapshot_empty(old->store, old->top);
        rc = rc ?: snapshot_load(old, partial, names->packs, names->count, made);
        if (rc != PACK_GONE)
            return rc;
    }
    return why_set(origin_detail(), -EIO, "the packs in %s keep changing", old->top);
}

/* One at a time, so that a later listing is never replaced by an earlier one. */
int pack_view_refresh(struct pack_view *view, origin_name_fn *other, void *context)
{
    struct names names = {.other = other, .context = context};
    struct pack_store *store = view->store;
    struct snapshot *made = NULL;

    pthread_mutex_lock(&store->lock);
    while (view->refreshing)
        pthread_cond_wait(&store->changed, &store->lock);
    view->refreshing = true;
    struct snapshot *old = view->snapshot;
    pthread_mutex_unlock(&store->lock);

    int rc = load(old, &view->partial, &names, &made);
    names_clear(&names);

    pthread_mutex_lock(&store->lock);
    view->snapshot = made ?: old;
    view->generation += !!made;
    view->refreshing = false;
    pthread_cond_broadcast(&store->changed);
    pthread_mutex_unlock(&store->lock);
    if (made)
        snapshot_unref(old);
    return rc;
}

struct pack_view_counts pack_view_counts(struct pack_view *view)
{
    pthread_mutex_lock(&view->store->lock);
    struct pack_view_counts counts = {view->snapshot->count, 0, view->generation};
    for (size_t i = 0; i < counts.packs; i++)
        counts.unreadable += view->snapshot->all[i]->unreadable;
    pthread_mutex_unlock(&view->store->lock);
    return counts;
}

int view_run(struct pack_view *view, int (*run)(void *context, struct snapshot *snapshot),
             void *context)
{
    for (unsigned tries = 0; tries < TRIES_MOST; tries++) {
        struct snapshot *snapshot = view_snapshot(view);
        int rc = run(context, snapshot);

        pthread_mutex_lock(&view->store->lock);
        bool current = view->snapshot == snapshot;
        pthread_mutex_unlock(&view->store->lock);
        snapshot_unref(snapshot);
        if (rc != PACK_GONE)
            return rc == -EBADMSG ? -EIO : rc;
        rc = current ? pack_view_refresh(view, NULL, NULL) : 0;
        if (rc < 0 && rc != -ENOENT)
            return rc;
    }
    return why_set(origin_detail(), -EIO, "the packs keep changing");
}

struct query {
    const char *path;
    struct pack_entry *entry;
    char **target;
    pack_entry_fn *each;
    void *context;
};

static int look_up(void *context, struct snapshot *snapshot)
{
    const struct query *query = context;
    auto_walk walk = {snapshot};
    auto_group group = {0};
    const struct item *item;
    int rc = walk_path(&walk, query->path, &group, &item);

    if (rc < 0 || !item)
        return rc ?: -ENOENT;
    if (!query->target)
        return walk_entry(&walk, item, query->entry);
    if (!S_ISLNK(item->record.mode))
        return -EINVAL;
    *query->target = must(strdup(item->record.extra));
    return 0;
}

int pack_lookup(struct pack_view *view, const char *path, struct pack_entry *entry)
{
    return view_run(view, look_up, &(struct query){path, entry});
}

int pack_readlink(struct pack_view *view, const char *path, char **target)
{
    return view_run(view, look_up, &(struct query){path, .target = target});
}

static int list_item(void *context, struct walk *walk, const struct group *group,
                     const struct item *item)
{
    const struct query *query = context;
    struct pack_entry entry;

    return walk_entry(walk, item, &entry) ?: query->each(query->context, item->name, &entry);
}

static int list(void *context, struct snapshot *snapshot)
{
    const struct query *query = context;
    auto_walk walk = {snapshot};

    return walk_to(&walk, query->path, strlen(query->path)) ?: walk_list(&walk, list_item, context);
}

int pack_list(struct pack_view *view, const char *path, pack_entry_fn *each, void *context)
{
    return view_run(view, list, &(struct query){path, .each = each, .context = context});
}

struct reading {
    const struct pack_entry *entry;
    uint64_t offset, size;
    origin_sink_fn *sink;
    void *context;
};

static int read_entry(void *context, struct snapshot *snapshot)
{
    const struct reading *reading = context;

    return content_read(snapshot, reading->entry, reading->offset, reading->size, reading->sink,
                        reading->context);
}

int pack_read(struct pack_view *view, const struct pack_entry *entry, uint64_t offset,
              uint64_t size, origin_sink_fn *sink, void *context)
{
    return view_run(view, read_entry, &(struct reading){entry, offset, size, sink, context});
}

static int find_bytes(void *context, struct snapshot *snapshot)
{
    const struct pack_entry *entry = context;

    return content_was_dropped(snapshot, entry->author, entry->content);
}

int pack_was_dropped(struct pack_view *view, struct pack_entry entry)
{
    return S_ISREG(entry.st.version.mode) && entry.st.version.size
               ? view_run(view, find_bytes, &entry)
               : 0;
}

static int refuse(void *context, struct walk *walk, const struct group *group,
                  const struct item *item)
{
    return -ENOTEMPTY;
}

static int remove_all(void *context, struct snapshot *snapshot)
{
    struct origin *origin = snapshot->store->origin;
    auto_free struct archive **order = snapshot_removal_order(snapshot);
    auto_walk walk = {snapshot};
    int rc = walk_to(&walk, "", 0) ?: walk_list(&walk, refuse, NULL);

    for (size_t i = 0; i < snapshot->count && !rc; i++)
        rc = order[i]->unreadable ? -ENOTEMPTY : 0;
    for (size_t i = 0; i < snapshot->count && !rc; i++) {
        rc = origin->ops->remove(origin, order[i]->path, S_IFREG, NULL);
        rc = rc == -ENOENT ? 0 : rc;
    }
    return rc;
}

int pack_view_remove_empty(struct pack_view *view)
{
    return view_run(view, remove_all, NULL) ?: pack_view_refresh(view, NULL, NULL);
}
