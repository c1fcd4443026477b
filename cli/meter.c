/* stagefs meter: a counting, and optionally slow, view of a directory. */
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

#include "bench/meter.h"
#include "bench/options.h"
#include "cli/commands.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/trace.h"

static const char usage[] =
    "Usage: stagefs meter [options] DIR MOUNTPOINT\n"
    "\n"
    "Shows DIR at MOUNTPOINT and counts the requests that reach it. The counts so far are in\n"
    "MOUNTPOINT/" METER_COUNTS ", as JSON. End it with 'fusermount3 -u MOUNTPOINT'.\n"
    "\n"
    "  --latency D       delay every request by D (default 0)\n"
    "  --max-ops N       serve N requests a second, shared by all your meters of DIR\n"
    "  --cache D         let the kernel keep names and attributes for D (default 1s)\n"
    "  --stats FILE      save the counts at the end\n"
    "  --trace FILE      record every request in the Chrome trace format\n"
    "  --referee SOCKET  let the program at SOCKET fail or hold each request\n"
    "  -o OPTIONS        mount options for libfuse\n"
    "  -f, --foreground  stay in front, and print the counts at the end\n";

struct request {
    struct meter_config config;
    const char *stats, *trace;
    bool foreground;
};

static bool take_option(int option, struct request *request)
{
    struct meter_config *config = &request->config;

    switch (option) {
    case 'l':
        return option_duration("--latency", optarg, &config->latency);
    case 'c':
        return option_duration("--cache", optarg, &config->cache);
    case 'm':
        return option_count("--max-ops", optarg, 0, SECOND, &config->max_ops);
    case 's':
        request->stats = optarg;
        return true;
    case 't':
        request->trace = optarg;
        return true;
    case 'o':
        config->mount_options = optarg;
        return true;
    case 'f':
        request->foreground = true;
        return true;
    case 'r':
        config->referee = optarg;
        if (*optarg == '/' && strlen(optarg) < sizeof((struct sockaddr_un){0}.sun_path))
            return true;
        log_error("--referee %s: give an absolute path of at most 107 bytes", optarg);
        return false;
    default:
        return false;
    }
}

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
        meter_mount(&request->config, &why) < 0) {
        log_error("%s", why.text);
        return EXIT_FAILURE;
    }

    json_auto_t *counts = meter_serve(request->foreground);
    int out = stats >= 0 ? stats : STDOUT_FILENO;
    trace_close();
    if (json_dumpfd(counts, out, JSON_INDENT(2)) < 0 || write(out, "\n", 1) < 0) {
        log_error("cannot write the counts: %m");
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

int command_meter(int argc, char **argv)
{
    static const struct option options[] = {{"latency", required_argument, NULL, 'l'},
                                            {"max-ops", required_argument, NULL, 'm'},
                                            {"cache", required_argument, NULL, 'c'},
                                            {"stats", required_argument, NULL, 's'},
                                            {"trace", required_argument, NULL, 't'},
                                            {"referee", required_argument, NULL, 'r'},
                                            {"foreground", no_argument, NULL, 'f'},
                                            {"help", no_argument, NULL, 'h'},
                                            {NULL}};
    struct request request = {.config.cache = SECOND};

    for (int option; (option = option_next(argc, argv, ":fho:", options)) != -1;) {
        if (option == 'h')
            return fputs(usage, stdout) < 0;
        if (!take_option(option, &request))
            return EXIT_USAGE;
    }
    if (argc - optind != 2) {
        log_error("meter needs DIR and MOUNTPOINT; see 'stagefs meter --help'");
        return EXIT_USAGE;
    }
    request.config.directory = argv[optind];
    request.config.mountpoint = argv[optind + 1];
    return serve(&request);
}
