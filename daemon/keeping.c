#include "daemon/keeping.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "util/cleanup.h"
#include "util/pool.h"

/* After a commit, the next one waits this long for each step that the last has served, so that many
 * steps share one, and a few are not held up. */
#define PAUSE_PER_STEP MILLISECOND
#define MOST_PAUSES 10
/* For an origin that hangs. The archive is right without its last commit. */
#define END_TIMEOUT (2 * SECOND)
#define REMOVAL_TIMEOUT (30 * SECOND)

struct rescue *keeping_of(struct daemon *daemon)
{
    if (!daemon->rescue) {
        daemon->rescue = NEW(struct rescue);
        pthread_mutex_init(&daemon->rescue->lock, NULL);
        condition_init(&daemon->rescue->changed);
    }
    return daemon->rescue;
}

void keeping_enter(struct rescue *rescue, enum phase phase)
{
    pthread_mutex_lock(&rescue->lock);
    if (rescue->phase != PHASE_ENDING || phase == PHASE_FAILED || phase == PHASE_ENDED)
        rescue->phase = phase;
    pthread_cond_broadcast(&rescue->changed);
    pthread_mutex_unlock(&rescue->lock);
}

/* Needs the lock. Returns the number of a commit that has not begun yet. */
static uint64_t want_commit(struct rescue *rescue)
{
    if (rescue->wanted <= rescue->begun) {
        rescue->wanted = rescue->begun + 1;
        pthread_cond_broadcast(&rescue->changed);
    }
    return rescue->wanted;
}

void keeping_await_commit(void *context)
{
    struct rescue *rescue = context;

    pthread_mutex_lock(&rescue->lock);
    rescue->steps++;
    for (uint64_t number = want_commit(rescue);
         rescue->ended < number && rescue->phase != PHASE_WITHOUT;)
        condition_wait(&rescue->changed, &rescue->lock, FOREVER);
    pthread_mutex_unlock(&rescue->lock);
}

static int write_bytes(void *context, void *bytes, size_t size)
{
    struct rescue *rescue = context;

    return rescue->cancelled ? -ECANCELED
                             : rescue_write(rescue->archive, bytes, size, &rescue->why);
}

int keeping_commit(struct daemon *daemon, uint64_t most, bool count)
{
    struct rescue *rescue = daemon->rescue;

    *rescue->why.text = 0;
    rescue->counted = count ? clock_now() : rescue->counted;
    int rc = stage_write_changes(daemon->stage, &(struct cache_stream){write_bytes, rescue}, most,
                                 count ? &rescue->left : NULL);
    if (rc && !*rescue->why.text)
        why_set(&rescue->why, rc, "cannot read the state %s: %s", daemon->state->path,
                strerror(-rc));
    return rc
               ?: rescue_commit(rescue->archive, rescue->left.entries, rescue->left.bytes,
                                &rescue->why);
}

/* The stream begins with what the state's small files say. */
static int write_description(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;
    json_auto_t *description = NULL;
    int rc = state_describe(daemon->state, &description, &rescue->why);

    if (rc)
        return rc;
    auto_free char *text = must(json_dumps(description, JSON_COMPACT));
    uint64_t size = strlen(text);
    return write_bytes(rescue, &size, sizeof size) ?: write_bytes(rescue, text, size);
}

int keeping_begin(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;

    stage_end_journal(daemon->stage);
    return rescue_create(daemon->rescue_dir, &rescue->archive, &rescue->why)
               ?: write_description(daemon) ?: keeping_commit(daemon, UINT64_MAX, true);
}

int keeping_serve(struct daemon *daemon, uint64_t most)
{
    struct rescue *rescue = daemon->rescue;
    const int64_t beat = clock_now() + RESCUE_BEAT;

    pthread_mutex_lock(&rescue->lock);
    while (rescue->phase == PHASE_OPEN && rescue->wanted <= rescue->begun && clock_now() < beat)
        condition_wait(&rescue->changed, &rescue->lock, beat);
    uint64_t number = ++rescue->begun;
    unsigned steps = TAKE_AS(rescue->steps, 0);
    bool ending = rescue->phase == PHASE_ENDING;
    pthread_mutex_unlock(&rescue->lock);
    if (ending)
        return 1;
    /* Counting takes as long as there are changes. */
    int rc = keeping_commit(daemon, most, clock_now() - rescue->counted >= RESCUE_BEAT);
    pthread_mutex_lock(&rescue->lock);
    rescue->ended = rc ? rescue->ended : number;
    pthread_cond_broadcast(&rescue->changed);
    pthread_mutex_unlock(&rescue->lock);
    nanosleep(&(struct timespec){.tv_nsec = MIN(steps, MOST_PAUSES) * PAUSE_PER_STEP}, NULL);
    return rc;
}

void keeping_end(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;
    const bool delivered = !stage_unflushed(daemon->stage).entries;
    const int64_t deadline = clock_now() + (delivered ? REMOVAL_TIMEOUT : END_TIMEOUT);

    pthread_mutex_lock(&rescue->lock);
    rescue->cancelled = rescue->stands_by;
    if (rescue->stands_by || (rescue->path && rescue->phase == PHASE_OPEN))
        rescue->phase = PHASE_ENDING;
    pthread_cond_broadcast(&rescue->changed);
    while (rescue->phase == PHASE_ENDING && clock_now() < deadline)
        condition_wait(&rescue->changed, &rescue->lock, deadline);
    pthread_mutex_unlock(&rescue->lock);
}
