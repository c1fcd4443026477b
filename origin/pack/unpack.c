/* Finds the packs. A directory that has only those of format 1 is read archive by archive, so that
 * a damaged one still gives what it can. restore.c takes the others.
 */
#include "origin/pack/pack.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <libgen.h>
#include <search.h>
#include <stdio.h>
#include <string.h>

#include "origin/pack/format.h"
#include "origin/pack/owner.h"
#include "origin/pack/restore.h"
#include "rules/rules.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/tar.h"
#include "util/text.h"

struct job {
    const struct unpack_options *options;
    struct unpack_counts counts;
    struct pack *packs;
    void *claims; /* a tsearch tree */
    bool by_root;

    const struct pack *pack; /* the one being read */
    char *parent;            /* of the last member, relative to the pack's target */
    int target_fd, parent_fd;
    bool indexed; /* the directory that is being looked at */
};

/* Packs are read latest first, and a name belongs to the first that holds it. */
struct claim {
    const struct pack *pack;
    char path[];
};

static void refuse(struct job *job, const char *path, const char *cause)
{
    log_error("cannot unpack %s: %s", path, cause);
    job->counts.failed++;
}

static void add_pack(struct job *job, const FTSENT *found, const char *top)
{
    auto_free char *copy = must(strdup(found->fts_path));
    const char *directory = dirname(copy);
    const char *below = found->fts_level > 1 ? directory + strlen(top) : "";
    const char *target = job->options->into ?: found->fts_level ? top : directory;

    job->packs = must(reallocarray(job->packs, job->counts.packs + 1, sizeof *job->packs));
    job->packs[job->counts.packs++] = (struct pack){
        .path = must(strdup(found->fts_path)),
        .target = must(strdup(target)),
        .below = must(strdup(below + (*below == '/'))),
        .st = *found->fts_statp,
    };
}

static void find_packs(struct job *job, const char *path)
{
    auto_free char *top = realpath(path, NULL);

    if (!top) {
        refuse(job, path, strerror(errno));
        return;
    }
    FTS *tree = must(fts_open((char *[]){top, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL));
    for (const FTSENT *found; (found = fts_read(tree));) {
        if (found->fts_info == FTS_DNR || found->fts_info == FTS_ERR || found->fts_info == FTS_NS)
            refuse(job, found->fts_path, strerror(found->fts_errno));
        else if (found->fts_info == FTS_DEFAULT && !found->fts_level)
            refuse(job, path, "it is neither a file nor a directory");
        else if (found->fts_info == FTS_F && (!found->fts_level || pack_is_name(found->fts_name)))
            add_pack(job, found, top);
    }
    fts_close(tree);
}

/* The time stamp follows the name's last dash; the host's name may have dashes too. */
static int latest_first(const void *left, const void *right)
{
    const char *a = ((const struct pack *)left)->path, *b = ((const struct pack *)right)->path;
    size_t ours = ((const struct pack *)left)->turn, theirs = ((const struct pack *)right)->turn;

    if (ours != theirs)
        return ours > theirs ? -1 : 1;
    return strcmp(strrchr(path_name(b), '-') ?: "", strrchr(path_name(a), '-') ?: "")
               ?: strcmp(b, a);
}

static int compare_claims(const void *left, const void *right)
{
    return strcmp(((const struct claim *)left)->path, ((const struct claim *)right)->path);
}

/* Returns the pack that had claimed `path` before, or NULL. */
static const struct pack *claim(struct job *job, const char *path)
{
    struct claim *made = must(malloc(sizeof *made + strlen(path) + 1));

    made->pack = job->pack;
    memcpy(made->path, path, strlen(path) + 1);
    const struct claim *first = *(struct claim **)must(tsearch(made, &job->claims, compare_claims));
    if (first == made)
        return NULL;
    free(made);
    return first->pack;
}

/* The member's path from the target; NULL if it leads outside. */
static char *member_path(const struct pack *pack, const char *stored)
{
    auto_free char *path = path_join(pack->below, stored);

    return *stored == '/' ? NULL : path_clean(path);
}

static int open_directory(const struct pack *pack, int at, const char *name)
{
    const int flags = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    auto_close int fd = openat(at, name, flags);

    if (fd >= 0 || errno != ENOENT)
        return fd < 0 ? -errno : TAKE_FD(fd);
    if (mkdirat(at, name, 0777) < 0 && errno != EEXIST)
        return -errno;
    fd = openat(at, name, flags);
    int rc = fd < 0 ? -errno : restore_owner(fd, "", &pack->st);
    return rc < 0 ? rc : TAKE_FD(fd);
}

static void leave_parent(struct job *job)
{
    if (job->parent)
        close(job->parent_fd);
    free(TAKE(job->parent));
}

/* Makes job->parent_fd the directory that the first `length` bytes of `path` name. */
static int enter_parent(struct job *job, const char *path, size_t length)
{
    auto_free char *parent = must(strndup(path, length)), *copy = must(strdup(parent));
    char *rest = copy;

    if (job->parent && !strcmp(job->parent, parent))
        return 0;
    int fd = open_directory(job->pack, job->target_fd, ".");
    for (const char *name; fd >= 0 && (name = strsep(&rest, "/")) && *name;) {
        auto_close int above = fd;
        fd = open_directory(job->pack, above, name);
    }
    if (fd < 0)
        return fd;
    leave_parent(job);
    job->parent = TAKE(parent);
    job->parent_fd = fd;
    return 0;
}

static int write_file(struct job *job, struct tar *tar, const struct stat *st, const char *name)
{
    auto_close int fd = openat(job->parent_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, st->st_mtim};
    char buffer[256 * 1024];
    uint64_t offset = 0;

    if (fd < 0)
        return -errno;
    for (ssize_t n; (n = tar_read(tar, buffer, sizeof buffer)); offset += n) {
        int rc = n < 0 ? (int)n : file_write_at(fd, buffer, n, offset);
        if (rc < 0)
            return rc;
    }
    int rc = restore_owner(fd, "", st);
    if (rc < 0)
        return rc;
    if (fchmod(fd, st->st_mode & 0777) < 0 || futimens(fd, times) < 0 ||
        (job->options->remove && fsync(fd) < 0) || close(TAKE_FD(fd)) < 0)
        return -errno;
    return 0;
}

static int write_symlink(struct job *job, const struct tar_member *member, const char *name)
{
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, member->st.st_mtim};

    if (symlinkat(member->target, job->parent_fd, name) < 0 ||
        utimensat(job->parent_fd, name, times, AT_SYMLINK_NOFOLLOW) < 0)
        return -errno;
    return restore_owner(job->parent_fd, name, &member->st);
}

/* A file appears under its name whole or not at all. */
static int write_member(struct job *job, struct tar *tar, const struct tar_member *member,
                        const char *name)
{
    auto_free char *temporary = restore_temporary();

    if (!temporary)
        return -errno;
    int rc = S_ISLNK(member->st.st_mode) ? write_symlink(job, member, temporary)
                                         : write_file(job, tar, &member->st, temporary);
    if (rc == 0 && renameat(job->parent_fd, temporary, job->parent_fd, name) < 0)
        rc = -errno;
    if (rc < 0)
        unlinkat(job->parent_fd, temporary, 0);
    job->counts.restored += rc == 0;
    return rc;
}

/* Its owner keeps every permission, so that other packs can add to it. */
static int restore_directory(struct job *job, const struct stat *st, const char *path)
{
    const mode_t bits = S_ISVTX | 0777, mode = (st->st_mode & bits) | S_IRWXU;
    int rc = enter_parent(job, path, strlen(path));
    struct stat there;

    if (rc < 0)
        return rc;
    if (fstat(job->parent_fd, &there) < 0)
        return -errno;
    if ((there.st_mode & bits) == mode || there.st_uid != geteuid())
        return 0;
    if (fchmodat(job->parent_fd, ".", mode | (there.st_mode & S_ISGID), 0) < 0)
        return -errno;
    return restore_owner(job->parent_fd, "", st);
}

/* Above 0 if `there` is newer than the member. A filesystem may have dropped the nanoseconds. */
static int compare_mtimes(const struct stat *there, const struct stat *member)
{
    struct timespec a = there->st_mtim, b = member->st_mtim;

    if (a.tv_sec != b.tv_sec)
        return a.tv_sec > b.tv_sec ? 1 : -1;
    return a.tv_nsec ? (int)(a.tv_nsec - b.tv_nsec) : 0;
}

/* Whether a later pack that names `path` too keeps this one's member out. Anyone can name any path,
 * so under root another user's pack does only if its file stands there. */
static bool overrides(struct job *job, const struct pack *later, const char *path)
{
    const char *name = path_name(path);
    uid_t owner = later->st.st_uid;
    struct stat there;

    if (!job->by_root || !owner || owner == job->pack->st.st_uid)
        return true;
    return !enter_parent(job, path, name - path) &&
           !fstatat(job->parent_fd, name, &there, AT_SYMLINK_NOFOLLOW) && there.st_uid == owner &&
           !S_ISDIR(there.st_mode);
}

static int restore(struct job *job, struct tar *tar, const struct tar_member *member,
                   const char *path)
{
    auto_free char *whole = path_join(job->pack->target, path);
    const char *name = path_name(path);
    struct stat there;

    const struct pack *first = claim(job, whole);
    if (first && first != job->pack && overrides(job, first, path))
        return 0;
    if (S_ISDIR(member->st.st_mode))
        return strcmp(path, job->pack->below) ? restore_directory(job, &member->st, path) : 0;
    int rc = enter_parent(job, path, name - path);
    if (rc < 0)
        return rc;
    if (first == job->pack)
        return write_member(job, tar, member, name);
    if (fstatat(job->parent_fd, name, &there, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? write_member(job, tar, member, name) : -errno;
    if (S_ISDIR(there.st_mode))
        return -EISDIR;

    int order = compare_mtimes(&there, &member->st);
    if (order > 0) {
        log_warning("%s is newer than its copy in %s, and stays", whole, job->pack->path);
        job->counts.newer++;
        return 0;
    }
    /* Time and size do not prove the bytes, so a pack that is to go is written out again. */
    if (order == 0 && !job->options->remove && S_ISREG(there.st_mode) &&
        there.st_size == member->st.st_size) {
        job->counts.present++;
        return 0;
    }
    return write_member(job, tar, member, name);
}

static int take_member(void *context, struct tar *tar, const struct tar_member *member)
{
    struct job *job = context;
    auto_free char *path = member_path(job->pack, member->path);
    mode_t mode = member->st.st_mode;
    const char *cause = NULL;
    int rc = 0;

    if (!path)
        cause = "its path leads out of the target";
    else if (member->hard_link || !(S_ISREG(mode) || S_ISLNK(mode) || S_ISDIR(mode)))
        cause = "packs hold only files, directories and symlinks; use tar for other archives";
    else if ((rc = restore(job, tar, member, path)) == -ENOTDIR)
        cause = "a file or symlink stands where it needs a directory; move that away";
    else if (rc < 0)
        cause = strerror(-rc);
    if (cause) {
        auto_free char *what = text_format("%s from %s", member->path, job->pack->path);
        refuse(job, what, cause);
    }
    return 0;
}

/* A symlink in a resolved path has been put there since, and is not followed. */
static int open_home(const struct pack *pack)
{
    return restore_open_below(AT_FDCWD, pack->path, path_name(pack->path) - pack->path);
}

static int open_pack(const struct job *job, const struct pack *pack, struct why *why)
{
    auto_close int home = open_home(pack);
    struct stat st;

    if (home < 0)
        return why_set(why, home, "%s", strerror(-home));
    auto_close int fd =
        openat(home, path_name(pack->path), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &st) < 0)
        return why_set(why, -errno, "%m");
    if (!S_ISREG(st.st_mode) || st.st_uid != pack->st.st_uid)
        return why_set(why, -ESTALE, "it has been replaced meanwhile; unpack again");
    if (job->by_root && !st.st_uid && st.st_mode & (S_IWOTH | (st.st_gid ? S_IWGRP : 0)))
        return why_set(why, -EPERM,
                       "it is root's, but others may write to it; if you trust it, run "
                       "'chmod go-w' on it");
    return st.st_size ? TAKE_FD(fd) : why_set(why, -EINVAL, "the file is empty");
}

static int open_target(const struct job *job, const struct pack *pack, struct why *why)
{
    const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    const char *into = job->options->into;
    auto_close int at =
        into ? AT_FDCWD : restore_open_below(AT_FDCWD, pack->target, strlen(pack->target));

    if (!into && at < 0)
        return why_set(why, at, "its target %s: %s", pack->target, strerror(-at));
    int fd = into && mkdir(into, 0777) < 0 && errno != EEXIST ? -1 : openat(at, into ?: ".", flags);
    return fd < 0 ? why_set(why, -errno, "its target %s: %m", pack->target) : fd;
}

static int read_pack(struct job *job, const struct pack *pack, struct why *why)
{
    auto_close int fd = open_pack(job, pack, why);
    auto_close int target = fd < 0 ? fd : open_target(job, pack, why);

    if (target < 0)
        return target;
    job->pack = pack;
    job->target_fd = target;
    int rc = tar_each(fd, take_member, job, why);
    leave_parent(job);
    if (rc >= 0 && job->options->remove && syncfs(target) < 0)
        return why_set(why, -errno, "%m");
    return rc;
}

static int remove_pack(struct job *job, const struct pack *pack, struct why *why)
{
    auto_close int home = open_home(pack);
    int rc = home < 0 ? home : unlinkat(home, path_name(pack->path), 0) < 0 ? -errno : 0;

    return rc < 0 && rc != -ENOENT ? why_set(why, rc, "%s", strerror(-rc)) : 0;
}

static void as_owner(struct job *job, const struct pack *pack, const char *verb,
                     int (*act)(struct job *job, const struct pack *pack, struct why *why))
{
    uint64_t failed = job->counts.failed;
    struct why why;
    int rc = owner_enter(pack->st.st_uid);

    rc = rc < 0 ? why_set(&why, rc, "cannot become its owner: %s", strerror(-rc))
                : act(job, pack, &why);
    owner_leave();
    if (rc < 0) {
        log_error("cannot %s %s: %s", verb, pack->path, why.text);
        job->counts.failed++;
    }
    if (job->counts.failed > failed && job->by_root && pack->st.st_uid)
        log_error("root has only the rights of that pack's owner, uid %u", pack->st.st_uid);
}

static size_t home_length(const struct pack *pack)
{
    return path_name(pack->path) - pack->path;
}

/* The deepest first: a mount shows their files in place of those of packs further up. */
static int by_home(const void *left, const void *right)
{
    const struct pack *a = left, *b = right;
    size_t ours = home_length(a), theirs = home_length(b);

    return ours != theirs ? (ours > theirs ? -1 : 1) : memcmp(a->path, b->path, ours);
}

/* Either end may be damaged. What cannot be read is reported later. */
static int look_for_index(struct job *job, const struct pack *pack, struct why *why)
{
    auto_close int fd = open_pack(job, pack, NULL);
    char head[TAR_STAMP_SIZE] = "", end[FOOTER_SIZE] = "";

    if (fd < 0)
        return 0;
    file_read_at(fd, head, sizeof head, 0);
    if ((size_t)pack->st.st_size > sizeof end + TAR_END)
        file_read_at(fd, end, sizeof end, pack->st.st_size - sizeof end - TAR_END);
    job->indexed |= tar_format(head) == PACK_FORMAT ||
                    footer_decode(end, pack->st.st_size, &(struct footer){0}) != -ENOENT;
    return 0;
}

static int enter_target(struct job *job, const struct pack *pack, struct why *why)
{
    auto_close int target = open_target(job, pack, why);

    if (target < 0)
        return target;
    job->pack = pack;
    job->target_fd = target;
    int rc = enter_parent(job, pack->below, strlen(pack->below));
    return rc < 0 ? why_set(why, rc, "its target %s: %s", pack->below, strerror(-rc)) : 0;
}

static void read_indexed(struct job *job)
{
    struct pack *const last = job->packs + job->counts.packs;

    qsort(job->packs, job->counts.packs, sizeof *job->packs, by_home);
    for (struct pack *first = job->packs, *end; first < last; first = end) {
        job->indexed = false;
        for (end = first; end < last && !by_home(first, end); end++)
            if (!job->indexed)
                as_owner(job, end, "unpack", look_for_index);
        if (!job->indexed)
            continue;
        for (struct pack *pack = first; pack < end; pack++)
            pack->indexed = true;
        as_owner(job, first, "unpack", enter_target);
        if (job->parent)
            restore_view(first, end - first, job->parent_fd, job->options, &job->counts);
        leave_parent(job);
    }
}

struct unpack_counts unpack(char **paths, const struct unpack_options *options)
{
    struct job job = {.options = options, .by_root = !geteuid()};

    for (; *paths; paths++)
        find_packs(&job, *paths);
    if (!job.packs)
        return job.counts;
    read_indexed(&job);
    qsort(job.packs, job.counts.packs, sizeof *job.packs, latest_first);
    for (size_t i = 0; i < job.counts.packs; i++)
        if (!job.packs[i].indexed)
            as_owner(&job, &job.packs[i], "unpack", read_pack);
    /* Earliest first, so that no pack outlasts one that overrides it. */
    if (options->remove && !job.counts.newer)
        for (size_t i = job.counts.packs; i-- && !job.counts.failed;)
            if (!job.packs[i].stays)
                as_owner(&job, &job.packs[i], "remove", remove_pack);

    for (size_t i = 0; i < job.counts.packs; i++) {
        free(job.packs[i].path);
        free(job.packs[i].target);
        free(job.packs[i].below);
    }
    free(job.packs);
    tdestroy(job.claims, free);
    return job.counts;
}
