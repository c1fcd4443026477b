#include "origin/remote/attempt.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_HEAD (256 * KIB)
#define SMALL_BODY (64 * KIB)

#define SET(option, value) libcurl.curl_easy_setopt(handle, CURLOPT_##option, value)

struct exchange {
    struct attempt *attempt;
    const struct request *request;
    struct reply *reply;
    uint64_t body_size, body_sent, head_size;
    int64_t active; /* when bytes last moved; time spent in the callbacks is not a stall */
    int outcome;    /* of the callback that ended the exchange */
    bool receiving;
};

static bool succeeded(const struct reply *reply)
{
    return reply->status / 100 == 2;
}

static int end_head(struct exchange *exchange)
{
    struct receiver *receiver = exchange->request->receiver;
    struct reply *reply = exchange->reply;

    reply->server = exchange->attempt->server = reply->server ?: exchange->attempt->server;
    if (!receiver || !succeeded(reply) || TAKE_AS(exchange->receiving, true))
        return 0;
    return receiver->head(receiver, reply);
}

static size_t on_header(char *line, size_t one, size_t size, void *context)
{
    struct exchange *exchange = context;

    exchange->active = clock_now();
    exchange->head_size += size;
    if (exchange->head_size > MOST_HEAD) {
        exchange->outcome = why_set(origin_detail(), -EPROTO, "the server's headers do not end");
        return 0;
    }
    reply_add_line(exchange->reply, line, size);
    if (*line == '\r' || *line == '\n')
        exchange->outcome = end_head(exchange);
    return exchange->outcome ? 0 : size;
}

static int take_body(struct exchange *exchange, const char *bytes, size_t size)
{
    struct receiver *receiver = exchange->request->receiver;
    struct reply *reply = exchange->reply;
    size_t limit =
        succeeded(reply) && exchange->request->limit ? exchange->request->limit : SMALL_BODY;

    if (receiver && succeeded(reply))
        return end_head(exchange) ?: receiver->bytes(receiver, bytes, size);
    if (reply->body.size + size <= limit) {
        bytes_add(&reply->body, bytes, size);
        return 0;
    }
    if (!succeeded(reply))
        return RECEIVER_DONE;
    return why_set(origin_detail(), -EMSGSIZE, "the server's answer is longer than %s",
                   units_size(limit).text);
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context)
{
    struct exchange *exchange = context;

    exchange->outcome = take_body(exchange, bytes, size);
    exchange->active = clock_now();
    return exchange->outcome ? 0 : size;
}

static size_t on_upload(char *buffer, size_t one, size_t room, void *context)
{
    struct exchange *exchange = context;
    const struct request *request = exchange->request;
    uint64_t left = exchange->body_size - exchange->body_sent;
    size_t size = left < room ? left : room;

    if (request->text) {
        memcpy(buffer, request->text + exchange->body_sent, size);
    } else if (size) {
        int rc = request->source->read(request->source->context, buffer, size,
                                       request->offset + exchange->body_sent);
        if (rc < 0) {
            exchange->outcome = rc;
            return CURL_READFUNC_ABORT;
        }
        traffic_bytes(exchange->attempt->traffic, TRAFFIC_write, size);
    }
    exchange->body_sent += size;
    exchange->active = clock_now();
    return size;
}

static int on_rewind(void *context, curl_off_t offset, int whence)
{
    struct exchange *exchange = context;

    exchange->body_sent = offset;
    return CURL_SEEKFUNC_OK;
}

static int on_tick(void *context, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                   curl_off_t sent)
{
    struct exchange *exchange = context;

    return clock_now() - exchange->active > exchange->attempt->timeout;
}

static int on_socket(void *context, curl_socket_t fd, curlsocktype purpose)
{
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
}

#if CURL_AT_LEAST_VERSION(7, 80, 0)
static int on_sending(void *context, char *peer, char *self, int peer_port, int self_port)
{
    ((struct attempt *)context)->sent++;
    return CURL_PREREQFUNC_OK;
}
#endif

static void set_transport(CURL *handle, struct exchange *exchange)
{
    SET(NOSIGNAL, 1L);
    SET(USERAGENT, "stagefs/" STAGEFS_VERSION);
    /* Parallel ranges want a connection each, which leaves HTTP/2 nothing to add. */
    SET(HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    SET(BUFFERSIZE, (long)(512 * KIB));
    SET(UPLOAD_BUFFERSIZE, (long)(512 * KIB));
    SET(SUPPRESS_CONNECT_HEADERS, 1L);
    SET(SOCKOPTFUNCTION, on_socket);
    SET(NOPROGRESS, 0L);
    SET(XFERINFOFUNCTION, on_tick);
    SET(XFERINFODATA, exchange);
    SET(HEADERFUNCTION, on_header);
    SET(HEADERDATA, exchange);
    SET(WRITEFUNCTION, on_body);
    SET(WRITEDATA, exchange);
#if CURL_AT_LEAST_VERSION(7, 80, 0)
    SET(PREREQFUNCTION, on_sending);
    SET(PREREQDATA, exchange->attempt);
#endif
}

static void set_request(CURL *handle, struct exchange *exchange)
{
    const struct request *request = exchange->request;

    SET(URL, exchange->attempt->url);
    if (!strcmp(request->method, "HEAD"))
        SET(NOBODY, 1L);
    else
        SET(CUSTOMREQUEST, request->method);
    if (request->receiver && request->receiver->range)
        SET(RANGE, request->receiver->range(request->receiver));
    if (request->text || request->source) {
        exchange->body_size = request->text ? strlen(request->text) : request->size;
        SET(UPLOAD, 1L);
        SET(INFILESIZE_LARGE, (curl_off_t)exchange->body_size);
        SET(READFUNCTION, on_upload);
        SET(READDATA, exchange);
        SET(SEEKFUNCTION, on_rewind);
        SET(SEEKDATA, exchange);
    }
}

static int describe_failure(struct exchange *exchange, CURLcode code, const char *text)
{
    struct why *why = origin_detail();

    text = *text ? text : libcurl.curl_easy_strerror(code);
    switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return why_set(
            why, -EACCES,
            "%s; name the server's certificate authority with --ca-file or X509_CERT_DIR", text);
    case CURLE_SSL_CERTPROBLEM:
        /* Its key may have been read in the middle of a renewal. */
        exchange->attempt->shunned = true;
        return why_set(why, -EACCES, "%s", text);
    case CURLE_URL_MALFORMAT:
    case CURLE_UNSUPPORTED_PROTOCOL:
        return why_set(why, -EPROTO, "%s", libcurl.curl_easy_strerror(code));
    default:
        exchange->attempt->transient = true;
    }
    /* With TLS 1.3 the client has begun to send by then, and may get a reset for the alert. */
    exchange->attempt->shunned = !exchange->reply->status &&
                                 !strncasecmp(exchange->attempt->url, "https:", 6) &&
                                 (code == CURLE_SSL_CONNECT_ERROR || code == CURLE_RECV_ERROR ||
                                  code == CURLE_SEND_ERROR || code == CURLE_GOT_NOTHING);
    if (code == CURLE_ABORTED_BY_CALLBACK || code == CURLE_OPERATION_TIMEDOUT)
        return why_set(why, -ETIMEDOUT, "the server was silent for %s (STAGEFS_HTTP_TIMEOUT)",
                       units_duration(exchange->attempt->timeout).text);
    return why_set(why,
                   code == CURLE_COULDNT_CONNECT        ? -ECONNREFUSED
                   : code == CURLE_COULDNT_RESOLVE_HOST ? -EHOSTUNREACH
                                                        : -EIO,
                   "%s", text);
}

int attempt_run(struct attempt *attempt, CURL *handle)
{
    const struct request *request = attempt->request;
    struct exchange exchange = {.attempt = attempt, .request = request, .reply = attempt->reply};
    char error[CURL_ERROR_SIZE] = "", *redirect = NULL;

    set_transport(handle, &exchange);
    set_request(handle, &exchange);
    SET(ERRORBUFFER, error);

    int64_t began = traffic_begin(attempt->traffic, request->kind);
    exchange.active = clock_now();
    CURLcode code = libcurl.curl_easy_perform(handle);
    traffic_end(attempt->traffic, request->kind, began, request->path);

    if (!attempt->sent && code != CURLE_COULDNT_CONNECT && code != CURLE_COULDNT_RESOLVE_HOST &&
        code != CURLE_PEER_FAILED_VERIFICATION)
        attempt->sent = 1;
    if (!code && request->receiver && succeeded(attempt->reply))
        exchange.outcome = end_head(&exchange);
    if (exchange.outcome < 0)
        return exchange.outcome;
    if (code && exchange.outcome != RECEIVER_DONE)
        return describe_failure(&exchange, code, error);
    libcurl.curl_easy_getinfo(handle, CURLINFO_REDIRECT_URL, &redirect);
    attempt->redirect = redirect ? must(strdup(redirect)) : NULL;
    return 0;
}
