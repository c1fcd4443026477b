/* Processes on several hosts, and one at the origin, that use the same files. Each write is a whole
 * version with bytes of its own, so that any bytes say whose they are. This checks promises 5 and
 * 7, and 3 for a log with many writers.
 */
#include <fcntl.h>
#include <stdio.h>
#include <sys/param.h>

#include "tests/sim/actors.h"
#include "tests/sim/model.h"

#define LOG SHARED_DIR "/all.log"
#define MOST_WRITES 1024
#define HEADER 16

static const char *const paths[] = {SHARED_DIR "/f", SHARED_DIR "/g", SHARED_DIR "/x.ttl"};
#define PATHS COUNT(paths)

struct write {
    const struct content *content;
    const struct host *author;
    uint64_t first_size; /* before it grew at the origin */
    bool delivered, touched;
    bool overwritten;       /* in place, so that holding it is no help */
    bool taken[MOST_HOSTS]; /* from that host: somebody else has replaced or removed it */
};

/* What a name at the origin held until some time. */
struct period {
    const struct write *write; /* NULL: nothing */
    int64_t from, until;
    struct period *earlier;
};

struct sharer {
    struct actor actor;
    struct {
        int64_t changed_at;       /* the end of the latest change, or FOREVER during one */
        bool unsynced;            /* the mount may show its own state */
        const struct write *last; /* acknowledged, and not overwritten here since */
    } names[PATHS];
    struct file *reader, *log;
    size_t reader_name;
    bool unheld; /* the origin was failing when it was opened */
    const struct write *reading;
    char *texts[MOST_WRITES]; /* of its lines */
    bool acknowledged[MOST_WRITES];
    unsigned lines, lines_delivered;
};

#define CLIENT (&sharer->actor.client)
#define HOST (sharer->actor.client.host)

static struct write writes[MOST_WRITES] = {{&no_content}};
static unsigned write_count = 1;
static struct period *periods[PATHS];
static struct sharer *sharers[MOST_HOSTS];

static struct write *write_new(uint64_t size)
{
    REQUIRE(write_count < MOST_WRITES, "8 (progress)", "the writers do not end");
    char *header = text_format("%*u", HEADER, write_count);
    const struct content *body = content_write(&no_content, 0, HEADER + size, content_noise());

    writes[write_count].content = content_write(body, 0, HEADER, header);
    writes[write_count].first_size = HEADER + size;
    writes[write_count].author = thread_host();
    return &writes[write_count++];
}

/* Only a rewrite of the same size can hide behind whole seconds. */
static uint64_t small_size(void)
{
    return setup.whole_seconds && !one_in(4) ? KIB : random_below(8 * KIB);
}

/* The write that begins with these bytes, or NULL. */
static struct write *write_of(const char *bytes, uint64_t size)
{
    for (unsigned i = 1; size && i < write_count; i++)
        if (content_has(writes[i].content, bytes, 0, size))
            return &writes[i];
    return size ? NULL : &writes[0];
}

static size_t name_of(const char *path)
{
    size_t name = 0;

    while (name < PATHS && strcmp(paths[name], path))
        name++;
    return name;
}

static void begin_period(size_t name, const struct write *write)
{
    struct period *last = periods[name], *period = NEW(struct period);

    /* A replacement is a loss and an arrival, with no time at which the name was free. */
    if (last && !last->write && sim_now - last->from < 10 * MICROSECOND)
        last = last->earlier;
    if (last)
        last->until = sim_now;
    *period = (struct period){write, sim_now, FOREVER, last};
    periods[name] = period;
}

/* A line is "<HOST NUMBER PADDING>\n". One that was cut ends where the next begins. */
static void watch_log(const struct object *log)
{
    unsigned next[MOST_HOSTS] = {0}, fragments = 0;

    for (char *at = log->bytes, *end; *at; at = end) {
        REQUIRE(*at == '<', "3 (log)", "the shared log has the rest of a line without its start");
        end = at + 1 + strcspn(at + 1, "<\n");
        if (*end != '\n') {
            fragments++;
            continue;
        }
        char *rest;
        unsigned long host = strtoul(at + 1, &rest, 10), line = strtoul(rest, NULL, 10);
        bool whole = host < setup.hosts && line < sharers[host]->lines &&
                     !strncmp(at, sharers[host]->texts[line], end + 1 - at);
        REQUIRE(whole, "3 (log)", "the shared log has a line that nobody wrote");
        REQUIRE(line >= next[host], "3 (log)", "line %lu of n%lu comes twice or late", line, host);
        for (; next[host] < line; next[host]++)
            REQUIRE(!sharers[host]->acknowledged[next[host]], "3 (log)",
                    "line %u of n%lu is missing", next[host], host);
        sharers[host]->lines_delivered = ++next[host];
        end++;
    }
    REQUIRE(fragments <= log->cuts, "3 (log)", "the shared log has a cut line");
}

static void change_soon(void *argument)
{
    thread_sleep((int64_t)random_below(6 * setup.latency));
    if (!setup.calm)
        shared_change_directly();
}

void shared_arrival(const char *path, const struct object *object)
{
    /* A change while a flush is under way would be rare by chance. */
    if (is_temporary(path) && one_in(8))
        thread_spawn(NULL, "direct", change_soon, NULL);
    if (is_temporary(path) || S_ISDIR(object->version.mode))
        return;
    if (!strcmp(path, LOG)) {
        watch_log(object);
        return;
    }
    struct write *write = write_of(object->bytes, object->version.size);
    REQUIRE(write && write->content->size == object->version.size, "3 (whole)",
            "%s at the origin is no version that anybody wrote", path);
    write->delivered = true;
    if (name_of(path) < PATHS)
        begin_period(name_of(path), write);
    if (strstr(path, ".conflict-")) {
        NOTE(conflict);
        thread_host()->conflicts_made++;
    }
}

void shared_name_freed(const char *path)
{
    if (name_of(path) < PATHS)
        begin_period(name_of(path), NULL);
}

void shared_loss(const char *path, const struct object *object)
{
    const struct host *host = thread_host();
    struct write *write = write_of(object->bytes, object->version.size);
    size_t name = name_of(path);

    for (unsigned i = 0; write && name < PATHS && i < MOST_HOSTS; i++)
        write->taken[i] |= !host || host->index != i;
    /* Another node may have sent the same bytes again. */
    if (!host || object->author == host || (write && write->author == host))
        return;
    /* The empty file that a crash has left of a write equals that of any other node. */
    if (!object->version.size && host->crashes)
        return;
    NOTE(replaced_anothers);
    int64_t seen_at = object->seen_at[host->index];
    REQUIRE(name < PATHS && seen_at && seen_at <= sharers[host->index]->names[name].changed_at,
            "7 (conflict)", "%s destroys a version of %s that it had not seen", host->name, path);
}

static void change_in_place(const char *path, struct object *old, const struct content *content)
{
    struct object *object = old->successor = store_write(path, content);

    object->version.id = old->version.id;
    if (!version_same(&old->version, &object->version))
        return;
    NOTE(rewrite_in_same_second);
    /* Only a node that has had all of the bytes can tell. */
    for (unsigned i = 0; i < MOST_HOSTS; i++)
        if (!old->read_by[i] && !(old->author && old->author->index == i))
            object->seen_at[i] = old->seen_at[i];
}

/* A handle follows these changes, unless a full cache has taken bytes that it has read. */
static void touch_or_grow(const char *path, struct object *object, struct write *write)
{
    struct write before = *write;

    if (one_in(2) || object->author) {
        event("touch %s at the origin", path);
        object_set(object, &(struct origin_attrs){ORIGIN_SET_MTIME, .mtime = sim_wall()});
    } else {
        event("append to %s at the origin", path);
        write->content = content_write(write->content, write->content->size,
                                       1 + random_below(8 * KIB), content_noise());
        change_in_place(path, object, write->content);
    }
    write->touched = true;
    for (unsigned i = 0; i < MOST_HOSTS; i++)
        write->taken[i] = before.taken[i] || !setup.roomy;
}

static void replace_directly(const char *path, struct object *old, struct write *write)
{
    const struct content *content =
        write_new(one_in(3) ? MIB + random_below(64 * KIB) : small_size())->content;

    event("change %s at the origin", path);
    if (old && setup.ids && one_in(2)) {
        write->overwritten = true;
        change_in_place(path, old, content);
    } else {
        store_write(path, content);
    }
}

void shared_change_directly(void)
{
    const char *path = PICK(paths);
    struct object *old = store_find(path);
    struct write *write = old ? write_of(old->bytes, old->version.size) : NULL;

    if (one_in(8)) {
        event("remove %s at the origin", path);
        store_unlink(path);
    } else if (old && one_in(8)) {
        event("rename %s at the origin", path);
        shared_loss(path, old);
        store_rename(path, SHARED_DIR "/moved");
    } else if (old && old->version.size && setup.ids && one_in(3)) {
        touch_or_grow(path, old, write);
    } else {
        replace_directly(path, old, write);
    }
}

void shared_init(void)
{
    store_link(SHARED_DIR, object_new(S_IFDIR | 0755));
    for (size_t name = 0; name < PATHS; name++)
        begin_period(name, NULL);
    shared_change_directly();
}

/* Others may take a file away under a call, even under its second attempt. */
static bool succeeded(const struct sharer *sharer, int rc, int64_t began)
{
    REQUIRE(!rc || rc == -ESTALE || error_excused(HOST, rc, began), "1 (POSIX)",
            "a call on a shared file gives '%s'", strerror(-rc));
    return !rc;
}

static void close_file(struct sharer *sharer, struct file **file)
{
    if (*file)
        sys_close(CLIENT, TAKE(*file));
}

static bool write_file(struct sharer *sharer, const char *path, const struct write *write)
{
    uint64_t size = write->content->size;
    auto_free char *bytes = must(malloc(size));
    int64_t began = sim_now;
    struct file *file;

    content_copy(write->content, bytes, 0, size);
    int rc = sys_open(CLIENT, path, O_WRONLY | O_CREAT | O_TRUNC, &file);
    if (!succeeded(sharer, rc, began))
        return false;
    rc = sys_write(CLIENT, file, bytes, size, 0);
    sys_close(CLIENT, file);
    return succeeded(sharer, rc, began);
}

static void change_name(struct sharer *sharer, size_t name)
{
    auto_free char *draft = text_format(SHARED_DIR "/draft-%s", HOST->name);
    const struct write *write = one_in(5) ? NULL : write_new(small_size());
    int64_t began = sim_now;
    bool done = false;

    sharer->names[name].changed_at = FOREVER;
    sharer->names[name].unsynced = true;
    sharer->names[name].last = NULL;
    if (!write) {
        int rc = sys_remove(CLIENT, paths[name], false);
        succeeded(sharer, rc == -ENOENT ? 0 : rc, began);
    } else if (one_in(2)) {
        done = write_file(sharer, draft, write) &&
               succeeded(sharer, sys_rename(CLIENT, draft, paths[name], 0), began);
    } else {
        if (sharer->reader_name == name)
            close_file(sharer, &sharer->reader);
        done = write_file(sharer, paths[name], write);
    }
    sharer->names[name].changed_at = sim_now;
    sharer->names[name].last = done ? write : NULL;
}

static void require_fresh(struct sharer *sharer, size_t name, const struct write *write,
                          int64_t began)
{
    int64_t ttl = rules_match(setup.rules, paths[name], false).ttl;
    int64_t since = began - (ttl == RULE_NO_TTL ? setup.ttl : ttl);
    const struct period *period = periods[name];

    if (sharer->names[name].unsynced)
        return;
    /* When the origin fails or stalls, the cache answers. */
    if (HOST->troubled_at > began - SECOND)
        since = 0;
    since = CLIENT->task ? MAX(since, CLIENT->task_began) : since;
    while (period && period->write != write)
        period = period->earlier;
    NOTE(freshness_checked);
    REQUIRE(period && period->until >= since, "5 (fresh)", "%s shows what is %s", paths[name],
            period ? "too old" : "not from the origin");
}

static bool read_failed(struct sharer *sharer, ssize_t n, int64_t began)
{
    if (n == -ESTALE)
        NOTE(stale_handle);
    if (n < 0) {
        succeeded(sharer, (int)n, began);
        close_file(sharer, &sharer->reader);
    }
    return n < 0;
}

static void open_reader(struct sharer *sharer, size_t name)
{
    char header[HEADER];

    close_file(sharer, &sharer->reader);
    int64_t began = sim_now;
    int rc = sys_open(CLIENT, paths[name], O_RDONLY, &sharer->reader);
    if (rc == -ENOENT)
        require_fresh(sharer, name, NULL, began);
    if (rc == -ENOENT || !succeeded(sharer, rc, began))
        return;
    ssize_t n = sys_read(CLIENT, sharer->reader, header, sizeof header, 0);
    if (read_failed(sharer, n, began))
        return;
    sharer->reader_name = name;
    sharer->unheld = HOST->troubled_at > began - SECOND;
    sharer->reading = write_of(header, n);
    REQUIRE(sharer->reading, "5 (one version)", "%s has bytes that nobody wrote", paths[name]);
    require_fresh(sharer, name, sharer->reading, began);
}

/* This node lets go of a file that it replaces or removes. */
static bool may_be_stale(const struct sharer *sharer)
{
    const struct write *write = sharer->reading;

    return write->taken[HOST->index] &&
           (!setup.holds || sharer->unheld || write->overwritten || !setup.roomy ||
            sharer->names[sharer->reader_name].changed_at);
}

static void read_on(struct sharer *sharer)
{
    const struct write *write = sharer->reading;
    uint64_t first = write->first_size, offset = one_in(4) ? first : random_below(first);
    int64_t began = sim_now;
    char buffer[8 * KIB];
    ssize_t n = sys_read(CLIENT, sharer->reader, buffer, sizeof buffer, offset);

    REQUIRE(n != -ESTALE || may_be_stale(sharer), "5 (keeps its file)", "a handle on %s is stale",
            paths[sharer->reader_name]);
    if (read_failed(sharer, n, began))
        return;
    REQUIRE((uint64_t)n >= MIN(sizeof buffer, first - offset) &&
                content_has(write->content, buffer, offset, n),
            "5 (one version)", "a handle on %s mixes versions", paths[sharer->reader_name]);
    tally->rare[RARE_read_after_touch] += write->touched;
    tally->rare[RARE_read_of_growth] += offset + n > first;
}

static void append_line(struct sharer *sharer)
{
    const int flags = O_WRONLY | O_CREAT | O_APPEND;
    int64_t began = sim_now;

    if (!sharer->log && !succeeded(sharer, sys_open(CLIENT, LOG, flags, &sharer->log), began))
        return;
    unsigned number = sharer->lines++;
    char *line = sharer->texts[number] = text_format("<%u %u %*s%u>\n", HOST->index, number,
                                                     (int)random_below(100), "", HOST->index);
    sharer->acknowledged[number] =
        succeeded(sharer, sys_write(CLIENT, sharer->log, line, strlen(line), AT_END), began);
    if (one_in(2))
        close_file(sharer, &sharer->log);
}

static void require_delivered(struct actor *actor)
{
    struct sharer *sharer = (struct sharer *)actor;

    for (size_t name = 0; name < PATHS; name++)
        REQUIRE(!sharer->names[name].last || sharer->names[name].last->delivered, "4 (arrives)",
                "what %s wrote to %s has not reached the origin", HOST->name, paths[name]);
    for (unsigned line = sharer->lines_delivered; line < sharer->lines; line++)
        REQUIRE(!sharer->acknowledged[line], "4 (arrives)", "line %u of %s is not in the log", line,
                HOST->name);
}

static void sync_shared(struct sharer *sharer)
{
    int64_t began = sim_now;
    bool writing = HOST->releases;

    if (sys_sync(CLIENT, SHARED_DIR).failures) {
        REQUIRE(error_excused(HOST, -EIO, began), "4 (barrier)",
                "a barrier over the shared files fails, though the origin works");
        return;
    }
    require_delivered(&sharer->actor);
    for (size_t name = 0; name < PATHS; name++)
        sharer->names[name].unsynced &= writing;
}

static void step(struct actor *actor)
{
    struct sharer *sharer = (struct sharer *)actor;
    uint64_t choice = random_below(20);

    /* Only a large file still has gaps once it is open. */
    if (sharer->reader && sharer->reading->content->size > MIB && one_in(2)) {
        thread_sleep((int64_t)random_below(5 * SECOND));
        read_on(sharer);
        return;
    }
    if (choice < 3)
        change_name(sharer, random_below(PATHS));
    else if (choice < 8)
        open_reader(sharer, random_below(PATHS));
    else if (choice < 10 && sharer->reader)
        read_on(sharer);
    else if (choice < 13 && setup.can & ORIGIN_APPEND)
        append_line(sharer);
    else if (choice == 13 || choice == 14)
        sync_shared(sharer);
    else if (choice == 15 && CLIENT->task)
        sys_task_end(CLIENT);
    else if (choice == 15)
        sys_task_begin(CLIENT);
    else
        actor_pause();
}

static void restart(struct actor *actor)
{
    struct sharer *sharer = (struct sharer *)actor;

    sharer->reader = sharer->log = NULL;
    for (size_t name = 0; name < PATHS; name++)
        sharer->names[name].changed_at = MIN(sharer->names[name].changed_at, sim_now);
}

static void stop(struct actor *actor)
{
    struct sharer *sharer = (struct sharer *)actor;

    close_file(sharer, &sharer->reader);
    close_file(sharer, &sharer->log);
    if (CLIENT->task)
        sys_task_end(CLIENT);
}

static void after_sync(struct actor *actor)
{
    struct sharer *sharer = (struct sharer *)actor;

    for (size_t name = 0; name < PATHS; name++) {
        sharer->names[name].unsynced = false;
        open_reader(sharer, name);
    }
    stop(actor);
}

struct actor *sharer_new(struct host *host)
{
    struct sharer *sharer = sharers[host->index] = NEW(struct sharer);

    sharer->actor = (struct actor){{host}, 0, restart, step, stop, require_delivered, after_sync};
    return &sharer->actor;
}
