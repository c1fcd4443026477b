/* An origin in memory, for one thread. A test plays the other nodes, and says which calls fail. */
#pragma once

#include "origin/origin.h"

/* Empties it. Without `ids` it is like an object store: no ids, and no hard links. */
struct origin *there_reset(bool ids);

/* Another node's changes. A write makes a new file, and a removal takes all below the path. */
void there_write(const char *path, const char *text);
void there_fill(const char *path, char byte, size_t size);
void there_set_mtime(const char *path, int64_t mtime);
void there_mkdir(const char *path);
void there_link(const char *from, const char *to);
void there_remove(const char *path);

/* Each gives NULL if there is no such name. */
const struct version *there_version(const char *path);
const char *there_text(const char *path);
/* The first path that contains `part`. */
const char *there_find(const char *part);

/* A request is a call's name and its first path: "put d/f". Any start of one matches it. */

#define ALWAYS (-1)

/* The next `times` such requests fail and change nothing. */
void there_refuse(const char *request, int error, int times);
/* The next such change takes effect, and then gives -EIO. */
void there_lose_reply(const char *request);
/* Ends all of those. */
void there_mend(void);
/* How many it has received. */
unsigned there_count(const char *request);
