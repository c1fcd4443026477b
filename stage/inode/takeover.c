/* Taking over the entries of a dead daemon. */
#include <fcntl.h>
#include <sys/param.h>

#include "stage/inode/internal.h"

static void finish_truncation(struct inodes *inodes, struct entry *entry)
{
    size_t bytes = 0;
    auto_free uint64_t *size = blob_get(inodes->cache, BLOB_TRUNCATION, entry->ino, &bytes);
    auto_close int fd = bytes == sizeof *size ? body_open(inodes->cache, entry->ino, O_WRONLY) : -1;

    if (fd >= 0 && !ftruncate(fd, (off_t)*size))
        entry_load(inodes, entry->ino, entry);
    blob_delete(inodes->cache, BLOB_TRUNCATION, entry->ino);
}

/* Whether the kernel may have overwritten bytes that the origin has. Format 1 did not note that. */
static bool overwritten_unseen(struct inodes *inodes, const struct entry *entry)
{
    if (!(entry->flags & ENTRY_PASSED) || !(entry->flags & ENTRY_DIRTY))
        return false;
    return entry->flags & ENTRY_MAPPED ||
           blob_next(inodes->cache, BLOB_PREFIX, entry->ino - 1) == entry->ino ||
           (cache_found_format(inodes->cache) == 1 &&
            entry_rule(inodes->core, entry).kind != RULE_LOG);
}

void entry_take_over(struct inodes *inodes, struct entry *entry)
{
    struct range gap = {0};

    entry->checked = LONG_AGO;
    entry->used = 0;
    if (overwritten_unseen(inodes, entry)) {
        changes_unlist(inodes->cache, entry->ino);
        entry_bytes_changed(entry, 0);
    }
    if (passthrough_take_over(inodes, entry)) {
        entry_put(inodes->cache, entry);
        return;
    }
    if (entry->flags & ENTRY_WRITING) {
        finish_truncation(inodes, entry);
        gap_remove(inodes->cache, entry->ino, (struct range){entry->size, UINT64_MAX});
        /* In format 1, a truncation may have been recorded and not made. */
        while (gap_next(inodes->cache, entry->ino, gap.end, &gap))
            entry->sent = MAX(entry->sent, gap.end);
    }
    entry_taken_over(entry);
    if ((entry->flags & (ENTRY_BODY | ENTRY_DIRTY | ENTRY_INTENT)) == ENTRY_BODY) {
        auto_close int fd = body_open(inodes->cache, entry->ino, O_PATH);
        struct stat st;
        if (fd == -ENOENT || (fd >= 0 && !fstat(fd, &st) && (uint64_t)st.st_size != entry->size))
            body_drop(inodes->cache, entry);
    }
    entry_put(inodes->cache, entry);
}
