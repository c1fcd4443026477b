/* What `stagefs pack` does with single ordinary files. */
#include <semaphore.h>
#include <string.h>

#include "origin/pack/tree.h"
#include "util/pool.h"
#include "util/text.h"

#define AT_ONCE 16
#define NAMED_MOST 10

struct share {
    struct job job;
    struct tree *tree;
    struct ordinary **files;
    size_t count;
    _Atomic size_t *next;
    void (*each)(struct tree *tree, struct ordinary *file);
    sem_t *done;
};

static void take_share(struct job *job)
{
    const struct share *share = CONTAINER(job, struct share, job);

    for (size_t i; (i = (*share->next)++) < share->count;)
        share->each(share->tree, share->files[i]);
    sem_post(share->done);
}

void tree_for_each(struct tree *tree, struct ordinary **files, size_t count,
                   void (*each)(struct tree *tree, struct ordinary *file))
{
    static struct pool *pool;
    struct share shares[AT_ONCE];
    _Atomic size_t next = 0;
    size_t started = 0;
    sem_t done;

    pool = pool ?: pool_new("pack", AT_ONCE);
    sem_init(&done, 0, 0);
    for (; started < AT_ONCE && started < count; started++) {
        shares[started] = (struct share){{take_share}, tree, files, count, &next, each, &done};
        pool_add(pool, &shares[started].job);
    }
    while (started--)
        TEMP_FAILURE_RETRY(sem_wait(&done));
    sem_destroy(&done);
}

char *tree_path(const struct tree *tree, const struct ordinary *file)
{
    return *file->path ? path_join(tree->top, file->path) : must(strdup(tree->top));
}

static int copy_out(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct ordinary *file = context;

    if (offset > file->version.size || size > file->version.size - offset)
        return -ESTALE;
    memcpy((char *)file->bytes + offset, bytes, size);
    return 0;
}

void tree_load(struct tree *tree, struct ordinary *file)
{
    auto_free char *path = tree_path(tree, file);
    const uint64_t size = file->version.size;

    file->bytes = must(calloc(1, size + 1));
    file->error =
        size ? tree->origin->ops->read(tree->origin, path, &file->version, 0, size, copy_out, file)
             : 0;
    file->sum = content_sum(file->bytes, size);
    if (file->error)
        free(TAKE(file->bytes));
}

void tree_progress(const struct tree *tree, const char *doing, uint64_t done, uint64_t total)
{
    if (tree->options->progress)
        tree->options->progress(doing, done, total);
}

void tree_leave(struct tree *tree, struct ordinary *file, const char *cause)
{
    auto_free char *path = tree_path(tree, file);

    file->left = cause;
    if (++tree->counts->left <= NAMED_MOST)
        log_warning("%s stays as it is: %s", path, cause);
    else if (tree->counts->left == NAMED_MOST + 1)
        log_warning("more stay, which are not named");
}

void tree_fail(struct tree *tree, const char *verb, const char *path, int error)
{
    const char *detail = origin_detail()->text;
    auto_free char *whole = *path ? path_join(tree->origin->name, path) : NULL;

    if (++tree->counts->failed <= NAMED_MOST)
        log_error("cannot %s %s: %s%s%s", verb, whole ?: tree->origin->name,
                  error == -EIO && *detail ? "" : strerror(-error),
                  error != -EIO && *detail ? ": " : "", detail);
    *origin_detail()->text = 0;
}
