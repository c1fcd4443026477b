/* Mounting, the handshake with the kernel, and the threads that read the FUSE device. */
#include <fcntl.h>
#include <linux/fuse.h>
#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "fs/request.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define OPCODE_STATX 52
#define MOST_THREADS 8
/* A process that has had its answer often asks again at once. Waking a thread for that costs more
 * than the request, so one thread looks out for it this long before it sleeps. */
#define POLL_SPAN (50 * MICROSECOND)
/* On a busy node a yield gives away a whole time slice, and a sleeping thread is woken sooner. */
#define LONG_YIELD (250 * MICROSECOND)
#define POLL_REST (250 * MILLISECOND)

static void log_from_fuse(enum fuse_log_level level, const char *format, va_list arguments)
    PRINTF(2, 0);

static void log_from_fuse(enum fuse_log_level level, const char *format, va_list arguments)
{
    char text[512];

    vsnprintf(text, sizeof text, format, arguments);
    text[strcspn(text, "\n")] = 0;
    log_at(level <= FUSE_LOG_ERR ? LEVEL_WARNING : LEVEL_DEBUG, "%s", text);
}

static void on_init(void *data, struct fuse_conn_info *connection)
{
    struct session *session = data;
    bool passthrough = false;

    /* A changed file is a new inode here, so cached pages never go stale. The kernel clears set-id
     * bits itself. */
    connection->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_HANDLE_KILLPRIV);
    /* Read-ahead that waits for the origin must not hold up the release of other files. */
    connection->max_background = UINT16_MAX;
    connection->congestion_threshold = UINT16_MAX;
#if HAVE_PASSTHROUGH
    passthrough = session->passthrough && connection->capable & FUSE_CAP_PASSTHROUGH;
    connection->want |= passthrough ? FUSE_CAP_PASSTHROUGH : 0;
#endif
    if (session->passthrough && !passthrough)
        why_set(&session->io_reason, 0, "this kernel was built without FUSE passthrough");
    session->passthrough = passthrough;
}

/* libfuse 3.14 never passes FUSE_PARALLEL_DIROPS on, and without it one slow lookup stalls its
 * whole directory. So its answer to the kernel's first request goes through a pipe, to be amended.
 */
static int shake_hands(struct session *session)
{
    int fd = fuse_session_fd(session->fuse), ends[2];
    auto_close int device = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    union {
        struct {
            struct fuse_in_header header;
            struct fuse_init_in init;
        };
        char bytes[4096];
    } in = {0};
    struct {
        struct fuse_out_header header;
        struct fuse_init_out init;
        char later[256];
    } out;
    struct fuse_buf first = {0};

    if (device < 0 || pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0)
        return -errno;
    auto_close int from_fuse = ends[0], to_us = ends[1];
    int rc = fuse_session_receive_buf(session->fuse, &first);
    if (rc <= 0)
        return rc ? rc : -ENODEV;
    memcpy(in.bytes, first.mem, MIN((size_t)rc, sizeof in.bytes));
    if (dup3(to_us, fd, O_CLOEXEC) < 0)
        return -errno;
    fuse_session_process_buf(session->fuse, &first);
    free(TAKE(first.mem));
    ssize_t size = read(from_fuse, &out, sizeof out);
    if (size < 0 || dup3(device, fd, O_CLOEXEC) < 0)
        return -errno;
    if (!out.header.error)
        out.init.flags |= in.init.flags & FUSE_PARALLEL_DIROPS;
    return write(fd, &out, size) < 0 ? -errno : out.header.error;
}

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
    const struct fuse_in_header *in = buffer->mem;
    struct fuse_out_header out = {sizeof out, -ENOSYS, in->unique};

    if (in->opcode != OPCODE_STATX)
        fuse_session_process_buf(session->fuse, buffer);
    else if (write(fuse_session_fd(session->fuse), &out, sizeof out) < 0)
        log_debug("cannot refuse statx: %s", strerror(errno));
}

static void *serve(void *argument)
{
    struct session *session = argument;
    struct fuse_buf buffer = {0};

    for (int rc; (rc = fuse_session_receive_buf(session->fuse, &buffer)) > 0 || rc == -EINTR;)
        if (rc > 0) {
            process(session, &buffer);
            look_out(session);
        }
    free(buffer.mem);
    if (!atomic_flag_test_and_set(&session->over))
        session->config.ended(session->config.context);
    return NULL;
}

static void drop_attributes(void *context, uint64_t ino)
{
    fuse_lowlevel_notify_inval_inode(context, ino, -1, 0);
}

static void drop_name(void *context, uint64_t dir, const char *name)
{
    fuse_lowlevel_notify_inval_entry(context, dir, name, strlen(name));
}

/* The kernel cannot be stopped at the cache's limit, so `auto` lets it write only where the bodies'
 * filesystem will stop it soon after. */
static void choose_io(struct session *session)
{
    const struct session_config *config = &session->config;
    struct statvfs st;

    session->passthrough =
        session_io_mode(config->io, config->data, &session->io_reason) == IO_PASSTHROUGH;
    session->pass_writes =
        config->io == IO_PASSTHROUGH ||
        (!statvfs(config->data, &st) && st.f_blocks &&
         st.f_blocks * st.f_frsize / 2 <= stage_config(session->stage)->cache_size);
    if (session->passthrough && !session->pass_writes)
        why_set(&session->io_reason, 0,
                "for reading only, since the bodies' filesystem would not stop a write near the "
                "cache's limit");
}

static int check_io(const struct session *session, struct why *why)
{
    if (session->config.io != IO_PASSTHROUGH || session->passthrough)
        return 0;
    return why_set(why, -EOPNOTSUPP, "cannot use --io passthrough: %s; use --io auto",
                   session->io_reason.text);
}

static int mount_session(struct session *session, struct why *why)
{
    const struct session_config *config = &session->config;
    auto_free char *source = text_format("fsname=%s", config->source);
    auto_free char *device = text_format("/dev/fd/%d", config->device);
    auto_free char *options = NULL;
    struct fuse_lowlevel_ops ops = {.init = on_init};

    serve_names(&ops, stage_config(session->stage)->xattrs);
    serve_files(&ops);
    fuse_opt_add_opt(&options, "subtype=stagefs,nosuid,nodev");
    if (!stage_config(session->stage)->checks_access)
        fuse_opt_add_opt(&options, "default_permissions");
    fuse_opt_add_opt_escaped(&options, source);
    if (config->allow_other)
        fuse_opt_add_opt(&options, "allow_other");
    struct fuse_args arguments = FUSE_ARGS_INIT(3, ((char *[]){"stagefs", "-o", options, NULL}));
    fuse_set_log_func(log_from_fuse);
    session->fuse = fuse_session_new(&arguments, &ops, sizeof ops, session);
    fuse_opt_free_args(&arguments);
    if (!session->fuse ||
        fuse_session_mount(session->fuse, config->device < 0 ? config->mountpoint : device))
        return why_set(why, -EPERM, "cannot mount at %s; run 'stagefs doctor' on it to see why",
                       config->mountpoint);
    int rc = shake_hands(session);
    if (rc)
        why_set(why, rc, "cannot mount at %s: the kernel's handshake failed: %s",
                config->mountpoint, strerror(-rc));
    rc = rc ? rc : check_io(session, why);
    if (rc)
        fuse_session_unmount(session->fuse);
    return rc;
}

static int start_threads(struct session *session, struct why *why)
{
    cpu_set_t cpus;
    int count = sched_getaffinity(0, sizeof cpus, &cpus) ? 1 : CPU_COUNT(&cpus);

    for (int i = 0; i < MIN(MAX(count, 2), MOST_THREADS); i++) {
        pthread_t thread;
        int rc = thread_start(&thread, "fuse", serve, session);
        if (rc && !i) {
            fuse_session_unmount(session->fuse);
            return why_set(why, rc, "cannot start a thread: %s; raise 'ulimit -u'", strerror(-rc));
        }
        if (!rc)
            pthread_detach(thread);
    }
    return 0;
}

int session_start(const struct session_config *config, struct stage *stage, struct session **result,
                  struct why *why)
{
    static struct session only;
    struct session *session = &only;
    struct rlimit files;

    session->config = *config;
    session->stage = stage;
    session->flushes = rules_use(stage_config(stage)->rules, RULE_THROUGH);
    /* The daemon holds a descriptor for every file that any process has open. */
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    /* The buffer of a large read should not be mapped afresh each time. */
    mallopt(M_MMAP_THRESHOLD, 2 * MIB);
    mallopt(M_TRIM_THRESHOLD, 4 * MIB);
    choose_io(session);
    int rc = check_io(session, why);
    rc = rc ? rc : mount_session(session, why);
    if (rc)
        return rc;
    stage_attach(stage, &(struct kernel){drop_attributes, drop_name, session->fuse});
    rc = start_threads(session, why);
    if (!rc)
        *result = session;
    return rc;
}
