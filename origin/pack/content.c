/* A file's bytes, from whichever pack has them by now. */
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/pack/view.h"
#include "util/text.h"

#define PIECE (16 * CHUNK)

static int find_in(struct archive *archive, struct pack_ref content, struct row *found)
{
    __attribute__((cleanup(cursor_close))) struct cursor cursor = {0};
    struct content_key key = content_key(content);
    int rc = cursor_seek(&cursor, archive, content.pack, key.name);

    if (rc > 0 && !key_compare(content.pack, key.name, &cursor.record))
        *found = (struct row){record_copy(&cursor.record), archive};
    return MIN(rc, 0);
}

/* Packs that a merge has replaced come last: they are about to go, but may have what it dropped. */
static int search(const struct snapshot *snapshot, uint32_t author, struct pack_ref content,
                  struct row *found)
{
    int rc = 0;

    *found = (struct row){0};
    for (size_t i = 0; i < snapshot->active_count + snapshot->count && !rc && !found->record; i++) {
        struct archive *archive = i < snapshot->active_count
                                      ? snapshot->active[i]
                                      : snapshot->all[i - snapshot->active_count];

        if (!archive->unreadable && !archive->fault && author_of(archive) == author &&
            (archive->footer.id == content.pack || archive_includes(archive, content.pack)))
            rc = find_in(archive, content, found);
    }
    return rc;
}

bool record_borrows(const struct record *record, const struct archive *archive)
{
    return S_ISREG(record->mode) && record->size && record->content.pack != archive->footer.id &&
           !archive->footer.include_count;
}

int content_was_dropped(const struct snapshot *snapshot, uint32_t author, struct pack_ref content)
{
    struct row found;

    for (size_t i = 0; i < snapshot->merged_count; i++)
        if (author_of(snapshot->merged[i]) == author &&
            archive_includes(snapshot->merged[i], content.pack)) {
            int rc = search(snapshot, author, content, &found);
            auto_free struct record *record = found.record;

            return rc ?: !record;
        }
    return 0;
}

int content_find(const struct snapshot *snapshot, uint32_t author, struct pack_ref content,
                 struct row *found)
{
    int rc = search(snapshot, author, content, found);

    if (rc || found->record)
        return rc;
    if (snapshot->fault)
        return why_set(origin_detail(), -EIO, "%s", snapshot->fault);
    return why_set(origin_detail(), -ESTALE, "no pack in %s holds its bytes any more",
                   *snapshot->top ? snapshot->top : "the origin's root");
}

int content_read(const struct snapshot *snapshot, const struct pack_entry *entry, uint64_t offset,
                 uint64_t size, origin_sink_fn *sink, void *context)
{
    const uint64_t whole = entry->st.version.size, end = offset + size;
    struct row found;

    if (offset > whole || size > whole - offset)
        return -ESTALE;
    if (!size)
        return 0;
    int rc = content_find(snapshot, entry->author, entry->content, &found);
    auto_free struct record *content = found.record;
    if (!content)
        return rc;
    if (content->size != whole || content->offset > INT64_MAX ||
        (whole > CHUNK && sums_total(content->extra, content->extra_size) != entry->sum))
        return archive_fault(found.archive, "is damaged: its index contradicts itself");

    const uint64_t first = offset / CHUNK * CHUNK, last = MIN(roundup(end, CHUNK), whole);
    auto_free char *buffer = must(malloc(MIN(PIECE, last - first)));
    for (uint64_t at = first, part; at < last && !rc; at += part) {
        part = MIN(PIECE, last - at);
        rc = archive_read(found.archive, buffer, part, content->offset + at);
        for (uint64_t done = 0; done < part && !rc; done += CHUNK)
            if (text_hash(0, buffer + done, MIN(CHUNK, part - done)) !=
                (whole > CHUNK ? word_at(content->extra, (at + done) / CHUNK) : entry->sum))
                rc = archive_fault(found.archive, "is damaged: a file fails its checksum");
        uint64_t from = MAX(at, offset);
        rc = rc ?: sink(context, buffer + (from - at), MIN(at + part, end) - from, from);
    }
    return rc;
}

static int copy_out(void *context, const void *bytes, size_t size, uint64_t offset)
{
    memcpy((char *)context + offset, bytes, size);
    return 0;
}

int content_load(const struct snapshot *snapshot, const struct record *record, uint32_t author,
                 void **bytes)
{
    const struct pack_entry entry = {.st.version.size = record->size,
                                     .content = record->content,
                                     .sum = record->sum,
                                     .author = author};
    auto_free void *buffer = must(malloc(record->size + 1));
    int rc = content_read(snapshot, &entry, 0, record->size, copy_out, buffer);

    if (rc == 0)
        *bytes = TAKE(buffer);
    return rc;
}
