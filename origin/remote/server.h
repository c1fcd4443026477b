/* The servers of research storage, where they depart from HTTP and WebDAV. */
#pragma once

enum server {
    SERVER_ORDINARY,
    SERVER_XROOTD,
    SERVER_DCACHE
};

/* From the value of a Server header. */
enum server server_named(const char *product);

/* The errno that XRootD's error text names, or 0. It gives most of them status 500. */
int server_xrootd_error(const char *text);

/* -EILSEQ, told in origin_detail(), for a path that this server would take for another. */
int server_check_path(enum server server, const char *path);
/* The same, or -ENAMETOOLONG, for a name that is to be made. */
int server_check_new(enum server server, const char *path);

/* Logs what a mount of `origin` cannot promise, as far as that follows from the kind of server. */
void server_warn(enum server server, const char *origin);
