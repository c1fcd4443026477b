#include "stage/node.h"

#include <fcntl.h>
#include <string.h>

#include "stage/flush.h"

struct node *node_hold(struct stage *stage, const struct entry *entry)
{
    struct map_slot *slot = map_put(&stage->nodes, entry->ino);
    struct node *node = slot->pointer;

    if (!node) {
        slot->pointer = node = NEW(struct node);
        node->ino = entry->ino;
        node->fd = -1;
        node->size = entry->size;
        node->mtime = entry->mtime;
        node->stored = entry->stored;
        node->cursor = NO_CURSOR;
        pthread_rwlock_init(&node->io, NULL);
    }
    node->users++;
    return node;
}

void node_release(struct stage *stage, struct node *node)
{
    uint64_t ino = node->ino;

    if (--node->users)
        return;
    node_drain(node);
    stage->unmeasured -= node->unmeasured;
    map_remove(&stage->nodes, ino);
    cleanup_close(&node->fd);
    pthread_rwlock_destroy(&node->io);
    free(node);
    entry_reap(stage, ino);
}

int node_body(struct stage *stage, struct node *node, struct entry *entry)
{
    if (node->fd >= 0)
        return 0;
    bool exists = entry->flags & ENTRY_BODY;
    auto_close int fd = exists ? body_open(stage->cache, entry->ino, O_RDWR)
                               : body_create(stage->cache, entry->ino);
    if (fd < 0)
        return fd == -ENOENT ? -EIO : fd;
    if (!exists) {
        if (entry->size && ftruncate(fd, (off_t)entry->size) < 0)
            return -errno;
        gap_add(stage->cache, entry->ino, (struct range){0, entry->size});
        entry->flags |= ENTRY_BODY;
        entry->used = clock_now();
        entry_put(stage->cache, entry);
    }
    node->fd = TAKE_FD(fd);
    node->complete = entry_complete(stage->cache, entry);
    return 0;
}

void node_measure(struct stage *stage, struct node *node, struct entry *entry)
{
    struct stat st;

    if (node->fd < 0 || fstat(node->fd, &st) < 0)
        return;
    node->stored = entry->stored = 512 * (uint64_t)st.st_blocks;
    stage->unmeasured -= TAKE_AS(node->unmeasured, 0);
}

void node_drain(struct node *node)
{
    pthread_rwlock_wrlock(&node->io);
    pthread_rwlock_unlock(&node->io);
}

void node_add_writer(struct stage *stage, struct node *node, struct entry *entry)
{
    if (node->writers++)
        return;
    node->size = entry->size;
    node->mtime = entry->mtime;
    node->dirty = false;
    if (entry->flags & ENTRY_BODY && !node_body(stage, node, entry))
        node_stamp(node);
    entry->flags |= ENTRY_WRITING;
    entry_put(stage->cache, entry);
}

/* The entry is committed first: recovery takes an open file's mtime from its body. */
static void trim(struct stage *stage, struct node *node, struct entry *entry)
{
    struct stat st;

    entry_put(stage->cache, entry);
    cache_commit(stage->cache);
    node_drain(node);
    if (fstat(node->fd, &st) < 0 || ftruncate(node->fd, st.st_size) < 0)
        log_debug("cannot trim a body: %s", strerror(errno));
}

void node_drop_writer(struct stage *stage, struct node *node, struct entry *entry)
{
    if (--node->writers)
        return;
    entry->flags &= ~(ENTRY_WRITING | ENTRY_PASSED | ENTRY_MAPPED);
    if (TAKE_AS(node->ahead, false))
        trim(stage, node, entry);
    node_measure(stage, node, entry);
    entry->used = clock_now();
    entry_put(stage->cache, entry);
    pending_closed(stage, entry);
}

void node_dirty(struct stage *stage, struct call *call, struct node *node, struct entry *entry,
                uint64_t offset)
{
    entry->flags |= ENTRY_DIRTY | (offset < entry->sent ? ENTRY_REWRITTEN : 0);
    node->sent = entry->flags & ENTRY_REWRITTEN ? 0 : entry->sent;
    node->dirty = true;
    pending_changed(stage, call, entry, NULL);
}

void node_stamp(struct node *node)
{
    /* Allocating ahead would show as a write. */
    node->growing = false;
    if (node->ahead)
        node_drain(node);
    if (node->fd >= 0)
        futimens(node->fd, (struct timespec[2]){{.tv_nsec = UTIME_OMIT}, {0}});
    node->body_mtime = 0;
}
