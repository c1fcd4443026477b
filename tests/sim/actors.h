/* The programs that run in a simulation. Each keeps its model across crashes, and its `run` is
 * started again on a new thread after each.
 */
#pragma once

#include "cache/cache.h"
#include "tests/sim/kernel.h"
#include "tests/sim/store.h"

#define SHARED_DIR "s"
#define RIVALS_DIR "r"
#define INPUTS_DIR "i"
#define CROWD_DIR "c"
#define GROWERS_DIR "g"

struct actor {
    struct client client;
    unsigned steps;                      /* that are left */
    void (*restart)(struct actor *);     /* the daemon is new, and all files are closed */
    void (*step)(struct actor *);        /* one random action */
    void (*stop)(struct actor *);        /* closes what is open */
    void (*after_delay)(struct actor *); /* checks, once all should have left by itself */
    void (*after_sync)(struct actor *);  /* and after the last barrier */
};

/* worker.c: does anything, in a directory of its own */
struct actor *worker_new(struct host *host, const char *top);

/* sharer.c: one on each host, which all use the same few files and one log */
void shared_init(void);
struct actor *sharer_new(struct host *host);
/* One change by a program at the origin itself. */
void shared_change_directly(void);
void shared_arrival(const char *path, const struct object *object);
void shared_name_freed(const char *path);
void shared_loss(const char *path, const struct object *object);

/* rival.c: one on each host, which all make the same new names */
struct actor *rival_new(struct host *host);
void rivals_arrival(const char *path, const struct object *object);

/* crowd.c: one on each host, which all fill the same new directories */
struct actor *crowd_new(struct host *host);
void crowd_arrival(const char *path, const struct object *object);

/* scanner.c: goes through a directory of inputs in order */
void inputs_init(void);
struct actor *scanner_new(struct host *host);

/* grower.c: one on each host, which all extend and overwrite the same files */
void growers_init(void);
struct actor *grower_new(struct host *host);
void growers_arrival(const char *path, const struct object *file);
/* An edit is about to write those bytes there. */
void growers_overwrite(const struct object *file, const char *bytes, struct range range);

/* Sleeps for a random time, from nothing to more than the flush delay. */
void actor_pause(void);
