/* Questions to daemons, for status, pending and set. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "util/log.h"
#include "util/units.h"

/* The mounts that a command is about, as [{"mountpoint", "state", "path"}]; "path" is relative to
 * the mount's root. That is the mount that holds `path`, or else those that hold it in other
 * namespaces, or the one whose state it is. For NULL it is the one that holds the current
 * directory, or else all that inquiry_all() finds; it is an error if there is none. */
int inquiry_mounts(const char *path, json_t **mounts, struct why *why);
/* The same for a path. `patient` is as for locate(). */
int inquiry_path(const char *path, bool patient, json_t **mounts, struct why *why);

/* The caller's mounts on this node, in any namespace, and dead ones too; for root, everyone's. */
json_t *inquiry_all(void);

/* Sends `request`, which it frees, to one of those. A daemon that is stopped is given up on. */
int inquiry_ask(const json_t *mount, json_t *request, json_t **reply, struct why *why);

/* A reply's text, safe to print whatever the daemon sent; "" if it has none. The caller frees it.
 */
char *reply_text(const json_t *reply, const char *key);
/* A reply's number, by a path such as "cache.used"; 0 if it has none. */
double reply_number(const json_t *reply, const char *path);
struct units_text reply_size(const json_t *reply, const char *path);
struct units_text reply_age(const json_t *reply, const char *path);

/* Prints `value` as one line. */
void print_json(const json_t *value);
