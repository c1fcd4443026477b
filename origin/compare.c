/* Questions about any origin that take several calls. */
#include <errno.h>
#include <string.h>

#include "origin/origin.h"
#include "util/cleanup.h"

static int add_name(void *names, const char *name, uint32_t type, const struct origin_stat *st)
{
    xattr_append(names, &(struct xattr){name, "", 0});
    return 0;
}

int origin_names(struct origin *origin, const char *path, struct origin_xattrs *names)
{
    return origin->ops->list(origin, path, add_name, names);
}

static int compare_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct origin_source *source = context;
    auto_free char *ours = must(malloc(size + 1));

    return source->read(source->context, ours, size, offset)
               ?: memcmp(ours, bytes, size) ? -ESTALE
                                            : 0;
}

int origin_compare(struct origin *origin, const char *path, const struct version *version,
                   struct origin_source source)
{
    if (version->size != source.size)
        return -ESTALE;
    if (!source.size)
        return 0;
    /* One of the two may be dropped if they are equal. */
    bool before = TAKE_AS(origin_uncached, true);
    int rc = origin->ops->read(origin, path, version, 0, source.size, compare_bytes, &source);
    origin_uncached = before;
    return rc;
}

struct other_file {
    struct origin *origin;
    const char *path;
    const struct version *version;
    char *buffer;
    uint64_t offset;
};

static int fill_buffer(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct other_file *file = context;

    memcpy(file->buffer + (offset - file->offset), bytes, size);
    return 0;
}

static int read_other(void *context, void *buffer, size_t size, uint64_t offset)
{
    struct other_file *file = context;

    file->buffer = buffer;
    file->offset = offset;
    return file->origin->ops->read(file->origin, file->path, file->version, offset, size,
                                   fill_buffer, file);
}

int origin_compare_files(struct origin *origin, const char *path, const struct version *version,
                         const char *other, const struct version *other_version)
{
    struct other_file file = {origin, other, other_version};

    return origin_compare(origin, path, version,
                          (struct origin_source){other_version->size, read_other, NULL, &file});
}
