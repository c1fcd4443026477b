/* Mounting, and the handshake with the kernel. */
#include <fcntl.h>
#include <linux/fuse.h>
#include <malloc.h>

#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "fs/request.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define KILLPRIV_V2 (1U << 28) /* of the handshake; older headers lack it */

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
     * bits itself, but see shake_hands(). */
    connection->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_HANDLE_KILLPRIV);
    if (stage_applies_umask(session->stage))
        connection->want |= FUSE_CAP_DONT_MASK;
    /* That would make the kernel check modes too. */
    if (stage_shows_acls(session->stage) && !stage_config(session->stage)->checks_access)
        connection->want |= connection->capable & FUSE_CAP_POSIX_ACL;
    if (rules_use_forever(stage_config(session->stage)->rules))
        connection->want |= connection->capable & FUSE_CAP_CACHE_SYMLINKS;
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

static bool serves_xattrs(const struct session *session)
{
    return stage_config(session->stage)->xattrs || stage_shows_acls(session->stage);
}

/* libfuse 3.14 never passes two flags on, so its answer to the kernel's first request goes through
 * a pipe, to be amended. Without FUSE_PARALLEL_DIROPS one slow lookup stalls its whole directory.
 * Without KILLPRIV_V2, extended attributes cost a request before every write. */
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
    session->drops_set_id = serves_xattrs(session) && in.init.flags & KILLPRIV_V2;
    if (!out.header.error)
        out.init.flags |=
            (in.init.flags & FUSE_PARALLEL_DIROPS) | (session->drops_set_id ? KILLPRIV_V2 : 0);
    return write(fd, &out, size) < 0 ? -errno : out.header.error;
}

static void drop_attributes(void *context, uint64_t ino)
{
    fuse_lowlevel_notify_inval_inode(((struct session *)context)->fuse, ino, -1, 0);
}

static void drop_pages(void *context, uint64_t ino)
{
    fuse_lowlevel_notify_inval_inode(((struct session *)context)->fuse, ino, 0, 0);
}

static void store_byte(void *context, uint64_t ino, uint64_t offset, char byte)
{
    struct fuse_bufvec bytes = FUSE_BUFVEC_INIT(1);

    bytes.buf[0].mem = &byte;
    fuse_lowlevel_notify_store(((struct session *)context)->fuse, ino, (off_t)offset, &bytes, 0);
}

static void drop_name(void *context, uint64_t dir, const char *name)
{
    fuse_lowlevel_notify_inval_entry(((struct session *)context)->fuse, dir, name, strlen(name));
}

static void drain(void *context)
{
    servers_drain(context);
}

/* The kernel cannot be stopped at the cache's limit, so `auto` lets it write only where the bodies'
 * filesystem will stop it soon after. */
static void choose_io(struct session *session)
{
    const struct session_config *config = &session->config;
    struct statvfs st;
    bool shares = config->allow_other && !geteuid();

    session->passthrough =
        session_io_mode(config->io, config->data, &session->io_reason) == IO_PASSTHROUGH;
    session->pass_writes =
        config->io == IO_PASSTHROUGH ||
        (!shares && !statvfs(config->data, &st) && st.f_blocks &&
         st.f_blocks * st.f_frsize / 2 <= stage_config(session->stage)->cache_size);
    if (session->passthrough && !session->pass_writes)
        why_set(&session->io_reason, 0,
                "for reading only, since the bodies' filesystem would not stop a write near %s",
                shares ? "a user's share of the cache" : "the cache's limit");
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

    serve_names(&ops, serves_xattrs(session));
    serve_files(&ops);
    if (stage_keeps_locks(session->stage))
        serve_locks(&ops);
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

int session_start(const struct session_config *config, struct stage *stage, struct session **result,
                  struct why *why)
{
    static struct session only;
    struct session *session = &only;
    struct rlimit files;

    session->config = *config;
    session->stage = stage;
    pthread_mutex_init(&session->walks_lock, NULL);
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
    stage_attach(stage, &(struct kernel){.drop_attributes = drop_attributes,
                                         .drop_name = drop_name,
                                         .drop_pages = drop_pages,
                                         .store_byte = store_byte,
                                         .drain = drain,
                                         .context = session});
    rc = servers_start(session, why);
    if (!rc)
        *result = session;
    return rc;
}
