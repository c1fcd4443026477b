/* A record cannot take a member out of the directory of its packs. So such a rename or link gives
 * -EXDEV, and the member leaves as an ordinary copy.
 */
#include "origin/packed/internal.h"

typedef int visit_fn(struct packed *packed, const char *path, const char *name, void *context);

/* Stops at the first result that is not 0. */
static int each_name(struct packed *packed, struct origin *origin, const char *directory,
                     visit_fn *visit, void *context)
{
    struct origin_xattrs names = {0};
    int rc = origin_names(origin, directory, &names);

    for (struct xattr each = {0}; !rc && names.bytes && xattr_next(&names, &each);) {
        auto_free char *path = path_join(directory, each.name);
        rc = visit(packed, path, each.name, context);
    }
    free(names.bytes);
    return rc;
}

/* The listings that a copy has made serve all of it. */
static int stat_since(struct packed *packed, const char *path, int64_t since,
                      struct origin_stat *st)
{
    struct origin_freshness *outer = origin_freshness;

    origin_freshness = &(struct origin_freshness){since, FOREVER};
    int rc = packed_stat(&packed->origin, path, st);
    origin_freshness = outer;
    return rc;
}

struct search {
    struct origin_xattrs directories;
    bool found;
};

static int search_name(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    struct search *search = context;

    search->found |= pack_is_name(name);
    if (!type || S_ISDIR(type))
        xattr_append(&search->directories, &(struct xattr){name, "", 0});
    return 0;
}

int copy_finds_packs(struct packed *packed, const char *directory)
{
    struct search search = {0};
    int rc = packed->inner->ops->list(packed->inner, directory, search_name, &search);

    rc = rc == -ENOENT || rc == -EACCES ? 0 : rc ?: search.found;
    for (struct xattr each = {0};
         !rc && search.directories.bytes && xattr_next(&search.directories, &each);) {
        auto_free char *path = path_join(directory, each.name);
        rc = copy_finds_packs(packed, path);
    }
    free(search.directories.bytes);
    return rc;
}

/* 1 if the inner origin cannot do it alone. */
static int needs_packs(struct packed *packed, const char *path)
{
    auto_way way = {0};
    struct member member;
    int rc = way_find(packed, path, ages_since(clock_now()), &way) ?: way_member(&way, &member);

    if (rc != -ENOENT || !packed->inner->ops->copy)
        return rc && rc != -ENOENT ? rc : 1;
    return rules_pack_tops(packed->rules, path, &(struct rule_tops){0})
               ? copy_finds_packs(packed, path)
               : 0;
}

struct target {
    const char *path;
    int64_t since;
    struct origin_stat st;
};

static int copy_to(struct packed *packed, const char *from, struct target *target);

static int copy_child(struct packed *packed, const char *from, const char *name, void *context)
{
    const struct target *parent = context;
    auto_free char *to = path_join(parent->path, name);

    return copy_to(packed, from, &(struct target){to, parent->since});
}

static int copy_to(struct packed *packed, const char *from, struct target *target)
{
    struct origin_stat source;
    int rc = stat_since(packed, from, target->since, &source)
                 ?: ordinary_copy(packed, from, &source, target->path, &target->st);

    if (rc || !S_ISDIR(source.version.mode))
        return rc;
    const struct origin_attrs attrs = attrs_of(&source);
    return each_name(packed, &packed->origin, from, copy_child, target)
               ?: packed->inner->ops->setattr(packed->inner, target->path, &attrs, &target->st);
}

static int for_original(struct packed *packed, const char *from, const char *to,
                        int (*act)(const struct way *, uint32_t type, const char *to))
{
    auto_way way = {0};
    struct member member;
    int rc = way_find(packed, from, AS_KNOWN, &way)
                 ?: way_member(&way, &member) ?: act(&way, member.entry.st.version.mode, to);

    return rc == -ENOENT ? 0 : rc;
}

int packed_copy(struct origin *origin, const char *from, const char *temporary, int64_t *began,
                struct origin_stat *st)
{
    struct packed *packed = packed_of(origin);
    struct target target = {temporary, clock_now()};
    auto_way way = {0};
    int rc = way_find(packed, temporary, ages_since(target.since), &way)
                 ?: ordinary_parents(&way) ?: needs_packs(packed, from);

    if (rc > 0)
        rc = for_original(packed, from, temporary, closing_may_move) ?: 1;
    if (rc < 0)
        return rc;
    *began = clock_wall();
    rc = rc ? copy_to(packed, from, &target)
            : packed->inner->ops->copy(packed->inner, from, temporary, began, &target.st);
    folders_note(packed, temporary, UNKNOWN);
    way_describe(&way, &target.st);
    if (!rc)
        *st = target.st;
    return rc;
}

/* The names that may go, each directory after what is in it. */
struct removals {
    struct origin_change *changes;
    size_t count;
    int64_t since;
};

struct original {
    struct removals *removals;
    const char *copy;
};

static int is_copied(struct packed *packed, const char *from, const struct version *original,
                     const char *to, int64_t since)
{
    struct origin_stat copy;
    int rc = stat_since(packed, to, since, &copy);

    if (rc || (copy.version.mode ^ original->mode) & S_IFMT)
        return rc ?: -ESTALE;
    if (S_ISDIR(original->mode) || version_copy_of(original, &copy.version))
        return 0;
    return S_ISREG(original->mode)
               ? origin_compare_files(&packed->origin, from, original, to, &copy.version)
               : -ESTALE;
}

static int gather(struct packed *packed, const char *from, const char *name, void *context)
{
    const struct original *parent = context;
    struct removals *removals = parent->removals;
    auto_free char *to = name ? path_join(parent->copy, name) : must(strdup(parent->copy));
    struct origin_stat st;
    int rc = stat_since(packed, from, removals->since, &st)
                 ?: is_copied(packed, from, &st.version, to, removals->since);

    if (!rc && S_ISDIR(st.version.mode))
        rc = each_name(packed, &packed->origin, from, gather, &(struct original){removals, to});
    if (rc)
        return rc == -ENOENT || rc == -ESTALE || origin_lasting(rc) ? 0 : rc;
    if (!(removals->count & (removals->count - 1)))
        removals->changes = must(
            reallocarray(removals->changes, 2 * removals->count + 1, sizeof *removals->changes));
    struct version *seen = NEW(struct version);
    *seen = st.version;
    removals->changes[removals->count++] = (struct origin_change){
        BATCH_REMOVE, seen->mode & S_IFMT, must(strdup(from)), .seen = seen, .result = -EAGAIN};
    return 0;
}

/* A name that may not be removed stays. One whose removal lacks the room for a record must not. */
static bool may_stay(int rc)
{
    return origin_lasting(rc) && rc != -EDQUOT && rc != -ENOSPC;
}

/* Makes those of the changes that packs can hold, with as few as will do. */
static int remove_members(struct packed *packed, struct removals *removals)
{
    auto_free struct origin_change *left = must(calloc(removals->count + 1, sizeof *left));

    for (;;) {
        struct origin_batch batch = {left};
        for (size_t i = 0; i < removals->count; i++)
            if (removals->changes[i].result == -EAGAIN)
                left[batch.count++] = removals->changes[i];
        int rc = batch.count ? packed_batch(&packed->origin, &batch) : 0;
        if (rc || !batch.count)
            return may_stay(rc) ? 0 : rc;
        for (size_t i = 0, next = 0; i < removals->count; i++)
            if (removals->changes[i].result == -EAGAIN)
                removals->changes[i].result = left[next++].result;
    }
}

/* The copy has its name, so it is too late to refuse. */
static int close_original(struct packed *packed, const char *from, const char *to)
{
    int rc = for_original(packed, from, to, closing_move);

    if (may_stay(rc))
        log_warning("%s has moved to a closed directory, but a pack still lets others read it: %s",
                    from, *origin_detail()->text ? origin_detail()->text : strerror(-rc));
    return may_stay(rc) ? 0 : rc;
}

int packed_remove_copied(struct origin *origin, const char *from, const char *to, int64_t began)
{
    struct packed *packed = packed_of(origin);
    struct removals removals = {.since = clock_now()};
    int rc = needs_packs(packed, from);

    if (!rc) {
        rc = packed->inner->ops->remove_copied(packed->inner, from, to, began);
        folders_note(packed, from, UNKNOWN);
        folders_outdate(packed, from);
    }
    if (rc <= 0)
        return rc;
    rc = close_original(packed, from, to) ?: gather(packed, from, NULL, &(struct original){&removals, to})
             ?: remove_members(packed, &removals);
    for (struct origin_change *change = removals.changes;
         change < removals.changes + removals.count; change++) {
        if (!rc && change->result)
            rc = packed_remove(origin, change->from, change->type,
                               S_ISDIR(change->type) ? NULL : change->seen);
        if (rc == -ENOENT || rc == -ESTALE || rc == -ENOTEMPTY || may_stay(rc))
            rc = 0;
        free((char *)change->from);
        free((struct version *)change->seen);
    }
    free(removals.changes);
    return rc;
}

static int remove_tree(struct packed *packed, const char *path, const char *name, void *context)
{
    struct origin *inner = packed->inner;
    struct origin_stat st;
    int rc = inner->ops->stat(inner, path, &st);

    if (!rc && S_ISDIR(st.version.mode))
        rc = each_name(packed, inner, path, remove_tree, NULL);
    rc = rc ?: inner->ops->remove(inner, path, st.version.mode & S_IFMT, NULL);
    return rc == -ENOENT ? 0 : rc;
}

int packed_abandon(struct origin *origin, const char *path, const char *temporary)
{
    struct packed *packed = packed_of(origin);
    struct origin *inner = packed->inner;
    auto_free char *partial = ordinary_temporary(packed, temporary);
    int rc = inner->ops->abandon ? inner->ops->abandon(inner, path, temporary) : 0;

    if (!rc && !inner->ops->copy)
        rc = remove_tree(packed, temporary, NULL, NULL);
    folders_note(packed, temporary, rc ? UNKNOWN : ABSENT);
    return rc ?: remove_tree(packed, partial, NULL, NULL);
}
