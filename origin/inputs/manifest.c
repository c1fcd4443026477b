#include "origin/inputs/manifest.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/origin.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/map.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_NODES 20000000

struct manifest {
    char *text;
    struct input *nodes; /* they refer to each other by index; 0, the root, stands for none */
    size_t count, room;
    struct map index; /* from the hash of parent and name, or the next free key after it */
    int64_t mtime;
};

/* The child's index, or 0 with the key that it would get. */
static uint32_t find_child(const struct manifest *manifest, uint32_t parent, const char *name,
                           size_t size, uint64_t *key)
{
    *key = text_hash(text_hash(0, &parent, sizeof parent), name, size) >> 1;
    for (;;) {
        uint32_t at = map_get(&manifest->index, ++*key).number;
        const struct input *node = &manifest->nodes[at];
        if (!at ||
            (node->parent == parent && !strncmp(node->name, name, size) && !node->name[size]))
            return at;
    }
}

static uint32_t add_node(struct manifest *manifest, struct input node)
{
    if (manifest->count == manifest->room) {
        manifest->room = 2 * manifest->room + 64;
        manifest->nodes = must(reallocarray(manifest->nodes, manifest->room, sizeof node));
    }
    manifest->nodes[manifest->count] = node;
    return manifest->count++;
}

static int add_row(struct manifest *manifest, const struct row *row, struct why *why)
{
    const char *rest;
    const struct input *known = manifest_find(manifest, row->path, &rest);

    if (known->source && !*rest)
        return why_set(why, -EINVAL, "'%s' is a duplicate of line %u; remove one", row->path,
                       known->line);
    if (known->source || !*rest)
        return why_set(why, -EINVAL, "'%s' and line %u need '%s' as both a file and a directory",
                       row->path, known->line, known->name);
    if (manifest->count > MOST_NODES)
        return why_set(why, -EFBIG, "there are more than %d files and directories", MOST_NODES);

    uint32_t parent = known - manifest->nodes;
    for (char *names = row->path + (rest - row->path); names;) {
        const char *name = strsep(&names, "/");
        uint64_t key;
        find_child(manifest, parent, name, strlen(name), &key);
        uint32_t at = add_node(manifest, (struct input){name, .line = row->line, .parent = parent,
                                                        .sibling = manifest->nodes[parent].child});
        map_put(&manifest->index, key)->number = manifest->nodes[parent].child = at;
        parent = at;
    }
    manifest->nodes[parent].source = row->source;
    manifest->nodes[parent].sha256 = row->sha256;
    manifest->nodes[parent].size = row->size;
    return 0;
}

int manifest_parse(const char *name, char *text, size_t size, struct manifest **manifest,
                   struct why *why)
{
    struct manifest *made = NEW(struct manifest);
    struct row_reader reader = {text};
    struct row row;
    int rc = 0;

    made->text = text;
    add_node(made, (struct input){""});
    if (memchr(text, 0, size)) {
        manifest_free(made);
        return why_set(why, -EINVAL, "%s is UTF-16 or no text at all; save it as UTF-8", name);
    }
    while (!rc && (rc = row_read(&reader, &row, why)) > 0)
        rc = add_row(made, &row, why);
    if (rc) {
        manifest_free(made);
        return why_set(why, rc, "%s, line %u: %s", name, reader.line, why->text);
    }
    *manifest = made;
    return 0;
}

int manifest_load(const char *path, struct manifest **manifest, struct why *why)
{
    struct stat st;
    char *text = NULL;
    size_t size = 0;
    int rc = stat(path, &st) ? -errno : (size_t)st.st_size > MANIFEST_MOST_SIZE ? -EFBIG : 0;

    rc = rc ?: file_load(path, MANIFEST_MOST_SIZE, &text, &size);
    if (rc == -EFBIG)
        return why_set(why, rc, "the manifest %s is larger than %s; split the job", path,
                       units_size(MANIFEST_MOST_SIZE).text);
    if (rc)
        return why_set(why, rc, "cannot read the manifest %s: %s", path, strerror(-rc));
    if (!(rc = manifest_parse(path, text, size, manifest, why)))
        (*manifest)->mtime = clock_from_timespec(st.st_mtim);
    return rc;
}

void manifest_free(struct manifest *manifest)
{
    if (!manifest)
        return;
    map_clear(&manifest->index);
    free(manifest->nodes);
    free(manifest->text);
    free(manifest);
}

const struct input *manifest_find(const struct manifest *manifest, const char *path,
                                  const char **rest)
{
    uint32_t at = 0;

    while (*path) {
        uint64_t key;
        size_t size = strcspn(path, "/");
        uint32_t child = find_child(manifest, at, path, size, &key);
        if (!child)
            break;
        at = child;
        path += size + (path[size] == '/');
    }
    *rest = path;
    return &manifest->nodes[at];
}

const struct input *manifest_child(const struct manifest *manifest, const struct input *directory,
                                   const char *name)
{
    uint64_t key;
    uint32_t at = find_child(manifest, directory - manifest->nodes, name, strlen(name), &key);

    return at ? &manifest->nodes[at] : NULL;
}

const struct input *manifest_next(const struct manifest *manifest, const struct input *directory,
                                  const struct input *child)
{
    uint32_t at = child ? child->sibling : directory->child;

    return at ? &manifest->nodes[at] : NULL;
}

const struct input *manifest_nodes(const struct manifest *manifest, size_t *count)
{
    *count = manifest->count;
    return manifest->nodes;
}

int64_t manifest_mtime(const struct manifest *manifest)
{
    return manifest->mtime > ORIGIN_NO_TIME ? manifest->mtime : ORIGIN_NO_TIME;
}
