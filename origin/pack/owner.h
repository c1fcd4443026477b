/* Root acting as a pack's owner for a while. The ids are the whole process's, so the caller has one
 * thread. For other users these do nothing.
 */
#pragma once

#include <sys/types.h>

/* Takes that user's effective ids and groups, and with them loses every capability. A uid without
 * an account gets no group but the one that stands for none. */
int owner_enter(uid_t uid);

/* Returns to root's own. Call it after owner_enter(), even one that failed. */
void owner_leave(void);
