#include "origin/pack/busy.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/magic.h>
#include <mntent.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "origin/pack/format.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

static const struct shared {
    uint32_t type;
    bool refuses_leases; /* unless its server has delegated the file, so a refusal says nothing */
} shared_types[] = {
    {NFS_SUPER_MAGIC, true},   {0xff534d42 /* CIFS */, true}, {0xfe534d42 /* SMB2 */, true},
    {0x0bd00bd0 /* Lustre */}, {0x47504653 /* GPFS */},       {0x19830326 /* BeeGFS */},
    {0x00c36400 /* Ceph */},   {0xaad7aaea /* PanFS */},
};

static int by_path(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static void add(struct busy *busy, const char *directory, const char *path)
{
    size_t length = strcmp(directory, "/") ? strlen(directory) : 0;

    if (!strncmp(path, directory, length) && path[length] == '/')
        PUSH(busy->paths, busy->count) = must(strdup(path + length + 1));
}

static void sort(struct busy *busy)
{
    if (busy->count)
        qsort(busy->paths, busy->count, sizeof *busy->paths, by_path);
}

/* The mode of such a link says how its file was opened. */
static void add_link(struct busy *busy, const char *directory, const char *link)
{
    char target[PATH_MAX] = "";
    struct stat st;

    if (readlink(link, target, sizeof target - 1) > 0 &&
        !strncmp(target, directory, strlen(directory)) && lstat(link, &st) == 0 &&
        st.st_mode & S_IWUSR)
        add(busy, directory, target);
}

static void add_mappings(struct busy *busy, const char *directory, const char *maps)
{
    auto_free char *text = NULL;

    if (file_load(maps, 64 * MIB, &text, NULL) < 0)
        return;
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        const char *access = strchr(line, ' '), *path = strchr(line, '/');

        if (access && path && strlen(access) > 4 && access[2] == 'w' && access[4] == 's')
            add(busy, directory, path);
    }
}

void busy_find_users(struct busy *busy, const char *directory)
{
    glob_t found = {0};

    glob("/proc/[0-9]*/{cwd,fd/*,maps}", GLOB_BRACE | GLOB_NOSORT, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        if (strcmp(path_name(found.gl_pathv[i]), "maps"))
            add_link(busy, directory, found.gl_pathv[i]);
        else
            add_mappings(busy, directory, found.gl_pathv[i]);
    globfree(&found);
    sort(busy);
}

void busy_find_mounts(struct busy *busy, const char *directory)
{
    FILE *table = setmntent("/proc/self/mounts", "re");

    if (!table)
        return;
    for (const struct mntent *mount; (mount = getmntent(table));)
        add(busy, directory, mount->mnt_dir);
    endmntent(table);
    sort(busy);
}

bool busy_has(const struct busy *busy, const char *path)
{
    return busy->count && bsearch(&path, busy->paths, busy->count, sizeof path, by_path);
}

void busy_clear(struct busy *busy)
{
    while (busy->count)
        free(busy->paths[--busy->count]);
    free(TAKE(busy->paths));
}

static const struct shared *shared_type(int fd)
{
    struct statfs fs = {0};

    fstatfs(fd, &fs);
    for (size_t i = 0; i < COUNT(shared_types); i++)
        if (shared_types[i].type == (uint32_t)fs.f_type)
            return &shared_types[i];
    return NULL;
}

bool busy_is_shared(const char *directory)
{
    auto_close int fd = open(directory, O_PATH | O_CLOEXEC);

    return shared_type(fd);
}

const char *busy_ask_file(const char *path)
{
    auto_close int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    struct flock lock = {.l_type = F_WRLCK};

    if (fd < 0)
        return NULL;
    if ((fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK) ||
        (flock(fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK))
        return "a program has locked it";
    /* Whoever opens it meanwhile breaks the lease, and this signal is ignored. */
    if (fcntl(fd, F_SETSIG, SIGURG) < 0 || fcntl(fd, F_SETLEASE, F_RDLCK) == 0 || errno != EAGAIN)
        return NULL;
    const struct shared *shared = shared_type(fd);
    return shared && shared->refuses_leases ? NULL : "it is open for writing";
}
