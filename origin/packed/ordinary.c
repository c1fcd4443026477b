/* Making ordinary names in a tree, for what only packs have. */
#include <inttypes.h>

#include "origin/packed/internal.h"

struct origin_attrs attrs_of(const struct origin_stat *st)
{
    return (struct origin_attrs){ORIGIN_SET_MODE | ORIGIN_SET_OWNER | ORIGIN_SET_MTIME,
                                 st->version.mode,
                                 st->version.uid,
                                 st->version.gid,
                                 st->version.mtime,
                                 st->rdev};
}

/* Nothing is lost without it. */
static void set_time(struct origin *inner, const char *path, int64_t mtime)
{
    struct origin_stat st;

    if (inner->can & ORIGIN_MTIMES)
        inner->ops->setattr(inner, path,
                            &(struct origin_attrs){ORIGIN_SET_MTIME, S_IFDIR, .mtime = mtime}, &st);
}

/* A change of its record that was published before it was made has not seen it. */
static int follow_record(struct packed *packed, const char *path, const struct origin_attrs *made)
{
    auto_way way = {0};
    struct origin_stat st;
    struct member member;
    int rc = way_find(packed, path, ages_since(clock_now()), &way) ?: way_member(&way, &member);

    if (rc)
        return rc == -ENOENT ? 0 : rc;
    struct origin_attrs attrs = attrs_of(&member.entry.st);
    if (!S_ISDIR(attrs.mode) ||
        (attrs.mode == made->mode && attrs.uid == made->uid && attrs.gid == made->gid))
        return 0;
    return packed->inner->ops->setattr(packed->inner, path, &attrs, &st);
}

/* Makes the directory with the first `length` bytes of the way's path. That changes nothing which
 * its parent shows. */
static int make_directory(const struct way *way, size_t length)
{
    struct origin *inner = way->packed->inner;
    auto_free char *path = must(strndup(way->path, length));
    auto_free char *above = must(strndup(path, path_name(path) - path - !!strchr(path, '/')));
    struct origin_stat parent, st;
    struct member member;
    int rc = way_directory(way, length, &member) ?: inner->ops->stat(inner, above, &parent);

    if (rc)
        return rc;
    struct origin_attrs attrs = attrs_of(&member.entry.st);
    struct origin_attrs open = {ORIGIN_SET_MODE, parent.version.mode | S_IWUSR};
    rc = inner->ops->mkdir(inner, path, &attrs, &st);
    if (rc == -EACCES && !(parent.version.mode & S_IWUSR) &&
        !inner->ops->setattr(inner, above, &open, &st)) {
        rc = inner->ops->mkdir(inner, path, &attrs, &st);
        open.mode = parent.version.mode;
        rc = inner->ops->setattr(inner, above, &open, &st) ?: rc;
    }
    folders_note(way->packed, path, rc ? UNKNOWN : DIRECTORY);
    if (!rc)
        set_time(inner, above, parent.version.mtime);
    return rc == -EEXIST ? 0 : rc ?: follow_record(way->packed, path, &attrs);
}

int ordinary_parents(const struct way *way)
{
    if (!way->in_tree || way->direct || !way->count)
        return way->in_tree && !way->count ? -ENOENT : 0;
    const char *end = folder_relative(way->folders[way->count - 1], way->path);
    int rc = 0;

    for (; !rc && (end = strchr(end, '/')); end++)
        rc = make_directory(way, end - way->path);
    return rc;
}

int ordinary_directory(const struct way *way)
{
    return ordinary_parents(way) ?: make_directory(way, strlen(way->path));
}

/* It is still empty, and nothing has set its time. */
int ordinary_finish(const struct way *way)
{
    struct origin *inner = way->packed->inner;
    struct origin_xattrs names = {0};
    struct origin_stat st;
    struct member member;

    if (!way->count || !(inner->can & ORIGIN_MTIMES))
        return 0;
    const char *path = way->ordinary == DIRECTORY ? way->path : way->folders[way->count - 1]->path;
    int rc = way_directory(way, strlen(path), &member) ?: inner->ops->stat(inner, path, &st);
    if (!rc && !member.entry.implied && st.ctime == st.version.mtime &&
        !(rc = origin_names(inner, path, &names)) && !names.size) {
        const struct origin_attrs attrs = attrs_of(&member.entry.st);

        rc = inner->ops->setattr(inner, path, &attrs, &st);
    }
    free(names.bytes);
    return rc == -ENOENT || origin_lasting(rc) ? 0 : rc;
}

char *ordinary_temporary(const struct packed *packed, const char *to)
{
    const char *name = path_name(to);

    return text_format(
        "%.*s.stagefs-%016" PRIx64 "-c.tmp", (int)(name - to), to,
        text_hash(key_of(to, strlen(to)), packed->temporary, strlen(packed->temporary)));
}

static int load_extras(struct packed *packed, const char *path, struct origin_attrs *attrs)
{
    const unsigned can = packed->inner->can;
    int rc = can & ORIGIN_XATTRS ? packed_xattrs(&packed->origin, path, &attrs->xattrs) : 0;

    if (rc == -EOPNOTSUPP)
        rc = 0;
    if (!rc && can & ORIGIN_POSIX_ACLS)
        rc = packed_acls(&packed->origin, path, &attrs->acls);
    attrs->set |= (attrs->xattrs.size ? ORIGIN_SET_XATTRS : 0) |
                  (can & ORIGIN_POSIX_ACLS ? ORIGIN_SET_ACLS : 0);
    return rc;
}

int ordinary_copy(struct packed *packed, const char *from, const struct origin_stat *source,
                  const char *to, struct origin_stat *st)
{
    struct origin *inner = packed->inner;
    const uint32_t mode = source->version.mode;
    auto_free char *temporary = ordinary_temporary(packed, to), *target = NULL;
    struct origin_reader reader = {&packed->origin, from, &source->version};
    struct origin_put put = {to, temporary, attrs_of(source), .earlier = from};
    int rc = S_ISLNK(mode)                    ? packed_readlink(&packed->origin, from, &target)
             : S_ISREG(mode) || S_ISDIR(mode) ? load_extras(packed, from, &put.attrs)
                                              : 0;

    put.target = target;
    if (S_ISREG(mode))
        put.source = origin_source_of(&reader);
    put.attrs.mode |= S_ISDIR(mode) ? S_IRWXU : 0;
    if (!rc)
        rc = S_ISDIR(mode) ? inner->ops->mkdir(inner, to, &put.attrs, st)
                           : inner->ops->put(inner, &put, st);
    folders_note(packed, to, rc ? UNKNOWN : presence_of(mode));
    free(put.attrs.xattrs.bytes);
    free(put.attrs.acls.bytes);
    return rc;
}
