/* A worker's life, and its actions on names and with barriers. */
#include "tests/sim/worker.h"

#include <stdio.h>

#define LONGEST_DIR 10

static const char *const file_names[] = {"a",      "b",      "c",       "a",      "b",
                                         "h.hold", "i.hold", "l.local", "t.thru", "p.pin",
                                         "v.priv", "x.ttl",  "n.inpl",  "o.inpl"};
static const char *const dir_names[] = {"a", "d", "e"};

const struct inode *inode_at(const struct worker *worker, const char *path)
{
    return &worker->model->now.inodes[tree_find(&worker->model->now, path)];
}

const struct name *pick_name(const struct worker *worker, uint32_t type, bool top)
{
    const struct tree *tree = &worker->model->now;

    for (unsigned tries = 0; tries < 8; tries++) {
        const struct name *name = &tree->names[random_below(tree->count)];
        if ((!type || (tree->inodes[name->inode].mode & S_IFMT) == type) &&
            !worker->model->pasts[name->inode]->fixed)
            return name;
    }
    return top ? &tree->names[0] : NULL;
}

struct path path_in(const char *dir, const char *name)
{
    auto_free char *joined = path_join(dir, name);
    struct path path;

    snprintf(path.text, sizeof path.text, "%s", joined);
    return path;
}

struct path pick_path(const struct worker *worker, bool directory)
{
    const char *dir = pick_name(worker, S_IFDIR, true)->path;
    struct path path = path_in(one_in(3) || strlen(dir) > LONGEST_DIR ? worker->model->top : dir,
                               directory ? PICK(dir_names) : PICK(file_names));
    struct rule rule = rules_match(setup.rules, path.text, directory);

    tally->rare[RARE_rule_local] += rule.kind == RULE_LOCAL;
    tally->rare[RARE_rule_private] += rule.private;
    tally->rare[RARE_rule_pin] += rule.pin;
    tally->rare[RARE_rule_ttl] += rule.ttl != RULE_NO_TTL;
    worker->model->host->has_local |= rule.kind == RULE_LOCAL;
    return path;
}

struct path unique_path(struct worker *worker, const char *dir, const char *ending)
{
    auto_free char *name = text_format("u%u%s", ++worker->serial, ending);

    return path_in(dir, name);
}

uint64_t pick_size(void)
{
    return 1 + random_below(one_in(8) ? 160 * KIB : one_in(2) ? 12 * KIB : 300);
}

bool is_through(const struct worker *worker, const char *path)
{
    unsigned inode = tree_find(&worker->model->now, path);

    return kind_of(path) == RULE_THROUGH ||
           (inode && worker->model->pasts[inode]->kinds & KIND(RULE_THROUGH));
}

bool heard_of_conflict(const struct worker *worker, int rc)
{
    return rc == -EIO && worker->model->has_freed_name &&
           worker->model->host->conflicts_logged > worker->conflicts;
}

bool ended(struct worker *worker, int rc, int expected, bool through)
{
    struct model *model = worker->model;

    if (rc != expected) {
        NOTE(call_failed);
        REQUIRE((through && heard_of_conflict(worker, rc)) ||
                    error_excused(model->host, rc, worker->began),
                "1 (POSIX)", "a call in %s gives '%s' instead of '%s'", model->top, strerror(-rc),
                strerror(-expected));
    }
    if (model->in_doubt && rc != expected && through)
        audit_tree(model, CLIENT, false);
    else if (model->in_doubt)
        model_settle(model, !rc);
    return !rc;
}

void remove_name(struct worker *worker, const char *path)
{
    bool directory = S_ISDIR(inode_at(worker, path)->mode), through = is_through(worker, path);
    int expected = tree_has_children(&worker->model->now, path) ? -ENOTEMPTY : 0;
    unsigned inode = tree_find(&worker->model->now, path);
    struct gate *gate = gate_new(worker->model, CLIENT->task);

    if (!expected)
        model_unlink(worker->model, path);
    if (!tree_links(&worker->model->next, inode))
        worker->model->pasts[inode]->removal = gate;
    int rc = sys_remove(CLIENT, path, directory);
    gate_call_ended(gate, worker->model->host);
    if (ended(worker, rc, expected, through) && kind_of(path) == RULE_THROUGH)
        REQUIRE(!shown_find(path), "4 (arrives)", "%s is still at the origin after its removal",
                path);
}

static void act_remove(struct worker *worker)
{
    const struct name *name = pick_name(worker, 0, false);

    if (name)
        remove_name(worker, path_in("", name->path).text);
}

static void act_make(struct worker *worker)
{
    bool symlink = setup.can & ORIGIN_SYMLINKS && one_in(4);
    struct path path = pick_path(worker, !symlink);
    char *target = symlink ? text_format("target%u", ++worker->serial) : NULL;
    uint32_t mode = symlink ? S_IFLNK | 0777 : S_IFDIR | 0755;
    int expected = tree_find(&worker->model->now, path.text) ? -EEXIST : 0;

    if (!expected)
        model_make(worker->model, path.text, mode,
                   target ? content_write(&no_content, 0, strlen(target), target) : &no_content);
    ended(worker, sys_make(CLIENT, path.text, mode, target), expected,
          is_through(worker, path.text));
}

static void act_link(struct worker *worker)
{
    const struct name *name = pick_name(worker, S_IFREG, false);
    struct path to = pick_path(worker, false);
    int expected = tree_find(&worker->model->now, to.text) ? -EEXIST : 0;

    if (!name || !(setup.can & ORIGIN_HARD_LINKS))
        return;
    if (!expected)
        model_link(worker->model, to.text, name->inode);
    ended(worker, sys_link(CLIENT, name->path, to.text), expected, is_through(worker, to.text));
}

/* What is too large to fetch cannot be moved to a `local` name. */
static bool may_refuse_move(const struct inode *inode, const char *to)
{
    return kind_of(to) == RULE_LOCAL && inode->content->size > setup.cache_size / 4;
}

static void act_rename(struct worker *worker)
{
    const struct name *name = pick_name(worker, one_in(3) ? S_IFDIR : 0, false);

    if (!name)
        return;
    const struct inode *moved = inode_at(worker, name->path);
    bool directory = S_ISDIR(moved->mode);
    struct path from = path_in("", name->path), to = pick_path(worker, directory);
    const struct inode *old = inode_at(worker, to.text);
    bool exchange = old->mode && one_in(4);
    bool through = is_through(worker, from.text) || is_through(worker, to.text);

    if (path_within(to.text, from.text) || path_within(from.text, to.text) ||
        (old->mode && S_ISDIR(old->mode) != directory))
        return;
    int expected = !exchange && tree_has_children(&worker->model->now, to.text) ? -ENOTEMPTY : 0;
    if (!expected)
        model_rename(worker->model, from.text, to.text, exchange);
    int rc = sys_rename(CLIENT, from.text, to.text, exchange ? RENAME_EXCHANGE : 0);
    if (rc == -EXDEV &&
        (may_refuse_move(moved, to.text) || (exchange && may_refuse_move(old, from.text))))
        expected = rc;
    if (ended(worker, rc, expected, through) && directory)
        NOTE(directory_renamed);
}

void set_mtime(struct worker *worker, const char *path)
{
    struct model *model = worker->model;
    unsigned inode = tree_find(&model->now, path);
    int64_t mtime = 1 + (int64_t)random_below(1000000000 * SECOND);

    model->next.inodes[inode].mtime = mtime;
    model->in_doubt = true;
    if (ended(worker, sys_setattr(CLIENT, path, (struct change){CHANGE_MTIME, .mtime = mtime}), 0,
              is_through(worker, path)))
        model->pasts[inode]->own_time = model->pasts[inode]->time_set = true;
}

static void act_attributes(struct worker *worker)
{
    static const uint32_t modes[] = {0755, 0700, 0555, 0644, 0444};
    const struct name *name = pick_name(worker, one_in(2) ? S_IFREG : S_IFDIR, false);
    struct model *model = worker->model;
    int rc;

    if (!name)
        return;
    struct inode *next = &model->next.inodes[name->inode];
    model->in_doubt = true;
    if (setup.can & ORIGIN_XATTRS && one_in(3)) {
        next->xattr = next->xattr && one_in(2) ? '\0' : (char)(1 + random_below(100));
        rc = sys_setxattr(CLIENT, name->path, XATTR_NAME, next->xattr);
    } else if ((S_ISREG(next->mode) || setup.ids) && setup.can & ORIGIN_MTIMES && one_in(2)) {
        set_mtime(worker, name->path);
        return;
    } else if (S_ISREG(next->mode) && one_in(2)) {
        uint64_t size = random_below(next->content->size + 100);
        model_write(model, name->inode, content_resize(next->content, size));
        rc = sys_setattr(CLIENT, name->path, (struct change){CHANGE_SIZE, .size = size});
    } else {
        if (setup.can & ORIGIN_MODES)
            next->mode = (next->mode & S_IFMT) | PICK(modes);
        rc = sys_setattr(CLIENT, name->path, (struct change){CHANGE_MODE, next->mode});
    }
    ended(worker, rc, 0, is_through(worker, name->path));
}

static void act_stat(struct worker *worker)
{
    struct path path = pick_path(worker, one_in(4));
    struct stat st;

    if (ended(worker, sys_stat(CLIENT, path.text, &st),
              tree_find(&worker->model->now, path.text) ? 0 : -ENOENT, false))
        audit_stat(worker->model, path.text, &st);
}

static void act_audit(struct worker *worker)
{
    audit_tree(worker->model, CLIENT, one_in(2));
}

static bool passed(struct worker *worker, struct verdict verdict)
{
    REQUIRE(!verdict.conflicts || worker->model->has_gates, "7 (conflict)",
            "a barrier in %s reports another directory's conflict", worker->model->top);
    REQUIRE(!verdict.failures || error_excused(worker->model->host, -EIO, worker->began),
            "4 (barrier)", "a barrier in %s fails, though the origin works", worker->model->top);
    return verdict.ok;
}

static void act_sync(struct worker *worker)
{
    const char *dir = one_in(2) ? worker->model->top : pick_name(worker, S_IFDIR, true)->path;
    struct stat st;

    if (ended(worker, sys_stat(CLIENT, dir, &st), 0, false))
        audit_stat(worker->model, dir, &st);
    if (!passed(worker, sys_sync(CLIENT, dir)))
        return;
    NOTE(sync_checked);
    require_tree(worker->model, dir, "sync");
}

static void act_fsync_directory(struct worker *worker)
{
    const char *dir = pick_name(worker, S_IFDIR, true)->path;

    close_all(worker);
    bool writing = worker->model->host->releases;
    int rc = sys_fsync_path(CLIENT, dir);
    if (heard_of_conflict(worker, rc))
        return;
    if (ended(worker, rc, 0, false) && !writing)
        require_names_in(worker->model, dir, "fsync of its directory");
}

void act_task(struct worker *worker)
{
    struct model *model = worker->model;

    close_all(worker);
    if (!CLIENT->task) {
        for (unsigned i = 1; i <= model->inode_count; i++)
            model->pasts[i]->changed = false;
        sys_task_begin(CLIENT);
    } else if (passed(worker, sys_task_end(CLIENT))) {
        NOTE(task_checked);
        for (unsigned i = 1; i <= model->inode_count; i++)
            if (model->pasts[i]->changed)
                require_inode(model, i, true, "the end of its task");
    }
}

static void act_pause(struct worker *worker)
{
    actor_pause();
}

static const struct {
    unsigned weight;
    void (*act)(struct worker *);
} actions[] = {
    {22, act_open},        {14, act_use},
    {4, act_close},        {12, act_rename},
    {7, act_remove},       {6, act_make},
    {4, act_link},         {7, act_attributes},
    {3, act_log},          {4, act_edit},
    {2, act_pack},         {2, act_marker},
    {2, act_brief},        {5, act_rotate},
    {1, act_take_name},    {3, act_unpack},
    {2, act_exceed_quota}, {1, act_steady},
    {3, act_stat},         {1, act_audit},
    {3, act_sync},         {1, act_fsync_directory},
    {3, act_task},         {10, act_pause},
};

static void step(struct actor *actor)
{
    struct worker *worker = (struct worker *)actor;
    unsigned total = 0, i = 0;

    if (worker->model->now.count + 1 >= MOST_NAMES || worker->model->inode_count + 2 >= MOST_INODES)
        return;
    for (size_t k = 0; k < COUNT(actions); k++)
        total += actions[k].weight;
    for (uint64_t at = random_below(total); at >= actions[i].weight; i++)
        at -= actions[i].weight;
    worker->began = sim_now;
    worker->conflicts = worker->model->host->conflicts_logged;
    actions[i].act(worker);
}

static void restart(struct actor *actor)
{
    struct worker *worker = (struct worker *)actor;
    struct model *model = worker->model;

    memset(worker->open, 0, sizeof worker->open);
    for (unsigned i = 1; i <= model->inode_count; i++) {
        model->pasts[i]->writers = 0;
        if (model->now.inodes[i].content != model->next.inodes[i].content)
            model->pasts[i]->torn = model->next.inodes[i].content;
    }
    if (model->in_doubt || one_in(4))
        audit_tree(model, CLIENT, one_in(4));
}

static void stop(struct actor *actor)
{
    struct worker *worker = (struct worker *)actor;

    worker->began = sim_now;
    close_all(worker);
    if (CLIENT->task)
        act_task(worker);
}

static void after_delay(struct actor *actor)
{
    struct model *model = ((struct worker *)actor)->model;

    for (unsigned i = 1; i <= model->inode_count; i++)
        require_inode(model, i, false, "the flush delay");
}

static void after_sync(struct actor *actor)
{
    struct model *model = ((struct worker *)actor)->model;

    audit_tree(model, &actor->client, true);
    require_tree(model, model->top, "the last sync");
}

static void preexist(struct model *model, const char *name, uint64_t size)
{
    struct path path = *name ? path_in(model->top, name) : path_in("", model->top);
    const struct content *content = content_write(&no_content, 0, size, content_noise());
    unsigned inode = model_make(model, path.text, size ? S_IFREG | 0644 : S_IFDIR | 0755, content);

    model->pasts[inode]->fixed = !*name || !strcmp(name, "pk");
    model->pasts[inode]->own_time = false;
    model_settle(model, true);
    if (size)
        store_write(path.text, content);
    else
        store_link(path.text, object_new(S_IFDIR | 0755));
}

struct actor *worker_new(struct host *host, const char *top)
{
    struct worker *worker = NEW(struct worker);

    worker->actor = (struct actor){{host}, 0, restart, step, stop, after_delay, after_sync};
    worker->model = model_new(host, top);
    preexist(worker->model, "", 0);
    preexist(worker->model, "pk", 0);
    preexist(worker->model, "d", 0);
    preexist(worker->model, "b", pick_size());
    preexist(worker->model, "d/a", pick_size());
    preexist(worker->model, "d/c", one_in(2) ? 130 * KIB + pick_size() : pick_size());
    return &worker->actor;
}
