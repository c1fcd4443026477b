/* stagefs status: what a mount holds, what it waits for, and what it has saved the origin. */
#include <stdio.h>
#include <string.h>

#include "cli/archives.h"
#include "cli/commands.h"
#include "cli/inquiry.h"
#include "cli/metrics.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

#define ROW "  %-10s "
#define CLEAR_SCREEN "\033[H\033[J"
#define TROUBLES_SHOWN 10

struct view {
    const char *path;
    bool json, prometheus, watch;
    int64_t interval;
    json_t *before; /* the last round's statuses, under --watch */
    double elapsed; /* seconds since then */
};

static const char *entries(double count)
{
    return count == 1 ? "entry" : "entries";
}

static void print_identity(const json_t *status)
{
    auto_free char *mountpoint = reply_text(status, "mountpoint");
    auto_free char *origin = reply_text(status, "origin"), *state = reply_text(status, "state");
    auto_free char *host = reply_text(status, "host"), *io = reply_text(status, "io");
    auto_free char *reason = reply_text(status, "io_reason"), *log = reply_text(status, "log");
    auto_free char *level = reply_text(status, "log_level");

    printf("%s\n" ROW "%s\n" ROW "%s\n", mountpoint, "origin", origin, "state", state);
    printf(ROW "pid %.0f on %s\n", "daemon", reply_number(status, "pid"), host);
    printf(ROW "%s%s%s\n", "I/O", io, *reason ? ": " : "", reason);
    printf(ROW "%s, at level %s\n", "log", log, level);
    auto_free char *archive = reply_text(status, "archive");
    if (*archive)
        printf(ROW "%s\n", "delivers", archive);
}

static void print_contents(const json_t *status)
{
    double known = reply_number(status, "cache.entries");
    double pending = reply_number(status, "pending.entries");
    double local = reply_number(status, "local.entries");

    printf(ROW "%s of %s; %.0f %s in %s of metadata\n", "cache",
           reply_size(status, "cache.used").text, reply_size(status, "cache.limit").text, known,
           entries(known), reply_size(status, "cache.metadata").text);
    if (pending)
        printf(ROW "%.0f %s (%s), the oldest for %s\n", "pending", pending, entries(pending),
               reply_size(status, "pending.bytes").text, reply_age(status, "pending.oldest").text);
    else
        printf(ROW "nothing\n", "pending");
    if (local)
        printf(ROW "%.0f %s (%s), never flushed\n", "local", local, entries(local),
               reply_size(status, "local.bytes").text);
    printf(ROW "%.0f flushing, %.0f fetching, %.0f open, %.0f under exec\n", "now",
           reply_number(status, "flushing"), reply_number(status, "fetching"),
           reply_number(status, "open_files"), reply_number(status, "tasks"));
}

static void print_traffic(const json_t *status)
{
    double max_ops = reply_number(status, "sent.max_ops");

    printf(ROW "%.0f served, %.0f sent to the origin (changes: %.0f)\n", "requests",
           reply_number(status, "absorbed.total"), reply_number(status, "sent.total"),
           reply_number(status, "sent.changes"));
    printf(ROW "%s fetched, %s flushed\n", "data", reply_size(status, "sent.bytes_read").text,
           reply_size(status, "sent.bytes_written").text);
    if (json_object_get(status, "input_cache"))
        printf(ROW "%s of %s in the input cache; hits: %.0f (%s), misses: %.0f\n", "inputs",
               reply_size(status, "input_cache.used").text,
               reply_size(status, "input_cache.limit").text,
               reply_number(status, "input_cache.hits"),
               reply_size(status, "input_cache.bytes_served").text,
               reply_number(status, "input_cache.misses"));
    if (max_ops)
        printf(ROW "%.0f requests a second\n", "limit", max_ops);
    if (reply_number(status, "sent.max_bandwidth"))
        printf(ROW "%s a second\n", "limit", reply_size(status, "sent.max_bandwidth").text);
}

static double rate(const json_t *status, const json_t *before, const char *path, double elapsed)
{
    double growth = reply_number(status, path) - reply_number(before, path);

    return growth > 0 ? growth / elapsed : 0;
}

static void print_rates(const json_t *status, const struct view *view)
{
    for (size_t i = 0; i < json_array_size(view->before); i++) {
        const json_t *before = json_array_get(view->before, i);
        if (json_equal(json_object_get(before, "pid"), json_object_get(status, "pid")))
            printf(ROW "%.0f served, %.0f sent; %s fetched, %s flushed\n", "per second",
                   rate(status, before, "absorbed.total", view->elapsed),
                   rate(status, before, "sent.total", view->elapsed),
                   units_size(rate(status, before, "sent.bytes_read", view->elapsed)).text,
                   units_size(rate(status, before, "sent.bytes_written", view->elapsed)).text);
    }
}

static void print_troubles(const json_t *status, const char *key, const char *label)
{
    const json_t *list = json_object_get(status, key);
    double count = reply_number(json_object_get(status, "counts"), key);
    size_t shown = 0;

    for (; shown < json_array_size(list) && shown < TROUBLES_SHOWN; shown++) {
        const json_t *trouble = json_array_get(list, shown);
        auto_free char *path = reply_text(trouble, "path"), *error = reply_text(trouble, "error");
        auto_free char *operation = reply_text(trouble, "operation");
        printf(ROW "%s: %s", label, *path ? path : ".", *error ? error : operation);
        if (json_object_get(trouble, "age"))
            printf(" (for %s)", reply_age(trouble, "age").text);
        putchar('\n');
    }
    if (count > (double)shown)
        printf(ROW "and %.0f more\n", label, count - (double)shown);
}

static void print_packs(const json_t *status)
{
    const json_t *trees = json_object_get(status, "packs");
    auto_free char *origin = reply_text(status, "origin");

    for (size_t i = 0; i < json_array_size(trees); i++) {
        const json_t *tree = json_array_get(trees, i);
        auto_free char *path = message_text(tree, "path");
        auto_free char *there = *path ? text_format("%s/%s", origin, path) : must(strdup(origin));
        auto_free char *shown = reply_text(tree, "path"), *quoted = advice_quote(there);

        if (json_is_true(json_object_get(tree, "merge")))
            printf(ROW
                   "%s has %.0f, and each slows its readers; merge them with: stagefs pack %s\n",
                   "packs", *shown ? shown : ".", reply_number(tree, "packs"), quoted);
    }
}

static void print_status(const json_t *status, const struct view *view)
{
    print_identity(status);
    print_contents(status);
    print_traffic(status);
    print_rates(status, view);
    print_packs(status);
    print_troubles(status, "failed", "failed");
    print_troubles(status, "stuck", "stuck");
    print_troubles(status, "conflicts", "conflict");
    print_troubles(status, "withheld", "withheld");
}

/* Adds the rescue archives of the origin at `path`, and returns whether all could be read. */
static bool gather_archives(const struct view *view, json_t *statuses)
{
    return !view->path || archives_describe(view->path, statuses);
}

/* Returns whether every daemon answered. */
static bool gather(const struct view *view, json_t *statuses)
{
    json_auto_t *mounts = NULL;
    bool complete = true;
    struct why why;

    if (inquiry_mounts(view->path, &mounts, &why) < 0)
        return gather_archives(view, statuses) && (json_array_size(statuses) || !fail(&why));
    for (size_t i = 0; i < json_array_size(mounts); i++) {
        json_t *mount = json_array_get(mounts, i), *status;
        if (!inquiry_ask(mount, json_pack("{ss}", "request", "status"), &status, &why)) {
            json_object_set(status, "state", json_object_get(mount, "state"));
            json_array_append_new(statuses, status);
        } else {
            complete = !fail(&why);
        }
    }
    /* A live mount has delivered those that were there, and its origin may hang. */
    return (json_array_size(statuses) || gather_archives(view, statuses)) && complete;
}

static void show(const struct view *view, const json_t *statuses)
{
    bool redraw = view->watch && !view->json && isatty(STDOUT_FILENO);

    if (redraw && json_array_size(statuses))
        fputs(CLEAR_SCREEN, stdout);
    for (size_t i = 0; i < json_array_size(statuses); i++) {
        if (view->json) {
            print_json(json_array_get(statuses, i));
            continue;
        }
        if (i || (view->before && !redraw))
            putchar('\n');
        if (json_object_get(json_array_get(statuses, i), "pid"))
            print_status(json_array_get(statuses, i), view);
        else
            archives_print(json_array_get(statuses, i));
    }
}

/* Under --watch, goes on for as long as any daemon answers. */
static int report(struct view *view)
{
    json_auto_t *before = NULL;

    for (int64_t last = clock_now();;) {
        json_auto_t *statuses = must(json_array());
        bool complete = gather(view, statuses);
        int64_t now = clock_now();

        view->elapsed = (double)(now - last) / SECOND;
        show(view, statuses);
        if (!view->watch)
            return complete ? EXIT_SUCCESS : EXIT_FAILURE;
        if (!json_array_size(statuses) || fflush(stdout))
            return EXIT_FAILURE;
        json_decref(before);
        view->before = before = TAKE(statuses);
        last = now;
        struct timespec pause = clock_to_timespec(view->interval);
        nanosleep(&pause, NULL);
    }
}

static int report_metrics(const char *path)
{
    json_auto_t *mounts = path ? NULL : inquiry_all();
    struct why why;

    if (path && inquiry_mounts(path, &mounts, &why) < 0)
        return fail(&why);
    metrics_print(mounts);
    return EXIT_SUCCESS;
}

int command_status(int argc, char **argv)
{
    struct view view = {.interval = 2 * SECOND};
    const struct flag flags[] = {
        FLAG_SWITCH("json", &view.json, "Print one line of JSON for each mount"),
        FLAG_SWITCH("prometheus", &view.prometheus,
                    "Print metrics; without MOUNTPOINT, for all mounts"),
        FLAG_SWITCH("watch", &view.watch, "Repeat, with rates, until interrupted"),
        FLAG_DURATION("interval", &view.interval, "How often --watch repeats (2s)"),
        {0}};
    const struct usage usage = {
        "status [options] [MOUNTPOINT | ORIGIN]",
        "Shows a mount's cache, what is pending, stuck or failed, and the requests that it has\n"
        "served and sent. Without MOUNTPOINT it shows the mount that holds the current\n"
        "directory, or else all of yours on this node. A state directory names its mount too.\n"
        "Where nothing on this node has mounted ORIGIN, it shows your rescue archives there.",
        flags, 0, 1};

    view.path = options_parse(&usage, argc, argv)[0];
    if (view.prometheus && (view.json || view.watch))
        usage_error(&usage, "--prometheus goes with neither --json nor --watch");
    if (view.interval < 10 * MILLISECOND)
        usage_error(&usage, "--interval must be at least 10ms");
    return view.prometheus ? report_metrics(view.path) : report(&view);
}
