/* Waits: "this waits for those". A link ties one wait to one dirty entry, and both list it. */
#include "stage/flush/internal.h"

struct wait_link {
    struct wait *wait;
    struct dirty_entry *dirty;
    uint64_t bytes;
    LIST_ENTRY(wait_link) of_wait, of_entry;
};

/* The body may remove the link that it is given. */
#define links_each(link, next, dirty, until)                                                       \
    for (struct wait_link * (link) = LIST_FIRST(&(dirty)->waits[until]), *(next);                  \
         (link) && ((next) = LIST_NEXT(link, of_entry), true); (link) = (next))

/* It would be in both lists, so the shorter one decides. */
static struct wait_link *link_of(const struct wait *wait, const struct dirty_entry *dirty)
{
    struct wait_link *of_entry = LIST_FIRST(&dirty->waits[wait->until]),
                     *of_wait = LIST_FIRST(&wait->links);

    for (; of_entry && of_wait;
         of_entry = LIST_NEXT(of_entry, of_entry), of_wait = LIST_NEXT(of_wait, of_wait)) {
        if (of_entry->wait == wait)
            return of_entry;
        if (of_wait->dirty == dirty)
            return of_wait;
    }
    return NULL;
}

bool wait_has(const struct wait *wait, const struct dirty_entry *dirty)
{
    return link_of(wait, dirty);
}

void wait_add(struct wait *wait, struct dirty_entry *dirty, uint64_t bytes)
{
    struct wait_link *link = NEW(struct wait_link);

    *link = (struct wait_link){wait, dirty, bytes};
    LIST_INSERT_HEAD(&wait->links, link, of_wait);
    LIST_INSERT_HEAD(&dirty->waits[wait->until], link, of_entry);
    dirty->urgent_waits[wait->urgency]++;
    wait->left.entries++;
    wait->left.bytes += bytes;
}

static void untie(struct wait_link *link)
{
    LIST_REMOVE(link, of_wait);
    LIST_REMOVE(link, of_entry);
    link->dirty->urgent_waits[link->wait->urgency]--;
    link->wait->left.entries--;
    link->wait->left.bytes -= link->bytes;
    free(link);
}

static void pass(struct wait_link *link)
{
    struct wait *wait = link->wait;

    untie(link);
    if (!wait->left.entries)
        wait->owner->ended(wait);
}

uint64_t wait_remove(struct wait *wait, struct dirty_entry *dirty)
{
    struct wait_link *link = link_of(wait, dirty);
    uint64_t bytes = link->bytes;

    pass(link);
    return bytes;
}

struct dirty_entry *wait_first(const struct wait *wait)
{
    return LIST_EMPTY(&wait->links) ? NULL : LIST_FIRST(&wait->links)->dirty;
}

void wait_cancel(struct wait *wait)
{
    for (struct wait_link *link = LIST_FIRST(&wait->links), *next; link; link = next) {
        next = LIST_NEXT(link, of_wait);
        untie(link);
    }
}

void waits_moved(struct dirty_entry *dirty)
{
    links_each (link, next, dirty, UNTIL_MOVED)
        pass(link);
}

void waits_flushed(struct dirty_entry *dirty, bool all)
{
    links_each (link, next, dirty, UNTIL_FLUSHED)
        if (all || dirty->seq > link->wait->seq)
            pass(link);
}

void waits_failed(struct dirty_entry *dirty, const struct failure *failure)
{
    links_each (link, next, dirty, UNTIL_FLUSHED)
        if (link->wait->owner->failed)
            link->wait->owner->failed(link->wait, dirty, failure);
}

void waits_conflict(struct dirty_entry *dirty, uint64_t ino, const char *path, const char *text)
{
    links_each (link, next, dirty, UNTIL_FLUSHED)
        if (link->wait->owner->conflict)
            link->wait->owner->conflict(link->wait, ino, path, text);
}

void waits_bequeath(struct dirty_entry *dirty, struct dirty_entry *heir)
{
    links_each (link, next, dirty, UNTIL_FLUSHED)
        if (link->wait->owner->inherit)
            link->wait->owner->inherit(link->wait, heir);
}

void waits_disturbed(struct dirty_entry *dirty, struct dirty_entry *dir)
{
    links_each (link, next, dirty, UNTIL_FLUSHED)
        if (link->wait->owner->disturbed)
            link->wait->owner->disturbed(link->wait, dir);
}
