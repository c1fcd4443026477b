/* The servers that need more than HTTP and WebDAV say. */
#pragma once

#include <stddef.h>

enum server {
    SERVER_ORDINARY,
    SERVER_XROOTD,
    SERVER_DCACHE,
    SERVER_MOD_DAV /* Apache's own WebDAV, not an application behind it */
};

/* From the value of a Server header. */
enum server server_named(const char *product);

/* From the answer to a PROPFIND, which XRootD and Apache write in a way of their own. Their Server
 * header would not do: proxies replace it, and plugins and applications answer behind it. */
enum server server_of_listing(const char *bytes, size_t size);

/* The errno that XRootD's error text names, or 0. It gives most of them status 500. */
int server_xrootd_error(const char *text);

/* -EILSEQ, told in origin_detail(), for a path that this server would take for another. */
int server_check_path(enum server server, const char *path);
/* The same, or -ENAMETOOLONG, for a name that is to be made. */
int server_check_new(enum server server, const char *path);

/* Logs what a mount of `origin` cannot promise, as far as that follows from the kind of server. */
void server_warn(enum server server, const char *origin);
