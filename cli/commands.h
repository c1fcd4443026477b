/* The commands: one file each, named after it. A command gets its own name as argv[0] and
 * returns the exit status.
 */
#pragma once

enum {
    EXIT_USAGE = 2,
    EXIT_UNFLUSHED = 75
};

/* clang-format off */
#define COMMANDS(X) \
    X(meter, "count the requests that reach a directory, and slow them down") \
    X(bench, "compare a workload run directly and through stagefs") \
    X(report, "sum counters, merge traces and draw an HTML page") \
    X(status, "show what a mount holds, waits for and has absorbed") \
    X(pending, "list what is unflushed, and why it waits") \
    X(set, "change the limits or the logging of a live mount") \
    X(rules, "say which rules apply to a path, and from which line") \
    X(unpack, "restore packed files to their paths") \
    /* name, summary */
/* clang-format on */

#define DECLARE_COMMAND(name, summary) int command_##name(int argc, char **argv);
COMMANDS(DECLARE_COMMAND)
