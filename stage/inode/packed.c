/* Entries that release 200f509 has put in an archive, which is a file of its state. Once the origin
 * has that, each gives way to what the origin shows under its name.
 */
#include "stage/inode/internal.h"

/* This is the stored format of BLOB_PACK. */
struct packed {
    uint64_t archive, offset;
};

static struct packed load(struct cache *cache, uint64_t ino)
{
    size_t size = 0;
    auto_free struct packed *packed = blob_get(cache, BLOB_PACK, ino, &size);

    return size == sizeof *packed ? *packed : (struct packed){0};
}

uint64_t packed_archive(struct cache *cache, uint64_t ino)
{
    return load(cache, ino).archive;
}

bool packed_in_place(const struct entry *entry)
{
    return S_ISDIR(entry->mode) && packed_now(entry);
}

bool packed_into(const struct entry *entry)
{
    return entry->flags & ENTRY_ARCHIVE;
}

bool packed_durably(struct inodes *inodes, const struct entry *entry)
{
    return packed_now(entry) && !entry_unflushed(inodes, packed_archive(inodes->cache, entry->ino));
}

bool packed_yields_to(const struct entry *entry, const struct origin_stat *st)
{
    int64_t ours = st->version.mtime % SECOND ? entry->mtime : entry->mtime / SECOND * SECOND;

    return st->version.mtime >= ours;
}

uint64_t packed_source(struct cache *cache, const struct entry *entry, struct source *source)
{
    struct entry archive;

    if (!(entry->flags & ENTRY_FROM_PACK))
        return entry->ino;
    struct packed packed = load(cache, entry->ino);
    if (!entry_get(cache, packed.archive, &archive))
        return 0;
    *source = (struct source){.version = archive.seen, .member = true, .base = packed.offset};
    return archive.ino;
}
