#include "origin/pack/busy.h"

#include <glob.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/pack/format.h"
#include "util/cleanup.h"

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
void busy_find_users(struct busy *busy, const char *directory)
{
    glob_t links = {0};

    glob("/proc/[0-9]*/{cwd,fd/*,map_files/*}", GLOB_BRACE | GLOB_NOSORT, NULL, &links);
    for (size_t i = 0; i < links.gl_pathc; i++) {
        char target[PATH_MAX] = "";
        struct stat st;

        if (lstat(links.gl_pathv[i], &st) == 0 && st.st_mode & S_IWUSR &&
            readlink(links.gl_pathv[i], target, sizeof target - 1) > 0)
            add(busy, directory, target);
    }
    globfree(&links);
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
