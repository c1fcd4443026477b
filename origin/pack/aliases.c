/* From an object to its names: the links of a file, and where renames have left a directory. */
#include <string.h>
#include <sys/param.h>

#include "origin/pack/view.h"

#define SITES_MOST 1024

static int by_target(const void *left, const void *right)
{
    const struct record *a = ((const struct row *)left)->record;
    const struct record *b = ((const struct row *)right)->record;

    return a->offset != b->offset ? (a->offset < b->offset ? -1 : 1) : strcmp(a->extra, b->extra);
}

int aliases_find(const struct walk *walk, uint64_t object, struct group *found)
{
    auto_group aliases = {0};
    int rc = scan_key(walk->snapshot, walk->overlay, object, ALIAS_NAME, &aliases);

    if (aliases.count)
        qsort(aliases.rows, aliases.count, sizeof *aliases.rows, by_target);
    for (size_t i = 0; i < aliases.count && !rc; i++) {
        const struct record *alias = aliases.rows[i].record;
        auto_group named = {0};
        struct record unused;

        if (i && !by_target(&aliases.rows[i - 1], &aliases.rows[i]))
            continue;
        rc = scan_key(walk->snapshot, walk->overlay, alias->offset, alias->extra, &named);
        group_settle(walk->snapshot, &named, NULL);
        array_each (row, named.rows, named.count)
            if (row->live && row->record->object == object && record_alias(row->record, &unused)) {
                PUSH(found->rows, found->count) = *row;
                row->record = NULL;
            }
    }
    return rc;
}

/* A directory, and the places that records give it, the best first. */
struct site {
    uint64_t id;
    struct group places;
    const struct record *chosen;
    bool in_circle;
};

struct sites {
    struct site *all;
    size_t count;
    struct map index; /* by id, from 1 */
};

static void sites_clear(struct sites *sites)
{
    while (sites->count)
        group_clear(&sites->all[--sites->count].places);
    free(sites->all);
    map_clear(&sites->index);
}

static int rank_of(const struct row *row)
{
    if (row->record->kind == RECORD_DIRECTORY && row->record->moves)
        return 2;
    return row->record->kind == RECORD_DIRECTORY ||
           owner_of(row->record, row->archive) == row->record->uid;
}

/* A rename comes before an anchor, the owner's before a guest's, and then the later rename. */
static int best_first(const void *left, const void *right)
{
    const struct row *a = left, *b = right;

    return rank_of(b) - rank_of(a)
               ?: (a->record->moves < b->record->moves) - (a->record->moves > b->record->moves)
               ?: key_compare(a->record->parent, a->record->name, b->record);
}

static uint32_t claimed_owner(const struct row *row)
{
    return row->record->kind == RECORD_ANCHOR ? row->record->uid
                                              : owner_of(row->record, row->archive);
}

/* With `own`, one of its records, only its owner can have renamed it. */
static int add_site(const struct walk *walk, struct sites *sites, uint64_t id,
                    const struct row *own)
{
    struct group found = {0};
    int rc = aliases_find(walk, id, &found);
    size_t kept = 0;

    if (own)
        PUSH(found.rows, found.count) = (struct row){record_copy(own->record), own->archive};
    array_each (row, found.rows, found.count)
        if (record_is_directory(row->record) && (!own || claimed_owner(row) == claimed_owner(own)))
            found.rows[kept++] = *row;
        else
            free(row->record);
    found.count = kept;
    if (kept)
        qsort(found.rows, kept, sizeof *found.rows, best_first);
    PUSH(sites->all, sites->count) = (struct site){id, found};
    map_put(&sites->index, id)->number = sites->count;
    return rc;
}

/* NULL for the top, and for a directory that has never left its first place. */
static struct site *site_above(const struct sites *sites, const struct record *place)
{
    size_t number = place->parent > TOP_ID ? map_get(&sites->index, place->parent).number : 0;

    return number && sites->all[number - 1].places.count ? &sites->all[number - 1] : NULL;
}

/* The first of its best `count` places that can be reached from the top. */
static const struct record *reachable_place(const struct sites *sites, const struct site *site,
                                            size_t count)
{
    for (size_t i = 0; !site->chosen && i < MIN(count, site->places.count); i++) {
        const struct site *above = site_above(sites, site->places.rows[i].record);

        if (!above || above->chosen)
            return site->places.rows[i].record;
    }
    return NULL;
}

static void find_circles(const struct sites *sites)
{
    array_each (site, sites->all, sites->count) {
        const struct site *at = site->places.count ? site : NULL;

        for (size_t i = 0; at && i < sites->count && !site->in_circle; i++) {
            at = site_above(sites, at->places.rows->record);
            site->in_circle = at == site;
        }
    }
}

/* Each takes its best place, unless renames on several nodes have put it below itself. Then one of
 * that circle takes a lesser one. The choice for a directory depends only on those that may be
 * above it, so it is the same whichever is asked for. */
static void choose_places(const struct sites *sites)
{
    find_circles(sites);
    while (!sites->all->chosen) {
        struct site *yielding = NULL;
        bool progress = false;

        for (struct site *site = sites->all + sites->count; site-- > sites->all;) {
            const struct record *best = reachable_place(sites, site, 1);

            site->chosen = site->chosen ?: best;
            progress |= !!best;
            if (reachable_place(sites, site, SIZE_MAX) &&
                (!yielding || (site->in_circle != yielding->in_circle ? site->in_circle
                                                                      : site->id < yielding->id)))
                yielding = site;
        }
        if (!progress && yielding)
            yielding->chosen = reachable_place(sites, yielding, SIZE_MAX);
        else if (!progress)
            sites->all->chosen = sites->all->places.rows->record;
    }
}

int aliases_place(const struct walk *walk, const struct row *row, struct placement *placement)
{
    __attribute__((cleanup(sites_clear))) struct sites sites = {0};
    const struct record *record = row->record;

    *placement = (struct placement){0};
    if (!walk->snapshot->moved && !(walk->overlay && walk->overlay->archive.footer.moved))
        return 0;
    int rc = add_site(walk, &sites, record->object, row);
    const struct group places = sites.all->places;
    array_each (other, places.rows, places.count) {
        placement->contested |= !!key_compare(record->parent, record->name, other->record);
        placement->named |= other->record->kind == RECORD_DIRECTORY && other->record->moves;
        placement->moves = MAX(placement->moves, other->record->moves);
    }
    if (rc < 0 || !placement->contested)
        return rc;
    for (size_t i = 0; i < sites.count; i++)
        for (size_t j = 0; j < sites.all[i].places.count && !rc && sites.count < SITES_MOST; j++) {
            uint64_t parent = sites.all[i].places.rows[j].record->parent;

            if (parent > TOP_ID && !map_get(&sites.index, parent).key)
                rc = add_site(walk, &sites, parent, NULL);
        }
    if (rc < 0)
        return rc;
    choose_places(&sites);
    placement->elsewhere = key_compare(record->parent, record->name, sites.all->chosen);
    return 0;
}
