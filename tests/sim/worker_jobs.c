/* A worker's actions that take several calls, as real jobs make them. */
#include <fcntl.h>

#include "tests/sim/worker.h"

#define MOST_DELAYS 6
#define STEADY_WRITES 16

static bool has_room(const struct worker *worker, unsigned files)
{
    return worker->model->now.count + files + 1 < MOST_NAMES &&
           worker->model->inode_count + files + 2 < MOST_INODES;
}

static bool write_new(struct worker *worker, struct path *path, const char *ending)
{
    *path = unique_path(worker, worker->model->top, ending);
    worker->began = sim_now;
    return write_once(worker, path->text, 16 + random_below(8 * KIB));
}

static bool exists(const struct worker *worker, const struct path *path)
{
    return tree_find(&worker->model->now, path->text);
}

/* Writes a checkpoint, and removes the one before. */
void act_rotate(struct worker *worker)
{
    struct path next;

    for (unsigned rounds = 1 + random_below(3); rounds && has_room(worker, 1); rounds--) {
        if (!write_new(worker, &next, ".ckpt"))
            return;
        struct path last = TAKE_AS(worker->checkpoint, next);
        if (exists(worker, &last))
            remove_name(worker, last.text);
        if (one_in(3))
            actor_pause();
    }
}

static bool make_directory(struct worker *worker, struct path *path, const char *dir)
{
    *path = unique_path(worker, dir, "");
    worker->began = sim_now;
    model_make(worker->model, path->text, S_IFDIR | 0755, &no_content);
    return ended(worker, sys_make(CLIENT, path->text, S_IFDIR | 0755, NULL), 0, false);
}

/* Makes a new tree of small files, which later actions may change while it is on its way. */
void act_unpack(struct worker *worker)
{
    struct path dirs[2];

    if (!has_room(worker, 12) || !make_directory(worker, &dirs[0], worker->model->top) ||
        !make_directory(worker, &dirs[1], dirs[0].text))
        return;
    for (unsigned files = 4 + random_below(3); files; files--) {
        struct path path = unique_path(worker, PICK(dirs).text, "");
        worker->began = sim_now;
        if (!write_once(worker, path.text, 16 + random_below(KIB)))
            return;
    }
}

/* Replaces the checkpoint by a directory, into which goes a file that is older than the removal. */
void act_take_name(struct worker *worker)
{
    struct model *model = worker->model;
    struct path file, dir = worker->checkpoint, moved = path_in(dir.text, "f");

    if (!has_room(worker, 2) || !exists(worker, &dir) || !write_new(worker, &file, ""))
        return;
    worker->checkpoint = (struct path){0};
    remove_name(worker, dir.text);
    if (exists(worker, &dir))
        return;
    model->pasts[model_make(model, dir.text, S_IFDIR | 0755, &no_content)]->fixed = true;
    if (!ended(worker, sys_make(CLIENT, dir.text, S_IFDIR | 0755, NULL), 0, false))
        return;
    model_rename(model, file.text, moved.text, false);
    ended(worker, sys_rename(CLIENT, file.text, moved.text, 0), 0, false);
}

/* The origin refuses a file. Once a barrier has said so, the checkpoint can be removed. */
void act_exceed_quota(struct worker *worker)
{
    struct host *host = worker->model->host;
    struct path file, old = worker->checkpoint;

    if (host->over_quota || !setup.roomy || !has_room(worker, 1) || !exists(worker, &old) ||
        !sys_sync(CLIENT, worker->model->top).ok || TAKE_AS(host->over_quota, true))
        return;
    bool early = one_in(2), written = write_new(worker, &file, OVER_QUOTA);
    if (written && early) {
        worker->checkpoint = file;
        remove_name(worker, old.text);
    }
    if (written)
        REQUIRE(sys_sync(CLIENT, worker->model->top).failures, "4 (barrier)",
                "a barrier succeeds, though the origin refuses %s", file.text);
    if (written && early) {
        act_task(worker);
        act_rotate(worker);
        actor_pause();
    } else if (written) {
        worker->began = sim_now;
        remove_name(worker, old.text);
        sys_sync(CLIENT, worker->model->top);
        NOTE(quota_freed);
        REQUIRE(setup.error_odds || !shown_find(old.text), "10 (quota)",
                "the removal of %s waits for a file whose failure was reported", old.text);
    }
    host->over_quota = false;
}

/* Changes a file again and again, each time before its delay is over. */
void act_steady(struct worker *worker)
{
    struct model *model = worker->model;
    struct path path = unique_path(worker, model->top, "");
    int flags = O_WRONLY | O_CREAT | (one_in(2) ? O_APPEND : 0);
    int64_t delay = setup.flush_delay, began = sim_now, closed_at[STEADY_WRITES];
    unsigned versions[STEADY_WRITES];

    if (!setup.roomy || delay < SECOND || delay > 5 * SECOND)
        return;
    for (unsigned i = 0; i < STEADY_WRITES; i++) {
        worker->began = sim_now;
        unsigned inode = write_with(worker, path.text, flags, 16);
        if (!inode)
            return;
        closed_at[i] = sim_now;
        versions[i] = model->now.inodes[inode].version;
        thread_sleep(delay / 4 + (int64_t)random_below(delay / 2));
        for (unsigned k = 0; k <= i && model->host->troubled_at < began; k++) {
            if (sim_now - closed_at[k] < MOST_DELAYS * delay)
                break;
            NOTE(steady_checked);
            REQUIRE(model->pasts[inode]->delivered >= versions[k], "4 (six delays)",
                    "%s keeps changing, and does not leave", path.text);
        }
    }
}
