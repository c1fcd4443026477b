#include "daemon/state/state.h"

#include <ctype.h>
#include <errno.h>
#include <glob.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/host/host.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/text.h"

#define MOST_TRIES 100

int home_open(const char *root, char **opened, struct why *why)
{
    auto_free char *home = NULL;
    struct stat st;

    /* Another user may take the name between the choice and the mkdir. */
    for (int tries = 0; !home || !storage_owned(home, geteuid()); tries++) {
        if (tries == MOST_TRIES)
            return why_set(why, -EACCES,
                           "%s is not a directory of your own; choose another place with "
                           "--state-root",
                           home);
        free(home);
        home = storage_home(root, geteuid());
        bool made = !mkdir(home, 0700);
        if (!made && errno != EEXIST)
            return why_set(why, -errno,
                           "cannot make %s: %m; choose another place with --state-root", home);
        /* A filesystem that maps owners would get one directory for each try. */
        if (made && !storage_owned(home, geteuid()))
            rmdir(home);
    }
    if (lstat(home, &st) < 0 || (st.st_mode & 077 && chmod(home, 0700) < 0))
        return why_set(why, -errno,
                       "cannot make %s private: %m; choose another place with --state-root", home);
    return path_resolve(home, opened);
}

char *home_path(const char *home, const char *origin, const char *mountpoint)
{
    uint64_t hash = text_hash(0, origin, strlen(origin) + 1);
    auto_free char *name = must(strndup(path_name(mountpoint), 24));

    for (char *at = name; *at; at++)
        if (!isalnum((unsigned char)*at))
            *at = '_';
    return text_format("%s/%s-%016" PRIx64, home, name,
                       text_hash(hash, mountpoint, strlen(mountpoint)));
}

char *home_lock_path(const char *home, const char *mountpoint)
{
    return text_format("%s/.demand-%016" PRIx64, home,
                       text_hash(0, mountpoint, strlen(mountpoint)));
}

static char *link_path(const char *home, const char *state)
{
    return text_format("%s/link-%016" PRIx64, home, text_hash(0, state, strlen(state)));
}

void home_remember(const char *home, const char *state)
{
    auto_free char *link = link_path(home, state);

    if (!path_within(state + 1, home + 1) && symlink(state, link) < 0 && errno != EEXIST)
        log_info("'stagefs list' will not find %s: cannot make %s: %m", state, link);
}

void home_forget(const char *home, const char *state)
{
    auto_free char *link = link_path(home, state);

    unlink(link);
}

struct list {
    char **paths;
    size_t count;
};

static void add(struct list *list, const char *path)
{
    auto_free char *resolved = NULL;
    struct stat st;

    if (path_resolve(path, &resolved) < 0 || stat(resolved, &st) < 0 || !S_ISDIR(st.st_mode) ||
        (geteuid() && st.st_uid != geteuid()))
        return;
    auto_free char *lock = path_join(resolved, STATE_LOCK);
    if (access(lock, F_OK) < 0)
        return;
    for (size_t i = 0; i < list->count; i++)
        if (!strcmp(list->paths[i], resolved))
            return;
    list->paths = must(reallocarray(list->paths, list->count + 2, sizeof *list->paths));
    list->paths[list->count++] = TAKE(resolved);
}

static void add_mounted(void *list, const struct mount *mount)
{
    add(list, mount->state);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* Root looks into everyone's homes; others do not look into what has merely taken the name. */
static void add_homes(struct list *list, const char *pattern)
{
    glob_t homes = {0};

    glob(pattern, 0, NULL, &homes);
    for (size_t i = 0; i < homes.gl_pathc; i++) {
        auto_free char *inside = path_join(homes.gl_pathv[i], "*");
        glob_t found = {0};
        if (!geteuid() || storage_owned(homes.gl_pathv[i], geteuid()))
            glob(inside, 0, NULL, &found);
        for (size_t k = 0; k < found.gl_pathc; k++)
            add(list, found.gl_pathv[k]);
        globfree(&found);
    }
    globfree(&homes);
}

char **home_states(const char *root)
{
    const char *roots[] = {root, STORAGE_SITE_ROOT, STORAGE_FALLBACK_ROOT};
    struct list list = {NEW(char *), 0};

    for (size_t i = !root; i < COUNT(roots); i++) {
        auto_free char *pattern = geteuid() ? text_format("%s/stagefs-%u*", roots[i], geteuid())
                                            : text_format("%s/stagefs-[0-9]*", roots[i]);
        add_homes(&list, pattern);
    }
    mounts_each(add_mounted, &list);
    qsort(list.paths, list.count, sizeof *list.paths, by_name);
    list.paths[list.count] = NULL;
    return list.paths;
}
