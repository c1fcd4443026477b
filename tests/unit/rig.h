/* A real stage over the scripted origin, with no mount, no threads and no clock. Time passes, and
 * an op at the origin runs, only when the test says so. The link replaces the calls that
 * tests/meson.build lists.
 */
#pragma once

#include <fcntl.h>

#include "stage/ops/ops.h"
#include "stage/stage.h"
#include "tests/unit/scripted_origin.h"
#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/units.h"

#define DELAY (100 * SECOND) /* the flush delay, to which jitter adds up to a quarter */
#define PAST_DELAY (DELAY / 4 * 5 + SECOND)
#define CACHE_SIZE (2 * MIB)

extern struct stage *stage;

int rig_setup(void **state);
int rig_teardown(void **state);
#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_setup, rig_teardown)

/* Opens the stage with the text of a rules file. */
void start(const char *rules);
/* Drops the stage and its jobs as a kill would, and opens its state again. */
void crash(void);

/* Ops that have started are named as `status` shows them: "write d/f". Any start of a name matches.
 * These calls first fire the timers that are due, and run all jobs but ops. */

unsigned started(const char *op);
/* Runs the oldest such op to its end. */
void finish(const char *op);
/* Runs ops until none is left. No time passes. */
void finish_all(void);
/* Lets time pass, while ops stay as they are; or while each ends at once. */
void pass_time(int64_t span);
void run_for(int64_t span);
/* Has `action` run once, when the next archive has all its members but is not yet closed. */
void at_end_of_archive(void (*action)(void));

/* Calls */

struct test_call {
    struct call call;
    bool resumed;
};

/* The calls that follow are those of a new task, until it is ended. */
void task_begin(void);
struct barrier *task_end(void);
struct test_call call_new(void);
/* Whether the parked call has been resumed since this was last asked. */
bool resumed(struct test_call *call);
/* Runs ops, and lets time pass, only as far as the parked call needs. */
void await(struct test_call *call);

/* The result of an op_ function, with the arguments after its call. */
#define CALL(op, ...)                                                                              \
    ({                                                                                             \
        struct test_call call_ = call_new();                                                       \
        ssize_t rc_;                                                                               \
        while ((rc_ = op(stage, &call_.call, __VA_ARGS__)) == PARKED)                              \
            await(&call_);                                                                         \
        call_finish(stage, &call_.call);                                                           \
        rc_;                                                                                       \
    })

/* These are by path, and must succeed. */
struct stat here_stat(const char *path);
struct handle *here_open(const char *path, int flags);
void here_close(struct handle *handle);
void here_pwrite(struct handle *handle, const char *text, uint64_t offset);
void here_append_many(struct handle *handle, char byte, size_t size);
void here_write(const char *path, const char *text);
void here_mkdir(const char *path);
void here_link(const char *from, const char *to);
void here_rename(const char *from, const char *to);
void here_remove(const char *path);
void here_change(const char *path, struct change change);
/* These last until the next such call. */
const char *here_text(const char *path);
const char *numbered(int number);

/* Barriers */

struct barrier *sync_of(const char *path);
/* That of a task which has changed just this file. */
struct barrier *task_end_of(const char *path);
bool ended(struct barrier *barrier);

struct verdict {
    int ok, passing, failed, kept;
    /* Of the first failure */
    char path[128], error[256];
    int conflict;
};

/* Frees the barrier, ended or not. */
struct verdict verdict_of(struct barrier *barrier);
/* Syncs everything, with as much time as that takes. */
struct verdict sync_all(void);

#define assert_there(path, text)                                                                   \
    (assert_non_null(there_text(path)), assert_string_equal(there_text(path), text))
#define assert_not_there(path) assert_null(there_version(path))
#define assert_unflushed(count) assert_int_equal(stage_unflushed(stage).entries, count)
