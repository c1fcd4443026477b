#include "tests/sim/kernel.h"

#include <fcntl.h>
#include <stdio.h>

#define ROOT_INO 1
#define LATEST_RELEASE (20 * MILLISECOND)

struct request {
    struct call call;
    bool resumed, waiting;
};

static void resume(struct call *call)
{
    CONTAINER(call, struct request, call)->resumed = true;
    thread_wake(call);
}

/* Returns whether to make the call again. */
static bool await(struct request *request, ssize_t rc)
{
    struct host *host = thread_host();

    if (rc != PARKED) {
        host->waiting -= request->waiting;
        if (request->waiting && rc < 0)
            host->reported_at = sim_now;
        return false;
    }
    if (request->call.barrier && !TAKE_AS(request->waiting, true))
        host->waiting++;
    if (!TAKE_AS(request->call.resume, resume))
        return true;
    NOTE(call_parked);
    while (!TAKE_AS(request->resumed, false))
        thread_wait(&request->call, FOREVER);
    return true;
}

/* Sends one request: calls `op` with the stage, a call and the other arguments. */
#define SEND(client, op, ...)                                                                      \
    ({                                                                                             \
        struct request request = {{.pid = (client)->pid, .began = clock_now()}};                   \
        __typeof__(op(NULL, NULL, __VA_ARGS__)) answer;                                            \
        while (await(&request, answer = op((client)->host->stage, &request.call, __VA_ARGS__)))    \
            ;                                                                                      \
        call_finish((client)->host->stage, &request.call);                                         \
        answer;                                                                                    \
    })

/* After ESTALE, the kernel walks the path once more. */
#define TWICE(attempt)                                                                             \
    ({                                                                                             \
        int first = (attempt);                                                                     \
        first == -ESTALE ? (NOTE(retry_on_estale), (attempt)) : first;                             \
    })

/* Puts a call that changes something into the trace. */
#define TRACED(call, ...)                                                                          \
    ({                                                                                             \
        event(__VA_ARGS__);                                                                        \
        int result = (call);                                                                       \
        event("= %s", result ? strerror(-result) : "ok");                                          \
        result;                                                                                    \
    })

static void drop_attributes(void *context, uint64_t ino)
{
}

static void drop_name(void *context, uint64_t dir, const char *name)
{
    thread_sleep((int64_t)random_below(MILLISECOND));
}

/* Waits for the closes that are on their way now. */
static void drain(void *context)
{
    const struct host *host = context;

    while (host->releases)
        thread_sleep(MILLISECOND);
}

void kernel_attach(struct stage *stage)
{
    stage_attach(stage, &(struct kernel){drop_attributes, drop_name, drain, thread_host()});
}

/* A client's pid is odd, and the one below it is its parent's, which is what a task registers. */
pid_t kernel_parent_of(pid_t pid)
{
    return pid % 2 ? pid - 1 : 1;
}

static pid_t new_pid(void)
{
    static pid_t last = 101;

    return last += 2;
}

struct client client_new(struct host *host)
{
    return (struct client){host, new_pid()};
}

void client_forget(struct client *client, bool all)
{
    unsigned keep = all ? 0 : random_below(MOST_REFERENCES / 4);

    while (client->reference_count > keep)
        op_forget(client->host->stage, client->references[--client->reference_count], 1);
}

static int keep(struct client *client, int rc, const struct found *found)
{
    if (!rc && client->reference_count == MOST_REFERENCES) {
        uint64_t oldest = client->references[0];
        memmove(client->references, client->references + 1,
                --client->reference_count * sizeof oldest);
        op_forget(client->host->stage, oldest, 1);
    }
    if (!rc)
        client->references[client->reference_count++] = found->st.st_ino;
    return rc;
}

/* The end of a path. */
struct walk {
    uint64_t dir, ino; /* the second is 0 if the name is free */
    const char *name;
    struct found found;
};

static int walk_to(struct client *client, const char *path, struct walk *walk)
{
    auto_free char *copy = must(strdup(path));

    *walk = (struct walk){.ino = ROOT_INO, .name = path_name(path), .found.st.st_mode = S_IFDIR};
    for (char *rest = copy, *name; (name = strsep(&rest, "/"));) {
        if (!walk->ino || !S_ISDIR(walk->found.st.st_mode))
            return walk->ino ? -ENOTDIR : -ENOENT;
        walk->dir = walk->ino;
        int rc = keep(client, SEND(client, op_lookup, walk->dir, name, &walk->found), &walk->found);
        if (rc && rc != -ENOENT)
            return rc;
        walk->ino = rc ? 0 : walk->found.st.st_ino;
    }
    return 0;
}

static int find(struct client *client, const char *path, struct walk *walk)
{
    int rc = walk_to(client, path, walk);

    return rc ? rc : walk->ino ? 0 : -ENOENT;
}

static int find_free(struct client *client, const char *path, struct walk *walk)
{
    int rc = walk_to(client, path, walk);

    return rc ? rc : walk->ino ? -EEXIST : 0;
}

int sys_stat(struct client *client, const char *path, struct stat *st)
{
    struct walk at;
    int rc = TWICE(find(client, path, &at) ?: SEND(client, op_getattr, at.ino, &at.found));

    *st = at.found.st;
    return rc;
}

/* Takes a few names for each request, so that a listing goes on from an offset. */
static bool take_name(void *context, const char *name, uint64_t ino, uint32_t type, off_t next)
{
    struct listing *listing = context;

    if (!listing->room--)
        return false;
    listing->next = next;
    REQUIRE(listing->count < COUNT(listing->names), "1 (POSIX)", "a listing does not end");
    if (strcmp(name, ".") && strcmp(name, ".."))
        snprintf(listing->names[listing->count++], sizeof listing->names[0], "%s", name);
    return true;
}

int sys_list(struct client *client, const char *path, struct listing *listing)
{
    struct walk at;
    int rc = TWICE(find(client, path, &at));
    struct reader *reader = rc ? NULL : op_opendir(client->host->stage, at.ino);

    if (!reader)
        return rc ? rc : -ESTALE;
    listing->count = 0;
    listing->next = 0;
    for (off_t offset = -1; !rc && listing->next != offset;) {
        offset = listing->next;
        listing->room = 1 + random_below(16);
        rc = SEND(client, op_readdir, reader, offset, take_name, listing);
    }
    op_closedir(client->host->stage, reader);
    return rc;
}

int sys_readlink(struct client *client, const char *path, char **target)
{
    struct walk at;

    return TWICE(find(client, path, &at) ?: SEND(client, op_readlink, at.ino, target));
}

int sys_make(struct client *client, const char *path, uint32_t mode, const char *target)
{
    const struct making making = {.mode = mode, .target = target};
    struct walk at;

    return TRACED(
        TWICE(find_free(client, path, &at)
                  ?: keep(client, SEND(client, op_make, at.dir, at.name, &making, &at.found),
                          &at.found)),
        "make %s, mode %o", path, mode);
}

static int try_link(struct client *client, const char *from, const char *to)
{
    struct walk old, at;
    int rc = find(client, from, &old) ?: find_free(client, to, &at);

    return rc
               ?: keep(client, SEND(client, op_link, old.ino, at.dir, at.name, &at.found),
                       &at.found);
}

int sys_link(struct client *client, const char *from, const char *to)
{
    return TRACED(TWICE(try_link(client, from, to)), "link %s to %s", from, to);
}

int sys_remove(struct client *client, const char *path, bool directory)
{
    struct walk at;

    return TRACED(
        TWICE(find(client, path, &at) ?: SEND(client, op_remove, at.dir, at.name, directory)),
        "remove %s", path);
}

static int try_rename(struct client *client, const char *from, const char *to, unsigned flags)
{
    struct walk old, at;
    int rc = find(client, from, &old) ?: walk_to(client, to, &at);

    if (rc || old.ino == at.ino)
        return rc;
    return SEND(client, op_rename, old.dir, old.name, at.dir, at.name, flags);
}

int sys_rename(struct client *client, const char *from, const char *to, unsigned flags)
{
    return TRACED(TWICE(try_rename(client, from, to, flags)), "%s %s to %s",
                  flags & RENAME_EXCHANGE ? "exchange" : "rename", from, to);
}

int sys_setattr(struct client *client, const char *path, struct change change)
{
    struct walk at;

    return TRACED(
        TWICE(find(client, path, &at) ?: SEND(client, op_setattr, at.ino, &change, &at.found)),
        "setattr %s: set %#x, mode %o, size %d", path, change.set, change.mode, (int)change.size);
}

int sys_getxattr(struct client *client, const char *path, const char *name, char *value)
{
    auto_free char *bytes = NULL;
    struct walk at;
    int rc = TWICE(find(client, path, &at) ?: SEND(client, op_getxattr, at.ino, name, &bytes));

    *value = rc > 0 && bytes ? bytes[0] : '\0';
    return rc > 0 || rc == -ENODATA ? 0 : rc;
}

int sys_setxattr(struct client *client, const char *path, const char *name, char value)
{
    struct walk at;

    return TRACED(
        TWICE(find(client, path, &at)
                  ?: SEND(client, op_setxattr, at.ino, name, value ? &value : NULL, 1, 0)),
        "setxattr %s to %d", path, value);
}

static int try_open(struct client *client, const char *path, struct file *file)
{
    const struct making making = {.mode = S_IFREG | 0644, .opening = &file->opening};
    struct walk at;
    int rc = walk_to(client, path, &at);

    file->opening = (struct opening){.flags = file->flags};
    if (rc || (!at.ino && !(file->flags & O_CREAT)))
        return rc ? rc : -ENOENT;
    if (at.ino && file->flags & O_EXCL)
        return -EEXIST;
    if (at.ino) {
        file->opening.flags &= ~O_CREAT;
        rc = SEND(client, op_open, at.ino, &file->opening);
        client->reference_count -= !rc; /* the file takes over the lookup's */
    } else {
        rc = SEND(client, op_make, at.dir, at.name, &making, &at.found);
    }
    file->ino = at.found.st.st_ino;
    return rc;
}

int sys_open(struct client *client, const char *path, int flags, struct file **file)
{
    auto_free struct file *opened = NEW(struct file);

    *opened = (struct file){.host = client->host, .flags = flags};
    event("open %s%s%s%s%s", path, flags & O_ACCMODE ? " to write" : "",
          flags & O_CREAT ? ", create" : "", flags & O_EXCL ? ", exclusive" : "",
          flags & O_TRUNC ? ", truncate" : "");
    int rc = TWICE(try_open(client, path, opened));
    event("= %s, inode %d", rc ? strerror(-rc) : "ok", (int)opened->ino);
    if (!rc)
        *file = TAKE(opened);
    return rc;
}

static void release(struct file *file)
{
    event("release %d", (int)file->ino);
    op_release(file->host->stage, file->opening.handle);
    op_forget(file->host->stage, file->ino, 1);
    file->host->releases--;
    free(file);
}

static void release_late(void *file)
{
    NOTE(late_release);
    thread_sleep((int64_t)random_below(LATEST_RELEASE));
    release(file);
}

static void begin_barrier(struct host *host)
{
    host->barriers++;
    host->barriers_begun++;
}

int sys_close(struct client *client, struct file *file)
{
    int rc = 0;

    if (file->opening.flush)
        rc = TRACED(SEND(client, op_flush, file->opening.handle), "flush %d", (int)file->ino);
    file->host->releases++;
    if (one_in(3))
        thread_spawn(file->host, "kernel", release_late, file);
    else
        release(file);
    return rc;
}

ssize_t sys_read(struct client *client, struct file *file, char *buffer, size_t size,
                 uint64_t offset)
{
    ssize_t n = SEND(client, op_read, file->opening.handle, buffer, size, offset);

    event("read %d: %zu at %d = %zd", (int)file->ino, size, (int)offset, n);
    return n;
}

static void take_answer(void *context)
{
    thread_switch();
}

int sys_write(struct client *client, struct file *file, const char *bytes, size_t size,
              uint64_t offset)
{
    event("write %d: %zu at %d", (int)file->ino, size, (int)offset);
    ssize_t n = SEND(client, op_write, file->opening.handle, bytes, size, offset);
    event("= %s", n < 0 ? strerror((int)-n) : "ok");
    if (n < 0)
        return (int)n;
    REQUIRE((size_t)n == size, "1 (POSIX)", "a write is cut short");
    op_written(file->opening.handle, size, take_answer, NULL);
    return 0;
}

int sys_truncate(struct client *client, struct file *file, uint64_t size)
{
    const struct change change = {.set = CHANGE_SIZE, .size = size};
    struct found found;

    return TRACED(SEND(client, op_setattr, file->ino, &change, &found), "truncate %d to %d",
                  (int)file->ino, (int)size);
}

int sys_punch(struct client *client, struct file *file, uint64_t offset, uint64_t size)
{
    const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;

    return TRACED(SEND(client, op_fallocate, file->opening.handle, mode, offset, size),
                  "punch %d: %d at %d", (int)file->ino, (int)size, (int)offset);
}

static int fsync_inode(struct client *client, uint64_t ino)
{
    begin_barrier(client->host);
    int rc = TRACED(SEND(client, op_fsync, ino), "fsync %d", (int)ino);
    client->host->barriers--;
    return rc;
}

int sys_fsync(struct client *client, struct file *file)
{
    return fsync_inode(client, file->ino);
}

int sys_fsync_path(struct client *client, const char *path)
{
    struct walk at;

    event("open %s for fsync", path);
    return TWICE(find(client, path, &at)) ?: fsync_inode(client, at.ino);
}

static struct verdict end_barrier(struct host *host, struct barrier *barrier)
{
    host->waiting++;
    barrier_wait(barrier, FOREVER, NULL, NULL);
    json_t *result = barrier_finish(barrier), *failure;
    struct verdict verdict = {.ok = json_is_true(json_object_get(result, "ok"))};
    size_t i;

    json_array_foreach(json_object_get(result, "failures"), i, failure)
    {
        bool conflict = json_is_true(json_object_get(failure, "conflict"));
        verdict.conflicts += conflict;
        const char *error = json_string_value(json_object_get(failure, "error"));
        verdict.failures += !conflict && !(host->conflicts_logged && strstr(error, "withheld"));
        event("= %s: %s", json_string_value(json_object_get(failure, "path")), error);
    }
    event("= %s", verdict.ok ? "ok" : "failed");
    REQUIRE(verdict.ok == !i, "4 (barrier)", "a barrier's result disagrees with its failures");
    json_decref(result);
    host->barriers--;
    host->waiting--;
    if (verdict.failures)
        host->reported_at = sim_now;
    host->conflicts_reported += verdict.conflicts;
    tally->rare[RARE_conflict_reported] += verdict.conflicts;
    tally->rare[RARE_barrier_failed] += !!verdict.failures;
    return verdict;
}

struct verdict sys_sync(struct client *client, const char *path)
{
    event("sync %s", path);
    begin_barrier(client->host);
    return end_barrier(client->host, stage_sync(client->host->stage, path, BARRIER_ALL));
}

void sys_task_begin(struct client *client)
{
    event("task begins");
    client->pid = new_pid();
    client->task_began = sim_now;
    client->task = stage_task_begin(client->host->stage, kernel_parent_of(client->pid), NULL, 0);
}

struct verdict sys_task_end(struct client *client)
{
    event("task ends");
    client->pid = new_pid();
    begin_barrier(client->host);
    return end_barrier(client->host, stage_task_end(TAKE(client->task)));
}
