/* Requests about names, attributes and directories. */
#include <string.h>

#include "fs/request.h"
#include "util/cleanup.h"
#include "util/clock.h"

static int serve_lookup(struct request *r)
{
    struct found found;
    int rc = op_lookup(r->stage, &r->call, r->ino, r->name, &found);

    if (rc == -ENOENT && found.name_lease) {
        struct fuse_entry_param miss = {.entry_timeout = (double)found.name_lease / SECOND};
        fuse_reply_entry(request_end(r), &miss);
        return 0;
    }
    if (!rc && !found.lease)
        walk_note(r, found.st.st_ino);
    return request_found(r, rc, &found);
}

static void on_lookup(fuse_req_t req, fuse_ino_t dir, const char *name)
{
    request_run(req, &(struct request){REQUEST_lookup, serve_lookup, dir, .name = name});
}

static void on_forget(fuse_req_t req, fuse_ino_t ino, uint64_t references)
{
    const struct session *session = fuse_req_userdata(req);

    op_forget(session->stage, ino, references);
    fuse_reply_none(req);
}

static int serve_attributes(struct request *r)
{
    struct found found;
    int rc = r->kind == REQUEST_getattr
                 ? op_getattr(r->stage, &r->call, r->ino, &found)
                 : op_setattr(r->stage, &r->call, r->ino, &r->change, &found);

    if (!rc)
        fuse_reply_attr(request_end(r), &found.st, (double)found.lease / SECOND);
    return rc;
}

static void on_getattr(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_getattr, serve_attributes, ino});
}

static void on_setattr(fuse_req_t req, fuse_ino_t ino, struct stat *st, int set,
                       struct fuse_file_info *file)
{
    static const int sets[][2] = {
        {FUSE_SET_ATTR_MODE, CHANGE_MODE},
        {FUSE_SET_ATTR_UID, CHANGE_UID},
        {FUSE_SET_ATTR_GID, CHANGE_GID},
        {FUSE_SET_ATTR_SIZE, CHANGE_SIZE},
        {FUSE_SET_ATTR_ATIME | FUSE_SET_ATTR_ATIME_NOW, CHANGE_ATIME},
        {FUSE_SET_ATTR_MTIME | FUSE_SET_ATTR_MTIME_NOW, CHANGE_MTIME},
    };
    int64_t now = clock_wall();
    struct change change = {0,
                            st->st_mode,
                            st->st_uid,
                            st->st_gid,
                            st->st_size,
                            set & FUSE_SET_ATTR_ATIME_NOW ? now : clock_from_timespec(st->st_atim),
                            set & FUSE_SET_ATTR_MTIME_NOW ? now : clock_from_timespec(st->st_mtim)};

    for (size_t i = 0; i < COUNT(sets); i++)
        change.set |= set & sets[i][0] ? sets[i][1] : 0;
    bool touched = set & FUSE_SET_ATTR_ATIME_NOW && set & FUSE_SET_ATTR_MTIME_NOW;
    /* Before a write to a set-id file, the kernel then sends a request that changes nothing. */
    bool drops = !change.set || change.set & (CHANGE_UID | CHANGE_GID) ||
                 (change.set & CHANGE_SIZE && fuse_req_ctx(req)->uid);
    const struct session *session = fuse_req_userdata(req);
    change.set |= (touched ? CHANGE_TO_NOW : 0) | (file ? CHANGE_BY_HANDLE : 0) |
                  (drops && session->drops_set_id ? CHANGE_DROP_SET_ID : 0);
    request_run(req, &(struct request){REQUEST_setattr, serve_attributes, ino, .change = change});
}

static int serve_access(struct request *r)
{
    return request_done(r, op_access(r->stage, &r->call, r->ino, r->flags));
}

static void on_access(fuse_req_t req, fuse_ino_t ino, int mask)
{
    request_run(req, &(struct request){REQUEST_access, serve_access, ino, .flags = mask});
}

static int serve_readlink(struct request *r)
{
    auto_free char *target = NULL;
    int rc = op_readlink(r->stage, &r->call, r->ino, &target);

    if (!rc)
        fuse_reply_readlink(request_end(r), target);
    return rc;
}

static void on_readlink(fuse_req_t req, fuse_ino_t ino)
{
    request_run(req, &(struct request){REQUEST_readlink, serve_readlink, ino});
}

static int serve_make(struct request *r)
{
    struct found found;

    return request_found(r, op_make(r->stage, &r->call, r->ino, r->name, &r->making, &found),
                         &found);
}

static void on_mknod(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode, dev_t rdev)
{
    struct making making = {mode, S_ISCHR(mode) || S_ISBLK(mode) ? rdev : 0};

    request_run(req,
                &(struct request){REQUEST_mknod, serve_make, dir, .name = name, .making = making});
}

static void on_mkdir(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode)
{
    request_run(req, &(struct request){REQUEST_mkdir, serve_make, dir, .name = name,
                                       .making = {mode | S_IFDIR}});
}

static void on_symlink(fuse_req_t req, const char *target, fuse_ino_t dir, const char *name)
{
    request_run(req, &(struct request){REQUEST_symlink, serve_make, dir, .name = name,
                                       .making = {S_IFLNK | ACCESSPERMS, .target = target}});
}

static int serve_link(struct request *r)
{
    struct found found;

    return request_found(r, op_link(r->stage, &r->call, r->ino, r->other, r->name, &found), &found);
}

static void on_link(fuse_req_t req, fuse_ino_t ino, fuse_ino_t dir, const char *name)
{
    request_run(req, &(struct request){REQUEST_link, serve_link, ino, dir, name});
}

static int serve_remove(struct request *r)
{
    return request_done(r,
                        op_remove(r->stage, &r->call, r->ino, r->name, r->kind == REQUEST_rmdir));
}

static void on_unlink(fuse_req_t req, fuse_ino_t dir, const char *name)
{
    request_run(req, &(struct request){REQUEST_unlink, serve_remove, dir, .name = name});
}

static void on_rmdir(fuse_req_t req, fuse_ino_t dir, const char *name)
{
    request_run(req, &(struct request){REQUEST_rmdir, serve_remove, dir, .name = name});
}

static int serve_rename(struct request *r)
{
    return request_done(
        r, op_rename(r->stage, &r->call, r->ino, r->name, r->other, r->other_name, r->flags));
}

static void on_rename(fuse_req_t req, fuse_ino_t dir, const char *name, fuse_ino_t new_dir,
                      const char *new_name, unsigned flags)
{
    request_run(req, &(struct request){REQUEST_rename, serve_rename, dir, new_dir, name, new_name,
                                       .flags = (int)flags});
}

static struct reader *reader_of(const struct request *r)
{
    return (struct reader *)(uintptr_t)r->file.fh;
}

static int serve_opendir(struct request *r)
{
    int rc = op_may_list(r->stage, &r->call, r->ino);

    if (rc)
        return rc;
    r->file.fh = (uintptr_t)op_opendir(r->stage, r->ino);
    if (!r->file.fh)
        return -ESTALE;
    bool keep;
    r->file.cache_readdir = reader_is_cached(reader_of(r), &keep);
    r->file.keep_cache = keep;
    HAPPENS(r, HANDLE_USED);
    if (fuse_reply_open(request_end(r), &r->file) == -ENOENT)
        op_closedir(r->stage, reader_of(r));
    return 0;
}

static void on_opendir(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_opendir, serve_opendir, ino, .file = *file});
}

struct page {
    fuse_req_t req;
    char *bytes;
    size_t used, size;
};

static bool add_name(void *context, const char *name, uint64_t ino, uint32_t type, off_t next)
{
    struct page *page = context;
    size_t room = page->size - page->used;
    size_t size = fuse_add_direntry(page->req, page->bytes + page->used, room, name,
                                    &(struct stat){.st_ino = ino, .st_mode = type}, next);

    page->used += size <= room ? size : 0;
    return size <= room;
}

static int serve_readdir(struct request *r)
{
    auto_free char *bytes = must(malloc(r->size));
    struct page page = {r->req, bytes, 0, r->size};
    int rc = op_readdir(r->stage, &r->call, reader_of(r), (off_t)r->offset, add_name, &page);

    if (!rc)
        fuse_reply_buf(request_end(r), bytes, page.used);
    return rc;
}

static void on_readdir(fuse_req_t req, fuse_ino_t ino, size_t size, off_t offset,
                       struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_readdir, serve_readdir, ino, .size = size,
                                       .offset = offset, .file = *file});
}

static int serve_releasedir(struct request *r)
{
    HAS_HAPPENED(r, HANDLE_USED);
    op_closedir(r->stage, reader_of(r));
    return request_done(r, 0);
}

static void on_releasedir(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file)
{
    request_run(req, &(struct request){REQUEST_releasedir, serve_releasedir, ino, .file = *file});
}

static int serve_statfs(struct request *r)
{
    struct statvfs st;
    int rc = op_statfs(r->stage, &r->call, &st);

    if (!rc)
        fuse_reply_statfs(request_end(r), &st);
    return rc;
}

static void on_statfs(fuse_req_t req, fuse_ino_t ino)
{
    request_run(req, &(struct request){REQUEST_statfs, serve_statfs, ino});
}

static int serve_getxattr(struct request *r)
{
    auto_free char *value = NULL;
    int size = op_getxattr(r->stage, &r->call, r->ino, r->name, &value);

    if (size < 0 || (r->size && (size_t)size > r->size))
        return size < 0 ? size : -ERANGE;
    if (r->size)
        fuse_reply_buf(request_end(r), value, size);
    else
        fuse_reply_xattr(request_end(r), size);
    return 0;
}

static void on_getxattr(fuse_req_t req, fuse_ino_t ino, const char *name, size_t size)
{
    request_run(
        req, &(struct request){REQUEST_getxattr, serve_getxattr, ino, .name = name, .size = size});
}

static void on_listxattr(fuse_req_t req, fuse_ino_t ino, size_t size)
{
    on_getxattr(req, ino, NULL, size);
}

static int serve_setxattr(struct request *r)
{
    return request_done(
        r, op_setxattr(r->stage, &r->call, r->ino, r->name, r->data, r->size, r->flags));
}

static void on_setxattr(fuse_req_t req, fuse_ino_t ino, const char *name, const char *value,
                        size_t size, int flags)
{
    request_run(req, &(struct request){REQUEST_setxattr, serve_setxattr, ino, .name = name,
                                       .data = value, .size = size, .flags = flags});
}

static void on_removexattr(fuse_req_t req, fuse_ino_t ino, const char *name)
{
    on_setxattr(req, ino, name, NULL, 0, 0);
}

void serve_names(struct fuse_lowlevel_ops *ops, bool xattrs)
{
    ops->lookup = on_lookup;
    ops->forget = on_forget;
    ops->getattr = on_getattr;
    ops->setattr = on_setattr;
    ops->access = on_access;
    ops->readlink = on_readlink;
    ops->mknod = on_mknod;
    ops->mkdir = on_mkdir;
    ops->symlink = on_symlink;
    ops->link = on_link;
    ops->unlink = on_unlink;
    ops->rmdir = on_rmdir;
    ops->rename = on_rename;
    ops->opendir = on_opendir;
    ops->readdir = on_readdir;
    ops->releasedir = on_releasedir;
    ops->statfs = on_statfs;
    /* With these, the kernel asks for security.capability before the first write. */
    if (!xattrs)
        return;
    ops->getxattr = on_getxattr;
    ops->listxattr = on_listxattr;
    ops->setxattr = on_setxattr;
    ops->removexattr = on_removexattr;
}
