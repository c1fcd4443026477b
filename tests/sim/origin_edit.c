/* The fake origin's `edit`, with the same requests and locks as origin/dir/inplace.c. */
#include <sys/param.h>

#include "tests/sim/actors.h"
#include "tests/sim/fake.h"

static size_t next_piece(const struct origin_source *source, uint64_t *start, uint64_t limit,
                         uint64_t most)
{
    uint64_t from, end;

    if (*start >= limit || !source->data(source->context, *start, &from, &end))
        return 0;
    *start = MAX(*start, from);
    end = MIN(MIN(end, limit), (*start + most) / EDIT_PAGE * EDIT_PAGE);
    return end > *start ? end - *start : 0;
}

static int show_old_bytes(struct origin *origin, const struct origin_edit *edit,
                          const struct object *file)
{
    uint64_t at = 0;
    int rc = 0;

    for (size_t size; !rc && (size = next_piece(&edit->source, &at, edit->keep, PIECE)); at += size)
        rc = request(origin, false, "read", edit->path)
                 ?: edit->old_bytes(edit->context, file->bytes + at, size, at);
    return rc;
}

static bool under_inplace(const struct origin_edit *edit)
{
    return rules_match(setup.rules, edit->path, false).inplace;
}

static void require_only_growth(const struct origin_edit *edit, const struct object *file,
                                uint64_t offset)
{
    REQUIRE(offset >= file->firm || under_inplace(edit), "3 (whole)",
            "%s is changed in place, and has not merely grown", edit->path);
}

/* A piece may take several requests. */
static int write_piece(struct origin *origin, const struct origin_edit *edit, struct object *file,
                       const char *bytes, struct range range, bool appends)
{
    for (uint64_t at = range.start, end; at < range.end; at = end) {
        end = one_in(2) || origin_edit_is_brief(edit) ? range.end
                                                      : at + 1 + random_below(range.end - at);
        end = MIN(range.end, roundup(end, EDIT_PAGE));
        int rc = request(origin, true, "write", edit->path);
        if (rc)
            return rc;
        uint64_t to = appends ? file->version.size : at;
        if (appends && at == edit->keep)
            file->firm = at;
        require_only_growth(edit, file, to);
        if (path_within(edit->path, GROWERS_DIR))
            growers_overwrite(file, bytes + (at - range.start), (struct range){to, to + end - at});
        if (to < file->version.size)
            NOTE(edit_overwrote);
        object_resize(file, MAX(file->version.size, to + end - at));
        memcpy(file->bytes + to, bytes + (at - range.start), end - at);
        if ((rc = reply()))
            return rc;
    }
    return 0;
}

static int resize(struct origin *origin, const struct origin_edit *edit, struct object *file,
                  uint64_t size)
{
    int rc = request(origin, true, "resize", edit->path);

    if (rc)
        return rc;
    require_only_growth(edit, file, size);
    object_resize(file, size);
    return reply();
}

static int write_bytes(struct origin *origin, const struct origin_edit *edit, struct object *file,
                       bool appends)
{
    const struct origin_source *source = &edit->source;
    const uint64_t most = one_in(2) ? PIECE : 8 * EDIT_PAGE;
    uint64_t at = 0, reached = edit->keep;
    int rc = !appends && file->version.size > reached ? resize(origin, edit, file, reached) : 0;

    for (size_t size; !rc && (size = next_piece(source, &at, source->size, most)); at += size) {
        auto_free char *buffer = must(malloc(size));
        rc = source->read(source->context, buffer, size, at)
                 ?: write_piece(origin, edit, file, buffer, (struct range){at, at + size}, appends);
        reached = MAX(reached, at + size);
    }
    return rc || reached == source->size ? rc : resize(origin, edit, file, source->size);
}

static int change(struct origin *origin, const struct origin_edit *edit, struct object *file,
                  struct origin_stat *st)
{
    const struct version before = file->version;
    struct origin_attrs attrs = edit->attrs;
    uint64_t start = edit->source.size, end = start;

    edit->source.data(edit->source.context, 0, &start, &end);
    const bool grows = edit->keep == before.size && start >= before.size;
    file->appending = edit->version && grows && start == before.size && end == edit->source.size;
    int rc = edit->starting(edit->context, &before);
    if (rc)
        return rc;
    if (file->partial)
        NOTE(edit_resumed);
    if (grows && edit->version)
        NOTE(edit_extended);
    file->firm = MIN(file->firm, before.size);
    file->partial = true;
    attrs.set &= ~ORIGIN_SET_MTIME;
    if (attrs.set && edit->version)
        object_set(file, &attrs);
    rc = write_bytes(origin, edit, file, file->appending)
             ?: request(origin, true, "set the time and sync", edit->path);
    if (rc)
        return rc;
    object_set(file, &edit->attrs);
    if (file->version.size != edit->source.size || store_find(edit->path) != file)
        return -ESTALE;
    file->partial = false;
    if (under_inplace(edit))
        file->firm = 0;
    watch_arrival(edit->path, file);
    return done(file, st);
}

bool object_is_locked(const struct object *object)
{
    return object->appender && object->appender->crashes == object->appender_crashes;
}

void object_lock(struct object *object)
{
    while (object_is_locked(object))
        thread_sleep(setup.latency);
    object->appender = thread_host();
    object->appender_crashes = object->appender->crashes;
    object->appending = false;
}

static int create(struct origin *origin, const struct origin_edit *edit, struct object **file)
{
    int rc = request(origin, true, "create in place", edit->path);

    if (rc || store_find(edit->path) || !store_has_parent(edit->path))
        return rc ? rc : store_find(edit->path) ? -ESTALE : -ENOENT;
    REQUIRE(under_inplace(edit), "3 (whole)", "%s is created in place", edit->path);
    NOTE(edit_created);
    *file = object_new(edit->attrs.mode);
    (*file)->partial = true;
    store_link(edit->path, *file);
    (*file)->version.mtime = (int64_t)(*file)->version.stamp;
    return reply();
}

/* The sharers' checks know whole versions only, so their directory is one without locks. */
int fake_edit(struct origin *origin, struct origin_edit *edit, struct origin_stat *st)
{
    const bool locks = edit->version || !origin_edit_is_brief(edit);
    struct object *file;

    if (path_within(edit->path, SHARED_DIR))
        return -EOPNOTSUPP;
    int rc = edit->version ? reach(origin, true, "open to edit", edit->path, &file)
                           : create(origin, edit, &file);
    if (rc)
        return rc;
    if (locks)
        object_lock(file);
    if (edit->version) {
        rc = request(origin, false, "check", edit->path);
        if (!rc && (!version_same(edit->version, &file->version) || store_find(edit->path) != file))
            rc = -ESTALE;
        rc = rc ?: show_old_bytes(origin, edit, file);
    } else {
        struct origin_attrs attrs = edit->attrs;
        attrs.set &= ~ORIGIN_SET_MTIME;
        const uint64_t stamp = file->version.stamp;
        object_set(file, &attrs);
        file->version.stamp = stamp;
    }
    rc = rc ?: change(origin, edit, file, st);
    if (locks)
        file->appender = NULL;
    return rc;
}
