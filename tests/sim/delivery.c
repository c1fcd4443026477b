/* Compares the origin with the model: at each change there (promises 2, 3 and 10), and after a
 * barrier or the delay (promise 4).
 */
#include <sys/param.h>

#include "tests/sim/model.h"
#include "tests/sim/origin_burst.h"

static bool had_name(const struct past *past, const char *path)
{
    for (size_t i = 0; past->last_names[i]; i++)
        if (!strcmp(past->last_names[i], path_name(path)))
            return true;
    return false;
}

/* The latest version with these bytes, or 0. */
static unsigned version_with(const struct past *past, const char *bytes, uint64_t size)
{
    for (unsigned version = past->version_count; version; version--) {
        const struct content *content = past->versions[version];
        if (content_is(content, bytes, size) ||
            (content == past->torn && content_is_partly(content, bytes, size)))
            return version;
    }
    return 0;
}

static void watch_file(struct model *model, const char *path, const char *bytes, uint64_t size)
{
    bool known = false;

    for (unsigned i = 1; i <= model->inode_count; i++) {
        struct past *past = model->pasts[i];
        unsigned version = had_name(past, path) ? version_with(past, bytes, size) : 0;
        if (!version)
            continue;
        known = true;
        REQUIRE(!past->brief, "2 (stays)", "%s has left, though it was removed in time", path);
        if (past->vouches_for && !past->delivered)
            require_marker_in_order(model, path, past->vouches_for);
        past->first = past->delivered ? past->first : store_find(path);
        past->delivered = MAX(past->delivered, version);
    }
    REQUIRE(known, "3 (whole)", "%s has %d bytes at the origin that it never had here", path,
            (int)size);
}

static void watch_log(const struct model *model, const char *path, const struct object *log)
{
    unsigned inode = tree_find(&model->next, path);
    uint64_t size = log->version.size;

    REQUIRE(inode && content_has(model->next.inodes[inode].content, log->bytes, 0, size), "3 (log)",
            "%s at the origin is not the start of what was written", path);
    REQUIRE(!size || log->cuts || log->bytes[size - 1] == '\n', "3 (log)",
            "%s ends in the middle of a line", path);
}

static void watch_temporary(const struct model *model, const char *path, const struct object *file)
{
    bool local = false, other = false;

    for (unsigned i = 1; file->version.size && i <= model->inode_count; i++)
        if (version_with(model->pasts[i], file->bytes, file->version.size))
            *(model->pasts[i]->kinds == KIND(RULE_LOCAL) ? &local : &other) = true;
    REQUIRE(other || !local, "2 (stays)", "%s holds a local file", path);
}

void delivery_watch(struct model *model, const char *path, const struct object *object)
{
    static const enum rare rares[] = {
        [RULE_FLUSH] = RARE_rule_flush, [RULE_HOLD] = RARE_rule_hold,
        [RULE_LOG] = RARE_rule_log,     [RULE_MARKER] = RARE_rule_marker,
        [RULE_PACK] = RARE_rule_flush,  [RULE_THROUGH] = RARE_rule_through};
    enum rule_kind kind = kind_of(path);

    REQUIRE(kind != RULE_LOCAL, "2 (stays)", "%s is local, and has reached the origin", path);
    REQUIRE(!strstr(path, ".conflict-"), "7 (conflict)", "%s: nobody else has written there", path);
    if (S_ISDIR(object->version.mode) || object->partial)
        return;
    tally->rare[rares[kind]]++;
    if (is_temporary(path))
        watch_temporary(model, path, object);
    else if (kind == RULE_LOG)
        watch_log(model, path, object);
    else
        watch_file(model, path, object->bytes, object->version.size);
}

/* A file that has been moved may lose an old name at any time. */
void delivery_watch_removal(struct model *model, const char *path, const struct object *object)
{
    const struct past *found = NULL;

    for (unsigned i = 1; S_ISREG(object->version.mode) && i <= model->inode_count; i++) {
        const struct past *past = model->pasts[i];
        if (!had_name(past, path) || !version_with(past, object->bytes, object->version.size))
            continue;
        if (found)
            return;
        found = past;
    }
    if (found && found->removal && !found->moved && is_flushed_plainly(found))
        require_removal_in_order(path, found->removal);
}

static bool has_mtime(const struct inode *inode, const struct object *object)
{
    return !inode->mtime || object->version.mtime == inode->mtime ||
           object->version.mtime == store_time(inode->mtime);
}

static const char *origin_differs(const struct inode *inode, const struct object *object)
{
    const struct version *version = &object->version;
    /* Another barrier may be at work in it. */
    bool opened = !setup.calm && object->opened_from == inode->mode;

    if (!opened && (version->mode ^ inode->mode) & (setup.can & ORIGIN_MODES ? ~0U : S_IFMT))
        return "mode";
    if (!S_ISDIR(inode->mode) && !content_is(inode->content, object->bytes, version->size))
        return "bytes";
    if (!S_ISDIR(inode->mode) && !has_mtime(inode, object))
        return "mtime";
    return object_xattr(object) != inode->xattr ? "extended attribute" : NULL;
}

static void require_name(const struct model *model, const struct name *name, const char *cause)
{
    const struct inode *inode = &model->now.inodes[name->inode];
    const struct object *object = shown_find(name->path);

    if (kind_of(name->path) == RULE_LOCAL)
        return;
    if (may_withhold(model, name->inode))
        return;
    REQUIRE(object, "4 (arrives)", "%s is not at the origin after %s", name->path, cause);
    REQUIRE(!is_unsynced(object), "4 (arrives)", "%s is not durable after %s", name->path, cause);
    const char *what = origin_differs(inode, object);
    REQUIRE(!what, "4 (arrives)", "%s has the wrong %s at the origin after %s", name->path, what,
            cause);
}

void require_inode(struct model *model, unsigned inode, bool held_too, const char *cause)
{
    for (const struct name *name = model->now.names; name < model->now.names + model->now.count;
         name++)
        if (name->inode == inode && (held_too || kind_of(name->path) != RULE_HOLD))
            require_name(model, name, cause);
}

void require_names_in(struct model *model, const char *dir, const char *cause)
{
    for (const struct name *name = model->now.names; name < model->now.names + model->now.count;
         name++)
        if (is_child(name->path, dir) && is_flushed_plainly(model->pasts[name->inode]))
            REQUIRE(shown_find(name->path), "4 (arrives)", "%s is not at the origin after %s",
                    name->path, cause);
}

/* A name that never leaves moves the time in the mount alone. In a full cache, a file may spill
 * into the directory at any moment. */
static void require_directory_time(const struct model *model, const struct name *name,
                                   const char *cause)
{
    const struct inode *inode = &model->now.inodes[name->inode];
    const struct object *dir = shown_find(name->path);

    if (!S_ISDIR(inode->mode) || dir->time_refused || !inode->mtime ||
        !model->pasts[name->inode]->own_time || !setup.ids || !(setup.roomy || setup.calm))
        return;
    /* A time alone is not worth another attempt, whatever has refused its pack. */
    if (setup.packs && model->host->troubles)
        return;
    NOTE(directory_time_checked);
    REQUIRE(model->pasts[name->inode]->time_set ? has_mtime(inode, dir)
                                                : dir->version.mtime <= inode->mtime,
            "3 (times)", "%s has the wrong mtime at the origin after %s", name->path, cause);
}

void require_tree(struct model *model, const char *top, const char *cause)
{
    const struct object *objects[MOST_INODES] = {0};

    for (const struct name *name = model->now.names; name < model->now.names + model->now.count;
         name++) {
        if (!path_within(name->path, top))
            continue;
        require_name(model, name, cause);
        const struct object *object = shown_find(name->path);
        REQUIRE(!object || !objects[name->inode] || objects[name->inode] == object, "4 (arrives)",
                "%s is no hard link at the origin after %s", name->path, cause);
        require_directory_time(model, name, cause);
        objects[name->inode] = object ? object : objects[name->inode];
    }
    for (const struct stored *at = NULL; (at = shown_next(top, at));)
        REQUIRE(is_hidden(at->path) || tree_find(&model->now, at->path), "4 (arrives)",
                "%s is still at the origin after %s", at->path, cause);
}
