/* Packing. The archive is made here as an ordinary file, and flushed like any other; its members
 * then need no flush of their own, and can be fetched back from it.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"
#include "util/file.h"
#include "util/tar.h"

/* An archive is written under the stage's lock, so it is kept small. */
#define MOST_BYTES (64 * MIB)
#define MOST_MEMBERS 16384

struct member {
    struct pend *pend;
    char *path;
    uint64_t offset;
};

struct pack {
    struct stage *stage;
    char *top;
    struct member *members;
    size_t count;
    uint64_t bytes;
};

static void consider(struct pack *pack, struct pend *pend)
{
    struct stage *stage = pack->stage;
    struct entry entry;

    if (pend->flight || !entry_get(stage->cache, pend->ino, &entry) ||
        !plan_packable(&stage->planner, &entry))
        return;
    auto_free char *path = entry_path(stage->cache, pend->ino, HERE);
    struct rule rule = rules_match(stage->config.rules, path ? path : "", S_ISDIR(entry.mode));
    if (!path || rule.kind != RULE_PACK || rule.top != strlen(pack->top) ||
        !path_within(path, pack->top))
        return;
    pack->bytes += entry.size;
    pack->members[pack->count++] = (struct member){pend, TAKE(path)};
}

static int add_member(struct pack *pack, struct tar *tar, struct member *member)
{
    struct stage *stage = pack->stage;
    struct entry entry;
    struct stat st;

    entry_get(stage->cache, member->pend->ino, &entry);
    entry_stat(stage, &entry, &st);
    auto_free char *target = blob_get(stage->cache, BLOB_TARGET, entry.ino, NULL);
    int rc = tar_add(tar, member->path + (*pack->top ? strlen(pack->top) + 1 : 0), &st, target);
    member->offset = tar_offset(tar);
    if (rc || !S_ISREG(entry.mode) || !entry.size)
        return rc;
    auto_close int fd = body_open(stage->cache, entry.ino, O_RDONLY);
    auto_free char *bytes = must(malloc(entry.size));
    ssize_t n = fd < 0 ? fd : file_read_at(fd, bytes, entry.size, 0);
    return n < 0 ? (int)n : (uint64_t)n < entry.size ? -EIO : tar_write(tar, bytes, n);
}

static int by_path(const void *a, const void *b)
{
    return strcmp(((const struct member *)a)->path, ((const struct member *)b)->path);
}

static int write_archive(struct pack *pack, struct entry *archive)
{
    auto_close int fd = body_create(pack->stage->cache, archive->ino);
    struct tar *tar;
    struct stat st;

    if (fd < 0)
        return fd;
    archive->flags = ENTRY_BODY | ENTRY_DIRTY | ENTRY_ARCHIVE | ENTRY_XATTRS_KNOWN;
    int rc = tar_open(fd, &tar);
    if (rc)
        return rc;
    qsort(pack->members, pack->count, sizeof *pack->members, by_path);
    for (size_t i = 0; i < pack->count && !rc; i++)
        rc = add_member(pack, tar, &pack->members[i]);
    int closed = tar_close(tar);
    if (rc || closed || fstat(fd, &st) < 0)
        return rc ? rc : closed ? closed : -errno;
    archive->size = st.st_size;
    archive->stored = 512 * (uint64_t)st.st_blocks;
    return 0;
}

/* Whoever may read the archive may read all of it. */
static uint32_t archive_mode(struct pack *pack, gid_t gid)
{
    uint32_t mode = S_IRGRP | S_IROTH;
    struct entry entry;

    for (size_t i = 0; i < pack->count; i++)
        if (entry_get(pack->stage->cache, pack->members[i].pend->ino, &entry))
            mode &= entry.mode & (entry.gid == gid || entry.mode & S_IROTH ? ~0U : 0);
    return S_IFREG | S_IRUSR | S_IWUSR | mode;
}

static struct place archive_place(struct stage *stage, uint64_t dir)
{
    struct timespec now = clock_to_timespec(clock_wall());
    char stamp[32];
    struct tm tm;

    strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%S", gmtime_r(&now.tv_sec, &tm));
    auto_free char *name = text_format("stagefs-%s-%s.%09ld.tar", stage->host, stamp, now.tv_nsec);
    return place_of(dir, name);
}

static void retire(struct stage *stage, const struct member *member, uint64_t archive)
{
    struct packed packed = {archive, member->offset};
    struct entry entry;

    entry_get(stage->cache, member->pend->ino, &entry);
    pending_bequeath(stage, member->pend, archive);
    marker_inherit(stage, member->pend, pend_find(stage, archive));
    blob_put(stage->cache, BLOB_PACK, entry.ino, &packed, sizeof packed);
    entry.flags =
        (entry.flags & ~ENTRY_CHANGES) | ENTRY_PACKED | (S_ISREG(entry.mode) ? ENTRY_FROM_PACK : 0);
    entry.checked = clock_now();
    entry_put(stage->cache, &entry);
    pending_review(stage, entry.ino);
    cache_checkpoint(stage->cache);
}

static int publish(struct pack *pack)
{
    struct stage *stage = pack->stage;
    struct entry first;

    if (!pack->count || !entry_get(stage->cache, pack->members[0].pend->ino, &first))
        return -EINVAL;
    struct entry archive = entry_new(stage, archive_mode(pack, first.gid), first.uid, first.gid);
    int rc = write_archive(pack, &archive);
    if (rc) {
        body_drop(stage->cache, &archive);
        return rc;
    }
    struct place place = archive_place(stage, entry_at(stage, pack->top));
    entry_name(stage, &archive, &place);
    entry_put(stage->cache, &archive);
    for (size_t i = 0; i < pack->count; i++)
        retire(stage, &pack->members[i], archive.ino);
    return 0;
}

struct pend *pack_pend(struct stage *stage, uint64_t ino)
{
    auto_free struct packed *packed = blob_get(stage->cache, BLOB_PACK, ino, NULL);

    return packed ? pend_find(stage, packed->archive) : NULL;
}

int pack_gather(struct stage *stage, struct pend *pend, const struct place *place)
{
    auto_free char *top = place_path_any(stage->cache, place, HERE);
    auto_free struct member *members = must(calloc(MOST_MEMBERS, sizeof *members));
    struct pack pack = {stage, top, members};
    struct entry entry;

    entry_get(stage->cache, pend->ino, &entry);
    top[rules_match(stage->config.rules, top, S_ISDIR(entry.mode)).top] = 0;
    consider(&pack, pend);
    map_each (slot, &stage->pends) {
        struct pend *other = slot->pointer;
        if (pack.count == MOST_MEMBERS || pack.bytes > MIN(MOST_BYTES, stage->limit / 4))
            break;
        if (other != pend && other->kind == RULE_PACK)
            consider(&pack, other);
    }
    int rc = publish(&pack);
    for (size_t i = 0; i < pack.count; i++)
        free(members[i].path);
    return rc;
}
