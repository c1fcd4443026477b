/* stagefs prefetch */
#include <errno.h>
#include <ftw.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/text.h"
#include "util/units.h"

#define AT_ONCE 8

static struct {
    struct pool *pool;
    sem_t slots;
    struct mount mount;
    size_t top_length; /* of the walk's first path */
    atomic_uint_fast64_t files, bytes;
    atomic_bool failed;
} walk;

struct fetch {
    struct job job;
    char *shown, *path;
};

static void fetch_file(struct job *job)
{
    auto_free struct fetch *fetch = CONTAINER(job, struct fetch, job);
    json_t *request = json_pack("{ssso}", "request", "prefetch", "path", text_json(fetch->path));
    json_auto_t *reply = NULL;
    struct why why;

    if (control_ask(walk.mount.state, request, &reply, &why) < 0) {
        log_error("cannot prefetch %s: %s", fetch->shown, why.text);
        walk.failed = true;
    } else {
        walk.files++;
        walk.bytes += message_number(reply, "bytes");
    }
    free(fetch->shown);
    free(fetch->path);
    sem_post(&walk.slots);
}

static int visit(const char *path, const struct stat *st, int kind, struct FTW *where)
{
    if (kind == FTW_DNR || kind == FTW_NS) {
        log_error("cannot read %s: %m", path);
        walk.failed = true;
    }
    if (kind != FTW_F || !S_ISREG(st->st_mode))
        return 0;
    const char *rest = path + walk.top_length;
    struct fetch *fetch = NEW(struct fetch);
    *fetch = (struct fetch){
        {fetch_file}, must(strdup(path)), path_join(walk.mount.path, rest + (*rest == '/'))};
    TEMP_FAILURE_RETRY(sem_wait(&walk.slots));
    pool_add(walk.pool, &fetch->job);
    return 0;
}

static int prefetch_tree(const char *path, struct why *why)
{
    auto_free char *top = NULL;
    int rc = mounts_find(path, &walk.mount, why);

    if (rc < 0)
        return rc;
    sem_init(&walk.slots, 0, AT_ONCE);
    rc = path_resolve(path, &top);
    walk.top_length = rc ? 0 : strlen(top);
    if (!rc && nftw(top, visit, 32, FTW_PHYS | FTW_MOUNT) < 0)
        rc = -errno;
    for (int i = 0; i < AT_ONCE; i++)
        TEMP_FAILURE_RETRY(sem_wait(&walk.slots));
    return rc ? why_set(why, rc, "cannot prefetch %s: %s", path, strerror(-rc)) : 0;
}

int command_prefetch(int argc, char **argv)
{
    const struct usage usage = {"prefetch PATH...",
                                "Fetches the files at and below each PATH into the node's cache.",
                                NULL, 1, ANY_NUMBER};
    struct why why;

    walk.pool = pool_new("prefetch", AT_ONCE);
    for (char **path = options_parse(&usage, argc, argv); *path; path++)
        if (prefetch_tree(*path, &why) < 0)
            walk.failed = fail(&why);
    if (isatty(STDOUT_FILENO))
        printf("prefetched %llu files (%s)\n", (unsigned long long)walk.files,
               units_size(walk.bytes).text);
    return walk.failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
