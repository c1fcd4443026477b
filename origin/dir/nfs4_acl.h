/* NFSv4 ACLs, in the encoding of RFC 7530 that system.nfs4_acl has. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether it says just what `mode` says, and passes nothing on to new files. */
bool nfs4_acl_is_mode(const char *acl, size_t size, uint32_t mode);
/* Takes from the owning group and from everyone what `mode` denies them; and from named users and
 * groups all rights to the bytes, if `mode` is for the owner alone and the ACL was not. */
void nfs4_acl_limit(char *acl, size_t size, uint32_t mode);
