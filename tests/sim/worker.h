/* A process that works in a directory of its own. Each action changes the model's `next`, makes
 * the call, and then says how that has ended.
 */
#pragma once

#include "tests/sim/actors.h"
#include "tests/sim/model.h"

struct descriptor {
    struct file *file;
    unsigned inode;
};

struct path {
    char text[PATH_SIZE];
};

struct worker {
    struct actor actor;
    struct model *model;
    struct descriptor open[3];
    struct path checkpoint;
    unsigned serial;
    int64_t began;      /* the action */
    unsigned conflicts; /* that its host had logged by then */
};

#define CLIENT (&worker->actor.client)

/* worker.c */

const struct inode *inode_at(const struct worker *worker, const char *path);
/* A name of one of these types (0: any) that may be changed; with `top`, or else the top. */
const struct name *pick_name(const struct worker *worker, uint32_t type, bool top);
struct path path_in(const char *dir, const char *name);
struct path pick_path(const struct worker *worker, bool directory);
struct path unique_path(struct worker *worker, const char *dir, const char *ending);
uint64_t pick_size(void);
bool is_through(const struct worker *worker, const char *path);
/* A removal, and a new file under its name, wait for the files of other processes. So a barrier
 * over one hears of their conflicts. */
bool heard_of_conflict(const struct worker *worker, int rc);
/* Takes a call's result, which should be `expected`. One that has waited for the origin under
 * `through` may fail after it has happened. Returns whether it has succeeded. */
bool ended(struct worker *worker, int rc, int expected, bool through);
/* Begins one, or ends it. */
void act_task(struct worker *worker);
void set_mtime(struct worker *worker, const char *path);
void remove_name(struct worker *worker, const char *path);

/* worker_files.c */

void close_all(struct worker *worker);
/* Each opens a file, writes to it and closes it. Returns its inode if all went well. */
unsigned write_with(struct worker *worker, const char *path, int flags, uint64_t size);
unsigned write_once(struct worker *worker, const char *path, uint64_t size);
void act_use(struct worker *worker);
void act_close(struct worker *worker);
void act_open(struct worker *worker);
void act_edit(struct worker *worker);
void act_log(struct worker *worker);
void act_pack(struct worker *worker);
void act_marker(struct worker *worker);
void act_brief(struct worker *worker);

/* worker_jobs.c */

void act_rotate(struct worker *worker);
void act_unpack(struct worker *worker);
void act_take_name(struct worker *worker);
void act_exceed_quota(struct worker *worker);
void act_steady(struct worker *worker);
