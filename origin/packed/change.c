/* The calls that make one change. What they make is ordinary. A member that an ordinary file hides
 * is removed from the packs before that file goes, so that it does not come back.
 */
#include "origin/packed/internal.h"

/* A path, and what the packs have there. */
struct site {
    struct way way;
    struct member member; /* without a folder if they have nothing */
    bool hidden;
};

static void site_close(struct site *site)
{
    way_close(&site->way);
}

#define auto_site __attribute__((cleanup(site_close))) struct site

static int site_find(struct origin *origin, const char *path, struct ages ages, struct site *site)
{
    return way_find(packed_of(origin), path, ages, &site->way)
               ?: way_tidy(&site->way) ?: way_occupant(&site->way, &site->member, &site->hidden);
}

static struct ages packs_as_now(void)
{
    return (struct ages){clock_now(), ANY_AGE};
}

static bool is_member(const struct site *site)
{
    return site->member.folder && !site->hidden;
}

static const struct version *member_version(const struct site *site)
{
    return &site->member.entry.st.version;
}

/* For a new ordinary name. What that overlooks is found afterwards. */
static int site_find_target(struct origin *origin, const char *path, struct site *site)
{
    int rc = site_find(origin, path, AS_KNOWN, site);

    return rc || !site->way.in_tree || (site->way.direct && !is_member(site))
               ? rc
               : site_find(origin, path, ages_since(clock_now()), site);
}

static int noted(const struct site *site, int rc, uint32_t type)
{
    if (site->way.in_tree)
        folders_note(site->way.packed, site->way.path, rc ? UNKNOWN : presence_of(type));
    return rc;
}

static int noted_gone(const struct site *site, int rc)
{
    if (site->way.in_tree)
        folders_note(site->way.packed, site->way.path, rc ? UNKNOWN : ABSENT);
    return rc;
}

static int remove_member(const struct way *way, const struct member *member,
                         const struct version *seen)
{
    struct origin_change change = {BATCH_REMOVE, member->entry.st.version.mode & S_IFMT, way->path,
                                   .seen = seen};

    return batch_of_one(way->packed, &change, member->folder, NULL);
}

/* Removes whatever the packs have under the path, unless that is a directory with something in it.
 */
static int remove_members(const struct way *way)
{
    struct member member;
    int rc = 0;

    for (size_t i = 0; !rc && i < way->count; i++)
        rc = way_member(way, &member) ?: remove_member(way, &member, NULL);
    return rc == -ENOENT ? 0 : rc;
}

/* After its removal has given `rc`. One that stays would count among its file's links. */
static bool is_hidden_enough(const struct site *site, int rc)
{
    return rc == -ENOENT || (origin_lasting(rc) && member_version(site)->nlink < 2);
}

/* An ordinary file has taken the name. `replaces` is what its writer had seen there. */
static int cover(struct site *site, const struct version *replaces, struct origin_stat *st)
{
    struct way *way = &site->way;
    const bool was_hidden = site->hidden;
    const struct version hidden = *member_version(site);

    if (!way->in_tree || pack_is_name(path_name(way->path)))
        return 0;
    int rc =
        way_find(way->packed, way->path, packs_as_now(), way) ?: way_member(way, &site->member);
    if (rc)
        return rc == -ENOENT ? 0 : unsure(rc);
    /* The member must not go before the file's name is durable. */
    if (origin_sync_later && (rc = origin_sync_now(origin_sync_later)))
        return unsure(rc);
    if (replaces && version_same(replaces, member_version(site)))
        rc = remove_member(way, &site->member, replaces);
    else if (!was_hidden || !version_same_object(&hidden, member_version(site)))
        return unsure(batch_uncover(way, &site->member, &st->contested));
    /* Another node has just changed it. */
    if (rc == -ESTALE && !way_member(way, &site->member))
        return unsure(batch_uncover(way, &site->member, &st->contested));
    return is_hidden_enough(site, rc) ? 0 : unsure(rc);
}

/* Makes way for an ordinary name, and leaves in *replaces what the inner origin may replace. */
static int prepare_target(const struct site *site, const struct version **replaces)
{
    if (is_member(site) && !(*replaces && version_same(*replaces, member_version(site))))
        return -ESTALE;
    if (is_member(site))
        *replaces = NULL;
    return ordinary_parents(&site->way);
}

/* `stagefs pack` removes the directories that it has emptied. */
static bool parent_was_packed(struct origin *origin, struct site *site, int rc)
{
    return rc == -ENOENT && site->way.in_tree &&
           !site_find(origin, site->way.path, ages_since(clock_now()), site) && !site->way.direct;
}

int packed_open_direct(struct origin *origin, const char *path, uint64_t id, int access,
                       struct origin_direct **file)
{
    struct origin *inner = packed_of(origin)->inner;
    auto_site site = {0};
    int rc = site_find_target(origin, path, &site);

    if (!rc && is_member(&site))
        return why_set(origin_detail(), -EOPNOTSUPP, "it is in a pack; unpack it first");
    return rc ?: inner->ops->open_direct(inner, path, id, access, file);
}

int packed_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                 struct origin_stat *st)
{
    struct origin *inner = packed_of(origin)->inner;
    auto_site site = {0};
    int rc = site_find(origin, path, packs_as_now(), &site);

    if (rc || is_member(&site))
        return rc ?: -EEXIST;
    rc = ordinary_parents(&site.way) ?: inner->ops->mkdir(inner, path, attrs, st);
    if (parent_was_packed(origin, &site, rc))
        rc = ordinary_parents(&site.way) ?: inner->ops->mkdir(inner, path, attrs, st);
    if (!rc)
        way_describe(&site.way, st);
    return noted(&site, rc, S_IFDIR);
}

static int put_member(struct origin *origin, struct origin_put *put, uint32_t type,
                      struct origin_stat *st)
{
    struct origin_change change = {put->link ? BATCH_LINK : BATCH_PUT,
                                   type,
                                   put->link,
                                   put->path,
                                   put->attrs,
                                   .target = put->target,
                                   .replaces = put->replaces};
    int rc = batch_of_one(packed_of(origin), &change, NULL, put);

    if (!rc)
        *st = change.st;
    return rc == -EEXIST ? -ESTALE : rc == -EXDEV && S_ISREG(type) ? ORIGIN_PUT_FIRST : rc;
}

static int put_ordinary(struct site *site, struct origin_put *put, struct origin_stat *st)
{
    struct origin *inner = site->way.packed->inner;
    struct origin_put ordinary = *put;
    int rc = prepare_target(site, &ordinary.replaces);

    if (!rc && !put->link)
        rc = closing_write(&site->way, &put->attrs);
    if (rc)
        return rc;
    ordinary.keep_owner &= !!ordinary.replaces;
    rc = inner->ops->put(inner, &ordinary, st);
    put->litter = ordinary.litter;
    if (put->litter && site->way.in_tree)
        folders_note(site->way.packed, put->temporary, UNKNOWN);
    return noted(site, rc, S_IFREG);
}

int packed_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    auto_site source = {0};
    auto_site site = {0};
    int rc = put->link ? site_find(origin, put->link, packs_as_now(), &source) : 0;

    put->litter = false;
    if (rc || (rc = site_find_target(origin, put->path, &site)))
        return rc;
    if (is_member(&source))
        return put_member(origin, put, member_version(&source)->mode & S_IFMT, st);
    if (put->target && !put->link && site.way.in_tree && !(origin->can & ORIGIN_SYMLINKS))
        return put_member(origin, put, S_IFLNK, st);
    rc = put_ordinary(&site, put, st);
    if (!put->litter && parent_was_packed(origin, &site, rc))
        rc = put_ordinary(&site, put, st);
    return rc || put->unseen ? rc : cover(&site, put->replaces, st);
}

/* Other nodes append to a log too, so it cannot simply be put. */
static int unpack_member(struct site *site)
{
    const struct origin_stat member = site->member.entry.st;
    struct origin_stat st;
    int rc = ordinary_parents(&site->way)
                 ?: ordinary_copy(site->way.packed, site->way.path, &member, site->way.path, &st);

    /* Another node may do the same. */
    return rc == -ESTALE ? 0 : rc ?: cover(site, &member.version, &st);
}

int packed_append(struct origin *origin, struct origin_append *append, struct origin_stat *st)
{
    struct origin *inner = packed_of(origin)->inner;
    auto_site site = {0};
    int rc = site_find_target(origin, append->path, &site);

    if (!rc && is_member(&site))
        rc = S_ISREG(member_version(&site)->mode) ? unpack_member(&site) : -ESTALE;
    else if (!rc)
        rc = ordinary_parents(&site.way);
    return rc ?: noted(&site, inner->ops->append(inner, append, st), S_IFREG);
}

int packed_edit(struct origin *origin, struct origin_edit *edit, struct origin_stat *st)
{
    struct origin *inner = packed_of(origin)->inner;
    auto_site site = {0};
    int rc = site_find_target(origin, edit->path, &site);

    if (rc || is_member(&site))
        return rc ?: -EOPNOTSUPP;
    rc = edit->version ? closing_write(&site.way, &edit->attrs) : ordinary_parents(&site.way);
    rc = rc ?: noted(&site, inner->ops->edit(inner, edit, st), S_IFREG);
    /* It may just have been packed. */
    if (rc == -ENOENT && site.way.in_tree)
        return -EOPNOTSUPP;
    return rc || edit->version ? rc : cover(&site, NULL, st);
}

int packed_rewrite(struct origin *origin, const struct origin_put *put, uint64_t keep,
                   struct origin_stat *st)
{
    struct origin *inner = packed_of(origin)->inner;
    auto_site site = {0};
    int rc = site_find(origin, put->path, AS_KNOWN, &site);

    return rc ?: is_member(&site) ? -EACCES : inner->ops->rewrite(inner, put, keep, st);
}

static int rename_member(const struct site *from, const struct member *member, const char *to,
                         const struct version *replaces, struct folder *folder,
                         struct origin_stat *st)
{
    struct origin_change change = {BATCH_RENAME, member->entry.st.version.mode & S_IFMT,
                                   from->way.path, to, .replaces = replaces};
    int rc = batch_of_one(from->way.packed, &change, folder, NULL);

    if (!rc)
        *st = change.st;
    /* A copy would part it from its other names. */
    if (rc == -EXDEV && S_ISREG(change.type) && member->entry.st.version.nlink > 1)
        return ORIGIN_PUT_FIRST;
    return rc == -ESTALE ? -EEXIST : rc;
}

/* 1 if the member is what `stagefs pack` has made of the ordinary file. */
static int hides_own_copy(const struct site *site)
{
    struct origin *inner = site->way.packed->inner;
    struct origin_stat st;
    int rc = inner->ops->stat(inner, site->way.path, &st);

    return rc
               ?: (!st.version.id || st.version.id == member_version(site)->id) &&
                      version_copy_of(&st.version, member_version(site));
}

static int rename_file(struct site *from, struct site *to, uint32_t type,
                       const struct version *replaces, struct origin_stat *st)
{
    struct origin *inner = from->way.packed->inner;
    const struct version *ordinary = replaces;

    if (is_member(from))
        return (member_version(from)->mode & S_IFMT) != type
                   ? -ESTALE
                   : rename_member(from, &from->member, to->way.path, replaces, NULL, st);
    int rc = prepare_target(to, &ordinary);
    if (rc)
        return rc == -ESTALE ? -EEXIST : rc;
    rc = from->hidden ? closing_move(&from->way, type, to->way.path) ?: hides_own_copy(from) : 0;
    /* `stagefs pack --remove` may be about to remove the file, so that copy goes last. */
    const bool is_copy = rc > 0;
    if (rc >= 0)
        rc = from->hidden && !is_copy ? remove_members(&from->way) : 0;
    if (rc && rc != -ENOTEMPTY)
        return rc;
    rc = inner->ops->rename(inner, from->way.path, to->way.path, type, ordinary, st);
    rc = noted(to, noted_gone(from, rc), type) ?: cover(to, replaces, st);
    if (rc || !is_copy)
        return rc;
    rc = remove_member(&from->way, &from->member, member_version(from));
    return rc == -ENOENT || rc == -ESTALE ? 0 : unsure(rc);
}

/* Whether the packs that have what is in the directory would still show it at `to`. */
static int check_move(const struct site *from, const struct site *to)
{
    struct packed *packed = from->way.packed;
    const char *path = to->way.path;

    if (from->member.folder)
        return to->way.in_tree && path_within(path, from->member.folder->path) ? 0 : -EXDEV;
    if (!rules_pack_tops(packed->rules, from->way.path, &(struct rule_tops){0}) ||
        rules_pack_tops(packed->rules, path, &(struct rule_tops){0}))
        return 0;
    int rc = copy_finds_packs(packed, from->way.path);
    return rc > 0 ? -EXDEV : rc;
}

/* First the packs' part and then the ordinary one. A repeated call, which `replaces` the first
 * one's target, finishes that. */
static int rename_directory(struct site *from, struct site *to, const struct version *replaces,
                            struct origin_stat *st)
{
    struct packed *packed = from->way.packed;
    const bool ordinary = !is_member(from), to_ordinary = to->way.ordinary != ABSENT;
    struct member member;
    int rc = check_move(from, to);

    if (!rc && !replaces && to->way.in_tree)
        rc = packed_stat(&packed->origin, to->way.path, st) ?: -EEXIST;
    if (rc && rc != -ENOENT)
        return rc;
    rc = ordinary ? ordinary_parents(&to->way) : 0;
    bool begun = false;
    for (size_t i = 0; !rc && i < from->way.count; i++) {
        int found = way_directory(&from->way, strlen(from->way.path), &member);
        if (found == -ENOENT)
            break;
        rc = found ?: rename_member(from, &member, to->way.path, NULL, member.folder, st);
        begun |= !rc;
    }
    if (!rc && ordinary) {
        rc = packed->inner->ops->rename(packed->inner, from->way.path, to->way.path, S_IFDIR,
                                        to_ordinary ? replaces : NULL, st);
        noted(to, noted_gone(from, rc), S_IFDIR);
        folders_outdate(packed, from->way.path);
        folders_outdate(packed, to->way.path);
    }
    if (!rc)
        way_describe(&to->way, st);
    return begun ? unsure(rc) : rc;
}

int packed_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                  const struct version *replaces, struct origin_stat *st)
{
    const struct ages ages = S_ISDIR(type) ? ages_since(clock_now()) : packs_as_now();
    struct origin *inner = packed_of(origin)->inner;
    auto_site source = {0};
    auto_site target = {0};

    if (!strcmp(from, to))
        return site_find(origin, from, ages, &source)
                   ?: is_member(&source) ? packed_stat(origin, from, st)
                                         : inner->ops->rename(inner, from, to, type, replaces, st);
    int rc = site_find(origin, from, ages, &source) ?: site_find(origin, to, ages, &target);

    if (rc)
        return rc;
    if (S_ISDIR(type))
        return rename_directory(&source, &target, replaces, st);
    rc = rename_file(&source, &target, type, replaces, st);
    if (rc != -ENOENT || !(source.way.in_tree || target.way.in_tree))
        return rc;
    return site_find(origin, from, ages_since(clock_now()), &source)
               ?: site_find(origin, to, ages_since(clock_now()), &target)
                      ?: rename_file(&source, &target, type, replaces, st);
}

static int remove_file(struct site *site, uint32_t type, const struct version *seen)
{
    struct origin *inner = site->way.packed->inner;

    if (is_member(site))
        return (member_version(site)->mode & S_IFMT) != type
                   ? -ESTALE
                   : remove_member(&site->way, &site->member, seen);
    int rc = site->hidden ? remove_members(&site->way) : 0;
    if (rc && rc != -ENOTEMPTY)
        return rc;
    return noted_gone(site, inner->ops->remove(inner, site->way.path, type, seen));
}

static int refuse_name(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    return -ENOTEMPTY;
}

/* All that its own packs still hold is dead. */
static int remove_packs(struct packed *packed, const char *path)
{
    struct folder *folder = folder_get(packed, path, strlen(path));
    int rc = folder_listing(folder).packs ? pack_view_remove_empty(folder->view) : 0;

    folder_put(folder);
    return rc;
}

static int remove_directory(struct site *site)
{
    struct packed *packed = site->way.packed;
    const char *path = site->way.path;
    int rc = 0;

    if (rules_pack_tops(packed->rules, path, &(struct rule_tops){0})) {
        rc = packed_list(&packed->origin, path, refuse_name, NULL);
        rc = rc == -EACCES || rc == -EOPNOTSUPP ? 0 : rc;
        rc = rc || is_member(site) ? rc : remove_packs(packed, path);
    }
    if (!rc && !is_member(site))
        rc = noted_gone(site, packed->inner->ops->remove(packed->inner, path, S_IFDIR, NULL));
    folders_outdate(packed, path);
    if (rc || !site->member.folder)
        return rc;
    rc = remove_members(&site->way);
    return rc == -ENOTEMPTY || is_member(site) ? rc : unsure(rc);
}

int packed_remove(struct origin *origin, const char *path, uint32_t type,
                  const struct version *seen)
{
    auto_site site = {0};
    int rc = site_find(origin, path, packs_as_now(), &site);

    if (rc)
        return rc;
    if (S_ISDIR(type))
        return is_member(&site) && !S_ISDIR(member_version(&site)->mode) ? -ESTALE
                                                                         : remove_directory(&site);
    const bool listed = site.way.ordinary == OTHER;
    rc = remove_file(&site, type, seen);
    if (rc != -ENOENT || !listed)
        return rc;
    return site_find(origin, path, ages_since(clock_now()), &site)
               ?: remove_file(&site, type, seen);
}

/* The record of an ordinary directory must not undo what was set on that. */
static bool record_disagrees(const struct version *record, const struct origin_attrs *attrs)
{
    return S_ISDIR(record->mode) &&
           ((attrs->set & ORIGIN_SET_MODE && record->mode != attrs->mode) ||
            (attrs->set & ORIGIN_SET_OWNER &&
             (record->uid != attrs->uid || record->gid != attrs->gid)) ||
            (attrs->set & ORIGIN_SET_MTIME && record->mtime > attrs->mtime));
}

static int set_ordinary(struct site *site, const struct origin_attrs *attrs, struct origin_stat *st)
{
    struct packed *packed = site->way.packed;
    const char *path = site->way.path;
    struct origin_change change = {BATCH_SETATTR, attrs->mode & S_IFMT, path, .attrs = *attrs};
    struct origin_xattrs acls = {0};
    int rc = 0;

    if (site->hidden && attrs->set & ORIGIN_SET_MODE && !(attrs->set & ORIGIN_SET_ACLS))
        rc = ordinary_acls(packed->inner, path, &acls);
    change.attrs.mode =
        mode_under_acls(attrs->mode, attrs->set & ORIGIN_SET_ACLS ? &attrs->acls : &acls);
    change.attrs.set |= attrs->set & ORIGIN_SET_ACLS ? ORIGIN_SET_MODE : 0;
    change.attrs.acls.size = change.attrs.xattrs.size = 0;
    free(acls.bytes);
    if (!rc && is_member(site) && S_ISDIR(attrs->mode))
        rc = ordinary_directory(&site->way);
    rc = rc ?: closing_set(&site->way, &change.attrs);
    if (!rc && is_member(site) && !S_ISDIR(attrs->mode))
        return ORIGIN_PUT_FIRST;
    if (rc || (rc = packed->inner->ops->setattr(packed->inner, path, attrs, st)))
        return rc;
    way_describe(&site->way, st);
    if (!site->member.folder || !S_ISDIR(attrs->mode))
        return 0;
    rc = way_member(&site->way, &site->member);
    if (!rc && record_disagrees(member_version(site), &change.attrs))
        rc = batch_for_hidden(packed, &change, site->member.folder);
    return origin_lasting(rc) || rc == -ENOENT ? 0 : unsure(rc);
}

int packed_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                   struct origin_stat *st)
{
    struct origin_change change = {BATCH_SETATTR, attrs->mode & S_IFMT, path, .attrs = *attrs};
    const bool may_close = attrs->set & (ORIGIN_SET_MODE | ORIGIN_SET_OWNER | ORIGIN_SET_ACLS);
    auto_site site = {0};
    int rc = site_find(origin, path, may_close ? packs_as_now() : AS_KNOWN, &site);

    if (rc || !is_member(&site) || attrs->acls.size || attrs->xattrs.size)
        return rc ?: set_ordinary(&site, attrs, st);
    if (S_ISDIR(attrs->mode) && attrs->set == ORIGIN_SET_MTIME &&
        member_version(&site)->mtime == attrs->mtime)
        change.st = site.member.entry.st;
    else
        rc = batch_of_one(packed_of(origin), &change, site.member.folder, NULL);
    if (!rc)
        *st = change.st;
    return rc;
}

/* An ordinary file may have taken the member's name, and got no further. */
static int finish_cover(struct site *site, const struct version *replaces)
{
    struct origin *inner = site->way.packed->inner;
    struct origin_stat st;

    if (!replaces || !site->hidden || S_ISDIR(replaces->mode) ||
        !version_same(replaces, member_version(site)))
        return 0;
    int rc = inner->ops->stat(inner, site->way.path, &st);
    if (rc || version_copy_of(replaces, &st.version))
        return rc == -ENOENT ? 0 : rc;
    /* The member must not go before the file's name is durable. */
    rc = inner->ops->rename(inner, site->way.path, site->way.path, st.version.mode & S_IFMT, NULL,
                            &st)
             ?: remove_member(&site->way, &site->member, replaces);
    return rc == -ESTALE || is_hidden_enough(site, rc) ? 0 : rc;
}

int packed_finish(struct origin *origin, const char *path, const struct version *replaces)
{
    const int64_t since = origin_freshness ? origin_freshness->since : clock_now();
    auto_site site = {0};
    int rc = site_find(origin, path, ages_since(since), &site)
                 ?: ordinary_finish(&site.way) ?: finish_cover(&site, replaces);

    for (size_t i = 0; i < site.way.count && !rc; i++)
        rc = draft_finish(site.way.folders[i]);
    return rc;
}
