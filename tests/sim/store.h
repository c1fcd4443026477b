/* What the fake origin holds: a table of paths and their objects. These calls take no time and
 * cannot fail. Each change is shown to the checks as it happens.
 */
#pragma once

#include "tests/sim/content.h"

struct object {
    struct version version;
    char *bytes; /* of a file, or a symlink's target */
    struct origin_xattrs xattrs;
    const struct host *author;   /* NULL: a direct writer */
    int64_t seen_at[MOST_HOSTS]; /* when each host was first told of it, or 0 */
    struct object *successor;    /* what a direct writer has made of it in place */
    mode_t opened_from;          /* a directory's mode, until its owner was given all rights */
    bool time_refused;           /* which is no failure for a directory */
    bool partial;                /* a change in place has not reached its end */
    bool found_partial;          /* by another host than its author */
    uint64_t firm;               /* how much of it no edit may change, but under `inplace` */
    bool appending;              /* who has its lock writes under O_APPEND */
    bool read_by[MOST_HOSTS];    /* from its start to its end */
    unsigned cuts;               /* appends that have not reached their end */
    const struct host *appender; /* holds its lock, */
    unsigned appender_crashes;   /* unless it has crashed since */
};

struct stored {
    char path[PATH_SIZE];
    struct object *object;
};

/* What the origin keeps of a time. */
int64_t store_time(int64_t time);

struct object *object_new(uint32_t mode);
void object_resize(struct object *object, uint64_t size);
void object_set(struct object *object, const struct origin_attrs *attrs);
/* The model's one extended attribute, or 0. */
#define XATTR_NAME "user.sim"
char object_xattr(const struct object *object);

struct object *store_find(const char *path);
bool store_has_parent(const char *path);
bool store_has_children(const char *path);
/* Steps through the paths below `top`. Start with NULL. */
const struct stored *store_next(const char *top, const struct stored *after);
/* Both replace what has the name. */
void store_link(const char *path, struct object *object);
void store_rename(const char *from, const char *to);
void store_unlink(const char *path);
/* Puts a file there, as a program at the origin would. */
struct object *store_write(const char *path, const struct content *content);

/* Whether the last name is that of a temporary, and whether any name is. */
bool is_temporary(const char *path);
bool is_hidden(const char *path);
bool is_child(const char *path, const char *dir);
/* Gives a path at or below `from` its place below `to`. */
void path_move(char path[PATH_SIZE], const char *from, const char *to);

/* origin.c */
struct origin *fake_origin_new(void);

/* origin_edit.c */
bool object_is_locked(const struct object *object);

/* The checks provide these. The calling thread's host is the one that has acted. */

/* The object has got this name, or has new bytes under it. */
void watch_arrival(const char *path, const struct object *object);
/* A file is about to be written under that hidden name. */
void watch_spill(const char *path);
void watch_name_freed(const char *path);
/* It is losing its last name that is not hidden. */
void watch_loss(const char *path, const struct object *object, bool replaced);
