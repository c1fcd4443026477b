/* Packs of format 1 have no index. One is made for each, whose records are ordered by the
 * time in the pack's name.
 */
#include <limits.h>
#include <string.h>
#include <sys/param.h>

#include "origin/pack/archive.h"
#include "origin/pack/writer.h"
#include "rules/rules.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

struct scanner {
    struct archive *archive;
    struct record common;
    struct sorter records;
    int error;              /* of that */
    struct map directories; /* the ids that have a record */
    uint64_t end;           /* of the last member */
    unsigned char chunk[CHUNK];
};

/* The time follows the name's last dash; the host's name may have dashes too. */
static int64_t time_in_name(const char *name)
{
    const char *stamp = (strrchr(name, '-') ?: name) + 1;
    struct tm tm = {0};
    const char *rest = strptime(stamp, "%Y%m%dT%H%M%S.", &tm);

    if (!rest)
        return strtoll(stamp, NULL, 10);
    return clock_from_timespec((struct timespec){timegm(&tm), strtoul(rest, NULL, 10) % SECOND});
}

static int keep(struct scanner *scanner, const struct record *record)
{
    return scanner->error = scanner->error ?: sorter_add(&scanner->records, record);
}

static struct record next_record(struct scanner *scanner, uint64_t parent, const char *name)
{
    struct record record = scanner->common;

    record.parent = parent;
    record.name = name;
    record.self.number = ++scanner->common.self.number;
    return record;
}

/* Gives the id of the directory that holds the last name of `path`, which it cuts up. */
static uint64_t imply_parents(struct scanner *scanner, char *path)
{
    uint64_t parent = TOP_ID;

    for (const char *name; name = strsep(&path, "/"), path;) {
        uint64_t id = directory_id(parent, name, 0);

        if (!map_get(&scanner->directories, id).key) {
            struct record record = next_record(scanner, parent, name);

            record.kind = RECORD_DIRECTORY;
            record.flags |= RECORD_IMPLIED;
            record.object = id;
            map_put(&scanner->directories, id)->number = 1;
            keep(scanner, &record);
        }
        parent = id;
    }
    return parent;
}

static int take_content(struct scanner *scanner, struct tar *tar, struct record *record)
{
    uint64_t offset = tar_offset(tar);
    struct buffer sums = {0};
    int rc = 0;

    for (uint64_t done = 0; done < record->size && rc == 0; done += CHUNK) {
        size_t size = MIN(CHUNK, record->size - done);

        rc = archive_read(scanner->archive, scanner->chunk, size, offset + done);
        sums_add(&sums, scanner->chunk, size);
    }
    record->content = record->self;
    record->sum = sums_total(sums.bytes, sums.size);
    if (record->size && rc == 0) {
        auto_free struct record *content =
            content_record(record->content, offset, record->size, &sums);
        rc = keep(scanner, content);
    }
    free(sums.bytes);
    return rc;
}

static bool has_valid_names(const char *path)
{
    for (size_t length; *path; path += length + !!path[length]) {
        length = strcspn(path, "/");
        if (length > NAME_MAX)
            return false;
    }
    return true;
}

static int take_member(void *context, struct tar *tar, const struct tar_member *member)
{
    struct scanner *scanner = context;
    auto_free char *path = *member->path == '/' ? NULL : path_clean(member->path);
    const struct stat *st = &member->st;
    size_t length = strlen(member->target);

    if (!path || !has_valid_names(path) || (!*path && !S_ISDIR(st->st_mode)))
        return archive_fault(scanner->archive, "has a member whose path leads out of its tree");
    if (member->hard_link || member->sparse || (uint64_t)st->st_size > CONTENT_MOST ||
        !(S_ISLNK(st->st_mode) ? length && length < PATH_MAX
                               : S_ISREG(st->st_mode) || S_ISDIR(st->st_mode)))
        return archive_fault(scanner->archive, "has a kind of member that stagefs never writes");
    scanner->end = tar_offset(tar) + st->st_size;
    if (scanner->end > scanner->archive->st.version.size)
        return archive_fault(scanner->archive, "is cut: it ends within a member");
    if (!*path)
        return 0;

    const char *name = path_name(path);
    struct record record = next_record(scanner, imply_parents(scanner, path), name);
    record.kind = S_ISDIR(st->st_mode) ? RECORD_DIRECTORY : RECORD_FILE;
    record.mode = st->st_mode;
    record.uid = st->st_uid;
    record.gid = st->st_gid;
    record.mtime = clock_from_timespec(st->st_mtim);
    record.object = record.stamp = ref_hash(record.self);
    if (S_ISDIR(st->st_mode)) {
        record.object = directory_id(record.parent, name, 0);
        map_put(&scanner->directories, record.object)->number = 1;
    } else if (S_ISLNK(st->st_mode)) {
        record.extra = member->target;
        record.extra_size = length + 1;
        record.size = length;
        record.sum = content_sum(member->target, length);
    } else {
        record.size = st->st_size;
        int rc = take_content(scanner, tar, &record);
        if (rc < 0)
            return rc;
    }
    return keep(scanner, &record);
}

static int read_archive(void *context, void *buffer, size_t size, uint64_t offset)
{
    return archive_read(((struct scanner *)context)->archive, buffer, size, offset);
}

/* To libarchive, one that is cut between two members is whole, and so is one in which a header has
 * become zeros. */
static int check_end(struct scanner *scanner)
{
    uint64_t size = scanner->archive->st.version.size, at = roundup(scanner->end, TAR_BLOCK);

    if (at + TAR_END > size)
        return archive_fault(scanner->archive, "is cut: it has no end");
    for (size_t part; at < size; at += part) {
        part = MIN(CHUNK, size - at);
        int rc = archive_read(scanner->archive, scanner->chunk, part, at);
        if (rc < 0)
            return rc;
        if (*scanner->chunk || memcmp(scanner->chunk, scanner->chunk + 1, part - 1))
            return archive_fault(scanner->archive, "is damaged: it goes on after its end");
    }
    return 0;
}

static int add_to_index(void *index, const struct record *record)
{
    index_add(index, record);
    return 0;
}

int archive_scan(struct archive *archive)
{
    const struct version *version = &archive->st.version;
    const char *name = path_name(archive->path);
    auto_free struct scanner *scanner = NEW(struct scanner);
    struct footer footer = {.format = 1, .id = text_hash(0, name, strlen(name)), .parts = 1};
    auto_index index = {0};
    struct why why = {""};

    scanner->archive = archive;
    scanner->end = TAR_STAMP_SIZE;
    scanner->common = (struct record){.flags = RECORD_BY_CLOCK,
                                      .mode = S_IFDIR | 0755,
                                      .uid = version->uid,
                                      .gid = version->gid,
                                      .self.pack = footer.id,
                                      .written = time_in_name(name),
                                      .mtime = version->mtime};
    int rc = tar_each_of(read_archive, version->size, take_member, scanner, &why);
    if (*why.text) {
        auto_free char *what = text_format("cannot be read: %s", why.text);
        rc = archive_fault(archive, what);
    }
    rc = rc ?: check_end(scanner) ?: sorter_each(&scanner->records, add_to_index, &index);
    if (rc == 0) {
        index_end(&index, NULL, 0, &footer);
        footer.size = index.bytes.size;
        archive->footer = footer;
        archive_keep_index(archive, index.bytes.bytes);
    }
    sorter_clear(&scanner->records);
    map_clear(&scanner->directories);
    return rc;
}
