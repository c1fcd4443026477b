#include "origin/pack/restore.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>

#include "origin/dir/dir.h"
#include "origin/pack/owner.h"
#include "origin/pack/view.h"
#include "origin/pack/writer.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define BUDGET (64 * MIB)
#define HOLE 4096

struct restorer {
    const struct unpack_options *options;
    struct unpack_counts *counts;
    char *home, *target_path;
    int target;
    bool takes_turns; /* root changes its ids for each file, as the packs have several owners */
    struct map links; /* the path of each file that has several names, by id */
};

/* A directory of the target. */
struct destination {
    struct restorer *restorer;
    const char *path;
    int fd;
};

/* One name on its way there. */
struct arrival {
    const struct destination *in;
    const struct record *record;
    const char *name, *path;
    uint32_t author;
    void *bytes;
    int fd;            /* of a directory */
    struct stat there; /* what had the name before; zeros if nothing */
};

int restore_owner(int fd, const char *name, const struct stat *owner)
{
    uid_t uid = geteuid() == 0 ? owner->st_uid : (uid_t)-1;

    if (fchownat(fd, name, uid, owner->st_gid, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) == 0)
        return 0;
    return errno == EPERM || errno == EINVAL ? 0 : -errno;
}

int restore_open_below(int at, const char *path, size_t length)
{
    const int flags = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    auto_free char *copy = must(strndup(path, length));
    auto_close int fd = openat(at, *path == '/' ? "/" : ".", flags);

    for (char *rest = copy, *name; fd >= 0 && (name = strsep(&rest, "/"));) {
        auto_close int above = TAKE_FD(fd);
        fd = openat(above, *name ? name : ".", flags);
    }
    return fd < 0 ? -errno : TAKE_FD(fd);
}

char *restore_temporary(void)
{
    unsigned long long number = 0;

    if (getrandom(&number, sizeof number, 0) < 0)
        return NULL;
    return text_format(".stagefs-unpack-%016llx", number);
}

static int give_attrs(const struct arrival *arrival, int fd, const char *name)
{
    const struct record *record = arrival->record;
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, clock_to_timespec(record->mtime)};
    int rc = restore_owner(fd, name, &(struct stat){.st_uid = record->uid, .st_gid = record->gid});

    if (rc < 0)
        return rc;
    if (*name)
        return utimensat(fd, name, times, AT_SYMLINK_NOFOLLOW) < 0 ? -errno : 0;
    return fchmod(fd, record->mode & ACCESSPERMS) < 0 || futimens(fd, times) < 0 ? -errno : 0;
}

static bool is_hole(const char *bytes, uint64_t size, uint64_t at)
{
    return size - at >= HOLE && !bytes[at] && !memcmp(bytes + at, bytes + at + 1, HOLE - 1);
}

static int write_file(const struct arrival *arrival, const char *name)
{
    auto_close int fd =
        openat(arrival->in->fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    const uint64_t size = arrival->record->size;
    const char *bytes = arrival->bytes;
    int rc = fd < 0 ? -errno : 0;

    for (uint64_t at = 0, end; at < size && !rc; at = end) {
        bool hole = is_hole(bytes, size, at);

        for (end = at; end < size && is_hole(bytes, size, end) == hole;)
            end = MIN(end + HOLE, size);
        rc = !hole                                    ? file_write_at(fd, bytes + at, end - at, at)
             : end < size || ftruncate(fd, size) == 0 ? 0
                                                      : -errno;
    }
    rc = rc ?: give_attrs(arrival, fd, "");
    if (rc == 0 &&
        ((arrival->in->restorer->options->remove && fsync(fd) < 0) || close(TAKE_FD(fd)) < 0))
        return -errno;
    return rc;
}

static uint64_t link_key(const struct arrival *arrival)
{
    const struct record *record = arrival->record;

    return directory_id(record->object ^ record->sum, "",
                        (uint64_t)record->uid << 32 | record->mode)
               ?: 1;
}

static bool link_to_first(const struct arrival *arrival, const char *name)
{
    const struct restorer *restorer = arrival->in->restorer;
    const char *first = map_get(&restorer->links, link_key(arrival)).pointer;
    auto_close int fd =
        first ? restore_open_below(restorer->target, first, path_name(first) - first) : -1;

    return fd >= 0 && linkat(fd, path_name(first), arrival->in->fd, name, 0) == 0;
}

static void remember_link(const struct arrival *arrival)
{
    if (!(arrival->record->flags & RECORD_LINKED))
        return;
    struct map_slot *slot = map_put(&arrival->in->restorer->links, link_key(arrival));
    slot->pointer = slot->pointer ?: must(strdup(arrival->path));
}

/* A file appears under its name whole or not at all. */
static int place_file(struct arrival *arrival)
{
    auto_free char *temporary = restore_temporary();
    const int at = arrival->in->fd;
    int rc = 0;

    if (!temporary)
        return -errno;
    if (S_ISLNK(arrival->record->mode))
        rc = symlinkat(arrival->record->extra, at, temporary) < 0
                 ? -errno
                 : give_attrs(arrival, at, temporary);
    else if (!link_to_first(arrival, temporary))
        rc = write_file(arrival, temporary);
    if (rc == 0 && renameat(at, temporary, at, arrival->name) < 0)
        rc = -errno;
    if (rc < 0) {
        unlinkat(at, temporary, 0);
        return rc;
    }
    remember_link(arrival);
    arrival->in->restorer->counts->restored++;
    return 0;
}

static bool has_same_bytes(const struct arrival *arrival)
{
    const struct record *record = arrival->record;
    auto_free char *bytes = must(malloc(record->size + 1));
    ssize_t size;

    if (S_ISLNK(record->mode)) {
        size = readlinkat(arrival->in->fd, arrival->name, bytes, record->size + 1);
    } else {
        auto_close int fd =
            openat(arrival->in->fd, arrival->name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        size = fd < 0 ? -1 : file_read_at(fd, bytes, record->size + 1, 0);
    }
    return size == (ssize_t)record->size && content_sum(bytes, size) == record->sum;
}

/* 1 if the file must be written. Beside its packs, an ordinary file hides the packed one. */
static int examine_file(struct arrival *arrival)
{
    const struct restorer *restorer = arrival->in->restorer;
    const struct record *record = arrival->record;
    struct stat *there = &arrival->there;

    if (fstatat(arrival->in->fd, arrival->name, there, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 1 : -errno;
    if (S_ISDIR(there->st_mode))
        return -EISDIR;
    const int64_t mtime = clock_from_timespec(there->st_mtim);
    if (!((there->st_mode ^ record->mode) & S_IFMT) && (uint64_t)there->st_size == record->size &&
        ((mtime == record->mtime && !restorer->options->remove) || has_same_bytes(arrival))) {
        remember_link(arrival);
        restorer->counts->present++;
        return 0;
    }
    if (restorer->options->into && mtime <= record->mtime)
        return 1;
    log_warning("%s/%s differs from its packed copy, and stays", restorer->target_path,
                arrival->path);
    restorer->counts->newer++;
    return 0;
}

static mode_t open_mode(const struct record *record)
{
    return (record->mode & (ACCESSPERMS | S_ISVTX | S_ISGID)) | S_IRWXU;
}

static bool was_closed(const struct arrival *arrival)
{
    const struct stat *there = &arrival->there;

    return there->st_mode && !(there->st_mode & S_IWUSR) && there->st_uid == geteuid();
}

/* Its owner has every permission until it is full. */
static int open_directory(struct arrival *arrival)
{
    const struct record *record = arrival->record;
    const bool implied = record->flags & RECORD_IMPLIED;
    bool made = mkdirat(arrival->in->fd, arrival->name, implied ? 0777 : open_mode(record)) == 0;

    if (!made && errno != EEXIST)
        return -errno;
    arrival->fd =
        openat(arrival->in->fd, arrival->name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (arrival->fd < 0 || fstat(arrival->fd, &arrival->there) < 0)
        return -errno;
    if (!made && was_closed(arrival))
        return fchmodat(arrival->fd, ".", arrival->there.st_mode | S_IWUSR, 0) < 0 ? -errno : 0;
    if (!made)
        return 0;
    const mode_t inherited = arrival->there.st_mode & S_ISGID;
    arrival->there = (struct stat){.st_uid = record->uid, .st_gid = record->gid};
    return restore_owner(arrival->fd, "", &arrival->there)
               ?: !implied && fchmodat(arrival->fd, ".", open_mode(record) | inherited, 0) < 0
                  ? -errno
                  : 0;
}

/* One that was there keeps its mode, unless an interrupted run has left it open. */
static int close_directory(struct arrival *arrival)
{
    const struct record *record = arrival->record;
    const struct stat *there = &arrival->there;
    const int64_t before = there->st_mode ? clock_from_timespec(there->st_mtim) : INT64_MIN;
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT},
                                     clock_to_timespec(MAX(before, record->mtime))};

    if (was_closed(arrival) && fchmodat(arrival->fd, ".", there->st_mode, 0) < 0)
        return -errno;
    if (record->flags & RECORD_IMPLIED || there->st_uid != record->uid)
        return 0;
    if (utimensat(arrival->fd, ".", times, 0) < 0)
        return -errno;
    if ((record->mode & S_IRWXU) == S_IRWXU ||
        (there->st_mode && (there->st_mode & ACCESSPERMS) != (open_mode(record) & ACCESSPERMS)))
        return 0;
    return fchmodat(arrival->fd, ".", record->mode & ALLPERMS & ~S_ISUID, 0) < 0 ? -errno : 0;
}

static int as_author(struct arrival *arrival, int (*act)(struct arrival *arrival))
{
    if (!arrival->in->restorer->takes_turns)
        return act(arrival);
    int rc = owner_enter(arrival->author) ?: act(arrival);
    owner_leave();
    return rc;
}

static const char *cause_of(int error)
{
    if (error == PACK_GONE)
        return "its packs have changed meanwhile; unpack again";
    if (error == -ENOTDIR)
        return "a file or symlink stands where it needs a directory; move that away";
    return *origin_detail()->text ? origin_detail()->text : strerror(-error);
}

static int restore_item(void *context, struct walk *walk, const struct group *group,
                        const struct item *item)
{
    const struct destination *in = context;
    auto_free char *path = path_join(in->path, item->name);
    struct arrival arrival = {in,      &item->record, item->name, path, author_of(item->archive),
                              .fd = -1};
    int rc;

    *origin_detail()->text = 0;
    if (item->conflict)
        log_warning("two nodes have made %s; one version is restored as %s/%s", item->record.name,
                    in->restorer->target_path, path);
    if (strlen(path) >= PATH_MAX) {
        rc = -ENAMETOOLONG;
    } else if (!record_is_directory(&item->record)) {
        rc = as_author(&arrival, examine_file);
        if (rc > 0 && S_ISREG(item->record.mode))
            rc = content_load(walk->snapshot, &item->record, arrival.author, &arrival.bytes) ?: 1;
        rc = rc > 0 ? as_author(&arrival, place_file) : rc;
    } else if ((rc = as_author(&arrival, open_directory)) == 0) {
        struct destination inside = {in->restorer, path, arrival.fd};

        rc = walk_enter(walk, group, item) ?: walk_list(walk, restore_item, &inside);
        walk_leave(walk);
        rc = rc ?: as_author(&arrival, close_directory);
    }
    free(arrival.bytes);
    cleanup_close(&arrival.fd);
    if (rc < 0 && rc != PACK_GONE) {
        log_error("cannot unpack %s from %s: %s", path, in->restorer->home, cause_of(rc));
        in->restorer->counts->failed++;
    }
    return rc == PACK_GONE ? rc : 0;
}

/* Any pack may change what another holds, so those that were found must be all. */
static int match_packs(const struct snapshot *snapshot, struct pack *packs, size_t count)
{
    auto_free struct archive **order = snapshot_removal_order(snapshot);
    size_t matched = 0;

    for (size_t turn = 0; turn < snapshot->count; turn++) {
        const struct archive *archive = order[turn];
        size_t before = matched;

        array_each (pack, packs, count)
            if (!strcmp(path_name(pack->path), archive->path) &&
                pack->st.st_uid == author_of(archive)) {
                pack->turn = turn;
                pack->stays = snapshot_is_stray(snapshot, archive);
                matched++;
            }
        if (matched == before)
            return why_set(origin_detail(), -EINVAL,
                           "%s is there too, and may change their files; name the directory",
                           archive->path);
    }
    return matched == count ? 0 : PACK_GONE;
}

static void report_left_out(const struct restorer *restorer, const struct snapshot *snapshot)
{
    snapshot_mention_strays(snapshot);
    for (size_t i = 0; i < snapshot->count; i++) {
        const struct archive *archive = snapshot->all[i];
        const char *cause = archive->unreadable ? strerror(EACCES)
                            : archive->warned   ? "its owner may not make some of its changes"
                                                : NULL;

        if (cause)
            log_error("cannot unpack %s/%s: %s", restorer->home, archive->path, cause);
        restorer->counts->failed += !!cause;
    }
}

static int make_durable(const struct restorer *restorer, struct pack_view *view)
{
    auto_close int fd = openat(restorer->target, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    uint64_t generation = pack_view_counts(view).generation;

    if (fd < 0 || syncfs(fd) < 0)
        return -errno;
    return pack_view_refresh(view, NULL, NULL)
               ?: restorer->counts->failed || pack_view_counts(view).generation == generation
                  ? 0
                  : PACK_GONE;
}

static int restore_all(struct restorer *restorer, struct origin *origin, struct pack *packs,
                       size_t count)
{
    struct pack_store *store = pack_store_new(origin, BUDGET, false);
    struct pack_view *view = pack_view_new(store, "");
    int rc = pack_view_refresh(view, NULL, NULL);
    struct walk walk = {view_snapshot(view)};
    struct destination top = {restorer, "", restorer->target};

    rc = rc ?: walk_to(&walk, "", 0) ?: match_packs(walk.snapshot, packs, count);
    rc = rc ?: walk_list(&walk, restore_item, &top);
    if (rc == 0)
        report_left_out(restorer, walk.snapshot);
    if (rc == 0 && restorer->options->remove)
        rc = make_durable(restorer, view);
    walk_clear(&walk);
    snapshot_unref(walk.snapshot);
    pack_view_free(view);
    pack_store_free(store);
    return rc;
}

void restore_view(struct pack *packs, size_t count, int target,
                  const struct unpack_options *options, struct unpack_counts *counts)
{
    const size_t length = path_name(packs->path) - packs->path;
    auto_free char *home = must(strndup(packs->path, MAX(length, 2) - 1));
    auto_free char *target_path =
        *packs->below ? path_join(packs->target, packs->below) : must(strdup(packs->target));
    struct restorer restorer = {options, counts, home, target_path, target};
    struct traffic *traffic = traffic_new();
    struct origin *origin = NULL;

    for (size_t i = 0; i < count; i++)
        restorer.takes_turns |= packs[i].st.st_uid != packs->st.st_uid;
    *origin_detail()->text = 0;
    int rc = restorer.takes_turns ? 0 : owner_enter(packs->st.st_uid);
    rc = rc ?: dir_open(home, traffic, &origin, origin_detail());
    if (origin)
        rc = restore_all(&restorer, origin, packs, count);
    else
        traffic_free(traffic);
    if (rc < 0) {
        log_error("cannot unpack the packs in %s: %s", home, cause_of(rc));
        counts->failed++;
    }
    origin_close(origin);
    owner_leave();
    map_each (slot, &restorer.links)
        free(slot->pointer);
    map_clear(&restorer.links);
}
