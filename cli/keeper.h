/* Running a user's command. Three processes take part. The one that the user started only passes
 * signals on, and ends as its child does. That child is the keeper: it runs the command, adopts its
 * orphans, and outlives a SIGKILL of the first, so that it can end the whole tree.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "util/log.h"

/* Returns in the keeper. */
void keeper_split(void);

/* Starts the command. `prepare` runs in its process first, and may be NULL. Returns once the
 * command runs or has failed to; from then on signals wait for keeper_wait(). */
int keeper_spawn(char **command, int (*prepare)(void *context, struct why *why), void *context,
                 struct why *why);

enum keeper_event {
    KEEPER_ENDED, /* the command has; see keeper_status() */
    KEEPER_EMPTY, /* so have all that it left behind */
    KEEPER_TERM,  /* SIGTERM came, and is the caller's to pass on */
    KEEPER_DEADLINE,
};

/* Passes other signals to the command, and kills the tree if the first process is killed. */
enum keeper_event keeper_wait(int64_t deadline);

/* Signals the command or, once it has ended, the processes that it left behind. */
void keeper_signal(int number);
/* Kills the command and all below it, and waits for them. */
void keeper_kill(void);

/* The command's wait status. */
int keeper_status(void);

/* After the command: lets the terminal reach the keeper again, and forgets earlier signals. */
void keeper_rejoin(void);
/* Whether that signal has come since. */
bool keeper_got(int number);
/* Whether SIGTERM has come while the command ran, or SIGHUP or the first process's death at any
 * time: nobody may be left to try again. */
bool keeper_dismissed(void);
/* Lets signals end the keeper again. */
void keeper_unguard(void);

/* Ends as the command did; with EXIT_UNFLUSHED if it succeeded but its files were not `flushed`. */
_Noreturn void keeper_exit(bool flushed);
/* The same for any wait status, in any process. */
_Noreturn void keeper_exit_as(int status, bool flushed);
