#include "origin/remote/subdirs.h"

#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/map.h"
#include "util/pool.h"
#include "util/text.h"

#define LOOKS 256
#define FIRST_KEYS 100
/* A further page is much work for the server, so it takes this many new files to earn one. */
#define PAGE_PRICE 16
#define MOST_CREDIT (8 * PAGE_PRICE)
#define LARGE_LASTS (10 * SECOND) /* a directory of many keys is trusted to be there */

/* One directory's listing, as far as it was read. */
struct look {
    uint64_t directory; /* the hash of its prefix */
    int64_t began;      /* 0: it has nothing */
    char *next;         /* the token of the next page */
    size_t keys;
    struct map names; /* the hashes of its subdirectories */
    unsigned credit;
    bool busy; /* a thread reads a page, and alone touches the four fields after `directory` */
};

struct subdirs {
    struct bucket *bucket;
    pthread_mutex_t lock;
    pthread_cond_t idle;
    struct look looks[LOOKS];
};

struct subdirs *subdirs_new(struct bucket *bucket)
{
    struct subdirs *subdirs = NEW(struct subdirs);

    subdirs->bucket = bucket;
    pthread_mutex_init(&subdirs->lock, NULL);
    condition_init(&subdirs->idle);
    return subdirs;
}

static void forget(struct look *look)
{
    free(TAKE(look->next));
    map_clear(&look->names);
    look->began = 0;
    look->keys = 0;
}

void subdirs_free(struct subdirs *subdirs)
{
    for (size_t i = 0; i < LOOKS; i++)
        forget(&subdirs->looks[i]);
    pthread_cond_destroy(&subdirs->idle);
    pthread_mutex_destroy(&subdirs->lock);
    free(subdirs);
}

static uint64_t name_hash(const char *name)
{
    return text_hash(0, name, strcspn(name, "/")) ?: 1;
}

/* Needs the lock. NULL while another directory is being read into its place. */
static struct look *take_look(struct subdirs *subdirs, const char *prefix)
{
    const uint64_t directory = text_hash(0, prefix, strlen(prefix));
    struct look *look = &subdirs->looks[directory % LOOKS];

    while (look->busy && look->directory == directory)
        condition_wait(&subdirs->idle, &subdirs->lock, FOREVER);
    if (look->busy)
        return NULL;
    if (look->directory != directory) {
        forget(look);
        *look = (struct look){directory};
    }
    return look;
}

/* Needs the lock, and gives it up meanwhile. */
static int read_page(struct subdirs *subdirs, struct look *look, const char *prefix)
{
    auto_listing struct listing page = {0};

    look->busy = true;
    pthread_mutex_unlock(&subdirs->lock);
    look->began = look->began ?: clock_now();
    int rc = bucket_children(subdirs->bucket, prefix, look->next,
                             look->next ? BUCKET_PAGE : FIRST_KEYS, &page);
    for (size_t i = 0; i < page.count; i++)
        if (*page.items[i].name && S_ISDIR(page.items[i].st.version.mode))
            map_put(&look->names, name_hash(page.items[i].name))->number = 1;
    look->keys += page.count;
    free(look->next);
    look->next = TAKE(page.next);
    if (rc)
        forget(look);
    pthread_mutex_lock(&subdirs->lock);
    look->busy = false;
    pthread_cond_broadcast(&subdirs->idle);
    return rc;
}

static int consult(struct subdirs *subdirs, struct look *look, const char *prefix, const char *name,
                   int64_t since, struct subdirs_answer *answer)
{
    int rc = 0;

    look->credit = MIN(look->credit + 1, MOST_CREDIT);
    if (look->began < since) {
        /* A first page would tell no more. */
        answer->has_parent = look->keys >= FIRST_KEYS && look->credit < PAGE_PRICE &&
                             clock_now() - look->began < LARGE_LASTS;
        if (answer->has_parent)
            return 0;
        forget(look);
        rc = read_page(subdirs, look, prefix);
    }
    for (; look->next && look->credit >= PAGE_PRICE; look->credit -= PAGE_PRICE)
        rc = read_page(subdirs, look, prefix);
    answer->has_parent = look->keys > 0;
    answer->no_directory = !rc && !look->next && !map_get(&look->names, name_hash(name)).key;
    return rc;
}

int subdirs_ask(struct subdirs *subdirs, const char *key, int64_t since,
                struct subdirs_answer *answer)
{
    const char *name = path_name(key);
    auto_free char *prefix = must(strndup(key, name - key));

    pthread_mutex_lock(&subdirs->lock);
    struct look *look = take_look(subdirs, prefix);
    int rc = look ? consult(subdirs, look, prefix, name, since, answer) : 0;
    pthread_mutex_unlock(&subdirs->lock);
    return rc;
}

void subdirs_note_empty(struct subdirs *subdirs, const char *marker, int64_t time)
{
    pthread_mutex_lock(&subdirs->lock);
    struct look *look = take_look(subdirs, marker);
    if (look) {
        forget(look);
        look->began = time;
        look->keys = 1;
    }
    pthread_mutex_unlock(&subdirs->lock);
}
