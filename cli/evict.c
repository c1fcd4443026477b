/* stagefs evict */
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>

#include "cli/commands.h"
#include "cli/options.h"
#include "daemon/control/control.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/text.h"
#include "util/units.h"

static int evict(const char *path, uint64_t *files, uint64_t *bytes, struct why *why)
{
    json_auto_t *reply = NULL;
    struct mount mount;
    struct stat st;
    int rc = mounts_find(path, &mount, why);

    if (rc < 0)
        return rc;
    if (!mount.top && lstat(path, &st) < 0 && errno == ENOENT)
        return why_set(why, -ENOENT, "cannot evict %s: %m", path);
    rc = control_ask(mount.state,
                     json_pack("{ssso}", "request", "evict", "path", text_json(mount.path)), &reply,
                     why);
    *files += message_number(reply, "entries");
    *bytes += message_number(reply, "bytes");
    return rc;
}

int command_evict(int argc, char **argv)
{
    const struct usage usage = {
        "evict PATH...",
        "Drops the cached bytes at and below each PATH. Unflushed, pinned and open files stay.",
        NULL, 1, ANY_NUMBER};
    uint64_t files = 0, bytes = 0;
    int status = EXIT_SUCCESS;
    struct why why;

    for (char **path = options_parse(&usage, argc, argv); *path; path++)
        if (evict(*path, &files, &bytes, &why) < 0)
            status = fail(&why);
    if (isatty(STDOUT_FILENO))
        printf("evicted %llu files (%s)\n", (unsigned long long)files, units_size(bytes).text);
    return status;
}
