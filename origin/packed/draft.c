/* Writing one pack. It holds only changes that the same people may read. */
#include <sys/mman.h>
#include <sys/param.h>

#include "origin/packed/internal.h"
#include "util/file.h"

#define MOST_NAMES_TRIED 3

/* A directory that a change lies in. */
struct parent {
    char *path; /* from the folder on */
    struct parent *above;
    struct origin_stat st;
    struct readers readers; /* of what is in it */
    bool recorded;          /* in the folder's packs, or in this one */
    bool record_is_wider;   /* than the ordinary directory, which was closed outside a mount */
    int64_t mtime;          /* that the changes give it, or 0 */
};

static uint32_t own_gid(void)
{
    return origin_user ? origin_user->gid : getegid();
}

int draft_open(struct draft *draft, struct folder *folder)
{
    draft->fd = memfd_create("pack", MFD_CLOEXEC);
    if (draft->fd < 0)
        return -errno;
    draft->folder = folder_get(draft->packed, folder->path, strlen(folder->path));
    folder_begin_writing(folder);
    return 0;
}

void draft_close(struct draft *draft)
{
    if (!draft->folder)
        return;
    map_each (slot, &draft->parents) {
        auto_free struct parent *parent = slot->pointer;
        free(parent->path);
    }
    map_clear(&draft->parents);
    pack_batch_free(draft->batch);
    close(draft->fd);
    folder_end_writing(draft->folder);
    folder_put(TAKE(draft->folder));
}

static int examine_ordinary(struct origin *inner, const char *path, const struct version *record,
                            struct parent *parent)
{
    const struct version *version = &parent->st.version;
    bool has_acls;
    int rc = ordinary_rights(inner, path, &parent->st, &has_acls);

    if (has_acls)
        parent->readers = (struct readers){0};
    parent->record_is_wider = !rc && parent->recorded && version_closes(record, version);
    return rc;
}

static int examine(struct draft *draft, const struct way *way, const char *path,
                   struct parent *parent)
{
    const size_t length = strlen(path);
    struct member member;
    int rc = pack_lookup(draft->folder->view, parent->path, &member.entry);

    if (rc && rc != -ENOENT)
        return rc;
    parent->recorded = !rc;
    if (length <= strlen(way->folders[way->count - 1]->path))
        return examine_ordinary(draft->packed->inner, path, &member.entry.st.version, parent);
    rc = way_directory(way, length, &member);
    parent->st = member.entry.st;
    return rc;
}

static struct parent *enter(struct draft *draft, const struct parent *found)
{
    struct parent *parent = NEW(struct parent);
    const struct version *version = &found->st.version;

    *parent = *found;
    parent->path = must(strdup(found->path));
    parent->readers = readers_within(found->readers, version->mode, version->gid);
    map_put(&draft->parents, key_of(parent->path, strlen(parent->path)))->pointer = parent;
    return parent;
}

/* The directory above the first `length` bytes of the way's path; NULL for the draft's folder. */
static int find_parent(struct draft *draft, const struct way *way, size_t length,
                       struct parent **result)
{
    const char *slash = memrchr(way->path, '/', length);

    *result = NULL;
    if (!slash || (size_t)(slash - way->path) <= strlen(draft->folder->path))
        return 0;
    auto_free char *path = must(strndup(way->path, slash - way->path));
    struct parent found = {(char *)folder_relative(draft->folder, path)};
    *result = map_get(&draft->parents, key_of(found.path, strlen(found.path))).pointer;
    if (*result)
        return strcmp((*result)->path, found.path) ? -EAGAIN : 0;
    int rc = find_parent(draft, way, slash - way->path, &found.above);
    found.readers = found.above ? found.above->readers : EVERYONE;
    if (!rc && !(rc = examine(draft, way, path, &found)))
        *result = enter(draft, &found);
    return rc;
}

static int record(struct draft *draft, struct parent *parent)
{
    if (!parent || parent->recorded)
        return 0;
    struct origin_attrs attrs = attrs_of(&parent->st);
    int rc =
        record(draft, parent->above) ?: pack_batch_mkdir(draft->batch, parent->path, &attrs, NULL);

    parent->recorded = !rc;
    return rc;
}

/* A merge knows only the records. */
static int close_records(struct draft *draft, struct parent *parent)
{
    int rc = 0;

    for (; parent && !rc; parent = parent->above) {
        const struct origin_attrs attrs = attrs_of(&parent->st);

        if (parent->record_is_wider)
            rc = pack_batch_setattr(draft->batch, parent->path, &attrs, NULL);
        parent->record_is_wider &= !!rc;
    }
    return rc;
}

static int add_file(struct draft *draft, const struct origin_change *change, const char *path,
                    struct pack_entry *entry)
{
    const struct origin_source *source = &change->source;

    if (change->target)
        return pack_batch_put(draft->batch, path, &change->attrs, change->target,
                              strlen(change->target), change->replaces, entry);
    auto_free char *bytes = must(malloc(source->size + 1));
    int rc = source->size ? source->read(source->context, bytes, source->size, 0) : 0;
    return rc
               ?: pack_batch_put(draft->batch, path, &change->attrs, bytes, source->size,
                                 change->replaces, entry);
}

static int add(struct draft *draft, const struct origin_change *change, struct pack_entry *entry)
{
    const char *from = change->from ? folder_relative(draft->folder, change->from) : NULL;
    const char *to = change->to ? folder_relative(draft->folder, change->to) : NULL;

    switch (change->kind) {
    case BATCH_MKDIR:
        return pack_batch_mkdir(draft->batch, to, &change->attrs, entry);
    case BATCH_PUT:
        return add_file(draft, change, to, entry);
    case BATCH_LINK:
        return pack_batch_link(draft->batch, from, to, change->replaces, entry);
    case BATCH_RENAME:
        return pack_batch_rename(draft->batch, from, to, change->replaces, entry);
    case BATCH_REMOVE:
        return pack_batch_remove(draft->batch, from, S_ISDIR(change->type) ? NULL : change->seen);
    case BATCH_SETATTR:
        break;
    }
    struct origin_attrs attrs = attrs_of(&entry->st);
    const unsigned set = change->attrs.set;
    attrs.set = set & (ORIGIN_SET_MODE | ORIGIN_SET_OWNER | ORIGIN_SET_MTIME);
    attrs.mode = set & ORIGIN_SET_MODE ? change->attrs.mode : attrs.mode;
    attrs.uid = set & ORIGIN_SET_OWNER ? change->attrs.uid : attrs.uid;
    attrs.gid = set & ORIGIN_SET_OWNER ? change->attrs.gid : attrs.gid;
    attrs.mtime = set & ORIGIN_SET_MTIME ? change->attrs.mtime : attrs.mtime;
    return pack_batch_setattr(draft->batch, from, &attrs, entry);
}

static int check_source(const struct draft *draft, const struct origin_change *change,
                        struct pack_entry *entry)
{
    const struct version *found = &entry->st.version;
    int rc = pack_lookup(draft->folder->view, folder_relative(draft->folder, change->from), entry);

    if (rc)
        return rc;
    return (found->mode & S_IFMT) != change->type ||
                   (change->seen && !S_ISDIR(found->mode) && !version_same(change->seen, found))
               ? -ESTALE
               : 0;
}

static struct readers in_directory(const struct parent *parent)
{
    return parent ? parent->readers : EVERYONE;
}

/* Who may read the file, or what is in the directory. */
static struct readers readers_of(const struct parent *parent, uint32_t mode, uint32_t gid)
{
    return readers_within(in_directory(parent), mode, gid);
}

static bool stays_open(struct readers now, const struct parent *parent, const struct version *was)
{
    return !was || !was->mode || readers_include(now, readers_of(parent, was->mode, was->gid));
}

/* Who may read the change's records. `old` is what it is about, if that exists. Sets *withdraws if
 * it takes something from those who could read it. */
static struct readers audience(const struct origin_change *change, const struct version *old,
                               struct parent *const parents[2], bool *withdraws)
{
    const struct origin_attrs *attrs = &change->attrs;
    const bool makes = change->kind == BATCH_PUT || change->kind == BATCH_MKDIR;
    const unsigned set = change->kind == BATCH_SETATTR ? attrs->set : 0;
    const struct readers before = readers_of(parents[0], old->mode, old->gid);
    const struct readers after =
        readers_of(parents[!!change->to], makes || set & ORIGIN_SET_MODE ? attrs->mode : old->mode,
                   makes || set & ORIGIN_SET_OWNER ? attrs->gid : old->gid);
    const struct readers names = readers_common(in_directory(parents[0]), in_directory(parents[1]));

    /* What the caller has seen may be from before an attempt that did not get as far as a merge. */
    *withdraws = (set || change->kind == BATCH_RENAME) &&
                 !(readers_include(after, before) && stays_open(after, parents[0], change->seen));
    /* Installers rename a private file over an open one, and its new mode follows. */
    const bool will_open = change->kind == BATCH_RENAME && S_ISREG(attrs->mode);
    *withdraws |= !stays_open(will_open ? readers_of(parents[1], attrs->mode, attrs->gid) : after,
                              parents[1], change->replaces);
    if (!S_ISREG(change->type) || change->kind == BATCH_REMOVE)
        return names;
    return readers_common(names, set && readers_include(before, after) ? before : after);
}

/* Where another's packed directory is open to a group, only a pack of that group may change it. */
static uint32_t group_for(const struct origin_change *change, const struct version *old,
                          struct parent *const parents[2])
{
    const struct parent *parent = parents[!!change->to];
    const uint32_t gid = parent ? parent->st.version.gid : old->mode ? old->gid : change->attrs.gid;

    return own_uid() && user_has_group(gid) ? gid : own_gid();
}

static int admit(struct draft *draft, struct readers readers, uint32_t gid)
{
    struct stat st;

    readers.gid = readers.bits == S_IRGRP ? readers.gid : gid;
    if (!draft->batch) {
        draft->readers = readers;
        return pack_batch_new(draft->folder->view, draft->fd, own_uid(), readers.gid,
                              &draft->batch);
    }
    return readers.bits != draft->readers.bits || readers.gid != draft->readers.gid ||
                   (!fstat(draft->fd, &st) && (uint64_t)st.st_size > PACK_MEMBER_MOST)
               ? -EAGAIN
               : 0;
}

int draft_add(struct draft *draft, struct origin_change *change, const struct way *from,
              const struct way *to, struct pack_entry *entry)
{
    struct parent *parents[2] = {0};
    int rc = from ? check_source(draft, change, entry) : 0;

    if (!rc && from)
        rc = find_parent(draft, from, strlen(from->path), &parents[0]);
    if (!rc && to)
        rc = find_parent(draft, to, strlen(to->path), &parents[1]);
    const struct version old = entry->st.version;
    bool withdraws;
    const struct readers readers = audience(change, &old, parents, &withdraws);
    rc = rc ?: admit(draft, readers, group_for(change, &old, parents));
    withdraws &= !!(draft->packed->inner->can & ORIGIN_OWNERS);
    if (!rc && withdraws && from && S_ISDIR(change->type))
        rc = close_records(draft, parents[1]);
    rc = rc ?: record(draft, parents[1]) ?: add(draft, change, entry);
    if (rc)
        return rc;
    draft->count++;
    draft->removes |= change->kind == BATCH_REMOVE;
    draft->withdraws |= withdraws;
    change->st = entry->st;
    way_describe(to ?: from, &change->st);
    for (size_t i = 0; i < 2; i++)
        if (parents[i] && change->parent_times[i])
            parents[i]->mtime = change->parent_times[i];
    if (change->kind == BATCH_MKDIR)
        enter(draft, &(struct parent){(char *)folder_relative(draft->folder, change->to),
                                      parents[1], entry->st, in_directory(parents[1]), true});
    return 0;
}

/* Whoever may change names in a directory may not be allowed to set its time. */
static void set_parent_times(struct draft *draft)
{
    map_each (slot, &draft->parents) {
        const struct parent *parent = slot->pointer;
        struct pack_entry entry;

        if (!parent->mtime || pack_batch_lookup(draft->batch, parent->path, &entry) ||
            !S_ISDIR(entry.st.version.mode) || entry.st.version.mtime == parent->mtime)
            continue;
        struct origin_attrs attrs = attrs_of(&entry.st);
        attrs.set = ORIGIN_SET_MTIME;
        attrs.mtime = parent->mtime;
        pack_batch_setattr(draft->batch, parent->path, &attrs, NULL);
    }
}

static int read_archive(void *draft, void *buffer, size_t size, uint64_t offset)
{
    ssize_t n = file_read_at(((struct draft *)draft)->fd, buffer, size, offset);

    return n < 0 ? (int)n : (size_t)n < size ? -EIO : 0;
}

static int put_archive(struct draft *draft, uint32_t mode, uint64_t size, int64_t time)
{
    struct packed *packed = draft->packed;
    auto_free char *name = pack_name(packed->host, time);
    auto_free char *path = path_join(draft->folder->path, name);
    auto_free char *temporary = path_join(draft->folder->path, packed->temporary);
    struct origin_put put = {
        path,
        temporary,
        {ORIGIN_SET_MODE | ORIGIN_SET_OWNER, mode, own_uid(), draft->readers.gid},
        {size, read_archive, NULL, draft}};
    struct origin_stat st;

    /* What the directory passes on would let in those whom its members keep out. */
    if (packed->inner->can & ORIGIN_POSIX_ACLS && !(mode & S_IROTH))
        put.attrs.set |= ORIGIN_SET_ACLS;
    int rc = packed->inner->ops->put(packed->inner, &put, &st);
    return rc && put.litter && origin_lasting(rc) ? -EIO : rc;
}

/* A pack never changes, so only a merge takes bytes away from those who may read it. */
static int settle(struct folder *folder, bool withdrawals)
{
    struct listing listing;
    int rc = pack_settle(folder->view, withdrawals);

    if (rc < 0) {
        const struct why cause = *origin_detail();
        return why_set(origin_detail(), rc, "%sthe packs in %s cannot be merged: %s",
                       withdrawals ? "others may still read what was closed to them, as " : "",
                       *folder->path ? folder->path : "the origin's root",
                       *cause.text ? cause.text : strerror(-rc));
    }
    return rc ? folder_refresh(folder, FOREVER, &listing) : 0;
}

int draft_finish(struct folder *folder)
{
    folder_begin_writing(folder);
    int rc = settle(folder, true);
    folder_end_writing(folder);
    return rc;
}

int draft_publish(struct draft *draft)
{
    struct listing listing;
    struct stat st;
    uint32_t mode;

    set_parent_times(draft);
    if (draft->withdraws)
        pack_batch_withdraws(draft->batch);
    int rc = pack_batch_finish(draft->batch, &mode);
    if (rc || fstat(draft->fd, &st) < 0)
        return rc ?: -errno;
    mode = S_IFREG | S_IRUSR | S_IWUSR | (mode & draft->readers.bits);
    rc = -ESTALE;
    for (unsigned i = 0; rc == -ESTALE && i < MOST_NAMES_TRIED; i++)
        rc = put_archive(draft, mode, st.st_size, clock_wall() + i);
    if (draft->removes && (rc == -EDQUOT || rc == -ENOSPC))
        why_set(
            origin_detail(), rc,
            "%s; removing a packed file takes room for a record. Remove ordinary files, or move "
            "the packed ones to another filesystem with 'stagefs unpack --remove --into DIR "
            "%s/%s'",
            strerror(-rc), draft->packed->origin.name, draft->folder->path);
    if (rc) {
        folders_outdate(draft->packed, draft->folder->path);
        return rc == -ESTALE ? -EIO : rc;
    }
    rc = folder_refresh(draft->folder, FOREVER, &listing)
             ?: listing.refusal ?: settle(draft->folder, draft->withdraws);
    if (rc)
        folders_outdate(draft->packed, draft->folder->path);
    return unsure(rc);
}
