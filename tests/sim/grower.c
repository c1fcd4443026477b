/* Processes on all hosts, and one at the origin, that add numbered records to the same files, and
 * under `inplace` also write them over others. A record may be lost only to one whose writer could
 * have seen it (promise 7), and is never in a file twice (promise 3).
 */
#include <fcntl.h>
#include <stdio.h>
#include <sys/param.h>

#include "tests/sim/actors.h"
#include "tests/sim/model.h"

#define RECORD 512
#define MOST_RECORDS 8192
#define SLOTS 4 /* that are written over, each in a page of its own */

/* The large ones are changed without being fetched. */
static const struct {
    const char *path;
    uint64_t size;
} files[] = {{GROWERS_DIR "/small", 16 * KIB},
             {GROWERS_DIR "/large", 160 * KIB},
             {GROWERS_DIR "/small.inpl", 16 * KIB},
             {GROWERS_DIR "/large.inpl", 160 * KIB}};

static struct record {
    const struct host *author;
    int64_t written_at, arrived_at; /* in its mount, and at the origin */
    bool acknowledged, in_slot;
} records[MOST_RECORDS];
static unsigned record_count = 1;

static void make_records(char *bytes, unsigned count, bool in_slot)
{
    for (char *at = bytes; at < bytes + (size_t)count * RECORD; at += RECORD) {
        REQUIRE(record_count < MOST_RECORDS, "8 (progress)", "the growers do not end");
        records[record_count] = (struct record){thread_host(), FOREVER, .in_slot = in_slot};
        memset(at, '.', RECORD);
        at[snprintf(at, RECORD, "#%u", record_count++)] = ' ';
    }
}

static struct record *record_at(const char *bytes)
{
    return &records[*bytes == '#' ? strtoul(bytes + 1, NULL, 10) : 0];
}

void growers_init(void)
{
    store_link(GROWERS_DIR, object_new(S_IFDIR | 0755));
    for (size_t i = 0; i < COUNT(files); i++) {
        char *bytes = memset(must(malloc(files[i].size)), '.', files[i].size);
        struct object *file =
            store_write(files[i].path, content_write(&no_content, 0, files[i].size, bytes));
        file->version.stamp = file->version.mtime = store_time(sim_wall() - 60 * SECOND);
    }
}

void growers_overwrite(const struct object *file, const char *bytes, struct range range)
{
    for (uint64_t at = range.start; at < range.end; at += RECORD) {
        struct record *new = record_at(bytes + (at - range.start));
        const struct record *old = at < file->version.size ? record_at(file->bytes + at) : records;

        new->arrived_at = new->arrived_at ? new->arrived_at : sim_now;
        /* With whole seconds, a change of the same size can hide from a node that lacks bytes. */
        REQUIRE(old == records || old == new || old->author == thread_host() ||
                    (old->in_slot &&
                     (setup.whole_seconds || (new->in_slot && old->arrived_at < new->written_at))),
                "7 (conflict)", "%s writes over record %d, which it had not seen",
                thread_host()->name, (int)(old - records));
    }
}

void growers_arrival(const char *path, const struct object *file)
{
    auto_free bool *seen = must(calloc(record_count, sizeof *seen));

    if (strstr(path, ".conflict-"))
        NOTE(edit_conflict);
    for (uint64_t at = 0; S_ISREG(file->version.mode) && at < file->version.size; at += RECORD) {
        size_t number = record_at(file->bytes + at) - records;
        REQUIRE(!number || !seen[number], "3 (whole)", "%s has record %zu twice", path, number);
        seen[number] = true;
    }
}

/* It takes no lock, so it keeps clear of an edit that is not under O_APPEND. */
static void append_directly(const char *path)
{
    struct object *file = store_find(path);
    uint64_t size = file->version.size;

    if (object_is_locked(file) && !file->appending)
        return;
    event("append to %s at the origin", path);
    object_resize(file, size + RECORD);
    make_records(file->bytes + size, 1, false);
    records[record_count - 1] = (struct record){NULL, sim_now, sim_now, true};
}

static void write_records(struct actor *actor, const char *path, bool in_slot)
{
    const unsigned count = in_slot || !one_in(4) ? 1 : 1 + random_below(40), first = record_count;
    auto_free char *bytes = must(malloc((size_t)count * RECORD));
    struct client *client = &actor->client;
    int64_t began = sim_now;
    struct file *file;

    make_records(bytes, count, in_slot);
    int rc = sys_open(client, path, O_WRONLY | (in_slot ? 0 : O_APPEND), &file);
    if (!rc) {
        rc = sys_write(client, file, bytes, (size_t)count * RECORD,
                       in_slot ? random_below(SLOTS) * EDIT_PAGE : AT_END);
        for (unsigned i = first; i < first + count; i++) {
            records[i].written_at = sim_now;
            records[i].acknowledged = !rc;
        }
        if (one_in(2))
            sys_fsync(client, file);
        sys_close(client, file);
    }
    REQUIRE(!rc || rc == -ESTALE || error_excused(client->host, rc, began), "1 (POSIX)",
            "a write to %s gives '%s'", path, strerror(-rc));
}

static void step(struct actor *actor)
{
    const char *path = PICK(files).path;

    if (one_in(3))
        actor_pause();
    else if (one_in(6))
        sys_sync(&actor->client, GROWERS_DIR);
    else if (one_in(8))
        append_directly(path);
    else
        write_records(actor, path, strstr(path, ".inpl") && one_in(2));
}

static void require_delivered(struct actor *actor)
{
    auto_free bool *found = must(calloc(record_count, sizeof *found));

    for (const struct stored *at = NULL; (at = store_next(GROWERS_DIR, at));)
        for (uint64_t offset = 0; offset < at->object->version.size; offset += RECORD)
            found[record_at(at->object->bytes + offset) - records] = true;
    for (const struct record *each = records + 1; each < records + record_count; each++)
        REQUIRE(found[each - records] || !each->acknowledged || each->in_slot ||
                    (each->author && each->author != actor->client.host),
                "7 (conflict)", "record %d is lost", (int)(each - records));
}

static void do_nothing(struct actor *actor)
{
}

struct actor *grower_new(struct host *host)
{
    struct actor *actor = NEW(struct actor);

    *actor = (struct actor){{host}, 0, do_nothing, step, do_nothing, do_nothing, require_delivered};
    return actor;
}
