/* The fetcher: all that is asked of the origin, about names and about bytes. A call that needs an
 * answer is parked on the query or the fetch that brings it, and calls share those.
 *
 * The stage owns `struct fetcher`, and the lock guards it. A query or a fetch belongs to its thread
 * while it runs. Functions that take a call return 0, PARKED or the origin's error.
 */
#pragma once

#include "stage/space/space.h"

struct fetcher;

struct fetcher *fetcher_new(struct core *core, struct inodes *inodes, struct space *space);
unsigned fetcher_running(const struct fetcher *fetcher);

/* Names and attributes, as of `since` where that is given */

/* The entry that has a name; -ENOENT if there is none. */
int fetch_name(struct fetcher *fetcher, struct call *call, const struct place *place,
               const struct rule *rule, int64_t since, struct entry *entry);
int fetch_entry(struct fetcher *fetcher, struct call *call, const struct entry *entry,
                const struct rule *rule, int64_t since);
int fetch_listing(struct fetcher *fetcher, struct call *call, uint64_t ino);
/* The call has made a name in the directory, under that rule. Never parks. */
void fetch_listing_ahead(struct fetcher *fetcher, struct call *call, uint64_t ino,
                         const struct rule *rule);
int fetch_xattrs(struct fetcher *fetcher, struct call *call, const struct entry *entry);
int fetch_acls(struct fetcher *fetcher, struct call *call, const struct entry *entry);
/* Whether the origin grants the call's user a mask of R_OK, W_OK and X_OK: -EACCES if not. */
int fetch_access(struct fetcher *fetcher, struct call *call, const struct entry *entry, int mask);
/* Merges a directory that was made here with one of its name that the origin has by now. If the
 * origin stalls or fails, it sets `unanswered`. */
int fetch_namesake(struct fetcher *fetcher, struct call *call, const struct entry *dir,
                   bool *unanswered);
/* Zeroed where the origin has no such figures, or does not answer. */
int fetch_statfs(struct fetcher *fetcher, struct call *call, struct statvfs *st);

/* The call looks at the entry, or opens it for `reading`, and `waits` for the origin or not. If it
 * seems to be going through the directory, the same is done for the next names. Never parks. */
void fetch_ahead(struct fetcher *fetcher, const struct call *call, uint64_t ino,
                 const struct rule *rule, bool reading, bool waits);

/* Bytes */

#define SMALL_FILE (UINT64_C(1) << 20) /* is fetched whole when it is opened */

/* Returns 0 if the body of an entry that is held has `needed`. Also starts on the `ahead` bytes
 * after it. */
int fetch_range(struct fetcher *fetcher, struct call *call, uint64_t ino, struct range needed,
                uint64_t ahead);
/* Whether a fetch for an open handle would make the origin hold the file. */
bool fetch_would_hold(const struct fetcher *fetcher, const struct entry *entry);
/* An open that fetches first counts as a handle from its start (1) to its end (-1). */
void fetch_count_openers(struct fetcher *fetcher, uint64_t ino, int step);
/* A handle has closed. */
void fetch_closed(struct fetcher *fetcher, uint64_t ino);
/* Returns PARKED while the body is being compared with the origin's file, and otherwise 0. */
int fetch_await_comparison(struct fetcher *fetcher, struct call *call, uint64_t ino);
/* These two block, and are called without the lock. The second bypasses the body. */
int fetch_whole(struct fetcher *fetcher, uint64_t ino);
int fetch_into(struct origin *origin, const struct source *source, struct range range,
               origin_sink_fn *sink, void *context);

/* Claims: the origin's paths that a flush is working on. Answers about those are thrown out, and
 * asked for again afterwards. */

/* The flusher owns it, and its paths. Any of them may be NULL. */
struct claim {
    uint64_t ino;
    uint64_t replaced; /* the entry that loses `to` there, or 0 */
    char *from, *to;
    char *source; /* a copy that it reads: other flushes may read that, but not change it */
    bool below;   /* also all that is below `from` and `to` */
    /* `to` is still free at the origin, and may be asked about until it is found to be taken. */
    bool reserved;
    bool taken;
    uint64_t *marks; /* the fetcher's, while it is taken */
    size_t mark_count;
    TAILQ_ENTRY(claim) all;
};

/* The claim that this one would collide with, or NULL. */
const struct claim *claim_blocker(const struct fetcher *fetcher, const struct claim *claim);
/* Call it again for each new attempt, and whenever it has gained a path. */
void claim_take(struct fetcher *fetcher, struct claim *claim);
void claim_drop(struct fetcher *fetcher, struct claim *claim);
/* Once a flush's outcome is in the cache: goes on with what waited for claims that are gone. */
void claims_review(struct fetcher *fetcher);
