/* The proxy's process. Each call gets a thread, since one may wait for the origin. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "daemon/proxy/internal.h"
#include "util/cleanup.h"
#include "util/descriptors.h"
#include "util/file.h"
#include "util/pool.h"
#include "util/text.h"

#define MOST_THREADS 256
#define USUAL_OVERFLOW 65534
/* The first that says when a filter's last process has gone. */
#define OLDEST_KERNEL "5.9"

/* What the filtered process sends: its user namespace, and the listener. */
struct handover {
    ino_t user_namespace;
    struct iovec data;
    struct msghdr message;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void prepare_handover(struct handover *handover)
{
    handover->data = (struct iovec){&handover->user_namespace, sizeof handover->user_namespace};
    handover->message = (struct msghdr){.msg_iov = &handover->data,
                                        .msg_iovlen = 1,
                                        .msg_control = handover->control,
                                        .msg_controllen = sizeof handover->control};
}

static ino_t user_namespace(pid_t pid)
{
    auto_free char *path = text_format("/proc/%d/ns/user", pid);
    struct stat st;

    return stat(path, &st) < 0 ? 0 : st.st_ino;
}

struct request {
    struct job job;
    struct trapped call;
    ino_t user_namespace;
};

static void serve_request(struct job *job)
{
    auto_free struct request *request = CONTAINER(job, struct request, job);
    const struct trapped *call = &request->call;
    struct seccomp_notif_resp reply = {.id = call->notice.id};
    /* In a container inside the run, the numbers mean something else. */
    int64_t result = user_namespace((pid_t)call->notice.pid) == request->user_namespace
                         ? trapped_make(call)
                         : TRAPPED_PASS;

    if (result == TRAPPED_PASS)
        reply.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    else if (result < 0)
        reply.error = (int)result;
    else
        reply.val = result;
    ioctl(call->listener, SECCOMP_IOCTL_NOTIF_SEND, &reply);
}

static _Noreturn void be_proxy(struct proxy *proxy, int socket)
{
    struct handover handover = {0};
    sigset_t all;
    int listener;

    /* A batch system signals every process of a job, and the job may go on after that. */
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    setsid();
    prctl(PR_SET_NAME, "stagefs-proxy");
    descriptors_close_all(socket);
    descriptors_silence(true);
    prepare_handover(&handover);
    if (chdir("/") < 0 || write(socket, "", 1) != 1 || recvmsg(socket, &handover.message, 0) <= 0 ||
        !handover.message.msg_controllen)
        _exit(EXIT_FAILURE);
    memcpy(&listener, CMSG_DATA((struct cmsghdr *)handover.control), sizeof listener);

    struct pool *pool = pool_new("proxy", MOST_THREADS);
    for (struct pollfd event = {listener, POLLIN};
         TEMP_FAILURE_RETRY(poll(&event, 1, -1)) > 0 && !(event.revents & POLLHUP);) {
        struct request *request = NEW(struct request);
        *request = (struct request){{serve_request}, {proxy, listener}, handover.user_namespace};
        memset(&request->call.notice, 0, sizeof request->call.notice);
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request->call.notice) < 0)
            free(request);
        else
            pool_add(pool, &request->job);
    }
    _exit(EXIT_SUCCESS);
}

static gid_t overflow_gid(void)
{
    auto_free char *text = NULL;

    return file_load("/proc/sys/kernel/overflowgid", 64, &text, NULL) < 0 ? USUAL_OVERFLOW
                                                                          : strtoul(text, NULL, 10);
}

int proxy_start(bool stats, struct proxy **started, struct why *why)
{
    struct utsname node;
    struct stat proc;
    int ends[2];
    char ready;

    if (uname(&node) < 0 || strverscmp(node.release, OLDEST_KERNEL) < 0)
        return why_set(why, -ENOSYS, "this kernel is older than Linux " OLDEST_KERNEL);
    if (stat("/proc/self", &proc) < 0 ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return why_set(why, -errno, "cannot start a proxy: %m");
    auto_close int socket = ends[0];
    struct proxy *proxy =
        mmap(NULL, sizeof *proxy, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (proxy == MAP_FAILED)
        abort();
    *proxy = (struct proxy){stats, socket, overflow_gid(), proc.st_dev};
    pid_t child = fork();
    if (!child) {
        /* As an orphan it is not among the processes that a run waits for, or kills. */
        if (fork())
            _exit(EXIT_SUCCESS);
        be_proxy(proxy, ends[1]);
    }
    close(ends[1]);
    if (child > 0)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    if (TEMP_FAILURE_RETRY(read(socket, &ready, 1)) != 1)
        return why_set(why, -EAGAIN, "cannot start a process; raise 'ulimit -u'");
    proxy->socket = TAKE_FD(socket);
    *started = proxy;
    return 0;
}

int proxy_attach(struct proxy *proxy, struct why *why)
{
    struct handover handover = {user_namespace(getpid())};
    auto_close int listener = filter_install(proxy->stats, why);

    if (listener < 0)
        return listener;
    prepare_handover(&handover);
    struct cmsghdr *header = (struct cmsghdr *)handover.control;
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof listener), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &listener, sizeof listener);
    if (sendmsg(proxy->socket, &handover.message, MSG_NOSIGNAL) < 0)
        return why_set(why, -errno, "cannot reach the proxy: %m");
    return 0;
}

unsigned proxy_lost_groups(const struct proxy *proxy)
{
    return proxy->lost_groups;
}
