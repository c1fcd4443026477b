#include "origin/remote/login.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>

#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define HOSTS "STAGEFS_HTTP_HOSTS"
#define HOST_BYTES "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"
#define BETWEEN_HOSTS ", \t"

struct login {
    char *site, *token_file;
    const char *token, *user, *password, *hosts;
    struct grid *grid; /* NULL if nothing is to be looked for */
    bool is_origin, in_netrc;
    _Atomic bool wants_token, warned;
};

bool login_needs_a_home(const char *token_file)
{
    const char *hosts = variable(HOSTS);

    return (token_file || variable("STAGEFS_HTTP_TOKEN") || variable("STAGEFS_HTTP_USER")) &&
           (!hosts || !strcmp(hosts, "none"));
}

static bool has_tls(const char *site)
{
    return !strncmp(site, "https:", 6);
}

/* The caller frees it. */
static char *host_of(const char *site)
{
    const char *host = strchr(site, '/') + 2;

    return must(strndup(host, strrchr(host, ':') - host));
}

/* A name that begins with a dot stands for the hosts of that domain. */
static bool is_named(const struct login *login, const char *site)
{
    auto_free char *host = host_of(site);
    size_t length = strlen(host);

    for (const char *name = login->hosts; name && *(name += strspn(name, BETWEEN_HOSTS));) {
        size_t size = strcspn(name, BETWEEN_HOSTS);
        if ((*name == '.' ? size < length : size == length) &&
            !strncasecmp(host + length - size, name, size))
            return has_tls(site);
        name += size;
    }
    return false;
}

static bool is_home(const struct login *login, const char *site)
{
    return login->site && !strcmp(login->site, site);
}

/* libcurl reads the file for itself, and does not say whether it found a login. */
static bool netrc_has(const char *site)
{
    auto_free char *path = text_format("%s/.netrc", variable("HOME") ?: ""), *text = NULL;
    auto_free char *host = host_of(site);
    const char *last = "";
    char *rest;

    if (file_load(path, MIB, &text, NULL))
        return false;
    for (char *word = strtok_r(text, " \t\r\n", &rest); word;
         last = word, word = strtok_r(NULL, " \t\r\n", &rest))
        if (!strcasecmp(last, "machine") && !strcasecmp(word, host))
            return true;
    return false;
}

static int read_given_token(const struct login *login, struct credentials *found, struct why *why)
{
    auto_free char *text = NULL;
    int rc = login->token_file ? file_load(login->token_file, MOST_TOKEN, &text, NULL) : 0;

    if (rc)
        return why_set(why, -EACCES, "cannot read the token file %s: %s", login->token_file,
                       strerror(-rc));
    if (!text && !login->token)
        return 0;
    found->token_source = login->token_file ?: "STAGEFS_HTTP_TOKEN";
    found->token = token_trim(text ?: login->token);
    if (!found->token || !*found->token)
        return why_set(why, -EACCES, "%s must hold one token, in ASCII, and nothing else",
                       found->token_source);
    return 0;
}

static int read_settings(struct login *login, const struct home *home,
                         const struct origin_options *options, struct why *why)
{
    const char *hosts = variable(HOSTS);
    bool none = hosts && !strcmp(hosts, "none");

    if (hosts && hosts[strspn(hosts, HOST_BYTES BETWEEN_HOSTS)])
        return why_set(why, -EINVAL,
                       HOSTS " is '%s'; give host names or domains, with no scheme, port or *, as "
                             "in 'se.example.org,.pool.example.org'",
                       hosts);
    login->hosts = none ? NULL : hosts;
    login->site = home->url ? url_site(home->url) : NULL;
    login->is_origin = home->kind != HOME_OF_INPUTS;
    login->wants_token = home->kind == HOME_DAV_ORIGIN;
    login->token = variable("STAGEFS_HTTP_TOKEN");
    login->user = variable("STAGEFS_HTTP_USER");
    login->password = variable("STAGEFS_HTTP_PASSWORD") ?: "";
    login->token_file = options->token_file ? must(strdup(options->token_file)) : NULL;
    login->grid = none ? NULL : grid_open(options->mountpoint);
    login->in_netrc = login->site && netrc_has(login->site);

    auto_credentials struct credentials given = {0};
    return login->site || login->hosts ? read_given_token(login, &given, why) : 0;
}

int login_open(const struct home *home, const struct origin_options *options, struct login **login,
               struct why *why)
{
    struct login *made = NEW(struct login);
    int rc = home ? read_settings(made, home, options, why) : 0;

    if (rc)
        login_close(made);
    else
        *login = made;
    return rc;
}

void login_close(struct login *login)
{
    if (!login)
        return;
    grid_close(login->grid);
    free(login->site);
    free(login->token_file);
    free(login);
}

void credentials_clear(struct credentials *credentials)
{
    free(credentials->token);
    certificate_clear(&credentials->certificate);
}

static bool gets_found_ones(const struct login *login, const char *site)
{
    return is_named(login, site) || (login->is_origin && is_home(login, site) && has_tls(site));
}

int login_find(struct login *login, struct credentials *found, struct why *why)
{
    const bool home = is_home(login, found->site), named = is_named(login, found->site);

    /* A stranger does not get to choose what is asked for in the user's name. */
    if (!(home || named) || !(is_home(login, found->first) || is_named(login, found->first)))
        return 0;
    int rc = read_given_token(login, found, why);
    found->password = !found->token && login->user;
    if (rc || !login->grid || !gets_found_ones(login, found->site))
        return rc;
    found->certificate = grid_certificate(login->grid, &found->flaw);
    if (!*found->flaw.text)
        login->warned = false;
    else if (!atomic_exchange(&login->warned, true))
        log_warning("going on without a certificate: %s", found->flaw.text);
    if (found->token || found->password || (home && login->in_netrc) ||
        !(named || login->wants_token))
        return 0;
    return grid_token(login->grid, &found->token, &found->token_source, why);
}

/* libcurl reuses a connection, or a TLS session, only for the same bytes here. */
static void set_pem(CURL *handle, CURLoption option, char *text)
{
    libcurl.curl_easy_setopt(handle, option,
                             &(struct curl_blob){text, strlen(text), CURL_BLOB_COPY});
}

void login_apply(const struct login *login, const struct credentials *credentials, CURL *handle)
{
    if (credentials->certificate.chain) {
        set_pem(handle, CURLOPT_SSLCERT_BLOB, credentials->certificate.chain);
        set_pem(handle, CURLOPT_SSLKEY_BLOB, credentials->certificate.key);
    }
    if (credentials->token) {
        libcurl.curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        libcurl.curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, credentials->token);
    } else if (credentials->password) {
        libcurl.curl_easy_setopt(handle, CURLOPT_USERNAME, login->user);
        libcurl.curl_easy_setopt(handle, CURLOPT_PASSWORD, login->password);
    } else if (!strcmp(credentials->site, credentials->first)) {
        libcurl.curl_easy_setopt(handle, CURLOPT_NETRC, (long)CURL_NETRC_OPTIONAL);
    }
}

static bool differ(const char *one, const char *other)
{
    return strcmp(one ?: "", other ?: "");
}

bool login_has_others(struct login *login, const struct credentials *refused, bool demanded)
{
    auto_credentials struct credentials now = {refused->site, refused->first};

    if (demanded && is_home(login, refused->site))
        login->wants_token = true;
    /* The next attempt tells what is wrong with them. */
    return login_find(login, &now, NULL) || differ(now.token, refused->token) ||
           differ(now.certificate.chain, refused->certificate.chain) ||
           differ(now.certificate.key, refused->certificate.key);
}

/* Where credentials are that this site does not get, or NULL. */
static const char *withheld(const struct login *login, const char *site)
{
    auto_credentials struct credentials other = {0};

    if (!is_home(login, site) && (login->token_file || login->token))
        return login->token_file ?: "STAGEFS_HTTP_TOKEN";
    if (!login->grid || gets_found_ones(login, site))
        return NULL;
    grid_token(login->grid, &other.token, &other.token_source, NULL);
    other.certificate = grid_certificate(login->grid, &other.flaw);
    return other.token_source ?: other.certificate.source;
}

void login_remedy(const struct login *login, const struct credentials *refused, bool demanded,
                  struct why *remedy)
{
    const char *token = refused->token_source, *certificate = refused->certificate.source;
    const char *unsent = token || refused->password ? NULL : withheld(login, refused->site);
    auto_free char *host = host_of(refused->site);

    if (*refused->flaw.text && !token)
        why_set(remedy, 0, "; %s", refused->flaw.text);
    else if (token || certificate)
        why_set(remedy, 0, "; check that the %s from %s is valid, and what it allows",
                token ? "token" : "certificate", token ?: certificate);
    else if (unsent && !has_tls(refused->site))
        why_set(remedy, 0, "; what %s holds is not sent to %s without TLS", unsent, host);
    else if (unsent)
        why_set(remedy, 0, "; to send %s what %s holds, add that host to " HOSTS, host, unsent);
    else if (demanded)
        why_set(remedy, 0,
                "; give credentials in ~/.netrc, --token-file, STAGEFS_HTTP_USER, BEARER_TOKEN or "
                "X509_USER_PROXY");
}
