#include "bench/referee.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "util/cleanup.h"

enum {
    LAST_ERRNO = 511 /* the kernel refuses a FUSE reply with a higher one */
};

static struct iovec field(const char *text)
{
    return (struct iovec){(void *)text, text ? strlen(text) + 1 : 0};
}

int referee_ask(const char *socket_path, const char *kind, const char *path, const char *to)
{
    if (!socket_path)
        return 0;

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct iovec fields[] = {field(kind), field(path), field(to)};
    struct msghdr question = {.msg_iov = fields, .msg_iovlen = COUNT(fields)};
    auto_close int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    char reply[16] = "";

    snprintf(address.sun_path, sizeof address.sun_path, "%s", socket_path);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        sendmsg(fd, &question, MSG_NOSIGNAL) < 0 ||
        TEMP_FAILURE_RETRY(recv(fd, reply, sizeof reply - 1, 0)) <= 0)
        return 0;
    long verdict = strtol(reply, NULL, 10);
    return verdict < -LAST_ERRNO || verdict > LAST_ERRNO ? EIO : (int)verdict;
}
