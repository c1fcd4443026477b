/* A user's directory of archives. Its owner acts on what is in it, so nobody else may have a say.
 */
#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/rescue/internal.h"
#include "util/cleanup.h"
#include "util/text.h"

/* A draft is written within a job's last minutes. */
#define DRAFT_ABANDONED (3600 * SECOND)

struct rescue_dir *rescue_dir_open(const char *path, uid_t uid, struct traffic *traffic)
{
    int top = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);

    if (top < 0)
        return NULL;
    struct rescue_dir *dir = NEW(struct rescue_dir);
    *dir = (struct rescue_dir){must(strdup(path)), text_format(RESCUE_PREFIX "%u", uid), uid, top,
                               traffic};
    return dir;
}

void rescue_dir_close(struct rescue_dir *dir)
{
    if (!dir)
        return;
    close(dir->top);
    free(dir->origin);
    free(dir->name);
    free(dir);
}

void rescue_dir_set_traffic(struct rescue_dir *dir, struct traffic *traffic)
{
    dir->traffic = traffic;
}

char *rescue_path(const struct rescue_dir *dir, const char *name)
{
    return text_format("%s/%s%s%s", dir->origin, dir->name, *name ? "/" : "", name);
}

static const char *distrust(const struct rescue_dir *dir, const struct stat *st, mode_t type)
{
    return (st->st_mode & S_IFMT) != type ? "it is of the wrong type"
           : st->st_uid != dir->uid       ? "it belongs to another user"
           : st->st_mode & 022            ? "others may write it"
                                          : NULL;
}

static int open_own(struct rescue_dir *dir, int parent, const char *name, mode_t type, int flags,
                    struct why *why)
{
    auto_free char *path = rescue_path(dir, S_ISDIR(type) ? "" : name);
    auto_close int held =
        ASK(dir, TRAFFIC_getattr, openat(parent, name, O_PATH | O_NOFOLLOW | O_CLOEXEC));
    struct stat st;
    int rc = held < 0 ? held : ASK(dir, TRAFFIC_getattr, fstat(held, &st));

    if (!rc && distrust(dir, &st, type))
        return why_set(why, -EPERM,
                       "%s is not used for rescue archives: %s; have it checked and removed", path,
                       distrust(dir, &st, type));
    if (!rc) {
        auto_free char *link = text_format("/proc/self/fd/%d", held);
        rc = ASK(dir, TRAFFIC_open, open(link, flags | O_CLOEXEC));
    }
    /* On NFS, that is what has just been removed. */
    rc = rc == -ESTALE ? -ENOENT : rc;
    return rc < 0 ? why_set(why, rc, "cannot open %s: %s", path, strerror(-rc)) : rc;
}

int directory_enter_own(struct rescue_dir *dir, bool create, struct why *why)
{
    int made = create ? ASK(dir, TRAFFIC_mkdir, mkdirat(dir->top, dir->name, 0700)) : -EEXIST;

    if (made && made != -EEXIST)
        return why_set(why, made, "cannot make %s/%s: %s", dir->origin, dir->name, strerror(-made));
    int fd = open_own(dir, dir->top, dir->name, S_IFDIR, O_RDONLY | O_DIRECTORY, why);
    /* As where root is squashed. */
    if (fd < 0 && !made)
        directory_remove(dir);
    return fd;
}

int directory_open_file(struct rescue_dir *dir, int parent, const char *file, int flags,
                        struct why *why)
{
    return open_own(dir, parent, file, S_IFREG, flags, why);
}

void directory_remove(struct rescue_dir *dir)
{
    (void)ASK(dir, TRAFFIC_rmdir, unlinkat(dir->top, dir->name, AT_REMOVEDIR));
}

static bool ends_with(const char *name, const char *suffix)
{
    size_t length = strlen(name);

    return length > strlen(suffix) && !strcmp(name + length - strlen(suffix), suffix);
}

/* A draft that has its header may be awaited by the state that it was made from. */
static void tidy_draft(struct rescue_dir *dir, int parent, const char *name)
{
    auto_close int fd = directory_open_file(dir, parent, name, O_RDONLY, NULL);
    struct header header;
    struct stat st;

    if (fd < 0 || fstat(fd, &st) < 0 ||
        clock_from_timespec(st.st_mtim) > clock_wall() - DRAFT_ABANDONED ||
        header_read(dir, fd, name, &header, NULL) != -EUCLEAN)
        return;
    close(TAKE_FD(fd));
    (void)ASK(dir, TRAFFIC_unlink, unlinkat(parent, name, 0));
}

int rescue_list(struct rescue_dir *dir, bool tidy, json_t **names, struct why *why)
{
    auto_close int parent = directory_enter_own(dir, false, why);
    auto_free struct dirent **found = NULL;

    if (parent < 0 && parent != -ENOENT)
        return parent;
    int count = parent < 0
                    ? 0
                    : ASK(dir, TRAFFIC_readdir, scandirat(parent, ".", &found, NULL, versionsort));
    if (count < 0 && count != -ENOENT && count != -ESTALE)
        return why_set(why, count, "cannot list %s/%s: %s", dir->origin, dir->name,
                       strerror(-count));
    *names = must(json_array());
    for (int i = 0; i < count; i++) {
        auto_free struct dirent *entry = found[i];
        if (ends_with(entry->d_name, ARCHIVE_SUFFIX))
            json_array_append_new(*names, text_json(entry->d_name));
        else if (tidy && ends_with(entry->d_name, DRAFT_SUFFIX))
            tidy_draft(dir, parent, entry->d_name);
    }
    if (tidy && parent >= 0 && !json_array_size(*names))
        directory_remove(dir);
    return 0;
}

int rescue_describe(struct rescue_dir *dir, const char *name, json_t **description, struct why *why)
{
    auto_free char *path = rescue_path(dir, name);
    auto_close int parent = directory_enter_own(dir, false, why);
    auto_close int fd = parent < 0 ? parent : directory_open_file(dir, parent, name, O_RDONLY, why);
    struct flock lock = {.l_type = F_WRLCK};
    struct header header;
    int rc = fd < 0 ? fd : header_read(dir, fd, path, &header, why);

    if (rc || header.delivered)
        return rc ?: -ENOENT;
    bool locked = !fcntl(fd, F_GETLK, &lock) && lock.l_type != F_UNLCK;
    *description = must(json_pack("{so sI so sf sI sI sI sb}", "archive", text_json(path), "format",
                                  (json_int_t)header.format, "host", text_json(header.host), "age",
                                  (double)(clock_wall() - header.made) / SECOND, "entries",
                                  (json_int_t)header.entries, "bytes", (json_int_t)header.bytes,
                                  "size", (json_int_t)header.end, "delivering", locked));
    return 0;
}
