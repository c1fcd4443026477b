/* The origin "null:": an empty directory that takes every change at once and keeps none. */
#pragma once

#include "origin/origin.h"

struct origin *null_open(struct traffic *traffic);
