/* Questions to the origin about names. Calls that need the same answer share one query. An answer
 * that a flush may have overtaken is thrown away, and asked for again when the flush has ended.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/fetch/internal.h"

#define NAMES_PER_LOCK 512
#define FEW_NAMES 256                   /* are taken even where a longer listing has no room */
#define MOST_LEEWAY (250 * MILLISECOND) /* an older answer would expire too soon */
#define MOST_ACCESS_ANSWERS 65536

struct listed {
    char *name;
    uint32_t type;
    struct origin_stat *st;
};

struct query {
    struct transfer transfer;
    struct fetcher *fetcher;
    enum query_kind kind;
    struct place place;
    char *path;
    pid_t pid;     /* that asked first */
    int64_t since; /* from when its first caller needs the answer to be */
    bool running, outdated;
    bool listed;           /* by an origin that has names, and can list them */
    struct map touched;    /* of a listing: the names that flushes have worked on meanwhile */
    struct open_file *dir; /* and the directory, whose entries must not be evicted meanwhile */
    struct call_list waiters;
    TAILQ_ENTRY(query) all;

    struct entry about; /* of a question about one entry: that, as it was then */

    struct origin_stat st;
    struct statvfs space;
    char *target;
    struct origin_xattrs xattrs;
    struct listed *names;
    size_t count, room;
};

static const char *const operations[] = {"stat", "list", "xattrs", "acls", "access", "statfs"};

static void finish(struct fetcher *fetcher, struct query *query, int error)
{
    calls_wake(fetcher->core, &query->waiters, error);
    TAILQ_REMOVE(&fetcher->queries, query, all);
    transfer_end(fetcher->core, &query->transfer);
    if (query->dir)
        open_file_release(query->dir);
    map_clear(&query->touched);
    for (size_t i = 0; i < query->count; i++) {
        free(query->names[i].name);
        free(query->names[i].st);
    }
    free(query->names);
    free(query->xattrs.bytes);
    free(query->target);
    free(query->path);
    free(query);
}

static char *path_there(struct fetcher *fetcher, enum query_kind kind, const struct place *place)
{
    if (kind == QUERY_STAT && place->dir)
        return place_path(fetcher->cache, place, THERE);
    return entry_path(fetcher->cache, place->dir ? place->dir : ROOT, THERE);
}

static bool still_holds(struct fetcher *fetcher, const struct query *query)
{
    auto_free char *path = path_there(fetcher, query->kind, &query->place);

    return !query->outdated && path && !strcmp(path, query->path);
}

static int gather(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    struct query *query = context;

    if (!*name || strlen(name) > NAME_MAX || strchr(name, '/') || !strcmp(name, ".") ||
        !strcmp(name, "..") || name_hidden(name))
        return 0;
    if (query->count == query->room) {
        query->room = 2 * query->room + 64;
        query->names = must(reallocarray(query->names, query->room, sizeof *query->names));
        query->transfer.progressed = clock_now();
    }
    struct listed *listed = &query->names[query->count++];
    *listed = (struct listed){must(strdup(name)), type};
    if (st && !S_ISLNK(st->version.mode))
        *(listed->st = NEW(struct origin_stat)) = *st;
    return 0;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct listed *)a)->name, ((const struct listed *)b)->name);
}

static int ask(struct origin *origin, struct query *query)
{
    int rc;

    if (query->kind == QUERY_STATFS)
        return origin->ops->statfs(origin, &query->space);
    if (query->kind == QUERY_XATTRS)
        return origin->ops->xattrs(origin, query->path, &query->xattrs);
    if (query->kind == QUERY_ACLS)
        return origin->ops->acls(origin, query->path, &query->xattrs);
    if (query->kind == QUERY_ACCESS)
        return origin->ops->access(origin, query->path, *query->place.name);
    if (query->kind == QUERY_LIST) {
        rc = origin->ops->list(origin, query->path, gather, query);
        query->listed = !rc && !(origin->can & ORIGIN_DISCARD);
        if (query->count)
            qsort(query->names, query->count, sizeof *query->names, by_name);
        return rc;
    }
    rc = origin->ops->stat(origin, query->path, &query->st);
    if (!rc && S_ISLNK(query->st.version.mode))
        rc = origin->ops->readlink(origin, query->path, &query->target);
    return rc;
}

/* Lets other requests in during a long listing. Returns whether it still holds. */
static bool yield_lock(struct fetcher *fetcher, struct query *query, size_t done)
{
    cache_checkpoint(fetcher->cache);
    if (done % NAMES_PER_LOCK)
        return true;
    core_unlock(fetcher->core);
    query->transfer.progressed = clock_now();
    core_lock(fetcher->core);
    return still_holds(fetcher, query);
}

/* The times of such a directory may be those of a flush. */
static bool is_being_changed(const struct fetcher *fetcher, const struct query *query,
                             const struct listed *listed)
{
    auto_free char *path = S_ISDIR(listed->type) ? path_join(query->path, listed->name) : NULL;

    return path && path_claimed_in(fetcher, path);
}

static bool has_room(struct fetcher *fetcher, const struct place *place, enum cache_use use)
{
    return !cache_full_for(fetcher->cache, use) || slot_get(fetcher->cache, place).here;
}

static int take_listing(struct fetcher *fetcher, struct query *query, bool whole)
{
    int64_t time = query->transfer.began;
    uint64_t ino = query->place.dir;
    struct entry dir;
    struct slot slot;
    size_t done = 0;

    /* Packs are found by listings, so those are trusted, but for the dot files that they may omit.
     */
    const bool of_packs =
        rules_pack_tops(fetcher->core->config.rules, query->path, &(struct rule_tops){0}) &&
        query->listed;
    for (struct place place = {ino};
         (whole || of_packs) && slot_next(fetcher->cache, &place, &slot);) {
        if (slot.there && (whole || *place.name != '.') &&
            !map_get(&query->touched, place_hash(&place)).key &&
            !(query->count && bsearch(&(struct listed){place.name}, query->names, query->count,
                                      sizeof *query->names, by_name)))
            learn_stat(fetcher->inodes, &place, NULL, NULL, time);
        if (!yield_lock(fetcher, query, ++done))
            return 0;
    }
    for (const struct listed *listed = query->names; listed < query->names + query->count;
         listed++) {
        struct place place = place_of(ino, listed->name);
        if (!yield_lock(fetcher, query, ++done))
            return 0;
        if (!has_room(fetcher, &place,
                      listed - query->names < FEW_NAMES ? USE_LOOKUP : USE_LISTING))
            return -ENOSPC;
        if (map_get(&query->touched, place_hash(&place)).key ||
            place_asked(fetcher->inodes, &place) > time)
            continue;
        if (listed->st && !is_being_changed(fetcher, query, listed))
            learn_stat(fetcher->inodes, &place, listed->st, NULL, time);
        else
            learn_name(fetcher->inodes, &place, listed->type);
    }
    if (entry_get(fetcher->cache, ino, &dir)) {
        dir.used = dir.flags & ENTRY_LISTED ? MAX(dir.used, time) : time;
        entry_dir_listed(&dir, whole);
        entry_put(fetcher->cache, &dir);
    }
    return 0;
}

static void take_xattrs(struct fetcher *fetcher, const struct query *query)
{
    struct entry entry;

    if (!entry_get(fetcher->cache, query->place.dir, &entry) || entry.flags & ENTRY_XATTRS_KNOWN)
        return;
    if (query->xattrs.size)
        blob_put(fetcher->cache, BLOB_XATTRS, entry.ino, query->xattrs.bytes, query->xattrs.size);
    else
        blob_delete(fetcher->cache, BLOB_XATTRS, entry.ino);
    entry_xattrs_learned(&entry);
    entry_put(fetcher->cache, &entry);
}

static void take_acls(struct fetcher *fetcher, const struct query *query)
{
    struct entry entry;

    if (entry_get(fetcher->cache, query->place.dir, &entry))
        acls_learn(fetcher->cache, &entry, &query->xattrs, query->about.seen.stamp,
                   query->transfer.began);
}

uint64_t access_key(const struct entry *entry, const struct origin_user *user, int mask)
{
    const uint64_t parts[] = {entry->ino,
                              (uintptr_t)user,
                              mask,
                              entry->seen.mode,
                              entry->seen.uid,
                              entry->seen.gid,
                              S_ISDIR(entry->mode) ? 0 : entry->seen.stamp};

    return text_hash(0, parts, sizeof parts) | 1;
}

/* The lowest bit of the time says whether it was granted. */
static void take_access(struct fetcher *fetcher, const struct query *query, bool granted)
{
    if (fetcher->access.count >= MOST_ACCESS_ANSWERS)
        map_clear(&fetcher->access);
    map_put(&fetcher->access, access_key(&query->about, query->transfer.user, *query->place.name))
        ->number = (uint64_t)query->transfer.began << 1 | granted;
}

static void take_stat(struct fetcher *fetcher, struct query *query, const struct origin_stat *st)
{
    const struct place *place = &query->place;

    if (st && S_ISDIR(st->version.mode) && path_claimed_in(fetcher, query->path))
        learn_own_change(fetcher->inodes, place->dir ? slot_get(fetcher->cache, place).there : ROOT,
                         st->ctime);
    uint64_t doubted = learn_stat(fetcher->inodes, place, st, query->target, query->transfer.began);
    if (doubted)
        verify_for_query(fetcher, &query->transfer, doubted, st, &query->waiters);
    else if (st && place->dir)
        recent_note(fetcher, slot_get(fetcher->cache, place).here, query->pid);
}

static int take_answer(struct fetcher *fetcher, struct query *query, int rc)
{
    bool of_root = query->place.dir == (query->kind == QUERY_STAT ? 0 : ROOT);

    if (query->kind == QUERY_STATFS) {
        fetcher->origin_space = rc ? (struct statvfs){0} : query->space;
        fetcher->origin_space_at = query->transfer.began;
        return 0;
    }
    if (rc == -ENOENT && of_root)
        return -EIO;
    if (query->kind == QUERY_STAT && (!rc || rc == -ENOENT)) {
        if (!rc && !of_root && !has_room(fetcher, &query->place, USE_LOOKUP))
            return -ENOSPC;
        take_stat(fetcher, query, rc ? NULL : &query->st);
        return 0;
    }
    if (query->kind == QUERY_ACCESS && (!rc || rc == -EACCES)) {
        take_access(fetcher, query, !rc);
        return 0;
    }
    if (rc == -ENOENT && !origin_can(fetcher->core, ORIGIN_DISCARD)) {
        learn_all_gone(fetcher->inodes, query->place.dir);
        return 0;
    }
    if (rc && rc != -ENOENT &&
        (rc != -EOPNOTSUPP || query->kind == QUERY_STAT || query->kind == QUERY_ACCESS))
        return rc == -ESTALE ? 0 : rc;
    if (query->kind == QUERY_LIST)
        return take_listing(fetcher, query,
                            !rc &&
                                !origin_can(fetcher->core, ORIGIN_PARTIAL_LISTS | ORIGIN_DISCARD));
    if (query->kind == QUERY_ACLS)
        take_acls(fetcher, query);
    else
        take_xattrs(fetcher, query);
    return 0;
}

static void run(struct job *job)
{
    struct query *query = CONTAINER(job, struct query, transfer.job);
    struct fetcher *fetcher = query->fetcher;
    int64_t span = trace_begin();

    transfer_enter(&query->transfer);
    struct origin_freshness freshness = {query->since, query->transfer.began,
                                         .path = query->kind == QUERY_STAT ? query->path : NULL,
                                         MAX(query->since, query->transfer.began - MOST_LEEWAY)};
    origin_freshness = &freshness;
    int rc = ask(fetcher->core->config.origin, query);
    origin_freshness = NULL;
    trace_span("fetch", operations[query->kind], span, trace_cause, query->path);
    LOCKED(fetcher->core);
    query->transfer.began = freshness.as_of;
    /* A stat says this only of a symlink that was replaced before it could be read. */
    if (rc == -ESTALE && query->kind != QUERY_STAT)
        rc = -EIO;
    if (!rc && query->kind == QUERY_STAT && path_was_reserved(fetcher, query->path))
        query->outdated = true;
    rc = still_holds(fetcher, query) ? take_answer(fetcher, query, rc) : 0;
    query->running = false;
    if (query->outdated && path_claimed(fetcher, query->path))
        return;
    if (rc)
        log_at(rc == -EACCES ? LEVEL_INFO : LEVEL_WARNING, "cannot %s %s at the origin: %s",
               query->kind == QUERY_LIST ? "list" : "look up", *query->path ? query->path : ".",
               *origin_detail()->text ? origin_detail()->text : strerror(-rc));
    bool passes_on =
        !rc || rc == -EACCES || rc == -EKEYEXPIRED || rc == -ENAMETOOLONG || rc == -ENOSPC;
    finish(fetcher, query, passes_on ? rc : -EIO);
}

static void outdate_path(struct query *query, const char *path, bool below)
{
    const char *name = path_name(path);
    size_t parent = name == path ? 0 : name - path - 1;

    if (below ? path_within(query->path, path)
              : query->kind != QUERY_LIST && !strcmp(query->path, path)) {
        query->outdated = true;
    } else if (query->kind == QUERY_LIST && strlen(query->path) == parent &&
               !strncmp(query->path, path, parent)) {
        struct place place = place_of(query->place.dir, name);
        map_put(&query->touched, place_hash(&place))->number = 1;
    }
}

static void outdate(struct query *query, const struct claim *claim)
{
    if (claim->reserved && query->kind == QUERY_STAT)
        return;
    if (claim->from)
        outdate_path(query, claim->from, claim->below);
    if (claim->to)
        outdate_path(query, claim->to, claim->below);
}

void queries_outdate(struct fetcher *fetcher, const struct claim *claim)
{
    struct query *query;

    TAILQ_FOREACH (query, &fetcher->queries, all)
        outdate(query, claim);
}

void queries_resume(struct fetcher *fetcher)
{
    for (struct query *query = TAILQ_FIRST(&fetcher->queries), *next; query; query = next) {
        next = TAILQ_NEXT(query, all);
        if (!query->running && !path_claimed(fetcher, query->path))
            finish(fetcher, query, 0);
    }
}

static struct query *start(struct fetcher *fetcher, const struct call *call, enum query_kind kind,
                           const struct place *place, char *path, int64_t since)
{
    struct query *query = NEW(struct query);
    const struct claim *claim;

    query->fetcher = fetcher;
    query->kind = kind;
    query->place = *place;
    query->path = path;
    query->since = since;
    query->pid = call->pid;
    query->transfer.job.run = run;
    transfer_begin(fetcher->core, &query->transfer, operations[kind], path, call->id, call->user);
    TAILQ_INSERT_TAIL(&fetcher->queries, query, all);
    if (kind != QUERY_STAT && entry_get(fetcher->cache, place->dir, &query->about) &&
        kind == QUERY_LIST)
        query->dir = open_file_hold(fetcher->inodes, &query->about);
    if (claims_may_concern(fetcher, path, kind == QUERY_LIST))
        TAILQ_FOREACH (claim, &fetcher->claims, all)
            outdate(query, claim);
    query->running = !query->outdated;
    if (query->running)
        core_after_commit(fetcher->core, LANE_QUERY, &query->transfer.job);
    return query;
}

void query_list_ahead(struct fetcher *fetcher, const struct call *call, uint64_t dir)
{
    struct query *query;

    TAILQ_FOREACH (query, &fetcher->queries, all)
        if (query->kind == QUERY_LIST && query->place.dir == dir)
            return;
    char *path = entry_path(fetcher->cache, dir, THERE);
    if (path)
        start(fetcher, call, QUERY_LIST, &(struct place){dir}, path, call->began);
}

int query_ask(struct fetcher *fetcher, struct call *call, enum query_kind kind,
              const struct place *place, int64_t since, bool cached)
{
    auto_free char *path = path_there(fetcher, kind, place);
    int64_t now = clock_now(), stalls = FOREVER;
    struct query *query, *shared = NULL;

    if (call->error == -ENOSPC && !cached && space_await_sweep(fetcher->space, call)) {
        call->error = 0;
        return PARKED;
    }
    if (call->error || !path)
        return cached ? 0 : path ? call->error : -ESTALE;
    TAILQ_FOREACH (query, &fetcher->queries, all) {
        if (path_within(path, query->path) && (query->kind == kind || query->kind == QUERY_STAT))
            stalls = MIN(stalls, query->transfer.progressed + STALL);
        /* The origin may refuse one user what it grants another. */
        if (query->kind == kind && !strcmp(query->path, path) &&
            query->transfer.user == call->user &&
            (kind != QUERY_ACCESS || *query->place.name == *place->name) &&
            (query->transfer.began >= since || !query->running))
            shared = query;
    }
    if (cached && stalls <= now)
        return 0;
    if (!shared)
        shared = start(fetcher, call, kind, place, TAKE(path), since);
    return call_park(fetcher->core, call, &shared->waiters,
                     cached ? MIN(stalls, now + STALL) : FOREVER);
}
