/* Bodies that the kernel reads and writes itself.
 *
 * The first open of a file decides, and all others must follow while it lasts. The daemon finds
 * the kernel's writes afterwards, by the body's size and mtime. Stores through a mapping leave no
 * such trace, so a file that may be mapped counts as changed until a lease shows that it is not.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/inode/internal.h"
#include "util/units.h"

/* The page cache serves a smaller file better, and leaves it free to grow past the cache's size. */
#define LEAST_READ MIB

static void watch(struct open_file *file, bool overwriter)
{
    struct passthrough *pass = &file->passthrough;

    pass->overwriters += overwriter;
    if (pass->silent++)
        return;
    open_file_stamp(file);
    pass->look_at = FOREVER;
    LIST_INSERT_HEAD(&file->inodes->watched, file, passthrough.watched);
}

static void unwatch(struct open_file *file, bool overwriter)
{
    file->passthrough.overwriters -= overwriter;
    if (!--file->passthrough.silent)
        LIST_REMOVE(file, passthrough.watched);
}

static void look_later(struct open_file *file, int64_t span)
{
    struct passthrough *pass = &file->passthrough;

    pass->look_every = span;
    pass->look_at = clock_after(clock_now(), span);
    timer_arm(file->inodes->core, &file->inodes->watch_timer, pass->look_at);
}

bool passthrough_would_map(const struct inodes *inodes, uint64_t ino, int flags)
{
    const struct open_file *file = open_file_find(inodes, ino);

    return file && file->passthrough.on && !file->passthrough.mapped &&
           (flags & O_ACCMODE) == O_RDWR;
}

static bool first_open_wants_it(struct open_file *file, struct entry *entry,
                                const struct rule *rule, const struct passthrough_offer *offer)
{
    bool wanted = offer->writer ? offer->kernel_may_write && (offer->flags & O_ACCMODE) == O_WRONLY
                                : entry->size >= LEAST_READ && rule->kind != RULE_LOG;

    return offer->back && !file->opens && wanted && entry_complete(file->inodes->cache, entry) &&
           !open_file_body(file, entry);
}

static void begin_mapping(struct open_file *file, struct entry *entry)
{
    file->passthrough.mapped = true;
    open_file_add_writer(open_file_hold(file->inodes, entry), entry);
    watch(file, true);
    entry_kernel_writes(entry, true);
}

/* The kernel keeps the descriptor for as long as a dead mount lasts, and opens the body anew for
 * each handle. One that is read-only does not look like a writer. */
static int register_body(const struct open_file *file, const struct passthrough_offer *offer)
{
    auto_close int fd = offer->back ? body_open(file->inodes->cache, file->ino, O_RDONLY) : -1;

    return fd < 0 ? 0 : offer->back(offer->context, fd);
}

int passthrough_open(struct open_file *file, struct entry *entry, const struct rule *rule,
                     const struct passthrough_offer *offer, struct passthrough_use *use)
{
    struct inodes *inodes = file->inodes;
    struct passthrough *pass = &file->passthrough;

    if (!pass->on && !first_open_wants_it(file, entry, rule, offer))
        return 0;
    int backing = pass->backing ? pass->backing : register_body(file, offer);
    if (backing <= 0)
        return 0;
    pass->on = true;
    pass->backing = backing;
    open_file_note_read(file);
    if (offer->writer && offer->kernel_may_write) {
        *use = (struct passthrough_use){true, !(offer->flags & O_APPEND)};
        watch(file, use->overwriter);
        entry_kernel_writes(entry, false);
        if (rule->kind == RULE_LOG)
            look_later(file, MAX(inodes->core->config.flush_delay, 100 * MILLISECOND));
    }
    if ((offer->flags & O_ACCMODE) == O_RDWR && !pass->mapped)
        begin_mapping(file, entry);
    entry_put(inodes->cache, entry);
    return backing;
}

int passthrough_release(struct open_file *file, const struct passthrough_use *use)
{
    struct passthrough *pass = &file->passthrough;

    if (use->silent) {
        open_file_look(file);
        unwatch(file, use->overwriter);
    }
    if (file->opens)
        return 0;
    pass->on = pass->mapped;

    if (pass->mapped)
        look_later(file, 5 * MILLISECOND);
    return TAKE_AS(pass->backing, 0);
}

void passthrough_look(struct inodes *inodes, uint64_t ino)
{
    struct open_file *file = passthrough_has_writers(inodes) ? open_file_find(inodes, ino) : NULL;

    if (file)
        open_file_look(file);
}

void passthrough_look_all(struct inodes *inodes)
{
    struct open_file *file;

    LIST_FOREACH (file, &inodes->watched, passthrough.watched)
        open_file_look(file);
}

bool passthrough_has_writers(const struct inodes *inodes)
{
    return !LIST_EMPTY(&inodes->watched);
}

static bool still_mapped(struct open_file *file)
{
    auto_close int probe = body_open(file->inodes->cache, file->ino, O_RDONLY);

    open_file_drain(file);
    if (probe < 0 || dup3(probe, file->fd, O_CLOEXEC) < 0)
        return true;
    bool mapped = body_has_writer(probe);
    close(TAKE_FD(probe));
    probe = body_open(file->inodes->cache, file->ino, O_RDWR);
    return probe < 0 || dup3(probe, file->fd, O_CLOEXEC) < 0 || mapped;
}

static void end_mapping(struct open_file *file)
{
    struct entry entry;

    open_file_look(file);
    file->passthrough.mapped = file->passthrough.on = false;
    unwatch(file, true);
    if (entry_load(file->inodes, file->ino, &entry))
        open_file_drop_writer(file, &entry);
    open_file_release(file);
}

int64_t passthrough_tick(struct timer *timer, int64_t now)
{
    struct inodes *inodes = CONTAINER(timer, struct inodes, watch_timer);
    int64_t soonest = FOREVER;

    for (struct open_file *file = LIST_FIRST(&inodes->watched), *next; file; file = next) {
        struct passthrough *pass = &file->passthrough;
        bool due = pass->look_at <= now;

        next = LIST_NEXT(file, passthrough.watched);
        if (due && !file->opens && !still_mapped(file)) {
            end_mapping(file);
            continue;
        }
        if (due && file->opens)
            open_file_look(file);
        if (due)
            look_later(file, pass->look_every < SECOND && pass->mapped ? 2 * pass->look_every
                                                                       : pass->look_every);
        soonest = MIN(soonest, pass->look_at);
    }
    return soonest;
}

/* No request will tell of that writer's close, just as none tells of a mapping's end. */
bool passthrough_take_over(struct inodes *inodes, struct entry *entry)
{
    if (!passthrough_outlives(inodes->cache, entry))
        return false;
    struct open_file *file = open_file_hold(inodes, entry);
    int rc = open_file_body(file, entry);
    if (rc)
        log_fatal("cannot open a body that is still being written: %s; the state is kept",
                  strerror(-rc));
    file->passthrough.on = true;
    entry_bytes_changed(entry, 0);
    begin_mapping(file, entry);
    look_later(file, 5 * MILLISECOND);
    open_file_release(file);
    return true;
}
