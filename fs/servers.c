/* The threads that read the FUSE device. */
#include <linux/fuse.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <sys/syscall.h>

#include "fs/request.h"
#include "util/cleanup.h"

#define OPCODE_TMPFILE 51
#define OPCODE_STATX 52
/* A process that has had its answer often asks again at once. Waking a thread for that costs more
 * than the request, so one thread looks out for it this long before it sleeps. */
#define POLL_SPAN (50 * MICROSECOND)
/* On a busy node a yield gives away a whole time slice, and a sleeping thread is woken sooner. */
#define LONG_YIELD (250 * MICROSECOND)
#define POLL_REST (250 * MILLISECOND)

/* Interrupts a thread's read. Nobody else sends it, and by default it does nothing. */
#define WAKE_SIGNAL SIGURG
#define WAKE_PAUSE_US 50
#define MOST_WAKE_PAUSE_US 5000
#define MOST_DRAIN_ROUNDS 16

static void look_out(struct session *session)
{
    struct pollfd device = {fuse_session_fd(session->fuse), POLLIN};

    if (atomic_flag_test_and_set(&session->polling))
        return;
    int64_t now = clock_now(), until = now + POLL_SPAN;
    for (; now >= session->poll_again && now < until && !poll(&device, 1, 0); now = clock_now())
        sched_yield();
    if (now > until + LONG_YIELD)
        session->poll_again = now + POLL_REST;
    atomic_flag_clear(&session->polling);
}

/* A libfuse 3.18 that was built without statx never answers that request. Refused, it is not sent
 * again. */
static void process(struct session *session, const struct fuse_buf *buffer)
{
    struct fuse_in_header *in = buffer->mem;
    struct fuse_out_header out = {sizeof out, -ENOSYS, in->unique};

    /* Older libfuse does not know it. It is a create in all but its name, which is "/". */
    if (in->opcode == OPCODE_TMPFILE)
        in->opcode = FUSE_CREATE;
    if (in->opcode != OPCODE_STATX)
        fuse_session_process_buf(session->fuse, buffer);
    else if (write(fuse_session_fd(session->fuse), &out, sizeof out) < 0)
        log_debug("cannot refuse statx: %s", strerror(errno));
}

static void *serve(void *argument)
{
    struct server *server = argument;
    struct session *session = server->session;
    struct fuse_buf buffer = {0};
    sigset_t wake;

    sigemptyset(&wake);
    sigaddset(&wake, WAKE_SIGNAL);
    pthread_sigmask(SIG_UNBLOCK, &wake, NULL);
    server->tid = (pid_t)syscall(SYS_gettid);
    for (int rc; (rc = fuse_session_receive_buf(session->fuse, &buffer)) > 0 || rc == -EINTR;) {
        if (rc > 0)
            process(session, &buffer);
        server->turns++;
        if (rc > 0)
            look_out(session);
    }
    server->tid = 0;
    free(buffer.mem);
    if (!atomic_flag_test_and_set(&session->over))
        session->config.ended(session->config.context);
    return NULL;
}

static void on_wake(int signal)
{
}

/* A thread that seems to sleep in its read may have been given a request already. */
static void await_turn(struct server *server)
{
    uint64_t turns = server->turns;
    pid_t tid;

    for (unsigned pause = WAKE_PAUSE_US; (tid = server->tid) && server->turns == turns;
         pause = MIN(2 * pause, MOST_WAKE_PAUSE_US)) {
        syscall(SYS_tgkill, getpid(), tid, WAKE_SIGNAL);
        usleep(pause);
    }
}

/* One round is enough for a caller that follows a request. More rounds take in what is unread. */
void servers_drain(struct session *session)
{
    struct pollfd device = {fuse_session_fd(session->fuse), POLLIN};
    bool unread = true;

    for (int round = 0; unread && round < MOST_DRAIN_ROUNDS; round++) {
        unread = poll(&device, 1, 0) > 0 && device.revents == POLLIN;
        for (int i = 0; i < MOST_THREADS; i++)
            await_turn(&session->servers[i]);
    }
}

int servers_start(struct session *session, struct why *why)
{
    cpu_set_t cpus;
    int count = sched_getaffinity(0, sizeof cpus, &cpus) ? 1 : CPU_COUNT(&cpus);

    sigaction(WAKE_SIGNAL, &(struct sigaction){.sa_handler = on_wake}, NULL);
    for (int i = 0; i < MIN(MAX(count, 2), MOST_THREADS); i++) {
        pthread_t thread;
        session->servers[i].session = session;
        int rc = thread_start(&thread, "fuse", serve, &session->servers[i]);
        if (rc && !i) {
            fuse_session_unmount(session->fuse);
            return why_set(why, rc, "cannot start a thread: %s; raise 'ulimit -u'", strerror(-rc));
        }
        if (!rc)
            pthread_detach(thread);
    }
    return 0;
}
