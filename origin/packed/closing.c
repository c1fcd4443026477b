/* What is closed to others as an ordinary name may still have bytes in packs that they can read. So
 * its member is closed first, which takes them out of those.
 */
#include "origin/packed/internal.h"

#define FOR_OTHERS (S_IRWXG | S_IRWXO)

/* A hidden file may be an older version, so it never gets more readers. */
static int close_member(const struct way *way, const struct member *member, struct version now)
{
    const struct version *was = &member->entry.st.version;
    const char *path = folder_relative(member->folder, way->path);

    if (!S_ISDIR(was->mode))
        now.mode = was->mode & (now.mode | ~FOR_OTHERS) &
                   (now.gid == was->gid || was->mode & S_IROTH ? ~0 : ~S_IRWXG);
    int rc = pack_may_close(member->folder->view, path, &now);
    if (rc)
        return rc;
    /* An earlier attempt may have closed it, and got no further. */
    if (!version_closes(was, &now))
        return was->mode & S_IROTH ? 0 : draft_finish(member->folder);
    struct origin_change change = {
        BATCH_SETATTR, was->mode & S_IFMT, way->path,
        .attrs = {ORIGIN_SET_MODE | ORIGIN_SET_OWNER, now.mode, was->uid, now.gid}};
    return batch_for_hidden(way->packed, &change, member->folder);
}

typedef int closing_fn(const struct way *way, const struct member *member, const void *context);

static int each_member(const struct way *way, uint32_t type, closing_fn *each, const void *context)
{
    struct way above = *way;
    struct member member;
    int rc = 0;

    if (S_ISLNK(type) || !(way->packed->inner->can & ORIGIN_OWNERS))
        return 0;
    while (!rc && !(rc = way_member(&above, &member))) {
        if (!((member.entry.st.version.mode ^ type) & S_IFMT))
            rc = each(way, &member, context);
        while (above.folders[--above.count] != member.folder)
            ;
    }
    return rc == -ENOENT ? 0 : rc;
}

static int follow_attrs(const struct way *way, const struct member *member, const void *context)
{
    const struct origin_attrs *attrs = context;
    struct version now = member->entry.st.version;

    /* Another user's file is merely hidden by this one. */
    if (!S_ISDIR(now.mode) && own_uid() && now.uid != own_uid())
        return 0;
    if (attrs->set & (ORIGIN_SET_MODE | ORIGIN_SET_ACLS))
        now.mode = mode_under_acls(attrs->mode, &attrs->acls);
    if (attrs->set & ORIGIN_SET_OWNER) {
        now.uid = attrs->uid;
        now.gid = attrs->gid;
    }
    return close_member(way, member, now);
}

int closing_set(const struct way *way, const struct origin_attrs *attrs)
{
    return attrs->set & (ORIGIN_SET_MODE | ORIGIN_SET_OWNER | ORIGIN_SET_ACLS)
               ? each_member(way, attrs->mode, follow_attrs, attrs)
               : 0;
}

/* Another user's version is merely replaced. */
static int follow_new_file(const struct way *way, const struct member *member, const void *attrs)
{
    return member->entry.author == own_uid() ? follow_attrs(way, member, attrs) : 0;
}

int closing_write(const struct way *way, const struct origin_attrs *attrs)
{
    return S_ISREG(attrs->mode) ? each_member(way, attrs->mode, follow_new_file, attrs) : 0;
}

/* The directories above the packs themselves keep out the same people as before. */
static int as_if_at(const struct way *way, const struct member *member, const char *to,
                    struct version *now)
{
    *now = member->entry.st.version;
    for (const char *end = to; (end = strchr(end, '/')); end++) {
        auto_free char *path = must(strndup(to, end - to));
        struct origin_stat st;

        if (path_within(member->folder->path, path))
            continue;
        int rc = ordinary_rights(way->packed->inner, path, &st, NULL);
        if (rc)
            return rc;
        const struct readers readers = readers_within(EVERYONE, st.version.mode, st.version.gid);
        if (!(readers.bits & S_IROTH))
            now->mode &= readers.bits && readers.gid == now->gid ? ~S_IRWXO : ~FOR_OTHERS;
    }
    return 0;
}

static int check_move(const struct way *way, const struct member *member, const void *to)
{
    struct version now;

    return as_if_at(way, member, to, &now)
               ?: pack_may_close(member->folder->view, folder_relative(member->folder, way->path),
                                 &now);
}

int closing_may_move(const struct way *way, uint32_t type, const char *to)
{
    return each_member(way, type, check_move, to);
}

static int follow_move(const struct way *way, const struct member *member, const void *to)
{
    struct version now;

    return as_if_at(way, member, to, &now) ?: close_member(way, member, now);
}

int closing_move(const struct way *way, uint32_t type, const char *to)
{
    return each_member(way, type, follow_move, to);
}
