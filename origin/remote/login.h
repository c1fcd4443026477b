/* Credentials for HTTP and WebDAV, and which server gets which. Those that the user gave to stagefs
 * go to one site. Those that were only found (grid.h) go to the origin alone, over TLS. Both also
 * go to the hosts in STAGEFS_HTTP_HOSTS, over TLS. Any thread may use a login.
 */
#pragma once

#include <stdbool.h>

#include "origin/origin.h"
#include "origin/remote/grid.h"
#include "origin/remote/libraries.h"

struct login;

/* The site that gets what the user gave. */
struct home {
    const char *url; /* or NULL */
    enum {
        HOME_OF_INPUTS,
        HOME_WEB_ORIGIN, /* most are public, so it gets a token that was found only if it asks */
        HOME_DAV_ORIGIN
    } kind;
};

/* What one request carries. */
struct credentials {
    const char *site;
    const char *first; /* the site that it went to before any redirect */

    char *token;
    const char *token_source;
    bool password;
    struct certificate certificate;
    struct why flaw; /* of a certificate that was left out */
};

void credentials_clear(struct credentials *credentials);
#define auto_credentials __attribute__((cleanup(credentials_clear)))

/* Whether the user gave any, apart from netrc, without saying which hosts they are for. */
bool login_needs_a_home(const char *token_file);

/* With no `home`, only netrc is used. */
int login_open(const struct home *home, const struct origin_options *options, struct login **login,
               struct why *why);
void login_close(struct login *login);

/* Fills in all after `first`. Files are read each time, since they are renewed while a job
 * runs. */
int login_find(struct login *login, struct credentials *found, struct why *why);
void login_apply(const struct login *login, const struct credentials *credentials, CURL *handle);

/* After a refusal: whether there are others by now. `demanded` if the server has said that it wants
 * some. */
bool login_has_others(struct login *login, const struct credentials *refused, bool demanded);
/* What the user can do about a refusal, after "; "; or "". */
void login_remedy(const struct login *login, const struct credentials *refused, bool demanded,
                  struct why *remedy);
