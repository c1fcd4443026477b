#include "tests/sim/model.h"

#include <stdio.h>

static struct model *models[16];
static unsigned model_count;

struct model *model_new(struct host *host, const char *top)
{
    struct model *model = models[model_count++] = NEW(struct model);

    snprintf(model->top, sizeof model->top, "%s", top);
    model->host = host;
    return model;
}

struct model *model_of(const char *path)
{
    for (unsigned i = 0; i < model_count; i++)
        if (path_within(path, models[i]->top))
            return models[i];
    return NULL;
}

const struct model *model_next(const struct model *after)
{
    unsigned i = 0;

    while (after && models[i++] != after)
        ;
    return i < model_count ? models[i] : NULL;
}

unsigned tree_find(const struct tree *tree, const char *path)
{
    for (unsigned i = 0; i < tree->count; i++)
        if (!strcmp(tree->names[i].path, path))
            return tree->names[i].inode;
    return 0;
}

unsigned tree_links(const struct tree *tree, unsigned inode)
{
    unsigned links = 0;

    for (unsigned i = 0; i < tree->count; i++)
        links += tree->names[i].inode == inode;
    return links;
}

bool tree_has_children(const struct tree *tree, const char *path)
{
    for (unsigned i = 0; i < tree->count; i++)
        if (is_child(tree->names[i].path, path))
            return true;
    return false;
}

static void touch_parent(struct model *model, const char *path)
{
    for (const struct name *dir = model->now.names; dir < model->now.names + model->now.count;
         dir++)
        if (is_child(path, dir->path)) {
            model->now.inodes[dir->inode].mtime = model->next.inodes[dir->inode].mtime = 0;
            model->pasts[dir->inode]->time_set = false;
        }
}

static void remember_name(struct model *model, const char *path, unsigned inode)
{
    struct past *past = model->pasts[inode];
    size_t i = 0;

    touch_parent(model, path);
    past->moved = past->kinds;
    past->kinds |= KIND(kind_of(path));
    past->changed = true;
    model->has_gates |= kind_of(path) == RULE_MARKER;
    while (past->last_names[i] && strcmp(past->last_names[i], path_name(path)))
        i++;
    past->last_names[i] = must(strdup(path_name(path)));
}

void model_link(struct model *model, const char *path, unsigned inode)
{
    struct name *name = &model->next.names[model->next.count++];

    snprintf(name->path, sizeof name->path, "%s", path);
    name->inode = inode;
    remember_name(model, path, inode);
    model->in_doubt = true;
}

void model_write(struct model *model, unsigned inode, const struct content *content)
{
    struct past *past = model->pasts[inode];
    struct inode *next = &model->next.inodes[inode];

    next->version = past->version_count = model->now.inodes[inode].version + 1;
    next->content = past->versions[next->version] = content;
    next->mtime = model->now.inodes[inode].mtime = 0;
    past->changed = model->in_doubt = true;
}

unsigned model_make(struct model *model, const char *path, uint32_t mode,
                    const struct content *content)
{
    unsigned inode = ++model->inode_count;

    model->pasts[inode] = NEW(struct past);
    model->pasts[inode]->made_at = sim_now;
    model->pasts[inode]->own_time = true;
    model->next.inodes[inode].mode = mode;
    model_write(model, inode, content);
    model_link(model, path, inode);
    return inode;
}

void model_unlink(struct model *model, const char *path)
{
    struct tree *tree = &model->next;

    for (unsigned i = 0; i < tree->count; i++)
        if (!strcmp(tree->names[i].path, path)) {
            tree->names[i] = tree->names[--tree->count];
            model->has_gates = model->has_freed_name = true;
            touch_parent(model, path);
        }
    model->in_doubt = true;
}

void model_rename(struct model *model, const char *from, const char *to, bool exchange)
{
    struct tree *tree = &model->next;

    if (tree_find(tree, from) == tree_find(tree, to))
        return;
    touch_parent(model, from);
    remember_name(model, to, tree_find(tree, from));
    if (exchange)
        remember_name(model, from, tree_find(tree, to));
    else
        model_unlink(model, to);
    for (struct name *name = tree->names; name < tree->names + tree->count; name++)
        if (path_within(name->path, from))
            path_move(name->path, from, to);
        else if (path_within(name->path, to))
            path_move(name->path, to, from);
    model->in_doubt = true;
}

void model_settle(struct model *model, bool happened)
{
    if (happened)
        model->now = model->next;
    else
        model->next = model->now;
    for (unsigned i = 1; i <= model->inode_count; i++) {
        struct past *past = model->pasts[i];
        /* An inode that a failed call has made for a moment may still reach the origin. */
        if (model->now.inodes[i].version)
            past->version_count = model->now.inodes[i].version;
        past->changed &= happened;
        if (past->removal && tree_links(&model->now, i))
            past->removal = NULL;
    }
    model->in_doubt = false;
}
