/* `stagefs unpack` for a directory with indexed packs: it restores what a view of them shows. */
#pragma once

#include <sys/stat.h>

#include "origin/pack/pack.h"

/* A pack that the search has found. */
struct pack {
    char *path;
    char *target; /* the directory that the user named */
    char *below;  /* the pack's directory, relative to that */
    struct stat st;
    bool indexed; /* it is, or another in its directory */
    bool stays;   /* it was not unpacked */
    size_t turn;  /* to be removed, among those of its directory */
};

/* `packs` are those of one directory, and `target` is where its files go. Sets their turns. */
void restore_view(struct pack *packs, size_t count, int target,
                  const struct unpack_options *options, struct unpack_counts *counts);

/* Only root's own packs are read as root, and give files away. Others keep the group where they
 * may. */
int restore_owner(int fd, const char *name, const struct stat *owner);
/* Opens the directory that the first `length` bytes of `path` name, and follows no symlink. */
int restore_open_below(int at, const char *path, size_t length);
/* A free hidden name, for the caller to free; NULL on failure. */
char *restore_temporary(void);
