/* The rescue archives of an origin, as commands name and show them. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "util/log.h"

/* Resolves an origin that a user has named, for the caller to free. It refuses what can hold no
 * archive, and a directory that a live mount covers. */
int archives_origin(const char *path, char **origin, struct why *why);

/* Adds rescue_describe() of each of the caller's archives at `path`, with "origin" and "uid"; for
 * root, of everyone's. Logs those that cannot be read, and returns whether there was none. */
bool archives_describe(const char *path, json_t *descriptions);
void archives_print(const json_t *description);
