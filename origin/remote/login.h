/* Credentials for HTTP and WebDAV, from the environment or a token file. They go to one site only;
 * for any other, libcurl looks in netrc. A login never changes, so any thread may use it.
 */
#pragma once

#include <stdbool.h>

#include "origin/remote/libraries.h"
#include "util/log.h"

struct login;

/* Whether the user gave any, apart from netrc. */
bool login_given(const char *token_file);

/* `url` names the site; with NULL only netrc is used. */
int login_open(const char *url, const char *token_file, struct login **login, struct why *why);
void login_close(struct login *login);

/* Sets the credentials for a request to `site`. The token file is read each time, since tokens are
 * renewed while a job runs. */
int login_apply(const struct login *login, const char *site, CURL *handle, struct why *why);
