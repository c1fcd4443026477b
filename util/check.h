/* Checks that test builds make while they run (-Dchecks=true). Other builds compile them away. */
#pragma once

/* How many locks this thread holds that the whole mount waits for. */
extern _Thread_local unsigned check_locks_held;

/* Writes to stderr, past the log, and aborts. */
_Noreturn void check_failed(const char *file, int line, const char *what);

#define CHECK(condition, what)                                                                     \
    (STAGEFS_CHECKS && !(condition) ? check_failed(__FILE__, __LINE__, what) : (void)0)

/* Put this before whatever may block or take long. */
#define CHECK_UNLOCKED(work) CHECK(!check_locks_held, work " runs under the stage's lock")
