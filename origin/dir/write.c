#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/dir/dir.h"
#include "util/cleanup.h"

/* Writes the source's bytes [start, end) at the same offsets, or at the end under O_APPEND. */
static int write_range(const struct place *place, int fd, const struct origin_source *source,
                       uint64_t start, uint64_t end)
{
    struct traffic *traffic = place->dir->origin.traffic;
    auto_free char *buffer = must(malloc(MIN(end - start + 1, TRAFFIC_PIECE_MAX)));

    while (start < end) {
        size_t piece = traffic_piece(traffic);

        piece = MIN(piece, end - start);
        int rc = source->read(source->context, buffer, piece, start);
        if (rc < 0)
            return rc;
        traffic_bytes(traffic, TRAFFIC_write, piece);
        for (size_t done = 0; done < piece; done += rc) {
            rc = REQUEST(place, TRAFFIC_write,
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

static int resize(const struct place *place, int fd, uint64_t size)
{
    return REQUEST(place, TRAFFIC_setattr, ftruncate(fd, (off_t)size));
}

/* Writes the stretches of data, and takes the file from `size` to the source's size. */
static int write_source(const struct place *place, int fd, const struct origin_source *source,
                        uint64_t size)
{
    for (uint64_t at = 0; at < source->size;) {
        uint64_t start = at, end = source->size;

        if (source->data && !source->data(source->context, at, &start, &end))
            break;
        start = MAX(start, at);
        at = MIN(end, source->size);
        if (start >= at)
            break;
        int rc = write_range(place, fd, source, start, at);
        if (rc < 0)
            return rc;
        size = MAX(size, at);
    }
    return size == source->size ? 0 : resize(place, fd, source->size);
}

/* A quota or a full disk may show no sooner than in fsync or close. */
static int finish(const struct place *place, int *fd, struct origin_stat *st)
{
    int rc = REQUEST(place, TRAFFIC_fsync, fsync(*fd));

    if (rc == 0)
        rc = place_fstat(place, *fd, CACHED, st);
    if (close(TAKE_FD(*fd)) < 0 && rc == 0)
        rc = dir_error(errno);
    return rc;
}

/* Fills a file that was just created. Who may read it is settled before the first byte. */
static int fill(const struct place *place, int created, const struct origin_put *put,
                const struct place *replaced, struct origin_stat *st)
{
    auto_close int fd = created;
    struct origin_attrs attrs = put->attrs;
    struct origin_stat now;
    int rc = place_fstat(place, fd, CACHED, &now);

    if (!attrs.xattrs.size && !(replaced && put->keep_xattrs))
        attrs.set &= ~ORIGIN_SET_XATTRS; /* it has none to remove */
    if (rc == 0)
        rc = dir_set_owner(place, fd, &attrs, &now.version);
    if (rc == 0 && replaced)
        rc = dir_inherit(replaced, fd, put->keep_xattrs, &now.version);
    if (rc == 0)
        rc = write_source(place, fd, &put->source, 0);
    if (rc == 0)
        rc = dir_set_rest(place, fd, &attrs, &now.version);
    return rc < 0 ? rc : finish(place, &fd, st);
}

static int ask_to_create(const struct place *place, const struct origin_put *put,
                         const struct place *link)
{
    const uint32_t mode = put->attrs.mode & (S_IFMT | ACCESSPERMS);

    if (link)
        return REQUEST(place, TRAFFIC_link,
                       linkat(link->parent, link->name, place->parent, place->name, 0));
    if (S_ISLNK(mode))
        return REQUEST(place, TRAFFIC_symlink, symlinkat(put->target, place->parent, place->name));
    if (S_ISREG(mode))
        return place_open(place, O_WRONLY | O_CREAT | O_EXCL, mode & ACCESSPERMS);
    return REQUEST(place, TRAFFIC_create,
                   mknodat(place->parent, place->name, mode, put->attrs.rdev));
}

/* Takes a free name for what `put` describes. Returns a descriptor if that is a new file. */
static int create(const struct place *place, const struct origin_put *put, const struct place *link)
{
    struct origin_stat st;
    int rc = ask_to_create(place, put, link);

    /* The refusal may be of a request that the client sent after the creation. */
    return rc < 0 && origin_lasting(rc) && place_stat(place, FRESH, &st) == 0 ? dir_unsure(rc) : rc;
}

/* Takes over what create() returned. */
static int complete(const struct place *place, int created, const struct origin_put *put,
                    const struct place *replaced, struct origin_stat *st)
{
    if (put->link)
        return place_stat(place, FRESH, st);
    if (S_ISREG(put->attrs.mode))
        return fill(place, created, put, replaced, st);
    return dir_dress(place, &put->attrs, st);
}

static int announce(const struct origin_put *put, const struct version *version)
{
    return put->publishing ? put->publishing(put->context, version) : 0;
}

static int put_in_place(const struct place *place, const struct origin_put *put,
                        const struct place *link, struct origin_stat *st)
{
    struct origin_stat linked;
    int rc = link ? place_stat(link, FRESH, &linked) : 0;

    if (rc == 0)
        rc = announce(put, link ? &linked.version : NULL);
    if (rc < 0)
        return rc;
    rc = create(place, put, link);
    if (rc < 0)
        return rc == -EEXIST ? -ESTALE : rc;
    rc = complete(place, rc, put, NULL, st);
    if (rc == 0)
        rc = place_sync_names(place);
    return rc < 0 ? dir_undo(place, S_IFREG, rc) : 0;
}

/* Returns the type of what is to be replaced, or 0 if the name is free. */
static int check_target(const struct place *place, const struct version *replaces)
{
    struct origin_stat st;
    int rc = place_stat(place, FRESH, &st);

    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    return replaces && version_same(replaces, &st.version) ? (int)(st.version.mode & S_IFMT)
                                                           : -ESTALE;
}

static int put_by_rename(const struct place *place, struct origin_put *put,
                         const struct place *link, struct origin_stat *st)
{
    const struct place temporary = place_beside(place, put->temporary);
    struct origin_stat made;
    int old_type = 0;

    /* The check that counts is the one before the rename. This one spares a useless transfer. */
    if (put->replaces || put->source.size > TRAFFIC_PIECE_MAX)
        old_type = check_target(place, put->replaces);
    if (old_type < 0)
        return old_type;

    int rc = create(&temporary, put, link);
    if (rc == -EEXIST && dir_undo(&temporary, S_IFREG, rc) == rc)
        rc = create(&temporary, put, link);
    if (rc < 0) {
        put->litter = dir_unsure(rc) == rc || rc == -EEXIST;
        return rc;
    }
    rc = complete(&temporary, rc, put, S_ISREG(old_type) ? place : NULL, &made);
    if (rc == 0)
        rc = place_refresh(place);
    if (rc == 0)
        rc = check_target(place, put->replaces);
    if (rc >= 0)
        rc = announce(put, &made.version);
    if (rc == 0)
        rc = dir_move(&temporary, place, &made, st);
    if (rc < 0) {
        int gone = REQUEST(&temporary, TRAFFIC_unlink, unlinkat(place->parent, temporary.name, 0));

        put->litter = gone < 0 && gone != -ENOENT;
    }
    return rc;
}

int dir_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    auto_place place = NO_PLACE;
    auto_place link = NO_PLACE;
    int rc = place_find(origin, put->path, &place);

    put->litter = false;
    if (rc == 0 && put->link)
        rc = place_find(origin, put->link, &link);
    if (rc)
        return rc;
    if (put->replaces || (!put->link && S_ISREG(put->attrs.mode) && put->source.size))
        return put_by_rename(&place, put, put->link ? &link : NULL, st);
    return put_in_place(&place, put, put->link ? &link : NULL, st);
}

/* Opens a file of ours for writing although its mode forbids that, as a process that has had it
 * open since before the chmod would. */
static int open_read_only_file(const struct place *place, int flags)
{
    auto_close int held = place_hold(place);
    struct origin_stat st;
    int rc = held < 0 ? held : place_fstat(place, held, FRESH, &st);

    if (rc < 0 || !S_ISREG(st.version.mode) || st.version.mode & S_IWUSR)
        return -EACCES;

    const uint32_t mode = st.version.mode;
    if (dir_set_mode(place, held, mode | S_IWUSR, &st.version) < 0)
        return -EACCES;
    auto_close int fd = place_open(place, flags, 0);
    rc = dir_set_mode(place, held, mode, &st.version);
    return rc < 0 ? rc : TAKE_FD(fd);
}

static int stat_regular(const struct place *place, int fd, struct origin_stat *st)
{
    int rc = place_fstat(place, fd, FRESH, st);

    return rc == 0 && !S_ISREG(st->version.mode) ? -ESTALE : rc;
}

static int lock_for_append(const struct place *place, int fd)
{
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    int rc = REQUEST(place, TRAFFIC_open, fcntl(fd, F_OFD_SETLKW, &whole));

    if (rc == -ENOSYS || rc == -EOPNOTSUPP)
        return why_set(origin_detail(), -EOPNOTSUPP,
                       "a log needs file locks at the origin; on Lustre, mount it with -o flock");
    return rc;
}

int dir_append(struct origin *origin, struct origin_append *append, struct origin_stat *st)
{
    const int flags = O_WRONLY | O_APPEND;
    auto_place place = NO_PLACE;
    struct origin_stat before;
    int rc = place_find(origin, append->path, &place);

    if (rc < 0)
        return rc;
    auto_close int fd = place_open(&place, flags | O_CREAT, append->attrs.mode & ACCESSPERMS);
    if (fd == -EACCES && !(append->attrs.mode & S_IWUSR))
        fd = open_read_only_file(&place, flags);
    rc = fd < 0 ? fd : lock_for_append(&place, fd);
    if (rc == 0)
        rc = stat_regular(&place, fd, &before);
    if (rc)
        return rc;

    /* An empty file counts as new, which spares an exclusive create and covers an earlier try that
     * got no further. It may still be another user's, whose attributes are not ours to set. */
    const bool created = !before.version.size;
    if (created) {
        rc = dir_set_owner(&place, fd, &append->attrs, &before.version);
        if (rc == 0)
            rc = dir_set_rest(&place, fd, &append->attrs, &before.version);
        if (rc < 0 && rc != -EPERM)
            return rc;
    }
    rc = append->starting ? append->starting(append->context, &before.version) : 0;
    if (rc == 0)
        rc = write_range(&place, fd, &append->source, append->from, append->source.size);
    if (rc == 0)
        rc = finish(&place, &fd, st);
    return rc == 0 && created ? place_sync_names(&place) : rc;
}

int dir_patch(struct origin *origin, const char *path, uint64_t keep,
              const struct origin_source *source, const struct origin_attrs *attrs,
              struct origin_stat *st)
{
    auto_place place = NO_PLACE;
    struct origin_stat now;
    int rc = place_find(origin, path, &place);

    if (rc < 0)
        return rc;
    auto_close int fd = place_open(&place, O_WRONLY, 0);
    if (fd == -EACCES)
        fd = open_read_only_file(&place, O_WRONLY);
    rc = fd < 0 ? fd : stat_regular(&place, fd, &now);
    if (rc < 0)
        return rc;

    if (now.version.size > keep)
        rc = resize(&place, fd, keep);
    if (rc == 0)
        rc = write_source(&place, fd, source, MIN(now.version.size, keep));
    if (rc == 0) /* a write clears the set-id bits */
        rc = place_fstat(&place, fd, CACHED, &now);
    if (rc == 0)
        rc = dir_set_owner(&place, fd, attrs, &now.version);
    if (rc == 0)
        rc = dir_set_rest(&place, fd, attrs, &now.version);
    return rc < 0 ? rc : finish(&place, &fd, st);
}
