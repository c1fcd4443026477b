/* The kinds of origin, for origin_open(). Each sets `ops`, `can` and `name`; its `close` frees all
 * but `name` and `traffic`, which origin_close() frees. */
#pragma once

#include "origin/origin.h"

int dir_open(const char *location, struct traffic *traffic, struct origin **origin,
             struct why *why);
struct origin *null_open(struct traffic *traffic);
