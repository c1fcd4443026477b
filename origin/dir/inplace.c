/* Creating and changing a file under its own name. */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"
#include "util/clock.h"

/* An application may hold a lock for as long as it likes, even the one that waits for this flush.
 */
#define LOCK_PATIENCE (2 * SECOND)

struct editing {
    const struct dir_name *at;
    struct origin_edit *edit;
    int fd;
    bool readable;
    struct origin_stat before;
    char *buffer;
};

/* The lock is on the last byte that a file could have, which keeps clear of those that programs
 * take on ranges. -EOPNOTSUPP if it is not to be had. */
static int lock(const struct editing *e)
{
    struct flock last = {.l_type = F_WRLCK, .l_whence = SEEK_SET, INT64_MAX - 1, 1};

    for (int64_t pause = MILLISECOND;; pause *= 2) {
        int rc = REQUEST(e->at, TRAFFIC_open, fcntl(e->fd, F_OFD_SETLK, &last));
        bool busy = rc == -EAGAIN || rc == -EACCES;
        const struct timespec span = clock_to_timespec(pause);

        if (!busy || pause > LOCK_PATIENCE / 2)
            return busy || rc == -ENOLCK || rc == -EINVAL || rc == -ENOSYS ? -EOPNOTSUPP : rc;
        nanosleep(&span, NULL);
    }
}

/* The next piece at or after `*start` and before `limit`. Returns its size, or 0. */
static size_t next_piece(const struct editing *e, uint64_t *start, uint64_t limit)
{
    const struct origin_source *source = &e->edit->source;
    uint64_t most = traffic_piece(e->at->dir->origin.traffic), from, end;

    if (*start >= limit || !AS_DAEMON(source->data(source->context, *start, &from, &end)))
        return 0;
    *start = MAX(*start, from);
    end = MIN(MIN(end, limit), (*start + MAX(most, EDIT_PAGE)) / EDIT_PAGE * EDIT_PAGE);
    return end > *start ? end - *start : 0;
}

static int show_old_bytes(const struct editing *e)
{
    const struct origin_edit *edit = e->edit;
    uint64_t offset = 0;

    for (size_t size; e->readable && (size = next_piece(e, &offset, edit->keep));) {
        traffic_bytes(e->at->dir->origin.traffic, TRAFFIC_read, size);
        int got = REQUEST(e->at, TRAFFIC_read, pread(e->fd, e->buffer, size, (off_t)offset));
        int rc = got <= 0 ? got ?: -ESTALE
                          : AS_DAEMON(edit->old_bytes(edit->context, e->buffer, got, offset));
        if (rc < 0)
            return rc;
        offset += got;
    }
    return 0;
}

/* Returns whether the piece, which covers old bytes, has become a hole. */
static bool punch_if_zeros(const struct editing *e, size_t size, uint64_t offset)
{
    const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;

    return size >= EDIT_PAGE && offset + size <= e->edit->keep && !*e->buffer &&
           !memcmp(e->buffer, e->buffer + 1, size - 1) &&
           !REQUEST(e->at, TRAFFIC_write, fallocate(e->fd, mode, (off_t)offset, (off_t)size));
}

static int write_piece(const struct editing *e, size_t size, uint64_t offset)
{
    if (punch_if_zeros(e, size, offset))
        return 0;
    traffic_bytes(e->at->dir->origin.traffic, TRAFFIC_write, size);
    for (size_t done = 0; done < size;) {
        int n = REQUEST(e->at, TRAFFIC_write,
                        pwrite(e->fd, e->buffer + done, size - done, (off_t)(offset + done)));
        if (n <= 0)
            return n ?: -EIO;
        done += n;
    }
    /* Send it now, or the client would gather the file in memory and send it in one burst. */
    if (size > TRAFFIC_PIECE_MAX / 2)
        sync_file_range(e->fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    return 0;
}

static int resize(const struct editing *e, uint64_t size)
{
    return REQUEST(e->at, TRAFFIC_setattr, ftruncate(e->fd, (off_t)size));
}

static int write_bytes(const struct editing *e)
{
    const struct origin_source *source = &e->edit->source;
    uint64_t offset = 0, keep = e->edit->keep;
    int rc = e->before.version.size > keep ? resize(e, keep) : 0;

    for (size_t size; !rc && (size = next_piece(e, &offset, source->size)); offset += size) {
        rc = AS_DAEMON(source->read(source->context, e->buffer, size, offset))
                 ?: write_piece(e, size, offset);
        keep = MAX(keep, offset + size);
    }
    return rc || keep == source->size ? rc : resize(e, source->size);
}

/* Whether the name still leads to the open file, which had `links` when it did. */
static bool still_named(const struct editing *e, const struct version *now, uint32_t links)
{
    return now->nlink && (now->nlink == links || dir_name_holds(e->at, now));
}

/* Those who may not read the new bytes are shut out before the first. */
static int change(struct editing *e, struct origin_attrs attrs, struct origin_stat *st)
{
    const struct origin_edit *edit = e->edit;
    const struct origin_attrs time = {attrs.set & ORIGIN_SET_MTIME, .mtime = attrs.mtime};
    struct version now = e->before.version;

    attrs.set &= ~ORIGIN_SET_MTIME;
    int rc = AS_DAEMON(edit->starting(edit->context, &now));
    rc = rc ?: dir_set_owner(e->at, e->fd, &attrs, &now);
    rc = rc ?: dir_set_rest(e->at, e->fd, &attrs, &now);
    rc = rc ?: write_bytes(e);
    rc = rc ?: dir_set_rest(e->at, e->fd, &time, &now);
    /* A quota or a full disk may show no sooner than in fsync or close. */
    rc = rc ?: REQUEST(e->at, TRAFFIC_fsync, fsync(e->fd));
    rc = rc ?: dir_name_fstat(e->at, e->fd, CACHED, st);
    if (!rc && (st->version.size != edit->source.size || !version_same_id(&st->version, &now) ||
                !still_named(e, &st->version, now.nlink)))
        rc = -ESTALE;
    if (close(TAKE_FD(e->fd)) < 0 && !rc)
        rc = dir_error(errno);
    return rc || (edit->version && !edit->sync_name) ? rc : dir_sync_names(e->at);
}

static int create(struct editing *e, struct origin_stat *st)
{
    struct origin_attrs attrs = e->edit->attrs;
    const mode_t mode = dir_creation_begin(e->at, &attrs);

    e->fd = dir_name_open(e->at, O_WRONLY | O_CREAT | O_EXCL, mode);
    dir_creation_end(&attrs);
    if (e->fd < 0)
        return e->fd == -EEXIST ? -ESTALE : e->fd;
    if (!attrs.xattrs.size)
        attrs.set &= ~ORIGIN_SET_XATTRS; /* it has none to remove */
    /* Where there are no locks, no other node changes a file in place. */
    int rc = origin_edit_is_brief(e->edit) ? 0 : lock(e);
    if (rc && rc != -EOPNOTSUPP)
        return rc;
    return dir_name_fstat(e->at, e->fd, CACHED, &e->before) ?: change(e, attrs, st);
}

/* Under O_APPEND, what a program at the origin appends meanwhile is not written over. */
static int open_existing(struct editing *e)
{
    const struct origin_edit *edit = e->edit;
    uint64_t start = edit->source.size, end = start;

    AS_DAEMON(edit->source.data(edit->source.context, 0, &start, &end));
    if (start == edit->keep && start == edit->version->size && end == edit->source.size)
        return dir_name_open(e->at, O_WRONLY | O_APPEND, 0);
    int fd = dir_name_open(e->at, O_RDWR, 0);
    e->readable = fd >= 0;
    return fd == -EACCES ? dir_name_open(e->at, O_WRONLY, 0) : fd;
}

static int update(struct editing *e, struct origin_stat *st)
{
    const struct version *version = e->edit->version, *now = &e->before.version;
    struct origin_attrs attrs = e->edit->attrs;

    e->fd = open_existing(e);
    if (e->fd == -EACCES || e->fd == -EPERM || e->fd == -ETXTBSY)
        return -EOPNOTSUPP;
    int rc = e->fd < 0 ? e->fd : lock(e) ?: dir_name_fstat(e->at, e->fd, FRESH, &e->before);
    if (rc)
        return rc;
    if (!S_ISREG(now->mode) || !version_same(version, now) || !still_named(e, now, version->nlink))
        return -ESTALE;
    if (now->uid != dir_user_uid() && dir_user_uid())
        attrs.set &= ~ORIGIN_SET_ACLS;
    posix_fadvise(e->fd, 0, 0, POSIX_FADV_RANDOM);
    return show_old_bytes(e) ?: change(e, attrs, st);
}

int dir_edit(struct origin *origin, struct origin_edit *edit, struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;
    auto_free char *buffer = must(malloc(MIN(edit->source.size + 1, TRAFFIC_PIECE_MAX)));
    struct editing e = {&at, edit, -1, .buffer = buffer};
    /* An exclusive create goes to the server, whatever its client remembers. */
    int rc = (edit->version ? dir_name_find : dir_name_reach)(origin, edit->path, &at);

    rc = rc ?: (edit->version ? update : create)(&e, st);
    cleanup_close(&e.fd);
    return rc;
}
