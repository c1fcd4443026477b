/* stagefs unpack: restores packed files to their paths. */
#include "origin/pack/pack.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/options.h"
#include "daemon/mounts/mounts.h"
#include "util/tar.h"

/* A mount's rules would only pack the files again. */
static bool all_outside_mounts(char **paths)
{
    struct mount mount;

    for (; *paths; paths++)
        if (mounts_find(*paths, &mount, NULL) == 0) {
            log_error("%s is in the stagefs mount %s; unpack at its origin, or give --into", *paths,
                      mount.mountpoint);
            return false;
        }
    return true;
}

int command_unpack(int argc, char **argv)
{
    struct unpack_options options = {0};
    const struct flag flags[] = {
        FLAG_TEXT("into", "DIR", &options.into, "Restore below DIR, not beside the packs"),
        FLAG_SWITCH("remove", &options.remove, "Remove the packs once every file is restored"),
        {0}};
    const struct usage usage = {
        "unpack [options] PATH...",
        "Restores packed files as a mount shows them. PATH is a directory to search for packs, or\n"
        "a pack; name all those of one directory. A file that hides its packed copy stays.",
        flags, 1, ANY_NUMBER};
    char **paths = options_parse(&usage, argc, argv);
    struct why why;

    if (tar_available(&why) < 0)
        return fail(&why);
    if (!options.into && !all_outside_mounts(paths))
        return EXIT_FAILURE;

    struct unpack_counts counts = unpack(paths, &options);
    printf("packs: %" PRIu64 ", restored: %" PRIu64 ", there already: %" PRIu64
           ", newer there: %" PRIu64 ", failed: %" PRIu64 "\n",
           counts.packs, counts.restored, counts.present, counts.newer, counts.failed);
    if (options.remove && counts.packs && (counts.failed || counts.newer)) {
        log_error("the packs are kept, as not every file was restored; look at those above, then "
                  "unpack again or remove the packs yourself");
        return EXIT_FAILURE;
    }
    return counts.failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
