/* Sockets that any user can reach. They are abstract, so they leave nothing behind, and their names
 * end at random, so nobody can take one first. The kernel lists them.
 */
#include "daemon/control/control.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define PREFIX "stagefs/"

static socklen_t address_of(const char *name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "%s", name);
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1);
}

int public_listen(const char *topic)
{
    auto_close int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_un address;
    uint64_t number;

    if (fd < 0 || getrandom(&number, sizeof number, 0) < 0)
        return -errno;
    auto_free char *name = text_format(PREFIX "%s/%016" PRIx64, topic, number);
    socklen_t size = address_of(name, &address);
    if (bind(fd, (struct sockaddr *)&address, size) < 0 || listen(fd, SOMAXCONN) < 0)
        return -errno;
    return TAKE_FD(fd);
}

size_t public_connect(const char *topic, int **sockets)
{
    auto_free char *wanted = text_format(" @" PREFIX "%s/", topic), *table = NULL;
    json_auto_t *tried = must(json_object());
    size_t count = 0;

    *sockets = NULL;
    if (file_load("/proc/net/unix", 64 * MIB, &table, NULL) < 0)
        return 0;
    for (char *rest = table, *line; (line = strsep(&rest, "\n"));) {
        const char *name = strstr(line, wanted);
        struct sockaddr_un address;
        /* Each accepted connection is listed under its listener's name. */
        if (!name || json_object_get(tried, name) || json_object_set_new(tried, name, json_true()))
            continue;
        socklen_t size = address_of(name + strlen(" @"), &address);
        auto_close int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        if (fd < 0 || connect(fd, (struct sockaddr *)&address, size) < 0)
            continue;
        *sockets = must(reallocarray(*sockets, count + 1, sizeof **sockets));
        (*sockets)[count++] = TAKE_FD(fd);
    }
    return count;
}
