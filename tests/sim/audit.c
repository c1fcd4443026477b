/* Compares what the mount shows with the model: promise 1, and after a crash promise 6. */
#include <fcntl.h>
#include <stdio.h>

#include "tests/sim/model.h"

/* One name, as the mount shows it. */
struct sight {
    char path[PATH_SIZE];
    struct stat st;
    char *bytes; /* NULL if they were not read */
    char xattr;
};

struct view {
    struct model *model;
    struct client *client;
    bool deep;
    struct sight sights[MOST_NAMES];
    unsigned count;
};

bool error_excused(const struct host *host, int error, int64_t began)
{
    if (error == -ENOSPC) {
        NOTE(no_space);
        trace_pending(host);
        return !setup.roomy && (host->has_local || host->troubled_at > began - 3 * SECOND);
    }
    return (error == -EIO || error == -EDQUOT || error == -ETIMEDOUT) &&
           host->troubled_at > began - SECOND;
}

static const char *promise(const struct model *model)
{
    return model->host->crashes ? "6 (kept), or 1 (POSIX)" : "1 (POSIX)";
}

static const char *stat_differs(const struct model *model, const struct tree *tree, unsigned number,
                                const struct stat *st)
{
    const struct inode *inode = &tree->inodes[number];
    uint64_t ino = model->pasts[number]->ino;

    if (st->st_mode != inode->mode)
        return "mode";
    if (ino && st->st_ino != ino)
        return "inode number";
    if (inode->mtime && clock_from_timespec(st->st_mtim) != inode->mtime)
        return "mtime";
    if (S_ISDIR(inode->mode))
        return NULL;
    if ((uint64_t)st->st_size != inode->content->size)
        return "size";
    return st->st_nlink != tree_links(tree, number) ? "link count" : NULL;
}

void audit_stat(struct model *model, const char *path, const struct stat *st)
{
    unsigned inode = tree_find(&model->now, path);
    const char *what = stat_differs(model, &model->now, inode, st);

    REQUIRE(!what, promise(model), "%s has the wrong %s", path, what);
    model->pasts[inode]->ino = st->st_ino;
    if (S_ISDIR(st->st_mode))
        model->now.inodes[inode].mtime = model->next.inodes[inode].mtime =
            clock_from_timespec(st->st_mtim);
}

/* Returns whether to try again. */
static bool failed(const struct view *view, const char *path, int rc, int64_t *began)
{
    if (rc >= 0)
        return false;
    REQUIRE(error_excused(view->model->host, rc, *began), promise(view->model),
            "%s cannot be read: %s", path, strerror(-rc));
    thread_sleep(SECOND / 2);
    *began = sim_now;
    return true;
}

#define INSIST(view, path, call)                                                                   \
    do {                                                                                           \
        int64_t began = sim_now;                                                                   \
        while (failed(view, path, call, &began))                                                   \
            ;                                                                                      \
    } while (0)

static int read_file(struct client *client, struct sight *sight)
{
    struct file *file;
    int rc = sys_open(client, sight->path, O_RDONLY, &file);

    if (rc)
        return rc;
    ssize_t n = sys_read(client, file, sight->bytes, sight->st.st_size + 1, 0);
    sys_close(client, file);
    REQUIRE(n < 0 || n == sight->st.st_size, "1 (POSIX)", "%s does not end at its size",
            sight->path);
    return n < 0 ? (int)n : 0;
}

static bool bytes_in_doubt(const struct model *model, const char *path)
{
    const struct tree *now = &model->now, *next = &model->next;

    return now->inodes[tree_find(now, path)].content != next->inodes[tree_find(next, path)].content;
}

static void look_at(struct view *view, const char *path)
{
    REQUIRE(view->count < MOST_NAMES, promise(view->model), "there are too many names");
    struct sight *sight = &view->sights[view->count++];
    struct client *client = view->client;

    snprintf(sight->path, sizeof sight->path, "%s", path);
    INSIST(view, path, sys_stat(client, path, &sight->st));
    if (setup.can & ORIGIN_XATTRS && !S_ISLNK(sight->st.st_mode))
        INSIST(view, path, sys_getxattr(client, path, XATTR_NAME, &sight->xattr));
    if (S_ISLNK(sight->st.st_mode)) {
        INSIST(view, path, sys_readlink(client, path, &sight->bytes));
    } else if (S_ISREG(sight->st.st_mode) && (view->deep || bytes_in_doubt(view->model, path))) {
        sight->bytes = must(malloc(sight->st.st_size + 1));
        INSIST(view, path, read_file(client, sight));
    } else if (S_ISDIR(sight->st.st_mode)) {
        auto_free struct listing *listing = must(malloc(sizeof *listing));
        INSIST(view, path, sys_list(client, path, listing));
        for (unsigned i = 0; i < listing->count; i++) {
            auto_free char *child = path_join(path, listing->names[i]);
            look_at(view, child);
        }
    }
}

static const struct sight *sight_of(const struct view *view, const char *path)
{
    for (unsigned i = 0; i < view->count; i++)
        if (!strcmp(view->sights[i].path, path))
            return &view->sights[i];
    return NULL;
}

/* The first difference, for the caller to free; or NULL. */
static char *difference(const struct view *view, const struct tree *tree)
{
    for (const struct name *name = tree->names; name < tree->names + tree->count; name++)
        if (!sight_of(view, name->path))
            return text_format("%s is missing", name->path);
    for (const struct sight *sight = view->sights; sight < view->sights + view->count; sight++) {
        unsigned number = tree_find(tree, sight->path);
        const struct inode *inode = &tree->inodes[number];
        if (!number || sight != sight_of(view, sight->path))
            return text_format("%s should not be listed", sight->path);
        const char *what = stat_differs(view->model, tree, number, &sight->st);
        if (!what && sight->xattr != inode->xattr)
            what = "extended attribute";
        if (!what && sight->bytes && !content_is(inode->content, sight->bytes, sight->st.st_size))
            what = "bytes";
        if (what)
            return text_format("%s has the wrong %s", sight->path, what);
    }
    return NULL;
}

/* A write that a crash has interrupted may have changed only some of its bytes. */
static void accept_torn_write(struct view *view)
{
    struct model *model = view->model;

    for (struct sight *sight = view->sights; sight < view->sights + view->count; sight++) {
        unsigned inode = tree_find(&model->next, sight->path);
        const struct content *after = model->next.inodes[inode].content;
        if (!inode || !sight->bytes || after != model->pasts[inode]->torn ||
            !content_is_partly(after, sight->bytes, sight->st.st_size))
            continue;
        char *bytes = memcpy(must(malloc(after->size)), sight->bytes, after->size);
        model_write(model, inode, content_write(&no_content, 0, after->size, bytes));
    }
}

void audit_tree(struct model *model, struct client *client, bool deep)
{
    auto_free struct view *view = NEW(struct view);

    event("audit %s", model->top);
    *view = (struct view){model, client, deep};
    look_at(view, model->top);
    auto_free char *before = difference(view, &model->now);
    REQUIRE(!before || model->in_doubt, promise(model), "%s", before);
    if (before)
        accept_torn_write(view);
    auto_free char *after = before ? difference(view, &model->next) : NULL;
    REQUIRE(!after, promise(model), "without the call in doubt, %s; with it, %s", before, after);
    if (model->in_doubt)
        tally->rare[before ? RARE_call_in_doubt_happened : RARE_call_in_doubt_did_not]++;
    model_settle(model, before);
    for (unsigned i = 0; i < view->count; i++) {
        audit_stat(model, view->sights[i].path, &view->sights[i].st);
        free(view->sights[i].bytes);
    }
}
