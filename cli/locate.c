#include "cli/locate.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "cli/directory.h"
#include "daemon/mounts/mounts.h"
#include "rules/rules.h"
#include "util/cleanup.h"
#include "util/descriptors.h"
#include "util/text.h"

#define MOST_SYMLINKS 40
#define PATIENCE_MS 1000

/* Replaces the first symlink of an absolute path by its target. NULL if it has none. */
static char *expand_first_link(const char *path)
{
    char target[PATH_MAX];

    for (const char *end = path; *end;) {
        const char *slash = end;
        end = strchrnul(slash + 1, '/');
        auto_free char *head = must(strndup(path, end - path));
        int length = (int)readlink(head, target, sizeof target);
        if (length > 0)
            return text_format("%.*s%.*s%s", *target == '/' ? 0 : (int)(slash - path) + 1, path,
                               length, target, end);
        if (errno != EINVAL)
            break;
    }
    return NULL;
}

/* Follows symlinks only until the path's spelling leads to a mount. */
static enum location guess(const char *path, enum location (*judge)(const char *), char **guessed)
{
    auto_free char *directory = *path == '/' ? must(strdup("")) : directory_current();
    auto_free char *spelt = *path && directory ? text_format("%s/%s", directory, path) : NULL;

    /* The current directory has no symlinks, so its parent is known. */
    while (spelt && *path != '/' && !strncmp(path, "..", 2) && (!path[2] || path[2] == '/')) {
        path += 2 + strspn(path + 2, "/");
        *(strrchr(directory, '/') ?: directory) = 0;
        free(spelt);
        spelt = text_format("%s/%s", directory, path);
    }
    for (int links = 0; spelt && *spelt == '/' && links < MOST_SYMLINKS; links++) {
        auto_free char *given = TAKE(spelt), *clean = path_clean(given);
        auto_free char *absolute = clean ? text_format("/%s", clean) : NULL;
        enum location found = absolute ? judge(absolute) : LOCATION_OUTSIDE;
        if (found != LOCATION_OUTSIDE) {
            *guessed = TAKE(absolute);
            return found;
        }
        spelt = absolute ? expand_first_link(absolute) : NULL;
    }
    return LOCATION_OUTSIDE;
}

/* In a child, since a process that waits for a hung filesystem may be unable to exit. */
static char *resolve_soon(const char *path)
{
    char text[PATH_MAX];
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return NULL;
    auto_close int ours = ends[0];
    pid_t child = fork();
    if (!child) {
        char *resolved;
        descriptors_close_all(ends[1]);
        descriptors_silence(true);
        _exit(path_resolve(path, &resolved) < 0 || write(ends[1], resolved, strlen(resolved)) < 0);
    }
    close(ends[1]);
    bool answered = child > 0 && poll(&(struct pollfd){ours, POLLIN}, 1, PATIENCE_MS) > 0;
    ssize_t length = answered ? read(ours, text, sizeof text) : 0;
    if (answered)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    else if (child > 0)
        kill(child, SIGKILL);
    return length > 0 ? must(strndup(text, length)) : NULL;
}

int locate(const char *path, enum location (*judge)(const char *resolved), bool patient,
           char **resolved)
{
    auto_free char *guessed = NULL;
    enum location found = strlen(path) < PATH_MAX ? guess(path, judge, &guessed) : LOCATION_OUTSIDE;

    if (found == LOCATION_OUTSIDE || (found == LOCATION_INSIDE && patient))
        return path_resolve(path, resolved);
    *resolved = (found == LOCATION_INSIDE ? resolve_soon(guessed) : NULL) ?: TAKE(guessed);
    return 0;
}
