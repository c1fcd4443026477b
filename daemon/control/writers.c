/* Names the files that are still open for writing, and the processes that have them. No request
 * goes to their mount, which may be dead or hung.
 */
#include "daemon/control/control.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_WRITERS 100

static char *read_proc(long pid, const char *name)
{
    auto_free char *path = text_format("/proc/%ld/%s", pid, name);
    char *text;

    return file_load(path, 16 * MIB, &text, NULL) < 0 ? must(strdup("")) : text;
}

static long field(const char *text, const char *label, int base)
{
    const char *at = strstr(text, label);

    return at ? strtol(at + strlen(label), NULL, base) : 0;
}

/* Whether a descriptor writes to a stagefs mount, or to one that has been detached. */
static bool writes_to_mount(long pid, const char *fd)
{
    auto_free char *name = text_format("fdinfo/%s", fd);
    auto_free char *info = read_proc(pid, name);
    long mount = field(info, "mnt_id:", 10);

    if ((field(info, "flags:", 8) & O_ACCMODE) == O_RDONLY)
        return false;
    auto_free char *table = read_proc(pid, "mountinfo");
    for (char *rest = table, *line; (line = strsep(&rest, "\n"));)
        if (strtol(line, NULL, 10) == mount)
            return strstr(line, " - fuse.stagefs ");
    return true;
}

/* The path in the mount that a descriptor's link would stand for. In a detached mount, a link leads
 * from that mount's root. */
static char *path_in_mount(const char *link, const char *mountpoint)
{
    static const char mark[] = " (deleted)";
    char target[PATH_MAX] = "";
    ssize_t length = readlink(link, target, sizeof target - 1);
    size_t above = strlen(mountpoint);

    if (*target != '/')
        return NULL;
    if (length > (ssize_t)strlen(mark) && !strcmp(target + length - strlen(mark), mark))
        target[length - strlen(mark)] = 0;
    bool attached = !strncmp(target, mountpoint, above) && target[above] == '/';
    return must(strdup(target + (attached ? above : 0) + 1));
}

static dev_t device_of(const char *link)
{
    struct statx st;

    return statx(AT_FDCWD, link, AT_STATX_DONT_SYNC, 0, &st) < 0
               ? 0
               : makedev(st.stx_dev_major, st.stx_dev_minor);
}

/* A state that records no device may have had any. */
static bool was_mounted_as(const json_t *identity, dev_t device)
{
    const json_t *devices = json_object_get(identity, "devices");

    for (size_t i = 0; i < json_array_size(devices); i++)
        if ((dev_t)json_integer_value(json_array_get(devices, i)) == device)
            return true;
    return !json_array_size(devices);
}

/* NULL if there are too many. */
static json_t *add_writer(json_t *writers, const char *path)
{
    size_t count = json_array_size(writers);

    if (count < MOST_WRITERS)
        json_array_append_new(writers, json_pack("{so}", "path", text_json(path)));
    return json_array_get(writers, count);
}

static json_t *writer_of(const json_t *writers, const char *path)
{
    for (size_t i = 0; i < json_array_size(writers); i++) {
        auto_free char *listed = message_text(json_array_get(writers, i), "path");
        if (!strcmp(listed, path))
            return json_array_get(writers, i);
    }
    return NULL;
}

static void note_descriptor(json_t *writers, const json_t *identity, dev_t device, const char *link)
{
    long pid = strtol(link + strlen("/proc/"), NULL, 10);
    auto_free char *mountpoint = message_text(identity, "mountpoint");
    auto_free char *path = path_in_mount(link, mountpoint);
    json_t *writer = path ? writer_of(writers, path) : NULL;

    if (!path || (!writer && !device) || message_number(writer, "pid") ||
        !writes_to_mount(pid, path_name(link)))
        return;
    dev_t found = device_of(link);
    /* A file is not pending if its writer has been quiet since the last flush. */
    if (!writer && found == device)
        writer = add_writer(writers, path);
    if (!writer || (found != device && !was_mounted_as(identity, found)))
        return;
    auto_free char *command = read_proc(pid, "comm");
    command[strcspn(command, "\n")] = 0;
    json_object_set_new(writer, "pid", json_integer(pid));
    json_object_set_new(writer, "command", text_json(command));
}

static json_t *add_processes(json_t *writers, const json_t *identity, dev_t device)
{
    glob_t links = {0};

    if (identity && (device || json_array_size(writers)))
        glob("/proc/[0-9]*/fd/*", 0, NULL, &links);
    for (size_t i = 0; i < links.gl_pathc; i++)
        note_descriptor(writers, identity, device, links.gl_pathv[i]);
    globfree(&links);
    return writers;
}

json_t *writers_find(struct stage *stage, const json_t *identity, dev_t device)
{
    json_t *writers = must(json_array()), *change;
    size_t index;

    if (!stage_outlived(stage))
        return writers;
    json_auto_t *pending = stage_pending(stage);
    json_array_foreach(pending, index, change)
    {
        auto_free char *path = message_text(change, "path");
        if (path && json_is_true(json_object_get(change, "open")))
            add_writer(writers, path);
    }
    return add_processes(writers, identity, device);
}

/* A read lease is refused while anybody has the body open for writing. */
static int note_body(void *writers, const struct stage_file *file)
{
    if (file->fd < 0)
        return 0;
    if (!fcntl(file->fd, F_SETLEASE, F_RDLCK))
        fcntl(file->fd, F_SETLEASE, F_UNLCK);
    else if (errno == EAGAIN)
        add_writer(writers, file->path);
    return 0;
}

json_t *writers_inspect(struct stage *stage, const json_t *identity)
{
    json_t *writers = must(json_array());

    stage_export(stage, note_body, writers);
    return add_processes(writers, identity, 0);
}

struct why writers_describe(const json_t *writer)
{
    auto_free char *path = message_text(writer, "path"), *command = message_text(writer, "command");
    struct why text;

    if (command)
        why_set(&text, 0, "%s is still open for writing in process %lld (%s)", path,
                (long long)message_number(writer, "pid"), command);
    else
        why_set(&text, 0,
                "%s may still be written: a process has it open or mapped, or its dead mount is "
                "still in use",
                path);
    return text;
}

void writers_log(const json_t *writers, enum log_level level)
{
    const json_t *writer;
    size_t index;

    json_array_foreach(writers, index, writer) log_at(level, "%s", writers_describe(writer).text);
}
