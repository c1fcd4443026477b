/* Reading a directory. The reader remembers which name each offset stands for, so a listing takes
 * linear time, and an offset keeps its meaning whatever happens to the directory.
 */
#include <string.h>
#include <unistd.h>

#include "stage/ops/internal.h"

#define DOTS 2

struct reader {
    uint64_t ino;
    struct open_file *file;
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
    return reader;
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
    link_find(stage->cache, dir, HERE, &parent);
    /* A rewind ends all earlier offsets. */
    if (!offset)
        reader->count = reader->size = 0;
    for (; offset < DOTS; offset++)
        if (!each(context, offset ? ".." : ".", offset ? parent.dir : dir, S_IFDIR, offset + 1))
            return 0;
    struct place place = seek(stage, reader, offset);
    while (entry_get(stage->cache, next_here(stage, &place), &entry)) {
        offset = offset_after(reader, offset, place.name);
        if (!each(context, place.name, entry.ino, entry.mode & S_IFMT, offset))
            break;
    }
    return 0;
}
