/* The origin that is a directory, usually on NFS or Lustre. The caller of dir_open() owns it.
 *
 * It holds one descriptor, of the root, and no lock. Every call walks from there a name at a time
 * and follows no symlink. It uses only what NFS and Lustre have: no rename flag and no O_TMPFILE.
 */
#pragma once

#include "origin/origin.h"

int dir_open(const char *location, struct traffic *traffic, struct origin **origin,
             struct why *why);
