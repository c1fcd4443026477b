#include "cli/flush.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "daemon/control/control.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/units.h"

#define BAR_WIDTH 30
/* A thread that is stuck at the origin can keep a daemon from exiting. */
#define EXIT_TIMEOUT_MS 2000
/* A working daemon reports several times a second, so past a timeout this means a stopped one. */
#define SILENCE_TIMEOUT (10 * SECOND)
/* For the bar, a change weighs as much as this many bytes. */
#define ENTRY_WEIGHT (64 * KIB)

static void (*each_tick)(void);
static bool drawn;

static double weight(const json_t *amount)
{
    return (double)message_number(amount, "bytes") +
           (double)message_number(amount, "entries") * ENTRY_WEIGHT;
}

static void erase(void)
{
    if (drawn)
        fputs("\r\033[K", stderr);
    drawn = false;
}

static void show(const json_t *progress)
{
    static const char full[BAR_WIDTH + 1] = "##############################";
    const json_t *left = json_object_get(progress, "left");
    double total = weight(json_object_get(progress, "total"));
    double done = total > weight(left) ? 1 - weight(left) / total : 0;

    if (each_tick) {
        erase();
        each_tick();
    }
    if (!isatty(STDERR_FILENO))
        return;
    fprintf(stderr, "\rflushing [%-*.*s] %3d%%, %s left\033[K", BAR_WIDTH, (int)(done * BAR_WIDTH),
            full, (int)(done * 100), outcome_describe(left).text);
    drawn = true;
}

json_t *flush_request(const char *name, int64_t timeout)
{
    return must(json_pack("{sssI}", "request", name, "timeout", (json_int_t)timeout));
}

int flush_await(int control, json_t *request, void (*tick)(void), json_t **outcome, struct why *why)
{
    if (json_object_get(request, "timeout"))
        control_set_timeout(control,
                            clock_after(message_number(request, "timeout"), SILENCE_TIMEOUT));
    each_tick = tick;
    int rc = control_call(control, request, show, outcome, why);
    erase();
    return rc;
}

int flush_stop(int control, int64_t timeout, void (*tick)(void), json_t **outcome, struct why *why)
{
    struct ucred peer = {0};
    socklen_t size = sizeof peer;

    getsockopt(control, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    auto_close int process = (int)syscall(SYS_pidfd_open, peer.pid, 0);
    int rc = flush_await(control, flush_request("stop", timeout), tick, outcome, why);
    close(control);
    /* Until it is gone it holds the origin, which the caller may unmount next. */
    if (process >= 0)
        poll(&(struct pollfd){process, POLLIN}, 1, EXIT_TIMEOUT_MS);
    return rc;
}

bool flush_report(int rc, const json_t *outcome, const char *state, const struct why *why)
{
    if (rc == -EPIPE)
        log_error("%s; to finish its flush, %s", why->text, advice_recover(state).text);
    else if (rc < 0)
        log_error("%s", why->text);
    else
        outcome_report(outcome);
    return !rc && outcome_ok(outcome);
}
