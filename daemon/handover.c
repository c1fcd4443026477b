/* When time is short, a mount ends at once, and leaves its state to a recovery that begins with a
 * rescue archive. A recovery takes no calls, so nothing can change after the archive is written.
 */
#include <inttypes.h>
#include <signal.h>
#include <string.h>

#include "daemon/internal.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/text.h"

/* Most last flushes are over by then. */
#define FLUSH_FIRST SECOND
#define PROBE_PAUSE (3 * SECOND)
#define PROBE_TIMEOUT (2 * SECOND)

/* It may hang, and must not keep the main thread from its deadline. */
static void *probe(void *argument)
{
    struct daemon *daemon = argument;
    struct why why;
    int rc = rescue_probe(daemon->rescue_dir, &why);

    if (origin_lasting(rc))
        log_warning("there can be no rescue archive: %s", why.text);
    pthread_mutex_lock(&daemon->lock);
    daemon->handover.probe = !rc ? PROBE_PASSED : origin_lasting(rc) ? PROBE_FAILED : PROBE_NONE;
    daemon->handover.next_probe = clock_now() + PROBE_PAUSE;
    pthread_cond_broadcast(&daemon->changed);
    pthread_mutex_unlock(&daemon->lock);
    return NULL;
}

/* Needs the lock. A client that has not asked for a rescue would not know what to do with one. */
static bool hurried(const struct daemon *daemon)
{
    return daemon->rescue_dir && daemon->session && daemon->ending && daemon->deadline &&
           (daemon->handover.asked || (daemon->signalled && daemon->persist &&
                                       daemon->launch_socket < 0 && !daemon->waiters));
}

bool handover_due(struct daemon *daemon, struct stage_amount left, bool last_chance)
{
    struct handover *handover = &daemon->handover;
    const int64_t now = clock_now();
    pthread_t thread;

    if (!daemon_rescue_helps(left) || stage_outlived(daemon->stage))
        return false;
    pthread_mutex_lock(&daemon->lock);
    const bool wanted = hurried(daemon);
    if (wanted && !handover->next_probe)
        handover->next_probe = now + FLUSH_FIRST;
    if (wanted && handover->probe == PROBE_NONE && (last_chance || now >= handover->next_probe) &&
        !thread_start(&thread, "probe", probe, daemon)) {
        pthread_detach(thread);
        handover->probe = PROBE_RUNNING;
    }
    while (last_chance && handover->probe == PROBE_RUNNING && clock_now() < now + PROBE_TIMEOUT)
        condition_wait(&daemon->changed, &daemon->lock, now + PROBE_TIMEOUT);
    const bool due = wanted && handover->probe == PROBE_PASSED;
    pthread_mutex_unlock(&daemon->lock);
    return due;
}

void handover_exec(struct daemon *daemon)
{
    const struct settings *settings = &daemon->settings;
    auto_free char *sink = log_get_sink();
    auto_free char *log = text_format("--log=%s", sink);
    auto_free char *ops = text_format("--max-ops=%" PRIu64, settings->remote.max_ops);
    auto_free char *rate = text_format("--max-bandwidth=%" PRIu64, settings->remote.max_bandwidth);
    const char *words[] = {"stagefs",
                           "recover",
                           "--rescue",
                           "--persist",
                           "--state",
                           daemon->state->path,
                           "--log-level",
                           log_level_name(log_get_level()),
                           ops,
                           rate,
                           strcmp(sink, "stderr") ? log : NULL,
                           NULL};
    sigset_t interrupt;

    log_finish();
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    pthread_sigmask(SIG_UNBLOCK, &interrupt, NULL);
    execv("/proc/self/exe", (char **)words);
    log_error("cannot start the rescue: %m");
}
