/* The packs of one listing, and which of them count. */
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/pack/view.h"
#include "util/text.h"

struct snapshot *snapshot_empty(struct pack_store *store, const char *top)
{
    struct snapshot *snapshot = NEW(struct snapshot);

    *snapshot = (struct snapshot){store, must(strdup(top)), .refs = 1};
    return snapshot;
}

void snapshot_unref(struct snapshot *snapshot)
{
    if (!snapshot)
        return;
    pthread_mutex_lock(&snapshot->store->lock);
    unsigned refs = --snapshot->refs;
    pthread_mutex_unlock(&snapshot->store->lock);
    if (refs)
        return;
    while (snapshot->count)
        archive_unref(snapshot->all[--snapshot->count]);
    map_each (slot, &snapshot->ordinary)
        free(slot->pointer);
    map_clear(&snapshot->ordinary);
    steps_forget(&snapshot->steps);
    free(snapshot->all);
    free(snapshot->active);
    free(snapshot->merged);
    free(snapshot->fault);
    free(snapshot->top);
    free(snapshot);
}

static bool is_open(const struct archive *archive)
{
    return !archive->unreadable && !archive->fault;
}

static bool replaces(const struct archive *merged, const struct archive *archive)
{
    return author_of(merged) == author_of(archive) &&
           merged->footer.depth > archive->footer.depth &&
           archive_includes(merged, archive->footer.id);
}

bool snapshot_covers(const struct snapshot *snapshot, const struct archive *archive)
{
    for (size_t i = 0; i < snapshot->merged_count; i++)
        if (replaces(snapshot->merged[i], archive))
            return true;
    return false;
}

/* How many parts of the archive's merge may be there; 0 without the last. */
static uint64_t count_parts(const struct snapshot *snapshot, const struct archive *archive)
{
    uint64_t count = 0;
    bool complete = false;

    for (size_t i = 0; i < snapshot->count; i++) {
        const struct archive *other = snapshot->all[i];

        if (author_of(other) != author_of(archive))
            continue;
        bool same = is_open(other) && other->footer.id == archive->footer.id;
        count += same || !is_open(other);
        complete |= same && !other->footer.part;
    }
    return complete ? count : 0;
}

bool snapshot_is_stray(const struct snapshot *snapshot, const struct archive *archive)
{
    return is_open(archive) && archive->footer.parts > 1 && !snapshot_covers(snapshot, archive) &&
           !count_parts(snapshot, archive);
}

/* Only a person can know whether that part was never published, or is lost. */
void snapshot_mention_strays(const struct snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->count; i++)
        if (snapshot_is_stray(snapshot, snapshot->all[i]))
            log_warning("the pack %s is left out, as the last part of its merge is missing; remove "
                        "it if a run of 'stagefs pack' or 'unpack' was interrupted",
                        snapshot->all[i]->path);
}

static void choose_active(struct snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->count; i++) {
        struct archive *archive = snapshot->all[i];

        if (is_open(archive) && archive->footer.include_count && !archive->footer.part)
            PUSH(snapshot->merged, snapshot->merged_count) = archive;
        if (archive->fault && !snapshot->fault)
            snapshot->fault = must(strdup(archive->fault));
    }
    for (size_t i = 0; i < snapshot->count; i++) {
        struct archive *archive = snapshot->all[i];

        if (!is_open(archive) || snapshot_covers(snapshot, archive))
            continue;
        uint64_t parts = archive->footer.parts > 1 ? count_parts(snapshot, archive) : 1;
        if (!parts)
            continue;
        if (parts < archive->footer.parts && !snapshot->fault)
            snapshot->fault = text_format("the pack %s was written with others, and one is missing",
                                          archive->path);
        PUSH(snapshot->active, snapshot->active_count) = archive;
        snapshot->moved |= archive->footer.moved;
        snapshot->depth = MAX(snapshot->depth, MIN(archive->footer.depth, INT64_MAX));
    }
    snapshot->merged_count = 0;
    for (size_t i = 0; i < snapshot->active_count; i++)
        if (snapshot->active[i]->footer.include_count && !snapshot->active[i]->footer.part)
            PUSH(snapshot->merged, snapshot->merged_count) = snapshot->active[i];
}

struct snapshot *snapshot_of_author(const struct snapshot *whole, uint32_t author)
{
    struct snapshot *made = snapshot_empty(whole->store, whole->top);

    for (size_t i = 0; i < whole->count; i++)
        if (author_of(whole->all[i]) == author)
            PUSH(made->all, made->count) = archive_ref(whole->all[i]);
    choose_active(made);
    return made;
}

uint32_t own_author(const struct origin *origin)
{
    return origin_user && origin->can & ORIGIN_OWNERS ? origin_user->uid : geteuid();
}

bool snapshot_has_others(const struct snapshot *snapshot, uint32_t author)
{
    for (size_t i = 0; i < snapshot->count; i++)
        if (author_of(snapshot->all[i]) != author)
            return true;
    return false;
}

static int open_archive(struct pack_store *store, const char *path, struct archive *old,
                        struct archive **result)
{
    uint32_t reader = origin_user ? origin_user->uid : geteuid();
    struct origin_stat st;

    if (old && is_open(old) && !archive_is_suspect(old)) {
        *result = archive_ref(old);
        return 0;
    }
    int rc = store->origin->ops->stat(store->origin, path, &st);
    if (rc < 0)
        return rc == -ENOENT ? PACK_GONE : rc;
    if (old && old->unreadable && !memcmp(&old->st.version, &st.version, sizeof st.version)) {
        *result = archive_ref(old);
        return 0;
    }
    struct archive *archive = archive_new(store, path, &st);
    rc = archive_open(archive);
    if (rc == -EACCES && st.version.uid != reader) {
        log_warning("the pack %s is another user's and may not be read; its files are left out",
                    path);
        archive->unreadable = true;
    } else if (rc == -EACCES) {
        archive->fault = text_format("the pack %s cannot be read: %s", path, strerror(-rc));
    } else if (rc == -EBADMSG) {
        archive->fault = must(strdup(origin_detail()->text));
    } else if (rc < 0) {
        archive_unref(archive);
        return rc;
    }
    if (!is_open(archive))
        *origin_detail()->text = 0;
    *result = archive;
    return 0;
}

static int find_guests(struct snapshot *snapshot)
{
    struct origin *origin = snapshot->store->origin;
    struct origin_stat st;
    bool by_users = false;

    for (size_t i = 0; i < snapshot->active_count; i++)
        by_users |= author_of(snapshot->active[i]);
    if (!by_users || !(origin->can & ORIGIN_OWNERS))
        return 0;
    int rc = origin->ops->stat(origin, snapshot->top, &st);
    if (rc < 0)
        return rc == -ENOENT ? PACK_GONE : rc;
    snapshot->top_rights = (struct rights){st.version.mode, st.version.uid, st.version.gid};
    for (size_t i = 0; i < snapshot->active_count; i++) {
        uint32_t author = author_of(snapshot->active[i]);

        snapshot->guests |= author && author != st.version.uid;
    }
    return 0;
}

/* The paths are asked for in order, and `at` starts from 0. */
static struct archive *find_next(const struct snapshot *snapshot, const char *path, size_t *at)
{
    for (; snapshot && *at < snapshot->count; ++*at) {
        int order = strcmp(snapshot->all[*at]->path, path);

        if (order >= 0)
            return order ? NULL : snapshot->all[*at];
    }
    return NULL;
}

int snapshot_load(const struct snapshot *old, struct snapshot **partial, char **names, size_t count,
                  struct snapshot **made)
{
    struct snapshot *snapshot = snapshot_empty(old->store, old->top);
    bool same = count == old->count;
    int rc = 0;

    for (size_t i = 0, in_old = 0, in_partial = 0; i < count && !rc; i++) {
        auto_free char *path = path_join(old->top, names[i]);
        struct archive *known = find_next(old, path, &in_old), *archive = NULL;

        rc = open_archive(old->store, path, find_next(*partial, path, &in_partial) ?: known,
                          &archive);
        if (archive)
            PUSH(snapshot->all, snapshot->count) = archive;
        same &= archive == known;
    }
    if (!rc && !same) {
        choose_active(snapshot);
        rc = find_guests(snapshot);
    }
    *made = rc || same ? NULL : TAKE(snapshot);
    snapshot_unref(*partial);
    *partial = rc ? TAKE(snapshot) : NULL;
    snapshot_unref(snapshot);
    return rc;
}

/* A pack goes before those that may replace its records. */
static int by_depth(const void *left, const void *right)
{
    const struct archive *a = *(struct archive *const *)left, *b = *(struct archive *const *)right;

    if (a->footer.depth != b->footer.depth)
        return a->footer.depth < b->footer.depth ? -1 : 1;
    if (a->footer.part != b->footer.part)
        return a->footer.part < b->footer.part ? -1 : 1;
    return strcmp(strrchr(a->path, '-') ?: "", strrchr(b->path, '-') ?: "");
}

struct archive **snapshot_removal_order(const struct snapshot *snapshot)
{
    struct archive **order = must(calloc(snapshot->count + 1, sizeof(void *)));

    for (size_t i = 0; i < snapshot->count; i++)
        order[i] = snapshot->all[i];
    qsort(order, snapshot->count, sizeof(void *), by_depth);
    return order;
}
