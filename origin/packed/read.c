/* The calls that change nothing. */
#include <sys/param.h>

#include "origin/packed/internal.h"

struct origin_file {
    struct origin *inner;
    struct origin_file *ordinary; /* or else a member */
    struct member member;
};

static int64_t wanted_since(void)
{
    return origin_freshness ? origin_freshness->since : clock_now();
}

static bool for_flush(void)
{
    return !origin_freshness || origin_freshness->flushing;
}

static void answer_as_of(int64_t time)
{
    if (origin_freshness)
        origin_freshness->as_of = MIN(origin_freshness->as_of, time);
}

/* A WebDAV server may leave dot files out of a listing, and a web server anything. */
static bool may_be_unlisted(const struct way *way)
{
    const unsigned can = way->packed->inner->can;

    return way->direct && can & ORIGIN_PARTIAL_LISTS &&
           (*path_name(way->path) == '.' || !(can & ORIGIN_WRITE));
}

/* Names change in the packs too, and that moves the time of their directory's record. */
static int stat_ordinary(const struct way *way, struct origin_stat *st)
{
    struct origin *inner = way->packed->inner;
    struct member member;
    int rc = inner->ops->stat(inner, way->path, st);

    if (rc || !S_ISDIR(st->version.mode))
        return rc;
    way_describe(way, st);
    if (!way_directory(way, strlen(way->path), &member) && !member.entry.implied &&
        member.entry.st.version.mtime > st->version.mtime) {
        st->version.mtime = member.entry.st.version.mtime;
        st->ctime = MAX(st->ctime, member.entry.st.ctime);
    }
    return 0;
}

static int stat_member(struct way *way, struct origin_stat *st)
{
    struct member member;
    int rc = way_member(way, &member);

    if (rc == -ENOENT && way->count > 1)
        rc = way_confirm(way, ANY_AGE) ?: way_member(way, &member);
    if (rc == -ENOENT && way->ordinary == ABSENT && may_be_unlisted(way))
        rc = stat_ordinary(way, st);
    else if (!rc)
        *st = member.entry.st;
    answer_as_of(way->as_of);
    return rc;
}

static int stat_as_of(struct packed *packed, const char *path, int64_t since, struct way *way,
                      struct origin_stat *st)
{
    int rc = way_find(packed, path, ages_since(since), way);

    if (rc || (for_flush() && (rc = way_tidy(way))))
        return rc;
    /* Only the flusher, which may have one to finish, sees an archive. */
    if (way->direct && !for_flush() && pack_is_name(path_name(path)))
        return -ENOENT;
    rc = way->ordinary == ABSENT ? -ENOENT : stat_ordinary(way, st);
    if (rc != -ENOENT || !way->in_tree)
        return rc;
    way->overtaken = way->ordinary == DIRECTORY || way->ordinary == OTHER;
    return stat_member(way, st);
}

int packed_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    struct packed *packed = packed_of(origin);
    const int64_t since = wanted_since();
    auto_way way = {0};
    int rc = -ENOENT;

    /* An ordinary file hides all else, so no listing need be recent for it. */
    if (!origin_freshness && !(rc = way_find(packed, path, AS_KNOWN, &way)))
        rc = way.ordinary == OTHER ? stat_ordinary(&way, st) : -ENOENT;
    if (rc == -ENOENT)
        rc = stat_as_of(packed, path, since, &way, st);
    /* What was listed and is gone may just have been packed. */
    return way.overtaken ? stat_as_of(packed, path, clock_now(), &way, st) : rc;
}

/* Tries what is known of the path first, and after a miss what is there now. */
static int attempt_twice(struct origin *origin, const char *path,
                         int (*attempt)(struct way *, void *), void *context)
{
    auto_way way = {0};
    int rc = way_find(packed_of(origin), path, AS_KNOWN, &way) ?: attempt(&way, context);

    if ((rc != -ENOENT && rc != -ESTALE) || !way.in_tree)
        return rc;
    return way_find(packed_of(origin), path, ages_since(clock_now()), &way)
               ?: attempt(&way, context);
}

/* Whether the inner origin is to be asked first. */
static bool seems_ordinary(const struct way *way)
{
    struct member member;

    return way->ordinary != ABSENT || (may_be_unlisted(way) && way_member(way, &member) == -ENOENT);
}

static int try_readlink(struct way *way, void *target)
{
    struct origin *inner = way->packed->inner;
    struct member member;
    int rc = seems_ordinary(way) ? inner->ops->readlink(inner, way->path, target) : -ENOENT;

    if (rc != -ENOENT || (rc = way_member(way, &member)))
        return rc;
    return pack_readlink(member.folder->view, folder_relative(member.folder, way->path), target);
}

int packed_readlink(struct origin *origin, const char *path, char **target)
{
    return attempt_twice(origin, path, try_readlink, target);
}

struct reading {
    const struct version *version;
    uint64_t offset, size;
    origin_sink_fn *sink;
    void *context;
    struct origin_file *file; /* if set, it is held instead */
};

static bool has_version(const struct member *member, const struct reading *reading)
{
    const struct version *found = &member->entry.st.version;

    return S_ISREG(found->mode) && reading->offset + reading->size <= found->size &&
           (!reading->version || version_same(reading->version, found));
}

static int read_member(const struct member *member, const struct reading *reading)
{
    if (!has_version(member, reading))
        return -ESTALE;
    if (!reading->file)
        return pack_read(member->folder->view, &member->entry, reading->offset, reading->size,
                         reading->sink, reading->context);
    reading->file->member = *member;
    reading->file->member.folder =
        folder_get(member->folder->packed, member->folder->path, strlen(member->folder->path));
    return 0;
}

static int try_read(struct way *way, void *context)
{
    const struct reading *reading = context;
    struct origin *inner = way->packed->inner;
    struct member member;
    int rc = -ENOENT;

    if (seems_ordinary(way))
        rc = reading->file
                 ? inner->ops->hold(inner, way->path, reading->version, &reading->file->ordinary)
                 : inner->ops->read(inner, way->path, reading->version, reading->offset,
                                    reading->size, reading->sink, reading->context);
    /* A member that has been unpacked, or is hidden in another way, still has its bytes. */
    if (rc != -ENOENT && !(rc == -ESTALE && reading->version))
        return rc;
    int found = way_member(way, &member);
    return found == -ENOENT ? rc : found ?: read_member(&member, reading);
}

int packed_read(struct origin *origin, const char *path, const struct version *version,
                uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    return attempt_twice(origin, path, try_read,
                         &(struct reading){version, offset, size, sink, context});
}

int packed_hold(struct origin *origin, const char *path, const struct version *version,
                struct origin_file **result)
{
    auto_free struct origin_file *file = NEW(struct origin_file);

    file->inner = packed_of(origin)->inner;
    int rc = attempt_twice(origin, path, try_read, &(struct reading){version, .file = file});
    if (!rc)
        *result = TAKE(file);
    return rc;
}

int packed_read_held(struct origin_file *file, const struct version *version, uint64_t offset,
                     uint64_t size, origin_sink_fn *sink, void *context)
{
    if (file->ordinary)
        return file->inner->ops->read_held(file->ordinary, version, offset, size, sink, context);
    return read_member(&file->member, &(struct reading){version, offset, size, sink, context});
}

int packed_stat_held(struct origin_file *file, struct origin_stat *st)
{
    if (file->ordinary)
        return file->inner->ops->stat_held(file->ordinary, st);
    *st = file->member.entry.st;
    return 0;
}

void packed_let_go(struct origin_file *file)
{
    if (!file)
        return;
    if (file->ordinary)
        file->inner->ops->let_go(file->ordinary);
    folder_put(file->member.folder);
    free(file);
}

struct asking {
    int (*ask)(struct origin *, const char *path, struct origin_xattrs *found);
    struct origin_xattrs *found;
};

/* A member has none. */
static int try_xattrs(struct way *way, void *context)
{
    const struct asking *asking = context;
    struct member member;
    int rc =
        seems_ordinary(way) ? asking->ask(way->packed->inner, way->path, asking->found) : -ENOENT;

    if (rc == -ENOENT && !(rc = way_member(way, &member)))
        *asking->found = (struct origin_xattrs){0};
    return rc;
}

int packed_xattrs(struct origin *origin, const char *path, struct origin_xattrs *xattrs)
{
    return attempt_twice(origin, path, try_xattrs,
                         &(struct asking){packed_of(origin)->inner->ops->xattrs, xattrs});
}

int packed_acls(struct origin *origin, const char *path, struct origin_xattrs *acls)
{
    return attempt_twice(origin, path, try_xattrs,
                         &(struct asking){packed_of(origin)->inner->ops->acls, acls});
}

static int try_access(struct way *way, void *context)
{
    const int mask = *(const int *)context;
    const uid_t uid = own_uid();
    struct origin *inner = way->packed->inner;
    struct member member;
    int rc = seems_ordinary(way) ? inner->ops->access(inner, way->path, mask) : -ENOENT;

    if (rc != -ENOENT || (rc = way_member(way, &member)))
        return rc;
    const struct version *found = &member.entry.st.version;
    int shift = found->uid == uid ? 6 : user_has_group(found->gid) ? 3 : 0;
    return uid && mask & ~(found->mode >> shift) ? -EACCES : 0;
}

int packed_access(struct origin *origin, const char *path, int mask)
{
    return attempt_twice(origin, path, try_access, &mask);
}

struct lister {
    origin_name_fn *each;
    void *context;
    struct map given;
    bool last; /* no other source of names follows */
};

static int give(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    struct lister *lister = context;
    uint64_t key = key_of(name, strlen(name));
    struct origin_stat described;

    if (map_get(&lister->given, key).key)
        return 0;
    if (!lister->last)
        map_put(&lister->given, key)->number = 1;
    if (st && S_ISDIR(type)) {
        described = *st;
        described.version.id = VERSION_ANY_ID;
        st = &described;
    }
    return lister->each(lister->context, name, type, st);
}

/* The time of an ordinary directory may be in the packs, so it is left to `stat`. */
static int give_ordinary(void *lister, const char *name, uint32_t type,
                         const struct origin_stat *st)
{
    return give(lister, name, type, S_ISDIR(type) ? NULL : st);
}

static int give_member(void *lister, const char *name, const struct pack_entry *entry)
{
    return give(lister, name, entry->st.version.mode & S_IFMT, &entry->st);
}

static int list_members(struct folder *folder, const char *path, struct lister *lister, bool *found)
{
    int rc = folder_listing(folder).packs
                 ? pack_list(folder->view, folder_relative(folder, path), give_member, lister)
                 : -ENOENT;

    *found |= !rc;
    return rc == -ENOENT ? 0 : rc;
}

static int list_ordinary(struct way *way, int64_t since, struct lister *lister, bool *found)
{
    struct folder *folder = folder_get(way->packed, way->path, strlen(way->path));
    struct listing listing;

    for (size_t i = 0; i < way->count; i++) {
        listing = folder_listing(way->folders[i]);
        since = MAX(since, listing.lost_packs);
    }
    int rc = folder_list(folder, since, give_ordinary, lister, &listing);
    *found = !rc;
    lister->last = !way->count;
    if (!rc) {
        answer_as_of(listing.began);
        rc = list_members(folder, way->path, lister, found);
    }
    folder_put(folder);
    return rc && rc != -ENOENT ? rc : way_confirm(way, *found ? listing.ended : clock_now());
}

int packed_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    struct packed *packed = packed_of(origin);
    const int64_t since = wanted_since();
    struct lister lister = {each, context};
    auto_way way = {0};
    bool found = false;

    if (!rules_pack_tops(packed->rules, path, &(struct rule_tops){0}))
        return packed->inner->ops->list(packed->inner, path, each, context);
    int rc = way_find(packed, path, ages_since(since), &way);
    if (!rc && way.ordinary != OTHER)
        rc = seems_ordinary(&way) ? list_ordinary(&way, since, &lister, &found)
                                  : way_confirm(&way, ANY_AGE);
    for (size_t i = way.ordinary == OTHER ? 0 : way.count; !rc && i--;) {
        lister.last = !i;
        rc = list_members(way.folders[i], path, &lister, &found);
    }
    answer_as_of(way.as_of);
    map_clear(&lister.given);
    return rc ?: found ? 0 : -ENOENT;
}
