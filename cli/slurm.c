/* Picks the Slurm plugin's event. */
#include "cli/slurm.h"

#include <string.h>

#include "cli/commands.h"
#include "util/cleanup.h"
#include "util/log.h"

int slurm_main(int argc, char **argv)
{
    static const struct {
        const char *name;
        int (*run)(int argc, char **argv);
    } events[] = {{"prolog", slurm_prolog},
                  {"epilog", slurm_epilog},
                  {"watch", slurm_watch},
                  {"launch", slurm_launch},
                  {"return", slurm_return}};

    for (size_t i = 0; argc > 1 && i < COUNT(events); i++)
        if (!strcmp(events[i].name, argv[1]))
            return events[i].run(argc - 1, argv + 1);
    log_error("the Slurm plugin is not of version " STAGEFS_VERSION "; install the one that is");
    return EXIT_USAGE;
}
