#include "origin/inputs/manifest.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/inputs/foreign.h"
#include "origin/inputs/list.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/map.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_NODES 20000000

struct manifest {
    char *text;
    struct texts *texts;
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

/* A list may name a file twice, as with two kinds of checksum. The stronger one is kept. */
static bool merge(struct input *known, const struct input *input)
{
    if (strcmp(known->source, input->source) || known->size != input->size ||
        (input->sum && known->algorithm == input->algorithm && strcmp(known->sum, input->sum)))
        return false;
    if (input->sum && (!known->sum || input->algorithm->size > known->algorithm->size)) {
        known->algorithm = input->algorithm;
        known->sum = input->sum;
        known->line = input->line;
    }
    return true;
}

static const struct input *any_input_in(const struct manifest *manifest, const struct input *node)
{
    while (!node->source)
        node = &manifest->nodes[node->child];
    return node;
}

static bool is_directory_of(const struct input *directory, const struct input *file)
{
    size_t length = strlen(directory->source);

    length -= directory->source[length - 1] == '/';
    return directory->listed && !strncmp(directory->source, file->source, length) &&
           file->source[length] == '/';
}

static int add_input(void *context, char *path, const struct input *input, struct why *why)
{
    struct manifest *manifest = context;
    const char *rest;
    uint32_t parent = manifest_find(manifest, path, &rest) - manifest->nodes;
    struct input *known = &manifest->nodes[parent];

    if (known->source && !*rest && merge(known, input))
        return 0;
    if (known->source && !*rest)
        return why_set(why, -EINVAL, "'%s' is a duplicate of line %u; %s", path, known->line,
                       input->listed ? "give the top that they share with --inputs-base, or a "
                                       "table with the columns path and url"
                                     : "remove one");
    /* `find` prints directories too, before or after what they hold. */
    if (!*rest && is_directory_of(input, any_input_in(manifest, known)))
        return 0;
    if (known->source && is_directory_of(known, input))
        known->source = NULL;
    if (known->source || !*rest)
        return why_set(why, -EINVAL, "'%s' and line %u need '%s' as both a file and a directory",
                       path, known->line, known->name);
    if (manifest->count > MOST_NODES)
        return why_set(why, -EFBIG, "there are more than %d files and directories", MOST_NODES);

    for (char *names = path + (rest - path); names;) {
        const char *name = strsep(&names, "/");
        struct input node = names ? (struct input){.line = input->line} : *input;
        uint64_t key;
        find_child(manifest, parent, name, strlen(name), &key);
        node.name = name;
        node.parent = parent;
        node.sibling = manifest->nodes[parent].child;
        uint32_t at = add_node(manifest, node);
        map_put(&manifest->index, key)->number = manifest->nodes[parent].child = at;
        parent = at;
    }
    return 0;
}

/* Whoever lists a directory and nothing in it expects its files. */
static int refuse_directories(const struct manifest *manifest, struct rows *rows, struct why *why)
{
    const struct input *node = manifest->nodes, *end = node + manifest->count;

    while (node < end &&
           !(node->listed && node->source && node->source[strlen(node->source) - 1] == '/'))
        node++;
    if (node == end && (manifest->count > 1 || !rows->top_line))
        return 0;
    rows->line = node < end ? node->line : rows->top_line;
    return why_set(why, -EINVAL, "this is a directory; list its files, as 'find -type f' does");
}

static int read_text(struct manifest *manifest, const char *name, size_t size, const char *base,
                     struct rows *rows, struct why *why)
{
    if (base && rows_set_base(rows, base, why))
        return why_set(why, -EINVAL, "--inputs-base: %s", why->text);
    if (foreign_refuse(manifest->text, size, why))
        return why_set(why, -EINVAL, "%s %s", name, why->text);
    int rc = list_read(manifest->text, rows, why) ?: refuse_directories(manifest, rows, why);
    if (rc)
        return why_set(why, rc, "%s, line %u: %s", name, rows->line, why->text);
    rows_warn(rows, name);
    return 0;
}

int manifest_parse(const char *name, char *text, size_t size, const char *base,
                   struct manifest **manifest, struct why *why)
{
    struct manifest *made = NEW(struct manifest);
    struct rows rows = {add_input, made};

    made->text = text;
    add_node(made, (struct input){""});
    int rc = read_text(made, name, size, base, &rows, why);
    made->texts = rows.texts;
    free(rows.unnamed);
    if (rc)
        manifest_free(made);
    else
        *manifest = made;
    return rc;
}

/* These are mistakes in a new mount, but must not keep a state from being recovered. */
static int check_for_mount(const struct origin_options *options, const char *text, size_t size,
                           struct why *why)
{
    const char *base = options->inputs_base;
    size_t mark = text_bom(text);
    struct stat st;

    if (mark + strspn(text + mark, " \t\r\n") == size)
        return why_set(why, -EINVAL,
                       "the manifest %s is empty; check the command that made it, or leave out "
                       "--inputs",
                       options->inputs);
    if (!base || *base != '/')
        return 0;
    int rc = stat(base, &st) ? -errno : S_ISDIR(st.st_mode) ? 0 : -ENOTDIR;
    return rc ? why_set(why, rc, "--inputs-base %s: %s; give a directory, or a URL with its scheme",
                        base, strerror(-rc))
              : 0;
}

int manifest_load(const struct origin_options *options, struct manifest **manifest, struct why *why)
{
    const char *path = options->inputs;
    auto_free char *text = NULL;
    struct stat st;
    size_t size = 0;
    int rc = stat(path, &st) ? -errno : (size_t)st.st_size > MANIFEST_MOST_SIZE ? -EFBIG : 0;

    rc = rc ?: file_load(path, MANIFEST_MOST_SIZE, &text, &size);
    if (rc == -EFBIG)
        return why_set(why, rc, "the manifest %s is larger than %s; split the job", path,
                       units_size(MANIFEST_MOST_SIZE).text);
    if (rc)
        return why_set(why, rc, "cannot read the manifest %s: %s", path, strerror(-rc));
    if (options->mountpoint && (rc = check_for_mount(options, text, size, why)))
        return rc;
    if (!(rc = manifest_parse(path, TAKE(text), size, options->inputs_base, manifest, why)))
        (*manifest)->mtime = clock_from_timespec(st.st_mtim);
    return rc;
}

void manifest_free(struct manifest *manifest)
{
    if (!manifest)
        return;
    map_clear(&manifest->index);
    free(manifest->nodes);
    texts_free(manifest->texts);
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
