/* What the kernel and the daemon would ask of the rig's stage. */
#include <stdio.h>
#include <string.h>

#include "cache/entry.h"
#include "stage/flush/internal.h"
#include "tests/unit/rig.h"
#include "util/text.h"

#define PIECE (64 * KIB)

/* A crash leaves handles open. This shows leak checkers so. */
static struct handle *volatile handles[8192];
static size_t handle_count;

static void resume(struct call *call)
{
    CONTAINER(call, struct test_call, call)->resumed = true;
}

static struct task *task;

void task_begin(void)
{
    task = stage_task_begin(stage, getpid(), NULL, 0);
}

struct barrier *task_end(void)
{
    return stage_task_end(TAKE(task));
}

struct test_call call_new(void)
{
    return (struct test_call){{.resume = resume,
                               .uid = geteuid(),
                               .gid = getegid(),
                               .began = clock_now(),
                               .task = task ? task->number : 0,
                               .task_known = true}};
}

static uint64_t parent_of(const char *path)
{
    const char *name = path_name(path);
    auto_free char *dir = must(strndup(path, name == path ? 0 : name - path - 1));

    return *dir ? here_stat(dir).st_ino : ROOT;
}

struct stat here_stat(const char *path)
{
    uint64_t dir = parent_of(path);
    struct found found;

    assert_int_equal(CALL(op_lookup, dir, path_name(path), &found), 0);
    return found.st;
}

/* As the kernel does, it looks a name up before it makes it. */
static bool exists(const char *path)
{
    uint64_t dir = parent_of(path);
    struct found found = {0};

    return !CALL(op_lookup, dir, path_name(path), &found) && found.st.st_ino;
}

static void make(const char *path, struct making making)
{
    uint64_t dir = parent_of(path);
    struct found found;

    assert_int_equal(CALL(op_make, dir, path_name(path), &making, &found), 0);
}

struct handle *here_open(const char *path, int flags)
{
    struct opening opening = {flags};

    if (flags & O_CREAT && !exists(path)) {
        make(path, (struct making){S_IFREG | 0644, .opening = &opening});
    } else {
        uint64_t ino = here_stat(path).st_ino;
        assert_int_equal(CALL(op_open, ino, &opening), 0);
    }
    assert_true(handle_count < COUNT(handles));
    return handles[handle_count++] = opening.handle;
}

void here_close(struct handle *handle)
{
    op_release(stage, handle);
}

void here_pwrite(struct handle *handle, const char *text, uint64_t offset)
{
    assert_int_equal(CALL(op_write, handle, text, strlen(text), offset), strlen(text));
}

void here_append_many(struct handle *handle, char byte, size_t size)
{
    static char piece[PIECE + 1];

    memset(piece, byte, PIECE);
    for (size_t done = 0; done < size; done += PIECE)
        here_pwrite(handle, piece, AT_END);
}

void here_write(const char *path, const char *text)
{
    struct handle *handle = here_open(path, O_WRONLY | O_CREAT | O_TRUNC);

    here_pwrite(handle, text, 0);
    here_close(handle);
}

void here_mkdir(const char *path)
{
    assert_false(exists(path));
    make(path, (struct making){S_IFDIR | 0755});
}

void here_link(const char *from, const char *to)
{
    uint64_t ino = here_stat(from).st_ino, dir = parent_of(to);
    struct found found;

    assert_false(exists(to));
    assert_int_equal(CALL(op_link, ino, dir, path_name(to), &found), 0);
}

void here_rename(const char *from, const char *to)
{
    uint64_t dir = parent_of(from), new_dir = parent_of(to);

    assert_true(exists(from));
    exists(to);
    assert_int_equal(CALL(op_rename, dir, path_name(from), new_dir, path_name(to), 0), 0);
}

void here_remove(const char *path)
{
    bool directory = S_ISDIR(here_stat(path).st_mode);
    uint64_t dir = parent_of(path);

    assert_int_equal(CALL(op_remove, dir, path_name(path), directory), 0);
}

void here_change(const char *path, struct change change)
{
    uint64_t ino = here_stat(path).st_ino;
    struct found found;

    assert_int_equal(CALL(op_setattr, ino, &change, &found), 0);
}

const char *here_text(const char *path)
{
    static char text[256];
    struct handle *handle = here_open(path, O_RDONLY);
    ssize_t size = CALL(op_read, handle, text, sizeof text - 1, 0);

    assert_true(size >= 0);
    text[size] = 0;
    here_close(handle);
    return text;
}

const char *numbered(int number)
{
    static char name[16];

    snprintf(name, sizeof name, "n%03d", number);
    return name;
}

struct barrier *sync_of(const char *path)
{
    return stage_sync(stage, path, BARRIER_ALL);
}

struct barrier *task_end_of(const char *path)
{
    uint64_t ino = here_stat(path).st_ino;

    return stage_task_end(stage_task_begin(stage, getpid(), &ino, 1));
}

struct verdict verdict_of(struct barrier *barrier)
{
    json_auto_t *result = barrier_finish(barrier);
    const char *path = "", *error = "";
    struct verdict verdict = {0};

    assert_int_equal(json_unpack(result, "{sb sb si s{si}}", "ok", &verdict.ok, "passing",
                                 &verdict.passing, "failed", &verdict.failed, "kept", "entries",
                                 &verdict.kept),
                     0);
    if (verdict.failed)
        assert_int_equal(json_unpack(result, "{s[{ss ss sb}]}", "failures", "path", &path, "error",
                                     &error, "conflict", &verdict.conflict),
                         0);
    snprintf(verdict.path, sizeof verdict.path, "%s", path);
    snprintf(verdict.error, sizeof verdict.error, "%s", error);
    return verdict;
}
