/* stagefs meter: a counting, and optionally slow, view of a directory. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

#include "bench/bench.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/trace.h"

struct request {
    struct meter_config config;
    const char *stats, *trace;
    bool foreground;
};

static int serve(const struct request *request)
{
    auto_close int stats = -1;
    struct why why;

    if (request->stats) {
        stats = open(request->stats, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
        if (stats < 0) {
            log_error("cannot write %s: %m", request->stats);
            return EXIT_FAILURE;
        }
    }
    if ((request->trace && trace_open(request->trace, &why) < 0) ||
        meter_mount(&request->config, &why) < 0)
        return fail(&why);

    json_auto_t *counts = meter_serve(request->foreground);
    int out = stats >= 0 ? stats : STDOUT_FILENO;
    trace_close();
    json_object_set_new(counts, "format", json_string("stagefs-meter"));
    json_object_set_new(counts, "version", json_integer(1));
    if (json_dumpfd(counts, out, JSON_INDENT(2)) < 0 || write(out, "\n", 1) < 0) {
        log_error("cannot write the counts: %m");
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

int command_meter(int argc, char **argv)
{
    struct request request = {.config.cache = SECOND};
    struct meter_config *config = &request.config;
    /* clang-format off */
    const struct flag flags[] = {
        FLAG_DURATION("latency", &config->latency, "Delay every request by this (0)"),
        FLAG_NUMBER("max-ops", &config->max_ops,
                    "Requests per second, shared by all your meters of DIR (unlimited)"),
        FLAG_DURATION("cache", &config->cache, "How long the kernel keeps names and attributes (1s)"),
        FLAG_SWITCH("by-directory", &config->by_directory, "Also count the costliest directories"),
        FLAG_TEXT("stats", "FILE", &request.stats, "Save the counts at the end, as JSON"),
        FLAG_TEXT("trace", "FILE", &request.trace, "Record requests in the Chrome trace format"),
        FLAG_TEXT("referee", "SOCKET", &config->referee,
                  "Let the program at SOCKET fail or hold each request"),
        {"options", KIND_TEXT, {.text = &config->mount_options}, "LIST",
         "Mount options for libfuse", 'o'},
        {"foreground", KIND_SWITCH, {.on = &request.foreground}, NULL,
         "Stay in front, and print the counts at the end", 'f'},
        {0}};
    /* clang-format on */
    const struct usage usage = {
        "meter [options] DIR MOUNTPOINT",
        "Shows DIR at MOUNTPOINT and counts the requests that reach it. The counts so far are in\n"
        "MOUNTPOINT/" METER_COUNTS ", as JSON. End it with 'fusermount3 -u MOUNTPOINT'.",
        flags, 2, 2};
    char **operands = options_parse(&usage, argc, argv);

    if (config->referee && (*config->referee != '/' ||
                            strlen(config->referee) >= sizeof((struct sockaddr_un){0}.sun_path)))
        usage_error(&usage, "--referee takes an absolute path of at most 107 bytes");
    config->directory = operands[0];
    config->mountpoint = operands[1];
    return serve(&request);
}
