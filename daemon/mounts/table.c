#include "daemon/mounts/mounts.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

/* One line of /proc/self/mountinfo. */
struct row {
    const char *id, *parent, *device, *root, *mountpoint, *type, *source;
};

/* Cuts off the next field, and undoes its octal escapes. */
static char *field(char **line)
{
    char *start = strsep(line, " "), *out = start;

    if (!start)
        return "";
    for (const char *in = start; *in; in++)
        if (*in == '\\' && strspn(in + 1, "01234567") >= 3) {
            *out++ = (char)strtol((char[]){in[1], in[2], in[3], 0}, NULL, 8);
            in += 3;
        } else {
            *out++ = *in;
        }
    *out = 0;
    return start;
}

/* Reads the rows whose mount point is `path` or above it; all of them for NULL. */
static size_t read_rows(const char *path, char **text, struct row **rows)
{
    size_t count = 0;

    if (file_load("/proc/self/mountinfo", 64 * MIB, text, NULL) < 0)
        return 0;
    for (char *rest = *text, *line; (line = strsep(&rest, "\n")) && *line;) {
        struct row row;
        row.id = field(&line);
        row.parent = field(&line);
        row.device = field(&line);
        row.root = field(&line);
        row.mountpoint = field(&line);
        if (path && !path_within(path + 1, row.mountpoint + 1))
            continue;
        while (line && strcmp(field(&line), "-") != 0)
            ;
        row.type = field(&line);
        row.source = field(&line);
        *rows = must(reallocarray(*rows, count + 1, sizeof row));
        (*rows)[count++] = row;
    }
    return count;
}

static bool describe(const struct row *row, const char *path, struct mount *mount)
{
    if (strcmp(row->type, MOUNT_TYPE) != 0)
        return false;
    const char *rest = path + strlen(row->mountpoint);
    auto_free char *inside = path_join(row->root + 1, rest + (*rest == '/'));
    char *colon;
    unsigned major = strtoul(row->device, &colon, 10);

    snprintf(mount->mountpoint, sizeof mount->mountpoint, "%s", row->mountpoint);
    snprintf(mount->state, sizeof mount->state, "%s", row->source);
    snprintf(mount->path, sizeof mount->path, "%s", inside);
    mount->top = !*rest;
    mount->device = makedev(major, strtoul(colon + 1, NULL, 10));
    return true;
}

/* Whether `row` is mounted directly on `below`; for NULL, on none of the rows. */
static bool stands_on(const struct row *row, const struct row *below, const struct row *rows,
                      size_t count)
{
    if (below)
        return row != below && !strcmp(row->parent, below->id);
    for (size_t i = 0; i < count; i++)
        if (&rows[i] != row && !strcmp(row->parent, rows[i].id))
            return false;
    return true;
}

bool mounts_holding(const char *resolved, struct mount *mount)
{
    auto_free char *text = NULL;
    auto_free struct row *rows = NULL;
    size_t count = read_rows(resolved, &text, &rows);
    const struct row *found = NULL;

    /* As a path walk does: at each level, enter the mount that comes first along the path. */
    for (size_t depth = 0; depth < count; depth++) {
        const struct row *next = NULL;
        for (size_t i = 0; i < count; i++)
            if (stands_on(&rows[i], found, rows, count) &&
                (!next || strlen(rows[i].mountpoint) < strlen(next->mountpoint)))
                next = &rows[i];
        if (!next)
            break;
        found = next;
    }
    return found && describe(found, resolved, mount);
}

unsigned mounts_each(void (*each)(void *context, const struct mount *mount), void *context)
{
    auto_free char *text = NULL;
    auto_free struct row *rows = NULL;
    size_t count = read_rows(NULL, &text, &rows);
    struct mount mount;
    unsigned found = 0;

    for (size_t i = 0; i < count; i++)
        if (describe(&rows[i], rows[i].mountpoint, &mount)) {
            each(context, &mount);
            found++;
        }
    return found;
}

char *path_of_link(const char *link)
{
    static const char mark[] = " (deleted)";
    char target[PATH_MAX];
    ssize_t length = readlink(link, target, sizeof target);

    if (length < 0)
        return NULL;
    char *path = must(strndup(target, length));
    ssize_t unmarked = length - (ssize_t)strlen(mark);
    if (unmarked > 0 && !strcmp(path + unmarked, mark) &&
        faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW) < 0)
        path[unmarked] = '\0';
    return path;
}

/* Unlike realpath(), O_PATH asks nothing of the filesystem that it ends on. */
static int resolve_existing(const char *path, char **resolved)
{
    auto_close int fd = open(path, O_PATH | O_CLOEXEC);

    if (fd < 0)
        return -errno;
    auto_free char *link = text_format("/proc/self/fd/%d", fd);
    *resolved = path_of_link(link);
    return *resolved ? 0 : -errno;
}

int path_resolve(const char *path, char **resolved)
{
    auto_free char *head = must(strdup(path)), *tail = must(strdup("")), *start = NULL;

    if (!*path)
        return -ENOENT;
    if (strlen(path) >= PATH_MAX)
        return -ENAMETOOLONG;
    for (int rc; (rc = resolve_existing(head, &start)) < 0;) {
        if (!strcmp(head, "/"))
            return rc;
        if (!strcmp(head, ".")) {
            start = getcwd(NULL, 0);
            if (!start)
                return -errno;
            break;
        }
        auto_free char *copy = must(strdup(head)), *old_tail = TAKE(tail), *old_head = TAKE(head);
        const char *name = basename(copy);
        if (!strcmp(name, ".."))
            return rc;
        tail = path_join(strcmp(name, ".") ? name : "", old_tail);
        head = must(strdup(dirname(old_head)));
    }
    if (!start || *start != '/')
        return -ENOTDIR; /* a pipe or socket under /proc */
    *resolved = text_format("%s%s%s", start, start[1] && *tail ? "/" : "", tail);
    return 0;
}

int mounts_find(const char *path, struct mount *mount, struct why *why)
{
    auto_free char *resolved = NULL;
    int rc = path_resolve(path, &resolved);

    if (rc < 0)
        return why_set(why, rc, "cannot find %s: %s", path, strerror(-rc));
    if (!mounts_holding(resolved, mount))
        return why_set(why, -ENODEV,
                       "%s is not in a stagefs mount; 'stagefs list' shows the mounts", resolved);
    return 0;
}
