/* A recovery that delivers from a rescue archive.
 *
 * The archive begins as a copy of the state. Before each step at the origin, what has changed in
 * the state is added to it. So whoever takes it next finds what a killed daemon would have left,
 * and this node's state is only a working copy, which state_rescued() keeps from being flushed.
 */
#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/control/control.h"
#include "daemon/internal.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/text.h"
#include "util/units.h"

/* After a commit, the next one waits this long for each step that the last has served, so that many
 * steps share one, and a few are not held up. */
#define PAUSE_PER_STEP MILLISECOND
#define MOST_PAUSES 10
/* For an origin that hangs. The archive is right without its last commit. */
#define END_TIMEOUT (2 * SECOND)
#define REMOVAL_TIMEOUT (30 * SECOND)
#define FEW_CHANGES 8
#define MANY_CHANGES 500
#define LARGE_FILE (16 * MIB)
#define LARGEST_DESCRIPTION (16 * MIB)

enum phase {
    PHASE_OPEN,    /* steps wait for their commit */
    PHASE_FAILED,  /* there can be no further commit, and so no further step */
    PHASE_WITHOUT, /* no archive could be made, and steps go on without */
    PHASE_ENDING,  /* no further step begins, and the last commit is due */
    PHASE_ENDED
};

/* The committer's thread alone uses `archive`, `left` and `why` while it runs. */
struct rescue {
    struct rescue_archive *archive;
    char *path;
    struct stage_amount left;
    struct why why;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum phase phase;
    uint64_t begun, ended, wanted; /* commits */
    unsigned steps;                /* that wait for the next */
};

static struct rescue *rescue_of(struct daemon *daemon)
{
    if (!daemon->rescue) {
        daemon->rescue = NEW(struct rescue);
        pthread_mutex_init(&daemon->rescue->lock, NULL);
        condition_init(&daemon->rescue->changed);
    }
    return daemon->rescue;
}

static void enter_phase(struct rescue *rescue, enum phase phase)
{
    pthread_mutex_lock(&rescue->lock);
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

static void await_commit(void *context)
{
    struct rescue *rescue = context;

    pthread_mutex_lock(&rescue->lock);
    rescue->steps++;
    for (uint64_t number = want_commit(rescue);
         rescue->ended < number && rescue->phase != PHASE_WITHOUT;)
        condition_wait(&rescue->changed, &rescue->lock, FOREVER);
    pthread_mutex_unlock(&rescue->lock);
}

void daemon_rescue_configure(struct daemon *daemon, struct stage_config *config)
{
    if (daemon->rescue || daemon->launch.rescue)
        config->journal = (struct stage_journal){await_commit, rescue_of(daemon),
                                                 daemon_rescue_path(daemon) != NULL};
}

static int write_bytes(void *context, void *bytes, size_t size)
{
    struct rescue *rescue = context;

    return rescue_write(rescue->archive, bytes, size, &rescue->why);
}

static int read_bytes(void *context, void *bytes, size_t size)
{
    struct rescue *rescue = context;

    return rescue_read(rescue->archive, bytes, size, &rescue->why);
}

static int commit(struct daemon *daemon, bool count)
{
    struct rescue *rescue = daemon->rescue;
    int rc = stage_write_changes(daemon->stage, &(struct cache_stream){write_bytes, rescue},
                                 count ? &rescue->left : NULL);

    if (rc && !*rescue->why.text)
        why_set(&rescue->why, rc, "cannot read the state %s: %s", daemon->state->path,
                strerror(-rc));
    return rc
               ?: rescue_commit(rescue->archive, rescue->left.entries, rescue->left.bytes,
                                &rescue->why);
}

static int let_go(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;

    if (!stage_unflushed(daemon->stage).entries)
        return rescue_finish(TAKE(rescue->archive), &rescue->why);
    json_auto_t *status = stage_status(daemon->stage);
    int rc = commit(daemon, true);
    return rc || message_number(status, "flushing") ? rc
                                                    : rescue_release(rescue->archive, &rescue->why);
}

static void *keep_committing(void *argument)
{
    struct daemon *daemon = argument;
    struct rescue *rescue = daemon->rescue;
    int64_t counted = clock_now();
    int rc = 0;

    while (!rc) {
        int64_t beat = clock_now() + RESCUE_BEAT;
        pthread_mutex_lock(&rescue->lock);
        while (rescue->phase == PHASE_OPEN && rescue->wanted <= rescue->begun && clock_now() < beat)
            condition_wait(&rescue->changed, &rescue->lock, beat);
        uint64_t number = ++rescue->begun;
        unsigned steps = TAKE_AS(rescue->steps, 0);
        bool ending = rescue->phase == PHASE_ENDING;
        pthread_mutex_unlock(&rescue->lock);
        if (ending)
            break;
        /* Counting takes as long as there are changes. */
        bool count = clock_now() - counted >= RESCUE_BEAT;
        counted = count ? clock_now() : counted;
        rc = commit(daemon, count);
        pthread_mutex_lock(&rescue->lock);
        rescue->ended = rc ? rescue->ended : number;
        pthread_cond_broadcast(&rescue->changed);
        pthread_mutex_unlock(&rescue->lock);
        nanosleep(&(struct timespec){.tv_nsec = MIN(steps, MOST_PAUSES) * PAUSE_PER_STEP}, NULL);
    }
    rc = rc ?: let_go(daemon);
    if (rc)
        log_error("%s", rescue->why.text);
    enter_phase(rescue, rc ? PHASE_FAILED : PHASE_ENDED);
    return NULL;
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

static int read_description(struct rescue *rescue, json_t **description)
{
    uint64_t size = 0;
    int rc = read_bytes(rescue, &size, sizeof size);

    if (rc < 0)
        return rc;
    auto_free char *text = size <= LARGEST_DESCRIPTION ? must(malloc(size + 1)) : NULL;
    if (text && (rc = read_bytes(rescue, text, size)) < 0)
        return rc;
    *description = text && !rc ? json_loadb(text, size, 0, NULL) : NULL;
    return *description
               ? 0
               : why_set(&rescue->why, -EUCLEAN, "the rescue archive %s is damaged", rescue->path);
}

bool daemon_rescue_helps(struct stage_amount left)
{
    /* A few files go as fast as an archive, and large ones would only be sent twice. */
    return left.entries > MIN(FEW_CHANGES + left.bytes / LARGE_FILE, MANY_CHANGES);
}

/* Leaves the state as it was, unless it returns 0. */
static int write_draft(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;
    int rc = rescue_create(daemon->rescue_dir, &rescue->archive, &rescue->why);

    if (rc)
        return rc;
    const char *name = rescue_name(rescue->archive);
    stage_remove_local(daemon->stage);
    rc = write_description(daemon)
             ?: commit(daemon, true) ?: state_set_rescued(daemon->state, name, &rescue->why);
    if (rc)
        rescue_abandon(TAKE(rescue->archive));
    return rc;
}

static int make_archive(struct daemon *daemon, struct why *why)
{
    struct rescue *rescue = daemon->rescue;
    bool wanted = daemon->rescue_dir && !stage_outlived(daemon->stage) &&
                  daemon_rescue_helps(stage_unflushed(daemon->stage));

    if (!wanted || write_draft(daemon) < 0) {
        if (wanted)
            log_warning("there is no rescue archive: %s; flushing goes on", rescue->why.text);
        enter_phase(rescue, PHASE_WITHOUT);
        return 0;
    }
    const char *name = rescue_name(rescue->archive);
    rescue->path = rescue_path(daemon->rescue_dir, name);
    int rc = rescue_publish(daemon->rescue_dir, name, why);
    if (rc)
        return why_set(why, rc, "%s; %s", why->text, advice_recover(daemon->state->path).text);
    json_auto_t *left = outcome_amount(rescue->left);
    log_warning("%s are safe in %s; delivering them", outcome_describe(left).text, rescue->path);
    log_warning("if that is cut short, %s", advice_deliver(daemon->origin->name).text);
    return 0;
}

int daemon_rescue_start(struct daemon *daemon, struct why *why)
{
    struct rescue *rescue = daemon->rescue;
    pthread_t thread;

    if (rescue && rescue->archive) {
        rescue->left = stage_unflushed(daemon->stage);
        json_auto_t *left = outcome_amount(rescue->left);
        log_warning("delivering %s that an earlier job left in %s", outcome_describe(left).text,
                    rescue->path);
    }
    int rc = rescue && !rescue->archive ? make_archive(daemon, why) : 0;
    if (rc || !rescue || !rescue->archive)
        return rc;
    if ((rc = thread_start(&thread, "rescue", keep_committing, daemon)))
        return why_set(why, rc, "cannot start a thread: %s; raise 'ulimit -u'", strerror(-rc));
    pthread_detach(thread);
    return 0;
}

int daemon_rescue_take(struct daemon *daemon, const char *name, struct why *why)
{
    struct rescue *rescue = rescue_of(daemon);
    const int64_t timeout = daemon->launch.timeout;
    int rc = rescue_take(daemon->rescue_dir, name, 0, &rescue->archive, why);

    rescue->path = rescue_path(daemon->rescue_dir, name);
    if (rc != -EBUSY || !timeout)
        return rc;
    log_warning("waiting for the process that has been delivering %s", rescue->path);
    return rescue_take(daemon->rescue_dir, name, clock_after(clock_now(), timeout),
                       &rescue->archive, why);
}

int daemon_rescue_peek(struct daemon *daemon, const char *name, struct why *why)
{
    struct rescue *rescue = rescue_of(daemon);

    rescue->path = rescue_path(daemon->rescue_dir, name);
    return rescue_peek(daemon->rescue_dir, name, &rescue->archive, why);
}

void daemon_rescue_free(struct daemon *daemon)
{
    auto_free struct rescue *rescue = TAKE(daemon->rescue);

    if (!rescue)
        return;
    rescue_close(rescue->archive);
    free(rescue->path);
}

int daemon_rescue_restore(struct daemon *daemon, struct why *why)
{
    struct rescue *rescue = daemon->rescue;
    struct state *state = daemon->state;
    json_auto_t *description = NULL;
    int rc = read_description(rescue, &description)
                 ?: state_imitate(state, description, daemon->settings.origin, &rescue->why)
                 ?: state_set_rescued(state, rescue_name(rescue->archive), &rescue->why)
                 ?: stage_restore(state->path, state->data,
                                  &(struct cache_stream){read_bytes, rescue}, &rescue->why);

    return rc ? why_set(why, rc, "cannot deliver %s: %s%s", rescue->path, rescue->why.text,
                        rc == -ENOSPC ? "; give --state-root a place with more room" : "")
              : 0;
}

void daemon_rescue_settle(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;

    if (!rescue || !rescue->path)
        return;
    const bool delivered = !stage_unflushed(daemon->stage).entries;
    const int64_t deadline = clock_now() + (delivered ? REMOVAL_TIMEOUT : END_TIMEOUT);
    pthread_mutex_lock(&rescue->lock);
    if (rescue->phase == PHASE_OPEN)
        rescue->phase = PHASE_ENDING;
    pthread_cond_broadcast(&rescue->changed);
    while (rescue->phase == PHASE_ENDING && clock_now() < deadline)
        condition_wait(&rescue->changed, &rescue->lock, deadline);
    pthread_mutex_unlock(&rescue->lock);
}

const char *daemon_rescue_path(const struct daemon *daemon)
{
    return daemon->rescue ? daemon->rescue->path : NULL;
}

bool daemon_rescue_failed(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;

    if (!rescue)
        return false;
    pthread_mutex_lock(&rescue->lock);
    bool failed = rescue->phase == PHASE_FAILED;
    pthread_mutex_unlock(&rescue->lock);
    return failed;
}
