/* Packing. One op covers all the members while it writes their archive, which is an ordinary file
 * here. That is then flushed like any other, and its one intent stands for them all.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush/op.h"
#include "stage/flush/order.h"
#include "util/file.h"
#include "util/tar.h"

#define MOST_BYTES (64 * MIB)
#define MOST_MEMBERS 16384

struct member {
    uint64_t ino;
    char *path, *target;
    struct stat st;
    bool written;
    uint64_t offset;
};

struct pack {
    struct flusher *flusher;
    char *top;
    struct member *members;
    size_t count, room;
    uint64_t bytes;
    int64_t gathered; /* by the wall clock; it orders the archives */
    const struct origin_user *user;
    struct entry archive;
    uint32_t readers; /* the bits for group and others that every directory on the way allows */
    int fd;
};

/* The archive lies above the member's directories, which may keep others from it. */
static void heed_directories(struct pack *pack, uint64_t ino)
{
    struct cache *cache = pack->flusher->cache;
    uint64_t top = entry_at(cache, pack->top);
    struct entry dir;

    for (struct place place = {ino}; pack->readers && link_find(cache, place.dir, HERE, &place) &&
                                     place.dir != top && entry_get(cache, place.dir, &dir);) {
        struct acls acls = acls_of(cache, &dir);
        bool to_all = (dir.mode & (S_IXGRP | S_IXOTH)) == (S_IXGRP | S_IXOTH);
        bool to_group = dir.mode & S_IXGRP && dir.gid == pack->archive.gid;

        free(acls.posix.bytes);
        pack->readers &= acls.posix.size || acls.opaque ? 0 : to_all ? ~0U : to_group ? S_IRGRP : 0;
    }
}

static void consider(struct pack *pack, const struct dirty_entry *dirty)
{
    struct flusher *flusher = pack->flusher;
    struct entry entry;

    if (dirty->op || dirty->user != pack->user || !entry_get(flusher->cache, dirty->ino, &entry) ||
        !plan_packable(flusher->cache, &entry) ||
        (pack->count && entry.uid != pack->members[0].st.st_uid))
        return;
    auto_free char *path = entry_path(flusher->cache, dirty->ino, HERE);
    struct rule rule =
        rules_match(flusher->core->config.rules, path ? path : "", S_ISDIR(entry.mode));
    if (!path || rule.kind != RULE_PACK || rule.top != strlen(pack->top) ||
        !path_within(path, pack->top))
        return;
    if (pack->count == pack->room) {
        pack->room = 2 * pack->room + 16;
        pack->members = must(reallocarray(pack->members, pack->room, sizeof *pack->members));
    }
    struct member *member = &pack->members[pack->count++];
    *member = (struct member){entry.ino, TAKE(path),
                              blob_get(flusher->cache, BLOB_TARGET, entry.ino, NULL)};
    entry_stat(flusher->inodes, &entry, &member->st);
    pack->bytes += entry.size;
}

static void pack_free(struct pack *pack)
{
    for (size_t i = 0; i < pack->count; i++) {
        free(pack->members[i].path);
        free(pack->members[i].target);
    }
    cleanup_close(&pack->fd);
    free(pack->members);
    free(pack->top);
    free(pack);
}

int pack_prepare(struct flusher *flusher, struct dirty_entry *dirty, const struct place *place,
                 struct flush_op **result)
{
    struct pack *pack = NEW(struct pack);
    uint64_t most_bytes = space_limit(flusher->space) / 4;
    struct entry entry = {0};

    *pack = (struct pack){flusher,
                          place_path_any(flusher->cache, place, HERE),
                          .gathered = clock_wall(),
                          .user = dirty->user,
                          .readers = S_IRGRP | S_IROTH,
                          .fd = -1};
    entry_get(flusher->cache, dirty->ino, &entry);
    pack->top[rules_match(flusher->core->config.rules, pack->top, S_ISDIR(entry.mode)).top] = 0;
    consider(pack, dirty);
    if (pack->count) {
        pack->archive = entry_new(flusher->inodes, S_IFREG, entry.uid, entry.gid);
        pack->fd = body_create(flusher->cache, pack->archive.ino);
    }
    if (pack->fd < 0) {
        int rc = pack->count ? pack->fd : -EINVAL;
        pack_free(pack);
        return rc;
    }
    map_each (slot, &flusher->dirty) {
        const struct dirty_entry *other = slot->pointer;
        if (pack->count == MOST_MEMBERS || pack->bytes > MIN(MOST_BYTES, most_bytes))
            break;
        if (other != dirty && other->kind == RULE_PACK)
            consider(pack, other);
    }
    *result = op_new(flusher, dirty->ino, STEP_PACK);
    (*result)->pack = pack;
    for (size_t i = 0; i < pack->count; i++)
        heed_directories(pack, pack->members[i].ino);
    for (size_t i = 1; i < pack->count; i++)
        op_cover(*result, pack->members[i].ino);
    return 0;
}

/* Whether the member is still what was gathered, under the same path. */
static bool unchanged(const struct pack *pack, const struct member *member, struct entry *entry)
{
    struct flusher *flusher = pack->flusher;
    auto_free char *path = entry_path(flusher->cache, member->ino, HERE);

    return !dirty_find(flusher, member->ino)->changed_in_op && path &&
           !strcmp(path, member->path) && entry_get(flusher->cache, member->ino, entry) &&
           plan_packable(flusher->cache, entry);
}

/* A change is recorded before it is made, so bytes that were read before this check are whole. */
static bool still_unchanged(const struct pack *pack, const struct member *member)
{
    struct entry entry;

    LOCKED(pack->flusher->core);
    return unchanged(pack, member, &entry);
}

static int read_member(const struct pack *pack, const struct member *member, char *bytes,
                       size_t size)
{
    auto_close int fd = body_open(pack->flusher->cache, member->ino, O_RDONLY);
    ssize_t n = fd < 0 ? fd : file_read_at(fd, bytes, size, 0);

    return n < 0 ? (int)n : (size_t)n < size ? -EIO : 0;
}

static int write_member(const struct pack *pack, struct tar *tar, struct member *member)
{
    size_t size = S_ISREG(member->st.st_mode) ? member->st.st_size : 0;
    auto_free char *bytes = must(malloc(size + 1));
    int rc = size ? read_member(pack, member, bytes, size) : 0;

    if (!still_unchanged(pack, member))
        return 0;
    const char *name = member->path + (*pack->top ? strlen(pack->top) + 1 : 0);
    rc = rc ? rc : tar_add(tar, name, &member->st, member->target);
    member->offset = tar_offset(tar);
    member->written = true;
    return rc || !size ? rc : tar_write(tar, bytes, size);
}

static int by_path(const void *a, const void *b)
{
    return strcmp(((const struct member *)a)->path, ((const struct member *)b)->path);
}

int pack_write(struct pack *pack)
{
    struct tar *tar;
    struct stat st;
    int rc = tar_open(pack->fd, &tar);

    if (rc)
        return rc;
    qsort(pack->members, pack->count, sizeof *pack->members, by_path);
    for (size_t i = 0; i < pack->count && !rc; i++)
        rc = write_member(pack, tar, &pack->members[i]);
    int closed = tar_close(tar);
    if (rc || closed || fstat(pack->fd, &st) < 0)
        return rc ? rc : closed ? closed : -errno;
    pack->archive.size = st.st_size;
    pack->archive.stored = 512 * (uint64_t)st.st_blocks;
    return 0;
}

/* Whoever may read the archive may read all of it. */
static uint32_t archive_mode(const struct pack *pack)
{
    uint32_t mode = pack->readers;

    for (size_t i = 0; i < pack->count; i++) {
        const struct stat *st = &pack->members[i].st;
        if (pack->members[i].written)
            mode &= st->st_gid == pack->archive.gid || st->st_mode & S_IROTH ? st->st_mode : 0;
    }
    return S_IFREG | S_IRUSR | S_IWUSR | mode;
}

static void name_archive(struct pack *pack)
{
    struct flusher *flusher = pack->flusher;
    struct place place = {entry_at(flusher->cache, pack->top)};
    struct slot slot;

    do {
        struct timespec time = clock_to_timespec(pack->gathered++);
        char stamp[32];
        struct tm tm;

        strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%S", gmtime_r(&time.tv_sec, &tm));
        auto_free char *name =
            text_format("stagefs-%s-%s.%09ld.tar", flusher->host, stamp, time.tv_nsec);
        place = place_of(place.dir, name);
        slot = slot_get(flusher->cache, &place);
    } while (slot.here || slot.there);
    pack->archive.mode = archive_mode(pack);
    entry_born_as_archive(&pack->archive);
    entry_name(flusher->cache, &pack->archive, &place);
    entry_put(flusher->cache, &pack->archive);
}

void pack_complete(struct pack *pack, bool written)
{
    struct flusher *flusher = pack->flusher;
    struct entry *archive = &pack->archive, entry;

    for (const struct member *member = pack->members;
         written && member < pack->members + pack->count; member++) {
        if (!member->written || !unchanged(pack, member, &entry))
            continue;
        if (!archive->names)
            name_archive(pack);
        struct dirty_entry *dirty = dirty_find(flusher, member->ino);
        flush_bequeath(flusher, dirty, archive->ino);
        order_bequeath(dirty, dirty_find(flusher, archive->ino));
        packed_enter(flusher->cache, &entry, archive->ino, member->offset);
        cache_checkpoint(flusher->cache);
    }
    if (!archive->names)
        body_abandon(flusher->cache, archive->ino);
    pack_free(pack);
}
