/* The credentials that grid tools leave for their user: a bearer token, found as the WLCG Bearer
 * Token Discovery specifies, and an X.509 proxy or certificate. Files are read at each call, since
 * they are renewed while a job runs. Safe from any thread; a lock of its own guards what it
 * remembers of the certificate.
 */
#pragma once

#include "util/log.h"

#define MOST_TOKEN 16384

struct grid;

/* `source` is a variable or a file, for messages, and lasts as long as the grid. */
struct certificate {
    char *chain, *key; /* in PEM; NULL if there is none */
    const char *source;
};

/* A file below `mountpoint`, which may be NULL, is read now and never again. */
struct grid *grid_open(const char *mountpoint);
void grid_close(struct grid *grid);

/* Leaves *token NULL if there is none. */
int grid_token(const struct grid *grid, char **token, const char **source, struct why *why);

/* The first that can be used. If there is none, `flaw` tells of one that cannot, or stays "". */
struct certificate grid_certificate(struct grid *grid, struct why *flaw);
void certificate_clear(struct certificate *certificate);

/* The directory of the grid's certificate authorities, to be freed; or NULL. */
char *grid_authorities(void);

/* The token in a file's or a variable's text, without the white space around it; "" if that is all.
 * NULL if it holds more, or anything but ASCII. */
char *token_trim(const char *text);
/* NULL if it is unset or empty. */
const char *variable(const char *name);
