/* The proxy: a process of the user's own that stays outside a run's user namespace. Inside, only
 * one uid and one gid have numbers, so a call that names another fails or answers wrongly. A
 * seccomp filter hands such calls to the proxy, which makes them with the same rights.
 *
 * The proxy ends with the last process under the filter, which may be after the run. A `struct
 * proxy` lasts as long as the process that started it, and there is no lock.
 */
#pragma once

#include <stdbool.h>

#include "util/log.h"

struct proxy;

/* The caller has one thread. With `stats` the proxy also answers every stat. */
int proxy_start(bool stats, struct proxy **started, struct why *why);

/* Puts the caller and its descendants under the filter. Call it in a child of the process that
 * started the proxy, after it has made its user namespace and before it executes a program. */
int proxy_attach(struct proxy *proxy, struct why *why);

/* How often a program has tried to copy a group that it could not see. */
unsigned proxy_lost_groups(const struct proxy *proxy);
