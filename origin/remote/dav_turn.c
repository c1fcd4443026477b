/* A MOVE can replace a file that has come since the last look: XRootD ignores Overwrite, and Apache
 * and dCache check it a moment before they rename. But no rename replaces a directory that holds
 * something. So a node uploads its file into a directory of its own, and moves that to one whose
 * name follows from the file's. Whoever gets there looks at the name, and moves the file out.
 *
 * A node that stays too long has its file removed. Its move then fails, so it does no harm to take
 * a live node for dead.
 */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/dav.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

#define PREFIX ".stagefs-"
#define SUFFIX ".turn"
#define STAND_IN "-moves"
#define FIRST_PAUSE_US 10000U
#define PAUSES 10 /* each twice as long as the last: ten seconds in all */
#define ABANDONED (SECOND * 3600 * 24 * 7)

static char *hidden_beside(const char *path, const char *key, const char *end)
{
    return text_format("%.*s" PREFIX "%016" PRIx64 "%s", (int)(path_name(path) - path), path,
                       text_hash(0, key, strlen(key)), end);
}

struct turn turn_of(const char *path, const char *temporary)
{
    struct turn turn = {text_format("%s" SUFFIX, temporary),
                        hidden_beside(path, path_name(path), SUFFIX)};

    turn.waiting = path_join(turn.own, path_name(temporary));
    turn.held = path_join(turn.shared, path_name(temporary));
    return turn;
}

struct turn turn_of_move(const char *from, const char *to)
{
    auto_free char *stand_in = hidden_beside(to, from, STAND_IN);

    return turn_of(to, stand_in);
}

void turn_clear(struct turn *turn)
{
    free(turn->own);
    free(turn->shared);
    free(turn->waiting);
    free(turn->held);
}

static int clear(struct web *web, const char *directory, const char *file)
{
    int rc = (file ? dav_discard(web, file, false) : 0) ?: dav_discard(web, directory, true);

    /* XRootD removes only an empty directory. Another is the next node's turn. */
    return rc == -ENOTEMPTY || rc == -EEXIST ? 0 : rc;
}

/* Leaves `file` NULL if the directory is empty or gone. */
static int find_holder(struct web *web, const char *directory, char **file)
{
    auto_listing struct listing listing = {0};
    int rc = dav_children(web, directory, &listing);

    if (!rc && listing.count > 1)
        *file = path_join(directory, listing.items[1].name);
    return rc == -ENOENT ? 0 : rc;
}

int turn_upload(struct web *web, const struct turn *turn, const struct origin_source *source)
{
    /* The others make it for the upload. One that is there gives -EOPNOTSUPP. */
    int rc = web->server == SERVER_MOD_DAV ? dav_make_collection(web, turn->own) : 0;

    return rc && rc != -EOPNOTSUPP ? rc : dav_upload(web, turn->waiting, source);
}

int turn_take(struct web *web, struct turn *turn)
{
    auto_free char *last = NULL;

    for (unsigned tries = 0, pauses = 0; tries < 10 * PAUSES; tries++) {
        auto_free char *holder = NULL;
        int rc = dav_move(web, turn->own, turn->shared, true, false);
        turn->taken = !rc;
        if (rc != -ENOTEMPTY && rc != -EEXIST && rc != -ESTALE)
            return rc;
        if ((rc = find_holder(web, turn->shared, &holder)))
            return rc;
        if (!last || strcmp(holder ?: "", last))
            pauses = 0;
        /* Without a file it is over, and about to be removed. */
        if (pauses < (!holder ? PAUSES / 2 : strcmp(holder, turn->held) ? PAUSES : 0))
            usleep(FIRST_PAUSE_US << pauses++);
        else if ((rc = clear(web, turn->shared, holder)))
            return rc;
        free(last);
        last = must(strdup(holder ?: ""));
    }
    return why_set(origin_detail(), -EAGAIN, "other nodes keep writing this name");
}

void turn_end(struct web *web, const struct turn *turn)
{
    clear(web, turn->shared, NULL);
}

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

int turn_abandon(struct web *web, const struct turn *turn, bool moves)
{
    auto_free char *holder = NULL;

    if (turn->taken)
        return clear(web, turn->shared, turn->held);
    int rc = clear(web, turn->own, turn->waiting) ?: find_holder(web, turn->shared, &holder);
    if (rc || (holder && strcmp(holder, turn->held) && !(moves && ends_with(holder, STAND_IN))))
        return rc;
    return clear(web, turn->shared, holder);
}

bool turn_sweep(struct web *web, const char *directory, const struct listed *item)
{
    const struct version *version = &item->st.version;
    auto_free char *path = path_join(directory, item->name), *holder = NULL;

    if (!S_ISDIR(version->mode) || strncmp(item->name, PREFIX, strlen(PREFIX)) ||
        !ends_with(item->name, SUFFIX) || find_holder(web, path, &holder))
        return false;
    bool has_data = holder && !ends_with(holder, STAND_IN);
    return (!has_data || version->mtime < clock_wall() - ABANDONED) && !clear(web, path, holder);
}
