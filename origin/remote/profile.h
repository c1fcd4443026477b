/* The S3 settings that the AWS CLI would use: from its variables, and from a profile in its two
 * files. A zeroed structure is empty, and each is its maker's to clear, also after a failure.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "origin/origin.h"

/* Which profile, and where. It does not change while a job runs. */
struct profile_place {
    char *home, *name;
    bool chosen;                /* by a variable, so it must exist */
    char *config, *credentials; /* absolute */
};

struct profile {
    char *region, *endpoint, *ca_file; /* the last two may be NULL */
    /* The first of these that the CLI would use, or none. */
    char *id, *secret, *token;
    char *command;     /* a credential_process */
    char *unsupported; /* what it is, and the way out */
    const char *file;  /* that has the keys or the command; NULL for the environment */
};

int profile_locate(const struct origin_options *options, struct profile_place *place,
                   struct why *why);
void profile_place_clear(struct profile_place *place);

int profile_read(const struct profile_place *place, struct profile *profile, struct why *why);
void profile_clear(struct profile *profile);
#define auto_profile __attribute__((cleanup(profile_clear)))
