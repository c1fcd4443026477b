/* Where a path lies: the ordinary directories above it, and the packs in those. */
#include <sys/param.h>

#include "origin/packed/internal.h"

#define MOST_ATTEMPTS 4

void way_close(struct way *way)
{
    while (way->count)
        folder_put(way->folders[--way->count]);
    free(TAKE(way->folders));
}

static bool takes_packs(struct folder *folder)
{
    return folder->top || folder_listing(folder).packs;
}

/* Adds the directory with the first `length` bytes of the path. */
static int enter(struct way *way, size_t length, struct ages *ages)
{
    struct folder *folder = folder_get(way->packed, way->path, length);
    struct listing listing;
    int rc = folder_refresh(folder, takes_packs(folder) ? ages->packs : ages->others, &listing);

    if (rc) {
        folder_put(folder);
        return rc;
    }
    way->folders = must(reallocarray(way->folders, way->count + 1, sizeof(struct folder *)));
    way->folders[way->count++] = folder;
    way->as_of = MIN(way->as_of, listing.began);
    /* `stagefs unpack` restores before it removes. */
    ages->packs = MAX(ages->packs, listing.lost_packs);
    ages->others = MAX(ages->others, listing.lost_packs);
    return 0;
}

static int descend(struct way *way, size_t top, struct ages ages)
{
    const char *path = way->path, *name = path + top + !!top;
    int rc = enter(way, top, &ages);

    while (!rc) {
        const char *end = strchrnul(name, '/');
        enum presence presence = folder_has(way->folders[way->count - 1], name, end - name);

        if (!*end) {
            way->direct = true;
            way->ordinary = pack_is_name(name) ? UNKNOWN : presence;
            return 0;
        }
        if (presence == ABSENT || presence == OTHER)
            return 0;
        rc = enter(way, end - path, &ages);
        way->overtaken = rc == -ENOENT && presence == DIRECTORY;
        name = end + 1;
    }
    return rc == -ENOENT ? 0 : rc;
}

int way_find(struct packed *packed, const char *path, struct ages ages, struct way *way)
{
    const char *name = path_name(path);
    auto_free char *parent = must(strndup(path, name - path - (name != path)));
    struct rule_tops tops;
    const bool in_tree = *path && rules_pack_tops(packed->rules, parent, &tops);
    int rc = 0;

    for (unsigned attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        way_close(way);
        *way = (struct way){packed, path, in_tree, .ordinary = in_tree ? ABSENT : UNKNOWN,
                            .as_of = FOREVER};
        rc = in_tree ? descend(way, tops.highest, ages) : 0;
        if (rc || !way->overtaken)
            break;
        ages = ages_since(clock_now());
    }
    return rc;
}

int way_tidy(const struct way *way)
{
    int rc = 0;

    for (size_t i = 0; !rc && i < way->count; i++)
        rc = folder_tidy(way->folders[i]);
    return rc;
}

int way_confirm(struct way *way, int64_t below)
{
    for (size_t i = way->count; i--;) {
        struct folder *folder = way->folders[i];
        struct listing listing;
        int rc = folder_refresh(folder, takes_packs(folder) ? below : ANY_AGE, &listing);

        if (rc)
            return rc;
        below = MAX(below, listing.ended);
    }
    return 0;
}

static int find_member(const struct way *way, const char *path, struct member *member)
{
    for (size_t i = way->count; i--;) {
        struct folder *folder = way->folders[i];

        if (strlen(folder->path) >= strlen(path) || !folder_listing(folder).packs)
            continue;
        int rc = pack_lookup(folder->view, folder_relative(folder, path), &member->entry);
        if (!rc) {
            member->folder = folder;
            way_describe(way, &member->entry.st);
        }
        if (rc != -ENOENT)
            return rc;
    }
    return -ENOENT;
}

int way_member(const struct way *way, struct member *member)
{
    return find_member(way, way->path, member);
}

int way_directory(const struct way *way, size_t length, struct member *member)
{
    auto_free char *path = must(strndup(way->path, length));
    int rc = find_member(way, path, member);

    return rc ?: S_ISDIR(member->entry.st.version.mode) ? 0 : -ENOENT;
}

int way_occupant(const struct way *way, struct member *member, bool *hidden)
{
    struct origin *inner = way->packed->inner;
    struct origin_stat st;
    int rc = way_member(way, member);

    *hidden = false;
    if (rc == -ENOENT)
        member->folder = NULL;
    if (!rc && way->ordinary != ABSENT)
        *hidden = !(rc = inner->ops->stat(inner, way->path, &st));
    return rc == -ENOENT ? 0 : rc;
}

struct folder *way_home(const struct way *way)
{
    for (size_t i = way->count; i--;)
        if (takes_packs(way->folders[i]))
            return way->folders[i];
    return NULL;
}

void way_describe(const struct way *way, struct origin_stat *st)
{
    if (way->in_tree && S_ISDIR(st->version.mode))
        st->version.id = VERSION_ANY_ID;
}
