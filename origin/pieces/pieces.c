#include "origin/pieces/pieces.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/map.h"
#include "util/text.h"
#include "util/units.h"

#define TEMPORARY 0 /* the number of a piece on its way */
#define MOST_EXTENTS (UINT64_C(1) << 28)

/* A piece is a header, its extents in order, and their bytes. Only the node that wrote it reads it,
 * and it is part of that node's state: see CACHE_FORMAT. */
struct header {
    uint64_t keep, count;
};

/* The file's bytes from `start` to `end` are in `piece` (0: in the file itself), from `at` on. */
struct extent {
    uint64_t start, end, piece, at;
};

/* What lies between its extents is zeros. */
struct layout {
    uint64_t pieces; /* that it has taken in */
    struct extent *extents;
    size_t count;
};

struct pieces_table {
    pthread_mutex_t lock;
    struct map layouts; /* by the hash of the file's name, which outlasts its directory's renames */
};

struct pieces_table *pieces_table_new(void)
{
    struct pieces_table *table = NEW(struct pieces_table);

    pthread_mutex_init(&table->lock, NULL);
    return table;
}

/* No file's own number begins with two zeros. */
static char *piece_path(const struct pieces *file, uint64_t piece)
{
    const char *number = strrchr(file->path, '-') + 1;

    return text_format("%.*s0%.*s%06" PRIx64 ".tmp", (int)(number - file->path), file->path,
                       (int)strcspn(number, "."), number, piece);
}

/* Writing */

struct draft {
    struct header header;
    struct extent *extents;
    const struct origin_source *source;
    uint64_t size;
};

/* The first extent that ends after `offset`: in the file, or `in_piece`. */
static size_t search(const struct extent *extents, size_t count, uint64_t offset, bool in_piece)
{
    size_t low = 0;

    for (size_t high = count; low < high;) {
        const struct extent *middle = &extents[low + (high - low) / 2];
        if ((in_piece ? middle->at + middle->end - middle->start : middle->end) > offset)
            high = middle - extents;
        else
            low = middle - extents + 1;
    }
    return low;
}

static uint64_t bytes_start(const struct header *header)
{
    return sizeof *header + header->count * sizeof(struct extent);
}

static int read_draft(void *context, void *buffer, size_t size, uint64_t offset)
{
    const struct draft *draft = context;
    const uint64_t listed = sizeof draft->header, bytes = bytes_start(&draft->header);
    int rc = 0;

    for (uint64_t at = offset, end = offset + size, stop; !rc && at < end; at = stop) {
        char *to = (char *)buffer + (at - offset);

        if (at < listed) {
            stop = MIN(end, listed);
            memcpy(to, (const char *)&draft->header + at, stop - at);
        } else if (at < bytes) {
            stop = MIN(end, bytes);
            memcpy(to, (const char *)draft->extents + (at - listed), stop - at);
        } else {
            const struct extent *in =
                &draft->extents[search(draft->extents, draft->header.count, at, true)];
            stop = MIN(end, in->at + in->end - in->start);
            rc =
                draft->source->read(draft->source->context, to, stop - at, in->start + at - in->at);
        }
    }
    return rc;
}

static bool all_is_data(void *context, uint64_t offset, uint64_t *start, uint64_t *end)
{
    *start = offset;
    *end = ((const struct draft *)context)->size;
    return *start < *end;
}

static int go_ahead(void *context, const struct version *version)
{
    return 0;
}

static void find_extents(struct draft *draft, uint64_t piece)
{
    const struct origin_source *source = draft->source;
    size_t count = 0, room = 0;

    for (uint64_t start, end = 0; source->data(source->context, end, &start, &end);) {
        if (count == room)
            draft->extents =
                must(reallocarray(draft->extents, room = 2 * room + 4, sizeof *draft->extents));
        draft->extents[count++] = (struct extent){start, end, piece};
    }
    draft->header.count = count;
    draft->size = bytes_start(&draft->header);
    for (size_t i = 0; i < count; i++) {
        draft->extents[i].at = draft->size;
        draft->size += draft->extents[i].end - draft->extents[i].start;
    }
}

int pieces_add(struct origin *origin, const struct pieces *file, uint64_t keep,
               const struct origin_source *source, const struct origin_attrs *attrs,
               struct origin_stat *st)
{
    auto_free char *path = piece_path(file, file->count + 1);
    auto_free char *temporary = piece_path(file, TEMPORARY);
    struct draft draft = {{MIN(keep, source->size)}, .source = source};

    find_extents(&draft, file->count + 1);
    struct origin_put put = {path,       temporary,
                             *attrs,     {draft.size, read_draft, all_is_data, &draft},
                             .since = 1, .publishing = go_ahead};
    int rc = origin->ops->put(origin, &put, st);
    free(draft.extents);
    return rc;
}

static int remove_piece(struct origin *origin, const char *path)
{
    int rc = origin->ops->remove(origin, path, S_IFREG, NULL);

    return rc == -ENOENT ? 0 : rc;
}

int pieces_undo(struct origin *origin, const struct pieces *file)
{
    auto_free char *path = piece_path(file, file->count + 1);
    auto_free char *temporary = piece_path(file, TEMPORARY);
    int rc = remove_piece(origin, temporary) ?: remove_piece(origin, path);

    return rc || !origin->ops->abandon ? rc : origin->ops->abandon(origin, path, temporary);
}

/* Reading */

static uint64_t key_of(const struct pieces *file)
{
    const char *name = path_name(file->path);

    return text_hash(0, name, strlen(name)) ?: 1;
}

/* Needs the lock. */
static struct layout *layout_of(const struct pieces *file)
{
    struct map_slot *slot = map_put(&file->table->layouts, key_of(file));

    if (!slot->pointer) {
        struct layout *layout = slot->pointer = NEW(struct layout);
        *layout = (struct layout){0, NEW(struct extent), 1};
        layout->extents->end = UINT64_MAX;
    }
    return slot->pointer;
}

static void lay_over(struct layout *layout, const struct header *header, const struct extent *added)
{
    struct extent *all = must(calloc(layout->count + 2 * header->count + 1, sizeof *all));
    size_t count = 0, old = 0;

    for (size_t i = 0; i <= header->count; i++) {
        const uint64_t from = i ? added[i - 1].end : 0;
        const uint64_t until = MIN(header->keep, i < header->count ? added[i].start : UINT64_MAX);

        for (; old < layout->count; old++) {
            const struct extent *was = &layout->extents[old];
            const uint64_t start = MAX(was->start, from), end = MIN(was->end, until);
            if (start < end)
                all[count++] =
                    (struct extent){start, end, was->piece, was->at + start - was->start};
            if (was->end > until)
                break;
        }
        if (i < header->count)
            all[count++] = added[i];
    }
    free(layout->extents);
    *layout = (struct layout){layout->pieces + 1, all, count};
}

static int take_in(struct origin *origin, const struct pieces *file, uint64_t piece)
{
    auto_free char *path = piece_path(file, piece);
    struct header header;
    int rc = origin->ops->read(origin, path, NULL, 0, sizeof header, origin_fill,
                               &(struct origin_window){&header});

    if (rc || header.count > MOST_EXTENTS)
        return rc ?: -ESTALE;
    auto_free struct extent *added = must(calloc(header.count + 1, sizeof *added));
    if (header.count)
        rc = origin->ops->read(origin, path, NULL, sizeof header, header.count * sizeof *added,
                               origin_fill, &(struct origin_window){added, sizeof header});
    for (size_t i = 0; !rc && i < header.count; i++)
        if (added[i].piece != piece || added[i].start >= added[i].end ||
            (i && added[i].start < added[i - 1].end))
            rc = -ESTALE;
    pthread_mutex_lock(&file->table->lock);
    struct layout *layout = layout_of(file);
    if (!rc && layout->pieces + 1 == piece)
        lay_over(layout, &header, added);
    pthread_mutex_unlock(&file->table->lock);
    return rc;
}

/* The first extent that ends after `offset`, or an empty one at the end of all. */
static int locate(struct origin *origin, const struct pieces *file, uint64_t offset,
                  struct extent *found)
{
    for (;;) {
        pthread_mutex_lock(&file->table->lock);
        const struct layout *layout = layout_of(file);
        const uint64_t has = layout->pieces;
        const size_t index = search(layout->extents, layout->count, offset, false);
        *found = index < layout->count ? layout->extents[index]
                                       : (struct extent){UINT64_MAX, UINT64_MAX};
        pthread_mutex_unlock(&file->table->lock);
        int rc = has < file->count ? take_in(origin, file, has + 1) : 0;
        if (rc || has >= file->count)
            return rc;
    }
}

struct relay {
    const struct extent *extent;
    origin_sink_fn *sink;
    void *context;
};

static int relay_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct relay *relay = context;

    return relay->sink(relay->context, bytes, size,
                       offset - relay->extent->at + relay->extent->start);
}

int pieces_read(struct origin *origin, const struct pieces *file, uint64_t offset, uint64_t size,
                origin_sink_fn *sink, void *context)
{
    static char zeros[64 * KIB];
    struct extent in;
    int rc = 0;

    for (uint64_t at = offset, end = offset + size, stop; !rc && at < end; at = stop) {
        if ((rc = locate(origin, file, at, &in)))
            break;
        stop = MIN(end, at < in.start ? MIN(in.start, at + sizeof zeros) : in.end);
        auto_free char *path = in.piece ? piece_path(file, in.piece) : NULL;
        rc = at < in.start
                 ? sink(context, zeros, stop - at, at)
                 : origin->ops->read(origin, path ?: file->path, NULL, in.at + at - in.start,
                                     stop - at, relay_bytes, &(struct relay){&in, sink, context});
    }
    return rc;
}

int pieces_remove(struct origin *origin, const struct pieces *file)
{
    int rc = 0;

    for (uint64_t piece = 1; !rc && piece <= file->count; piece++) {
        auto_free char *path = piece_path(file, piece);
        rc = remove_piece(origin, path);
    }
    pthread_mutex_lock(&file->table->lock);
    struct layout *layout = layout_of(file);
    map_remove(&file->table->layouts, key_of(file));
    pthread_mutex_unlock(&file->table->lock);
    free(layout->extents);
    free(layout);
    return rc;
}
