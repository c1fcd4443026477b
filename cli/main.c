/* Picks the command. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/exec.h"
#include "cli/slurm.h"
#include "util/job_record.h"
#include "util/log.h"

#define COMMAND_ROW(name, summary) {#name, summary, command_##name},

static const struct command {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} commands[] = {COMMANDS(COMMAND_ROW){NULL}};

static void help(FILE *out)
{
    fputs("Usage: stagefs COMMAND [options]\n\n"
          "Keeps a job's working directory on its node, and flushes only what survives to the\n"
          "origin: a shared directory or a URL.\n\nCommands:\n",
          out);
    for (const struct command *c = commands; c->name; c++)
        fprintf(out, "  %-10s %s\n", c->name, c->summary);
    fputs("\n'stagefs COMMAND --help' lists a command's options. 'stagefs --version' shows the "
          "version.\n",
          out);
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        help(stderr);
        return EXIT_USAGE;
    }
    if (!strcmp(argv[1], "help") && argc > 2) {
        argv[1] = argv[2];
        argv[2] = "--help";
    }
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        help(stdout);
        return EXIT_SUCCESS;
    }
    if (!strcmp(argv[1], "--version") || !strcmp(argv[1], "-V")) {
        puts("stagefs " STAGEFS_VERSION);
        return EXIT_SUCCESS;
    }
    for (const struct command *c = commands; c->name; c++)
        if (!strcmp(c->name, argv[1]))
            return c->run(argc - 1, argv + 1);
    log_error("unknown %s '%s'; 'stagefs --help' lists the commands",
              *argv[1] == '-' ? "option" : "command", argv[1]);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    /* A closed standard stream would hand its number, and our messages, to the next file opened.
     * A command that we run still finds it closed. */
    for (int fd = 0; fd <= 2; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR | O_CLOEXEC) < 0)
            return EXIT_FAILURE;

    if (!strcmp(program_invocation_short_name, "stagefs-bash"))
        return exec_alias("bash", argv);
    if (!strcmp(program_invocation_short_name, "stagefs-rm"))
        return exec_alias("rm", argv);
    if (!strcmp(program_invocation_short_name, JOB_PROGRAM))
        return slurm_main(argc, argv);
    int status = dispatch(argc, argv);
    if (fflush(stdout) && !status) {
        log_error("cannot write the output: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    return status;
}
