/* One exchange on a libcurl handle. Only client.c and redirect.c use it. */
#pragma once

#include "origin/remote/client.h"
#include "origin/remote/libraries.h"

struct attempt {
    const struct request *request;
    const char *url; /* the request's, or where it was redirected */
    struct reply *reply;
    struct traffic *traffic;
    int64_t timeout;    /* for a connection that carries nothing */
    enum server server; /* the last that named itself, on the way of redirects */

    /* Results. */
    bool transient; /* another attempt may work */
    unsigned sent;  /* how often it may have reached the server: libcurl repeats it on its own when
                     * a reused connection is dead */
    uint64_t keys;  /* what keys_sign() gave */
    char *redirect; /* the caller's to free */
    bool shunned;   /* the server may have ended the connection for the client's certificate */
    struct why remedy; /* for a refusal */
};

/* `handle` has its credentials and CA file set. Returns 0 if an answer arrived, of any status. */
int attempt_run(struct attempt *attempt, CURL *handle);

/* redirect.c: 0 if the attempt's redirect, which it may mend, can be followed. */
int redirect_accept(struct attempt *attempt);
