/* The fake origin: origin/origin.h's contract on the store. A call is made of the same requests as
 * in origin/dir, or, without ids, as at a URL. Each request takes time, may fail before or after
 * its effect, and has a crash point on either side.
 */
#include <stdio.h>
#include <sys/param.h>

#include "origin/pack/pack.h"
#include "tests/sim/fake.h"

struct fake {
    struct origin origin;
    int64_t outage_until;
    int outage_error; /* 0: requests hang */
};

static _Thread_local struct version looked; /* what this thread's latest stat found */
static _Thread_local bool changing;         /* its latest request was a change */

static int trouble(int error, int64_t until)
{
    struct host *host = thread_host();

    host->troubles++;
    host->troubled_at = MAX(host->troubled_at, until);
    if (error)
        event("  fault: %s", strerror(-error));
    return error;
}

static int suffer_outage(struct fake *fake, bool change)
{
    static const int errors[] = {0, -ETIMEDOUT, -EDQUOT};
    static const int64_t spans[] = {SECOND / 2, 3 * SECOND, 15 * SECOND};

    if (!setup.calm && sim_now > fake->outage_until && one_in(20 * setup.error_odds)) {
        NOTE(outage);
        fake->outage_until = sim_now + PICK(spans);
        fake->outage_error = PICK(errors);
    }
    if (sim_now >= fake->outage_until || (fake->outage_error == -EDQUOT && !change))
        return 0;
    trouble(fake->outage_error, fake->outage_until);
    if (!fake->outage_error)
        thread_sleep(fake->outage_until - sim_now);
    return fake->outage_error;
}

/* A crash in a request that changes nothing is much like any other. */
static void travel(bool change)
{
    if (change || one_in(8))
        crash_point(RARE_crash_at_origin);
    thread_sleep((int64_t)random_below(setup.latency));
}

int request(struct origin *origin, bool change, const char *what, const char *path)
{
    travel(changing = change);
    int rc = suffer_outage((struct fake *)origin, change);
    if (!rc && !setup.calm && one_in(setup.error_odds)) {
        bool lasting = change && one_in(3);
        tally->rare[lasting ? RARE_lasting_error : RARE_passing_error]++;
        rc = trouble(lasting ? -EDQUOT : -EIO, sim_now);
    }
    event("  origin: %s %s%s", what, path, rc ? " fails" : "");
    return rc;
}

int reply(void)
{
    travel(changing);
    if (setup.calm || !one_in(setup.error_odds))
        return 0;
    NOTE(error_after_effect);
    return trouble(-EIO, sim_now);
}

void describe(struct object *object, struct origin_stat *st)
{
    int64_t *seen_at = &object->seen_at[thread_host()->index];

    *st = (struct origin_stat){.version = object->version, .ctime = (int64_t)object->version.stamp};
    if (!setup.ids)
        st->version.nlink = 1;
    object->found_partial |= object->partial && object->author != thread_host();
    *seen_at = *seen_at ? *seen_at : sim_now;
}

/* A check and the change that follows it are two requests. What another writer has put there in
 * between is lost, as docs/semantics.md says, so the checks are told that this node had seen it. */
static void pass_window(const char *path, const struct object *checked)
{
    struct object *now = store_find(path);

    if (!now || now == checked || sim_options.open_window)
        return;
    NOTE(lost_in_window);
    now->seen_at[thread_host()->index] = 1;
}

/* Whether a replacement or removal can be tied to a version: S3's conditions, or the flags of a
 * local filesystem's rename. The other origins are like NFS and WebDAV. */
static bool has_conditions(void)
{
    return setup.can & ORIGIN_MODES && !(setup.can & ORIGIN_PATCH);
}

static int fake_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    int rc = request(origin, false, "stat", path);
    struct object *object = store_find(path);

    if (rc)
        return rc;
    if (object) {
        describe(object, st);
        looked = object->version;
    }
    rc = reply();
    return rc ? rc : object ? 0 : -ENOENT;
}

int reach(struct origin *origin, bool change, const char *what, const char *path,
          struct object **object)
{
    int rc = request(origin, change, what, path);

    *object = store_find(path);
    return rc ? rc : *object ? 0 : -ENOENT;
}

static int fake_readlink(struct origin *origin, const char *path, char **target)
{
    struct object *object;
    int rc = reach(origin, false, "readlink", path, &object);

    if (rc || !S_ISLNK(object->version.mode))
        return rc ? rc : -ESTALE;
    *target = must(strdup(object->bytes));
    return 0;
}

static int fake_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    struct object *dir;
    int rc = reach(origin, false, "list", path, &dir);

    if (rc || !S_ISDIR(dir->version.mode))
        return rc ? rc : -ENOENT;
    for (const struct stored *at = NULL; !rc && (at = store_next(path, at));)
        if (is_child(at->path, path))
            rc = each(context, path_name(at->path), at->object->version.mode & S_IFMT, NULL);
    return rc ? rc : reply();
}

static int fake_xattrs(struct origin *origin, const char *path, struct origin_xattrs *xattrs)
{
    struct object *object;
    int rc = reach(origin, false, "xattrs", path, &object);

    if (rc)
        return rc;
    *xattrs = (struct origin_xattrs){0};
    for (struct xattr each = {0}; xattr_next(&object->xattrs, &each);)
        xattr_append(xattrs, &each);
    return 0;
}

static int fake_statfs(struct origin *origin, struct statvfs *st)
{
    return -EOPNOTSUPP;
}

int done(struct object *object, struct origin_stat *st)
{
    describe(object, st);
    return reply();
}

static int fake_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                      struct origin_stat *st)
{
    int rc = request(origin, true, "mkdir", path);

    if (rc || !store_has_parent(path) || store_find(path))
        return rc ? rc : store_find(path) ? -EEXIST : -ENOENT;
    NOTE(step_mkdir);
    struct object *dir = object_new(setup.can & ORIGIN_MODES ? attrs->mode : S_IFDIR | 0755);
    store_link(path, dir);
    if (setup.ids && (rc = reply()))
        return rc;
    object_set(dir, attrs);
    return done(dir, st);
}

int copy_source(struct origin *origin, const char *path, struct object *object,
                const struct origin_source *source)
{
    for (uint64_t at = 0; at < source->size;) {
        uint64_t start = at, end = source->size;
        if (source->data && !source->data(source->context, at, &start, &end))
            break;
        start = MAX(start, at);
        at = MIN(MIN(end, source->size), start + PIECE);
        if (start >= at)
            break;
        auto_free char *buffer = must(malloc(at - start));
        int rc = source->read(source->context, buffer, at - start, start);
        rc = rc ? rc : request(origin, true, "write", path);
        if (rc)
            return rc;
        object_resize(object, MAX(object->version.size, at));
        memcpy(object->bytes + start, buffer, at - start);
    }
    object_resize(object, source->size);
    return 0;
}

static int check_target(const char *path, const struct version *replaces)
{
    const struct object *old = store_find(path);

    if (!store_has_parent(path))
        return -ENOENT;
    return !old || (replaces && version_same(replaces, &old->version)) ? 0 : -ESTALE;
}

/* The requests up to the moment at which `path` changes. A free name is always claimed atomically;
 * for one that is taken, only if the change is `conditional`. */
static int approach(struct origin *origin, const char *what, const char *path,
                    const struct version *replaces, bool conditional)
{
    int rc = replaces ? request(origin, false, "check", path) ?: check_target(path, replaces) : 0;
    const struct object *checked = replaces ? store_find(path) : NULL;

    if (rc || (rc = request(origin, true, what, path)))
        return rc;
    if (checked && !conditional) {
        pass_window(path, checked);
        return 0;
    }
    rc = check_target(path, checked ? replaces : NULL);
    if (rc == -ESTALE)
        NOTE(window_closed);
    return rc;
}

static int announce(const struct origin_put *put, const struct version *version)
{
    return put->publishing ? put->publishing(put->context, version) : 0;
}

static int fill(struct origin *origin, const struct origin_put *put, struct object *object)
{
    const struct object *old = store_find(put->path);

    if (put->link)
        return 0;
    if (old && put->keep_xattrs)
        object->xattrs = old->xattrs;
    if (put->target) {
        object_resize(object, strlen(put->target));
        memcpy(object->bytes, put->target, object->version.size);
    }
    int rc = S_ISREG(put->attrs.mode) ? copy_source(origin, put->path, object, &put->source) : 0;
    if (!rc)
        object_set(object, &put->attrs);
    return rc;
}

/* In one request: an upload, or the creation of what has no content. */
static int put_directly(struct origin *origin, struct origin_put *put, struct object *object,
                        struct origin_stat *st)
{
    int rc = fill(origin, put, object);

    rc = rc ? rc : announce(put, put->link ? &object->version : NULL);
    rc = rc ? rc : approach(origin, "create", put->path, put->replaces, has_conditions());
    if (rc)
        return rc;
    store_link(put->path, object);
    return done(object, st);
}

/* The second half of a move, after the link or copy that has claimed the new name. */
static int drop_old_name(struct origin *origin, const char *path, const struct object *object)
{
    if (reply() || request(origin, true, "unlink", path))
        return -EIO;
    if (store_find(path) == object)
        store_unlink(path);
    return 0;
}

static int put_by_rename(struct origin *origin, struct origin_put *put, struct object *object,
                         struct origin_stat *st)
{
    int rc = request(origin, true, "create", put->temporary);

    if (rc || !store_has_parent(put->temporary))
        return rc ? rc : -ENOENT;
    store_link(put->temporary, object);
    rc = reply();
    rc = rc ? rc : fill(origin, put, object);
    rc = rc ? rc : announce(put, &object->version);
    rc = rc ? rc : approach(origin, "publish", put->path, put->replaces, has_conditions());
    if (!rc && store_find(put->temporary) != object)
        rc = -ENOENT;
    if (!rc && !store_find(put->path) && !has_conditions()) {
        store_link(put->path, object);
        rc = drop_old_name(origin, put->temporary, object);
        if (!rc)
            return done(object, st);
    } else if (!rc) {
        store_rename(put->temporary, put->path);
        return done(object, st);
    }
    put->litter = request(origin, true, "unlink", put->temporary);
    if (put->litter)
        NOTE(temporary_left);
    else
        store_unlink(put->temporary);
    return rc;
}

static bool is_over_quota(const struct origin_put *put)
{
    const size_t size = put->source.size;

    if (!thread_host()->over_quota || !pack_is_name(path_name(put->path)))
        return thread_host()->over_quota && strstr(put->path, OVER_QUOTA);
    auto_free char *bytes = must(malloc(size));
    return !put->source.read(put->source.context, bytes, size, 0) &&
           memmem(bytes, size, OVER_QUOTA, strlen(OVER_QUOTA));
}

static int fake_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    uint32_t mode = setup.can & ORIGIN_MODES ? put->attrs.mode : S_IFREG | 0644;
    struct object *object = put->link ? store_find(put->link) : object_new(mode);

    put->litter = false;
    if (!object)
        return -ENOENT;
    if (must_change_in_place(put))
        return request(origin, true, "create", put->temporary) ?: -EACCES;
    if (is_over_quota(put))
        return request(origin, true, "create", put->path) ?: trouble(-EDQUOT, sim_now);
    tally->rare[put->link                 ? RARE_step_link
                : is_temporary(put->path) ? RARE_spill
                                          : RARE_step_put]++;
    if (is_temporary(put->path))
        watch_spill(put->path);
    if (setup.ids && (put->replaces || (!put->link && S_ISREG(mode) && put->source.size)))
        return put_by_rename(origin, put, object, st);
    return put_directly(origin, put, object, st);
}

static int append_batch(struct origin *origin, struct origin_append *append, struct object *log)
{
    const struct origin_source *source = &append->source;

    for (uint64_t at = append->from, size; at < source->size; at += size) {
        size = one_in(3) ? 1 + random_below(source->size - at) : source->size - at;
        auto_free char *buffer = must(malloc(size));
        int rc = source->read(source->context, buffer, size, at);
        rc = rc ? rc : request(origin, true, "append", append->path);
        if (rc)
            return rc;
        log->cuts += (at == append->from) - (at + size == source->size);
        object_resize(log, log->version.size + size);
        memcpy(log->bytes + log->version.size - size, buffer, size);
        watch_arrival(append->path, log);
    }
    return 0;
}

static int fake_append(struct origin *origin, struct origin_append *append, struct origin_stat *st)
{
    int rc = request(origin, true, "open", append->path);

    if (rc || !store_has_parent(append->path))
        return rc ? rc : -ENOENT;
    if (!store_find(append->path))
        store_link(append->path, object_new(append->attrs.mode));
    struct object *log = store_find(append->path);
    if (!S_ISREG(log->version.mode))
        return -ESTALE;
    object_lock(log);
    NOTE(step_append);
    if (log->cuts)
        NOTE(cut_batch);
    if (!log->version.size)
        object_set(log, &append->attrs);
    rc = append->starting ? append->starting(append->context, &log->version) : 0;
    rc = rc ? rc : append_batch(origin, append, log);
    log->appender = NULL;
    return rc ? rc : done(log, st);
}

static int fake_patch(struct origin *origin, const char *path, uint64_t keep,
                      const struct origin_source *source, const struct origin_attrs *attrs,
                      struct origin_stat *st)
{
    struct object *object;
    int rc = reach(origin, true, "patch", path, &object);

    if (rc)
        return rc;
    NOTE(step_patch);
    REQUIRE(is_temporary(path) && object->version.nlink == 1, "3 (whole)",
            "%s is changed in place, where others can see it", path);
    object_resize(object, MIN(keep, object->version.size));
    if ((rc = copy_source(origin, path, object, source)))
        return rc;
    object_set(object, attrs);
    watch_arrival(path, object);
    return done(object, st);
}

/* Without ids, a file moves as a copy and a removal. */
static int move_by_copy(struct origin *origin, const char *from, const char *to,
                        struct origin_stat *st)
{
    struct object *object = store_find(from), *copy = NEW(struct object);

    *copy = *object;
    copy->version.nlink = 0;
    store_link(to, copy);
    return drop_old_name(origin, from, object) ?: done(copy, st);
}

static int fake_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                       const struct version *replaces, struct origin_stat *st)
{
    auto_free char *what = text_format("rename %s to", from);
    const struct object *checked = store_find(from);
    int rc =
        strcmp(from, to) ? approach(origin, what, to, replaces, !setup.ids && has_conditions()) : 0;
    struct object *object = store_find(from);
    const struct object *old = store_find(to);

    if (rc || !object || !store_has_parent(to))
        return rc == -ESTALE ? -EEXIST : rc ?: -ENOENT;
    if ((object->version.mode ^ type) & S_IFMT ||
        (old && S_ISDIR(old->version.mode) != S_ISDIR(type)))
        return -ESTALE;
    if (!strcmp(from, to))
        return done(object, st);
    if (path_within(to, from))
        return -EINVAL;
    if (crosses_boundary(from, to))
        return -EXDEV;
    if (checked != object || !version_same(&looked, &object->version))
        pass_window(from, NULL);
    tally->rare[is_temporary(to) ? RARE_step_move_aside : RARE_step_move]++;
    if (!setup.ids && !S_ISDIR(type))
        return move_by_copy(origin, from, to, st);
    if (!old && !S_ISDIR(type) && !has_conditions()) {
        store_link(to, object);
        return drop_old_name(origin, from, object) ?: done(object, st);
    }
    store_rename(from, to);
    return done(object, st);
}

static int fake_remove(struct origin *origin, const char *path, uint32_t type,
                       const struct version *seen)
{
    int rc = seen ? approach(origin, "remove", path, seen, has_conditions())
                  : request(origin, true, "remove", path);
    const struct object *object = store_find(path);

    if (rc || !object)
        return rc ?: -ENOENT;
    if (S_ISDIR(object->version.mode) != S_ISDIR(type))
        return -ESTALE;
    if (store_has_children(path))
        return -ENOTEMPTY;
    NOTE(step_remove);
    store_unlink(path);
    return reply();
}

static int fake_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                        struct origin_stat *st)
{
    struct object *object;
    int rc = reach(origin, true, "setattr", path, &object);

    if (object && attrs->set & ORIGIN_SET_MTIME)
        object->time_refused |= origin_lasting(rc);
    if (rc || (object->version.mode ^ attrs->mode) & S_IFMT)
        return rc ? rc : -ESTALE;
    bool opens = S_ISDIR(attrs->mode) && attrs->mode & ~object->version.mode & S_IWUSR;
    tally->rare[opens ? RARE_step_open_up : RARE_step_setattr]++;
    object_set(object, attrs);
    return done(object, st);
}

struct origin *fake_origin_new(void)
{
    static struct origin_ops ops = {.stat = fake_stat,
                                    .readlink = fake_readlink,
                                    .list = fake_list,
                                    .read = fake_read,
                                    .xattrs = fake_xattrs,
                                    .statfs = fake_statfs,
                                    .mkdir = fake_mkdir,
                                    .put = fake_put,
                                    .append = fake_append,
                                    .patch = fake_patch,
                                    .rename = fake_rename,
                                    .remove = fake_remove,
                                    .setattr = fake_setattr};
    struct fake *fake = NEW(struct fake);

    if (setup.holds) {
        ops.hold = fake_hold;
        ops.read_held = fake_read_held;
        ops.stat_held = fake_stat_held;
        ops.let_go = fake_let_go;
    }
    if (setup.boundaries) {
        ops.copy = fake_copy;
        ops.remove_copied = fake_remove_copied;
        ops.abandon = fake_abandon;
    }
    ops.edit = setup.edits ? fake_edit : NULL;
    ops.rewrite = setup.in_place ? fake_rewrite : NULL;
    fake->origin = (struct origin){&ops, setup.can, must(strdup("fake:")), traffic_new()};
    return &fake->origin;
}
