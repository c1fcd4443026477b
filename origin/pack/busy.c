#include "origin/pack/busy.h"

#include <glob.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/pack/format.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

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
