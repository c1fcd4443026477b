/* Changes that go into packs. Nothing locks a directory of packs, so each change is checked before
 * its pack is published, and again afterwards, when any rival shows.
 */
#include <inttypes.h>

#include "origin/packed/internal.h"

/* What a change has found. */
struct finding {
    bool disputed; /* its name was so already */
    struct pack_entry entry;
};

struct run {
    struct draft draft;
    struct origin_batch *batch;
    struct folder *folder; /* if set: see batch_of_one() */
    bool hidden;           /* see batch_for_hidden() */
    struct ages ages;
    struct finding *findings;
};

static bool fits(const struct origin_change *change)
{
    const struct origin_attrs *attrs = &change->attrs;
    const bool takes_attrs =
        change->kind == BATCH_MKDIR || change->kind == BATCH_PUT || change->kind == BATCH_SETATTR;

    return (S_ISREG(change->type) || S_ISDIR(change->type) || S_ISLNK(change->type)) &&
           !(takes_attrs && (attrs->acls.size || attrs->xattrs.size)) &&
           change->source.size <= PACK_MEMBER_MOST;
}

static bool leads_through(const struct way *way, const struct folder *folder)
{
    for (size_t i = 0; i < way->count; i++)
        if (way->folders[i] == folder)
            return true;
    return false;
}

static int find_way(struct run *run, const char *path, struct way *way)
{
    int rc = way_find(run->draft.packed, path, run->ages, way);

    if (rc || !way->in_tree || !way->count)
        return rc ?: way->in_tree ? -ENOENT : -EXDEV;
    return way_tidy(way);
}

static int find_source(struct run *run, const struct way *way, struct folder **folder)
{
    struct member member;

    if (run->folder)
        return 0;
    int rc = way->ordinary == ABSENT ? way_member(way, &member) : -EXDEV;
    if (!rc)
        *folder = member.folder;
    return rc;
}

static int meet_directory(const struct way *way, struct origin_change *change)
{
    int rc = packed_stat(&way->packed->origin, way->path, &change->st);

    return rc == -ENOENT ? -EXDEV : rc ?: S_ISDIR(change->st.version.mode) ? -EEXIST : -EXDEV;
}

static int find_target(struct run *run, const struct way *way, struct origin_change *change,
                       struct folder **folder)
{
    struct member member;

    if (!run->folder && way->ordinary != ABSENT)
        return change->kind == BATCH_MKDIR ? meet_directory(way, change) : -EXDEV;
    int rc = way_member(way, &member);
    if (rc && rc != -ENOENT)
        return rc;
    if (!rc && change->kind == BATCH_MKDIR) {
        change->st = member.entry.st;
        return S_ISDIR(change->st.version.mode) ? -EEXIST : -EXDEV;
    }
    /* Release 200f509 saw no packs, and let the later version win. So do the states it has left. */
    if (!rc && change->kind == BATCH_PUT && !change->replaces && member.entry.by_clock &&
        member.entry.st.ctime < run->draft.packed->opened &&
        !S_ISDIR(member.entry.st.version.mode)) {
        change->st = member.entry.st;
        change->replaces = &change->st.version;
    }
    run->findings[change - run->batch->changes].disputed = !rc && member.entry.disputed;
    if (!*folder)
        *folder = rc ? way_home(way) : member.folder;
    return *folder && !folder_listing(*folder).refusal && leads_through(way, *folder) &&
                   (rc || run->folder || member.folder == *folder)
               ? 0
               : -EXDEV;
}

static int add(struct run *run, struct origin_change *change, bool must_wait)
{
    struct draft *draft = &run->draft;
    struct folder *folder = run->folder;
    auto_way from = {0};
    auto_way to = {0};
    int rc = fits(change) ? 0 : -EXDEV;

    if (!rc && change->from)
        rc = find_way(run, change->from, &from) ?: find_source(run, &from, &folder);
    if (!rc && change->to)
        rc = find_way(run, change->to, &to) ?: find_target(run, &to, change, &folder);
    if (!rc && must_wait)
        return -EAGAIN;
    if (!rc && !draft->folder)
        rc = draft_open(draft, folder);
    if (rc || folder != draft->folder)
        return rc ?: -EAGAIN;
    return draft_add(draft, change, change->from ? &from : NULL, change->to ? &to : NULL,
                     &run->findings[change - run->batch->changes].entry);
}

int batch_uncover(const struct way *way, const struct member *member, bool *contested)
{
    struct origin *inner = way->packed->inner;
    const struct version *version = &member->entry.st.version;
    const char *name = path_name(way->path);
    auto_free char *beside = text_format("%.*s%.200s.conflict-packed-%" PRIx64,
                                         (int)(name - way->path), way->path, name, version->id);
    struct origin_change change = {BATCH_RENAME, version->mode & S_IFMT, way->path, beside,
                                   .seen = version};
    struct origin_stat st;
    int rc = inner->ops->stat(inner, way->path, &st);

    if (rc || (S_ISDIR(st.version.mode) && S_ISDIR(version->mode)))
        return rc == -ENOENT ? 0 : rc;
    /* A read by the member's version is of the member. */
    if (S_ISREG(st.version.mode) && S_ISREG(version->mode) &&
        !origin_compare_files(&way->packed->origin, way->path, &st.version, way->path, version))
        return 0;
    *contested = true;
    rc = batch_of_one(way->packed, &change, member->folder, NULL);
    return rc == -ENOENT || rc == -ESTALE || rc == -EEXIST ? 0 : rc;
}

static int find_rival(struct packed *packed, struct origin_change *change, struct ages ages,
                      bool was_disputed)
{
    auto_way way = {0};
    struct member member;
    int rc = way_find(packed, change->to, ages, &way) ?: way_member(&way, &member);

    if (rc)
        return rc == -ENOENT ? 0 : rc;
    const bool ours = version_same_id(&member.entry.st.version, &change->st.version);
    change->st.contested = member.entry.disputed && !(ours && was_disputed);
    if (ours && way.ordinary != ABSENT)
        return batch_uncover(&way, &member, &change->st.contested);
    /* Another node's equal bytes may have taken the place of ours. */
    if (!ours && !member.entry.disputed && change->kind == BATCH_PUT && S_ISREG(change->type) &&
        !origin_compare(&packed->origin, change->to, &member.entry.st.version, change->source))
        change->st = member.entry.st;
    return 0;
}

/* A directory that became an ordinary one meanwhile was made with its old mode. */
static int follow_directory(struct packed *packed, struct origin_change *change, struct ages ages)
{
    auto_way way = {0};
    struct origin_attrs attrs = change->attrs;
    struct origin_stat st;
    int rc = way_find(packed, change->from, ages, &way);

    attrs.set &= ORIGIN_SET_MODE | ORIGIN_SET_OWNER;
    if (!rc && way.ordinary != ABSENT)
        rc = packed->inner->ops->setattr(packed->inner, change->from, &attrs, &st);
    return rc == -ENOENT || rc == -ESTALE ? 0 : rc;
}

static int find_rivals(struct run *run, int64_t published)
{
    int rc = 0;

    for (size_t i = 0; !rc && i < run->batch->count; i++) {
        struct origin_change *change = &run->batch->changes[i];
        if (change->result)
            continue;
        if (change->kind == BATCH_SETATTR && S_ISDIR(change->type) && !run->hidden &&
            change->attrs.set & (ORIGIN_SET_MODE | ORIGIN_SET_OWNER))
            rc = follow_directory(run->draft.packed, change, ages_since(published));
        else if (change->to && !run->folder)
            rc = find_rival(run->draft.packed, change, ages_since(published),
                            run->findings[i].disputed);
    }
    return unsure(rc);
}

/* An error that is not the change's own would come again for every other. */
static bool ends_batch(const struct origin_change *change)
{
    const int rc = change->result;

    return rc && !origin_lasting(rc) && rc != -EAGAIN && rc != -EEXIST && rc != -ENOENT &&
           rc != -ESTALE && rc != -ENOTEMPTY && rc != -ECANCELED && rc != -EISDIR && rc != -ENOTDIR;
}

static int add_all(struct run *run)
{
    bool left_out = false;

    for (size_t i = 0; i < run->batch->count; i++) {
        struct origin_change *change = &run->batch->changes[i];

        change->result = add(run, change, left_out && change->ordered);
        if (ends_batch(change))
            return change->result;
        /* Its directory may be among those left out. */
        if (left_out && (change->result == -ENOENT || change->result == -ENOTEMPTY))
            change->result = -EAGAIN;
        left_out |= change->result && !(change->kind == BATCH_MKDIR && change->result == -EEXIST);
    }
    return 0;
}

/* Another node may have removed or replaced a file, and merged, before our record of it arrived.
 * Its change then came first, and ours has not happened. */
static int find_dropped(struct run *run)
{
    for (size_t i = 0; i < run->batch->count; i++) {
        struct origin_change *change = &run->batch->changes[i];
        int rc = change->result || !change->from || change->kind == BATCH_REMOVE
                     ? 0
                     : pack_was_dropped(run->draft.folder->view, run->findings[i].entry);

        if (rc < 0)
            return unsure(rc);
        change->result = rc ? -ENOENT : change->result;
    }
    return 0;
}

static int run_batch(struct run run)
{
    struct origin_batch *batch = run.batch;
    auto_free struct finding *findings = must(calloc(batch->count + 1, sizeof *findings));

    run.findings = findings;
    run.ages = ages_since(clock_now());
    int rc = add_all(&run);
    const bool publishes = !rc && run.draft.count;

    if (publishes && batch->publishing)
        rc = batch->publishing(batch->context);
    if (publishes && !rc)
        rc = draft_publish(&run.draft) ?: find_dropped(&run);
    const int64_t published = publishes ? folder_listing(run.draft.folder).began : 0;
    draft_close(&run.draft);
    return rc || !publishes ? rc : find_rivals(&run, published);
}

int packed_batch(struct origin *origin, struct origin_batch *batch)
{
    return run_batch((struct run){{packed_of(origin)}, batch});
}

struct single {
    struct origin_put *put;
    const struct origin_change *change;
};

static int announce(void *context)
{
    const struct single *single = context;

    return single->put->publishing(single->put->context, &single->change->st.version);
}

int batch_of_one(struct packed *packed, struct origin_change *change, struct folder *folder,
                 struct origin_put *put)
{
    struct origin_batch batch = {change, 1, put && put->publishing ? announce : NULL,
                                 &(struct single){put, change}};

    return run_batch((struct run){{packed}, &batch, folder}) ?: change->result;
}

int batch_for_hidden(struct packed *packed, struct origin_change *change, struct folder *folder)
{
    struct origin_batch batch = {change, 1};

    return run_batch((struct run){{packed}, &batch, folder, .hidden = true}) ?: change->result;
}
