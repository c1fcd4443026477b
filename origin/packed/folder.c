/* The ordinary directories of trees. One listing of a directory gives its packs, and says which
 * names need no question of their own. Only a hash of each name is kept.
 */
#include <sys/param.h>

#include "origin/packed/internal.h"

#define FOLDER_WEIGHT 1024
#define NAME_WEIGHT (2 * sizeof(struct map_slot))

typedef pthread_mutex_t *guard;

static guard lock_scope(struct packed *packed)
{
    pthread_mutex_lock(&packed->lock);
    return &packed->lock;
}

static void unlock_scope(const guard *lock)
{
    pthread_mutex_unlock(*lock);
}

#define GUARDED(packed)                                                                            \
    __attribute__((cleanup(unlock_scope), unused)) guard guard_ = lock_scope(packed)

static struct folder *find(const struct packed *packed, const char *path, size_t length)
{
    struct folder *folder = map_get(&packed->folders, key_of(path, length)).pointer;

    while (folder && (strncmp(folder->path, path, length) || folder->path[length]))
        folder = folder->next;
    return folder;
}

static void folder_free(struct folder *folder)
{
    pack_view_free(folder->view);
    map_clear(&folder->names);
    free(folder->path);
    free(folder);
}

static void forget(struct packed *packed, struct folder *folder)
{
    uint64_t key = key_of(folder->path, strlen(folder->path));
    struct folder *first = map_get(&packed->folders, key).pointer, **link = &first;

    while (*link != folder)
        link = &(*link)->next;
    *link = folder->next;
    if (first)
        map_put(&packed->folders, key)->pointer = first;
    else
        map_remove(&packed->folders, key);
    TAILQ_REMOVE(&packed->by_use, folder, by_use);
    packed->weight -= FOLDER_WEIGHT + NAME_WEIGHT * folder->listing.names;
}

/* One to let go of, if there are too many. The latest stays, however large it is. */
static struct folder *take_surplus(struct packed *packed)
{
    struct folder *folder;

    GUARDED(packed);
    if (packed->weight <= packed->most_weight)
        return NULL;
    TAILQ_FOREACH (folder, &packed->by_use, by_use)
        if (!folder->users) {
            forget(packed, folder);
            break;
        }
    return folder;
}

static struct folder *use(struct packed *packed, const char *path, size_t length,
                          struct folder **made)
{
    GUARDED(packed);
    struct folder *folder = find(packed, path, length);

    if (folder) {
        TAILQ_REMOVE(&packed->by_use, folder, by_use);
    } else if ((folder = TAKE(*made))) {
        struct map_slot *slot = map_put(&packed->folders, key_of(path, length));
        folder->next = slot->pointer;
        slot->pointer = folder;
        packed->weight += FOLDER_WEIGHT;
    } else {
        return NULL;
    }
    TAILQ_INSERT_TAIL(&packed->by_use, folder, by_use);
    folder->users++;
    return folder;
}

struct folder *folder_get(struct packed *packed, const char *path, size_t length)
{
    struct folder *made = NULL, *folder = use(packed, path, length, &made);
    struct rule_tops tops;

    if (folder)
        return folder;
    made = NEW(struct folder);
    made->packed = packed;
    made->path = must(strndup(path, length));
    made->view = pack_view_new(packed->store, made->path);
    made->top = rules_pack_tops(packed->rules, made->path, &tops) && tops.deepest == length;
    made->listing.lost_packs = ANY_AGE;
    folder = use(packed, path, length, &made);
    if (made)
        folder_free(made);
    for (struct folder *surplus; (surplus = take_surplus(packed));)
        folder_free(surplus);
    return folder;
}

void folder_put(struct folder *folder)
{
    if (!folder)
        return;
    GUARDED(folder->packed);
    folder->users--;
}

void folders_free(struct packed *packed)
{
    for (struct folder *folder; (folder = TAILQ_FIRST(&packed->by_use));) {
        forget(packed, folder);
        folder_free(folder);
    }
    map_clear(&packed->folders);
}

struct gathering {
    const struct packed *packed;
    struct map names;
    bool has_temporary;
    origin_name_fn *each;
    void *context;
    int error; /* of `each`, which does not end the listing */
};

static int gather(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    struct gathering *gathering = context;

    if (pack_is_unfinished(name))
        return 0;
    struct map_slot *slot = map_put(&gathering->names, key_of(name, strlen(name)));
    slot->number = slot->number && slot->number != presence_of(type) ? UNKNOWN : presence_of(type);
    gathering->has_temporary |= !strcmp(name, gathering->packed->temporary);
    if (gathering->each && !gathering->error)
        gathering->error = gathering->each(gathering->context, name, type, st);
    return 0;
}

static void set_name(struct map *names, uint64_t key, enum presence presence)
{
    if (presence == ABSENT)
        map_remove(names, key);
    else
        map_put(names, key)->number = presence;
}

static void count_names(struct folder *folder)
{
    folder->packed->weight += NAME_WEIGHT * (folder->names.count - folder->listing.names);
    folder->listing.names = folder->names.count;
}

static bool is_recent(const struct folder *folder, int64_t since)
{
    return folder->listed && folder->listing.began >= since &&
           !(folder->partial && folder->user != origin_user);
}

/* Returns whether it is this thread's turn to list it. */
static bool begin_listing(struct folder *folder, int64_t since, bool for_names,
                          struct listing *listing, uint64_t *writings)
{
    GUARDED(folder->packed);
    for (;; pthread_cond_wait(&folder->packed->changed, &folder->packed->lock)) {
        *listing = folder->listing;
        if (is_recent(folder, since) && !(for_names && (listing->names || listing->refusal)))
            return false;
        if (!folder->lists)
            break;
    }
    folder->lists = true;
    folder->outdated = false;
    *writings = folder->writings - folder->writes;
    return true;
}

static void take_listing(struct folder *folder, struct gathering *found, int refusal)
{
    if (refusal == -EOPNOTSUPP && folder->top && !folder->listing.refusal)
        log_warning("%s does not list %s, so no packs are found in it; turn on its directory index",
                    folder->packed->origin.name, *folder->path ? folder->path : "its root");
    map_each (slot, &folder->meanwhile)
        set_name(&found->names, slot->key, slot->number);
    map_clear(&folder->names);
    folder->names = TAKE_AS(found->names, (struct map){0});
    count_names(folder);
    folder->listing.refusal = refusal;
    folder->listed = !folder->outdated;
    folder->user = origin_user;
}

int folder_list(struct folder *folder, int64_t since, origin_name_fn *each, void *context,
                struct listing *listing)
{
    struct gathering found = {folder->packed, .each = each, .context = context};
    uint64_t writings;

    if (!begin_listing(folder, since, each, listing, &writings))
        return 0;
    const struct pack_view_counts before = pack_view_counts(folder->view);
    const int64_t began = clock_now();
    int rc = pack_view_refresh(folder->view, gather, &found);
    const struct pack_view_counts after = pack_view_counts(folder->view);
    const bool refused = rc == -EACCES || rc == -EOPNOTSUPP;

    GUARDED(folder->packed);
    if (!rc || refused) {
        take_listing(folder, &found, rc);
        folder->listing.began = began;
        folder->listing.ended = clock_now();
        folder->partial = refused || after.unreadable;
        folder->has_litter = found.has_temporary && writings == folder->writings;
    }
    folder->listed &= rc != -ENOENT;
    folder->listing.packs = after.packs;
    if (after.generation != before.generation && before.packs && after.packs <= before.packs)
        folder->listing.lost_packs = clock_now();
    *listing = folder->listing;
    folder->lists = false;
    map_clear(&folder->meanwhile);
    map_clear(&found.names);
    pthread_cond_broadcast(&folder->packed->changed);
    return refused && !each ? 0 : rc ?: found.error;
}

int folder_refresh(struct folder *folder, int64_t since, struct listing *listing)
{
    return folder_list(folder, since, NULL, NULL, listing);
}

struct listing folder_listing(struct folder *folder)
{
    GUARDED(folder->packed);
    return folder->listing;
}

enum presence folder_has(struct folder *folder, const char *name, size_t length)
{
    GUARDED(folder->packed);
    if (folder->listing.refusal)
        return UNKNOWN;
    return map_get(&folder->names, key_of(name, length)).number ?: ABSENT;
}

void folders_note(struct packed *packed, const char *path, enum presence presence)
{
    const char *name = path_name(path);
    uint64_t key = key_of(name, strlen(name));

    GUARDED(packed);
    struct folder *folder = find(packed, path, name - path - (name != path));
    if (!folder)
        return;
    set_name(&folder->names, key, presence);
    count_names(folder);
    if (folder->lists)
        map_put(&folder->meanwhile, key)->number = presence;
}

void folders_outdate(struct packed *packed, const char *path)
{
    struct folder *folder;

    GUARDED(packed);
    TAILQ_FOREACH (folder, &packed->by_use, by_use)
        if (path_within(folder->path, path)) {
            folder->listed = false;
            folder->outdated = true;
        }
}

void folder_begin_writing(struct folder *folder)
{
    GUARDED(folder->packed);
    while (folder->writes)
        pthread_cond_wait(&folder->packed->changed, &folder->packed->lock);
    folder->writes = true;
    folder->writings++;
}

void folder_end_writing(struct folder *folder)
{
    GUARDED(folder->packed);
    folder->writes = false;
    pthread_cond_broadcast(&folder->packed->changed);
}

static bool take_litter(struct folder *folder)
{
    GUARDED(folder->packed);
    if (folder->writes || !TAKE_AS(folder->has_litter, false))
        return false;
    folder->writings++;
    return folder->writes = true;
}

int folder_tidy(struct folder *folder)
{
    struct packed *packed = folder->packed;

    if (!take_litter(folder))
        return 0;
    auto_free char *path = path_join(folder->path, packed->temporary);
    int rc = packed->inner->ops->remove(packed->inner, path, S_IFREG, NULL);
    folders_note(packed, path, rc ? UNKNOWN : ABSENT);
    folder_end_writing(folder);
    /* A filesystem that copies on write may lack room even for this, but not for ever. */
    if (rc == -EDQUOT || rc == -ENOSPC)
        return rc;
    return rc == -ENOENT || origin_lasting(rc) ? 0 : rc;
}

json_t *packed_status(struct origin *origin)
{
    struct packed *packed = packed_of(origin);
    json_t *all = must(json_array());
    struct folder *folder;

    if (!origin->ops->batch)
        return all;
    GUARDED(packed);
    TAILQ_FOREACH (folder, &packed->by_use, by_use)
        if (folder->listing.packs)
            json_array_append_new(all, json_pack("{so sI sb}", "path", text_json(folder->path),
                                                 "packs", (json_int_t)folder->listing.packs,
                                                 "merge", folder->listing.packs >= MANY_PACKS));
    return all;
}
