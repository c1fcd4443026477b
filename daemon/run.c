/* The main thread: it sleeps until the daemon is to end, then flushes, unmounts and lets go. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>

#include "cache/input/input.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "daemon/internal.h"
#include "daemon/state/state.h"
#include "origin/packed/packed.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/setting.h"
#include "util/text.h"
#include "util/trace.h"

#define LONGEST_LINGER (3600 * SECOND)
/* However short its linger, a mount on demand waits for the task that asked for it. */
#define FIRST_TASK_TIMEOUT (30 * SECOND)
/* A detached mount may still have writers; they get this many further barriers. */
#define LAST_ROUNDS 3
/* The kernel reports a close some time after it happened. If it takes longer, the state is kept. */
#define RELEASE_TIMEOUT (2 * SECOND)
#define RELEASE_PAUSE_US 2000
/* For a client that has stopped reading. */
#define WAITER_TIMEOUT (10 * SECOND)
#define STRAY_LOOKUPS 10 /* of shells and version managers, for their own settings */

void daemon_stop(struct daemon *daemon, int64_t timeout)
{
    int64_t deadline = clock_after(clock_now(), timeout);

    pthread_mutex_lock(&daemon->lock);
    daemon->stop = true;
    if (deadline < daemon->deadline)
        daemon->deadline = deadline;
    pthread_mutex_unlock(&daemon->lock);
    eventfd_write(daemon->wake, 1);
}

void daemon_persist(struct daemon *daemon)
{
    pthread_mutex_lock(&daemon->lock);
    daemon->persist = true;
    pthread_mutex_unlock(&daemon->lock);
}

json_t *daemon_add_identity(const struct daemon *daemon, json_t *message)
{
    json_object_set_new(message, "host", text_json(advice_host()));
    json_object_set_new(message, "state", text_json(daemon->state->path));
    json_object_set_new(message, "mountpoint", text_json(daemon->settings.mountpoint));
    return message;
}

/* Whether a mount's counts show no use of it. */
static bool untouched(const json_t *status)
{
    const json_t *served = json_object_get(status, "absorbed");
    const json_t *by_kind = json_object_get(served, "by_kind");
    const char *const idle[] = {"getattr", "statfs", "access", "getxattr", "forget", "lookup"};
    int64_t rest = message_number(served, "total");

    for (size_t i = 0; i < COUNT(idle); i++)
        rest -= message_number(by_kind, idle[i]);
    return !rest && message_number(by_kind, "lookup") < STRAY_LOOKUPS &&
           !message_number(json_object_get(status, "sent"), "changes");
}

json_t *daemon_status(struct daemon *daemon, uid_t user)
{
    auto_free char *sink = log_get_sink();

    pthread_mutex_lock(&daemon->lock);
    bool ending = daemon->ending;
    pthread_mutex_unlock(&daemon->lock);
    json_t *status = must(
        json_pack("{si sI so so sf sb ss so ss ss}", "pid", getpid(), "uid", (json_int_t)geteuid(),
                  "origin", text_json(daemon->origin->name), "data", text_json(daemon->state->data),
                  "uptime", (double)(clock_now() - daemon->started) / SECOND, "ending", ending,
                  "log_level", log_level_name(log_get_level()), "log", text_json(sink), "io",
                  "none", "io_reason", "a recovery mounts nothing"));
    json_auto_t *stage = stage_status_for(daemon->stage, user);
    json_auto_t *session = daemon->session ? session_status(daemon->session) : json_object();
    json_object_update(status, session);
    json_object_update(status, stage);
    json_object_set_new(status, "untouched", json_boolean(daemon->session && untouched(status)));
    json_object_set_new(status, "packs", packed_status(daemon->origin));
    if (daemon->settings.remote.input_cache)
        json_object_set_new(status, "input_cache",
                            input_cache_json(daemon->settings.remote.input_cache));
    if (daemon_rescue_path(daemon))
        json_object_set_new(status, "archive", text_json(daemon_rescue_path(daemon)));
    return daemon_add_identity(daemon, status);
}

void daemon_remove_state(struct daemon *daemon)
{
    auto_free char *mount_path = path_join(daemon->state->path, LAUNCH_BIND_SOURCE);

    rmdir(mount_path);
    if (daemon->home)
        home_forget(daemon->home, daemon->state->path);
    state_remove(daemon->state);
}

/* Notes and returns the next signal that is waiting, or 0. */
static int next_signal(struct daemon *daemon)
{
    struct signalfd_siginfo info;

    if (read(daemon->signals, &info, sizeof info) != sizeof info)
        return 0;
    daemon->signalled = true;
    if (info.ssi_signo != SIGINT)
        daemon_persist(daemon);
    eventfd_write(daemon->wake, 1);
    return (int)info.ssi_signo;
}

static bool has_launcher(const struct daemon *daemon)
{
    return daemon->launch_socket >= 0;
}

/* Returns true once, when it has. From then on signals are the daemon's own to obey. */
static bool launcher_left(struct daemon *daemon)
{
    if (poll(&(struct pollfd){daemon->launch_socket, POLLIN}, 1, 0) <= 0)
        return false;
    close(TAKE_FD(daemon->launch_socket));
    if (daemon->launch.role == ROLE_RUN)
        daemon_persist(daemon);
    return true;
}

/* A conflict is reported by one barrier only, so one that nobody waits for leaves it to the last.
 */
static void keep_conflicts(struct daemon *daemon, const json_t *outcome)
{
    pthread_mutex_lock(&daemon->lock);
    outcome_add_conflicts(daemon->unreported, outcome);
    pthread_mutex_unlock(&daemon->lock);
}

void daemon_flush_closed(struct daemon *daemon)
{
    json_auto_t *outcome = barrier_finish(stage_sync(daemon->stage, "", BARRIER_CLOSED));

    keep_conflicts(daemon, outcome);
}

/* One barrier, until the deadline. An interrupt from the terminal gives up. */
static json_t *flush_path(void *context, const char *path)
{
    struct daemon *daemon = context;
    struct barrier *barrier = stage_sync(daemon->stage, path, BARRIER_ALL);
    struct stage_amount left, total;

    for (int64_t span = 0; !barrier_wait(barrier, span, &left, &total);) {
        launcher_left(daemon);
        int number = next_signal(daemon);
        bool failed = daemon_rescue_failed(daemon);
        daemon->handing_over |= handover_due(daemon, *path ? daemon->left : left, false);
        pthread_mutex_lock(&daemon->lock);
        if (failed || (number == SIGINT && !has_launcher(daemon)))
            daemon->deadline = 0;
        if (!*path) {
            daemon->left = left;
            daemon->total = total;
        }
        span = daemon->deadline - clock_now();
        pthread_mutex_unlock(&daemon->lock);
        if (span <= 0 || daemon->handing_over)
            break;
        span = span < DAEMON_TICK ? span : DAEMON_TICK;
    }
    return barrier_finish(barrier);
}

/* A mount made on demand leaves once nobody has used it for a while. */
struct idleness {
    int64_t linger, since;
    uint64_t requests;
};

/* Returns when to look again, or 0 once the mount is gone. */
static int64_t leave_if_unused(struct daemon *daemon, struct idleness *idle)
{
    uint64_t requests = session_requests(daemon->session);

    pthread_mutex_lock(&daemon->lock);
    bool used = daemon->tasks, untried = daemon->last_task == daemon->started;
    if (daemon->last_task > idle->since)
        *idle = (struct idleness){daemon->launch.linger, daemon->last_task, requests};
    pthread_mutex_unlock(&daemon->lock);
    if (used)
        return FOREVER;
    if (untried && clock_now() < daemon->started + FIRST_TASK_TIMEOUT)
        return daemon->started + FIRST_TASK_TIMEOUT;
    if (requests != idle->requests)
        *idle = (struct idleness){daemon->launch.linger, clock_now(), requests};
    if (clock_now() < clock_after(idle->since, idle->linger))
        return clock_after(idle->since, idle->linger);

    json_auto_t *outcome = flush_path(daemon, "");
    keep_conflicts(daemon, outcome);
    bool outlived = stage_outlived(daemon->stage);
    pthread_mutex_lock(&daemon->lock);
    /* The lock keeps a new task waiting until it can be told whether the mount is still there. */
    bool gone = outcome_only_conflicts(outcome) && !outlived && !daemon->tasks &&
                !mountpoint_detach(daemon->mount_path, daemon->state->path, false, NULL);
    daemon->ending = gone;
    pthread_mutex_unlock(&daemon->lock);
    idle->since = clock_now();
    idle->requests = session_requests(daemon->session);
    idle->linger = idle->linger < LONGEST_LINGER ? 2 * idle->linger + DAEMON_TICK : idle->linger;
    return gone ? 0 : clock_after(idle->since, idle->linger);
}

static int poll_timeout(int64_t until)
{
    int64_t span = until - clock_now();

    if (until == FOREVER)
        return -1;
    return span <= 0 ? 0 : (int)((span < LONGEST_LINGER ? span : LONGEST_LINGER) / MILLISECOND + 1);
}

static void await_end(struct daemon *daemon)
{
    struct idleness idle = {daemon->launch.linger, clock_now(), 0};
    bool orphaned = false;

    for (;;) {
        pthread_mutex_lock(&daemon->lock);
        bool tasks_first = daemon->launch.role == ROLE_DEMAND && daemon->tasks;
        bool end = daemon->ending = daemon->stop || orphaned ||
                                    (daemon->signalled && !has_launcher(daemon) && !tasks_first);
        pthread_mutex_unlock(&daemon->lock);
        int64_t until = FOREVER;
        if (!end && daemon->launch.role == ROLE_DEMAND)
            until = leave_if_unused(daemon, &idle);
        if (end || !until)
            return;

        struct pollfd events[] = {
            {daemon->wake, POLLIN}, {daemon->signals, POLLIN}, {daemon->launch_socket, POLLIN}};
        eventfd_t count;
        poll(events, COUNT(events), poll_timeout(until));
        eventfd_read(daemon->wake, &count);
        orphaned = launcher_left(daemon);
        if (next_signal(daemon))
            daemon_flush_closed(daemon);
    }
}

static void save_stats(struct daemon *daemon)
{
    if (daemon->stats < 0)
        return;
    json_auto_t *status = daemon_status(daemon, ALL_USERS);
    setting_describe(status, json_string_value(json_object_get(status, "origin")) ?: "");
    json_object_set_new(status, "format", json_string("stagefs-stats"));
    json_object_set_new(status, "version", json_integer(1));
    if (json_dumpfd(status, daemon->stats, JSON_INDENT(2)) < 0 ||
        write(daemon->stats, "\n", 1) < 0 || close(daemon->stats) < 0)
        log_error("cannot write %s: %m", daemon->settings.stats);
}

static void tell_of_outage(const struct daemon *daemon, const json_t *outcome)
{
    const json_t *first = json_array_get(json_object_get(outcome, "failures"), 0);
    auto_free char *path = message_text(first, "path"), *error = message_text(first, "error");

    log_warning("cannot flush %s yet: %s", path && *path ? path : ".", error);
    log_warning("waiting for the origin; 'kill -INT %d' gives up, and keeps the rest in %s",
                getpid(), daemon_rescue_path(daemon) ?: daemon->state->path);
}

/* Whoever has named a deadline wants to go on too. */
static bool waits_for_origin(void *context, const json_t *outcome)
{
    struct daemon *daemon = context;

    pthread_mutex_lock(&daemon->lock);
    bool waits = (daemon->persist || daemon->deadline != FOREVER) &&
                 clock_now() < daemon->deadline && !daemon->handing_over;
    pthread_mutex_unlock(&daemon->lock);
    if (waits && !has_launcher(daemon) && !TAKE_AS(daemon->told_of_outage, true))
        tell_of_outage(daemon, outcome);
    return waits;
}

static json_t *flush_through_outages(struct daemon *daemon)
{
    return outage_outlast("", &(struct outage_rounds){flush_path, waits_for_origin}, daemon);
}

/* Returns whether a writer by passthrough is still there, and so may outlive the daemon. */
static bool writer_stays(struct daemon *daemon)
{
    int64_t deadline = clock_now() + RELEASE_TIMEOUT;

    for (; stage_outlived(daemon->stage); usleep(RELEASE_PAUSE_US))
        if (clock_now() > deadline)
            return true;
    return false;
}

/* A client that is left without its barrier's outcome has to assume a crash. */
static void settle_barriers(struct daemon *daemon)
{
    int64_t deadline = clock_now() + WAITER_TIMEOUT;

    pthread_mutex_lock(&daemon->lock);
    daemon->closing = true;
    while (daemon->owed && clock_now() < deadline)
        condition_wait(&daemon->changed, &daemon->lock, deadline);
    pthread_mutex_unlock(&daemon->lock);
}

static json_t *last_flush(struct daemon *daemon)
{
    /* The first round comes before the unmount, which may uncover the origin itself. */
    json_t *outcome = flush_through_outages(daemon);
    struct why why;

    if (daemon->mount_path &&
        mountpoint_detach(daemon->mount_path, daemon->state->path, true, &why) < 0)
        log_warning("%s", why.text);
    bool outlived = writer_stays(daemon);
    for (int round = 0; round < LAST_ROUNDS; round++) {
        if (!outcome_only_conflicts(outcome) || !stage_unflushed(daemon->stage).entries)
            break;
        keep_conflicts(daemon, outcome);
        json_decref(outcome);
        outcome = flush_through_outages(daemon);
    }
    settle_barriers(daemon);
    json_object_set_new(outcome, "outlived",
                        json_boolean(outlived || stage_outlived(daemon->stage)));
    json_object_set_new(outcome, "writers",
                        writers_find(daemon->stage, daemon->state->identity, daemon->device));
    pthread_mutex_lock(&daemon->lock);
    outcome_add_conflicts(outcome, daemon->unreported);
    pthread_mutex_unlock(&daemon->lock);
    return outcome;
}

int daemon_run(struct daemon *daemon)
{
    await_end(daemon);
    json_t *outcome = daemon_add_identity(daemon, last_flush(daemon));
    struct stage_amount kept = stage_unflushed(daemon->stage);
    const char *archive = daemon_rescue_path(daemon);
    bool hands_over = daemon->handing_over || handover_due(daemon, kept, true);

    daemon_rescue_settle(daemon);
    save_stats(daemon);
    bool unflushed =
        stage_close(daemon->stage) || json_is_true(json_object_get(outcome, "outlived"));
    trace_close();
    json_object_set_new(outcome, "kept",
                        outcome_amount(unflushed ? kept : (struct stage_amount){0}));
    if (unflushed)
        json_object_set_new(outcome, "ok", json_false());
    if (unflushed && archive) {
        json_object_set_new(outcome, "archive", text_json(archive));
        json_object_set_new(outcome, "origin", text_json(daemon->origin->name));
    }
    if (!unflushed || archive)
        daemon_remove_state(daemon);
    if (hands_over)
        outcome_hand_over(outcome, unflushed);
    json_object_set_new(outcome, "ended", json_true());
    json_object_set_new(outcome, "unflushed", json_boolean(unflushed));
    close(daemon->state->lock);

    int64_t deadline = clock_now() + WAITER_TIMEOUT;
    bool ok = outcome_ok(outcome);
    pthread_mutex_lock(&daemon->lock);
    bool alone = !daemon->waiters || !daemon->handover.asked;
    /* A launcher shares our stderr, and reports for itself. */
    if (!has_launcher(daemon) || !daemon->waiters || daemon->settings.log)
        outcome_report(outcome);
    if (alone && outcome_wants_rescue(outcome))
        handover_exec(daemon);
    daemon->outcome = outcome;
    pthread_cond_broadcast(&daemon->changed);
    while (daemon->waiters && clock_now() < deadline)
        condition_wait(&daemon->changed, &daemon->lock, deadline);
    pthread_mutex_unlock(&daemon->lock);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
