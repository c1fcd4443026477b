/* Reading and extending an archive's stream. */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "origin/rescue/internal.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

#define MAGIC "stagefs rescue\n"
#define MOST_IN_FRAME (TRAFFIC_PIECE_MAX - sizeof(struct frame))

static uint64_t header_sum(const struct header *header)
{
    return text_hash(0, header, offsetof(struct header, sum));
}

/* It takes a word at a time, since checkpoints are large and time is short. */
static uint64_t frame_sum(const struct rescue_archive *archive, size_t size)
{
    const uint64_t place[] = {archive->header.made, archive->offset, size};
    const char *bytes = archive->buffer + sizeof(struct frame);
    uint64_t sum = text_hash(0, place, sizeof place), word;

    for (; size >= sizeof word; bytes += sizeof word, size -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        sum = (sum ^ word) * UINT64_C(0x9e3779b97f4a7c15);
        sum ^= sum >> 29;
    }
    return text_hash(sum, bytes, size);
}

static int damaged(const char *path, const char *what, struct why *why)
{
    return why_set(why, -EUCLEAN, "the rescue archive %s is damaged: %s", path, what);
}

static int read_exactly(struct rescue_dir *dir, int fd, const char *path, void *bytes, size_t size,
                        uint64_t offset, struct why *why)
{
    int64_t began = dir->traffic ? traffic_begin(dir->traffic, TRAFFIC_read) : 0;
    ssize_t got = file_read_at(fd, bytes, size, offset);

    if (dir->traffic) {
        traffic_end(dir->traffic, TRAFFIC_read, began, dir->name);
        traffic_bytes(dir->traffic, TRAFFIC_read, size);
    }
    if (got < 0)
        return why_set(why, (int)got, "cannot read %s: %s", path, strerror((int)-got));
    return (size_t)got < size ? damaged(path, "it is cut short", why) : 0;
}

static int write_exactly(struct rescue_archive *archive, const char *bytes, size_t size,
                         uint64_t offset, struct why *why)
{
    if (archive->dir->traffic)
        traffic_bytes(archive->dir->traffic, TRAFFIC_write, size);
    for (size_t done = 0; done < size;) {
        int rc = ASK(archive->dir, TRAFFIC_write,
                     pwrite(archive->fd, bytes + done, size - done, (off_t)(offset + done)));
        if (rc <= 0)
            return why_set(why, rc ?: -EIO, "cannot write %s: %s", archive->path,
                           strerror(rc ? -rc : EIO));
        done += rc;
    }
    return 0;
}

static int make_durable(struct rescue_archive *archive, struct why *why)
{
    int rc = ASK(archive->dir, TRAFFIC_fsync, fdatasync(archive->fd));

    return rc ? why_set(why, rc, "cannot write %s: %s", archive->path, strerror(-rc)) : 0;
}

int file_lock(struct rescue_dir *dir, int fd)
{
    int rc = ASK(dir, TRAFFIC_open, fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}));

    return rc == -EACCES ? -EAGAIN : rc;
}

int header_read(struct rescue_dir *dir, int fd, const char *path, struct header *header,
                struct why *why)
{
    int rc = -EUCLEAN;

    /* Its holder may be writing it at this instant. */
    for (int tries = 0; rc == -EUCLEAN && tries < 3; tries++) {
        posix_fadvise(fd, 0, FIRST_FRAME, POSIX_FADV_DONTNEED);
        rc = read_exactly(dir, fd, path, header, sizeof *header, 0, why);
        if (!rc && memcmp(header->magic, MAGIC, sizeof header->magic))
            rc = damaged(path, "it does not begin as one", why);
        if (!rc && header->format > RESCUE_FORMAT)
            rc = why_set(why, -EPROTO,
                         "the rescue archive %s has format %" PRIu64 ", and this stagefs knows "
                         "format %d; it is left as it is: use the release that wrote it",
                         path, header->format, RESCUE_FORMAT);
        if (!rc && (header->sum != header_sum(header) || header->host[sizeof header->host - 1]))
            rc = damaged(path, "its header has a wrong checksum", why);
    }
    return rc;
}

/* After a long silence, a node that cannot see our lock may have taken the archive. */
static int check_turn(struct rescue_archive *archive, struct why *why)
{
    struct header now;

    if (!archive->last_beat || clock_now() - archive->last_beat < LEASE / 2)
        return 0;
    int rc = header_read(archive->dir, archive->fd, archive->path, &now, why);
    if (!rc && now.turn != archive->header.turn)
        return why_set(why, -EBUSY, "another node has taken over the delivery of %s",
                       archive->path);
    return rc;
}

int header_write(struct rescue_archive *archive, struct why *why)
{
    struct header *header = &archive->header;

    archive->last_beat = clock_now();
    memcpy(header->magic, MAGIC, sizeof header->magic);
    header->format = RESCUE_FORMAT;
    header->beat = clock_wall();
    header->sum = header_sum(header);
    return write_exactly(archive, (const char *)header, sizeof *header, 0, why)
               ?: make_durable(archive, why);
}

static char *frame_bytes(struct rescue_archive *archive)
{
    if (!archive->buffer)
        archive->buffer = must(malloc(TRAFFIC_PIECE_MAX));
    return archive->buffer + sizeof(struct frame);
}

/* A long transfer must not look like a death. */
static int keep_turn(struct rescue_archive *archive, struct why *why)
{
    if (!archive->last_beat || clock_now() - archive->last_beat < 2 * RESCUE_BEAT)
        return 0;
    return check_turn(archive, why) ?: header_write(archive, why);
}

static int read_frame(struct rescue_archive *archive, struct why *why)
{
    const uint64_t left = archive->header.end - archive->offset;
    struct frame frame;
    int rc = keep_turn(archive, why)
                 ?: read_exactly(archive->dir, archive->fd, archive->path, &frame, sizeof frame,
                                 archive->offset, why);

    if (rc)
        return rc;
    if (frame.size > MOST_IN_FRAME || sizeof frame + frame.size > left) {
        if (!archive->lenient || left < sizeof frame)
            return damaged(archive->path, "a part of it has an impossible size", why);
        frame.size = MIN(MOST_IN_FRAME, left - sizeof frame);
    }
    rc = read_exactly(archive->dir, archive->fd, archive->path, frame_bytes(archive), frame.size,
                      archive->offset + sizeof frame, why);
    if (rc)
        return rc;
    archive->met_damage |= frame.sum != frame_sum(archive, frame.size);
    if (archive->met_damage && !archive->lenient)
        return damaged(archive->path, "a part of it has a wrong checksum", why);
    archive->offset += sizeof frame + frame.size;
    archive->filled = frame.size;
    return 0;
}

int archive_check(struct rescue_archive *archive, struct why *why)
{
    int rc = 0;

    while (!rc && archive->offset < archive->header.end)
        rc = read_frame(archive, why);
    archive->offset = FIRST_FRAME;
    archive->filled = 0;
    return rc;
}

int rescue_read(struct rescue_archive *archive, void *bytes, size_t size, struct why *why)
{
    for (size_t done = 0; done < size;) {
        if (!archive->filled && archive->offset >= archive->header.end)
            return done ? damaged(archive->path, "it ends within a record", why) : 1;
        int rc = archive->filled ? 0 : read_frame(archive, why);
        if (rc)
            return rc;
        size_t part = MIN(size - done, archive->filled - archive->taken);
        memcpy((char *)bytes + done, frame_bytes(archive) + archive->taken, part);
        done += part;
        archive->taken += part;
        if (archive->taken == archive->filled)
            archive->taken = archive->filled = 0;
    }
    return 0;
}

static int write_frame(struct rescue_archive *archive, struct why *why)
{
    const struct frame frame = {archive->filled, frame_sum(archive, archive->filled)};
    const uint64_t offset = archive->offset;

    memcpy(archive->buffer, &frame, sizeof frame);
    archive->offset += sizeof frame + frame.size;
    archive->filled = 0;
    return keep_turn(archive, why)
               ?: write_exactly(archive, archive->buffer, sizeof frame + frame.size, offset, why);
}

int rescue_write(struct rescue_archive *archive, const void *bytes, size_t size, struct why *why)
{
    int rc = 0;

    for (size_t done = 0, part; !rc && done < size; done += part) {
        part = MIN(size - done, MOST_IN_FRAME - archive->filled);
        memcpy(frame_bytes(archive) + archive->filled, (const char *)bytes + done, part);
        archive->filled += part;
        if (archive->filled == MOST_IN_FRAME)
            rc = write_frame(archive, why);
    }
    return rc;
}

int rescue_commit(struct rescue_archive *archive, uint64_t entries, uint64_t bytes, struct why *why)
{
    struct header *header = &archive->header;
    int rc = archive->filled ? write_frame(archive, why) : 0;

    if (!rc && archive->offset != header->end)
        rc = make_durable(archive, why);
    if (rc || (rc = check_turn(archive, why)))
        return rc;
    header->end = archive->offset;
    header->entries = entries;
    header->bytes = bytes;
    return header_write(archive, why);
}

void rescue_rewind(struct rescue_archive *archive)
{
    archive->offset = archive->header.end;
    archive->filled = archive->taken = 0;
}

const char *rescue_name(const struct rescue_archive *archive)
{
    return archive->name;
}
