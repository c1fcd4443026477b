/* The fake kernel: system calls by path, made of the requests that FUSE would send. They block the
 * calling thread, and return a negative errno. It caches no names and no pages.
 */
#pragma once

#include "tests/sim/sim.h"

#define MOST_REFERENCES 64

/* A process. It dies with its host's daemon. */
struct client {
    struct host *host;
    pid_t pid;
    struct task *task;
    int64_t task_began;
    uint64_t references[MOST_REFERENCES];
    unsigned reference_count;
};

struct file {
    struct host *host;
    uint64_t ino;
    int flags;
    struct opening opening;
};

struct listing {
    char names[256][64];
    unsigned count, room;
    off_t next;
};

/* How a barrier has ended. */
struct verdict {
    bool ok;
    unsigned conflicts, failures; /* without conflicts, and the markers that they withhold */
};

void kernel_attach(struct stage *stage);
pid_t kernel_parent_of(pid_t pid);
struct client client_new(struct host *host);
/* Gives back some of the references that lookups have taken, or all. */
void client_forget(struct client *client, bool all);

int sys_stat(struct client *client, const char *path, struct stat *st);
int sys_list(struct client *client, const char *path, struct listing *listing);
int sys_readlink(struct client *client, const char *path, char **target);
int sys_make(struct client *client, const char *path, uint32_t mode, const char *target);
int sys_link(struct client *client, const char *from, const char *to);
int sys_remove(struct client *client, const char *path, bool directory);
int sys_rename(struct client *client, const char *from, const char *to, unsigned flags);
int sys_setattr(struct client *client, const char *path, struct change change);
/* Of an attribute with one byte; 0 stands for none. */
int sys_getxattr(struct client *client, const char *path, const char *name, char *value);
int sys_setxattr(struct client *client, const char *path, const char *name, char value);
int sys_fsync_path(struct client *client, const char *path);

/* A new file gets the mode 0644. */
int sys_open(struct client *client, const char *path, int flags, struct file **file);
/* Frees the file, also after an error. The stage may hear of it later. */
int sys_close(struct client *client, struct file *file);
ssize_t sys_read(struct client *client, struct file *file, char *buffer, size_t size,
                 uint64_t offset);
int sys_write(struct client *client, struct file *file, const char *bytes, size_t size,
              uint64_t offset);
int sys_truncate(struct client *client, struct file *file, uint64_t size);
int sys_punch(struct client *client, struct file *file, uint64_t offset, uint64_t size);
int sys_fsync(struct client *client, struct file *file);

struct verdict sys_sync(struct client *client, const char *path);
void sys_task_begin(struct client *client);
struct verdict sys_task_end(struct client *client);
