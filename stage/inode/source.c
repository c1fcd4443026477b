/* Where an entry's gaps are read from. */
#include <string.h>

#include "stage/inode/internal.h"

/* BLOB_BASE holds the version, and then the path. */
void source_set_base(struct cache *cache, uint64_t ino, const char *path,
                     const struct version *version)
{
    auto_free char *base = must(malloc(sizeof *version + strlen(path)));
    char *end = mempcpy(mempcpy(base, version, sizeof *version), path, strlen(path));

    blob_put(cache, BLOB_BASE, ino, base, end - base);
}

bool source_has_base(struct cache *cache, uint64_t ino)
{
    return blob_next(cache, BLOB_BASE, ino - 1) == ino;
}

void source_forget_base(struct cache *cache, uint64_t ino)
{
    blob_delete(cache, BLOB_BASE, ino);
}

static bool load_base(struct cache *cache, const struct entry *entry, struct source *source)
{
    size_t size = 0;
    auto_free char *base = entry->flags & (ENTRY_DIRTY | ENTRY_INTENT)
                               ? blob_get(cache, BLOB_BASE, entry->ino, &size)
                               : NULL;

    if (size <= sizeof source->version)
        return false;
    memcpy(&source->version, base, sizeof source->version);
    source->path = must(strdup(base + sizeof source->version));
    return true;
}

struct patches patches_of(struct cache *cache, uint64_t ino)
{
    size_t size = 0;
    auto_free struct patches *stored = blob_get(cache, BLOB_PIECES, ino, &size);

    return size == sizeof *stored ? *stored : (struct patches){0};
}

void patches_set(struct cache *cache, uint64_t ino, struct patches patches)
{
    if (patches.count)
        blob_put(cache, BLOB_PIECES, ino, &patches, sizeof patches);
    else
        blob_delete(cache, BLOB_PIECES, ino);
}

struct source source_of(const struct core *core, const struct entry *entry)
{
    struct source source = {.version = entry->seen,
                            .any_version = entry->flags & ENTRY_SPILLED,
                            .whole = entry->flags & ENTRY_WHOLE};

    if (entry->flags & ENTRY_SHED || load_base(core->cache, entry, &source))
        return source;
    if (entry->flags & ENTRY_SPILLED)
        source.pieces =
            (struct pieces){core->pieces, .count = patches_of(core->cache, entry->ino).count};
    if (entry->flags & ENTRY_APPENDED || entry_rule(core, entry).kind == RULE_LOG)
        source.version = version_growing(entry->seen);
    uint64_t holder = packed_source(core->cache, entry, &source);
    source.path = holder ? entry_path(core->cache, holder, THERE) : NULL;
    return source;
}

bool source_is_plain(const struct entry *entry)
{
    return !(entry->flags & (ENTRY_WHOLE | ENTRY_FROM_PACK));
}
