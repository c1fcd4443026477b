#include "daemon/host/host.h"

#include <glob.h>
#include <libgen.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/site.h"
#include "util/text.h"
#include "util/units.h"

#define LEAST_ROOM (16 * MIB)
#define MOST_ROOM (256 * MIB)

bool storage_owned(const char *path, uid_t uid)
{
    struct stat st;

    return !lstat(path, &st) && S_ISDIR(st.st_mode) && st.st_uid == uid;
}

/* One that was made in place of `usual` stays in use when that name is free again. */
static char *substitute_home(const char *usual, uid_t uid)
{
    auto_free char *pattern = text_format("%s.[0-9]*", usual);
    glob_t found = {0};
    char *home = NULL;

    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; !home && i < found.gl_pathc; i++)
        if (storage_owned(found.gl_pathv[i], uid))
            home = must(strdup(found.gl_pathv[i]));
    globfree(&found);
    return home;
}

char *storage_home(const char *root, uid_t uid)
{
    if (!root)
        root = access(STORAGE_SITE_ROOT, W_OK | X_OK) ? STORAGE_FALLBACK_ROOT : STORAGE_SITE_ROOT;
    auto_free char *usual = text_format("%s/stagefs-%u", root, uid);
    char *home = storage_owned(usual, uid) ? NULL : substitute_home(usual, uid);
    struct stat st;

    /* In order and not at random, so that two mounts that start at once agree. */
    home = home ?: must(strdup(usual));
    for (unsigned n = 1; !lstat(home, &st) && !(S_ISDIR(st.st_mode) && st.st_uid == uid); n++) {
        free(home);
        home = text_format("%s.%u", usual, n);
    }
    return home;
}

static struct statfs nearest_filesystem(const char *path)
{
    auto_free char *copy = must(strdup(path));
    struct statfs fs = {0};

    for (char *at = copy; statfs(at, &fs) < 0 && at[0] && at[1];)
        at = dirname(at);
    return fs;
}

dev_t storage_device(const char *path)
{
    auto_free char *copy = must(strdup(path));
    struct stat st = {0};

    for (char *at = copy; stat(at, &st) < 0 && at[0] && strcmp(at, ".") != 0 && strcmp(at, "/");)
        at = dirname(at);
    return st.st_dev;
}

uint64_t storage_shortfall(const char *path)
{
    struct statfs fs = nearest_filesystem(path);
    uint64_t size = fs.f_blocks * fs.f_bsize, available = fs.f_bavail * fs.f_bsize;
    uint64_t room = MIN(MIN(MAX(size / 8, LEAST_ROOM), MOST_ROOM), size / 2);

    return room - MIN(available, room);
}

bool storage_in_memory(const char *path)
{
    struct statfs fs = nearest_filesystem(path);

    return fs.f_type == TMPFS_MAGIC || fs.f_type == RAMFS_MAGIC;
}

/* The least number in the file `name` of `group` and its ancestors. A container sees its own group
 * at the top, and none of those that the path names. */
static uint64_t least_limit(const char *top, char *group, const char *name, uint64_t least)
{
    for (;; group = dirname(group)) {
        auto_free char *path = text_format("%s%s/%s", top, group, name), *text = NULL;
        uint64_t limit = file_load(path, KIB, &text, NULL) < 0 ? 0 : strtoull(text, NULL, 10);
        if (limit && limit < least && limit < UINT64_C(1) << 62)
            least = limit;
        if (!group[0] || !group[1])
            return least;
    }
}

uint64_t storage_memory_limit(void)
{
    auto_free char *text = NULL;
    uint64_t least = UINT64_MAX;

    if (file_load("/proc/self/cgroup", MIB, &text, NULL) < 0)
        return least;
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (line && !*controllers)
            least = least_limit("/sys/fs/cgroup", line, "memory.max", least);
        else if (line && strstr(controllers, "memory"))
            least = least_limit("/sys/fs/cgroup/memory", line, "memory.limit_in_bytes", least);
    }
    return least;
}

uint64_t storage_cache_size(const char *data)
{
    struct statfs fs = nearest_filesystem(data);
    uint64_t size = fs.f_blocks * fs.f_bsize;

    if (!size) /* ramfs, or tmpfs without a limit */
        size = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    uint64_t limit = storage_in_memory(data) ? storage_memory_limit() : UINT64_MAX;
    uint64_t ceiling = site_ceiling(CEILING_CACHE);
    return MIN(MIN(size, limit) / 4, ceiling);
}
