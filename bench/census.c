#include "bench/census.h"

#include <pthread.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/map.h"
#include "util/text.h"

#define MOST_DEPTH 4
#define MOST_DIRECTORIES 100000
#define MOST_SHOWN 5
#define HIDDEN ".stagefs-"

enum tally {
    TOTAL,
    CREATED,
    OPENED,
    REMOVED,
    NAMED, /* links and renames */
    BYTES_READ,
    BYTES_WRITTEN,
    TALLIES
};

static const char *const tally_names[] = {"total", "created",    "opened",       "removed",
                                          "named", "bytes_read", "bytes_written"};

struct directory {
    uint64_t own[TALLIES], below[TALLIES]; /* the second is summed for each report */
    struct map children;                   /* by a hash of the name */
    char *name;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct directory root;
static size_t directories;

static uint64_t key_of(const char *name, size_t size)
{
    return text_hash(0, name, size) | 1;
}

/* Past the limits, a directory counts for the one above it. */
static struct directory *child_of(struct directory *dir, const char *name, size_t size)
{
    struct directory *child = map_get(&dir->children, key_of(name, size)).pointer;

    if (child || directories == MOST_DIRECTORIES)
        return child ?: dir;
    directories++;
    child = map_put(&dir->children, key_of(name, size))->pointer = NEW(struct directory);
    child->name = must(strndup(name, size));
    return child;
}

static struct directory *holder_of(const char *path)
{
    struct directory *dir = &root;
    const char *slash;

    for (int depth = 0; depth < MOST_DEPTH && (slash = strchr(path, '/')); depth++) {
        dir = child_of(dir, path, slash - path);
        path = slash + 1;
    }
    return dir;
}

static void merge(struct directory *into, struct directory *from)
{
    for (int i = 0; i < TALLIES; i++)
        into->own[i] += from->own[i];
    map_each (slot, &from->children) {
        struct directory *child = slot->pointer;
        merge(child_of(into, child->name, strlen(child->name)), child);
    }
    map_clear(&from->children);
    free(from->name);
    free(from);
    directories--;
}

static bool is_hidden(const char *name)
{
    return !strncmp(name, HIDDEN, strlen(HIDDEN));
}

/* What a tree has cost under its hidden name counts for its own. */
static void follow_rename(const char *from, const char *to)
{
    const char *old = path_name(from), *new = path_name(to);
    struct directory *holder = holder_of(from);
    struct directory *moved = map_get(&holder->children, key_of(old, strlen(old))).pointer;

    if (!moved || !is_hidden(old))
        return;
    map_remove(&holder->children, key_of(old, strlen(old)));
    merge(child_of(holder_of(to), new, strlen(new)), moved);
}

void census_request(enum traffic_kind kind, const char *path, const char *to)
{
    pthread_mutex_lock(&lock);
    uint64_t *own = holder_of(path)->own;
    own[TOTAL]++;
    own[CREATED] += kind == TRAFFIC_create;
    own[OPENED] += kind == TRAFFIC_open;
    own[REMOVED] += kind == TRAFFIC_unlink && !is_hidden(path_name(path));
    own[NAMED] += kind == TRAFFIC_link || kind == TRAFFIC_rename;
    if (kind == TRAFFIC_rename)
        follow_rename(path, to);
    pthread_mutex_unlock(&lock);
}

void census_bytes(enum traffic_kind kind, const char *path, uint64_t size)
{
    pthread_mutex_lock(&lock);
    holder_of(path)->own[kind == TRAFFIC_read ? BYTES_READ : BYTES_WRITTEN] += size;
    pthread_mutex_unlock(&lock);
}

static void sum_up(struct directory *dir)
{
    memcpy(dir->below, dir->own, sizeof dir->below);
    map_each (slot, &dir->children) {
        struct directory *child = slot->pointer;
        sum_up(child);
        for (int i = 0; i < TALLIES; i++)
            dir->below[i] += child->below[i];
    }
}

static json_int_t total_of(const json_t *row)
{
    return json_integer_value(json_object_get(row, "total"));
}

static void add_row(json_t *rows, const char *path, const uint64_t *counts)
{
    json_t *row = json_pack("{so}", "path", text_json(path));
    size_t at = 0;

    for (int i = 0; i < TALLIES; i++)
        json_object_set_new(row, tally_names[i], json_integer((json_int_t)counts[i]));
    while (at < json_array_size(rows) && total_of(json_array_get(rows, at)) >= total_of(row))
        at++;
    json_array_insert_new(rows, at, row);
    json_array_remove(rows, MOST_SHOWN);
}

/* A directory stands for all below it, unless a few of its children have nearly all of its cost.
 * The root's children always stand for themselves. */
static void add_rows(json_t *rows, const struct directory *dir, const char *path)
{
    uint64_t rest[TALLIES], large = 0;

    memcpy(rest, dir->below, sizeof rest);
    map_each (slot, &dir->children) {
        const struct directory *child = slot->pointer;
        if (!is_hidden(child->name) && child->below[TOTAL] >= dir->below[TOTAL] / 5)
            large += child->below[TOTAL];
    }
    if (*path && large <= dir->below[TOTAL] / 10 * 9) {
        add_row(rows, path, rest);
        return;
    }
    map_each (slot, &dir->children) {
        const struct directory *child = slot->pointer;
        auto_free char *below = path_join(path, child->name);
        if (is_hidden(child->name))
            continue;
        add_rows(rows, child, below);
        for (int i = 0; i < TALLIES; i++)
            rest[i] -= child->below[i];
    }
    if (!*path && rest[TOTAL])
        add_row(rows, path, rest);
}

json_t *census_json(void)
{
    json_t *rows = must(json_array());

    pthread_mutex_lock(&lock);
    sum_up(&root);
    add_rows(rows, &root, "");
    pthread_mutex_unlock(&lock);
    return rows;
}
