#include "fs/request.h"

#include <string.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/process.h"
#include "util/trace.h"

#define REQUEST_NAME(name) #name,
static const char *const kind_names[] = {REQUEST_KINDS(REQUEST_NAME)};

fuse_req_t request_end(struct request *request)
{
    /* This waits for a call of interrupt() that is under way. */
    if (request->call.resume)
        fuse_req_interrupt_func(request->req, NULL, NULL);
    call_finish(request->stage, &request->call);
    if (request->span)
        trace_span("request", kind_names[request->kind], request->span, request->call.id,
                   request->name);
    return request->req;
}

int request_done(struct request *request, int rc)
{
    if (!rc)
        fuse_reply_err(request_end(request), 0);
    return rc;
}

struct fuse_entry_param request_entry(const struct found *found)
{
    return (struct fuse_entry_param){.ino = found->st.st_ino,
                                     .attr = found->st,
                                     .attr_timeout = (double)found->lease / SECOND,
                                     .entry_timeout = (double)found->name_lease / SECOND};
}

int request_found(struct request *request, int rc, const struct found *found)
{
    if (rc)
        return rc;
    struct fuse_entry_param entry = request_entry(found);
    if (fuse_reply_entry(request_end(request), &entry) == -ENOENT)
        op_forget(request->stage, entry.ino, 1);
    return 0;
}

/* Returns whether the request has been answered. */
static bool attempt(struct request *request)
{
    struct process process;

    trace_cause = request->call.id;
    /* Programs expect no EINTR from a file, so only a caller that is being killed gets one. */
    bool dying =
        request->interrupted &&
        (!request->call.pid || (!process_read(request->call.pid, &process) && process.dying));
    int rc = dying ? -EINTR : request->serve(request);
    if (rc && rc != PARKED)
        fuse_reply_err(request_end(request), -rc);
    return rc != PARKED;
}

static void resume(struct call *call)
{
    struct request *request = CONTAINER(call, struct request, call);

    if (attempt(request))
        free(request);
}

static void interrupt(fuse_req_t req, void *data)
{
    struct request *request = data;

    request->interrupted = true;
    call_hurry(request->stage, &request->call);
}

/* With what it points to in the device's buffer. */
static struct request *keep(const struct request *request)
{
    const char *const *const from[] = {&request->name, &request->other_name,
                                       &request->making.target, &request->data};
    size_t sizes[COUNT(from)], total = sizeof *request;

    for (size_t i = 0; i < COUNT(from); i++)
        total += sizes[i] = !*from[i]                   ? 0
                            : from[i] == &request->data ? request->size
                                                        : strlen(*from[i]) + 1;
    struct request *kept = memcpy(must(malloc(total)), request, sizeof *request);
    const char **const to[] = {&kept->name, &kept->other_name, &kept->making.target, &kept->data};
    char *end = (char *)(kept + 1);
    for (size_t i = 0; i < COUNT(from); end += sizes[i++])
        if (*from[i])
            *to[i] = memcpy(end, *from[i], sizes[i]);
    return kept;
}

void request_run(fuse_req_t req, struct request *request)
{
    const struct fuse_ctx *caller = fuse_req_ctx(req);
    struct session *session = fuse_req_userdata(req);

    request->req = req;
    request->session = session;
    request->stage = session->stage;
    request->span = trace_begin();
    request->call = (struct call){.id = request->span ? ++session->numbers : 0,
                                  .pid = caller->pid,
                                  .uid = caller->uid,
                                  .gid = caller->gid,
                                  .began = clock_now()};
    request->call.began = walk_continue(request);
    request->making.umask = caller->umask;
    atomic_fetch_add_explicit(&session->served[request->kind], 1, memory_order_relaxed);
    if (attempt(request))
        return;
    request = keep(request);
    request->call.resume = resume;
    fuse_req_interrupt_func(req, interrupt, request);
    resume(&request->call);
}

uint64_t session_requests(struct session *session)
{
    uint64_t total = 0;

    for (int kind = 0; kind < REQUEST_KIND_COUNT; kind++)
        total += session->served[kind];
    return total;
}

json_t *session_status(struct session *session)
{
    json_t *kinds = json_object();
    int refusal = session->backing_error;

    for (int kind = 0; kind < REQUEST_KIND_COUNT; kind++)
        json_object_set_new(kinds, kind_names[kind],
                            json_integer((json_int_t)session->served[kind]));
    json_t *reason = refusal ? json_sprintf("the kernel refused passthrough: %s", strerror(refusal))
                             : json_string(session->io_reason.text);
    return json_pack("{ss so sI s{sI so}}", "io", session->passthrough ? "passthrough" : "daemon",
                     "io_reason", reason, "open_files", (json_int_t)session->open_files, "absorbed",
                     "total", (json_int_t)session_requests(session), "by_kind", kinds);
}
