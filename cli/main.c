/* Picks the command. */
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "util/log.h"

#define COMMAND_ROW(name, summary) {#name, summary, command_##name},

static const struct command {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} commands[] = {COMMANDS(COMMAND_ROW){NULL}};

int main(int argc, char **argv)
{
    for (const struct command *c = commands; argc > 1 && c->name; c++)
        if (!strcmp(c->name, argv[1]))
            return c->run(argc - 1, argv + 1);
    log_error("unknown command");
    return EXIT_USAGE;
}
