#include "cli/metrics.h"

#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/inquiry.h"
#include "cli/survey.h"
#include "daemon/control/control.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/text.h"

/* A name that ends in _total is a counter. */
static const struct metric {
    const char *name, *path, *help;
} metrics[] = {
    {"cache_used_bytes", "cache.used", "Size of the file bodies on the node"},
    {"cache_limit_bytes", "cache.limit", "The mount's --cache-size"},
    {"cache_unflushed_bytes", "cache.unflushed", "Size of the bodies that cannot be evicted"},
    {"cache_metadata_bytes", "cache.metadata", "Size of the namespace"},
    {"cache_entries", "cache.entries", "Entries in the namespace"},
    {"input_cache_used_bytes", "input_cache.used", "Size of the user's input cache"},
    {"input_cache_limit_bytes", "input_cache.limit", "The mount's --input-cache-size"},
    {"input_cache_hits_total", "input_cache.hits", "Fetches that the input cache answered"},
    {"input_cache_misses_total", "input_cache.misses", "Fetches that it passed to the origin"},
    {"input_cache_served_bytes_total", "input_cache.bytes_served", "Bytes that it gave"},
    {"pending_entries", "pending.entries", "Entries that wait to be flushed"},
    {"pending_bytes", "pending.bytes", "Size of the files that wait to be flushed"},
    {"pending_oldest_seconds", "pending.oldest", "Age of the oldest unflushed change"},
    {"local_entries", "local.entries", "Entries that the rule local keeps on the node"},
    {"local_bytes", "local.bytes", "Size of the files that the rule local keeps on the node"},
    {"failed_entries", "counts.failed", "Entries whose last flush failed"},
    {"stuck_transfers", "counts.stuck", "Transfers that make no progress"},
    {"conflicts", "counts.conflicts", "Files that were flushed under a conflict name"},
    {"withheld_markers", "counts.withheld", "Markers that wait for a file that failed"},
    {"active_flushes", "flushing", "Flushes under way"},
    {"active_fetches", "fetching", "Fetches under way"},
    {"tasks", "tasks", "Commands that run under stagefs exec"},
    {"open_files", "open_files", "Open files"},
    {"origin_read_bytes_total", "sent.bytes_read", "Bytes fetched from the origin"},
    {"origin_written_bytes_total", "sent.bytes_written", "Bytes flushed to the origin"},
    {"max_ops_per_second", "sent.max_ops", "The mount's --max-ops; 0 is unlimited"},
    {"max_bandwidth_bytes_per_second", "sent.max_bandwidth",
     "The mount's --max-bandwidth; 0 is unlimited"},
};

static const struct metric metrics_by_kind[] = {
    {"absorbed_requests_total", "absorbed", "Requests that the mount served"},
    {"origin_requests_total", "sent", "Requests sent to the origin"},
};

static bool is_up(const json_t *status)
{
    return json_object_get(status, "pid");
}

/* A dead state has only what is pending. */
static bool has_metric(const json_t *status, const struct metric *metric)
{
    const char *prefix = "pending.";

    return is_up(status) ||
           (metric->path && !strncmp(metric->path, prefix, strlen(prefix)) &&
            json_object_get(json_object_get(status, "pending"), metric->path + strlen(prefix)));
}

static void print_header(const char *name, const char *help)
{
    printf("# HELP stagefs_%s %s.\n# TYPE stagefs_%s %s\n", name, help, name,
           strstr(name, "_total") ? "counter" : "gauge");
}

static void print_label(const char *before, const char *name, const char *printable)
{
    printf("%s%s=\"", before, name);
    for (; *printable; printable++)
        printf("%s%c", strchr("\\\"", *printable) ? "\\" : "", *printable);
    putchar('"');
}

static void print_field(const char *before, const json_t *status, const char *key)
{
    auto_free char *text = reply_text(status, key);

    print_label(before, key, text);
}

/* Leaves the labels open. Prometheus keeps the label `job` for itself. */
static void print_series(const char *name, const json_t *status)
{
    printf("stagefs_%s", name);
    print_field("{", status, "mountpoint");
    print_field(",", status, "user");
    print_field(",", status, "batch_job");
    printf(",ordinal=\"%.0f\"", reply_number(status, "ordinal"));
}

static void print_plain(const struct metric *metric, const json_t *status)
{
    print_series(metric->name, status);
    printf("} %.15g\n", reply_number(status, metric->path));
}

static void print_by_kind(const struct metric *metric, const json_t *status)
{
    json_t *kinds = json_object_get(json_object_get(status, metric->path), "by_kind"), *count;
    const char *kind;

    json_object_foreach(kinds, kind, count)
    {
        auto_free char *printable = text_escape(kind);
        print_series(metric->name, status);
        print_label(",", "kind", printable);
        printf("} %.15g\n", json_number_value(count));
    }
}

static void print_info(const struct metric *metric, const json_t *status)
{
    print_series(metric->name, status);
    print_field(",", status, "origin");
    print_field(",", status, "io");
    puts("} 1");
}

static void print_family(const struct metric *metric, const json_t *statuses,
                         void (*print)(const struct metric *metric, const json_t *status))
{
    print_header(metric->name, metric->help);
    for (size_t i = 0; i < json_array_size(statuses); i++)
        if (has_metric(json_array_get(statuses, i), metric))
            print(metric, json_array_get(statuses, i));
}

/* The state's owner: what its files say is that user's to choose. */
static json_t *user_of(const char *state, const json_t *status)
{
    struct stat st;
    uid_t uid = lstat(state, &st) < 0 ? (uid_t)message_number(status, "uid") : st.st_uid;
    const struct passwd *account = getpwuid(uid);

    return account ? text_json(account->pw_name) : json_sprintf("%u", uid);
}

/* "ordinal" tells apart the mounts whose other labels are equal. `seen` counts those. */
static void add_labels(json_t *status, json_t *seen)
{
    auto_free char *state = message_text(status, "state");
    json_auto_t *identity = NULL;

    state_identity(state, &identity, NULL);
    json_object_set_new(status, "user", user_of(state, status));
    json_object_set(status, "batch_job", json_object_get(identity, "job") ?: json_null());
    auto_free char *mountpoint = reply_text(status, "mountpoint");
    auto_free char *user = reply_text(status, "user"), *job = reply_text(status, "batch_job");
    auto_free char *key = text_format("%s\n%s\n%s", mountpoint, user, job);
    json_int_t ordinal = message_number(seen, key) + 1;
    json_object_set_new(seen, key, json_integer(ordinal));
    json_object_set_new(status, "ordinal", json_integer(ordinal));
}

void metrics_print(const json_t *mounts)
{
    json_auto_t *statuses = survey_mounts(mounts), *seen = must(json_object());

    for (size_t i = 0; i < json_array_size(statuses); i++)
        add_labels(json_array_get(statuses, i), seen);
    print_header("up", "Whether the mount's daemon answers");
    for (size_t i = 0; i < json_array_size(statuses); i++) {
        print_series("up", json_array_get(statuses, i));
        printf("} %d\n", is_up(json_array_get(statuses, i)));
    }
    print_family(&(struct metric){"mount_info", NULL, "The mount's origin and I/O mode"}, statuses,
                 print_info);
    for (size_t i = 0; i < COUNT(metrics); i++)
        print_family(&metrics[i], statuses, print_plain);
    for (size_t i = 0; i < COUNT(metrics_by_kind); i++)
        print_family(&metrics_by_kind[i], statuses, print_by_kind);
}
