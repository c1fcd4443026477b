/* What the files of fetch/ share. */
#pragma once

#include "stage/fetch/fetch.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/text.h"
#include "util/trace.h"
#include "util/units.h"

#define STALL SECOND /* a revalidation that takes longer is answered from the cache */

#define RECENT_ANSWERS 256

/* A stat that a process has waited for. */
struct recent {
    uint64_t ino;
    pid_t pid;
    int64_t arrived;
};

struct fetcher {
    struct core *core;
    struct cache *cache;
    struct inodes *inodes;
    struct space *space;

    TAILQ_HEAD(, query) queries;
    struct map made; /* dir -> new names in it, since `made_since` or its last listing ahead */
    int64_t made_since;
    struct statvfs origin_space;
    int64_t origin_space_at;

    struct recent recent[RECENT_ANSWERS]; /* by inode number */

    struct map access; /* what the origin has granted or denied, and when */

    struct scans *scans;
    unsigned fetches;
    struct map held;      /* ino -> struct held */
    struct map openers;   /* ino -> opens in progress */
    struct map verifying; /* ino -> struct verify */
    TAILQ_HEAD(, claim) claims;
    struct map claim_marks;     /* a hash -> how many of them have it */
    struct call_list displaced; /* readers of what a flush is moving */
};

/* query.c */

enum query_kind {
    QUERY_STAT,
    QUERY_LIST,
    QUERY_XATTRS,
    QUERY_ACLS,
    QUERY_ACCESS,
    QUERY_STATFS
};

/* Parks the call on an answer that is no older than `since`. A stat is of `place`, or of the root
 * if its dir is 0; the others are of the entry `place->dir`. A question of access has its mask as
 * the first byte of the name. With `cached` it returns 0 instead if the origin stalls or fails. */
int query_ask(struct fetcher *fetcher, struct call *call, enum query_kind kind,
              const struct place *place, int64_t since, bool cached);
/* Lists a directory with nobody waiting, unless that is under way. */
void query_list_ahead(struct fetcher *fetcher, const struct call *call, uint64_t dir);
/* Outdates the answers that the claim's flush may overtake. */
void queries_outdate(struct fetcher *fetcher, const struct claim *claim);
/* Has those asked again that no claim holds up any more. */
void queries_resume(struct fetcher *fetcher);

/* The key in `access` of an answer about the entry as it is now. */
uint64_t access_key(const struct entry *entry, const struct origin_user *user, int mask);

/* recent.c */

void recent_note(struct fetcher *fetcher, uint64_t ino, pid_t pid);
/* Whether a fetch for the call may have the entry's version as origin_just_seen. */
bool recent_vouches(const struct fetcher *fetcher, const struct call *call,
                    const struct entry *entry);

/* revalidate.c: whether to list a directory, in place of questions about that many names. */
bool listing_pays(struct fetcher *fetcher, uint64_t ino, const struct rule *rule, uint64_t names);

/* sequence.c */

enum sequence {
    SEQUENCE_LISTING,  /* as readdir gives them, which is by their bytes */
    SEQUENCE_SUFFIX,   /* the same, but only names with one suffix */
    SEQUENCE_COUNTING, /* by a number in the name; it needs no listing */
    SEQUENCE_COUNT
};

/* Moves to the next name, if there is one. With `files`, a listing's other types are left out. */
bool sequence_next(struct cache *cache, enum sequence sequence, bool files, struct place *place);
/* Whether that name is the first. */
bool sequence_begins(struct cache *cache, enum sequence sequence, bool files,
                     const struct place *place);

/* scan.c */

struct scans *scans_new(void);
/* How many names are being looked up ahead. */
unsigned scans_looking(const struct scans *scans);

/* held.c */

struct held {
    struct job job;
    struct origin *origin;
    struct origin_file *file;
    char *path; /* that it had, for messages */
    uint64_t id;
    unsigned users;
};

/* The entry's, to be released; or NULL. */
struct held *held_share(struct fetcher *fetcher, const struct entry *entry);
void held_release(struct fetcher *fetcher, struct held *held);
/* Without the lock. */
int held_open(struct origin *origin, const struct source *source, struct held **result);
/* Whether some handle has the entry open, or is about to. */
bool held_wanted(const struct fetcher *fetcher, uint64_t ino);
void held_drop(struct fetcher *fetcher, uint64_t ino);
/* After bytes have arrived: lets go of a complete file, or keeps what their fetch has `opened`. */
void held_review(struct fetcher *fetcher, const struct entry *entry, struct held *opened);

/* verify.c: each takes over the calls, which go on once the entry has followed its file or lost it
 */

bool verify_possible(struct fetcher *fetcher, const struct entry *entry);
/* Returns false if it cannot begin. */
bool verify_for_readers(struct fetcher *fetcher, const struct transfer *fetch, struct entry *entry,
                        struct range needed, struct call_list *readers);
void verify_for_query(struct fetcher *fetcher, const struct transfer *query, uint64_t ino,
                      const struct origin_stat *st, struct call_list *askers);

/* claim.c */

/* The origin has something there: ends the reservation that covers it, if any. */
bool path_was_reserved(struct fetcher *fetcher, const char *path);
/* Whether a flush is changing a name in that directory. */
bool path_claimed_in(const struct fetcher *fetcher, const char *dir);
bool path_claimed(const struct fetcher *fetcher, const char *path);
/* False only if none covers the path, or a name in its `listing`. */
bool claims_may_concern(const struct fetcher *fetcher, const char *path, bool listing);
