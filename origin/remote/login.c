#include "origin/remote/login.h"

#include <errno.h>
#include <string.h>

#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/file.h"

#define MOST_TOKEN 16384

struct login {
    char *site, *token_file;
    const char *token, *user, *password;
};

static const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

bool login_given(const char *token_file)
{
    return token_file || variable("STAGEFS_HTTP_TOKEN") || variable("STAGEFS_HTTP_USER");
}

static int clean_token(const char *text, const char *source, char **token, struct why *why)
{
    const char *blank = " \t\r\n";

    text += strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3;
    text += strspn(text, blank);
    size_t size = 0;
    while (text[size] > ' ' && text[size] < 0x7f)
        size++;
    if (!size || text[size + strspn(text + size, blank)])
        return why_set(why, -EACCES, "%s must hold one token, in ASCII, and nothing else", source);
    *token = must(strndup(text, size));
    return 0;
}

/* Leaves *token NULL if there is none. */
static int read_token(const struct login *login, char **token, struct why *why)
{
    if (!login->token_file)
        return login->token ? clean_token(login->token, "STAGEFS_HTTP_TOKEN", token, why) : 0;

    auto_free char *text = NULL;
    int rc = file_load(login->token_file, MOST_TOKEN, &text, NULL);
    if (rc)
        return why_set(why, -EACCES, "cannot read the token file %s: %s", login->token_file,
                       strerror(-rc));
    return clean_token(text, login->token_file, token, why);
}

int login_open(const char *url, const char *token_file, struct login **login, struct why *why)
{
    struct login *made = NEW(struct login);
    auto_free char *token = NULL;

    if (url) {
        made->site = url_site(url);
        made->token = variable("STAGEFS_HTTP_TOKEN");
        made->user = variable("STAGEFS_HTTP_USER");
        made->password = variable("STAGEFS_HTTP_PASSWORD") ?: "";
        made->token_file = token_file ? must(strdup(token_file)) : NULL;
    }
    int rc = read_token(made, &token, why);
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
    free(login->site);
    free(login->token_file);
    free(login);
}

int login_apply(const struct login *login, const char *site, CURL *handle, struct why *why)
{
    bool ours = login->site && !strcmp(login->site, site);
    auto_free char *token = NULL;
    int rc = ours ? read_token(login, &token, why) : 0;

    if (token) {
        libcurl.curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        libcurl.curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, token);
    } else if (ours && login->user) {
        libcurl.curl_easy_setopt(handle, CURLOPT_USERNAME, login->user);
        libcurl.curl_easy_setopt(handle, CURLOPT_PASSWORD, login->password);
    } else {
        libcurl.curl_easy_setopt(handle, CURLOPT_NETRC, (long)CURL_NETRC_OPTIONAL);
    }
    return rc;
}
