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

int origin_fill(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct origin_window *window = context;

    memcpy((char *)window->bytes + (offset - window->start), bytes, size);
    return 0;
}

static int read_file(void *context, void *buffer, size_t size, uint64_t offset)
{
    const struct origin_reader *reader = context;

    return reader->origin->ops->read(reader->origin, reader->path, reader->version, offset, size,
                                     origin_fill, &(struct origin_window){buffer, offset});
}

struct origin_source origin_source_of(struct origin_reader *reader)
{
    return (struct origin_source){reader->version->size, read_file, NULL, reader};
}

int origin_compare_files(struct origin *origin, const char *path, const struct version *version,
                         const char *other, const struct version *other_version)
{
    struct origin_reader reader = {origin, other, other_version};

    return origin_compare(origin, path, version, origin_source_of(&reader));
}
