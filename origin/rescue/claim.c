/* An archive's life, and who holds it.
 *
 * The holder has the file's lock. But some origins have no locks, and some keep them within each
 * client. So a holder on another client must also have fallen silent, and its successor is whoever
 * makes the file for the next turn.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "origin/rescue/internal.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

/* No two clocks of a site differ by more. */
#define LONG_DEAD (300 * SECOND)
#define FIRST_PAUSE (10 * MILLISECOND)
#define LONGEST_PAUSE (2 * SECOND)
#define CREATE_TRIES 5

static void archive_close(struct rescue_archive *archive)
{
    cleanup_close(&archive->fd);
    cleanup_close(&archive->parent);
    archive->fd = archive->parent = -1;
}

void rescue_close(struct rescue_archive *archive)
{
    if (!archive)
        return;
    archive_close(archive);
    free(archive->name);
    free(archive->path);
    free(archive->buffer);
    free(archive);
}

static void cleanup_archive(struct rescue_archive **archive)
{
    rescue_close(*archive);
}
#define auto_archive __attribute__((cleanup(cleanup_archive)))

static struct rescue_archive *archive_new(struct rescue_dir *dir, const char *name)
{
    struct rescue_archive *archive = NEW(struct rescue_archive);

    *archive = (struct rescue_archive){dir, must(strdup(name)),   rescue_path(dir, name), -1,
                                       -1,  .offset = FIRST_FRAME};
    return archive;
}

/* Tells this mount of the origin's filesystem from any other, on any node. */
static uint64_t this_client(int fd)
{
    auto_free char *boot = NULL;
    struct statx st = {0};
    size_t size = 0;

    file_load("/proc/sys/kernel/random/boot_id", KIB, &boot, &size);
    statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &st);
    const uint32_t device[] = {st.stx_dev_major, st.stx_dev_minor};
    return text_hash(text_hash(0, device, sizeof device), boot ?: "", size);
}

static int create_empty(struct rescue_archive *archive, const char *file, struct why *why)
{
    int fd = ASK(archive->dir, TRAFFIC_create,
                 openat(archive->parent, file, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));

    return fd < 0 ? why_set(why, fd, "cannot write %s: %s", archive->path, strerror(-fd)) : fd;
}

int rescue_create(struct rescue_dir *dir, struct rescue_archive **archive, struct why *why)
{
    struct header header = {.made = clock_wall()};
    uint64_t number;

    if (getrandom(&number, sizeof number, 0) < 0)
        return why_set(why, -errno, "cannot name a rescue archive: %m");
    gethostname(header.host, sizeof header.host - 1);
    auto_free char *name =
        text_format("%" PRId64 "-%016" PRIx64 ARCHIVE_SUFFIX, header.made / MILLISECOND, number);
    auto_free char *draft = text_format("%s" DRAFT_SUFFIX, name);
    auto_archive struct rescue_archive *new = archive_new(dir, name);
    int rc = -ENOENT;

    /* Another job may remove the directory while it is empty. */
    for (int tries = 0; (rc == -ENOENT || rc == -ESTALE) && tries < CREATE_TRIES; tries++) {
        archive_close(new);
        new->parent = directory_enter_own(dir, true, why);
        rc = new->fd = new->parent < 0 ? new->parent : create_empty(new, draft, why);
    }
    if (rc < 0) {
        if (new->parent >= 0)
            directory_remove(dir);
        return rc;
    }
    file_lock(dir, new->fd);
    header.client = this_client(new->fd);
    new->header = header;
    *archive = TAKE(new);
    return 0;
}

static int sync_directory(struct rescue_dir *dir, int directory)
{
    auto_close int fd = ASK(dir, TRAFFIC_open, openat(directory, ".", O_RDONLY | O_CLOEXEC));
    int rc = fd < 0 ? fd : ASK(dir, TRAFFIC_fsync, fsync(fd));

    return rc == -EINVAL ? 0 : rc;
}

int rescue_publish(struct rescue_dir *dir, const char *name, struct why *why)
{
    auto_free char *draft = text_format("%s" DRAFT_SUFFIX, name), *path = rescue_path(dir, name);
    auto_close int parent = directory_enter_own(dir, false, why);

    if (parent < 0)
        return parent == -ENOENT ? 0 : parent;
    int rc = ASK(dir, TRAFFIC_rename, renameat(parent, draft, parent, name));
    if (!rc || rc == -ENOENT)
        rc = sync_directory(dir, parent) ?: sync_directory(dir, dir->top);
    return rc && rc != -ENOENT ? why_set(why, rc, "cannot make %s: %s", path, strerror(-rc)) : 0;
}

void rescue_abandon(struct rescue_archive *archive)
{
    auto_archive struct rescue_archive *own = archive;
    auto_free char *draft = text_format("%s" DRAFT_SUFFIX, own->name);

    close(TAKE_FD(own->fd));
    (void)ASK(own->dir, TRAFFIC_unlink, unlinkat(own->parent, draft, 0));
    directory_remove(own->dir);
}

int rescue_probe(struct rescue_dir *dir, struct why *why)
{
    struct rescue_archive *archive = NULL;
    int rc = rescue_create(dir, &archive, why);

    if (archive)
        rescue_abandon(archive);
    return rc;
}

static char *turn_name(const struct rescue_archive *archive, uint64_t turn)
{
    return text_format("%s.turn-%" PRIu64, archive->name, turn);
}

static void remove_turns(const struct rescue_archive *archive, uint64_t first, uint64_t last)
{
    for (uint64_t turn = first; turn <= last; turn++) {
        auto_free char *file = turn_name(archive, turn);
        (void)ASK(archive->dir, TRAFFIC_unlink, unlinkat(archive->parent, file, 0));
    }
}

/* Its header says that it is delivered, so anybody may go on with this. */
static int remove_delivered(struct rescue_archive *archive, struct why *why)
{
    struct rescue_dir *dir = archive->dir;

    close(TAKE_FD(archive->fd));
    remove_turns(archive, 1, archive->header.turn);
    int rc = ASK(dir, TRAFFIC_unlink, unlinkat(archive->parent, archive->name, 0));
    if (rc && rc != -ENOENT && rc != -ESTALE)
        return why_set(why, rc, "cannot remove %s: %s", archive->path, strerror(-rc));
    directory_remove(dir);
    return 0;
}

int rescue_release(struct rescue_archive *archive, struct why *why)
{
    archive->header.client = 0;
    return rescue_commit(archive, archive->header.entries, archive->header.bytes, why);
}

int rescue_finish(struct rescue_archive *archive, struct why *why)
{
    auto_archive struct rescue_archive *own = archive;

    rescue_rewind(own);
    own->header.delivered = true;
    return rescue_commit(own, 0, 0, why) ?: remove_delivered(own, why);
}

/* What a process that waits for an archive has seen of its holders. */
struct watch {
    uint64_t sum;   /* of the header */
    int64_t since;  /* it has not changed */
    uint64_t taken; /* turns after the header's that others have claimed */
};

static bool holder_may_live(const struct rescue_archive *archive, bool locked, struct watch *watch)
{
    const struct header *header = &archive->header;

    if (header->sum != watch->sum)
        *watch = (struct watch){header->sum, clock_now()};
    bool dead = !header->client || (archive->maker_dead && !header->turn) ||
                (locked && header->client == this_client(archive->fd)) ||
                header->beat < clock_wall() - LONG_DEAD;
    return (watch->taken || !dead) && clock_now() < watch->since + LEASE;
}

static int take_turn(struct rescue_archive *archive, struct watch *watch, struct why *why)
{
    const uint64_t turn = archive->header.turn + watch->taken + 1;
    auto_free char *file = turn_name(archive, turn);
    int fd = create_empty(archive, file, why);

    if (fd == -EEXIST) {
        *watch = (struct watch){watch->sum, clock_now(), watch->taken + 1};
        return -EAGAIN;
    }
    if (fd < 0)
        return fd;
    close(fd);
    int rc = header_read(archive->dir, archive->fd, archive->path, &archive->header, why);
    if (!rc && archive->header.sum == watch->sum) {
        archive->header.turn = turn;
        archive->header.client = this_client(archive->fd);
        rc = header_write(archive, why);
    } else if (!rc) {
        rc = -EAGAIN;
    }
    remove_turns(archive, rc ? turn : turn - watch->taken, turn);
    return rc;
}

static int archive_open(struct rescue_archive *archive, int flags, struct why *why)
{
    archive->parent = directory_enter_own(archive->dir, false, why);
    if (archive->parent < 0)
        return archive->parent;
    archive->fd = directory_open_file(archive->dir, archive->parent, archive->name, flags, why);
    return archive->fd < 0 ? archive->fd : 0;
}

int rescue_peek(struct rescue_dir *dir, const char *name, struct rescue_archive **archive,
                struct why *why)
{
    auto_archive struct rescue_archive *own = archive_new(dir, name);
    int rc =
        archive_open(own, O_RDONLY, why) ?: header_read(dir, own->fd, own->path, &own->header, why);
    struct stat st;

    if ((rc && rc != -EUCLEAN) || fstat(own->fd, &st) < 0)
        return rc ?: why_set(why, -errno, "cannot read %s: %m", own->path);
    own->lenient = true;
    own->met_damage = rc || own->header.end > (uint64_t)st.st_size;
    if (own->met_damage)
        own->header.end = st.st_size;
    *archive = TAKE(own);
    return 0;
}

bool rescue_met_damage(const struct rescue_archive *archive)
{
    return archive->lenient && archive->met_damage;
}

/* -EAGAIN while another holds it. */
static int try_to_take(struct rescue_archive *archive, struct watch *watch, struct why *why)
{
    struct rescue_dir *dir = archive->dir;
    int rc = archive_open(archive, O_RDWR, why);

    if (rc)
        return rc;
    int lock = file_lock(dir, archive->fd);
    rc = lock == -EAGAIN ? lock
                         : header_read(dir, archive->fd, archive->path, &archive->header, why);
    if (rc)
        return rc;
    if (archive->header.delivered)
        return remove_delivered(archive, why) ?: -ENOENT;
    if (holder_may_live(archive, !lock, watch))
        return -EAGAIN;
    return archive_check(archive, why) ?: take_turn(archive, watch, why);
}

static int take(struct rescue_dir *dir, const char *name, bool maker_dead, int64_t deadline,
                struct rescue_archive **archive, struct why *why)
{
    auto_archive struct rescue_archive *own = archive_new(dir, name);
    struct watch watch = {0};
    int rc;

    own->maker_dead = maker_dead;
    for (int64_t pause = FIRST_PAUSE; (rc = try_to_take(own, &watch, why)) == -EAGAIN;
         pause = MIN(2 * pause, LONGEST_PAUSE)) {
        archive_close(own);
        if (clock_now() >= deadline)
            return why_set(why, -EBUSY, "another process is delivering %s; try again later",
                           own->path);
        struct timespec span = clock_to_timespec(pause);
        nanosleep(&span, NULL);
    }
    if (rc == -ENOENT || rc == -ESTALE)
        return why_set(why, -EALREADY, "%s has been delivered", own->path);
    if (!rc)
        *archive = TAKE(own);
    return rc;
}

int rescue_take(struct rescue_dir *dir, const char *name, int64_t deadline,
                struct rescue_archive **archive, struct why *why)
{
    return take(dir, name, false, deadline, archive, why);
}

int rescue_take_back(struct rescue_dir *dir, const char *name, int64_t deadline,
                     struct rescue_archive **archive, struct why *why)
{
    return take(dir, name, true, deadline, archive, why);
}
