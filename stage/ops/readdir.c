/* Reading a directory. An offset counts names; the reader remembers which name it stands for, so a
 * listing takes linear time and survives changes to the directory.
 */
#include <string.h>

#include "stage/ops/internal.h"

#define DOTS 2

struct reader {
    uint64_t ino;
    struct open_file *file;
    /* The names before each of the offsets from `first` on, each with its NUL. The kernel may go on
     * from anywhere in the latest reply. */
    char *names;
    size_t size, room;
    off_t first;
};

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
    space_directory_closed(stage->space, reader->first);
    free(reader->names);
    free(reader);
}

static void remember(struct reader *reader, const char *name)
{
    size_t size = strlen(name) + 1;

    if (reader->size + size > reader->room) {
        reader->room = 2 * reader->room + NAME_MAX + 1;
        reader->names = must(realloc(reader->names, reader->room));
    }
    memcpy(reader->names + reader->size, name, size);
    reader->size += size;
}

static uint64_t next_here(struct stage *stage, struct place *place)
{
    struct slot slot;

    while (slot_next(stage->cache, place, &slot))
        if (slot.here)
            return slot.here;
    return 0;
}

/* The place of the name before `offset`. */
static struct place seek(struct stage *stage, const struct reader *reader, off_t offset)
{
    struct place place = {reader->ino};
    off_t at = reader->first;

    for (size_t i = 0; offset > DOTS && i < reader->size; i += strlen(reader->names + i) + 1)
        if (at++ == offset)
            return place_of(place.dir, reader->names + i);
    for (at = DOTS; at < offset && next_here(stage, &place); at++)
        ;
    return place;
}

int op_readdir(struct stage *stage, struct call *call, struct reader *reader, off_t offset,
               reader_fn *each, void *context)
{
    struct place parent = {ROOT};
    struct entry entry;

    SERVING(stage, call);
    uint64_t dir = reader->ino;
    int rc = offset && reader->size ? 0 : fetch_listing(stage->fetcher, call, dir);
    if (rc)
        return rc == -ESTALE ? -ENOENT : rc;
    link_find(stage->cache, dir, HERE, &parent);
    for (; offset < DOTS; offset++)
        if (!each(context, offset ? ".." : ".", offset ? parent.dir : dir, S_IFDIR, offset + 1))
            return 0;
    struct place place = seek(stage, reader, offset);
    reader->first = offset;
    reader->size = 0;
    remember(reader, place.name);
    while (entry_get(stage->cache, next_here(stage, &place), &entry) &&
           each(context, place.name, entry.ino, entry.mode & S_IFMT, ++offset))
        remember(reader, place.name);
    return 0;
}
