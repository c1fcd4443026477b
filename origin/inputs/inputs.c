#include "origin/inputs/inputs.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/inputs/source.h"
#include "util/cleanup.h"

struct inputs {
    struct origin origin, *inner;
    struct origin_ops ops; /* with those of the optional ones that `inner` has */
    struct manifest *manifest;
    struct sources *sources;
};

enum place {
    PLACE_INNER, /* not in the manifest */
    PLACE_ROOT,
    PLACE_DIRECTORY, /* leads to inputs */
    PLACE_INPUT,
    PLACE_NOWHERE /* below an input */
};

static enum place locate(const struct inputs *inputs, const char *path, const struct input **node)
{
    const char *rest;
    const struct input *found = manifest_find(inputs->manifest, path, &rest);

    if (node)
        *node = found;
    if (found->source)
        return *rest ? PLACE_NOWHERE : PLACE_INPUT;
    return *rest ? PLACE_INNER : *path ? PLACE_DIRECTORY : PLACE_ROOT;
}

/* It has no id, so that it stays the same directory when the inner origin comes to have it. */
static int stat_directory(struct inputs *inputs, const char *path, struct origin_stat *st)
{
    struct origin_stat found;
    int rc = inputs->inner->ops->stat(inputs->inner, path, &found);

    /* A web server may refuse what it does not have. */
    if (rc && rc != -ENOENT && (rc != -EACCES || inputs->inner->can & ORIGIN_WRITE))
        return rc;
    if (rc || !S_ISDIR(found.version.mode)) {
        int64_t time = manifest_mtime(inputs->manifest);
        found = (struct origin_stat){
            {.mtime = time, .nlink = 2, .mode = S_IFDIR | 0755, .uid = geteuid(), .gid = getegid()},
            time};
    }
    if (found.version.mtime == ORIGIN_NO_TIME)
        found.version.mtime = found.ctime = manifest_mtime(inputs->manifest);
    found.version.id = 0;
    found.fixed = true;
    *st = found;
    return 0;
}

static int inputs_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    struct inputs *inputs = (struct inputs *)origin;
    const struct input *node;

    switch (locate(inputs, path, &node)) {
    case PLACE_INPUT:
        return source_stat(inputs->sources, node, path, st);
    case PLACE_DIRECTORY:
        return stat_directory(inputs, path, st);
    case PLACE_NOWHERE:
        return -ENOENT;
    default:
        return inputs->inner->ops->stat(inputs->inner, path, st);
    }
}

static int inputs_readlink(struct origin *origin, const char *path, char **target)
{
    struct inputs *inputs = (struct inputs *)origin;
    enum place place = locate(inputs, path, NULL);

    if (place != PLACE_INNER)
        return place == PLACE_NOWHERE ? -ENOENT : -EINVAL;
    return inputs->inner->ops->readlink(inputs->inner, path, target);
}

struct merge {
    const struct manifest *manifest;
    const struct input *directory;
    origin_name_fn *each;
    void *context;
};

static int give_unless_hidden(void *context, const char *name, uint32_t type,
                              const struct origin_stat *st)
{
    struct merge *merge = context;

    if (manifest_child(merge->manifest, merge->directory, name))
        return 0;
    return merge->each(merge->context, name, type, st);
}

static int inputs_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    struct inputs *inputs = (struct inputs *)origin;
    struct merge merge = {inputs->manifest, .each = each, .context = context};
    enum place place = locate(inputs, path, &merge.directory);

    if (place == PLACE_INNER)
        return inputs->inner->ops->list(inputs->inner, path, each, context);
    if (place == PLACE_INPUT || place == PLACE_NOWHERE)
        return -ENOENT;
    int rc = inputs->inner->ops->list(inputs->inner, path, give_unless_hidden, &merge);
    if (rc == -ENOENT || rc == -EOPNOTSUPP)
        rc = 0;
    for (const struct input *child = NULL;
         !rc && (child = manifest_next(inputs->manifest, merge.directory, child));) {
        struct origin_stat st;
        bool known = child->source && source_known(inputs->sources, child, &st);
        rc = each(context, child->name, child->source ? S_IFREG : S_IFDIR, known ? &st : NULL);
    }
    return rc;
}

static int inputs_read(struct origin *origin, const char *path, const struct version *version,
                       uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    struct inputs *inputs = (struct inputs *)origin;
    const struct input *node;
    enum place place = locate(inputs, path, &node);

    if (place == PLACE_INPUT)
        return source_read(inputs->sources, node, path, version, offset, size, sink, context);
    if (place != PLACE_INNER)
        return -ENOENT;
    return inputs->inner->ops->read(inputs->inner, path, version, offset, size, sink, context);
}

bool inputs_identify(struct origin *origin, const char *path, struct input_identity *identity)
{
    struct inputs *inputs = (struct inputs *)origin;
    const struct input *node;

    if (locate(inputs, path, &node) != PLACE_INPUT)
        return false;
    *identity = source_identity(inputs->sources, node);
    return true;
}

static int inputs_xattrs(struct origin *origin, const char *path, struct origin_xattrs *xattrs)
{
    struct inputs *inputs = (struct inputs *)origin;
    enum place place = locate(inputs, path, NULL);
    int rc = place == PLACE_INPUT || place == PLACE_NOWHERE
                 ? -ENOENT
                 : inputs->inner->ops->xattrs(inputs->inner, path, xattrs);

    if (rc != -ENOENT || (place != PLACE_INPUT && place != PLACE_DIRECTORY))
        return rc;
    *xattrs = (struct origin_xattrs){0};
    return 0;
}

static int inputs_acls(struct origin *origin, const char *path, struct origin_xattrs *acls)
{
    struct inputs *inputs = (struct inputs *)origin;
    enum place place = locate(inputs, path, NULL);
    int rc = place == PLACE_INPUT || place == PLACE_NOWHERE
                 ? -ENOENT
                 : inputs->inner->ops->acls(inputs->inner, path, acls);

    if (rc != -ENOENT || (place != PLACE_INPUT && place != PLACE_DIRECTORY))
        return rc;
    *acls = (struct origin_xattrs){0};
    return 0;
}

/* What only the manifest has is judged by its mode. */
static int inputs_access(struct origin *origin, const char *path, int mask)
{
    struct inputs *inputs = (struct inputs *)origin;
    enum place place = locate(inputs, path, NULL);
    struct origin_stat st = {0};
    int rc = place == PLACE_INPUT || place == PLACE_NOWHERE
                 ? -ENOENT
                 : inputs->inner->ops->access(inputs->inner, path, mask);

    if (rc != -ENOENT || (place != PLACE_INPUT && place != PLACE_DIRECTORY))
        return rc;
    rc = inputs_stat(origin, path, &st);
    bool owner = !origin_user || origin_user->uid == st.version.uid;
    return rc ?: mask & ~(st.version.mode >> (owner ? 6 : 0)) ? -EACCES : 0;
}

static int inputs_hold(struct origin *origin, const char *path, const struct version *version,
                       struct origin_file **file)
{
    struct inputs *inputs = (struct inputs *)origin;
    enum place place = locate(inputs, path, NULL);

    if (place != PLACE_INNER)
        return place == PLACE_INPUT ? -EOPNOTSUPP : -ENOENT;
    return inputs->inner->ops->hold(inputs->inner, path, version, file);
}

static int inputs_open_direct(struct origin *origin, const char *path, uint64_t id, int access,
                              struct origin_direct **file)
{
    struct inputs *inputs = (struct inputs *)origin;

    if (locate(inputs, path, NULL) != PLACE_INNER)
        return -ESTALE;
    return inputs->inner->ops->open_direct(inputs->inner, path, id, access, file);
}

static int inputs_statfs(struct origin *origin, struct statvfs *st)
{
    struct origin *inner = ((struct inputs *)origin)->inner;

    return inner->ops->statfs(inner, st);
}

static int refuse(void)
{
    return why_set(origin_detail(), -EROFS, "the manifest of inputs has that path");
}

/* Gives the inner origin a directory that so far only the manifest has. */
static int make_real(struct inputs *inputs, const char *path, size_t length)
{
    struct origin *inner = inputs->inner;
    auto_free char *directory = must(strndup(path, length));
    const struct origin_attrs attrs = {ORIGIN_SET_MODE, S_IFDIR | 0755};
    struct origin_stat st;

    if (locate(inputs, directory, NULL) != PLACE_DIRECTORY || inner->can & ORIGIN_DISCARD)
        return 0;
    int rc = inner->ops->stat(inner, directory, &st);
    if (!rc && !S_ISDIR(st.version.mode))
        return why_set(origin_detail(), -EROFS,
                       "the origin has a file where the manifest of inputs has the directory %s",
                       directory);
    if (rc != -ENOENT)
        return rc;
    const char *slash = strrchr(directory, '/');
    rc = make_real(inputs, directory, slash ? slash - directory : 0);
    rc = rc ?: inner->ops->mkdir(inner, directory, &attrs, &st);
    return rc == -EEXIST ? 0 : rc;
}

/* Before anything is made at `path`. */
static int make_way(struct inputs *inputs, const char *path)
{
    const char *slash = strrchr(path, '/');

    if (locate(inputs, path, NULL) != PLACE_INNER)
        return refuse();
    return slash ? make_real(inputs, path, slash - path) : 0;
}

static int inputs_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                        struct origin_stat *st)
{
    struct inputs *inputs = (struct inputs *)origin;
    enum place place = locate(inputs, path, NULL);

    if (place != PLACE_INNER)
        return place == PLACE_NOWHERE ? -ENOENT : -EEXIST;
    return make_way(inputs, path) ?: inputs->inner->ops->mkdir(inputs->inner, path, attrs, st);
}

static int inputs_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    struct inputs *inputs = (struct inputs *)origin;

    put->litter = false;
    if (put->link && locate(inputs, put->link, NULL) != PLACE_INNER)
        return refuse();
    /* Made under a `private` rule, which did not look: it is a conflict like any other. */
    if (locate(inputs, put->path, NULL) == PLACE_INPUT && !put->replaces)
        return -ESTALE;
    return make_way(inputs, put->path) ?: inputs->inner->ops->put(inputs->inner, put, st);
}

static int inputs_append(struct origin *origin, struct origin_append *append,
                         struct origin_stat *st)
{
    struct inputs *inputs = (struct inputs *)origin;

    return make_way(inputs, append->path) ?: inputs->inner->ops->append(inputs->inner, append, st);
}

static int inputs_patch(struct origin *origin, const char *path, uint64_t keep,
                        const struct origin_source *source, const struct origin_attrs *attrs,
                        struct origin_stat *st)
{
    struct origin *inner = ((struct inputs *)origin)->inner;

    return inner->ops->patch(inner, path, keep, source, attrs, st);
}

static int inputs_rewrite(struct origin *origin, const struct origin_put *put, uint64_t keep,
                          struct origin_stat *st)
{
    struct inputs *inputs = (struct inputs *)origin;

    if (locate(inputs, put->path, NULL) != PLACE_INNER)
        return refuse();
    return inputs->inner->ops->rewrite(inputs->inner, put, keep, st);
}

static int inputs_edit(struct origin *origin, struct origin_edit *edit, struct origin_stat *st)
{
    struct inputs *inputs = (struct inputs *)origin;
    int rc = locate(inputs, edit->path, NULL) == PLACE_INNER
                 ? inputs->inner->ops->edit(inputs->inner, edit, st)
                 : -EOPNOTSUPP;

    /* A put makes the directories that only the manifest has. */
    return rc == -ENOENT && !edit->version ? -EOPNOTSUPP : rc;
}

/* These two follow a rename or a link, which has checked the paths. */
static int inputs_copy(struct origin *origin, const char *from, const char *temporary,
                       int64_t *began, struct origin_stat *st)
{
    struct origin *inner = ((struct inputs *)origin)->inner;

    return inner->ops->copy(inner, from, temporary, began, st);
}

static int inputs_remove_copied(struct origin *origin, const char *from, const char *to,
                                int64_t began)
{
    struct origin *inner = ((struct inputs *)origin)->inner;

    return inner->ops->remove_copied(inner, from, to, began);
}

static int inputs_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                         const struct version *replaces, struct origin_stat *st)
{
    struct inputs *inputs = (struct inputs *)origin;

    if (locate(inputs, from, NULL) != PLACE_INNER)
        return refuse();
    return make_way(inputs, to)
               ?: inputs->inner->ops->rename(inputs->inner, from, to, type, replaces, st);
}

static int inputs_remove(struct origin *origin, const char *path, uint32_t type,
                         const struct version *seen)
{
    struct inputs *inputs = (struct inputs *)origin;

    if (locate(inputs, path, NULL) != PLACE_INNER)
        return refuse();
    return inputs->inner->ops->remove(inputs->inner, path, type, seen);
}

static int inputs_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                          struct origin_stat *st)
{
    struct inputs *inputs = (struct inputs *)origin;
    enum place place = locate(inputs, path, NULL);

    if (place == PLACE_INPUT || place == PLACE_NOWHERE)
        return refuse();
    int rc = make_real(inputs, path, strlen(path));
    rc = rc ?: inputs->inner->ops->setattr(inputs->inner, path, attrs, st);
    if (!rc && place == PLACE_DIRECTORY) {
        st->version.id = 0;
        st->fixed = true;
    }
    return rc;
}

static int inputs_abandon(struct origin *origin, const char *path, const char *temporary)
{
    struct origin *inner = ((struct inputs *)origin)->inner;

    return inner->ops->abandon ? inner->ops->abandon(inner, path, temporary) : 0;
}

static void inputs_close(struct origin *origin)
{
    struct inputs *inputs = (struct inputs *)origin;

    sources_close(inputs->sources);
    manifest_free(inputs->manifest);
    if (inputs->inner)
        inputs->inner->ops->close(inputs->inner);
    free(inputs);
}

int inputs_open(struct origin *inner, const struct origin_options *options, struct origin **origin,
                struct why *why)
{
    static const struct origin_ops ops = {.stat = inputs_stat,
                                          .readlink = inputs_readlink,
                                          .list = inputs_list,
                                          .read = inputs_read,
                                          .xattrs = inputs_xattrs,
                                          .statfs = inputs_statfs,
                                          .mkdir = inputs_mkdir,
                                          .put = inputs_put,
                                          .append = inputs_append,
                                          .patch = inputs_patch,
                                          .rename = inputs_rename,
                                          .remove = inputs_remove,
                                          .setattr = inputs_setattr,
                                          .abandon = inputs_abandon,
                                          .close = inputs_close};
    struct inputs *inputs = NEW(struct inputs);
    int rc = manifest_load(options, &inputs->manifest, why);

    rc = rc ?: sources_open(inputs->manifest, inner, options, &inputs->sources, why);
    if (rc) {
        inputs_close(&inputs->origin);
        return rc;
    }
    inputs->inner = inner;
    inputs->ops = ops;
    inputs->ops.acls = inner->ops->acls ? inputs_acls : NULL;
    inputs->ops.access = inner->ops->access ? inputs_access : NULL;
    inputs->ops.hold = inner->ops->hold ? inputs_hold : NULL;
    inputs->ops.rewrite = inner->ops->rewrite ? inputs_rewrite : NULL;
    inputs->ops.edit = inner->ops->edit ? inputs_edit : NULL;
    inputs->ops.copy = inner->ops->copy ? inputs_copy : NULL;
    inputs->ops.remove_copied = inner->ops->copy ? inputs_remove_copied : NULL;
    inputs->ops.open_direct = inner->ops->open_direct ? inputs_open_direct : NULL;
    inputs->ops.read_held = inner->ops->read_held;
    inputs->ops.stat_held = inner->ops->stat_held;
    inputs->ops.let_go = inner->ops->let_go;
    inputs->origin =
        (struct origin){&inputs->ops, inner->can | ORIGIN_INPUTS, inner->name, inner->traffic};
    *origin = &inputs->origin;
    return 0;
}
