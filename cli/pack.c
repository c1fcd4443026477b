/* stagefs pack: packs an existing tree, and merges its packs. */
#include "origin/pack/pack.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/options.h"
#include "daemon/mounts/mounts.h"
#include "origin/kinds/kinds.h"
#include "origin/remote/remote.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/site.h"
#include "util/tar.h"
#include "util/units.h"

/* A terminal gets one line that changes, and a log a line now and then. */
static void show_progress(const char *doing, uint64_t done, uint64_t total)
{
    static int64_t next;
    static int on_terminal = -1;
    const int64_t now = clock_now();

    if (now < next && done != total)
        return;
    on_terminal = on_terminal < 0 ? isatty(STDERR_FILENO) : on_terminal;
    next = now + (on_terminal ? 200 * MILLISECOND : 10 * SECOND);
    fprintf(stderr, "%s: %" PRIu64, doing, done);
    if (total)
        fprintf(stderr, " of %" PRIu64, total);
    fputs(on_terminal ? "\033[K\r" : "\n", stderr);
}

int command_pack(int argc, char **argv)
{
    struct pack_tree_options options = {.wait = -1};
    struct origin_options access = {0};
    bool quiet = false;
    const struct flag flags[] = {
        FLAG_SWITCH("remove", &options.remove, "Remove the files once their pack is verified"),
        FLAG_DURATION("wait", &options.wait, "First wait until they have been unchanged this long"),
        FLAG_SWITCH("quiet", &quiet, "Show no progress"),
        FLAG_NUMBER("max-ops", &access.max_ops, "Most requests a second to the origin"),
        FLAG_TEXT("ca-file", "FILE", &access.ca_file, "Trust these certificates, for a URL"),
        FLAG_TEXT("token-file", "FILE", &access.token_file, "Send this bearer token, for a URL"),
        {0}};
    const struct usage usage = {
        "pack [options] DIR",
        "Packs the files below DIR, a directory at the origin or a URL, and merges the packs in "
        "it.\n"
        "A mount shows them under the rule 'DIR/** pack'. It is safe beside running mounts, and\n"
        "may be interrupted and run again.",
        flags, 1, 1};
    const char *location = *options_parse(&usage, argc, argv);
    auto_free char *directory = remote_scheme(location) ? NULL : realpath(location, NULL);
    struct origin *origin;
    struct mount mount;
    struct why why;

    if (!directory && !remote_scheme(location)) {
        log_error("cannot pack %s: %s", location, strerror(errno));
        return EXIT_FAILURE;
    }
    if (directory && mounts_find(directory, &mount, NULL) == 0) {
        log_error("%s is in the stagefs mount %s; pack it at its origin", location,
                  mount.mountpoint);
        return EXIT_FAILURE;
    }
    site_lower(CEILING_OPS, "--max-ops", &access.max_ops);
    site_lower(CEILING_BANDWIDTH, NULL, &access.max_bandwidth);
    if (tar_available(&why) < 0 || origin_open(directory ?: location, &access, &origin, &why) < 0)
        return fail(&why);
    if (!(origin->can & ORIGIN_WRITE)) {
        log_error("cannot pack %s: it is read-only", origin->name);
        origin_close(origin);
        return EXIT_FAILURE;
    }
    options.directory = directory;
    options.progress = quiet ? NULL : show_progress;
    struct pack_tree_counts counts = pack_tree(origin, &options);
    origin_close(origin);
    if (!quiet && isatty(STDERR_FILENO))
        fputs("\033[K", stderr);
    printf("packed: %" PRIu64 " (%s), packed already: %" PRIu64 ", left: %" PRIu64
           ", removed: %" PRIu64 ", packs merged: %" PRIu64 ", packs now: %" PRIu64
           ", failed: %" PRIu64 "\n",
           counts.packed, units_size(counts.bytes).text, counts.present, counts.left,
           counts.removed, counts.merged, counts.packs, counts.failed);
    return counts.failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
