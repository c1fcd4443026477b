/* Opening a pack, and searching its index. */
#include "origin/pack/archive.h"

#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/tar.h"
#include "util/text.h"

#define FILTER_BITS_PER_RECORD 32
#define NEWER "has a format that is newer than this program; use a newer stagefs"

/* Goes down from the record at `level` to a leaf: towards a key, or without one to the first. */
static int descend(struct cursor *cursor, size_t level, uint64_t parent, const char *name)
{
    while (level--) {
        const struct record branch = cursor->record;
        __typeof__(*cursor->levels) *here = &cursor->levels[level];

        archive_release(TAKE(here->cached));
        here->offset = branch.offset;
        int rc = archive_block(cursor->archive, &branch, !level, &here->cached, &here->block);
        if (rc < 0)
            return rc;
        if (!here->block->count && cursor->archive->footer.height)
            return archive_fault(cursor->archive, "is damaged: its index has an empty block");
        here->at = name ? block_seek(here->block, parent, name) : 0;
        if (level && here->at)
            here->at--;
        if (here->at < here->block->count)
            block_get(here->block, here->at, &cursor->record);
    }
    return 0;
}

int cursor_next(struct cursor *cursor)
{
    for (size_t level = 0; level <= cursor->archive->footer.height; level++) {
        __typeof__(*cursor->levels) *here = &cursor->levels[level];

        if (++here->at >= here->block->count)
            continue;
        /* A block that several branches led to would make a small index endless. */
        uint64_t previous = level ? cursor->levels[0].offset : 0;
        block_get(here->block, here->at, &cursor->record);
        int rc = descend(cursor, level, 0, NULL);
        if (rc == 0 && level && cursor->levels[0].offset <= previous)
            return archive_fault(cursor->archive, "is damaged: its index is out of order");
        return rc ?: 1;
    }
    return 0;
}

int cursor_seek(struct cursor *cursor, struct archive *archive, uint64_t parent, const char *name)
{
    const struct footer *footer = &archive->footer;

    cursor->archive = archive;
    cursor->record =
        (struct record){.offset = footer->root, .size = footer->root_size, .sum = footer->root_sum};
    int rc = descend(cursor, footer->height + 1, parent, name);
    if (rc < 0)
        return rc;
    return cursor->levels[0].at < cursor->levels[0].block->count ? 1 : cursor_next(cursor);
}

void cursor_close(struct cursor *cursor)
{
    for (size_t level = 0; level < HEIGHT_MOST; level++)
        archive_release(TAKE(cursor->levels[level].cached));
}

uint64_t archive_key_hash(uint64_t parent, const char *name)
{
    return directory_id(parent, name ?: "", 0);
}

static size_t filter_bit(const struct archive *archive, uint64_t key_hash, unsigned which)
{
    return (uint32_t)(key_hash >> 32 * which) % archive->filter_bits;
}

bool archive_may_have(const struct archive *archive, uint64_t key_hash)
{
    for (unsigned which = 0; archive->filter && which < 2; which++)
        if (isclr(archive->filter, filter_bit(archive, key_hash, which)))
            return false;
    return true;
}

/* Also proves the root, so that a fault there shows at once. */
static int make_filter(struct archive *archive)
{
    __attribute__((cleanup(cursor_close))) struct cursor cursor = {0};
    const struct footer *footer = &archive->footer;

    if (footer->height) {
        const struct record root = {
            .offset = footer->root, .size = footer->root_size, .sum = footer->root_sum};
        return archive_block(archive, &root, false, &cursor.levels[0].cached,
                             &cursor.levels[0].block);
    }
    int rc = cursor_seek(&cursor, archive, 0, "");
    if (rc < 0)
        return rc;
    archive->filter_bits = FILTER_BITS_PER_RECORD * (cursor.levels[0].block->count + 1) - 1;
    archive->filter = must(calloc(howmany(archive->filter_bits, NBBY), 1));
    for (; rc > 0; rc = cursor_next(&cursor))
        for (unsigned i = 0; i < 4; i++) {
            uint64_t hash =
                archive_key_hash(cursor.record.parent, i < 2 ? cursor.record.name : NULL);
            size_t bit = filter_bit(archive, hash, i % 2);

            setbit(archive->filter, bit);
        }
    return rc;
}

static int by_number(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

    return (a > b) - (a < b);
}

bool archive_includes(const struct archive *archive, uint64_t id)
{
    return archive->footer.include_count &&
           bsearch(&id, archive->includes, archive->footer.include_count, sizeof id, by_number);
}

static int read_includes(struct archive *archive)
{
    const struct footer *footer = &archive->footer;
    size_t size = footer->include_count * sizeof(uint64_t);

    if (footer->include_count > INCLUDES_MOST)
        return archive_fault(archive, "is damaged: it claims to replace too many packs");
    archive->includes = must(malloc(size + 1));
    int rc = archive_read(archive, archive->includes, size, footer->start + footer->includes);
    if (rc == 0 && text_hash(0, archive->includes, size) != footer->include_sum)
        return archive_fault(archive, "is damaged: its index fails its checks");
    for (size_t i = 0; rc == 0 && i < footer->include_count; i++)
        archive->includes[i] = word_at(archive->includes, i);
    return rc;
}

static int open_without_footer(struct archive *archive)
{
    char head[TAR_STAMP_SIZE] = "";
    int rc = archive_read(archive, head, MIN(sizeof head, archive->st.version.size), 0);
    unsigned format = tar_format(head);

    if (rc < 0)
        return rc;
    if (format == 1)
        return archive_scan(archive);
    if (format > PACK_FORMAT)
        return archive_fault(archive, NEWER);
    if (format)
        return archive_fault(archive, "is cut or damaged: it does not end with its index");
    return archive_fault(archive, "was not written by stagefs, or is damaged; move it away");
}

static int read_footer(struct archive *archive)
{
    const uint64_t size = archive->st.version.size;
    unsigned char bytes[FOOTER_SIZE];

    if (size < FOOTER_SIZE + TAR_END)
        return open_without_footer(archive);
    int rc = archive_fetch_end(archive)
                 ?: archive_read(archive, bytes, sizeof bytes, size - TAR_END - sizeof bytes);
    if (rc < 0)
        return rc;
    rc = footer_decode(bytes, size, &archive->footer);
    if (rc == -ENOENT)
        return open_without_footer(archive);
    if (rc < 0)
        return archive_fault(archive, rc == -EPROTO ? NEWER : "is damaged: its footer is wrong");
    return read_includes(archive);
}

int archive_open(struct archive *archive)
{
    const struct version *version = &archive->st.version;

    if (!S_ISREG(version->mode))
        return archive_fault(archive, "is no regular file; move it away");
    if (!version->size)
        return archive_fault(archive, "is empty");
    if (archive->store->origin->can & ORIGIN_OWNERS && !version->uid &&
        version->mode & (S_IWOTH | (version->gid ? S_IWGRP : 0)))
        return archive_fault(archive, "is root's, but others may write to it; if you trust it, "
                                      "run 'chmod go-w' on it");
    return read_footer(archive) ?: make_filter(archive);
}
