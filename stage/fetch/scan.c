/* Asking ahead of a program that goes through a directory. One that opens the files has them
 * fetched; one that only looks them up has them looked up. A scan belongs to a directory, a task
 * and a user, and not to a process, since a shell's loop starts one for each file.
 *
 * A scan gets ahead by a quarter of the names that it has followed, so that is the most it wastes.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/fetch/internal.h"

#define MOST_SCANS 16
#define LEAST_STREAK 3
#define LEAST_AHEAD 2
#define MOST_AHEAD 16
#define MOST_AT_ONCE 8 /* of all scans, so that other calls never queue behind many */
#define ABANDONED (30 * SECOND)
#define NO_PROCESS (-1)

struct scan {
    struct call caller; /* what its probes start as */
    bool reading;
    struct place last;
    int64_t at, pace; /* of its last step, and between steps */
    unsigned streaks[SEQUENCE_COUNT];

    enum sequence sequence;
    unsigned window; /* 0 unless it is followed */
    struct place front;
    uint64_t ahead[MOST_AHEAD]; /* the place_hash() of what the program has yet to reach */
    unsigned count;
};

struct scans {
    struct scan all[MOST_SCANS];
    unsigned probes, looking; /* the second have not begun a fetch */
};

/* Does for one name what the program is expected to. */
struct probe {
    struct call call;
    struct fetcher *fetcher;
    struct place place;
    uint64_t most_bytes; /* 0: it only looks */
    bool fetching;
};

static void advance(struct fetcher *fetcher, struct scan *scan);

static bool is_followed(const struct scan *scan, int64_t now)
{
    return scan->window && now - scan->at < ABANDONED;
}

static bool mode_lets_read(const struct origin_user *user, const struct entry *entry)
{
    return !user->uid || entry->mode & (user->uid == entry->uid           ? S_IRUSR
                                        : user_in_group(user, entry->gid) ? S_IRGRP
                                                                          : S_IROTH);
}

static bool worth_fetching(const struct probe *probe, const struct entry *entry,
                           const struct rule *rule)
{
    const struct fetcher *fetcher = probe->fetcher;

    return S_ISREG(entry->mode) && entry->size && entry->size <= probe->most_bytes &&
           !(entry->flags & (ENTRY_BODY | ENTRY_FROM_PACK)) && rule->kind != RULE_LOG &&
           entry_follows_origin(fetcher->inodes, entry) &&
           mode_lets_read(probe->call.user ?: fetcher->core->self, entry) &&
           space_unflushed(fetcher->space) < space_limit(fetcher->space) / 2;
}

static int attempt(struct probe *probe)
{
    struct fetcher *fetcher = probe->fetcher;
    struct call *call = &probe->call;
    struct rule rule = place_rule(fetcher->core, &probe->place, false);
    struct entry entry;

    if (!rule_ttl(fetcher->core, &rule) || name_hidden(probe->place.name))
        return 0;
    int rc = fetch_name(fetcher, call, &probe->place, &rule,
                        fresh_since(fetcher->core, call, &rule), &entry);
    /* The next of a series may be on its way, and the program has not missed it yet. */
    if (rc == -ENOENT)
        place_forget_answer(fetcher->inodes, &probe->place);
    if (rc || !worth_fetching(probe, &entry, &rule))
        return rc;
    probe->fetching = true;
    fetcher->scans->looking--;
    struct open_file *file = open_file_hold(fetcher->inodes, &entry);
    rc = fetch_range(fetcher, call, entry.ino, (struct range){0, entry.size}, 0);
    open_file_release(file);
    return rc;
}

static void resume(struct call *call)
{
    struct probe *probe = CONTAINER(call, struct probe, call);
    struct fetcher *fetcher = probe->fetcher;
    struct scans *scans = fetcher->scans;

    LOCKED(fetcher->core);
    if (!probe->fetching && attempt(probe) == PARKED)
        return;
    scans->probes--;
    scans->looking -= !probe->fetching;
    free(probe);
    for (struct scan *scan = scans->all; scan < scans->all + MOST_SCANS; scan++)
        if (is_followed(scan, clock_now()))
            advance(fetcher, scan);
}

static void advance(struct fetcher *fetcher, struct scan *scan)
{
    while (scan->count < scan->window && fetcher->scans->probes < MOST_AT_ONCE &&
           sequence_next(fetcher->cache, scan->sequence, scan->reading, &scan->front)) {
        struct probe *probe = NEW(struct probe);
        uint64_t room = space_read_ahead(fetcher->space) / scan->window;

        scan->ahead[scan->count++] = place_hash(&scan->front);
        *probe = (struct probe){scan->caller, fetcher, scan->front,
                                scan->reading ? MIN(room, SMALL_FILE) : 0};
        probe->call.began = clock_now();
        fetcher->scans->probes++;
        fetcher->scans->looking++;
        call_restart(fetcher->core, &probe->call);
    }
}

static bool serves(const struct scan *scan, const struct call *call, bool reading)
{
    return scan->last.dir && scan->reading == reading && scan->caller.task == call->task &&
           scan->caller.user == call->user;
}

/* The call's scan of a directory; for 0, its latest of any. */
static struct scan *scan_find(struct scans *scans, const struct call *call, bool reading,
                              uint64_t dir)
{
    struct scan *found = NULL;

    for (struct scan *scan = scans->all; scan < scans->all + MOST_SCANS; scan++)
        if (serves(scan, call, reading) && (!dir || scan->last.dir == dir) &&
            (!found || scan->at > found->at))
            found = scan;
    return found;
}

static bool is_listed(struct cache *cache, uint64_t ino)
{
    struct entry dir;

    return entry_get(cache, ino, &dir) && dir.flags & ENTRY_LISTED;
}

/* A program that goes from the end of one directory to the start of another keeps its streaks. */
static struct scan *scan_begin(struct fetcher *fetcher, const struct call *call, bool reading,
                               const struct place *place)
{
    struct scans *scans = fetcher->scans;
    const struct scan *before = scan_find(scans, call, reading, 0);
    struct scan *oldest = scans->all;
    struct scan scan = {.caller = {.resume = resume,
                                   .pid = NO_PROCESS,
                                   .task_known = true,
                                   .task = call->task,
                                   .user = call->user,
                                   .task_began = call->task_began},
                        .reading = reading,
                        .at = call->began};

    if (before && is_listed(fetcher->cache, before->last.dir) &&
        is_listed(fetcher->cache, place->dir)) {
        scan.pace = before->pace;
        for (enum sequence each = 0; each < SEQUENCE_COUNT; each++) {
            struct place end = before->last;
            if (sequence_begins(fetcher->cache, each, reading, place) &&
                !sequence_next(fetcher->cache, each, reading, &end))
                scan.streaks[each] = before->streaks[each] + 1;
        }
    }
    for (struct scan *each = scans->all; each < scans->all + MOST_SCANS; each++)
        oldest = each->at < oldest->at ? each : oldest;
    *oldest = scan;
    return oldest;
}

/* Returns whether the name is one that has been asked about ahead. */
static bool scan_reach(struct scan *scan, const struct place *place)
{
    uint64_t hash = place_hash(place);

    for (unsigned i = 0; i < scan->count; i++)
        if (scan->ahead[i] == hash) {
            scan->ahead[i] = scan->ahead[--scan->count];
            return true;
        }
    return false;
}

/* Readers that share a scan may overtake each other among the names that are ahead. */
static void scan_count(struct fetcher *fetcher, struct scan *scan, const struct place *place,
                       bool reached)
{
    for (enum sequence each = 0; each < SEQUENCE_COUNT; each++) {
        struct place next = scan->last;
        bool follows = (reached && each == scan->sequence) ||
                       (sequence_next(fetcher->cache, each, scan->reading, &next) &&
                        !strcmp(next.name, place->name));
        scan->streaks[each] = follows ? scan->streaks[each] + 1 : 0;
    }
}

/* Without a listing, any ascending names seem to follow each other, so counting comes first. */
static void scan_restart(struct fetcher *fetcher, struct scan *scan)
{
    const unsigned *streaks = scan->streaks;
    bool listed = is_listed(fetcher->cache, scan->last.dir);

    scan->sequence = SEQUENCE_LISTING;
    for (enum sequence each = 0; each < SEQUENCE_COUNT; each++)
        scan->sequence = streaks[each] > streaks[scan->sequence] ? each : scan->sequence;
    if (!listed && scan->reading && streaks[SEQUENCE_COUNTING] >= LEAST_STREAK)
        scan->sequence = SEQUENCE_COUNTING;
    /* It has passed over names that were asked about for nothing. */
    if (scan->count)
        scan->streaks[scan->sequence] = MIN(streaks[scan->sequence], LEAST_STREAK);
    scan->count = 0;
    scan->front = scan->last;
}

/* What is asked about must fit in the cache, and still be fresh when the program comes to it. */
static unsigned window_for(struct fetcher *fetcher, const struct scan *scan,
                           const struct rule *rule)
{
    unsigned streak = scan->streaks[scan->sequence];
    uint64_t window = streak < LEAST_STREAK ? 0 : MIN(LEAST_AHEAD + streak / 4, MOST_AHEAD);
    uint64_t room = space_read_ahead(fetcher->space);
    uint64_t in_time = rule_ttl(fetcher->core, rule) / 2 / (scan->pace + 1);
    struct entry entry;

    if (scan->reading &&
        entry_get(fetcher->cache, slot_get(fetcher->cache, &scan->last).here, &entry))
        window = MIN(window, room / (MIN(entry.size, SMALL_FILE) + 1));
    return MIN(window, in_time);
}

/* The lookups of a program that opens the files too are part of its reading. */
static bool is_reader(struct scans *scans, const struct call *call, const struct scan *scan)
{
    const struct scan *reads = scan_find(scans, call, true, scan->last.dir);

    return !scan->reading && reads && reads->at >= scan->at;
}

static void scan_step(struct fetcher *fetcher, const struct call *call, const struct place *place,
                      const struct rule *rule, bool reading, bool waits)
{
    struct scan *scan = scan_find(fetcher->scans, call, reading, place->dir);
    bool reached = false;

    if (scan ? !strcmp(scan->last.name, place->name) || (!waits && !scan->window) : !waits)
        return;
    if (scan) {
        reached = scan_reach(scan, place);
        scan_count(fetcher, scan, place, reached);
        if (is_reader(fetcher->scans, call, scan))
            memset(scan->streaks, 0, sizeof scan->streaks);
        scan->pace += (MAX(call->began - scan->at, 0) - scan->pace) / 4;
    } else {
        scan = scan_begin(fetcher, call, reading, place);
    }
    scan->caller.id = call->id;
    scan->last = *place;
    scan->at = call->began;
    if (!reached)
        scan_restart(fetcher, scan);
    scan->window = window_for(fetcher, scan, rule);
    if (scan->window && scan->sequence != SEQUENCE_COUNTING &&
        !is_listed(fetcher->cache, place->dir) &&
        listing_pays(fetcher, place->dir, rule, scan->streaks[scan->sequence]))
        query_list_ahead(fetcher, call, place->dir);
    advance(fetcher, scan);
}

void fetch_ahead(struct fetcher *fetcher, const struct call *call, uint64_t ino,
                 const struct rule *rule, bool reading, bool waits)
{
    bool followed = false;
    struct place place;

    if (call->resume || !ino || !rule_ttl(fetcher->core, rule))
        return;
    for (unsigned i = 0; i < MOST_SCANS; i++)
        followed |= is_followed(&fetcher->scans->all[i], call->began);
    if ((waits || followed) && link_find(fetcher->cache, ino, HERE, &place))
        scan_step(fetcher, call, &place, rule, reading, waits);
}

struct scans *scans_new(void)
{
    return NEW(struct scans);
}

unsigned scans_looking(const struct scans *scans)
{
    return scans->looking;
}
