/* What is in use below a directory of this host, as far as /proc and the files themselves show
 * it to this user. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Sorted paths from that directory. Start with a zeroed one. */
struct busy {
    char **paths;
    size_t count;
};

/* Files that are open or mapped for writing, and working directories. */
void busy_find_users(struct busy *busy, const char *directory);
void busy_find_mounts(struct busy *busy, const char *directory);
bool busy_has(const struct busy *busy, const char *path);
void busy_clear(struct busy *busy);

/* Whether other hosts have that directory too, and keep what they write for a while. */
bool busy_is_shared(const char *directory);
/* Why a regular file is seen to be in use, also by another user or host; or NULL. */
const char *busy_ask_file(const char *path);
