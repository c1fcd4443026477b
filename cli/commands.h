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
    X(run, "mount, run a command, flush and unmount") \
    X(mount, "show an origin at a mount point") \
    X(umount, "flush everything, then unmount") \
    X(exec, "run one task in a mount, then flush what it changed") \
    X(sync, "flush everything below a path") \
    X(prefetch, "fetch files into the cache") \
    X(evict, "drop clean files from the cache") \
    X(list, "show the live and dead states on this node") \
    X(recover, "finish the flush of a dead mount") \
    X(check, "verify a state, and copy its unflushed files out") \
    X(meter, "count the requests that reach a directory, and slow them down") \
    X(bench, "compare a workload run directly and through stagefs") \
    X(report, "sum counters, merge traces and draw an HTML page") \
    X(status, "show what a mount holds, waits for and has sent") \
    X(pending, "list what is unflushed, and why it waits") \
    X(set, "change the limits or the logging of a live mount") \
    X(doctor, "say whether you can mount here, and what you would get") \
    X(rules, "say which rules apply to a path, and from which line") \
    X(pack, "pack a tree's files into archives, and merge those") \
    X(unpack, "restore packed files to their paths") \
    /* name, summary */
/* clang-format on */

#define DECLARE_COMMAND(name, summary) int command_##name(int argc, char **argv);
COMMANDS(DECLARE_COMMAND)
