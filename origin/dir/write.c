#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"

/* Writes the source's bytes [start, end) at the same offsets, or at the end under O_APPEND. */
static int write_range(const struct dir_name *at, int fd, const struct origin_source *source,
                       uint64_t start, uint64_t end)
{
    struct traffic *traffic = at->dir->origin.traffic;
    auto_free char *buffer = must(malloc(MIN(end - start + 1, TRAFFIC_PIECE_MAX)));

    while (start < end) {
        size_t piece = traffic_piece(traffic);

        piece = MIN(piece, end - start);
        int rc = AS_DAEMON(source->read(source->context, buffer, piece, start));
        if (rc < 0)
            return rc;
        traffic_bytes(traffic, TRAFFIC_write, piece);
        for (size_t done = 0; done < piece; done += rc) {
            rc = REQUEST(at, TRAFFIC_write,
                         pwrite(fd, buffer + done, piece - done, (off_t)(start + done)));
            if (rc <= 0)
                return rc ? rc : -EIO;
        }
        start += piece;
        /* Send it now, or the client would gather the file in memory and send it in one burst. */
        if (start < end)
            sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE);
    }
    return 0;
}

static int resize(const struct dir_name *at, int fd, uint64_t size)
{
    return REQUEST(at, TRAFFIC_setattr, ftruncate(fd, (off_t)size));
}

/* Writes the stretches of data, and takes the file from `size` to the source's size. */
static int write_source(const struct dir_name *at, int fd, const struct origin_source *source,
                        uint64_t size)
{
    for (uint64_t done = 0; done < source->size;) {
        uint64_t start = done, end = source->size;

        if (source->data && !AS_DAEMON(source->data(source->context, done, &start, &end)))
            break;
        start = MAX(start, done);
        done = MIN(end, source->size);
        if (start >= done)
            break;
        int rc = write_range(at, fd, source, start, done);
        if (rc < 0)
            return rc;
        size = MAX(size, done);
    }
    return size == source->size ? 0 : resize(at, fd, source->size);
}

/* A quota or a full disk may show no sooner than in fsync or close. */
static int finish(const struct dir_name *at, int *fd, struct origin_stat *st)
{
    int rc = REQUEST(at, TRAFFIC_fsync, fsync(*fd));

    if (rc == 0)
        rc = dir_name_fstat(at, *fd, CACHED, st);
    if (close(TAKE_FD(*fd)) < 0 && rc == 0)
        rc = dir_error(errno);
    return rc;
}

static bool loses_owner(const struct origin_put *put, const struct version *made)
{
    const struct version *old = put->replaces;

    return put->keep_owner && ((put->attrs.uid == old->uid && made->uid != old->uid) ||
                               (put->attrs.gid == old->gid && made->gid != old->gid));
}

/* Whether its creation is all that has happened to it. That goes to disk with its directory. */
static bool only_created(const struct dir_name *at, const struct origin_attrs *attrs,
                         const struct version *created, const struct version *now)
{
    return !at->dir->lustre && !(attrs->set & ~(ORIGIN_SET_MODE | ORIGIN_SET_OWNER)) &&
           created->mode == now->mode && created->uid == now->uid && created->gid == now->gid;
}

/* Fills a file that was just created. */
static int fill(const struct dir_name *at, int created, const struct origin_put *put,
                struct origin_stat *st)
{
    auto_close int fd = created;
    struct origin_attrs attrs = put->attrs;
    int rc = dir_name_fstat(at, fd, CACHED, st);

    if (rc)
        return rc;
    struct version now = st->version;
    if (!attrs.xattrs.size)
        attrs.set &= ~ORIGIN_SET_XATTRS; /* it has none to remove */
    rc = dir_set_owner(at, fd, &attrs, &now);
    if (rc == 0 && loses_owner(put, &now))
        rc = -EPERM;
    if (rc == 0)
        rc = write_source(at, fd, &put->source, 0);
    if (rc == 0)
        rc = dir_set_rest(at, fd, &attrs, &now);
    if (rc < 0 ||
        (!put->source.size && !put->replaces && only_created(at, &attrs, &st->version, &now)))
        return rc;
    return finish(at, &fd, st);
}

static int ask_to_create(const struct dir_name *at, const struct origin_put *put,
                         const struct dir_name *link, mode_t mode)
{
    if (link)
        return REQUEST(at, TRAFFIC_link, linkat(link->parent, link->name, at->parent, at->name, 0));
    if (S_ISLNK(mode))
        return REQUEST(at, TRAFFIC_symlink, symlinkat(put->target, at->parent, at->name));
    if (S_ISREG(mode))
        return dir_name_open(at, O_WRONLY | O_CREAT | O_EXCL, mode & ACCESSPERMS);
    return REQUEST(at, TRAFFIC_create, mknodat(at->parent, at->name, mode, put->attrs.rdev));
}

/* Takes a free name for what `put` describes. Returns a descriptor if that is a new file. */
static int create(const struct dir_name *at, struct origin_put *put, const struct dir_name *link)
{
    struct origin_stat st;
    mode_t mode = dir_creation_begin(at, &put->attrs) | (put->attrs.mode & S_IFMT);
    int rc = ask_to_create(at, put, link, mode);

    dir_creation_end(&put->attrs);
    /* The refusal may be of a request that the client sent after the creation. */
    return rc < 0 && origin_lasting(rc) && dir_name_stat(at, FRESH, &st) == 0 ? dir_unsure(rc) : rc;
}

/* Takes over what create() returned. */
static int complete(const struct dir_name *at, int created, const struct origin_put *put,
                    struct origin_stat *st)
{
    if (put->link)
        return dir_name_stat(at, FRESH, st);
    if (S_ISREG(put->attrs.mode))
        return fill(at, created, put, st);
    return dir_apply_attrs(at, &put->attrs, st);
}

static int announce(const struct origin_put *put, const struct version *version)
{
    return put->publishing ? AS_DAEMON(put->publishing(put->context, version)) : 0;
}

static int put_in_place(const struct dir_name *at, struct origin_put *put,
                        const struct dir_name *link, struct origin_stat *st)
{
    struct origin_stat linked;
    int rc = link ? dir_name_stat(link, FRESH, &linked) : 0;

    if (rc == 0)
        rc = announce(put, link ? &linked.version : NULL);
    if (rc < 0)
        return rc;
    rc = create(at, put, link);
    /* An NFS request that is sent twice fails the second time. */
    if (rc == -EEXIST && link && dir_name_holds(at, &linked.version))
        rc = 0;
    if (rc < 0)
        return rc == -EEXIST ? -ESTALE : rc;
    rc = complete(at, rc, put, st);
    if (rc == 0)
        rc = dir_sync_names(at);
    return rc < 0 ? dir_undo(at, S_IFREG, rc) : 0;
}

/* A file without a name takes no lock of its directory, and leaves nothing behind. */
static int put_by_tmpfile(const struct dir_name *at, struct origin_put *put, struct origin_stat *st)
{
    const struct dir_name here = {at->dir, at->parent, ".", at->path};
    struct origin_attrs *attrs = &put->attrs;
    struct origin_stat made;
    auto_close int fd = dir_name_open(&here, O_TMPFILE | O_WRONLY, dir_creation_begin(at, attrs));

    dir_creation_end(attrs);
    int rc = fd < 0 ? fd : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    rc = fd < 0 ? fd : rc < 0 ? -errno : fill(at, rc, put, &made) ?: announce(put, &made.version);
    if (rc)
        return rc;
    rc = REQUEST(at, TRAFFIC_link,
                 linkat(AT_FDCWD, dir_fd_path(fd).text, at->parent, at->name, AT_SYMLINK_FOLLOW));
    if (rc)
        return rc == -EEXIST ? -ESTALE : rc;
    dir_describe_moved(at, FRESH, &made, st);
    return dir_unsure(dir_sync_names(at));
}

static int find_temporary(const struct dir_name *at, const char *path, struct dir_name *subdir,
                          struct dir_name *temporary)
{
    *temporary = dir_name_beside(at, path);
    if (temporary->name - path <= at->name - at->path)
        return 0;
    int rc = dir_name_reach(&at->dir->origin, path, subdir);
    *temporary = *subdir;
    /* The recovery of another put may have removed it. */
    return rc == -ENOENT ? -EAGAIN : rc;
}

static int put_by_rename(const struct dir_name *at, struct origin_put *put,
                         const struct dir_name *link, struct origin_stat *st)
{
    auto_dir_name subdir = NO_DIR_NAME;
    struct dir_name temporary;
    struct origin_stat made;
    int rc = 0;

    /* The check that counts comes with the name. This one spares a useless transfer. */
    if (put->replaces || put->source.size > TRAFFIC_PIECE_MAX)
        rc = dir_check_target(at, put->replaces);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    put->keep_owner &= put->replaces && !rc;
    if (!put->replaces && at->dir->tmpfile) {
        rc = put_by_tmpfile(at, put, st);
        if (!dir_unsupported(rc))
            return rc;
        at->dir->tmpfile = false;
    }

    if ((rc = find_temporary(at, put->temporary, &subdir, &temporary)))
        return rc;
    rc = create(&temporary, put, link);
    if (rc == -ENOENT && subdir.dir)
        return -EAGAIN;
    if (rc == -EEXIST && dir_undo(&temporary, S_IFREG, rc) == rc)
        rc = create(&temporary, put, link);
    if (rc < 0) {
        put->litter = dir_unsure(rc) == rc || rc == -EEXIST;
        return rc;
    }
    rc = complete(&temporary, rc, put, &made);
    if (rc == 0)
        rc = announce(put, &made.version);
    if (rc == 0)
        rc = dir_publish(&temporary, at, &made, put->replaces, st);
    if (rc < 0) {
        int gone = dir_unlink(&temporary, S_IFREG);

        put->litter = gone < 0 && gone != -ENOENT;
    }
    return rc;
}

/* What has gone, or is no file any more, has nothing to pass on. */
static int read_inheritance(struct origin *origin, const char *path, bool acls,
                            struct origin_xattrs *found)
{
    auto_dir_name at = NO_DIR_NAME;
    auto_close int fd = dir_name_reach(origin, path, &at) ?: dir_name_hold(&at);
    struct origin_stat st;
    int rc = fd < 0 ? fd : dir_name_fstat(&at, fd, REMEMBERED, &st);

    if (rc == 0 && !S_ISREG(st.version.mode))
        return -ENOENT;
    return rc ?: acls ? dir_get_acls(&at, fd, S_IFREG, found) : dir_get_xattrs(&at, fd, found);
}

/* Adds to the put's attributes what it takes from other files. The caller frees both lists. */
static int inherit(const struct dir_name *at, struct origin_put *put, struct origin_xattrs *acls,
                   struct origin_xattrs *xattrs)
{
    struct origin_attrs *attrs = &put->attrs;
    const bool given = attrs->set & ORIGIN_SET_ACLS;
    int rc = -ENOENT;

    if (put->link || !S_ISREG(attrs->mode))
        return 0;
    if (put->earlier && dir_has_acls(at) && (!given || (at->dir->opaque_acl && !attrs->acls.size)))
        rc = read_inheritance(&at->dir->origin, put->earlier, true, acls);
    /* Where there is no ACL to keep, asking is cheaper than removing one that may be inherited. */
    if (rc == 0 && (given ? !xattr_find(acls, ACL_ACCESS, &(struct xattr){0})
                          : acls->size || dir_may_inherit(at))) {
        attrs->set |= ORIGIN_SET_ACLS;
        attrs->acls = *acls;
    }
    if ((rc == 0 || rc == -ENOENT) && put->replaces && put->keep_xattrs &&
        !(attrs->set & ORIGIN_SET_XATTRS)) {
        rc = read_inheritance(&at->dir->origin, put->path, false, xattrs);
        attrs->set |= ORIGIN_SET_XATTRS;
        attrs->xattrs = *xattrs;
    }
    return rc == -ENOENT ? 0 : rc;
}

static int put_file(struct origin *origin, struct origin_put *put, bool hidden,
                    struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;
    auto_dir_name link = NO_DIR_NAME;
    /* An exclusive creation goes to the server, whatever the client remembers. */
    int rc = (put->replaces ? dir_name_find : dir_name_reach)(origin, put->path, &at);

    put->litter = false;
    if (rc == 0 && put->link)
        rc = dir_name_find(origin, put->link, &link);
    if (rc)
        return rc;

    struct origin_put full = *put;
    struct origin_xattrs acls = {0}, xattrs = {0};

    rc = inherit(&at, &full, &acls, &xattrs);
    if (rc == 0)
        rc = (hidden ? put_by_rename : put_in_place)(&at, &full, put->link ? &link : NULL, st);
    put->litter = full.litter;
    free(acls.bytes);
    free(xattrs.bytes);
    return rc;
}

int dir_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    bool content = !put->link && S_ISREG(put->attrs.mode) && put->source.size;

    return put_file(origin, put, put->replaces || (content && !put->unseen), st);
}

int dir_create(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    return put_file(origin, put, false, st);
}

/* Opens a file of ours for writing although its mode forbids that, as a process that has had it
 * open since before the chmod would. */
static int open_read_only_file(const struct dir_name *at, int flags)
{
    auto_close int held = dir_name_hold(at);
    struct origin_stat st;
    int rc = held < 0 ? held : dir_name_fstat(at, held, FRESH, &st);

    if (rc < 0 || !S_ISREG(st.version.mode) || st.version.mode & S_IWUSR)
        return -EACCES;

    const uint32_t mode = st.version.mode;
    if (dir_set_mode(at, held, mode | S_IWUSR, &st.version) < 0)
        return -EACCES;
    auto_close int fd = dir_name_open(at, flags, 0);
    rc = dir_set_mode(at, held, mode, &st.version);
    return rc < 0 ? rc : TAKE_FD(fd);
}

static int stat_regular(const struct dir_name *at, int fd, struct origin_stat *st)
{
    int rc = dir_name_fstat(at, fd, FRESH, st);

    return rc == 0 && !S_ISREG(st->version.mode) ? -ESTALE : rc;
}

static int lock_for_append(const struct dir_name *at, int fd)
{
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    int rc = REQUEST(at, TRAFFIC_open, fcntl(fd, F_OFD_SETLKW, &whole));

    if (rc == -ENOSYS || rc == -EOPNOTSUPP)
        return why_set(origin_detail(), -EOPNOTSUPP,
                       "a log needs file locks at the origin; on Lustre, mount it with -o flock");
    return rc;
}

/* -EEXIST if there is a file already. */
static int create_log(const struct dir_name *at, struct origin_attrs *attrs, struct origin_stat *st)
{
    const int flags = O_WRONLY | O_APPEND | O_CREAT | O_EXCL;
    auto_close int fd = dir_name_open(at, flags, dir_creation_begin(at, attrs));

    dir_creation_end(attrs);
    return fd < 0 ? fd : dir_name_fstat(at, fd, CACHED, st) ?: TAKE_FD(fd);
}

/* Returns a descriptor that holds the lock. */
static int open_log(const struct dir_name *at, struct origin_attrs *attrs, struct origin_stat *st)
{
    const int flags = O_WRONLY | O_APPEND;
    auto_close int fd = dir_name_open(at, flags | O_CREAT, dir_creation_begin(at, attrs));

    dir_creation_end(attrs);
    if (fd == -EACCES && !(attrs->mode & S_IWUSR))
        fd = open_read_only_file(at, flags);
    return fd < 0 ? fd : lock_for_append(at, fd) ?: stat_regular(at, fd, st) ?: TAKE_FD(fd);
}

int dir_append(struct origin *origin, struct origin_append *append, struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;
    struct origin_attrs attrs = append->attrs;
    struct origin_stat before = {0};
    int rc = (append->alone ? dir_name_reach : dir_name_find)(origin, append->path, &at);

    if (rc < 0)
        return rc;
    auto_close int fd = append->alone ? create_log(&at, &attrs, &before) : -EEXIST;
    if (fd == -EEXIST)
        fd = open_log(&at, &attrs, &before);
    if (fd < 0)
        return fd;

    /* An empty file counts as new, which spares an exclusive create and covers an earlier try that
     * got no further. It may still be another user's, whose attributes are not ours to set. */
    const bool created = !before.version.size;
    if (created) {
        rc = dir_set_owner(&at, fd, &attrs, &before.version);
        if (rc == 0)
            rc = dir_set_rest(&at, fd, &attrs, &before.version);
        if (rc < 0 && rc != -EPERM)
            return rc;
    }
    rc = append->starting ? AS_DAEMON(append->starting(append->context, &before.version)) : 0;
    if (rc == 0)
        rc = write_range(&at, fd, &append->source, append->from, append->source.size);
    if (rc == 0)
        rc = finish(&at, &fd, st);
    return rc == 0 && created ? dir_sync_names(&at) : rc;
}

static int open_to_write(const struct dir_name *at, struct origin_stat *now)
{
    auto_close int fd = dir_name_open(at, O_WRONLY, 0);

    if (fd == -EACCES)
        fd = open_read_only_file(at, O_WRONLY);
    return fd < 0 ? fd : stat_regular(at, fd, now) ?: TAKE_FD(fd);
}

static int write_over(const struct dir_name *at, int *fd, uint64_t size, uint64_t keep,
                      const struct origin_source *source, const struct origin_attrs *attrs,
                      struct origin_stat *st)
{
    struct origin_stat now;
    int rc = size > keep ? resize(at, *fd, keep) : 0;

    if (rc == 0)
        rc = write_source(at, *fd, source, MIN(size, keep));
    if (rc == 0) /* a write clears the set-id bits */
        rc = dir_name_fstat(at, *fd, CACHED, &now);
    if (rc == 0)
        rc = dir_set_owner(at, *fd, attrs, &now.version);
    if (rc == 0)
        rc = dir_set_rest(at, *fd, attrs, &now.version);
    return rc < 0 ? rc : finish(at, fd, st);
}

int dir_patch(struct origin *origin, const char *path, uint64_t keep,
              const struct origin_source *source, const struct origin_attrs *attrs,
              struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;
    struct origin_stat now = {0};
    auto_close int fd = dir_name_find(origin, path, &at) ?: open_to_write(&at, &now);

    return fd < 0 ? fd : write_over(&at, &fd, now.version.size, keep, source, attrs, st);
}

int dir_rewrite(struct origin *origin, const struct origin_put *put, uint64_t keep,
                struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;
    struct origin_attrs attrs = put->attrs;
    struct origin_stat now = {0};
    auto_close int fd = dir_name_find(origin, put->path, &at) ?: dir_name_open(&at, O_WRONLY, 0);
    const bool read_only = fd == -EACCES && at.parent >= 0;

    /* Making it writable moves its ctime, so the version is checked first. */
    if (read_only)
        fd = dir_check_target(&at, put->replaces) ?: open_read_only_file(&at, O_WRONLY);
    int rc = fd < 0 ? fd : stat_regular(&at, fd, &now);
    if (rc == 0 && !(read_only ? version_same_object : version_same)(put->replaces, &now.version))
        rc = -ESTALE;
    if (rc || (rc = announce(put, &now.version)))
        return rc;
    if (now.version.uid != dir_user_uid() && dir_user_uid())
        attrs.set &= ~ORIGIN_SET_ACLS;
    return write_over(&at, &fd, now.version.size, keep, &put->source, &attrs, st);
}
