/* Processes on all hosts that make the same new directories, and put many files in them. Each file
 * has a name of its own, which is also what it holds.
 */
#include <fcntl.h>

#include "tests/sim/actors.h"
#include "tests/sim/model.h"
#include "tests/sim/origin_burst.h"

#define MOST_FILES 192
#define FEW 6
#define MANY 64 /* enough for a burst to use subdirectories */

struct crowd {
    struct actor actor;
    unsigned round, count;
    char *paths[MOST_FILES]; /* those that it has written */
    unsigned serial;
};

#define CLIENT (&crowd->actor.client)
#define HOST (crowd->actor.client.host)

static bool succeeded(const struct crowd *crowd, int rc, int64_t began)
{
    REQUIRE(!rc || rc == -ESTALE || error_excused(HOST, rc, began), "1 (POSIX)",
            "a call in a common directory gives '%s'", strerror(-rc));
    return !rc;
}

static bool make_directory(struct crowd *crowd, const char *path)
{
    int64_t began = sim_now;
    int rc = sys_make(CLIENT, path, S_IFDIR | 0755, NULL);

    return rc == -EEXIST || succeeded(crowd, rc, began);
}

/* It is written under another name, so that a crash leaves no file that is cut short.
 * Returns it open, or NULL. */
static struct file *write_file(struct crowd *crowd, const char *dir)
{
    char *path = text_format("%s/%s-%u", dir, HOST->name, ++crowd->serial);
    auto_free char *draft = text_format("%s.draft", path);
    const char *text = path_name(path);
    int64_t began = sim_now;
    struct file *file;

    if (!succeeded(crowd, sys_open(CLIENT, draft, O_WRONLY | O_CREAT | O_EXCL, &file), began))
        return NULL;
    int rc = sys_write(CLIENT, file, text, strlen(text), 0);
    if (succeeded(crowd, rc, began) && succeeded(crowd, sys_rename(CLIENT, draft, path, 0), began))
        crowd->paths[crowd->count++] = path;
    return file;
}

static void close_files(struct crowd *crowd, struct file **files, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        if (files[i])
            sys_close(CLIENT, files[i]);
}

static void require_delivered(struct actor *actor)
{
    struct crowd *crowd = (struct crowd *)actor;

    for (unsigned i = 0; i < crowd->count; i++) {
        const struct object *object = store_find(crowd->paths[i]);
        REQUIRE(object && !is_unsynced(object), "4 (arrives)",
                "%s is not durable at the origin after a sync", crowd->paths[i]);
    }
}

static void step(struct actor *actor)
{
    struct crowd *crowd = (struct crowd *)actor;
    auto_free char *top = text_format(CROWD_DIR "/%u", crowd->round++);
    auto_free char *common = path_join(top, "common"), *own = path_join(top, HOST->name);
    const char *const dirs[] = {top, common, own};
    struct file *files[MANY];

    if (crowd->count + MANY > MOST_FILES || crowd->serial > 2 * MOST_FILES)
        return;
    if (one_in(4)) {
        for (unsigned i = 0; i < MANY; i++)
            files[i] = write_file(crowd, CROWD_DIR);
        /* Open files wait, however short the delay, so this finds them all at once. */
        if (one_in(2))
            sys_sync(CLIENT, CROWD_DIR);
        close_files(crowd, files, MANY);
    } else if (make_directory(crowd, top) && make_directory(crowd, common) &&
               make_directory(crowd, own)) {
        for (unsigned i = 0; i < FEW; i++) {
            files[i] = write_file(crowd, PICK(dirs));
            close_files(crowd, &files[i], 1);
        }
    }
    if (one_in(3))
        actor_pause();
    else if (sys_sync(CLIENT, CROWD_DIR).ok)
        require_delivered(actor);
}

void crowd_arrival(const char *path, const struct object *object)
{
    REQUIRE(!strstr(path, ".conflict-"), "7 (conflict)", "%s: nobody else has written there", path);
    REQUIRE(!S_ISREG(object->version.mode) || is_temporary(path) || strstr(path, ".draft") ||
                !strcmp(object->bytes, path_name(path)),
            "3 (whole)", "%s has bytes at the origin that it never had here", path);
}

static void do_nothing(struct actor *actor)
{
}

struct actor *crowd_new(struct host *host)
{
    struct crowd *crowd = NEW(struct crowd);

    crowd->actor = (struct actor){
        {host}, 0, do_nothing, step, do_nothing, require_delivered, require_delivered};
    return &crowd->actor;
}
