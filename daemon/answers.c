/* The control requests. Times are nanoseconds, and a missing "timeout" is for ever. A request that
 * waits for a barrier sends {"progress": {"left", "total"}} and replies with an outcome
 * (outcome.h).
 */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#include "daemon/control/control.h"
#include "daemon/internal.h"
#include "daemon/mounts/mounts.h"
#include "origin/origin.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/process.h"
#include "util/site.h"
#include "util/text.h"

static json_t *refuse(const char *text)
{
    return json_pack("{so}", "error", text_json(text));
}

static int64_t timeout_of(const json_t *request)
{
    return json_object_get(request, "timeout") ? message_number(request, "timeout") : FOREVER;
}

static char *path_of(const json_t *request)
{
    return message_text(request, "path") ?: must(strdup(""));
}

/* Returns whether the client still waits. It gives up by closing its side. */
static bool tell_progress(const struct connection *connection, struct stage_amount left,
                          struct stage_amount total)
{
    struct pollfd peer = {connection->fd, POLLRDHUP | POLLOUT};

    poll(&peer, 1, 0);
    if (peer.revents == POLLOUT)
        control_write(connection->fd,
                      json_pack("{s{soso}}", "progress", "left", outcome_amount(left), "total",
                                outcome_amount(total)));
    return !(peer.revents & ~POLLOUT);
}

static void owe_reply(struct connection *connection)
{
    pthread_mutex_lock(&connection->daemon->lock);
    connection->daemon->owed++;
    connection->owed = true;
    pthread_mutex_unlock(&connection->daemon->lock);
}

static bool closing(struct daemon *daemon)
{
    pthread_mutex_lock(&daemon->lock);
    bool result = daemon->closing;
    pthread_mutex_unlock(&daemon->lock);
    return result;
}

static json_t *await_barrier(const struct connection *connection, struct barrier *barrier,
                             int64_t timeout)
{
    int64_t deadline = clock_after(clock_now(), timeout);
    struct stage_amount left, total;

    for (int64_t span = timeout;;) {
        if (barrier_wait(barrier, span < DAEMON_TICK ? span : DAEMON_TICK, &left, &total))
            break;
        span = deadline - clock_now();
        if (span <= 0 || closing(connection->daemon) || !tell_progress(connection, left, total))
            break;
    }
    return daemon_add_identity(connection->daemon, barrier_finish(barrier));
}

static json_t *answer_status(struct connection *connection, const json_t *request)
{
    return daemon_status(connection->daemon, connection->user);
}

static json_t *answer_pending(struct connection *connection, const json_t *request)
{
    return json_pack("{so}", "pending",
                     stage_pending_for(connection->daemon->stage, connection->user));
}

/* "path" and "directory"; the reply has "words". */
static json_t *answer_rules(struct connection *connection, const json_t *request)
{
    auto_free char *path = path_of(request);
    bool directory = json_is_true(json_object_get(request, "directory"));

    return json_pack("{so}", "words", rules_explain(connection->daemon->rules, path, directory));
}

static int set_logging(const struct daemon *daemon, const json_t *request, struct why *why)
{
    auto_free char *name = message_text(request, "log_level"), *sink = message_text(request, "log");
    auto_free char *resolved = NULL;
    enum log_level level = log_get_level();
    int rc = name ? log_parse_level(name, &level, why) : 0;

    if (!rc && sink && *sink == '/' && !path_resolve(sink, &resolved) &&
        path_within(resolved + 1, daemon->settings.mountpoint + 1))
        return why_set(why, -EDEADLK, "the log %s lies in the mount; put it elsewhere", sink);
    if (!rc && sink)
        rc = log_set_sink(sink, why);
    if (!rc)
        log_set_level(level);
    return rc;
}

/* Any of "max_ops", "max_bandwidth", "log_level" and "log". The reply has all four, and a
 * limit there may be lower, by the site's ceiling. */
static json_t *answer_set(struct connection *connection, const json_t *request)
{
    struct daemon *daemon = connection->daemon;
    struct origin_options *limits = &daemon->settings.remote;
    struct why why;

    if (message_number(request, "max_ops") < 0 || message_number(request, "max_bandwidth") < 0)
        return refuse("a limit cannot be negative");
    if (set_logging(daemon, request, &why) < 0)
        return refuse(why.text);
    auto_free char *sink = log_get_sink();
    uint64_t ops = message_number(request, "max_ops");
    uint64_t bandwidth = message_number(request, "max_bandwidth");
    site_lower(CEILING_OPS, NULL, &ops);
    site_lower(CEILING_BANDWIDTH, NULL, &bandwidth);
    pthread_mutex_lock(&daemon->lock);
    if (json_object_get(request, "max_ops"))
        limits->max_ops = ops;
    if (json_object_get(request, "max_bandwidth"))
        limits->max_bandwidth = bandwidth;
    traffic_limit(daemon->origin->traffic, limits->max_ops, limits->max_bandwidth);
    json_t *reply = json_pack("{sIsIssso}", "max_ops", (json_int_t)limits->max_ops, "max_bandwidth",
                              (json_int_t)limits->max_bandwidth, "log_level",
                              log_level_name(log_get_level()), "log", text_json(sink));
    pthread_mutex_unlock(&daemon->lock);
    return reply;
}

struct sync {
    struct connection *connection;
    int64_t deadline;
    bool persist;
};

static json_t *sync_path(void *context, const char *path)
{
    const struct sync *sync = context;
    struct barrier *barrier =
        stage_sync_for(sync->connection->daemon->stage, sync->connection->user, path);
    int64_t left = sync->deadline == FOREVER ? FOREVER : sync->deadline - clock_now();

    return await_barrier(sync->connection, barrier, left > 0 ? left : 0);
}

static bool sync_goes_on(void *context, const json_t *outcome)
{
    const struct sync *sync = context;

    return sync->persist && clock_now() < sync->deadline;
}

/* "path", "timeout", and "persist" to go on through errors that may pass. */
static json_t *answer_sync(struct connection *connection, const json_t *request)
{
    auto_free char *path = path_of(request);
    struct sync sync = {connection, clock_after(clock_now(), timeout_of(request)),
                        json_is_true(json_object_get(request, "persist"))};

    owe_reply(connection);
    return outage_outlast(path, &(struct outage_rounds){sync_path, sync_goes_on}, &sync);
}

/* The job has been told to end. With "rescue", the last flush may be cut short, and its outcome
 * then has "rescue": the client must start a recovery that makes an archive. */
static json_t *answer_hurry(struct connection *connection, const json_t *request)
{
    struct daemon *daemon = connection->daemon;

    pthread_mutex_lock(&daemon->lock);
    daemon->handover.asked |= json_is_true(json_object_get(request, "rescue"));
    pthread_mutex_unlock(&daemon->lock);
    daemon_persist(daemon);
    daemon_stand_by(daemon);
    daemon_flush_closed(daemon);
    return json_object();
}

/* Keeps the daemon from exiting before this connection has asked it to stop, or has closed. */
static json_t *answer_hold(struct connection *connection, const json_t *request)
{
    struct daemon *daemon = connection->daemon;

    pthread_mutex_lock(&daemon->lock);
    daemon->waiters += !connection->waiter;
    connection->waiter = true;
    pthread_mutex_unlock(&daemon->lock);
    return json_object();
}

/* Ends the daemon, whether or not its last flush succeeds within "timeout". A client that closes
 * only its sending side cuts that flush short, and still gets the outcome. */
static json_t *answer_stop(struct connection *connection, const json_t *request)
{
    struct daemon *daemon = connection->daemon;
    struct pollfd peer = {connection->fd, POLLRDHUP};
    json_t *outcome = NULL;

    json_decref(answer_hold(connection, request));
    daemon_stop(daemon, timeout_of(request));
    for (;;) {
        int64_t tick = clock_now() + DAEMON_TICK;
        pthread_mutex_lock(&daemon->lock);
        while (!daemon->outcome && clock_now() < tick)
            condition_wait(&daemon->changed, &daemon->lock, tick);
        struct stage_amount left = daemon->left, total = daemon->total;
        outcome = json_deep_copy(daemon->outcome);
        pthread_mutex_unlock(&daemon->lock);
        if (outcome)
            return outcome;
        if (tell_progress(connection, left, total))
            continue;
        if (poll(&peer, 1, 0) > 0 && peer.revents & POLLHUP)
            return refuse("the client has left");
        daemon_stop(daemon, 0);
    }
}

/* The client, or with "parent" that, becomes a task's root. "inherited" lists inode numbers. The
 * reply has "ending" if the mount is going away instead. */
static json_t *answer_begin(struct connection *connection, const json_t *request)
{
    struct daemon *daemon = connection->daemon;
    const json_t *list = json_object_get(request, "inherited");
    size_t count = json_array_size(list);
    auto_free uint64_t *inherited = must(calloc(count + 1, sizeof *inherited));

    if (connection->task)
        return refuse("this connection has a task already");
    pid_t root = json_is_true(json_object_get(request, "parent"))
                     ? process_own_parent(connection->pid)
                     : connection->pid;
    if (root < 0)
        return refuse("the process that started stagefs is gone, or is another user's");
    for (size_t i = 0; i < count; i++)
        inherited[i] = json_integer_value(json_array_get(list, i));
    pthread_mutex_lock(&daemon->lock);
    bool ending = daemon->ending;
    daemon->tasks += !ending;
    pthread_mutex_unlock(&daemon->lock);
    if (!ending)
        connection->task =
            stage_task_begin_for(daemon->stage, connection->user, root, inherited, count);
    return json_pack("{sb}", "ending", ending);
}

/* The task's barrier, with "timeout". */
static json_t *answer_end(struct connection *connection, const json_t *request)
{
    struct daemon *daemon = connection->daemon;

    if (!connection->task)
        return refuse("this connection has no task");
    owe_reply(connection);
    json_t *outcome =
        await_barrier(connection, stage_task_end(TAKE(connection->task)), timeout_of(request));
    pthread_mutex_lock(&daemon->lock);
    bool last = !--daemon->tasks;
    daemon->last_task = clock_now();
    pthread_mutex_unlock(&daemon->lock);
    if (last && daemon->launch.role == ROLE_DEMAND)
        eventfd_write(daemon->wake, 1);
    return outcome;
}

/* The client's task sees the origin afresh, as if it began now. */
static json_t *answer_renew(struct connection *connection, const json_t *request)
{
    stage_task_renew(connection->daemon->stage, connection->pid);
    return json_object();
}

/* "path"; the reply has "bytes". */
static json_t *answer_prefetch(struct connection *connection, const json_t *request)
{
    auto_free char *path = path_of(request);
    uint64_t bytes = 0;
    struct why why;

    if (stage_prefetch(connection->daemon->stage, path, &bytes, &why) < 0)
        return refuse(why.text);
    return json_pack("{sI}", "bytes", (json_int_t)bytes);
}

/* "path"; the reply has "entries" and "bytes". */
static json_t *answer_evict(struct connection *connection, const json_t *request)
{
    auto_free char *path = path_of(request);
    struct stage_amount dropped = {0};
    int rc = stage_evict(connection->daemon->stage, path, &dropped);

    /* What the stage has never heard of is not cached. */
    return rc < 0 && rc != -ENOENT ? refuse(strerror(-rc)) : outcome_amount(dropped);
}

static const struct {
    const char *name;
    json_t *(*answer)(struct connection *connection, const json_t *request);
    bool for_users; /* of a shared mount */
} answers[] = {
    {"status", answer_status, true},
    {"pending", answer_pending, true},
    {"set", answer_set},
    {"sync", answer_sync, true},
    {"hold", answer_hold},
    {"stop", answer_stop},
    {"begin", answer_begin, true},
    {"end", answer_end, true},
    {"prefetch", answer_prefetch},
    {"evict", answer_evict},
    {"rules", answer_rules},
    {"hurry", answer_hurry},
    {"renew", answer_renew, true},
};

json_t *answer(struct connection *connection, const json_t *request)
{
    const char *name = json_string_value(json_object_get(request, "request"));

    for (size_t i = 0; name && i < COUNT(answers); i++) {
        if (strcmp(name, answers[i].name) != 0)
            continue;
        if (connection->user != ALL_USERS && !answers[i].for_users)
            return refuse("permission denied: on a shared mount only root may do that; users have "
                          "exec, sync, status and pending");
        return must(answers[i].answer(connection, request));
    }
    return refuse("the daemon (version " STAGEFS_VERSION ") does not know this request; use the "
                  "stagefs that started it");
}

void answer_sent(struct connection *connection)
{
    struct daemon *daemon = connection->daemon;

    if (!connection->owed)
        return;
    pthread_mutex_lock(&daemon->lock);
    connection->owed = false;
    daemon->owed--;
    pthread_cond_broadcast(&daemon->changed);
    pthread_mutex_unlock(&daemon->lock);
}

void answer_hangup(struct connection *connection)
{
    struct daemon *daemon = connection->daemon;

    /* The flushes of a task whose `exec` was killed go on with nobody waiting. */
    if (connection->task)
        json_decref(answer_end(connection, NULL));
    answer_sent(connection);
    pthread_mutex_lock(&daemon->lock);
    daemon->waiters -= connection->waiter;
    pthread_cond_broadcast(&daemon->changed);
    pthread_mutex_unlock(&daemon->lock);
}
