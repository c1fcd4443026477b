/* Names the files that are still open for writing, and the processes that have them. Only /proc is
 * read, since their mount may be dead or hung.
 */
#include "daemon/control/control.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <string.h>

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
    auto_free char *info = read_proc(pid, name), *table = read_proc(pid, "mountinfo");
    long mount = field(info, "mnt_id:", 10);

    if ((field(info, "flags:", 8) & O_ACCMODE) == O_RDONLY)
        return false;
    for (char *rest = table, *line; (line = strsep(&rest, "\n"));)
        if (strtol(line, NULL, 10) == mount)
            return strstr(line, " - fuse.stagefs ");
    return true;
}

/* In a detached mount, a link leads from that mount's root. */
static bool leads_to(const char *target, const char *mountpoint, const char *path)
{
    auto_free char *whole = text_format("%s/%s", mountpoint, path);

    return !strcmp(target, whole) || !strcmp(target + 1, path);
}

static void note_descriptor(json_t *writers, const char *mountpoint, const char *link)
{
    static const char mark[] = " (deleted)";
    long pid = strtol(link + strlen("/proc/"), NULL, 10);
    char target[PATH_MAX] = "";
    ssize_t length = readlink(link, target, sizeof target - 1);
    json_t *writer;
    size_t index;

    if (*target != '/')
        return;
    if (length > (ssize_t)strlen(mark) && !strcmp(target + length - strlen(mark), mark))
        target[length - strlen(mark)] = 0;
    json_array_foreach(writers, index, writer)
    {
        auto_free char *path = message_text(writer, "path");
        if (message_number(writer, "pid") || !leads_to(target, mountpoint, path) ||
            !writes_to_mount(pid, path_name(link)))
            continue;
        auto_free char *command = read_proc(pid, "comm");
        command[strcspn(command, "\n")] = 0;
        json_object_set_new(writer, "pid", json_integer(pid));
        json_object_set_new(writer, "command", text_json(command));
    }
}

json_t *writers_find(struct stage *stage, const char *mountpoint)
{
    json_auto_t *pending = stage_outlived(stage) ? stage_pending(stage) : NULL;
    json_t *writers = must(json_array()), *change;
    glob_t links = {0};
    size_t index;

    json_array_foreach(pending, index, change)
    {
        json_t *path = json_object_get(change, "path");
        if (json_is_true(json_object_get(change, "open")) && json_is_string(path) &&
            json_array_size(writers) < MOST_WRITERS)
            json_array_append_new(writers, json_pack("{sO}", "path", path));
    }
    if (json_array_size(writers) && mountpoint)
        glob("/proc/[0-9]*/fd/*", 0, NULL, &links);
    for (size_t i = 0; i < links.gl_pathc; i++)
        note_descriptor(writers, mountpoint, links.gl_pathv[i]);
    globfree(&links);
    return writers;
}

struct why writers_describe(const json_t *writer)
{
    auto_free char *path = message_text(writer, "path"), *command = message_text(writer, "command");
    struct why text;

    if (command)
        why_set(&text, 0, "%s is still open for writing in process %lld (%s)", path,
                (long long)message_number(writer, "pid"), command);
    else
        why_set(&text, 0, "%s is still open or mapped for writing", path);
    return text;
}

void writers_log(const json_t *writers, enum log_level level)
{
    const json_t *writer;
    size_t index;

    json_array_foreach(writers, index, writer) log_at(level, "%s", writers_describe(writer).text);
}
