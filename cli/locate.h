/* Resolving a user's path while the filesystem that it runs through may hang. */
#pragma once

#include <stdbool.h>

enum location {
    LOCATION_OUTSIDE,
    LOCATION_INSIDE, /* a mount, if no symlink leads out of it again */
    LOCATION_TOP     /* of a mount, which proves that the path has no symlink */
};

/* As path_resolve(), but it asks nothing about a path that `judge` knows as a mount's top. Unless
 * it is to be `patient`, it soon takes one inside a mount as it is spelt. */
int locate(const char *path, enum location (*judge)(const char *resolved), bool patient,
           char **resolved);
