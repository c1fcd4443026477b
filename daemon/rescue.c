/* A recovery that delivers from a rescue archive. This node's state is only a working copy, which
 * state_rescued() keeps from being flushed.
 */
#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/control/control.h"
#include "daemon/keeping.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/text.h"
#include "util/units.h"

#define FEW_CHANGES 8
#define MANY_CHANGES 500
#define LARGE_FILE (16 * MIB)
#define LARGEST_DESCRIPTION (16 * MIB)

void daemon_rescue_configure(struct daemon *daemon, struct stage_config *config)
{
    const bool archived = daemon->rescue || daemon->launch.rescue;

    if (!archived && !daemon->rescue_dir)
        return;
    config->journal = (struct stage_journal){keeping_await_commit, keeping_of(daemon),
                                             daemon_rescue_path(daemon) != NULL};
    daemon->rescue->phase = archived ? PHASE_OPEN : PHASE_WITHOUT;
    standby_take(daemon);
    if (!archived)
        standby_remove(daemon, TAKE(daemon->rescue->outranked));
}

static int read_bytes(void *context, void *bytes, size_t size)
{
    struct rescue *rescue = context;

    return rescue_read(rescue->archive, bytes, size, &rescue->why);
}

static int let_go(struct daemon *daemon)
{
    struct rescue *rescue = daemon->rescue;

    if (!stage_unflushed(daemon->stage).entries)
        return rescue_finish(TAKE(rescue->archive), &rescue->why);
    json_auto_t *status = stage_status(daemon->stage);
    int rc = keeping_commit(daemon, UINT64_MAX, true);
    return rc || message_number(status, "flushing") ? rc
                                                    : rescue_release(rescue->archive, &rescue->why);
}

static void *keep_committing(void *argument)
{
    struct daemon *daemon = argument;
    int rc;

    while (!(rc = keeping_serve(daemon, UINT64_MAX)))
        ;
    rc = rc < 0 ? rc : let_go(daemon);
    if (rc)
        log_error("%s", daemon->rescue->why.text);
    keeping_enter(daemon->rescue, rc ? PHASE_FAILED : PHASE_ENDED);
    return NULL;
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

    stage_remove_local(daemon->stage);
    int rc = keeping_begin(daemon)
                 ?: state_set_rescued(daemon->state, rescue_name(rescue->archive), &rescue->why);
    if (rc && rescue->archive)
        rescue_abandon(TAKE(rescue->archive));
    return rc;
}

/* The quota may have room for only one archive. */
static int write_draft_somehow(struct daemon *daemon)
{
    int rc = write_draft(daemon);

    if (!daemon->rescue->outranked || (rc != -EDQUOT && rc != -ENOSPC))
        return rc;
    standby_remove(daemon, TAKE(daemon->rescue->outranked));
    return write_draft(daemon);
}

static int make_archive(struct daemon *daemon, struct why *why)
{
    struct rescue *rescue = daemon->rescue;
    bool wanted = daemon->rescue_dir && !stage_outlived(daemon->stage) &&
                  daemon_rescue_helps(stage_unflushed(daemon->stage));

    if (!wanted || write_draft_somehow(daemon) < 0) {
        if (wanted)
            log_warning("there is no rescue archive: %s; flushing goes on", rescue->why.text);
        standby_remove(daemon, TAKE(rescue->outranked));
        stage_end_journal(daemon->stage);
        keeping_enter(rescue, PHASE_WITHOUT);
        return 0;
    }
    const char *name = rescue_name(rescue->archive);
    rescue->path = rescue_path(daemon->rescue_dir, name);
    int rc = rescue_publish(daemon->rescue_dir, name, why);
    if (rc)
        return why_set(why, rc, "%s; %s", why->text, advice_recover(daemon->state->path).text);
    standby_remove(daemon, TAKE(rescue->outranked));
    json_auto_t *left = outcome_amount(rescue->left);
    log_warning("%s are safe in %s; delivering them", outcome_describe(left).text, rescue->path);
    log_warning("if that is cut short, %s", advice_deliver(daemon->origin->name).text);
    return 0;
}

int daemon_rescue_start(struct daemon *daemon, struct why *why)
{
    struct rescue *rescue = daemon->rescue;
    pthread_t thread;

    if (!rescue)
        return 0;
    if (rescue->archive) {
        rescue->left = stage_unflushed(daemon->stage);
        json_auto_t *left = outcome_amount(rescue->left);
        log_warning("delivering %s that an earlier job left in %s", outcome_describe(left).text,
                    rescue->path);
    }
    int rc = daemon->launch.rescue && !rescue->archive ? make_archive(daemon, why) : 0;
    if (rc || !rescue->archive)
        return rc;
    if ((rc = thread_start(&thread, "rescue", keep_committing, daemon)))
        return why_set(why, rc, "cannot start a thread: %s; raise 'ulimit -u'", strerror(-rc));
    pthread_detach(thread);
    return 0;
}

int daemon_rescue_take(struct daemon *daemon, const char *name, struct why *why)
{
    struct rescue *rescue = keeping_of(daemon);
    const int64_t timeout = daemon->launch.timeout;
    int rc = rescue_take(daemon->rescue_dir, name, 0, &rescue->archive, why);

    rescue->path = rescue_path(daemon->rescue_dir, name);
    if (rc == -EBUSY && timeout) {
        log_warning("waiting for the process that has been delivering %s", rescue->path);
        rc = rescue_take(daemon->rescue_dir, name, clock_after(clock_now(), timeout),
                         &rescue->archive, why);
    }
    if (rc != -EUCLEAN)
        return rc;
    auto_free char *origin = advice_quote(daemon->settings.origin);
    auto_free char *path = advice_quote(rescue->path);
    return why_set(why, rc,
                   "%s; it is left as it is: save what can be read of it with 'stagefs recover "
                   "--copy-to DIR %s', then keep it aside with 'mv %s DIR', so that jobs can start",
                   why->text, origin, path);
}

int daemon_rescue_peek(struct daemon *daemon, const char *name, struct why *why)
{
    struct rescue *rescue = keeping_of(daemon);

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

    /* What precedes the damage is worth a copy. */
    if (rc && rescue_met_damage(rescue->archive) && state_used(state))
        return 0;
    return rc ? why_set(why, rc, "cannot deliver %s: %s%s", rescue->path, rescue->why.text,
                        rc == -ENOSPC ? "; give --state-root a place with more room" : "")
              : 0;
}

void daemon_rescue_settle(struct daemon *daemon)
{
    if (daemon->rescue)
        keeping_end(daemon);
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
