/* Finding open files: by number, and among those that have grown or may have parts to evict. */
#include "stage/inode/internal.h"

void permit_end_writes(struct open_file *file)
{
    if (!file->permits.write)
        return;
    pthread_mutex_lock(&file->permits.turn);
    file->permits.write = false;
    pthread_mutex_unlock(&file->permits.turn);
}

struct open_file *open_file_find(const struct inodes *inodes, uint64_t ino)
{
    struct open_file *file = map_get(&inodes->files, ino).pointer;

    if (file)
        permit_end_writes(file);
    return file;
}

struct open_info open_info(const struct inodes *inodes, uint64_t ino)
{
    const struct open_file *file = open_file_find(inodes, ino);

    if (!file)
        return (struct open_info){0};
    return (struct open_info){.held = true,
                              .opens = file->opens,
                              .writers = file->writers,
                              .rewriters = file->rewriters,
                              .kept = file->keepers,
                              .filling = !LIST_EMPTY(&file->fills),
                              .passthrough = file->passthrough.on,
                              .overwritten = file->passthrough.overwriters,
                              .mapped = file->passthrough.mapped,
                              .direct = file->direct,
                              .size = file->size,
                              .cursor = file->cursor,
                              .last_dir = file->last_dir};
}

void open_files_each(struct inodes *inodes, bool (*each)(void *context, uint64_t ino),
                     void *context)
{
    map_each (slot, &inodes->files)
        if (!each(context, slot->key))
            break;
}

static void unlist_evictable(struct open_file *file)
{
    if (file->evictable_in)
        TAILQ_REMOVE(file->evictable_in, file, evictable);
    file->evictable_in = NULL;
}

void open_file_may_evict(struct open_file *file)
{
    unlist_evictable(file);
    file->evictable_in = &file->inodes->evictable[file->writers > 0];
    TAILQ_INSERT_TAIL(file->evictable_in, file, evictable);
}

uint64_t open_files_next_evictable(struct inodes *inodes, bool writers)
{
    struct open_file *file = TAILQ_FIRST(&inodes->evictable[writers]);

    if (!file)
        return 0;
    unlist_evictable(file);
    /* Its next read lists it again. */
    file->permits.read = false;
    return file->ino;
}

static void unlist_grown(struct open_file *file)
{
    if (file->grown.le_prev)
        LIST_REMOVE(file, grown);
    file->grown.le_prev = NULL;
}

void open_file_expect_growth(struct open_file *file)
{
    if (!file->grown.le_prev)
        LIST_INSERT_HEAD(&file->inodes->grown, file, grown);
}

void open_file_grow(struct open_file *file, uint64_t bytes)
{
    if (!bytes)
        return;
    file->unmeasured += bytes;
    file->inodes->usage.unmeasured += bytes;
}

struct open_file *open_files_next_grown(struct inodes *inodes)
{
    struct open_file *file = LIST_FIRST(&inodes->grown);

    if (file) {
        permit_end_writes(file);
        unlist_grown(file);
    }
    return file;
}

void open_file_unlist(struct open_file *file)
{
    unlist_evictable(file);
    unlist_grown(file);
}
