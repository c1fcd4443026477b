/* Moving and removing names without destroying what another node has just put there. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"
#include "util/text.h"

#define LINKED 1 /* the object has both names */

/* -EOPNOTSUPP where the origin lacks the flag. The client says so without asking the server. */
static int rename_with(const struct dir_name *from, const struct dir_name *to, unsigned flag)
{
    _Atomic enum support *support =
        flag == RENAME_EXCHANGE ? &to->dir->exchange : &to->dir->noreplace;
    struct traffic *traffic = to->dir->origin.traffic;
    int rc;

    if (*support == SUPPORT_LACKING)
        return -EOPNOTSUPP;
    if (*support == SUPPORT_PRESENT) {
        rc = REQUEST(to, TRAFFIC_rename,
                     renameat2(from->parent, from->name, to->parent, to->name, flag));
        return rc == -EINVAL ? -EOPNOTSUPP : rc;
    }
    dir_name_count_lookup(to);
    rc = renameat2(from->parent, from->name, to->parent, to->name, flag) ? dir_error(errno) : 0;
    if (rc == -EINVAL || dir_unsupported(rc)) {
        *support = SUPPORT_LACKING;
        return -EOPNOTSUPP;
    }
    if (!rc)
        *support = SUPPORT_PRESENT;
    traffic_end(traffic, TRAFFIC_rename, traffic_begin(traffic, TRAFFIC_rename), to->path);
    return rc;
}

/* Ids alone may coincide between the filesystems that an origin is made of. */
static bool holds(const struct dir_name *at, const struct version *object)
{
    struct origin_stat st;

    return dir_name_stat(at, FRESH, &st) == 0 && st.version.id == object->id &&
           (S_ISDIR(object->mode) || version_same_object(&st.version, object));
}

bool dir_name_holds(const struct dir_name *at, const struct version *object)
{
    return dir_name_refresh(at) == 0 && holds(at, object);
}

static int rename_over(const struct dir_name *from, const struct dir_name *to,
                       const struct version *moved)
{
    int rc = REQUEST(to, TRAFFIC_rename, renameat(from->parent, from->name, to->parent, to->name));

    /* An NFS request that is sent twice fails the second time. */
    if (rc == -ENOENT && dir_name_holds(to, moved))
        rc = 0;
    /* A rename between two names of one file does nothing. */
    if (!rc && !S_ISDIR(moved->mode) && moved->nlink > 1 && holds(from, moved))
        return LINKED;
    return rc == -EISDIR || rc == -ENOTDIR ? -ESTALE : rc;
}

/* Gives the object a name that must be free. */
static int claim(const struct dir_name *from, const struct dir_name *to,
                 const struct version *moved)
{
    struct origin_stat there;
    int rc = rename_with(from, to, RENAME_NOREPLACE);

    if (rc == -EOPNOTSUPP && !S_ISDIR(moved->mode) && to->dir->links != SUPPORT_LACKING) {
        rc = REQUEST(to, TRAFFIC_link, linkat(from->parent, from->name, to->parent, to->name, 0));
        /* A refusal may be of a request that the client sent after the link. */
        if (!rc || (origin_lasting(rc) && dir_name_holds(to, moved)))
            return LINKED;
        if (dir_unsupported(rc))
            to->dir->links = SUPPORT_LACKING;
        /* Another user's file, or one in another project, may be moved but not linked. */
        if (rc == -ENOSYS || rc == -EPERM || rc == -EMLINK || rc == -EXDEV)
            rc = -EOPNOTSUPP;
    }
    if (rc == -EOPNOTSUPP) {
        rc = dir_name_refresh(to) ?: dir_name_stat(to, FRESH, &there) ?: -EEXIST;
        if (rc == -ENOENT)
            return rename_over(from, to, moved);
    }
    /* It may be our own link, sent twice. */
    return rc == -EEXIST && !S_ISDIR(moved->mode) && dir_name_holds(to, moved) ? LINKED : rc;
}

/* Whatever another node has done to it since must not pass for our version. */
void dir_describe_moved(const struct dir_name *to, enum freshness freshness,
                        const struct origin_stat *moved, struct origin_stat *st)
{
    const struct version *was = &moved->version;
    struct origin_stat now;
    bool same = dir_name_stat(to, freshness, &now) == 0 && now.version.id == was->id &&
                (S_ISDIR(was->mode) || version_same_object(&now.version, was));

    /* A client that still counts the old name does not know the ctime either. */
    if (same && (freshness == FRESH || now.version.nlink == was->nlink)) {
        *st = now;
    } else {
        *st = *moved;
        st->version.stamp = 0;
    }
}

/* For another writer's file that is under a hidden name, and whose own is taken again. */
static int keep_beside(const struct dir_name *hidden, const struct dir_name *at,
                       const struct version *version)
{
    auto_free char *name = text_format("%.200s.conflict-%" PRIx64, at->name, version->id);
    const struct dir_name beside = {at->dir, at->parent, name, at->path};

    log_warning("several writers changed %s at once; one version is beside it as %s", at->path,
                name);
    return rename_with(hidden, &beside, RENAME_NOREPLACE);
}

/* What comes out tells whether another writer came after the check. If so, it goes back. */
static int exchange(const struct dir_name *temporary, const struct dir_name *to,
                    const struct version *made, const struct version *replaces)
{
    struct origin_stat out;
    int rc = rename_with(temporary, to, RENAME_EXCHANGE);

    if (rc)
        return rc;
    rc = dir_name_stat(temporary, FRESH, &out);
    if (!rc && version_same_object(replaces, &out.version))
        return LINKED;
    rc = rc ?: rename_with(temporary, to, RENAME_EXCHANGE);
    if (!rc || rc == -ENOENT)
        rc = dir_name_stat(temporary, FRESH, &out);
    if (!rc && out.version.id != made->id)
        rc = keep_beside(temporary, to, &out.version);
    return dir_unsure(rc) ?: -ESTALE;
}

int dir_check_target(const struct dir_name *at, const struct version *replaces)
{
    struct origin_stat st;
    int rc = dir_name_stat(at, FRESH, &st);

    return rc ?: replaces && version_same(replaces, &st.version) ? 0 : -ESTALE;
}

int dir_publish(const struct dir_name *temporary, const struct dir_name *to,
                const struct origin_stat *made, const struct version *replaces,
                struct origin_stat *st)
{
    int rc = !replaces ? -ENOENT : dir_name_refresh(to) ?: dir_check_target(to, replaces);

    if (!rc)
        rc = exchange(temporary, to, &made->version, replaces);
    if (rc == -EOPNOTSUPP)
        rc = rename_over(temporary, to, &made->version);
    else if (rc == -ENOENT)
        rc = claim(temporary, to, &made->version);
    if (rc < 0)
        return rc == -EEXIST ? -ESTALE : rc;

    const bool linked = rc == LINKED;
    if (linked && (rc = dir_unlink(temporary, S_IFREG)) && rc != -ENOENT)
        return dir_unsure(rc);
    dir_describe_moved(to, linked && !replaces && !to->dir->nfs ? CACHED : FRESH, made, st);
    return dir_unsure(dir_sync_names(to));
}

/* The old name goes only while it leads to what the new one does. */
static int drop_old_name(const struct dir_name *from, const struct dir_name *to)
{
    struct origin_stat old, new;
    int rc = dir_name_stat(to, FRESH, &new)
                 ?: dir_name_refresh(from) ?: dir_name_stat(from, FRESH, &old);

    if (!rc && old.version.id == new.version.id)
        rc = dir_unlink(from, S_IFREG);
    return rc == -ENOENT ? 0 : dir_unsure(rc);
}

int dir_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
               const struct version *replaces, struct origin_stat *st)
{
    auto_dir_name source = NO_DIR_NAME;
    auto_dir_name target = NO_DIR_NAME;
    struct origin_stat moved;
    int rc = dir_name_find(origin, from, &source) ?: dir_name_stat(&source, FRESH, &moved);

    if (rc || (rc = dir_name_find(origin, to, &target)))
        return rc;
    if ((moved.version.mode ^ type) & S_IFMT)
        return -ESTALE;
    if (!strcmp(from, to)) {
        *st = moved;
        return dir_unsure(dir_sync_names(&target));
    }
    rc = replaces ? dir_check_target(&target, replaces) : -ENOENT;
    if (rc && rc != -ENOENT)
        return rc == -ESTALE ? -EEXIST : rc;
    rc = (rc ? claim : rename_over)(&source, &target, &moved.version);
    if (rc == LINKED)
        rc = drop_old_name(&source, &target);
    if (rc)
        return rc;
    dir_describe_moved(&target, FRESH, &moved, st);

    size_t parent = source.name - from;
    bool beside = parent == (size_t)(target.name - to) && !strncmp(from, to, parent);
    return dir_unsure(dir_sync_names(&target) ?: beside ? 0 : dir_sync_names(&source));
}

/* Takes the name first, and then looks at what it has got. -EOPNOTSUPP if that cannot be undone. */
static int remove_aside(const struct dir_name *at, const struct version *seen)
{
    auto_free char *name = text_format(".stagefs-%016" PRIx64 "-0.tmp", seen->id);
    const struct dir_name aside = {at->dir, at->parent, name, at->path};
    struct origin_stat out;
    int moved = rename_with(at, &aside, RENAME_NOREPLACE);

    /* A removal must work where there is no room for a name. */
    if (moved && moved != -ENOENT)
        return moved == -EEXIST || origin_lasting(moved) ? -EOPNOTSUPP : moved;
    /* If the name is gone, an earlier call may have got this far. */
    int rc = dir_name_stat(&aside, FRESH, &out);
    if (rc)
        return rc == -ENOENT ? moved : dir_unsure(rc);
    if (version_same_object(seen, &out.version))
        return (rc = dir_unlink(&aside, S_IFREG)) == -ENOENT ? 0 : dir_unsure(rc);
    rc = rename_with(&aside, at, RENAME_NOREPLACE);
    return dir_unsure(rc == -EEXIST ? keep_beside(&aside, at, &out.version) : rc) ?: -ESTALE;
}

int dir_remove(struct origin *origin, const char *path, uint32_t type, const struct version *seen)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_find(origin, path, &at);

    if (rc)
        return rc;
    rc = seen ? dir_check_target(&at, seen) : 0;
    if (rc && rc != -ENOENT)
        return rc;

    int aside = seen ? remove_aside(&at, seen) : -EOPNOTSUPP;
    rc = aside != -EOPNOTSUPP ? aside : rc ?: dir_unlink(&at, type);
    if (rc == 0)
        return dir_unsure(dir_sync_names(&at));
    return rc == -EEXIST ? -ENOTEMPTY : rc == -EISDIR || rc == -ENOTDIR ? -ESTALE : rc;
}
