#include "origin/remote/client.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/attempt.h"
#include "origin/remote/keys.h"
#include "origin/remote/login.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_IDLE 64
#define MOST_REDIRECTS 8
#define FIRST_PAUSE (200 * MILLISECOND)
#define LONGEST_PAUSE (300 * SECOND)

struct client {
    struct traffic *traffic;
    struct login *login;
    char *ca_file, *ca_directory;
    int64_t timeout;
    uint64_t retries;

    pthread_mutex_t lock;
    CURL *idle[MOST_IDLE]; /* each keeps its connections open */
    unsigned idle_count;
};

static int read_settings(struct client *client, const char *ca_file, struct why *why)
{
    const char *timeout = getenv("STAGEFS_HTTP_TIMEOUT"), *retries = getenv("STAGEFS_HTTP_RETRIES");

    client->timeout = 30 * SECOND;
    client->retries = 4;
    if (timeout && (units_parse_duration(timeout, &client->timeout) || !client->timeout))
        return why_set(why, -EINVAL, "STAGEFS_HTTP_TIMEOUT is '%s'; give a duration such as 30s",
                       timeout);
    const char *rest = retries ? web_number(retries, &client->retries) : "";
    if (!rest || *rest || client->retries > 20)
        return why_set(why, -EINVAL, "STAGEFS_HTTP_RETRIES is '%s'; give a number from 0 to 20",
                       retries);
    if (ca_file && !(client->ca_file = realpath(ca_file, NULL)))
        return why_set(why, -errno, "cannot read the CA file %s: %m", ca_file);
    struct stat st;
    bool directory = ca_file && !stat(client->ca_file, &st) && S_ISDIR(st.st_mode);
    client->ca_directory = directory ? TAKE(client->ca_file) : grid_authorities();
    return 0;
}

int client_open(const struct home *home, const struct origin_options *options,
                struct traffic *traffic, struct client **client, struct why *why)
{
    struct client *made = NEW(struct client);

    made->traffic = traffic;
    pthread_mutex_init(&made->lock, NULL);
    int rc = libraries_load_web(why) ?: read_settings(made, options->ca_file, why);
    if (!rc)
        rc = login_open(home, options, &made->login, why);
    if (rc)
        client_close(made);
    else
        *client = made;
    return rc;
}

void client_disconnect(struct client *client)
{
    pthread_mutex_lock(&client->lock);
    while (client->idle_count)
        libcurl.curl_easy_cleanup(client->idle[--client->idle_count]);
    pthread_mutex_unlock(&client->lock);
}

void client_close(struct client *client)
{
    if (!client)
        return;
    client_disconnect(client);
    login_close(client->login);
    pthread_mutex_destroy(&client->lock);
    free(client->ca_file);
    free(client->ca_directory);
    free(client);
}

static CURL *take_handle(struct client *client)
{
    pthread_mutex_lock(&client->lock);
    CURL *handle = client->idle_count ? client->idle[--client->idle_count] : NULL;
    pthread_mutex_unlock(&client->lock);
    return handle ?: must(libcurl.curl_easy_init());
}

static void return_handle(struct client *client, CURL *handle, bool reusable)
{
    libcurl.curl_easy_reset(handle);
    pthread_mutex_lock(&client->lock);
    if (reusable && client->idle_count < MOST_IDLE)
        client->idle[client->idle_count++] = TAKE(handle);
    pthread_mutex_unlock(&client->lock);
    if (handle)
        libcurl.curl_easy_cleanup(handle);
}

static void add_header(struct curl_slist **headers, const char *line)
{
    *headers = must(libcurl.curl_slist_append(*headers, line));
}

static void sign(struct attempt *attempt, CURL *handle, struct curl_slist **headers)
{
#if HAVE_S3
    const struct signing *signing = attempt->request->signing;

    attempt->keys = keys_sign(signing->keys, signing->region, handle, headers);
#endif
}

/* Whether keys that may have caused a failure have been replaced. If not, the cause is named. */
static bool has_new_keys(const struct attempt *attempt, bool may_repeat, int *rc)
{
#if HAVE_S3
    const struct signing *signing = attempt->request->signing;

    if (!signing || !keys_suspect(attempt->reply))
        return false;
    if (may_repeat && keys_renew(signing->keys, attempt->keys))
        return true;
    *rc = keys_explain(signing->keys, attempt->reply, *rc);
#endif
    return false;
}

/* XRootD does so after most answers but a success, even if it says that it will not. A change that
 * then finds the connection dead could not be told from one whose answer was lost. */
static bool hangs_up(const struct reply *reply)
{
    const char *said = reply_header(reply, "connection");

    return reply->server == SERVER_XROOTD && reply->status / 100 != 2 && said &&
           strcasecmp(said, "close");
}

/* Nothing that signs the request goes to another site than its own. */
static int run_attempt(struct client *client, struct attempt *attempt,
                       const struct credentials *credentials)
{
    const struct request *request = attempt->request;
    struct curl_slist *headers = NULL;
    CURL *handle = take_handle(client);

    for (const char *const *line = request->headers; line && *line; line++)
        add_header(&headers, *line);
    /* A pool of dCache keeps one of its few movers for as long as the connection lasts. */
    if (strstr(attempt->url, "dcache-http-uuid="))
        add_header(&headers, "Connection: close");
    if (!request->signing)
        login_apply(client->login, credentials, handle);
    else if (!strcmp(credentials->site, credentials->first))
        sign(attempt, handle, &headers);
    if (client->ca_file)
        libcurl.curl_easy_setopt(handle, CURLOPT_CAINFO, client->ca_file);
    if (client->ca_directory)
        libcurl.curl_easy_setopt(handle, CURLOPT_CAPATH, client->ca_directory);
    libcurl.curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    int rc = attempt_run(attempt, handle);
    return_handle(client, handle, !hangs_up(attempt->reply));
    libcurl.curl_slist_free_all(headers);
    return rc;
}

/* `first` is the request's own site. A refusal is followed by one more exchange if there are other
 * credentials by then. */
static int run_logged_in(struct client *client, struct attempt *attempt, const char *first)
{
    auto_free char *site = url_site(attempt->url);
    struct reply *reply = attempt->reply;
    const bool signs = attempt->request->signing;

    for (bool repeated = false;; repeated = true) {
        auto_credentials struct credentials sent = {site, first};
        reply_clear(reply);
        attempt->sent = 0;
        int rc = signs ? 0 : login_find(client->login, &sent, origin_detail());
        /* A file may be in the middle of its renewal. */
        attempt->transient = rc;
        if (rc)
            return rc;
        rc = run_attempt(client, attempt, &sent);
        /* XRootD has no other answer for a client without credentials. */
        bool demanded =
            reply->status == 401 || (reply->status == 403 && reply->server == SERVER_XROOTD);
        bool shunned = rc && attempt->shunned;
        if (signs || !(demanded || shunned || reply->status == 403))
            return rc;
        if (!repeated && attempt->sent < 2 && login_has_others(client->login, &sent, demanded))
            continue;
        login_remedy(client->login, &sent, demanded, &attempt->remedy);
        return rc ? why_set(origin_detail(), rc, "%s%s", origin_detail()->text,
                            attempt->remedy.text)
                  : 0;
    }
}

/* Follows redirects here, not in libcurl, which would send netrc's `default` login and the headers
 * of a signature to any host. */
static int run_with_redirects(struct client *client, struct attempt *attempt)
{
    auto_free char *first = url_site(attempt->request->url), *url = NULL;

    if (!first)
        return why_set(origin_detail(), -EINVAL, "the URL is malformed");
    for (int hops = 0; hops <= MOST_REDIRECTS; hops++) {
        attempt->url = url ?: attempt->request->url;
        int rc = run_logged_in(client, attempt, first);
        if (rc || !attempt->redirect)
            return rc;
        rc = redirect_accept(attempt);
        free(url);
        url = TAKE(attempt->redirect);
        if (rc)
            return rc;
    }
    return why_set(origin_detail(), -EPROTO, "the server redirects more than %d times",
                   MOST_REDIRECTS);
}

static int judge_status(struct attempt *attempt)
{
    struct reply *reply = attempt->reply;
    long status = reply->status;

    if (status / 100 == 2 && !(attempt->request->checks_body && reply_read_code(reply)))
        return 0;
    if (attempt->request->signing)
        reply_read_code(reply);
    int rc = reply_error(reply);
    attempt->transient =
        status / 100 == 2 || rc == -EAGAIN || rc == -ETIMEDOUT || (status / 100 == 5 && rc == -EIO);
    return why_set(origin_detail(), rc, "HTTP %ld%s%s%s", status, *reply->code ? ": " : "",
                   reply->code, attempt->remedy.text);
}

static int64_t retry_after(const struct reply *reply)
{
    const char *text = reply_header(reply, "retry-after");
    uint64_t seconds;

    if (web_number(text, &seconds))
        return seconds > LONGEST_PAUSE / SECOND ? FOREVER : (int64_t)seconds * SECOND;
    int64_t until = web_time(text), now = web_time(reply_header(reply, "date"));
    now = now > 0 ? now : clock_wall();
    return until > now ? until - now : 0;
}

/* Returns false if the server wants a longer pause than a request may take. */
static bool pause_before_retry(const struct reply *reply, unsigned failures)
{
    int64_t backoff = FIRST_PAUSE << (failures < 8 ? failures - 1 : 7), asked = retry_after(reply);

    if (asked > LONGEST_PAUSE) {
        why_set(origin_detail(), 0, "%s; the server asks for a pause of more than %s",
                origin_detail()->text, units_duration(LONGEST_PAUSE).text);
        return false;
    }
    /* The clock's low digits keep many nodes from returning at one moment. */
    backoff += backoff / 2000 * (clock_now() / MICROSECOND % 1000);
    struct timespec pause = clock_to_timespec(asked > backoff ? asked : backoff);
    while (nanosleep(&pause, &pause) && errno == EINTR)
        continue;
    return true;
}

int client_send(struct client *client, const struct request *request, struct reply *reply)
{
    auto_reply struct reply unwanted = {0};
    bool unsure = false, renewed = false;
    int rc;

    reply = reply ?: &unwanted;
    for (unsigned failures = 0;;) {
        struct attempt attempt = {request, .reply = reply, .traffic = client->traffic,
                                  .timeout = client->timeout};
        rc = run_with_redirects(client, &attempt) ?: judge_status(&attempt);
        if (!rc) {
            *origin_detail()->text = 0;
            return 0;
        }
        unsure |= attempt.sent > 1;
        if (has_new_keys(&attempt, !renewed, &rc)) {
            renewed = true;
            continue;
        }
        if (!attempt.transient)
            break;
        unsure |= attempt.sent && reply->status / 100 != 4;
        if (request->receiver && TAKE_AS(request->receiver->progressed, false))
            failures = 0;
        if (++failures > client->retries || !pause_before_retry(reply, failures))
            return rc;
        log_info("retrying %s of '%s': %s", request->method, request->path, origin_detail()->text);
    }
    if (request->changes && unsure)
        return why_set(origin_detail(), -EIO, "%s, after an attempt that may have worked",
                       origin_detail()->text);
    return rc;
}
