/* A job that has been told to end may take its time, and its node may go first. So a mount keeps a
 * standby: a rescue archive that follows its state while it still takes calls. It lags by up to a
 * beat, so the state outranks it: whoever goes on with the state removes it.
 */
#include <errno.h>

#include "daemon/control/control.h"
#include "daemon/keeping.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/units.h"

/* Most commands have ended by then, and the handover does better. */
#define END_FIRST (2 * SECOND)
/* A job that lasts longer was not being ended, and its user's other mounts wait for the archive. */
#define LONGEST_STAND (600 * SECOND)
#define RETRY_PAUSE (3 * SECOND)
/* A checkpoint larger than this must not lose time by being sent twice. */
#define MOST_IN_COMMIT (256 * MIB)

void standby_take(struct daemon *daemon)
{
    auto_free char *name = daemon->rescue_dir ? state_standby(daemon->state->path) : NULL;
    struct why why;

    if (!name)
        return;
    int rc = rescue_publish(daemon->rescue_dir, name, &why)
                 ?: rescue_take_back(daemon->rescue_dir, name,
                                     clock_after(clock_now(), daemon->launch.timeout),
                                     &daemon->rescue->outranked, &why);
    if (rc == -EALREADY)
        state_set_standby(daemon->state, NULL, NULL);
    else if (rc)
        log_warning("%s; the state %s has its changes too, and is flushed", why.text,
                    daemon->state->path);
}

void standby_remove(struct daemon *daemon, struct rescue_archive *archive)
{
    struct why why;

    if (archive && rescue_finish(archive, &why) < 0)
        log_warning("%s", why.text);
    else if (archive)
        state_set_standby(daemon->state, NULL, NULL);
}

/* Returns false if the daemon ends first. */
static bool rest(struct rescue *rescue, int64_t span)
{
    const int64_t deadline = clock_now() + span;

    pthread_mutex_lock(&rescue->lock);
    while (rescue->phase != PHASE_ENDING && clock_now() < deadline)
        condition_wait(&rescue->changed, &rescue->lock, deadline);
    bool goes_on = rescue->phase != PHASE_ENDING;
    pthread_mutex_unlock(&rescue->lock);
    return goes_on;
}

static int make(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;
    int rc = keeping_begin(daemon)
                 ?: state_set_standby(daemon->state, rescue_name(rescue->archive), &rescue->why);

    if (rc && rescue->archive)
        rescue_abandon(TAKE(rescue->archive));
    if (rc || (rc = rescue_publish(daemon->rescue_dir, rescue_name(rescue->archive), &rescue->why)))
        return rc;
    auto_free char *path = rescue_path(daemon->rescue_dir, rescue_name(rescue->archive));
    json_auto_t *left = outcome_amount(rescue->left);
    log_warning("while the job ends, %s has a copy of %s", path, outcome_describe(left).text);
    return 0;
}

/* Steps go on without the archive, which keeps what it has. Returns as keeping_serve(). */
static int hold_only(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;

    keeping_enter(rescue, PHASE_WITHOUT);
    stage_end_journal(daemon->stage);
    rescue_rewind(rescue->archive);
    if (!rest(rescue, RESCUE_BEAT))
        return 1;
    rescue->left = stage_unflushed(daemon->stage);
    return rescue_commit(rescue->archive, rescue->left.entries, rescue->left.bytes, &rescue->why);
}

/* Returns 1 once the daemon ends, and 0 if the archive is no longer needed. */
static int keep(struct daemon *daemon, int64_t until)
{
    struct rescue *rescue = daemon->rescue;
    bool follows = true;
    int rc = 0;

    while (!rc && daemon_rescue_helps(rescue->left) && clock_now() < until) {
        rc = follows ? keeping_serve(daemon, MOST_IN_COMMIT) : hold_only(daemon);
        if (rc == -E2BIG || rc == -EAGAIN || rc == -ECANCELED) {
            follows = false;
            rc = 0;
        }
    }
    return rc;
}

static int stand_once(struct daemon *daemon, int64_t until)
{
    struct rescue *rescue = daemon->rescue;

    keeping_enter(rescue, PHASE_OPEN);
    int rc = make(daemon);
    rc = rc ?: keep(daemon, until);
    if (rc < 0 && rc != -ECANCELED)
        log_info("there is no standby archive: %s", rescue->why.text);
    /* The recovery that follows makes its own first. */
    if (rc > 0 && daemon_rescue_helps(stage_unflushed(daemon->stage)))
        rescue_close(TAKE(rescue->archive));
    standby_remove(daemon, TAKE(rescue->archive));
    stage_end_journal(daemon->stage);
    keeping_enter(rescue, PHASE_WITHOUT);
    return rc;
}

static bool needed(struct daemon *daemon)
{
    pthread_mutex_lock(&daemon->lock);
    bool ending = daemon->ending;
    pthread_mutex_unlock(&daemon->lock);
    return !ending && daemon_rescue_helps(stage_unflushed(daemon->stage));
}

static void *stand_by(void *argument)
{
    struct daemon *daemon = argument;
    struct rescue *rescue = daemon->rescue;
    const int64_t until = clock_now() + LONGEST_STAND;

    for (int64_t pause = END_FIRST; rest(rescue, pause) && clock_now() < until;) {
        int rc = needed(daemon) ? stand_once(daemon, until) : 0;
        if (rc < 0 && origin_lasting(rc))
            break;
        pause = rc < 0 ? RETRY_PAUSE : RESCUE_BEAT;
    }
    pthread_mutex_lock(&rescue->lock);
    rescue->stands_by = false;
    if (rescue->phase == PHASE_ENDING)
        rescue->phase = PHASE_ENDED;
    pthread_cond_broadcast(&rescue->changed);
    pthread_mutex_unlock(&rescue->lock);
    return NULL;
}

void daemon_stand_by(struct daemon *daemon)
{
    struct rescue *rescue = daemon->session ? daemon->rescue : NULL;
    pthread_t thread;

    if (!rescue)
        return;
    pthread_mutex_lock(&rescue->lock);
    if (!rescue->stands_by && !thread_start(&thread, "standby", stand_by, daemon)) {
        pthread_detach(thread);
        rescue->stands_by = true;
    }
    pthread_mutex_unlock(&rescue->lock);
}
