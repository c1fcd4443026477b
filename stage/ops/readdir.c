/* Reading a directory. The reader remembers which name each offset stands for, so a listing takes
 * linear time, and an offset keeps its meaning whatever happens to the directory.
 */
#include <string.h>
#include <unistd.h>

#include "stage/ops/internal.h"
#include "util/text.h"

#define DOTS 2
#define DIRENT_OVERHEAD 24
#define MOST_CACHED (30 * KIB) /* so that libc takes it from the kernel in one call */
#define NOTICE_START (20 * MILLISECOND)

struct reader {
    uint64_t ino;
    struct open_file *file;
    enum listing_use use;
    struct call_list pausing;
    /* The name before each offset past the dots, as its start in `names`. */
    size_t *starts;
    size_t count, most;
    char *names;
    size_t size, room;
};

int op_may_list(struct stage *stage, struct call *call, uint64_t ino)
{
    struct entry dir;

    if (!stage->core->config.shared && !stage->core->config.checks_access)
        return 0;
    SERVING(stage, call);
    return entry_get(stage->cache, ino, &dir) ? access_check(stage, call, &dir, R_OK) : -ESTALE;
}

void op_closedir(struct stage *stage, struct reader *reader)
{
    LOCKED(stage->core);
    open_file_count_opens(reader->file, -1);
    open_file_release(reader->file);
    space_directory_closed(stage->space, reader->count);
    free(reader->starts);
    free(reader->names);
    free(reader);
}

/* The name before an offset that the reader has given out, or NULL. */
static const char *name_before(const struct reader *reader, off_t offset)
{
    return offset > DOTS && (size_t)offset - DOTS <= reader->count
               ? reader->names + reader->starts[offset - DOTS - 1]
               : NULL;
}

/* The offset after a name that follows `offset`. */
static off_t offset_after(struct reader *reader, off_t offset, const char *name)
{
    const char *known = name_before(reader, offset + 1);
    size_t size = strlen(name) + 1;

    if (known && !strcmp(known, name))
        return offset + 1;
    /* The kernel asks again from the name that did not fit. */
    known = name_before(reader, (off_t)reader->count + DOTS);
    if (known && !strcmp(known, name))
        return (off_t)reader->count + DOTS;
    if (reader->count == reader->most) {
        reader->most = 2 * reader->most + 64;
        reader->starts = must(reallocarray(reader->starts, reader->most, sizeof *reader->starts));
    }
    if (!reader->names || reader->size + size > reader->room) {
        reader->room = 2 * reader->room + NAME_MAX + 1;
        reader->names = must(realloc(reader->names, reader->room));
    }
    memcpy(reader->names + reader->size, name, size);
    reader->starts[reader->count++] = reader->size;
    reader->size += size;
    return (off_t)reader->count + DOTS;
}

static uint64_t next_here(struct stage *stage, struct place *place)
{
    struct slot slot;

    while (slot_next(stage->cache, place, &slot))
        if (slot.here)
            return slot.here;
    return 0;
}

/* The kernel may stop serving a reader at any offset, so the reader learns them all now. Returns a
 * hash of the listing, or 0 if it is too long. */
static uint64_t learn_offsets(struct stage *stage, struct reader *reader)
{
    struct place place = {ROOT};
    off_t offset = DOTS;

    link_find(stage->cache, reader->ino, HERE, &place);
    uint64_t hash = text_hash(0, &place.dir, sizeof place.dir);
    place = (struct place){reader->ino};
    for (uint64_t ino; (ino = next_here(stage, &place));) {
        if (reader->size + DIRENT_OVERHEAD * reader->count > MOST_CACHED)
            return 0;
        offset = offset_after(reader, offset, place.name);
        hash = text_hash(text_hash(hash, &ino, sizeof ino), place.name, strlen(place.name));
    }
    return hash | 1;
}

static enum listing_use offer_listing(struct stage *stage, struct reader *reader,
                                      const struct entry *dir)
{
    if (kernel_listing_given_up(stage->inodes, dir->ino))
        return LISTING_LEFT;
    if (!(dir->flags & ENTRY_LISTED) || !dir->names ||
        place_rule(stage->core, &(struct place){dir->ino, "\1"}, false).ttl != FOREVER)
        return LISTING_UNUSED;
    return kernel_use_listing(stage->inodes, dir->ino, learn_offsets(stage, reader));
}

struct reader *op_opendir(struct stage *stage, uint64_t ino)
{
    struct entry dir;

    LOCKED(stage->core);
    if (!entry_get(stage->cache, ino, &dir) || dir.flags & ENTRY_DETACHED)
        return NULL;
    struct reader *reader = NEW(struct reader);
    reader->file = open_file_hold(stage->inodes, &dir);
    reader->ino = ino;
    open_file_count_opens(reader->file, 1);
    reader->use = offer_listing(stage, reader, &dir);
    return reader;
}

bool reader_is_cached(const struct reader *reader, bool *keep)
{
    *keep = reader->use == LISTING_USED || reader->use == LISTING_LEFT;
    return reader->use == LISTING_USED || reader->use == LISTING_FILLED;
}

/* The place of the name before `offset`. One that another reader gave out counts names. */
static struct place seek(struct stage *stage, struct reader *reader, off_t offset)
{
    struct place place =
        place_of(reader->ino, name_before(reader, (off_t)reader->count + DOTS) ?: "");

    if (offset <= (off_t)reader->count + DOTS)
        return place_of(reader->ino, name_before(reader, offset) ?: "");
    for (off_t at = (off_t)reader->count + DOTS; at < offset && next_here(stage, &place);)
        at = offset_after(reader, at, place.name);
    return place;
}

int op_readdir(struct stage *stage, struct call *call, struct reader *reader, off_t offset,
               reader_fn *each, void *context)
{
    struct place parent = {ROOT};
    struct entry entry;

    SERVING(stage, call);
    uint64_t dir = reader->ino;
    int rc = offset && reader->count ? 0 : fetch_listing(stage->fetcher, call, dir);
    if (rc)
        return rc == -ESTALE ? -ENOENT : rc;
    /* The kernel cannot drop a miss during this request, and lets no later one overtake that. So
     * the notice gets time to queue, and the names come in a later request. */
    bool doubt = offset < DOTS && misses_in_doubt(stage->inodes, dir);
    if (doubt && !call->ino) {
        call->ino = call->resume ? dir : 0;
        return call_park(stage->core, call, &reader->pausing, clock_now() + NOTICE_START);
    }
    link_find(stage->cache, dir, HERE, &parent);
    /* A rewind ends all earlier offsets. */
    if (!offset)
        reader->count = reader->size = 0;
    for (; offset < DOTS; offset++)
        if (!each(context, offset ? ".." : ".", offset ? parent.dir : dir, S_IFDIR, offset + 1) ||
            doubt)
            return 0;
    struct place place = seek(stage, reader, offset);
    while (entry_get(stage->cache, next_here(stage, &place), &entry)) {
        if (packed_into(&entry))
            continue;
        offset = offset_after(reader, offset, place.name);
        if (!each(context, place.name, entry.ino, entry.mode & S_IFMT, offset))
            break;
    }
    return 0;
}
